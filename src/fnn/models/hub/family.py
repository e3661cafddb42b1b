"""What loading and saving need to know of a checkpoint's model."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from fnn.core.module import Module
from fnn.interop.conventions import TorchConvention


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """A model, and how a checkpoint holds it.

    Attributes:
        convention: Its tensors' names, without the prefix that a model with a head gives most.
        architecture: The class of transformers that it corresponds to.
        heads: The beginnings of the names that never have that prefix.
        spare: Globs for the tensors that a checkpoint may have, and that it has no use for.
        fresh: The paths of the layers that are not to be read.
        copies: By a tensor's name, that of a copy which transformers also expects.
    """

    model: Module
    convention: TorchConvention | None = None
    architecture: str = ""
    heads: tuple[str, ...] = ()
    spare: tuple[str, ...] = ()
    fresh: tuple[str, ...] = ()
    copies: Mapping[str, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Origin:
    """What a model keeps of its blueprint, to be saved again. `config` is JSON."""

    config: str
    prefix: str
    heads: tuple[str, ...] = ()
    copies: tuple[tuple[str, str], ...] = ()


def in_blocks(path: str, name: str, names: Mapping[str, Any]) -> dict[str, str]:
    """`names`, which are from a block on, for each of the blocks at `path`."""
    return {f"{path}/*/{own}": f"{name}.*.{theirs}" for own, theirs in names.items()}


def attention(path: str, *names: str) -> dict[str, str]:
    parts = "query", "key", "value", "out"
    return {f"{path}/{part}": name for part, name in zip(parts, names, strict=True)}
