"""Brings batches to a compiled step, and waits on the device only now and then."""

import collections
import itertools
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from fnn.core.dtypes import check_integers
from fnn.core.errors import ArgumentError
from fnn.core.paths import Tree, describe
from fnn.data import batches
from fnn.data.batches import Batches
from fnn.parallel.placement import group_of
from fnn.train import loaders
from fnn.train.blocks import Block, Blocks
from fnn.train.engine import MAX_RESIDENT_STEPS, Engine, Stretch
from fnn.train.loaders import Bookmark

# Streamed batches are held until their stretch has been checked, so that it can be replayed.
_MAX_STREAMED_STEPS = 16
# How long a stretch should take: the delay of the progress bar and of Ctrl-C.
_SECONDS = 0.2

_SAME = "Give each the same batches, or join their shares with placement.put_share"


class Feed:
    """Passes over a dataset, a stretch at a time. With `marking`, it notes a loader's state."""

    def __init__(
        self, engine: Engine, data: Iterable[Any], name: str, *, marking: bool = False
    ) -> None:
        loaders.check(data, name)
        self._engine, self._data, self._name, self._marking = engine, data, name, marking
        self._group = group_of(engine.placement)
        self._blocks = Blocks(data, engine.placement) if isinstance(data, Batches) else None
        if isinstance(data, Batches) and self._group.shared:
            self._group.check_equal(batches.settings(data), f"{name}. {_SAME}")
        self._pace = 1
        self._interrupt: KeyboardInterrupt | None = None

    def start(self, epoch: int, position: int = 0, saved: Bookmark = None) -> None:
        """Begin a pass, at batch number `position`."""
        self._position = position
        self._stream: Iterator[tuple[Tree, Bookmark]]
        self._ahead: collections.deque[tuple[Tree, Bookmark]] = collections.deque()
        if not (isinstance(self._data, Batches) and self._blocks):
            self._stream = self._fetched(loaders.read(self._data, position, saved, self._marking))
            return
        self._order = batches.order(self._data, epoch)
        self._blocks.start(self._order)
        first = max(position, self._blocks.count)
        rest = batches.read(self._data, self._order, first, self._engine.placement)
        self._stream = zip(rest, itertools.repeat(None))

    def advance(self, fixed: Tree, carry: Tree, limit: float = math.inf) -> Stretch | None:
        """Take up to `limit` steps. Returns None at the end of the pass."""
        began, count = time.perf_counter(), int(min(limit, *self._group.gather(self._pace)))
        stretch: Stretch | None
        if isinstance(self._data, Batches) and self._blocks and self._position < self._blocks.count:
            block = self._blocks.holding(self._position)
            stretch = self._resident(self._data, block, fixed, carry, count)
        else:
            stretch = self._streamed(fixed, carry, min(count, _MAX_STREAMED_STEPS), limit)
        if stretch:
            self._position += len(stretch)
            rate = len(stretch) / (time.perf_counter() - began)
            self._pace = max(1, min(int(rate * _SECONDS), MAX_RESIDENT_STEPS))
        elif self._position == 0:
            raise ArgumentError(
                f"{self._name} gave no batches. If it is a generator, it is used up after one "
                "pass; give a list, or an object that can be iterated again."
            )
        return stretch

    def is_drained(self) -> bool:
        """Ask once the promised batches are done. A loader so gets to finish its epoch."""
        return not any(self._group.gather(bool(self._read_ahead(1))))

    def bookmark(self) -> Bookmark:
        """The state that a loader keeps from one epoch to the next."""
        return loaders.bookmark(self._data) if self._marking else None

    def _resident(
        self, data: Batches, block: Block, fixed: Tree, carry: Tree, count: int
    ) -> Stretch:
        first, order = self._position, self._order
        count = min(count, block.span.stop - first)
        bounds = np.array([0, count], np.int32) + (first - block.span.start)
        carry, table = self._engine.many(
            fixed, carry, block.arrays, block.order, bounds, data.batch_size
        )

        def batch(i: int) -> Tree:
            return next(batches.read(data, order, first + i, self._engine.placement))

        return Stretch(carry, table.names, np.asarray(table.values)[:count], batch)

    def _streamed(self, fixed: Tree, carry: Tree, count: int, limit: float) -> Stretch | None:
        if self._interrupt:
            raise self._interrupt
        done: list[tuple[Tree, Bookmark, Any]] = []
        try:
            if self._group.shared:  # a step that only some processes take would never end
                self._group.check_equal(
                    jax.tree.map(describe, self._read_ahead(count)),
                    f"the number or the shapes of the batches of {self._name}. {_SAME}",
                )
            while len(done) < count and self._read_ahead(1):
                batch, mark = self._ahead.popleft()
                carry, row = self._engine.one(fixed, carry, batch)
                done.append((batch, mark, row))
            # While the device works, send it the next batch, unless the run may end here.
            if len(done) == count < limit and self._read_ahead(1) and not self._engine.placement:
                self._ahead[0] = jax.device_put(self._ahead[0][0]), self._ahead[0][1]
        except KeyboardInterrupt as interrupt:  # keep the finished steps, and raise it next time
            if not done:
                raise
            self._interrupt = interrupt
        if not done:
            return None
        taken, marks, rows = zip(*done, strict=True)
        totals = np.stack([row.values for row in rows])
        return Stretch(carry, rows[0].names, totals, taken.__getitem__, marks[-1])

    def _read_ahead(self, count: int) -> list[Tree]:
        self._ahead.extend(itertools.islice(self._stream, max(0, count - len(self._ahead))))
        return [batch for batch, _ in self._ahead]

    def _fetched(self, items: Iterator[tuple[Any, Bookmark]]) -> Iterator[tuple[Tree, Bookmark]]:
        placement = self._engine.placement
        for number, (item, mark) in enumerate(items):
            if number == 0:
                self._group.check_same(item, f"the first batch of {self._name}. {_SAME}")
            yield placement.put_batch(item) if placement else jax.tree.map(_snapshot, item), mark


def _snapshot(leaf: Any) -> Any:
    """A copy, since a loader may refill its buffers while the device still reads them."""
    return (
        leaf if isinstance(leaf, jax.Array) else check_integers("a batch", np.asarray(leaf).copy())
    )
