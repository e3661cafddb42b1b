"""Passes over a dataset, a stretch of steps at a time."""

import contextlib
import math
import time
import typing
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fnn.core.errors import ArgumentError
from fnn.core.paths import Tree
from fnn.data import batches
from fnn.data.batches import Batches
from fnn.data.ragged import RaggedBatches
from fnn.parallel.placement import group_of
from fnn.train.feeding import loaders
from fnn.train.feeding.blocks import Block, Blocks
from fnn.train.feeding.cursor import Cursor
from fnn.train.feeding.engine import Engine
from fnn.train.feeding.streams import SAME, Guard, Stream, as_arrays
from fnn.train.feeding.stretches import Stretch, Table, tabulate
from fnn.train.step import programs
from fnn.train.step.programs import Program

# Streamed batches are held until their stretch has been checked, so that it can be replayed.
_MAX_STREAMED_STEPS = 16
# Passes that are dispatched together. Each holds its order and its totals until it is read.
_MAX_PASSES = 64
# How long a stretch should take: the delay of the progress bar and of Ctrl-C.
_SECONDS = 0.2
# XLA maps a large step's memory anew for each dispatch. So many steps share that cost, as long as
# they take at most so many seconds.
_SHARING_STEPS, _MAX_SECONDS = 16, 2


class Feed:
    """Runs an engine over `data`, which messages call `name`.

    Args:
        advancing: Each pass will be the next epoch.
        marking: Each cursor is to have the state of a loader.
        watching: A callback may change a `Batches`, which takes effect with the next pass.
        guard: Is entered around each wait for a loader.
    """

    def __init__(
        self,
        engine: Engine,
        data: Iterable[Any],
        name: str,
        *,
        advancing: bool = False,
        marking: bool = False,
        watching: bool = False,
        guard: Guard = contextlib.nullcontext,
    ) -> None:
        loaders.check(data, name)
        self.engine, self.guard, self._data, self._name = engine, guard, data, name
        self._advancing, self._marking, self._watching = advancing, marking, watching
        self._group = group_of(engine.placement)
        if isinstance(data, Batches) and self._group.shared:
            self._group.check_equal(batches.settings(data), f"{name}. {SAME}")
        if isinstance(data, RaggedBatches):
            engine.expected_shapes += len(data.sizes)
        self._blocks: Blocks | None = None
        self._settings: object = None
        self._load_blocks()
        self._pace, self._resumed = 1, False
        self.start(Cursor())

    def start(self, cursor: Cursor, *, restoring: bool = False) -> None:
        """Go to `cursor`, which is from a checkpoint if `restoring`. Nothing is read as yet."""
        if restoring and cursor.bookmark is not None and loaders.has_state(self._data):
            loaders.restore(self._data, cursor.bookmark)
        self._cursor, self._resumed = cursor, self._resumed or restoring
        self._pass: loaders.Pass | None = None
        self._opened: Stream | None = None

    def close(self) -> None:
        """Let go of the loader's iterator, and so of its workers."""
        self.start(self._cursor)

    def advance(self, fixed: Tree, carry: Tree, limit: float = math.inf) -> Stretch | None:
        """Take up to `limit` steps, which use up `carry`. Returns None at the end of the pass."""
        began = time.perf_counter()
        stream, stretch = self._stream(), None
        if self._blocks and self._cursor.batch < self._blocks.count:
            program = self.engine.program(fixed, carry, self._blocks.sample)
            count = int(min(limit, program.max_steps, *self._group.gather(program.pace)))
            stretch = self._resident(self._blocks, program, fixed, carry, count)
            program.pace = _pace(stretch, began)
        else:
            count = int(min(limit, _MAX_STREAMED_STEPS, *self._group.gather(self._pace)))
            if stretch := self._streamed(stream, fixed, carry, count, limit):
                self._pace = _pace(stretch, began)
        if stretch:
            self._cursor = stretch.cursor
        elif self._cursor.batch == 0:
            raise self._empty()
        return stretch

    def quick_passes(self, carry: Tree, epochs: float, steps: float) -> int:
        """How many whole passes `dispatch_passes` can take in the time of one stretch."""
        blocks = self._blocks
        if not (blocks and blocks.is_whole and blocks.count):
            return 0
        if not all(self.engine.program((), carry, batch).steady for batch in self.samples(steps)):
            return 0
        program = self.engine.program((), carry, blocks.sample)
        if blocks.count > program.max_steps:
            return 0
        return int(min(epochs, min(steps, program.pace) // len(blocks.data), _MAX_PASSES))

    def dispatch_passes(self, carry: Tree, count: int) -> tuple[Tree, Iterator[Table]]:
        """Start `count` passes. Returns their result, and the totals of each as they come."""
        blocks, pending = typing.cast(Blocks, self._blocks), []
        program, held = (
            self.engine.program((), carry, blocks.sample),
            programs.signature(((), carry)),
        )
        bounds, size = np.array([0, blocks.count], np.int32), blocks.data.batch_size
        for epoch in range(self._cursor.epoch, self._cursor.epoch + count):
            rest = blocks.start(Cursor(epoch))
            block = blocks.holding(0)
            carry, stacked = program.many((), carry, block.arrays, block.order, bounds, size)
            rows = [stacked]
            for batch in (as_arrays(batch) for batch, _ in rest):
                carry, row = self.engine.program((), carry, batch, held).one((), carry, batch)
                rows.append(row)
            pending.append(rows)
        self.start(self._cursor)
        return carry, (tabulate(rows, blocks.count) for rows in pending)

    def samples(self, steps: float = math.inf) -> list[Tree]:
        """The next batch and, if `steps` reach it, a short last one. None of them is used up."""
        if self._blocks:
            data = self._blocks.data
            numbers = range(self._cursor.batch, len(data))
            ends = {*numbers[:1], *numbers[-1:]} if len(numbers) <= steps else numbers[:1]
            return [self._blocks.batch(None, number) for number in sorted(ends)]
        stream = self._stream()
        if not (found := stream.peek()) and self._cursor.batch == 0:
            raise self._empty()
        return [stream.upcoming()] if found else []

    def known_batches(self) -> Iterator[Tree]:
        """A batch of each shape that a pass will have, as far as that is known without reading."""
        if self._blocks:
            return (self._blocks.batch(None, n) for n in (0, len(self._blocks.data) - 1))
        return map(as_arrays, self._data if type(self._data) in (list, tuple) else ())

    def is_drained(self, last: bool) -> bool:
        """Whether the promised batches are done, and no more come. A loader so ends its epoch.

        After the `last` step of a run, a look at a stream would cost the next call a batch.
        """
        done = self._cursor.batch
        if self._blocks:
            return done >= len(self._blocks.data)
        if last and loaders.is_stream(self._data):
            return False
        if not done or loaders.length(self._data) not in (done, done + self._cursor.carried):
            return False
        return not self._stream().peek()

    def has_read_ahead(self) -> bool:
        return not self._blocks and self._opened is not None and len(self._opened) > 0

    def marked(self, cursor: Cursor) -> Cursor:
        """`cursor` with the loader's present state, which a callback may have changed."""
        if not (self._marking and loaders.has_state(self._data)) or self.has_read_ahead():
            return cursor
        return cursor.replace(bookmark=loaders.bookmark(self._data))

    def paused(self, cursor: Cursor) -> Cursor:
        """`cursor`, with all that helps a later call to go on from it."""
        return self._pass.marked(cursor) if self._pass else cursor

    def _load_blocks(self) -> None:
        if batches.is_plain(self._data):
            settings = batches.settings(self._data) if self._watching else None
            if self._blocks is None or settings != self._settings:
                self._blocks = None  # the old copy goes before the new one comes
                self._blocks = Blocks(self._data, self.engine.placement, self._advancing)
            self._settings = settings

    def _stream(self) -> Stream:
        if self._opened is None:
            items: Iterator[tuple[Any, Cursor]]
            self._load_blocks()
            if self._cursor.ended:
                items = iter(())
            elif self._blocks:
                items = self._blocks.start(self._cursor)
            else:
                items = self._pass = loaders.Pass(
                    self._data, self._cursor, self._marking, self._resumed
                )
                self._resumed = False
            guard = contextlib.nullcontext if self._blocks else self.guard
            self._opened = Stream(items, self._name, self.engine.placement, guard)
        return self._opened

    def _resident(
        self, blocks: Blocks, program: Program, fixed: Tree, carry: Tree, count: int
    ) -> Stretch:
        cursor, order = self._cursor, blocks.order
        if not program.steady:  # as when the state begins as a Python number
            batch = blocks.batch(order, cursor.batch)
            return self._single(fixed, carry, batch, cursor.replace(batch=cursor.batch + 1))
        block = blocks.holding(cursor.batch)
        count = min(count, block.span.stop - cursor.batch)
        return _many(program, blocks, block, fixed, carry, cursor, count)

    def _streamed(
        self, stream: Stream, fixed: Tree, carry: Tree, count: int, limit: float
    ) -> Stretch | None:
        taken: list[tuple[Tree, Cursor]] = []
        rows, held = [], programs.signature((fixed, carry))
        if self._group.shared:
            count = stream.peek(count)
        for _ in range(count):
            try:
                if not (len(stream) or stream.peek()):
                    break
                batch = stream.upcoming()
                program = self.engine.program(fixed, carry, batch, held)
            except BaseException as error:
                if not taken:
                    raise
                stream.fail_later(error)
                break
            taken.append((batch, stream.drop()))
            carry, row = program.one(fixed, carry, batch)
            rows.append(row)
            held = held if program.steady else programs.signature((fixed, carry))
        if not taken:
            return None
        if len(taken) == count < limit:  # at the limit the run may end, and the batch be lost
            stream.send_ahead()

        def repeat(carry: Tree, i: int) -> Stretch:
            return self._single(fixed, carry, *taken[i])

        return Stretch(carry, *tabulate(rows), taken[-1][1], lambda i: taken[i][0], repeat)

    def _single(self, fixed: Tree, carry: Tree, batch: Tree, cursor: Cursor) -> Stretch:
        def repeat(carry: Tree, _: int) -> Stretch:
            return self._single(fixed, carry, batch, cursor)

        carry, row = self.engine.program(fixed, carry, batch).one(fixed, carry, batch)
        return Stretch(carry, *tabulate([row]), cursor, lambda _: batch, repeat)

    def _empty(self) -> ArgumentError:
        return self._group.agree(
            ArgumentError(
                f"{self._name} gave no batches. If it is a generator, it is used up after one "
                "pass; give a list, or an object that can be iterated again."
            )
        )


def _many(
    program: Program,
    blocks: Blocks,
    block: Block,
    fixed: Tree,
    carry: Tree,
    cursor: Cursor,
    count: int,
) -> Stretch:
    first, order = cursor.batch, blocks.order
    bounds = np.array([0, count], np.int32) + (first - block.span.start)
    size = blocks.data.batch_size
    carry, rows = program.many(fixed, carry, block.arrays, block.order, bounds, size)
    if first + count == blocks.count:
        blocks.shuffle_ahead()

    def repeat(carry: Tree, i: int) -> Stretch:
        return _many(program, blocks, block, fixed, carry, cursor.replace(batch=first + i), 1)

    table, after = tabulate([rows], count), cursor.replace(batch=first + count)
    return Stretch(carry, *table, after, lambda i: blocks.batch(order, first + i), repeat)


def _pace(stretch: Stretch, began: float) -> int:
    rate = len(stretch) / (time.perf_counter() - began)
    return int(max(1, rate * _SECONDS, min(_SHARING_STEPS, rate * _MAX_SECONDS)))
