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


def standardize_across(
    x: jax.Array, axis_name: str, eps: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`standardize` for each channel, over all other axes and the named one."""
    rows = tuple(range(x.ndim - 1))
    mean = lax.pmean(x.mean(rows), axis_name)
    var = lax.pmean(jnp.square(x - mean).mean(rows), axis_name)
    return (x - mean) * lax.rsqrt(var + eps), mean, var


@partial(jax.jit, static_argnums=3)
def batch_norm(x: jax.Array, weight: jax.Array, bias: jax.Array, eps: float) -> Arrays:
    """Each channel of `x` normalized, scaled and shifted, and its mean and variance."""
    passes = Passes(
        partial(plain, eps=eps), partial(_forward, eps=eps), partial(_backward, eps=eps)
    )
    outputs: Arrays = lax.platform_dependent(x, weight, bias, cpu=passes, default=passes.plain)
    return outputs


@partial(jax.jit, static_argnums=3)
def layer_norm(x: jax.Array, weight: jax.Array, bias: jax.Array, eps: float) -> jax.Array:
    """The last axis of `x` normalized, scaled and shifted."""

    def simply(x: jax.Array, weight: jax.Array, bias: jax.Array) -> Arrays:
        return [standardize(x, (x.ndim - 1,), eps)[0] * weight + bias]

    # Without the barriers, XLA sums the residual stream anew inside each of its uses.
    def forward(x: jax.Array, weight: jax.Array, bias: jax.Array) -> tuple[Arrays, Arrays]:
        x = lax.optimization_barrier(x)
        mean = x.mean(-1, keepdims=True)
        scale = lax.rsqrt(jnp.square(x - mean).mean(-1, keepdims=True) + eps)
        return [lax.optimization_barrier((x - mean) * scale * weight + bias)], [x, mean, scale]

    def backward(inputs: Arrays, saved: Arrays, cotangents: Arrays) -> Arrays:
        weight, (x, mean, scale), dy = inputs[1], saved, lax.optimization_barrier(cotangents[0])
        normal, rows = (x - mean) * scale, tuple(range(x.ndim - 1))
        moments = lax.optimization_barrier(dy * normal)
        shift, slope = ((term @ weight)[..., None] / len(weight) for term in (dy, moments))
        dx = lax.optimization_barrier(scale * (dy * weight - shift - normal * slope))
        return dx, moments.sum(rows), dy.sum(rows)

    tuned = Passes(simply, forward, backward)
    y: jax.Array = lax.platform_dependent(x, weight, bias, cpu=tuned, default=simply)[0]
    return y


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
