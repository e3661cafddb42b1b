"""Holding examples out for validation."""

from typing import Any, TypeVar

import jax
import numpy as np
from numpy.typing import NDArray

from fnn.checks.arguments import check_int, check_real
from fnn.core.errors import ArgumentError
from fnn.data.rows import Rows, check_arrays, permutation

T = TypeVar("T")


def split(arrays: T, share: float, *, seed: int = 0) -> tuple[T, T]:
    """Training and validation examples, the latter a random `share` of the rows of `arrays`.

    Both keep their order. Memory-mapped arrays stay in their files.

    >>> train, validation = fnn.data.split({"x": np.arange(10)}, 0.2)
    >>> len(train["x"]), len(validation["x"])
    (8, 2)
    """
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
