"""Holding examples out for validation."""

from typing import Any, TypeVar

import jax
import numpy as np
from numpy.typing import NDArray

from fnn.checks.arguments import check_int, check_real
from fnn.core.errors import ArgumentError
from fnn.data.rows import Rows, check_arrays, permutation

T = TypeVar("T")

_MAX_COLUMNS = 4


def split(arrays: T, share: float, *, seed: int = 0) -> tuple[T, T]:
    """Divide examples at random into a training part and a validation part.

    Within each part the examples keep their order. Memory-mapped arrays stay in their files, and a
    list of sequences of unequal length stays a list.

    Args:
        arrays: An array with a row for each example, or a tuple or dict of such arrays. All of them
            are split at the same rows.
        share: The fraction of the examples to hold out for validation, between 0 and 1.
        seed: The same seed holds out the same rows.

    Returns:
        `(train, validation)`, each in the structure of `arrays`.

    Raises:
        ShapeError: The arrays differ in length.
        ArgumentError: One part would be empty, `share` or `seed` is out of range, or an array holds
            something other than numbers.

    >>> train, validation = fnn.data.split({"x": np.arange(10)}, 0.2)
    >>> len(train["x"]), len(validation["x"])
    (8, 2)
    """
    if any(map(_is_ragged, jax.tree.leaves(arrays, _is_ragged))):
        return _split_ragged(arrays, share, seed)
    checked, count = check_arrays(arrays)
    held = round(count * check_real("share", share, 0, 1))
    if not 0 < held < count:
        raise ArgumentError(f"holding out {share:g} of {count} examples leaves one side empty")
    # The last two words set it apart from the shuffle of any epoch.
    order = permutation(count, [check_int("seed", seed, 0), 0, 1])

    def take(rows: NDArray[np.int32]) -> Any:
        return jax.tree.map(
            lambda x: Rows(x, rows) if isinstance(x, np.memmap | Rows) else x[rows], checked
        )

    return take(np.sort(order[held:])), take(np.sort(order[:held]))


def _is_ragged(column: Any) -> bool:
    """A list of NumPy arrays is a list of columns, unless it has more of them than any batch."""
    if not isinstance(column, list) or not all(isinstance(x, list | np.ndarray) for x in column):
        return False
    columns = len(column) <= _MAX_COLUMNS and any(isinstance(x, np.ndarray) for x in column)
    return not columns and len({len(x) for x in column}) > 1


def _split_ragged(arrays: Any, share: float, seed: int) -> tuple[Any, Any]:
    def is_column(node: Any) -> bool:
        return isinstance(node, list)

    def numbered(column: Any) -> Any:
        return np.arange(len(column)) if _is_ragged(column) else np.asarray(column)

    def taken(column: Any, part: Any) -> Any:
        return [column[row] for row in part] if _is_ragged(column) else part

    parts = split(jax.tree.map(numbered, arrays, is_leaf=is_column), share, seed=seed)
    train, validation = (jax.tree.map(taken, arrays, part, is_leaf=is_column) for part in parts)
    return train, validation
