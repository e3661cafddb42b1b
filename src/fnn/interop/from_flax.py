"""Flax modules as children of an fnn model."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fnn.core import fields
from fnn.core.declarations import Buffer, Param, Part
from fnn.core.effects import binding_of, is_training, next_key
from fnn.core.errors import ArgumentError
from fnn.core.keys import is_key
from fnn.core.module import Module
from fnn.core.paths import Tree, flatten, join, nest, refill
from fnn.interop.versions import import_nnx

# Keywords by which a Linen module is told its mode, and their values in training.
_MODE_KEYWORDS = {
    **dict.fromkeys(("train", "training", "is_training"), True),
    **dict.fromkeys(("deterministic", "use_running_average"), False),
}


def from_linen(module: Any, *example: Any, streams: Sequence[str] = ("dropout",)) -> Module:
    """Wrap a Flax Linen module as an fnn layer.

    The module's `"params"` become the layer's parameters. Its other collections, such as
    `"batch_stats"`, become buffers, which it can update in training. fnn passes the mode through
    whichever of `train`, `training`, `is_training`, `deterministic` and `use_running_average` the
    module's `__call__` takes, unless the module has that as an attribute that is set.

    Args:
        module: An instance of a `linen.Module`, without its variables.
        *example: The module's positional inputs, from which Linen infers its sizes. Only their
            shapes and types are used.
        streams: The names of the random streams that get a fresh key in each training call.

    Returns:
        A layer that takes the module's inputs. Its weights come from `init`, like any layer's.

    >>> from flax import linen
    >>> layer = fnn.interop.from_linen(linen.Dense(2), jnp.ones((1, 3)))
    >>> layer.init(jax.random.key(0))["kernel"].shape
    (3, 2)
    """
    leaves, structure = jax.tree.flatten(example)
    shapes = tuple((jnp.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)
    return FromLinen(_LinenInit(module, structure, shapes), tuple(streams))


def from_nnx(make: Callable[[Any], Any]) -> Module:
    """Wrap a Flax NNX module as an fnn layer.

    Each `nnx.Param` becomes a parameter and each other variable a buffer, under its own path. Every
    call puts the module in the mode of the fnn model. In training, its random streams get fresh
    keys.

    Args:
        make: A function that takes an `nnx.Rngs` and builds the module. It is a function, and not
            the module itself, so that `init` can draw the weights from its own key.

    Returns:
        A layer that takes the module's inputs. Its weights come from `init`, like any layer's.

    Raises:
        ArgumentError: `make` is not a function, a class or a `functools.partial`.
        MissingExtraError: The installed NNX cannot be imported under this version of JAX.

    >>> from flax import nnx  # doctest: +SKIP
    >>> layer = fnn.interop.from_nnx(lambda rngs: nnx.Linear(3, 2, rngs=rngs))  # doctest: +SKIP
    >>> layer.init(jax.random.key(0))["kernel"].shape  # doctest: +SKIP
    (3, 2)
    """
    if not (inspect.isroutine(make) or isinstance(make, type | functools.partial)):
        raise ArgumentError(
            "from_nnx takes a function, such as lambda rngs: nnx.Linear(3, 2, rngs=rngs)"
        )
    import_nnx()
    return FromNNX(_NNXInit(make))


class Foreign(Module):
    """Declares the arrays that `whole(key)` returns by path; those in `trained` as parameters."""

    def _declare(
        self, whole: Callable[[jax.Array], dict[str, Any]], trained: Callable[[str], bool]
    ) -> None:
        found = jax.eval_shape(lambda: whole(jax.random.key(0)))
        kinds = {path: Param if trained(path) else Buffer for path in found}
        tree = nest({p: kinds[p](s.shape, Part(whole, p), dtype=s.dtype) for p, s in found.items()})
        for name, value in tree.items():
            setattr(self, name, value)

    def _items(self) -> dict[str, Any]:
        """The bound parameters and Buffers, by path."""
        items = ((join(*names), item) for names, item in fields.walk(vars(self)))
        return {path: item for path, item in items if path in self._fnn_declared}

    def _keys(self, count: int) -> list[jax.Array] | None:
        """Fresh keys, or None if the call has no key to draw from."""
        if not count or binding_of(self).frame.key is None:
            return None
        return list(jax.random.split(next_key(self), count))


@dataclasses.dataclass(frozen=True)
class _LinenInit:
    module: Any
    structure: Any
    shapes: tuple[tuple[tuple[int, ...], Any], ...]

    def mode(self, train: bool) -> dict[str, bool]:
        takes = inspect.signature(self.module.__call__).parameters
        free = (k for k in _MODE_KEYWORDS if k in takes and getattr(self.module, k, None) is None)
        return {keyword: _MODE_KEYWORDS[keyword] == train for keyword in free}

    def variables(self, key: jax.Array) -> dict[str, Tree]:
        from flax.core import meta

        example = jax.tree.unflatten(self.structure, [jnp.zeros(*shape) for shape in self.shapes])
        return dict(meta.unbox(self.module.init(key, *example, **self.mode(False))))

    def __call__(self, key: jax.Array) -> dict[str, Any]:
        variables = self.variables(key)
        return flatten(variables.pop("params", {})) | flatten(variables)


class FromLinen(Foreign):
    def __init__(self, source: _LinenInit, streams: tuple[str, ...]) -> None:
        self._source, self._streams = source, streams
        variables = jax.eval_shape(lambda: source.variables(jax.random.key(0)))
        self._collections = [name for name in variables if name != "params"]
        self._declare(source, flatten(variables.get("params", {})).__contains__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        items, train = self._items(), is_training(self)
        buffers = {path: item for path, item in items.items() if isinstance(item, Buffer)}
        variables = nest({path: buffer.value for path, buffer in buffers.items()})
        variables["params"] = nest({p: item for p, item in items.items() if p not in buffers})
        keys = self._keys(len(self._streams)) if train else None
        output, updated = self._source.module.apply(
            variables,
            *args,
            rngs=dict(zip(self._streams, keys, strict=True)) if keys else {},
            mutable=self._collections if train else [],
            **self._source.mode(train) | kwargs,
        )
        for path, value in flatten(updated).items():
            buffers[path].set(value)
        return output


@dataclasses.dataclass(frozen=True)
class _NNXInit:
    make: Callable[[Any], Any]

    def split(self, module: Any) -> tuple[Any, list[Tree]]:
        """The graph, and the parameters, random streams and other state."""
        from flax import nnx

        graph, *states = nnx.split(module, nnx.Param, nnx.RngState, ...)
        return graph, states

    def __call__(self, key: jax.Array) -> dict[str, Any]:
        from flax import nnx

        _, (params, _, rest) = self.split(self.make(nnx.Rngs(key)))
        return _values(params) | _values(rest)


@functools.lru_cache(maxsize=32)
def _abstract(source: _NNXInit) -> tuple[Any, list[Tree]]:
    from flax import nnx

    return source.split(nnx.eval_shape(lambda: source.make(nnx.Rngs(0))))


def _values(state: Any) -> dict[str, Any]:
    from flax import nnx

    return flatten(nnx.to_pure_dict(state))


class FromNNX(Foreign):
    def __init__(self, source: _NNXInit) -> None:
        self._source = source
        self._declare(source, _values(_abstract(source)[1][0]).__contains__)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        from flax import nnx

        (graph, states), items, train = _abstract(self._source), self._items(), is_training(self)
        values = {p: item.value if isinstance(item, Buffer) else item for p, item in items.items()}
        streams = _values(states[1])
        seeds = [path for path, leaf in streams.items() if is_key(leaf)]
        keys = [next_key(self) if train else jax.random.key(0) for _ in seeds]
        values |= {
            path: jnp.zeros(leaf.shape, leaf.dtype)
            for path, leaf in streams.items()
            if path not in seeds
        }
        for path, key in zip(seeds, keys, strict=True):
            values[path] = jax.random.split(key, streams[path].shape)

        filled = [jax.tree.map(lambda leaf: leaf, state) for state in states]
        for state in filled:
            nnx.replace_by_pure_dict(state, refill(nnx.to_pure_dict(state), values))
        module = nnx.merge(graph, *filled, copy=True)
        module.train() if train else module.eval()
        output = module(*args, **kwargs)
        for path, value in _values(self._source.split(module)[1][2]).items():
            if path in items and value is not values[path]:
                items[path].set(value)
        return output
