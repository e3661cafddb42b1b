"""How a module says which arrays it needs, without holding any."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from fnn.core.binding import Binding
from fnn.core.dependence import depends
from fnn.core.dtypes import narrowed
from fnn.core.errors import ArgumentError, EffectError, FrozenError, ShapeError
from fnn.core.keys import fold
from fnn.core.paths import describe

Initializer: TypeAlias = Callable[[jax.Array, tuple[int, ...], Any], jax.Array]


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Declaration:
    shape: tuple[int, ...]
    init: Initializer
    dtype: jnp.dtype[Any]

    def __init__(
        self, shape: Sequence[int], init: Initializer, *, dtype: DTypeLike = jnp.float32
    ) -> None:
        if not isinstance(shape, Sequence) or not all(map(_is_size, shape)):
            raise ArgumentError(f"shape must be a tuple of sizes, such as (3,); got {shape!r}")
        if not callable(init) or isinstance(init, type):
            raise ArgumentError(
                f"init must be an initializer, such as fnn.init.Normal(); got {init!r}"
            )
        vars(self).update(shape=tuple(map(int, shape)), init=init, dtype=jnp.dtype(dtype))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({describe(self)})"

    def _create(self, key: jax.Array, path: str) -> jax.Array:
        if jax.dtypes.canonicalize_dtype(self.dtype) != self.dtype:
            raise ArgumentError(f"{path} is {self.dtype}, which needs JAX's jax_enable_x64 setting")
        value = narrowed(self.init(key, self.shape, self.dtype), self.dtype, path)
        if value.shape != self.shape:
            raise ShapeError(f"{path} is {self.shape}, but its initializer gave {value.shape}")
        return value


def _is_size(size: object) -> bool:
    return isinstance(size, numbers.Integral) and not isinstance(size, bool) and int(size) >= 0


@dataclasses.dataclass(frozen=True)
class Part:
    """An initializer for the array at `path`, of several that `whole(key)` makes together."""

    whole: Callable[[jax.Array], Mapping[str, jax.Array]]
    path: str

    def __call__(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        return self.whole(key)[self.path]


@functools.lru_cache(maxsize=256)
def is_random(item: Declaration) -> bool:
    """Whether its values depend on the key."""
    key = jax.eval_shape(jax.random.key, 0)
    return depends(lambda key: item.init(key, item.shape, item.dtype), key)


def stacked_axes(init: Initializer) -> int:
    """How many leading axes of an array count copies of its layer, as under `Repeat`."""
    return getattr(init, "stacked_axes", 0)


def create_all(declarations: Mapping[str, Declaration], key: jax.Array) -> dict[str, jax.Array]:
    """Each array from the key of its path. The parts of a whole share the key of their layer."""
    arrays: dict[str, jax.Array] = {}
    wholes: dict[str, Mapping[str, jax.Array]] = {}
    for path, item in declarations.items():
        if isinstance(part := item.init, Part):
            layer = path.removesuffix(part.path)
            if layer not in wholes:
                wholes[layer] = part.whole(fold(key, *layer.split("/")))
            arrays[path] = jnp.asarray(wholes[layer][part.path], item.dtype)
        else:
            arrays[path] = item._create(fold(key, *path.split("/")), path)
    return arrays


class Param(Declaration):
    """A trained array."""


def param(shape: Sequence[int], init: Initializer, *, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """Declare a trained array, the counterpart of PyTorch's `nn.Parameter`.

    Assign the result to an attribute in a module's `__init__`. Nothing is allocated until
    `Module.init` creates the array.

    Args:
        shape: The size of each axis, such as `(width,)`, or `()` for a scalar.
        init: A function `init(key, shape, dtype)` that returns the initial values, such as
            `fnn.init.Normal()`.
        dtype: The type in which the array is stored.

    Returns:
        A placeholder, which cannot be computed with in `__init__`. During a call of the model, the
        attribute is the array itself.

    Raises:
        ArgumentError: `shape` is not a sequence of non-negative integers, or `init` is not a
            function. A class is refused too, so write `fnn.init.Normal()` with its parentheses.

    >>> class Scale(fnn.Module):
    ...     def __init__(self, width):
    ...         self.gain = fnn.param((width,), fnn.init.Constant(2.0))
    ...     def __call__(self, x):
    ...         return x * self.gain
    >>> Scale(2).init(jax.random.key(0))
    {'gain': Array([2., 2.], dtype=float32)}
    """
    return cast(jax.Array, Param(shape, init, dtype=dtype))


class Buffer(Declaration):
    """Declare an array that is not trained, such as a running mean.

    This is the counterpart of PyTorch's `register_buffer`. Assign it to an attribute in a module's
    `__init__`. During a call, read it with `value` and write it with `set`. `Module.init_buffers`
    creates the arrays, and they travel into and out of each call in the `fnn.Context`.

    Args:
        shape: The size of each axis, such as `(width,)`, or `()` for a scalar.
        init: A function `init(key, shape, dtype)` that returns the initial values, such as
            `fnn.init.Constant(0)`.
        dtype: The type in which the array is stored.

    Raises:
        ArgumentError: `shape` is not a sequence of non-negative integers, or `init` is not a
            function.

    >>> class Counter(fnn.Module):
    ...     def __init__(self):
    ...         self.calls = fnn.Buffer((), fnn.init.Constant(0), dtype=jnp.int32)
    ...     def __call__(self):
    ...         self.calls.set(self.calls.value + 1)
    >>> _, ctx = Counter().run({}, fnn.Context(train=True, buffers=Counter().init_buffers()))
    >>> ctx.buffers
    {'calls': Array(1, dtype=int32)}
    """

    @property
    def value(self) -> jax.Array:
        """The current array, including any `set` earlier in this call.

        Raises:
            EffectError: It is read from a model that is not being called.
        """
        raise self._unbound()

    def set(self, value: ArrayLike, /) -> None:
        """Replace the array, for the rest of this call and in the Context that the call returns.

        Args:
            value: The new contents, of the buffer's shape. They are cast to the buffer's type, and
                no gradient flows through them.

        Raises:
            ShapeError: `value` has another shape, or holds floats where the buffer holds integers.
            ArgumentError: `value` holds integers that do not fit the buffer's type.
            EffectError: The model is not being called. It is also raised if the write, or an
                earlier read, is inside a JAX transform that began within the model, such as
                `jax.lax.scan`. `fnn.unbind` carries buffers through such a transform.
        """
        raise self._unbound()

    def _unbound(self) -> EffectError:
        return EffectError("a Buffer has a value only during run, fnn.call or fnn.predict")


class BoundBuffer(Buffer):
    """A Buffer during a call. Like a bound module, it is equal only to itself."""

    _binding: Binding
    _name: str

    def __init__(self, declared: Buffer, binding: Binding, name: str) -> None:
        vars(self).update(vars(declared), _binding=binding, _name=name)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenError(f"cannot assign to a Buffer's {name}; write self.{self._name}.set(array)")

    @property
    def value(self) -> jax.Array:
        return self._binding.read(self._name)

    def set(self, value: ArrayLike, /) -> None:
        self._binding.write(self._name, value)
