"""The errors fnn raises. Each also derives from the matching built-in."""

import difflib
import importlib
from collections.abc import Iterable
from typing import Any


class Error(Exception):
    """The base class of fnn's errors. Each subclass also derives from the matching built-in.

    Your own layers can raise these errors too, with a message as the one argument.

    Attributes:
        layer: The path and class of the layer that was running, or None if there was none. The
            message begins with it.

    >>> model = fnn.nn.Sequential(head=fnn.nn.Linear(3, 2))
    >>> try:
    ...     model.apply(model.init(jax.random.key(0)), jnp.ones(4))
    ... except fnn.Error as error:
    ...     print(error.layer)
    head (Linear)
    """

    def __init__(self, message: str, *, layer: str | None = None) -> None:
        super().__init__(message)
        self.layer = layer

    def __str__(self) -> str:
        return f"{self.layer}: {self.args[0]}" if self.layer else str(self.args[0])


class ArgumentError(Error, ValueError):
    """Raised for an option or a value that a function does not accept. It is a `ValueError`.

    >>> fnn.Context(train="yes")
    Traceback (most recent call last):
    fnn.core.errors.ArgumentError: train must be True or False, known while tracing; got 'yes'
    """


class ShapeError(Error, ValueError):
    """Raised when an array has the wrong shape. It is a `ValueError`.

    >>> model = fnn.nn.Linear(3, 2)
    >>> model.apply(model.init(jax.random.key(0)), jnp.ones(4))
    Traceback (most recent call last):
    fnn.core.errors.ShapeError: Linear: expected ...
    """


class TreeError(Error, ValueError):
    """Raised when a nested collection of arrays, such as the parameters, does not fit its use.

    The message lists every path that is missing, extra or misshapen. It is also raised for a tree
    that cannot be saved. It is a `ValueError`.

    >>> fnn.nn.Linear(3, 2).apply({"weight": jnp.ones((3, 2))}, jnp.ones(3))
    Traceback (most recent call last):
    fnn.core.errors.TreeError: the parameters do not fit Linear:
      missing: bias float32[2]
    """


class DefinitionError(Error, TypeError):
    """Raised when a module is written or called in a way that cannot work. It is a `TypeError`.

    The usual causes are an array stored as an attribute, and a direct call without parameters.

    >>> fnn.nn.Linear(3, 2)(jnp.ones(3))
    Traceback (most recent call last):
    fnn.core.errors.DefinitionError: Linear was called without its parameters. ...
    """


class FrozenError(Error, AttributeError):
    """Raised when a module is changed after its `__init__` returned. It is an `AttributeError`.

    Keep changing state in an `fnn.Buffer`, and swap layers with `fnn.replace`.

    >>> fnn.nn.Linear(3, 2).bias = None
    Traceback (most recent call last):
    fnn.core.errors.FrozenError: cannot change Linear.bias: a module is frozen ...
    """


class EffectError(Error, RuntimeError):
    """Raised when a layer asks for something that the running call cannot give.

    The usual causes are a random draw in a call that has no key, and a draw or a buffer write
    inside a JAX transform, where it would be lost or repeated. It is a `RuntimeError`.

    >>> fnn.nn.Dropout(0.5).run({}, fnn.Context(train=True), jnp.ones(4))
    Traceback (most recent call last):
    fnn.core.errors.EffectError: Dropout: needs a random key, and the Context has none. ...
    """


class FileError(Error, OSError):
    """Raised when a file is absent, damaged, in the way or not writable. It is an `OSError`.

    >>> fnn.Checkpoints(folder).restore()
    Traceback (most recent call last):
    fnn.core.errors.FileError: ... holds no checkpoint
    """


class ClusterError(Error, RuntimeError):
    """Raised when another process of a cluster has failed, has died or cannot be reached.

    The other process's log has the cause. Restart all the processes to go on from the last
    checkpoint. It is a `RuntimeError`.

    >>> issubclass(fnn.ClusterError, RuntimeError)
    True
    """


class MissingExtraError(Error, ImportError):
    """Raised when a feature needs an optional library that is not installed.

    The message names the library and the extra of fnn that includes it. It is an `ImportError`.

    >>> try:
    ...     callbacks = [fnn.TensorBoard(folder)]
    ... except fnn.MissingExtraError:
    ...     callbacks = []
    """


ExtraError = MissingExtraError  # the name in pickles of the first release


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        library = module.partition(".")[0]
        raise MissingExtraError(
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
