"""The full batches of a `Batches` on the device: all at once if that is cheap, else in blocks."""

import concurrent.futures
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from fnn.core.paths import Tree
from fnn.data.batches import Batches
from fnn.parallel.placement import Placement, put_whole

# The CPU device makes a copy of what it is given, so it gets no more than this at once.
MAX_COPIED_BYTES = 2**26
BLOCK_BYTES = 2**23


class Block(NamedTuple):
    """The batches numbered `span`, which are the rows of `arrays` taken in `order`."""

    span: range
    arrays: Tree
    order: NDArray[np.int32] | None


class Blocks:
    """Holds the first `count` batches of each epoch. The others must be sent one by one."""

    def __init__(self, data: Batches, placement: Placement | None) -> None:
        self._data, self._placement = data, placement
        self.count = data.examples // data.batch_size
        self._whole = None
        if placement and placement.mesh.is_multi_process:
            self.count = 0
        elif _fits(data.arrays, placement):
            self._whole = put_whole(placement, data.arrays)
        elif placement and placement.mesh.size > 1:  # each would be sent all of every block
            self.count = 0
        batch_bytes = _bytes(jax.tree.leaves(data.arrays)) * data.batch_size // data.examples
        self._length = max(1, min(self.count, BLOCK_BYTES // max(1, batch_bytes)))
        self._reader = concurrent.futures.ThreadPoolExecutor(1)

    def start(self, order: NDArray[np.int32] | None) -> None:
        self._order = order
        self._block = Block(range(0 if self._whole is None else self.count), self._whole, order)
        self._coming: concurrent.futures.Future[Tree] | None = None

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

    def _gather(self, first: int) -> Tree:
        # The last block is padded to the same shape, so that the step compiles once.
        size = self._data.batch_size
        rows = np.arange(first * size, (first + self._length) * size)
        rows = np.minimum(rows, self._data.examples - 1)
        index = rows if self._order is None else self._order[rows]
        return jax.tree.map(lambda array: array[index], self._data.arrays)


def _fits(arrays: Tree, placement: Placement | None) -> bool:
    on_host = [leaf for leaf in jax.tree.leaves(arrays) if not isinstance(leaf, jax.Array)]
    if any(type(leaf) is not np.ndarray for leaf in on_host):  # it lies in a file
        return False
    device = placement.mesh.devices.flat[0] if placement else jax.local_devices()[0]
    room = (device.memory_stats() or {}).get("bytes_limit", 0) // 4
    return bool(_bytes(on_host) <= max(room, MAX_COPIED_BYTES))


def _bytes(leaves: list[Any]) -> int:
    return sum(leaf.nbytes for leaf in leaves)
