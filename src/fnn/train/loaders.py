"""Iterables of the user's own: their length, and where they stand."""

import base64
import itertools
import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from fnn.core.errors import ArgumentError

# What a loader's `get_state` gave, as JSON text. None if it has no such method.
Bookmark: TypeAlias = str | None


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


def read(
    data: Any, position: int, saved: Bookmark, marking: bool
) -> Iterator[tuple[Any, Bookmark]]:
    """One pass from `saved`, or else from batch `position`: each batch, and the place after it.

    The state may be the loader's own or, as in Grain, that of its iterator.
    """
    holder = data if _has_state(data) else iter(data)
    if saved is not None:
        if not _has_state(holder):
            raise ArgumentError("cannot resume: the data had get_state and set_state, and has not")
        entry = json.loads(saved)
        holder.set_state(base64.b64decode(entry["bytes"]) if "bytes" in entry else entry["json"])
    elif position and not isinstance(data, Sequence):
        warnings.warn(
            f"resuming by skipping {position} batches, which is exact only if the data repeats "
            "its order. Give it get_state and set_state to be sure.",
            stacklevel=1,
        )
    for item in itertools.islice(holder, position if saved is None else 0, None):
        yield item, bookmark(holder) if marking else None


def bookmark(holder: Any) -> Bookmark:
    if not _has_state(holder):
        return None
    if isinstance(state := holder.get_state(), bytes):
        return json.dumps({"bytes": base64.b64encode(state).decode()})
    try:
        return json.dumps({"json": state})
    except TypeError as error:
        raise ArgumentError(f"the data's get_state must give bytes or JSON: {error}") from None


def _has_state(holder: object) -> bool:
    return hasattr(holder, "get_state") and hasattr(holder, "set_state")
