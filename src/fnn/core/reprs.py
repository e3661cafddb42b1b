"""A module in at most a screen. Its arrays are left to `fnn.summary`.

Defaults are left out, repeats are counted, and the levels that do not fit are folded.
"""

import inspect
import itertools
from collections.abc import Mapping
from typing import Any

from fnn.core import fields
from fnn.core.declarations import Declaration

_WIDTH, _LINES = 100, 40


def show(module: Any) -> str:
    text = _show(module, 1)
    for depth in itertools.count(2):
        deeper = _show(module, depth)
        if deeper == text or deeper.count("\n") >= _LINES:
            break
        text = deeper
    return text


def titled(module: Any) -> str:
    """The name of a module's class, with its held mode and its precision."""
    settings = str(module._fnn_settings)
    return type(module).__name__ + (f"[{settings}]" if settings else "")


def _show(item: Any, depth: int) -> str:
    if fields.is_module(item):
        name = titled(item)
        if depth == 0 and _holds_modules(vars(item)):
            return f"{name}(...)"
        defaults = inspect.signature(type(item).__init__).parameters
        parts = [
            ("" if key.isdigit() else f"{key}=") + _show(value, max(depth - 1, 0))
            for key, value in vars(item).items()
            if not (key.startswith(("_", "torch_convention")) or isinstance(value, Declaration))
            and not _is_default(value, defaults.get(key))
        ]
        return _enclosed(f"{name}(", parts, ")")
    if not _holds_modules(item):
        return getattr(item, "__name__", None) or repr(item)
    if isinstance(item, Mapping):
        return _enclosed("{", [f"{key!r}: {_show(v, depth)}" for key, v in item.items()], "}")
    runs = [(len([*run]), _show(value, depth)) for value, run in itertools.groupby(item)]
    return _enclosed("[", [f"{n} x {text}" if n > 1 else text for n, text in runs], "]")


def _holds_modules(value: Any) -> bool:
    return any(fields.is_module(item) for _, item in fields.walk(value))


def _is_default(value: Any, parameter: inspect.Parameter | None) -> bool:
    """A layer may have spelt its default out for each axis."""
    default = parameter.default if parameter else None
    items = [item for _, item in fields.walk(value)]
    return bool(value == default or (items and all(item == default for item in items)))


def _enclosed(opening: str, parts: list[str], closing: str) -> str:
    if len(line := ", ".join(parts)) <= _WIDTH and "\n" not in line:
        return opening + line + closing
    return opening + "".join(f"\n{part}," for part in parts).replace("\n", "\n  ") + f"\n{closing}"
