"""The core of the normalization layers."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import lax

from fnn.ops.backward import WithBackward
from fnn.ops.modes import replaceable
from fnn.ops.operation import Arrays, Gaps, Kernel, Types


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


def batch_norm(x: jax.Array, weight: jax.Array, bias: jax.Array, eps: float) -> Arrays:
    """Each channel of `x` normalized, scaled and shifted, and its mean and variance."""
    return _BatchNorm(eps).run(x, weight, bias)


@replaceable
def running_norm(
    x: jax.Array,
    weight: jax.Array | None,
    bias: jax.Array | None,
    mean: jax.Array,
    var: jax.Array,
    eps: float,
) -> jax.Array:
    """`batch_norm` with a mean and a variance that are given."""
    scale = lax.rsqrt(var.astype(jnp.result_type(x, var)) + eps)
    return affine((x - mean) * scale, weight, bias)


@replaceable
def group_norm(x: jax.Array, groups: int, eps: float) -> jax.Array:
    """Each example of `(batch, ..., channels)` normalized within each group of channels."""
    shape = x.shape[0], math.prod(x.shape[1:-1]), groups, x.shape[-1] // groups
    return standardize(x.reshape(shape), (1, 3), eps)[0].reshape(x.shape)


@replaceable
def rms_norm(x: jax.Array, weight: jax.Array | None, eps: float) -> jax.Array:
    return affine(x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps), weight, None)


def affine(x: jax.Array, weight: jax.Array | None, bias: jax.Array | None) -> jax.Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@replaceable
def layer_norm(x: jax.Array, weight: jax.Array, bias: jax.Array, eps: float) -> jax.Array:
    """The last axis of `x` normalized, scaled and shifted."""
    return _LayerNorm(eps).run(jnp.atleast_2d(x), weight, bias)[0].reshape(x.shape)


@dataclasses.dataclass(frozen=True)
class _BatchNorm(WithBackward):
    """The kernels take the sums. XLA does the rest, which it can fuse with the next layers."""

    eps: float

    def plain(self, *inputs: jax.Array) -> Arrays:
        x, weight, bias = inputs
        y, mean, var = standardize(x, tuple(range(x.ndim - 1)), self.eps)
        return y * weight + bias, mean, var

    def native(self, kernel: Kernel, results: Types, *inputs: jax.Array) -> Arrays:
        x, weight, bias = inputs
        mean, var = kernel("column_moments", [_two_rows(x)], [x])[0]
        return (x - mean) * (lax.rsqrt(var + self.eps) * weight) + bias, mean, var

    def backward(self, kernel: Kernel, inputs: Arrays, outputs: Arrays, cotangents: Arrays) -> Gaps:
        (x, weight, _), (_, mean, var), (dy, d_mean, d_var) = inputs, outputs, cotangents
        scale, count = lax.rsqrt(var + self.eps), float(math.prod(x.shape[:-1]))
        d_bias, moment = kernel("column_sums", [_two_rows(x)], [x, mean, dy])[0]
        d_weight = moment * scale
        slope = (2 * d_var - d_weight * weight * scale**2) / count
        shift = (d_mean - d_bias * weight * scale) / count
        return dy * (weight * scale) + (x - mean) * slope + shift, d_weight, d_bias


@dataclasses.dataclass(frozen=True)
class _LayerNorm(WithBackward):
    eps: float

    per_example = (0,)

    def plain(self, *inputs: jax.Array) -> Arrays:
        x, weight, bias = inputs
        return [standardize(x, (x.ndim - 1,), self.eps)[0] * weight + bias]

    def native(self, kernel: Kernel, results: Types, *inputs: jax.Array) -> Arrays:
        return kernel("layer_norm", results, [*inputs, jnp.float32(self.eps)])

    def backward(self, kernel: Kernel, inputs: Arrays, outputs: Arrays, cotangents: Arrays) -> Gaps:
        x, weight, _ = inputs
        arrays = x, weight, cotangents[0], jnp.float32(self.eps)
        dx, (d_bias, d_weight) = kernel("layer_norm_gradient", [x, _two_rows(x)], arrays)
        return dx, d_weight, d_bias


def _two_rows(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((2, x.shape[-1]), x.dtype)
