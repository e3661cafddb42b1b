"""Entries, such as a loss or a metric, as sums that add exactly over batches and devices."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn.core.dtypes import widened
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.paths import Tree
from fnn.core.tally import Tally, merged
from fnn.core.weighted import Weighted, weighted_sums

Entries: TypeAlias = Mapping[str, ArrayLike | Weighted | Tally]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Total:
    """An entry's sum and weight. `guessed` marks a scalar whose batch had no one size."""

    sum: jax.Array
    weight: jax.Array
    guessed: bool = dataclasses.field(default=False, metadata={"static": True})

    def mean(self) -> jax.Array:
        """A batch that is all padding gives 0, and so no gradient."""
        return self.sum / jnp.where(self.weight == 0, 1, self.weight)


class Totals(NamedTuple):
    """The entries of a batch, by name."""

    means: dict[str, Total]
    tallies: dict[str, Tally]

    @property
    def loss(self) -> Total:
        return self.means["loss"]


def combine(earlier: Totals, later: Totals, begun: jax.Array) -> Totals:
    """The totals of both. Until `begun`, `earlier` is zeros, which a `merge` need not pass over."""

    def both(tally: Tally, sums: Tree) -> Tally:
        sums = jax.tree.map(lambda a, b: jnp.where(begun, a, b), merged(tally, sums), sums)
        return dataclasses.replace(tally, sums=sums)

    tallies = {name: both(x, later.tallies[name].sums) for name, x in earlier.tallies.items()}
    return Totals(jax.tree.map(jnp.add, earlier.means, later.means), tallies)


def add_up(entries: Entries, batch: Tree) -> Totals:
    if taken := {"epoch", "step"} & {*entries}:
        raise ArgumentError(f"the history has its own {taken.pop()!r}; rename that entry")
    if isinstance(entries.get("loss"), Tally):
        raise ArgumentError("the loss must be an array or an fnn.Weighted; a Tally is for metrics")
    sizes, totals = batch_sizes(batch), Totals({}, {})
    for name, entry in entries.items():
        if isinstance(entry, Tally):
            totals.tallies[name] = jax.tree.map(widened, entry)
        else:
            totals.means[name] = _total(name, entry, sizes)
    return totals


def batch_sizes(batch: Tree) -> list[Any]:
    """The number of examples in `batch`, or else the candidates, rising.

    In a tuple, the first part that has one size decides. A dict has no first part, since the order
    of its keys means nothing.
    """
    if jax.tree_util.all_leaves([batch]):
        return [*jnp.shape(batch)[:1]]
    parts = [*map(batch_sizes, jax.tree.leaves(batch, is_leaf=lambda node: node is not batch))]
    if not isinstance(batch, Mapping):
        for sizes in parts:
            if len(sizes) == 1:
                return sizes
    return sorted({size for sizes in parts for size in sizes})


def _total(name: str, entry: ArrayLike | Weighted, sizes: list[Any]) -> Total:
    if isinstance(entry, Weighted):
        return Total(*weighted_sums(entry, repr(name)))
    if entry is None or isinstance(entry, Mapping | str):
        raise ArgumentError(f"{name!r} must be an array or an fnn.Weighted; got {entry!r:.80}")
    values = widened(entry)
    if values.size == 0:
        raise ShapeError(f"{name!r} has no elements; is the batch empty?")
    if values.ndim:
        return Total(values.sum(), jnp.asarray(values.size, values.dtype))
    count = jnp.asarray(next((size for size in sizes if size != 0), 1), values.dtype)
    return Total(values * count, count, guessed=len(sizes) > 1)
