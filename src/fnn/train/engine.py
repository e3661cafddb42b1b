"""Runs a step over many batches, and waits on the device only now and then."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import NDArray

from fnn.core.errors import ArgumentError
from fnn.core.paths import Tree
from fnn.data import batches
from fnn.data.batches import Batches
from fnn.train.objectives import Totals

# From (what stays fixed, what is carried, a batch) to what is carried on, and the batch's totals.
Step: TypeAlias = Callable[[Tree, Tree, Tree], tuple[Tree, Totals]]

_MAX_RESIDENT_STEPS = 4096
# Streamed batches are held until their stretch has been checked, so that it can be replayed.
_MAX_STREAMED_STEPS = 16
# How long a stretch should take: the delay of the progress bar and of Ctrl-C.
_SECONDS = 0.2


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

    def __init__(self, step: Step) -> None:
        def one(fixed: Tree, carry: Tree, batch: Tree) -> tuple[Tree, Table]:
            carry, totals = step(fixed, carry, batch)
            names = tuple(sorted(totals, key=lambda name: (name != "loss", name)))
            return carry, Table(names, jnp.array([totals[name] for name in names]))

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
        rows = jnp.zeros((_MAX_RESIDENT_STEPS, *row.values.shape), row.values.dtype)
        carry, rows = lax.fori_loop(bounds[0], bounds[1], body, (carry, rows))
        return carry, Table(row.names, rows)


class Feed:
    """Passes over a dataset, a stretch at a time. In-memory `Batches` stay on the device."""

    def __init__(self, engine: Engine, data: Iterable[Any], name: str) -> None:
        bare = isinstance(data, tuple) and data and all(hasattr(item, "shape") for item in data)
        if bare or hasattr(data, "shape") or isinstance(data, Mapping | str) or not _iterable(data):
            raise ArgumentError(
                f"{name} must be an iterable of batches; got {type(data).__name__}. "
                "Wrap arrays as fnn.data.Batches((inputs, targets), batch_size)."
            )
        self._engine, self._data, self._name = engine, data, name
        self._arrays = None
        if isinstance(data, Batches) and batches.in_memory(data):
            self._arrays = jax.device_put(data.arrays)
        self._pace = 1
        self._interrupt: KeyboardInterrupt | None = None

    def start(self, epoch: int, position: int = 0) -> None:
        """Begin a pass, at batch number `position`."""
        self._position = position
        self._stream: Iterator[Any]
        if not isinstance(self._data, Batches):
            self._stream = itertools.islice(self._data, position, None)
            return
        self._order = batches.order(self._data, epoch)
        self._full = 0 if self._arrays is None else self._data.examples // self._data.batch_size
        self._stream = batches.read(self._data, self._order, max(position, self._full))

    def advance(self, fixed: Tree, carry: Tree, limit: float = math.inf) -> Stretch | None:
        """Take up to `limit` steps. Returns None at the end of the pass."""
        began, count = time.perf_counter(), int(min(limit, self._pace))
        if isinstance(self._data, Batches) and self._position < self._full:
            stretch = self._resident(self._data, fixed, carry, count)
        else:
            stretch = self._streamed(fixed, carry, count)
        if stretch:
            self._position += len(stretch)
            rate = len(stretch) / (time.perf_counter() - began)
            self._pace = max(1, min(int(rate * _SECONDS), _MAX_RESIDENT_STEPS))
        elif self._position == 0:
            raise ArgumentError(
                f"{self._name} gave no batches. If it is a generator, it is used up after one "
                "pass; give a list, or an object that can be iterated again."
            )
        return stretch

    def _resident(self, data: Batches, fixed: Tree, carry: Tree, count: int) -> Stretch | None:
        first, order = self._position, self._order
        count = min(count, self._full - first)
        bounds = np.array([first, first + count], np.int32)
        carry, table = self._engine.many(fixed, carry, self._arrays, order, bounds, data.batch_size)
        totals = np.asarray(table.values)[:count]
        return Stretch(
            carry, table.names, totals, lambda i: next(batches.read(data, order, first + i))
        )

    def _streamed(self, fixed: Tree, carry: Tree, count: int) -> Stretch | None:
        if self._interrupt:
            raise self._interrupt
        done = []
        try:
            for item in itertools.islice(self._stream, min(count, _MAX_STREAMED_STEPS)):
                batch = jax.tree.map(_snapshot, item)
                carry, row = self._engine.one(fixed, carry, batch)
                done.append((batch, row))
        except KeyboardInterrupt as interrupt:  # keep the finished steps, and raise it next time
            if not done:
                raise
            self._interrupt = interrupt
        if not done:
            return None
        totals = np.stack([row.values for _, row in done])
        return Stretch(carry, done[0][1].names, totals, lambda i: done[i][0])


def _snapshot(leaf: Any) -> Any:
    """A copy, since a loader may refill its buffers while the device still reads them."""
    return leaf if isinstance(leaf, jax.Array) else np.asarray(leaf).copy()


def _iterable(data: object) -> bool:
    return isinstance(data, Iterable) or hasattr(data, "__getitem__")
