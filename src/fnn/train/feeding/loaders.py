"""Iterables of the user's own: reading one pass, and finding the same place again."""

import contextlib
import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import xxhash

from fnn.core.errors import ArgumentError
from fnn.core.keys import unwrap_key
from fnn.data.batches import Batches, iterate_at
from fnn.parallel.devices import is_global
from fnn.store import values
from fnn.train.feeding.cursor import Cursor

_END = object()


def check(data: object, name: str) -> None:
    bare = isinstance(data, tuple) and data and all(hasattr(item, "shape") for item in data)
    iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")
    if bare or hasattr(data, "shape") or isinstance(data, Mapping | str) or not iterable:
        raise ArgumentError(
            f"{name} must be an iterable of batches; got {type(data).__name__}. "
            "Wrap arrays as fnn.data.Batches((inputs, targets), batch_size)."
        )


def length(data: Any) -> int | None:
    try:
        count = len(data)
    except TypeError:  # a DataLoader has the method even when its dataset has not
        return None
    return count if count < 2**48 else None  # Grain's endless datasets have a huge length


def is_stream(data: object) -> bool:
    """Whether `data` is a generator or the like, which can only go on from where it stands."""
    if not isinstance(data, Iterator):
        return False
    # An `__iter__` that names no attribute and no function can only return the object.
    if (code := getattr(type(data).__iter__, "__code__", None)) is not None:
        return not code.co_names
    return type(data).__module__ in ("builtins", "itertools")


def has_state(holder: object) -> bool:
    return hasattr(holder, "get_state") and hasattr(holder, "set_state")


def bookmark(holder: Any) -> str | None:
    return values.dumps(holder.get_state(), "the data's state") if has_state(holder) else None


def restore(holder: Any, mark: str) -> None:
    if not has_state(holder):
        raise ArgumentError("cannot resume: the data had get_state and set_state, and has not")
    holder.set_state(values.loads(mark, holder.get_state() if values.holds_classes(mark) else None))


class Pass:
    """The rest of a pass from `cursor`: each batch, and the place after it.

    A state may be the loader's own or, as in Grain, that of its iterator. The caller restores the
    former. With `marking`, each place has a bookmark. `resumed` says that `cursor` is from a
    checkpoint.
    """

    def __init__(self, data: Any, cursor: Cursor, marking: bool, resumed: bool) -> None:
        self._resumed = resumed
        self._data, self._cursor, self._marking = data, cursor, marking
        self._opened: Iterator[Any] | None = None
        self._items: Iterator[Any] | None = None

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> tuple[Any, Cursor]:
        if self._items is None:
            self._items = self._open()
        item, cursor = next(self._items), self._cursor
        holder = self._data if has_state(self._data) else self._opened
        opening = cursor.opening if cursor.batch else _hash(item)
        self._cursor = cursor.replace(
            batch=cursor.batch + 1,
            bookmark=bookmark(holder) if self._marking else None,
            opening=opening,
            first=cursor.first or opening,
            closing=None,
            unsure=False,
        )
        return item, self._cursor

    def marked(self, cursor: Cursor) -> Cursor:
        """`cursor` with the iterator's state, which spares a later call the skipping."""
        if cursor is self._cursor and cursor.bookmark is None and not has_state(self._data):
            with contextlib.suppress(ArgumentError):
                return cursor.replace(bookmark=bookmark(self._opened))
        return cursor

    def _open(self) -> Iterator[Any]:
        data, cursor = self._data, self._cursor
        if self._resumed and cursor.closing is not None and not has_state(data):
            items = self._iterate()  # its state may tell the loader which pass comes next
            restore(self._opened, cursor.closing)
            next(items, None)
        items = self._iterate()
        if cursor.unsure:
            return self._go_on(items)
        if self._resumed and cursor.first and isinstance(data, Sequence) and not has_state(data):
            _warn_if_other(data, cursor)
        elif self._resumed and cursor.first and not cursor.batch:
            return self._after_whole_passes(items)
        if cursor.bookmark is not None:
            if not has_state(data):
                restore(self._opened, cursor.bookmark)
            return items
        if not cursor.batch or isinstance(data, Sequence):
            return itertools.islice(items, cursor.batch, None)
        first = next(items, _END)
        if not (isinstance(data, Batches) and cursor.opening in (None, _hash(first))):
            warnings.warn(
                f"going on by skipping {cursor.batch} batches, which is exact only if the data "
                "repeats its order. Give it get_state and set_state to be sure.",
                stacklevel=1,
            )
        return itertools.islice(items, cursor.batch - 1, None)

    def _iterate(self) -> Iterator[Any]:
        data, epoch = self._data, self._cursor.epoch
        self._opened = iterate_at(data, epoch) if isinstance(data, Batches) else iter(data)
        # itertools would call `iter` on it again, at which some loaders start over.
        return map(next, itertools.repeat(self._opened))

    def _after_whole_passes(self, items: Iterator[Any]) -> Iterator[Any]:
        """A loader that begins as the run did has either one order, or gone back to its first."""
        data = self._data
        if isinstance(data, Batches | Iterator) or has_state(data) or has_state(self._opened):
            return items
        first = [*itertools.islice(items, 1)]
        if _hash(first) == self._cursor.first:
            items = self._iterate()
            if _hash(first := [*itertools.islice(items, 1)]) != self._cursor.first:
                warnings.warn(
                    "this data has a new order in each pass, and has gone back to those of the "
                    "run's first passes. Give it get_state and set_state to resume exactly.",
                    stacklevel=1,
                )
        return itertools.chain(first, items)

    def _go_on(self, items: Iterator[Any]) -> Iterator[Any]:
        """Go on from an earlier call. Its first batch shows whether the loader has started over."""
        data, cursor = self._data, self._cursor
        if (first := next(items, _END)) is _END:
            return items
        if _hash(first) == cursor.opening:
            if cursor.bookmark is not None and has_state(self._opened) and not has_state(data):
                restore(self._opened, cursor.bookmark)
                return items
            return itertools.islice(items, cursor.batch - 1, None)
        if length(data) and not has_state(data) and not has_state(self._opened):
            warnings.warn(
                f"the last call stopped {cursor.batch} batches into a pass, and this data does not "
                "begin as that did, so it is read from its start. If it reshuffles, short calls "
                "do not see each example once; give it get_state and set_state.",
                stacklevel=1,
            )
        self._cursor = Cursor(
            cursor.epoch, carried=cursor.carried + cursor.batch, first=cursor.first
        )
        return itertools.chain([first], items)


def _warn_if_other(data: Sequence[Any], cursor: Cursor) -> None:
    if cursor.opening in (None, cursor.first) and _hash(data[0]) != cursor.first:
        warnings.warn("the run goes on with data whose first batch has changed", stacklevel=1)


def _hash(batch: Any) -> str:
    digest = xxhash.xxh3_64()
    for leaf in jax.tree.leaves(batch):
        if leaf is not _END:
            own = leaf.addressable_data(0) if is_global(leaf) else leaf
            digest.update(
                np.asarray(unwrap_key(own) if isinstance(own, jax.Array) else own).tobytes()
            )
    return digest.hexdigest()
