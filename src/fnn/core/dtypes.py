"""Which type a computation uses, and conversions that wrap no integer around."""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpy.typing import NDArray

from fnn.core.errors import ArgumentError


def floating(x: ArrayLike, fallback: Any = jnp.float32) -> jax.Array:
    """`x` in the type that a layer computes in: its own, or `fallback` if it holds integers."""
    x = _unwrapped(x)
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(fallback)


def widened(x: ArrayLike) -> jax.Array:
    """`x` in at least float32, for statistics, softmaxes and losses."""
    x = _unwrapped(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def is_half(dtype: Any) -> bool:
    """Whether this is a float type narrower than float32."""
    return bool(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4)


def namespace(x: Any) -> Any:
    """`jnp` or `np`, whichever `x` is of. NumPy 2.0's scalars have no `__array_namespace__`."""
    return jnp if isinstance(x, jax.Array) else np


def to_array(x: ArrayLike, name: str = "the input") -> jax.Array:
    """`jnp.asarray`, which refuses integers that it would wrap around."""
    return jnp.asarray(check_integers(name, x))


def to_arrays(leaves: Mapping[str, Any]) -> dict[str, jax.Array]:
    return {path: to_array(leaf, path) for path, leaf in leaves.items()}


def check_integers(name: str, array: Any) -> Any:
    """Refuse 64-bit integers that JAX would wrap around on their way to the device."""
    if _would_wrap(array):
        narrow = jax.dtypes.canonicalize_dtype(np.asarray(array).dtype)
        raise ArgumentError(f"{name} holds integers beyond {narrow}, which JAX would wrap around")
    return array


def narrowed(array: Any, dtype: Any, name: str) -> jax.Array:
    """`array` in `dtype`. Integers must fit."""
    array = array if hasattr(array, "dtype") else np.asarray(array)
    integers = all(jnp.issubdtype(kind, jnp.integer) for kind in (array.dtype, dtype))
    if integers and not np.can_cast(array.dtype, dtype):
        dtype = np.dtype(dtype)
        if not isinstance(array, jax.core.Tracer):
            if not _fits(np.asarray(array), dtype):
                raise ArgumentError(f"{name} is {dtype}, and got integers beyond its range")
        elif not array.weak_type:
            warnings.warn(
                f"{name} is {dtype}, and got {array.dtype}, which wraps around if it does not fit. "
                "Give both the same type.",
                stacklevel=2,
            )
    return jnp.asarray(array, dtype)


def _unwrapped(x: ArrayLike) -> jax.Array:
    """`x` as an array, in floats if its integers are too large for JAX's."""
    return jnp.asarray(np.asarray(x, float) if _would_wrap(x) else x)


def _would_wrap(x: Any) -> bool:
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x)):
        return False
    array = np.asarray(x)
    if array.dtype.kind not in "iu":
        return False
    return not _fits(array, jax.dtypes.canonicalize_dtype(array.dtype))


def _fits(array: NDArray[Any], dtype: Any) -> bool:
    if array.dtype == dtype or not array.size:
        return True
    limits = jnp.iinfo(dtype)  # type: ignore[no-untyped-call]
    return bool(limits.min <= int(array.min()) and int(array.max()) <= limits.max)


def cast_floats(tree: Any, dtype: Any) -> Any:
    """`tree` with its float arrays in `dtype`. Anything else stays the object that it is."""

    def differs(leaf: Any) -> bool:
        is_array = isinstance(leaf, jax.Array | np.ndarray)
        return is_array and jnp.issubdtype(leaf.dtype, jnp.floating) and leaf.dtype != dtype

    def cast(node: Any) -> Any:
        if type(node) is dict:  # JAX would sort its keys
            return {key: cast(value) for key, value in node.items()}
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype) if differs(leaf) else leaf, node)

    return cast(tree)


@dataclasses.dataclass(frozen=True)
class Precision:
    """The types in which parameters are stored, layers compute, and results are returned."""

    params: jnp.dtype[Any]
    compute: jnp.dtype[Any]
    output: jnp.dtype[Any]

    def check_available(self) -> None:
        if jax.dtypes.canonicalize_dtype(self.compute) != self.compute:
            raise ArgumentError(f"computing in {self.compute} needs JAX's jax_enable_x64 setting")

    def __str__(self) -> str:
        others = {"params": self.params, "output": self.output}.items()
        unusual = (f"{name}={dtype}" for name, dtype in others if dtype != jnp.float32)
        return ", ".join([f"compute={self.compute}", *unusual])
