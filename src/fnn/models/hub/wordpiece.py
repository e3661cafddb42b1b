"""BERT's tokenizer, for the checkpoints that have only its `vocab.txt`."""

from pathlib import Path
from typing import Any

from fnn.core.errors import FileError

_SPECIAL = "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"


def wordpiece(path: Path, added: dict[str, int]) -> dict[str, Any]:
    """What a `tokenizer.json` would hold."""
    words = path.read_text(encoding="utf-8-sig").removesuffix("\n").split("\n")
    ids = {word: i for i, word in enumerate(words)}
    if missing := [token for token in _SPECIAL if token not in ids]:
        raise FileError(f"{path} lacks {missing[0]}")
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    tokens = [{"id": ids[x], "content": x, "special": True, **flags} for x in _SPECIAL]
    for word in sorted(added.keys() - {*_SPECIAL}, key=added.__getitem__):
        tokens.append(
            {"id": added[word], "content": word, "special": False, **flags, "normalized": True}
        )
    return {
        "version": "1.0",
        "added_tokens": tokens,
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": True,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            "sep": ["[SEP]", ids["[SEP]"]],
            "cls": ["[CLS]", ids["[CLS]"]],
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": ids,
        },
    }
