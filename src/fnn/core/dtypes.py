"""Which floating-point type a computation uses."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fnn.core.errors import ArgumentError


def floating(x: ArrayLike, fallback: Any = jnp.float32) -> jax.Array:
    """`x` in the type that a layer computes in: its own, or `fallback` if it holds integers."""
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(fallback)


def widened(x: ArrayLike) -> jax.Array:
    """`x` in at least float32, for statistics, softmaxes and losses."""
    x = jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def check_integers(name: str, array: Any) -> Any:
    """Refuse 64-bit integers that JAX would wrap around on their way to the device."""
    if isinstance(array, np.ndarray) and array.dtype.kind in "iu" and array.size:
        narrow = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype))
        if narrow.dtype != array.dtype and (array.min() < narrow.min or array.max() > narrow.max):
            raise ArgumentError(
                f"{name} holds integers beyond {narrow.dtype}, which JAX would wrap around"
            )
    return array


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
