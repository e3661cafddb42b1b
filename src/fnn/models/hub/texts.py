"""From texts to token ids and back, through the `tokenizers` library."""

import json
import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fnn.checks.arguments import check_int
from fnn.core.errors import ArgumentError, FileError, import_extra
from fnn.files import PathLike
from fnn.models.hub.config import Config
from fnn.models.hub.decoders import LLAMAS
from fnn.models.hub.files import Repository
from fnn.models.hub.wordpiece import wordpiece

_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.txt",
    "added_tokens.json",
    "generation_config.json",
)
_SPACE_BEFORE_MARK = re.compile(r" (?=[.?!,]|n't|'m|'s|'ve|'re)")
_NO_LIMIT = 10**9  # transformers writes 1e30 for none


class TextPreprocessor:
    """See `fnn.models.preprocessor`.

    Attributes:
        stop: The ids that end a generated text.
        limit: The most tokens that the model takes, or None.
    """

    def __init__(self, repository: Repository, config: dict[str, Any]) -> None:
        self._repository, kind = repository, config.get("model_type")
        options = repository.json("tokenizer_config.json", optional=True)
        self._definition = repository.json("tokenizer.json", optional=True)
        if not self._definition:
            if kind not in ("bert", "distilbert") or not repository.find("vocab.txt"):
                raise FileError(
                    f"{repository.name} has no tokenizer.json; save one with transformers"
                )
            added = repository.json("added_tokens.json", optional=True)
            for number, token in options.get("added_tokens_decoder", {}).items():
                added[token["content"]] = int(number)
            self._definition = wordpiece(repository.file("vocab.txt"), added)
        self._options = Config(options)
        _overrule(self._definition, self._options)
        self._tokenizers: dict[int | None, Any] = {}
        self._left = kind == "gpt2" or (
            kind in LLAMAS and "Classification" not in str(config.get("architectures"))
        )
        self._segments = kind == "bert" and config.get("type_vocab_size", 2) > 1
        stop = (config | repository.json("generation_config.json", optional=True)).get(
            "eos_token_id"
        )
        self.stop: list[int] = [] if stop is None else np.ravel(stop).tolist()
        self._padding = self._padding_id(options.get("pad_token"), config.get("pad_token_id"))
        positions = config.get("max_position_embeddings") or config.get("n_positions") or _NO_LIMIT
        positions -= (self._padding + 1) * (kind in ("roberta", "xlm-roberta"))
        limit = min(options.get("model_max_length") or _NO_LIMIT, positions)
        self.limit: int | None = int(limit) if limit < _NO_LIMIT else None

    def __call__(
        self,
        texts: str | Sequence[str],
        pairs: str | Sequence[str] | None = None,
        *,
        length: int | None = None,
    ) -> dict[str, NDArray[Any]]:
        """`tokens` and `mask`, `(batch, length)`, and for `pairs` any `segments`."""
        encodings = self._encodings(texts, pairs, length)
        lengths = np.array([len(encoding.ids) for encoding in encodings])
        mask = np.arange(length or lengths.max()) < lengths[:, None]
        mask = mask[:, ::-1].copy() if self._left else mask

        def padded(field: str, fill: int) -> NDArray[np.int32]:
            table = np.full(mask.shape, fill, np.int32)
            table[mask] = np.concatenate([getattr(encoding, field) for encoding in encodings])
            return table

        arrays = {"tokens": padded("ids", self._padding), "mask": mask}
        return arrays | (
            {"segments": padded("type_ids", 0)} if pairs is not None and self._segments else {}
        )

    def encode(self, texts: str | Sequence[str], *, length: int | None = None) -> list[list[int]]:
        """The ids of each text, cut to `length`, as `RaggedBatches` and `generate` take them."""
        return [np.asarray(x.ids, int).tolist() for x in self._encodings(texts, None, length)]

    def decode(self, ids: ArrayLike) -> Any:
        """The text of a row of ids, or a list for several rows, without special tokens."""
        if any(map(np.ndim, rows := [*ids])):  # type: ignore[misc]
            return [*map(self.decode, rows)]
        tokenizer, row = self._tokenizer(None), np.asarray(rows, int)
        if (row < 0).any():
            raise ArgumentError(f"{row.min()} is no token id. generate gives -1 for NaN logits.")
        text = tokenizer.decode(row.tolist(), skip_special_tokens=True)
        exact = self._definition["model"].get("type", "BPE") == "BPE"
        tidy = self._options.get("clean_up_tokenization_spaces") and not exact
        return _SPACE_BEFORE_MARK.sub("", text.replace(" ' ", "'")) if tidy else text

    def save(self, folder: PathLike) -> None:
        self._repository.copy(_FILES, folder)

    def _encodings(self, texts: Any, pairs: Any, length: int | None) -> list[Any]:
        items: list[Any] = _listed(texts)
        if pairs is not None:
            if len(pairs := _listed(pairs)) != len(items):
                raise ArgumentError(f"there are {len(items)} texts and {len(pairs)} pairs")
            items = [*zip(items, pairs, strict=True)]
        length = None if length is None else check_int("length", length)
        encodings: list[Any] = self._tokenizer(length).encode_batch(items)
        longest = max(len(encoding.ids) for encoding in encodings)
        if length and longest > length:
            raise ArgumentError(f"length={length} leaves no room beside the special tokens")
        if length is None and self.limit and longest > self.limit:
            warnings.warn(
                f"a text has {longest} tokens, and is cut to the model's {self.limit}. "
                "Pass length= to choose.",
                stacklevel=3,
            )
            encodings = self._tokenizer(self.limit).encode_batch(items)
        return encodings

    def _tokenizer(self, length: int | None) -> Any:
        if length not in self._tokenizers:
            library = import_extra("tokenizers", "pretrained", "tokenizing")
            cut = {
                "direction": self._options.among("truncation_side", "right", "left").title(),
                "max_length": length,
                "strategy": "LongestFirst",
                "stride": 0,
            }
            text = json.dumps(self._definition | {"padding": None, "truncation": length and cut})
            try:
                tokenizer = library.Tokenizer.from_str(text)
            except Exception as error:  # it raises the base class
                raise FileError(
                    f"cannot read the tokenizer of {self._repository.name}: {error}"
                ) from error
            # From version 1 on, a tokenizer is compiled before use.
            kept = {key: value for key, value in self._tokenizers.items() if key is None}
            self._tokenizers = kept | {length: getattr(tokenizer, "compile", lambda: tokenizer)()}
        return self._tokenizers[length]

    def _padding_id(self, token: Any, stated: Any) -> int:
        token = token.get("content") if isinstance(token, dict) else token
        found = self._tokenizer(None).token_to_id(token) if isinstance(token, str) else None
        return next(x for x in (found, stated, *self.stop, 0) if isinstance(x, int) and x >= 0)


def _overrule(definition: dict[str, Any], options: Config) -> None:
    """Where the two files disagree, transformers goes by `tokenizer_config.json`."""
    options.among("do_basic_tokenize", True)
    for part, kind, field, key in [
        ("normalizer", "BertNormalizer", "lowercase", "do_lower_case"),
        ("normalizer", "BertNormalizer", "strip_accents", "strip_accents"),
        ("normalizer", "BertNormalizer", "handle_chinese_chars", "tokenize_chinese_chars"),
        ("pre_tokenizer", "ByteLevel", "add_prefix_space", "add_prefix_space"),
    ]:
        if (definition.get(part) or {}).get("type") == kind and options.get(key) is not None:
            definition[part][field] = options.flag(key, True)


def _listed(texts: Any) -> list[str]:
    listed = [texts] if isinstance(texts, str) else [*texts]
    for i, text in enumerate(listed):
        if not isinstance(text, str):
            raise ArgumentError(f"text {i} is no string; got {text!r:.60}")
    if not listed:
        raise ArgumentError("there are no texts")
    return [*map(str, listed)]
