"""The full batches of a `Batches` on the device: all at once if that is cheap, else in blocks."""

import concurrent.futures
import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from numpy.typing import NDArray

from fnn.core.paths import Tree
from fnn.data import batches
from fnn.data.batches import Batches
from fnn.parallel.devices import default_device
from fnn.parallel.placement import Placement, put_whole
from fnn.train.feeding.cursor import Cursor
from fnn.train.feeding.streams import as_arrays

# The CPU device makes a copy of what it is given, so it gets no more than this at once.
MAX_COPIED_BYTES = 2**26
BLOCK_BYTES = 2**23

Order: TypeAlias = NDArray[np.int32] | None


class Block(NamedTuple):
    """The batches numbered `span`, which are the rows of `arrays` taken in `order`."""

    span: range
    arrays: Tree
    order: Order


class Blocks:
    """Holds the first `count` batches of each epoch. The others must be sent one by one."""

    def __init__(self, data: Batches, placement: Placement | None, advancing: bool) -> None:
        self.data, self._placement, self._advancing = copy.copy(data), placement, advancing
        self.count = data.examples // data.batch_size
        self._whole = None
        if placement and placement.mesh.is_multi_process:
            self.count = 0
        elif _is_kept_whole(data, placement):
            self._whole = put_whole(placement, jax.tree.map(_loaded, data.arrays))
        elif placement and placement.mesh.size > 1:  # each would be sent all of every block
            self.count = 0
        self.is_whole = self._whole is not None
        batch_bytes = _bytes(jax.tree.leaves(data.arrays)) * data.batch_size // data.examples
        self._length = max(1, min(self.count, BLOCK_BYTES // max(1, batch_bytes)))
        self._reader = concurrent.futures.ThreadPoolExecutor(1)
        self.sample = self.batch(None, 0)
        self._shuffled: tuple[int, Order] | None = None

    def start(self, cursor: Cursor) -> Iterator[tuple[Tree, Cursor]]:
        """Begin a pass. Returns the batches beyond `count`, and the place after each."""
        self._epoch, self.order = cursor.epoch, self._shuffle(cursor.epoch)
        span = range(0 if self._whole is None else self.count)
        self._block = Block(span, self._whole, self.order)
        self._coming: concurrent.futures.Future[Tree] | None = None
        first = max(cursor.batch, self.count)
        rest = batches.read(self.data, self.order, first, self._placement)
        return zip(
            rest, (cursor.replace(batch=n) for n in itertools.count(first + 1)), strict=False
        )

    def shuffle_ahead(self) -> None:
        """Work out the next epoch's order, while the device is busy with the end of this one."""
        if self._advancing:
            self._shuffle(self._epoch + 1)

    def batch(self, order: Order, number: int) -> Tree:
        return as_arrays(next(batches.read(self.data, order, number, self._placement)))

    def holding(self, position: int) -> Block:
        """The block with batch number `position`. Within an epoch, ask in rising order."""
        if position not in self._block.span:
            first = position - position % self._length
            span = range(first, min(first + self._length, self.count))
            arrays = self._coming.result() if self._coming else self._gather(first)
            self._block = Block(span, put_whole(self._placement, arrays), None)
            if span.stop < self.count:
                self._coming = self._reader.submit(self._gather, span.stop)
        return self._block

    def _shuffle(self, epoch: int) -> Order:
        if self._shuffled is None or self._shuffled[0] != epoch:
            self._shuffled = epoch, batches.order(self.data, epoch)
        return self._shuffled[1]

    def _gather(self, first: int) -> Tree:
        # The last block is padded to the same shape, so that the step compiles once.
        size = self.data.batch_size
        rows = np.arange(first * size, (first + self._length) * size)
        rows = np.minimum(rows, self.data.examples - 1)
        index = rows if self.order is None else self.order[rows]
        return jax.tree.map(lambda array: array[index], self.data.arrays)


def _is_kept_whole(data: Batches, placement: Placement | None) -> bool:
    if (wanted := batches.on_device(data)) is not None:
        return wanted
    on_host = [leaf for leaf in jax.tree.leaves(data.arrays) if not isinstance(leaf, jax.Array)]
    if any(type(leaf) is not np.ndarray for leaf in on_host):  # it lies in a file
        return False
    devices = placement.mesh.devices.flat if placement else [default_device()]
    return _bytes(on_host) <= min(map(_room, devices))


def _loaded(leaf: Any) -> Any:
    return leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)


def _room(device: Any) -> int:
    """Most of what is free is left to the step, which has not yet taken its share."""
    stats = device.memory_stats() or {}
    if "bytes_limit" not in stats:
        return MAX_COPIED_BYTES
    return int(max(stats["bytes_limit"] - stats.get("bytes_in_use", 0), 0) // 4)


def _bytes(leaves: list[Any]) -> int:
    return sum(leaf.nbytes for leaf in leaves)
