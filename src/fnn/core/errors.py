"""The errors fnn raises. Each also derives from the matching built-in."""

import difflib
import importlib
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


def suggestion(word: str, options: Iterable[str], count: int = 1) -> str:
    """A sentence after a space that asks for any options that are close to `word`, or else nothing.

    A path or a dotted key is also close to one that ends in it.
    """
    spelt = {option.lower(): option for option in options}
    word = word.lower()[:200]
    close = difflib.get_close_matches(word, spelt, count, cutoff=0.7 if len(word) > 2 else 0.5)
    close = close or [key for key in spelt if sorted(key) == sorted(word)]
    ending = [key for key in spelt if key.endswith((f"/{word}", f".{word}"))]
    chosen = [repr(spelt[key]) for key in (ending or close)[:count]]
    return f" Did you mean {' or '.join(chosen)}?" if chosen else ""
