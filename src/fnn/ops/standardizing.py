"""The core of the normalization layers."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from fnn.ops.backward import Arrays, Passes
from fnn.ops.sums import sum_to_channels


def standardize(
    x: jax.Array, axes: tuple[int, ...], eps: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`x` with mean 0 and variance 1 over `axes`, and the mean and the variance that it had."""
    mean = x.mean(axes, keepdims=True)
    var = jnp.square(x - mean).mean(axes, keepdims=True)
    return (x - mean) * lax.rsqrt(var + eps), mean.squeeze(axes), var.squeeze(axes)


@partial(jax.jit, static_argnums=3)
def batch_norm(x: jax.Array, weight: jax.Array, bias: jax.Array, eps: float) -> Arrays:
    """Each channel of `x` normalized, scaled and shifted, and its mean and variance."""
    passes = Passes(
        partial(plain, eps=eps), partial(_forward, eps=eps), partial(_backward, eps=eps)
    )
    outputs: Arrays = lax.platform_dependent(x, weight, bias, cpu=passes, default=passes.plain)
    return outputs


def plain(x: jax.Array, weight: jax.Array, bias: jax.Array, *, eps: float) -> Arrays:
    y, mean, var = standardize(x, tuple(range(x.ndim - 1)), eps)
    return [y * weight + bias, mean, var]


def _forward(
    x: jax.Array, weight: jax.Array, bias: jax.Array, *, eps: float
) -> tuple[Arrays, Arrays]:
    mean = x.mean(tuple(range(x.ndim - 1)))
    var = sum_to_channels(lambda x: jnp.square(x - mean), x) / _count(x)
    return [(x - mean) * (lax.rsqrt(var + eps) * weight) + bias, mean, var], [mean, var]


def _backward(inputs: Arrays, saved: Arrays, cotangents: Arrays, *, eps: float) -> Arrays:
    """Two sums and one pass over the arrays, where JAX's own derivative stores five more."""
    (x, weight, _), (mean, var), (dy, d_mean, d_var) = inputs, saved, cotangents
    scale, count = lax.rsqrt(var + eps), _count(x)
    d_bias = dy.sum(tuple(range(x.ndim - 1)))
    d_weight = sum_to_channels(lambda dy, x: dy * (x - mean), dy, x) * scale
    slope = (2 * d_var - d_weight * weight * scale**2) / count
    shift = (d_mean - d_bias * weight * scale) / count
    return dy * (weight * scale) + (x - mean) * slope + shift, d_weight, d_bias


def _count(x: jax.Array) -> jax.Array:
    return jnp.asarray(math.prod(x.shape[:-1]), x.dtype)
