"""Arrays with a row for each example: checking, shuffling and viewing them."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from numpy.typing import NDArray

from fnn.core.dtypes import check_integers
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.paths import Tree, describe, flatten

_HASHED_WHOLE, _HASHED_AT_ONCE = 2**26, 2**20  # bytes


class Rows:
    """Some rows of an array that lies in a file. They are read when they are indexed."""

    def __init__(self, source: Any, numbers: NDArray[np.int32]) -> None:
        self._source, self._numbers = source, numbers
        self.shape, self.dtype = (len(numbers), *source.shape[1:]), source.dtype
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            raise ArgumentError("these rows lie in a file; pick rows first, as in x[:100][:, 0]")
        return self._source[self._numbers[index]]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        return f"Rows({describe(self)})"


def permutation(count: int, seeds: Sequence[int]) -> NDArray[np.int32]:
    # NumPy promises that RandomState, unlike Generator, draws the same in every release.
    # It shuffles 64-bit integers twice as fast as others, into the same order.
    return np.random.RandomState(np.random.PCG64(seeds)).permutation(count).astype(np.int32)


def fingerprint(arrays: Tree) -> str:
    """A hash of each array. Of a large one, it covers a thousand evenly spaced rows."""
    digest = xxhash.xxh3_64()
    for array in flatten(arrays).values():
        step = 1 if array.nbytes <= _HASHED_WHOLE else -(-len(array) // 1000)
        rows = step * max(1, _HASHED_AT_ONCE * len(array) // max(array.nbytes, 1))
        for start in range(0, len(array), rows):
            digest.update(np.asarray(array[start : start + rows : step]).tobytes())
    return digest.hexdigest()


def check_arrays(arrays: Tree) -> tuple[Tree, int]:
    """The tree with its leaves as arrays, and their common length."""
    arrays = jax.tree.map_with_path(as_array, arrays, is_leaf=_is_list_of_values)
    lengths = {path: len(array) for path, array in flatten(arrays).items()}
    if len({*lengths.values()}) > 1:
        raise ShapeError(f"the arrays must be equally long; their lengths are {lengths}")
    return arrays, next(iter(lengths.values()), 0)


def _is_list_of_values(node: Any) -> bool:
    """Whether `node` is an array typed as lists of numbers, rather than a list of arrays."""
    while isinstance(node, list) and node and isinstance(node[0], list):
        node = node[0]
    return isinstance(node, list) and (not node or np.isscalar(node[0]))


def as_array(keys: Any, leaf: Any) -> Any:
    if isinstance(leaf, Rows):
        return leaf
    array = leaf if isinstance(leaf, jax.Array | np.memmap) else np.asarray(leaf)
    name = f"arrays{jax.tree_util.keystr(keys)}"
    if array.ndim == 0 or not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise ArgumentError(
            f"{name} must be numbers with a row for each example; got {describe(array)}"
            + (". Of a Dataset, pass its .arrays" if hasattr(leaf, "arrays") else "")
        )
    return check_integers(name, array)
