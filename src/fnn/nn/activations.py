"""Activations as layers. Unlike the functions in `jax.nn`, they pickle and compare by value."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from fnn.checks.arguments import check_choice, check_int, check_real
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
    """The rectified linear unit, `max(x, 0)`. Its gradient at 0 is 0.

    >>> fnn.nn.ReLU().apply({}, jnp.array([-1.0, 2.0]))
    Array([0., 2.], dtype=float32)
    """

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Applies the function to each element.

        Args:
            x: An array of any shape.

        Returns:
            An array of the same shape and type.
        """
        return jax.nn.relu(to_array(x))


class LeakyReLU(Module):
    """Gives `x` where it is positive, and `negative_slope * x` elsewhere.

    Args:
        negative_slope: The slope below zero.

    Raises:
        ArgumentError: `negative_slope` is not a number.

    >>> fnn.nn.LeakyReLU(0.25).apply({}, jnp.array([-4.0, 2.0]))
    Array([-1.,  2.], dtype=float32)
    """

    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = check_real("negative_slope", negative_slope)

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Applies the function to each element.

        Args:
            x: An array of any shape.

        Returns:
            An array of the same shape, in the type of `x`, or in float32 if `x` holds integers.
        """
        x = floating(x)
        return jnp.where(x > 0, x, self.negative_slope * x)


class PReLU(Module, keeps_precision=True):
    """Gives `x` where it is positive, and `weight * x` elsewhere, with a trained slope.

    The only parameter is `weight`, `(channels,)`.

    Args:
        channels: 1 for a single slope, or the size of the input's last axis for a slope for each
            channel. This is PyTorch's `num_parameters`.
        negative_slope: The initial value of every slope: PyTorch's `init`.
        dtype: The type in which `weight` is stored.

    Raises:
        ArgumentError: `channels` is not a positive integer, or `negative_slope` is not a number.

    >>> layer = fnn.nn.PReLU()
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.array([-4.0, 2.0]))
    Array([-1.,  2.], dtype=float32)
    """

    def __init__(
        self, channels: int = 1, *, negative_slope: float = 0.25, dtype: DTypeLike = jnp.float32
    ) -> None:
        self.channels = check_int("channels", channels)
        self.weight = param(
            (channels,), Constant(check_real("negative_slope", negative_slope)), dtype=dtype
        )

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Applies the function to each element.

        Args:
            x: `(..., channels)`, or any shape if there is a single slope.

        Returns:
            An array of the same shape, in the type of `x`, or in float32 if `x` holds integers.

        Raises:
            ShapeError: There are several slopes, and the last axis of `x` is not `channels`.
        """
        x = floating(x)
        if self.channels > 1:
            check_channels(x.shape, self.channels)
        # The product is wide, since the slope's gradient is a sum over all positions.
        return jnp.where(x > 0, x, (widened(self.weight).squeeze() * widened(x)).astype(x.dtype))


class ELU(Module):
    """Gives `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.

    Args:
        alpha: The scale of the negative part. For very negative inputs, the output nears `-alpha`.

    Raises:
        ArgumentError: `alpha` is not a number.

    >>> fnn.nn.ELU().apply({}, jnp.array([-100.0, 2.0]))
    Array([-1.,  2.], dtype=float32)
    """

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = check_real("alpha", alpha)

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Applies the function to each element.

        Args:
            x: An array of any shape.

        Returns:
            An array of the same shape, in the type of `x`, or in float32 if `x` holds integers.
        """
        return jax.nn.elu(floating(x), self.alpha)


class GELU(Module):
    """The Gaussian error linear unit, `x * Φ(x)`, where `Φ` is the standard normal CDF.

    It is exact by default, as in PyTorch, whereas `jax.nn.gelu` defaults to the approximation.

    Args:
        approximate: True selects the approximation with `tanh`. PyTorch's spellings work too:
            "tanh" is True, and "none" is False.

    Raises:
        ArgumentError: `approximate` is any other string.

    >>> print(f"{fnn.nn.GELU().apply({}, jnp.array(1.0)):.4f}")
    0.8413
    """

    def __init__(self, *, approximate: bool | str = False) -> None:
        if isinstance(approximate, str):
            check_choice("approximate", approximate.lower(), ["none", "tanh"])
            approximate = approximate.lower() == "tanh"
        self.approximate = approximate

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Applies the function to each element.

        Args:
            x: An array of any shape.

        Returns:
            An array of the same shape, in the type of `x`, or in float32 if `x` holds integers.
        """
        return gelu(x, self.approximate)


class SiLU(Module):
    """The sigmoid linear unit, `x * sigmoid(x)`, which is also called swish.

    >>> print(f"{fnn.nn.SiLU().apply({}, jnp.array(2.0)):.4f}")
    1.7616
    """

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Applies the function to each element.

        Args:
            x: An array of any shape.

        Returns:
            An array of the same shape, in the type of `x`, or in float32 if `x` holds integers.
        """
        return jax.nn.silu(floating(x))


class Sigmoid(Module):
    """The logistic function, `1 / (1 + exp(-x))`, whose values lie between 0 and 1.

    >>> fnn.nn.Sigmoid().apply({}, jnp.array([0.0, 100.0]))
    Array([0.5, 1. ], dtype=float32)
    """

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Applies the function to each element.

        Args:
            x: An array of any shape.

        Returns:
            An array of the same shape, in the type of `x`, or in float32 if `x` holds integers.
        """
        return jax.nn.sigmoid(floating(x))


class Tanh(Module):
    """The hyperbolic tangent, whose values lie between -1 and 1.

    >>> print(f"{fnn.nn.Tanh().apply({}, jnp.array(1.0)):.4f}")
    0.7616
    """

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Applies the function to each element.

        Args:
            x: An array of any shape.

        Returns:
            An array of the same shape, in the type of `x`, or in float32 if `x` holds integers.
        """
        return jnp.tanh(floating(x))


class Softmax(Module):
    """Turns logits into probabilities, `exp(x) / sum(exp(x))`.

    It always works along the last axis, and so takes no `dim`. It computes in at least float32.

    >>> fnn.nn.Softmax().apply({}, jnp.array([3.0, 3.0]))
    Array([0.5, 0.5], dtype=float32)
    """

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Applies the softmax along the last axis.

        Args:
            x: Logits, `(..., classes)`.

        Returns:
            Probabilities of the same shape, in the type of `x`, or in float32 if `x` holds
                integers.
        """
        return softmax(widened(x)).astype(floating(x).dtype)


class LogSoftmax(Module):
    """Turns logits into log-probabilities, `x - log(sum(exp(x)))`.

    It always works along the last axis, and so takes no `dim`. It computes in at least float32.

    >>> fnn.nn.LogSoftmax().apply({}, jnp.array([3.0, 3.0]))
    Array([-0.6931472, -0.6931472], dtype=float32)
    """

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Applies the log-softmax along the last axis.

        Args:
            x: Logits, `(..., classes)`.

        Returns:
            Log-probabilities of the same shape, in the type of `x`, or in float32 if `x` holds
                integers.
        """
        return log_softmax(widened(x)).astype(floating(x).dtype)
