"""Batches that go to the device one by one."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import numpy as np

from fnn.core.dtypes import check_integers
from fnn.core.paths import Tree, describe
from fnn.parallel.placement import Placement, group_of
from fnn.train.feeding.cursor import Cursor

# Entered around each wait for the user's loader.
Guard: TypeAlias = Callable[[], contextlib.AbstractContextManager[None]]

SAME = "Give each the same batches, or join their shares with placement.put_share"


class Stream:
    """Reads ahead in `items`."""

    def __init__(
        self,
        items: Iterator[tuple[Any, Cursor]],
        name: str,
        placement: Placement | None,
        guard: Guard = contextlib.nullcontext,
    ) -> None:
        self._items, self._name, self._placement, self._guard = items, name, placement, guard
        self._group = group_of(placement)
        self._ahead: collections.deque[tuple[Tree, Cursor]] = collections.deque()
        self._error: BaseException | None = None
        self._first = True

    def __len__(self) -> int:
        """The batches that have been read and not yet taken."""
        return len(self._ahead)

    def peek(self, count: int = 1) -> int:
        """Read up to `count` batches ahead, and return how many of them the pass still has."""
        if self._group.shared:  # a step that only some processes take would never end
            self._group.each(lambda: self._read(count))
            batches = [batch for batch, _ in self._ahead]
            what = f"the number or the shapes of the batches of {self._name}. {SAME}"
            self._group.check_equal(jax.tree.map(describe, batches), what)
            if self._first and batches:
                self._group.check_same(batches[0], f"the first batch of {self._name}. {SAME}")
            self._first = False
        else:
            self._read(count)
        return min(count, len(self._ahead))

    def upcoming(self) -> Tree:
        """The first batch that was read ahead, as the step takes it."""
        batch = self._ahead[0][0]
        return self._placement.put_batch(batch) if self._placement else batch

    def drop(self) -> Cursor:
        """Move past `upcoming`, and return the place after it."""
        return self._ahead.popleft()[1]

    def send_ahead(self) -> None:
        """While the device works, send it the next batch."""
        try:
            if not self._placement and self.peek():
                self._ahead[0] = jax.device_put(self._ahead[0][0]), self._ahead[0][1]
        except BaseException as error:
            self.fail_later(error)

    def fail_later(self, error: BaseException) -> None:
        """Raise at the next `peek`, so that the steps already taken can first be counted."""
        self._error = error
        self._ahead.clear()

    def _read(self, count: int) -> None:
        if self._error is not None:
            raise self._error
        while len(self._ahead) < count:
            with self._guard():
                found = next(self._items, None)
            if found is None:
                return
            self._ahead.append((as_arrays(found[0]), found[1]))


def as_arrays(batch: Any) -> Tree:
    return jax.tree.map(_snapshot, batch)


def _snapshot(leaf: Any) -> Any:
    """A copy, since a loader may refill its buffers while the device still reads them."""
    if isinstance(leaf, jax.Array):
        return leaf
    array = check_integers("a batch", np.asarray(leaf))
    return np.array(array, jax.dtypes.canonicalize_dtype(array.dtype))
