"""The lists, tuples and dicts in which a module keeps its children and settings."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fnn.core.paths import join


class FrozenDict(Mapping[Any, Any]):
    """A dict attribute, once its module is frozen."""

    def __init__(self, items: Mapping[Any, Any]) -> None:
        self._items = dict(items)

    def __getitem__(self, key: Any) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __repr__(self) -> str:
        return repr(self._items)


def is_module(item: Any) -> bool:
    """`isinstance(item, Module)`, for the files that `Module` itself is built on."""
    return hasattr(type(item), "_fnn_wraps")


def transform(value: Any, fn: Callable[[str, Any], Any], path: str = "") -> Any:
    """Apply `fn(path, item)` to every item in nested containers, and make those immutable."""
    if isinstance(value, Mapping):
        return FrozenDict({k: transform(v, fn, join(path, str(k))) for k, v in value.items()})
    if isinstance(value, list | tuple):
        items = (transform(v, fn, join(path, str(i))) for i, v in enumerate(value))
        return getattr(value, "_make", tuple)(items)
    return fn(path, value)


def walk(value: Any, names: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Every item in nested containers, with the names that lead to it."""
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from walk(item, (*names, str(key)))
    else:
        yield names, value


def identity(value: Any) -> object:
    """What equality compares. Order and types count: `1` and `1.0` trace differently."""
    if isinstance(value, Mapping):
        return dict, tuple((key, identity(item)) for key, item in value.items())
    if isinstance(value, tuple):
        return type(value), tuple(map(identity, value))
    return type(value), value
