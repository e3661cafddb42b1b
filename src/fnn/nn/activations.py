"""Activations as layers. Unlike the functions in `jax.nn`, they pickle and compare by value.

>>> fnn.nn.ReLU().apply({}, jnp.array([-1.0, 2.0]))
Array([0., 2.], dtype=float32)
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from fnn.checks.arguments import check_int, check_real
from fnn.core.declarations import param
from fnn.core.dtypes import floating, to_array, widened
from fnn.core.module import Module
from fnn.init import Constant
from fnn.ops.convolution import check_channels
from fnn.ops.modes import replaceable


@replaceable
def gelu(x: ArrayLike, approximate: bool) -> jax.Array:
    return jax.nn.gelu(x, approximate)


@replaceable
def softmax(x: jax.Array) -> jax.Array:
    return jax.nn.softmax(x)


@replaceable
def log_softmax(x: jax.Array) -> jax.Array:
    return jax.nn.log_softmax(x)


class ReLU(Module):
    """`max(x, 0)`, with a gradient of 0 at 0."""

    def __call__(self, x: ArrayLike) -> jax.Array:
        return jax.nn.relu(to_array(x))


class LeakyReLU(Module):
    """`x` where it is positive, and `negative_slope * x` elsewhere."""

    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = check_real("negative_slope", negative_slope)

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = floating(x)
        return jnp.where(x > 0, x, self.negative_slope * x)


class PReLU(Module, keeps_precision=True):
    """`x` where it is positive, and `weight * x` elsewhere, with a trained `weight`.

    Args:
        channels: 1 for a single slope, or the size of the last axis for one each.
        slope: Their initial value.
        dtype: That of `weight`.

    >>> layer = fnn.nn.PReLU()
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.array([-4.0, 2.0]))
    Array([-1.,  2.], dtype=float32)
    """

    def __init__(
        self, channels: int = 1, *, slope: float = 0.25, dtype: DTypeLike = jnp.float32
    ) -> None:
        self.channels = check_int("channels", channels)
        self.weight = param((channels,), Constant(check_real("slope", slope)), dtype=dtype)

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = floating(x)
        if self.channels > 1:
            check_channels(x.shape, self.channels)
        # The product is wide, since the slope's gradient is a sum over all positions.
        return jnp.where(x > 0, x, (widened(self.weight).squeeze() * widened(x)).astype(x.dtype))


class ELU(Module):
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = check_real("alpha", alpha)

    def __call__(self, x: ArrayLike) -> jax.Array:
        return jax.nn.elu(floating(x), self.alpha)


class GELU(Module):
    """`x · Φ(x)`. Exact by default, as in PyTorch; `jax.nn.gelu` defaults to the tanh form."""

    def __init__(self, *, approximate: bool = False) -> None:
        self.approximate = approximate

    def __call__(self, x: ArrayLike) -> jax.Array:
        return gelu(x, self.approximate)


class SiLU(Module):
    """`x · sigmoid(x)`."""

    def __call__(self, x: ArrayLike) -> jax.Array:
        return jax.nn.silu(floating(x))


class Sigmoid(Module):
    """`1 / (1 + exp(-x))`."""

    def __call__(self, x: ArrayLike) -> jax.Array:
        return jax.nn.sigmoid(floating(x))


class Tanh(Module):
    """The hyperbolic tangent."""

    def __call__(self, x: ArrayLike) -> jax.Array:
        return jnp.tanh(floating(x))


class Softmax(Module):
    """Probabilities along the last axis, computed in at least float32."""

    def __call__(self, x: ArrayLike) -> jax.Array:
        return softmax(widened(x)).astype(floating(x).dtype)


class LogSoftmax(Module):
    """Log-probabilities along the last axis, computed in at least float32."""

    def __call__(self, x: ArrayLike) -> jax.Array:
        return log_softmax(widened(x)).astype(floating(x).dtype)
