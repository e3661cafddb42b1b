"""The errors fnn raises. Each also derives from the matching built-in."""

import difflib
import importlib
import math
import numbers
from collections.abc import Iterable
from typing import Any


class Error(Exception):
    """Base class of fnn's errors. `layer` names the layer that was running, if one was."""

    def __init__(self, message: str, *, layer: str | None = None) -> None:
        super().__init__(message)
        self.layer = layer

    def __str__(self) -> str:
        return f"{self.layer}: {self.args[0]}" if self.layer else str(self.args[0])


class ArgumentError(Error, ValueError):
    """An option or a value is not one that the callee accepts."""


class ShapeError(Error, ValueError):
    """An array has the wrong shape."""


class TreeError(Error, ValueError):
    """A tree of arrays lacks paths, has extra ones, or holds misshapen arrays."""


class DefinitionError(Error, TypeError):
    """A module is written in a way that cannot work."""


class FrozenError(Error, AttributeError):
    """A module was changed after its construction."""


class EffectError(Error, RuntimeError):
    """A key was drawn or a buffer written where the effect would be lost or repeated."""


class FileError(Error, OSError):
    """A file is absent, damaged or in the way."""


class ClusterError(Error, RuntimeError):
    """Another process of the cluster failed, died or cannot be reached."""


class ExtraError(Error, ImportError):
    """An optional library is not installed."""


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        library = module.partition(".")[0]
        raise ExtraError(
            f"{purpose} needs {library}, from fnn's {extra} extra: pip install {library}"
        ) from error


def nearest(word: str, options: Iterable[str], count: int = 1) -> str:
    """The options that look most like `word`, quoted for a message."""
    return ", ".join(map(repr, difflib.get_close_matches(word, list(options), count, cutoff=0)))


def check_choice(name: str, value: object, options: Iterable[str]) -> None:
    options = list(options)
    if not isinstance(value, str) or value not in options:
        raise ArgumentError(
            f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}. "
            f"Did you mean {nearest(str(value), options)}?"
        )


def check_int(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ArgumentError(f"{name} must be an integer of at least {minimum}; got {value!r}")
    return int(value)


def check_real(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ArgumentError(f"{name} must be a number; got {value!r}")
    if not low <= float(value) <= high:
        raise ArgumentError(f"{name} must lie between {low:g} and {high:g}; got {value!r}")
    return float(value)


def check_direction(metric: str | None, mode: str) -> None:
    check_choice("mode", mode, ["min", "max"])
    if mode == "min" and (metric or "").endswith("accuracy"):
        raise ArgumentError(f"a lower {metric} is worse; pass mode='max'")
