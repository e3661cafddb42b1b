"""The product of a dense layer."""

import math

import jax


def dense(x: jax.Array, w: jax.Array) -> jax.Array:
    """`x @ w` on two matrices. With more axes, XLA makes transposed copies for `w`'s gradient."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return (rows @ w).reshape(*x.shape[:-1], w.shape[-1])
