"""Which floating-point type a computation uses."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


def floating(x: ArrayLike, fallback: Any = jnp.float32) -> jax.Array:
    """`x` in the type that a layer computes in: its own, or `fallback` if it holds integers."""
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(fallback)


def widened(x: ArrayLike) -> jax.Array:
    """`x` in at least float32, for statistics, softmaxes and losses."""
    x = jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
