"""The core of the normalization layers."""

import jax
import jax.numpy as jnp
from jax import lax


def standardize(
    x: jax.Array, axes: tuple[int, ...], eps: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`x` with mean 0 and variance 1 over `axes`, and the mean and the variance that it had."""
    mean = x.mean(axes, keepdims=True)
    var = jnp.square(x - mean).mean(axes, keepdims=True)
    return (x - mean) * lax.rsqrt(var + eps), mean.squeeze(axes), var.squeeze(axes)
