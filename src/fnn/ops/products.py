"""Products of many rows with one matrix."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from fnn.ops.backward import Arrays, Passes

# Up to so many elements, the CPU sums a matrix's gradient on one thread.
_SMALL = 2**14


def dense(x: jax.Array, w: jax.Array) -> jax.Array:
    """`x @ w` on two matrices. With more axes, XLA makes transposed copies for `w`'s gradient."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return (rows @ w).reshape(*x.shape[:-1], w.shape[-1])


def at_positions(x: jax.Array, w: jax.Array) -> jax.Array:
    """`dense` for `(batch, *positions, in)`. Threads share a small `w`'s gradient by examples."""
    if w.size > _SMALL or math.prod(x.shape[1:-1]) < min(w.shape):
        return dense(x, w)

    def backward(inputs: Arrays, _: Arrays, cotangents: Arrays) -> Arrays:
        (x, w), (dy,) = inputs, cotangents
        each = jnp.einsum("npi,npo->nio", lax.collapse(x, 1, -1), lax.collapse(dy, 1, -1))
        return dense(dy, w.T), lax.optimization_barrier(each).sum(0)

    return Passes(lambda x, w: [dense(x, w)], lambda x, w: ([dense(x, w)], []), backward)(x, w)[0]
