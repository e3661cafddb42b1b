"""The two halves of a dense layer."""

import math

import jax

from fnn.core.dtypes import widened


def dense(x: jax.Array, w: jax.Array) -> jax.Array:
    """`x @ w` on two matrices. With more axes, XLA makes transposed copies for `w`'s gradient."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return (rows @ w).reshape(*x.shape[:-1], w.shape[-1])


def add_shared(x: jax.Array, shared: jax.Array | None) -> jax.Array:
    """`x` plus a bias, or the like, in the type of `x`. Its gradient is summed in float32.

    A sum in bfloat16 stops growing after 256 equal terms.
    """
    if shared is None:
        return x
    wide = widened(x)
    return (wide + shared.astype(wide.dtype)).astype(x.dtype)
