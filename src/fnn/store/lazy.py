"""Tensors that stay in their file until they are asked for."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fnn.files import PathLike
from fnn.store import container
from fnn.store.weights import load


@dataclasses.dataclass(frozen=True)
class Stored:
    """A tensor in a file. A slice of it reads those rows alone."""

    path: PathLike
    name: str
    shape: tuple[int, ...]

    @property
    def dtype(self) -> Any:
        return (self[:1] if self.shape and self.shape[0] else np.asarray(self)).dtype

    def __getitem__(self, rows: slice) -> NDArray[Any]:
        return container.read_rows(self.path, self.name, slice(*rows.indices(self.shape[0])[:2]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(container.read_rows(self.path, self.name, None), dtype)


def tensors_of(path: PathLike) -> dict[str, Any]:
    """Those of a safetensors file. One of fnn's own is read at once, for its checksum."""
    if container.read_header(path).kind != container.FOREIGN:
        return dict(load(path))
    return {name: Stored(path, name, shape) for name, shape in container.read_shapes(path).items()}
