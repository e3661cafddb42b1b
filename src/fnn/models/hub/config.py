"""Checked values from a `config.json`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from fnn import nn
from fnn.checks.arguments import check_int, check_real
from fnn.core.errors import ArgumentError

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": nn.GELU(),
    "gelu_python": nn.GELU(),
    "gelu_new": nn.GELU(approximate=True),
    "gelu_fast": nn.GELU(approximate=True),
    "gelu_pytorch_tanh": nn.GELU(approximate=True),
    "relu": nn.ReLU(),
    "silu": nn.SiLU(),
    "swish": nn.SiLU(),
    "tanh": nn.Tanh(),
}
_MAX_DEPTH = 1024
# transformers takes BERT's names for these families' own.
_USUAL = "hidden_size", "num_attention_heads", "num_hidden_layers"
_ALIASES = {
    "gpt2": dict(
        zip(
            (*_USUAL, "max_position_embeddings"),
            ("n_embd", "n_head", "n_layer", "n_positions"),
            strict=True,
        )
    ),
    "t5": dict(
        zip((*_USUAL, "head_dim"), ("d_model", "num_heads", "num_layers", "d_kv"), strict=True)
    ),
    "distilbert": dict(zip(_USUAL, ("dim", "n_heads", "n_layers"), strict=True)),
}


@dataclasses.dataclass(frozen=True)
class Config:
    """A key that is absent has the default that transformers gives it."""

    values: Mapping[str, Any]

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def without_aliases(self) -> "Config":
        aliases = _ALIASES.get(str(self.get("model_type")), {})
        own = {key: value for key, value in self.values.items() if key not in aliases}
        return Config(own | {aliases[key]: self.get(key) for key in aliases.keys() & self.values})

    def count(self, key: str, default: int, least: int = 1) -> int:
        value = self.get(key)
        return check_int(f"the config's {key}", default if value is None else value, least)

    def depth(self, key: str, default: int) -> int:
        if (depth := self.count(key, default)) > _MAX_DEPTH:
            raise ArgumentError(f"the config's {key} is {depth}, above the limit of {_MAX_DEPTH}")
        return depth

    def token(self, key: str, default: int | None) -> int | None:
        value = self.get(key, default)
        return None if value is None else check_int(f"the config's {key}", value, -1)

    def real(self, key: str, default: float) -> float:
        value = self.get(key)
        return check_real(f"the config's {key}", default if value is None else value, 0)

    def flag(self, key: str, default: bool) -> bool:
        return bool(self.among(key, default, not default, None))

    def pair(self, key: str, default: int) -> tuple[int, int]:
        value = self.get(key, default)
        first, second = value if isinstance(value, list) and len(value) == 2 else (value, value)
        return check_int(f"the config's {key}", first), check_int(f"the config's {key}", second)

    def section(self, key: str) -> "Config":
        if not isinstance(values := self.get(key) or {}, dict):
            raise ArgumentError(f"the config's {key} must be an object; got {values!r:.80}")
        return Config(values)

    def activation(self, key: str, default: str) -> Callable[[jax.Array], jax.Array]:
        return ACTIVATIONS[self.among(key, default, *ACTIVATIONS)]

    def among(self, key: str, *allowed: Any) -> Any:
        """One of the values that fnn implements, of which the first is the default."""
        if (value := self.get(key, allowed[0])) not in allowed:
            shown = ", ".join(dict.fromkeys(map(repr, allowed)))
            raise ArgumentError(
                f"the config has {key}={value!r:.80}, and fnn implements only {shown}"
            )
        return value

    def refuse(self, *keys: str) -> None:
        """They must be absent, false or empty."""
        for key in filter(self.get, keys):
            raise ArgumentError(f"the config has {key}={self.get(key)!r:.80}, which fnn lacks")


@dataclasses.dataclass(frozen=True)
class Request:
    """A checkpoint, and what the caller wants of it. Its tensors have lost their model's prefix."""

    config: Config
    tensors: Mapping[str, Any]
    classes: int | None
    new_head: str | None
    repeat: bool

    @functools.cached_property
    def architecture(self) -> str | None:
        names = self.config.get("architectures")
        return str(names[0]) if isinstance(names, list) and names else None

    def head(
        self, endings: Mapping[str, str | None], guess: str | None, fresh: list[str]
    ) -> str | None:
        """The kind of head, by the ending of the architecture's name. `fresh` ones can be made."""
        name = self.architecture
        kinds = [kind for ending, kind in endings.items() if name and name.endswith(ending)]
        own = kinds[0] if kinds else guess
        if self.classes is None:
            if name and not kinds:
                hint = " Pass classes= for a fresh one." * bool(fresh)
                raise ArgumentError(f"fnn lacks the head of the architecture {name}.{hint}")
            return own
        if not fresh or self.new_head not in (None, *fresh):
            raise ArgumentError(f"a fresh head for this model can be one of {fresh}")
        return self.new_head or (own if own in fresh else fresh[0])

    def count_classes(self, weight: str) -> int:
        if self.classes is not None:
            return self.classes
        shape = np.shape(self.tensors.get(weight, ()))
        return max(int(shape[0]), 1) if len(shape) == 2 else 2

    def is_tied(self, head: str, embedding: str, default: bool) -> bool:
        """As in transformers, a head that the file has apart, and that differs, is used."""
        tied = self.config.flag("tie_word_embeddings", default)
        if not (tied and head in self.tensors and embedding in self.tensors):
            return tied
        return are_equal(self.tensors[head], self.tensors[embedding])


def are_equal(a: Any, b: Any) -> bool:
    """Some rows at a time."""
    if np.shape(a) != np.shape(b) or not np.shape(a):
        return False
    pieces = (slice(start, start + 1024) for start in range(0, a.shape[0], 1024))
    return all(np.array_equal(a[rows], b[rows]) for rows in pieces)
