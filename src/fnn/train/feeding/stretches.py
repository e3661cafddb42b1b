"""Consecutive steps that have run, and running totals over them."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fnn.core.paths import Tree
from fnn.train.feeding import tallies
from fnn.train.feeding.cursor import Cursor
from fnn.train.feeding.engine import Row
from fnn.train.feeding.tallies import Stacked

# For each entry, its sum and its weight, in float64.
Sums: TypeAlias = dict[str, list[float]]
# The names of entries, and their totals in some steps, `(steps, names, 2)`; and the tallies.
Table: TypeAlias = tuple[tuple[str, ...], NDArray[Any], list[Stacked]]


@dataclasses.dataclass(frozen=True)
class Stretch:
    """Steps that ran between two waits on the device.

    Attributes:
        carry: Their result.
        totals: `(steps, names, 2)`. An entry that a step lacks has the weight 0 there.
        tallies: Those of the entries that are no means.
        cursor: The place in the data after the last.
        batch: Gives the batch of step `i`.
        repeat: Takes step `i` again from a carry, with the same code and so the same bits.
    """

    carry: Tree
    names: tuple[str, ...]
    totals: NDArray[Any]
    tallies: list[Stacked]
    cursor: Cursor
    batch: Callable[[int], Tree]
    repeat: Callable[[Tree, int], "Stretch"]

    def __len__(self) -> int:
        return len(self.totals)


def tabulate(rows: Sequence[Row], stacked: int = 1) -> Table:
    """The totals of steps that need not all have the same entries.

    The first of `rows` may be a stack of rows, of which the first `stacked` count.
    """
    names = tuple({name: None for row in rows for name in row.names})
    totals, start = np.zeros((stacked + len(rows) - 1, len(names), 2)), 0
    parts: list[Stacked] = []
    for stop, row in enumerate(rows, stacked):
        values = np.asarray(row.values)
        columns = [*map(names.index, row.names)]
        totals[start:stop, columns] = values[:stacked] if values.ndim == 3 else values
        parts += tallies.stack(row.tallies, range(start, stop), values.ndim == 3)
        start = stop
    return names, totals, parts


def add(sums: Sums, names: Sequence[str], totals: NDArray[Any]) -> Sums:
    """Steps are added in order, so that where a stretch ends does not affect the bits."""
    start = np.reshape([sums.get(name, [0.0, 0.0]) for name in names], (1, len(names), 2))
    with np.errstate(invalid="ignore"):
        end = np.concatenate([start, totals]).cumsum(0)[-1]
    return sums | dict(zip(names, end.tolist(), strict=True))


def means(sums: Sums) -> dict[str, float]:
    names = sorted(sums, key=lambda name: (name != "loss", name))
    return {name: sums[name][0] / sums[name][1] if sums[name][1] else math.nan for name in names}
