"""A step compiled for many batches at once, and the totals that it gives."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from fnn.core.paths import Tree
from fnn.parallel.placement import Placement, replicated
from fnn.train.loaders import Bookmark
from fnn.train.objectives import Totals

# From (what stays fixed, what is carried, a batch) to what is carried on, and the batch's totals.
Step: TypeAlias = Callable[[Tree, Tree, Tree], tuple[Tree, Totals]]

MAX_RESIDENT_STEPS = 4096


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """Totals in one array, `(..., entries, 2)`, which is one transfer from the device."""

    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    values: Any


@dataclasses.dataclass(frozen=True)
class Stretch:
    """Consecutive steps that have run: their result, a row of totals each, and their batches."""

    carry: Tree
    names: tuple[str, ...]
    totals: NDArray[Any]
    batch: Callable[[int], Tree]
    bookmark: Bookmark = None

    def __len__(self) -> int:
        return len(self.totals)


class Sums:
    """Running totals in float64. They are added in order, so stretches do not affect the bits."""

    def __init__(self, totals: Mapping[str, list[float]] | None = None) -> None:
        self.totals = dict(totals or {})

    def plus(self, stretch: Stretch) -> "Sums":
        start = np.array([[self.totals.get(name, [0.0, 0.0]) for name in stretch.names]])
        with np.errstate(invalid="ignore"):
            end = np.concatenate([start, stretch.totals]).cumsum(0)[-1]
        return Sums(dict(zip(stretch.names, end.tolist(), strict=True)))

    def means(self) -> dict[str, float]:
        return {name: v / w if w else math.nan for name, (v, w) in self.totals.items()}


class Engine:
    """A step, compiled for one batch and for a range of batches that are already on the device."""

    def __init__(self, step: Step, placement: Placement | None) -> None:
        def one(fixed: Tree, carry: Tree, batch: Tree) -> tuple[Tree, Table]:
            carry, totals = step(fixed, carry, batch)
            names = tuple(sorted(totals, key=lambda name: (name != "loss", name)))
            values = jnp.array([totals[name] for name in names])
            if placement:
                values = lax.with_sharding_constraint(values, replicated(placement))
            return carry, Table(names, values)

        self.placement = placement
        self.one = jax.jit(one)
        self.many = jax.jit(self._many, static_argnames="size")

    def _many(
        self, fixed: Tree, carry: Tree, arrays: Tree, order: Any, bounds: jax.Array, size: int
    ) -> tuple[Tree, Table]:
        # The bounds are traced, so every stretch runs the same code and gives the same bits.
        def batch(i: jax.Array) -> Tree:
            if order is None:
                return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, i * size, size), arrays)
            rows = lax.dynamic_slice_in_dim(order, i * size, size)
            return jax.tree.map(lambda x: x.at[rows].get(mode="promise_in_bounds"), arrays)

        def body(i: jax.Array, loop: tuple[Tree, jax.Array]) -> tuple[Tree, jax.Array]:
            carry, row = self.one(fixed, loop[0], batch(i))
            return carry, lax.dynamic_update_index_in_dim(loop[1], row.values, i - bounds[0], 0)

        _, row = jax.eval_shape(self.one, fixed, carry, batch(bounds[0]))
        rows = jnp.zeros((MAX_RESIDENT_STEPS, *row.values.shape), row.values.dtype)
        carry, rows = lax.fori_loop(bounds[0], bounds[1], body, (carry, rows))
        return carry, Table(row.names, rows)
