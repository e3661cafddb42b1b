"""Minibatches of arrays."""

from collections.abc import Iterator
from typing import Any, TypeGuard

import jax
import numpy as np
from numpy.typing import NDArray

from fnn.checks.arguments import check_int
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.paths import Tree, describe, flatten
from fnn.data.rows import check_arrays, fingerprint, permutation
from fnn.parallel.placement import Placement

# A subclass that defines one of these has a say in its batches.
_DECIDING = {"__iter__", "__len__", "epoch", "get_state", "arrays", "batch_size", "seed", "shuffle"}


class Batches:
    """Cuts arrays into batches, as PyTorch's `DataLoader` does with a `TensorDataset`.

    Each `for` loop over the object is its next epoch, and `len` is the number of batches. `fnn.fit`
    numbers the epochs itself, so that a resumed run sees the same order. Of a subclass that
    overrides `__iter__` or `epoch`, it takes the batches one by one.

    Args:
        arrays: An array, or a tuple or dict of arrays, each with a row for each example. A batch
            has the same structure. They may be memory-mapped.
        batch_size: The number of examples in a batch. The last batch may have fewer.
        shuffle: Draw a new order in each epoch.
        seed: The shuffled order depends only on this and on the epoch.
        drop_last: Leave out the last batch if it is short.
        on_device: Whether `fnn.fit` and `fnn.evaluate` keep all the arrays on the device, or send
            them a few batches at a time. By default they are kept there if they take at most a
            quarter of its free memory, or 64 MiB on the CPU, and are not memory-mapped. A run on
            several processes never keeps them.

    Raises:
        ShapeError: The arrays differ in length, or there is no batch at all.
        ArgumentError: An option is out of range, or `arrays` holds something other than numbers.

    >>> for x, y in fnn.data.Batches((np.arange(5), -np.arange(5)), 3):
    ...     print(x, y)
    [0 1 2] [ 0 -1 -2]
    [3 4] [-3 -4]
    """

    _on_device: bool | None = None

    def __init__(
        self,
        arrays: Tree,
        batch_size: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        on_device: bool | None = None,
    ) -> None:
        self.batch_size = check_int("batch_size", batch_size)
        self.seed = check_int("seed", seed, 0)
        self.shuffle, self.drop_last = shuffle, drop_last
        if on_device not in (None, True, False):
            raise ArgumentError(f"on_device must be True, False or None; got {on_device!r:.80}")
        self._on_device = on_device
        self.arrays, self.examples = check_arrays(arrays)
        if len(self) == 0:
            needed = f", and drop_last needs {batch_size}" if self.examples else ""
            raise ShapeError(f"the data is empty: it has {self.examples} examples{needed}")
        self._passes = 0

    def __len__(self) -> int:
        full, rest = divmod(self.examples, self.batch_size)
        return full + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        self._passes += 1
        return self.epoch(self._passes - 1)

    def epoch(self, number: int, *, placement: Placement | None = None) -> Iterator[Any]:
        """The batches of one epoch. It does not count as a pass over the object.

        Args:
            number: The epoch, counted from 0. With `shuffle`, it decides the order.
            placement: Put each batch on these devices.

        Returns:
            An iterator of batches, each with the structure of `arrays`.

        Raises:
            ArgumentError: `number` is negative, or no integer.
        """
        return read(self, order(self, check_int("number", number, 0)), 0, placement)

    def __repr__(self) -> str:
        return f"Batches({self.examples:,} examples in {len(self):,} of {self.batch_size})"

    def _more_settings(self) -> dict[str, Any]:
        return {}


def is_plain(data: object) -> TypeGuard[Batches]:
    """Whether `data` is a Batches whose batches follow from its arrays and settings alone."""
    if not isinstance(data, Batches) or "epoch" in vars(data):
        return False
    added = (kind for kind in type(data).__mro__ if kind not in Batches.__mro__)
    return not any(_DECIDING & vars(kind).keys() for kind in added)


def on_device(data: Batches) -> bool | None:
    return data._on_device


def iterate_at(data: Batches, epoch: int) -> Iterator[Any]:
    """What a `for` loop over `data` gives in this epoch, through any method of a subclass."""
    data._passes = epoch
    return iter(data)


def order(data: Batches, epoch: int) -> NDArray[np.int32] | None:
    return permutation(data.examples, [data.seed, epoch]) if data.shuffle else None


def read(
    data: Batches, rows: NDArray[np.int32] | None, first: int, placement: Placement | None = None
) -> Iterator[Any]:
    """The batches from number `first` on, with the examples in the order of `rows`."""
    for start in range(first * data.batch_size, len(data) * data.batch_size, data.batch_size):
        span = slice(start, start + data.batch_size)
        index = span if rows is None else rows[span]
        if placement:
            numbers = range(data.examples)[span] if rows is None else rows[span]
            yield placement.put_batch(data.arrays, np.asarray(numbers))
        else:
            yield jax.tree.map(lambda array, index=index: array[index], data.arrays)


def settings(data: Batches) -> dict[str, Any]:
    """What must stay the same for a run to resume."""
    return {
        "batch_size": data.batch_size,
        "shuffle": bool(data.shuffle),
        "seed": data.seed if data.shuffle else None,
        "drop_last": bool(data.drop_last),
        "shape": " ".join(map(describe, flatten(data.arrays).values())),
        "fingerprint": fingerprint(data.arrays),
        **data._more_settings(),
    }
