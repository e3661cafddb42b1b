"""Dropout."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn.checks.arguments import check_real
from fnn.core.dtypes import floating
from fnn.core.effects import is_training, next_key
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.module import Module
from fnn.ops.bernoulli import bernoulli


def check_rate(name: str, rate: float) -> float:
    if check_real(name, rate, 0, 1) == 1:
        raise ArgumentError(f"{name} is the share that is dropped, and 1 would drop everything")
    return float(rate)


class Dropout(Module):
    """In training, zeroes each element with probability `rate`.

    The other elements are divided by `1 - rate`, which keeps the expected value. In evaluation,
    nothing changes. The layer is in training mode in `fnn.fit`, and in `run` with
    `fnn.Context(train=True, key=key)`. `apply` and `fnn.predict` are evaluation mode.

    >>> ctx = fnn.Context(train=True, key=jax.random.key(0))
    >>> y, ctx = fnn.nn.Dropout(0.5).run({}, ctx, jnp.ones(100))
    >>> jnp.unique(y)
    Array([0., 2.], dtype=float32)
    """

    def __init__(self, rate: float) -> None:
        """Sets the rate.

        Args:
            rate: The probability of being zeroed: PyTorch's `p`. It has no default, and cannot be
                1.

        Raises:
            ArgumentError: `rate` is outside `[0, 1)`.
        """
        self.rate = check_rate("rate", rate)

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Applies dropout in training, and leaves the values as they are in evaluation.

        Args:
            x: Any shape for `Dropout`, `(batch, ..., channels)` for `ChannelDropout`, and
                `(batch, ...)` for `DropPath`.

        Returns:
            An array of the same shape, in the type of `x`, or in float32 if `x` holds integers.

        Raises:
            ShapeError: A `ChannelDropout` or a `DropPath` is given fewer than two axes.
            EffectError: In training, `rate` is above 0 and the `fnn.Context` has no random key.
        """
        x = floating(x)
        drawn = self._drawn(x.shape)
        if not is_training(self) or self.rate == 0:
            return x
        keep = bernoulli(next_key(self), 1 - self.rate, drawn)
        return jnp.where(keep, x / (1 - self.rate), 0)

    def _drawn(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape


class ChannelDropout(Dropout):
    """In training, zeroes each whole channel of each example with probability `rate`.

    This is PyTorch's `Dropout2d`, for inputs of shape `(batch, ..., channels)` with any number of
    spatial axes. The other channels are divided by `1 - rate`. In evaluation, nothing changes.

    >>> ctx = fnn.Context(train=True, key=jax.random.key(0))
    >>> y, ctx = fnn.nn.ChannelDropout(0.5).run({}, ctx, jnp.ones((8, 5, 5, 16)))
    >>> bool((y == y[:, :1, :1]).all())
    True
    """

    def _drawn(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return _check_batch(shape)[0], *[1] * (len(shape) - 2), shape[-1]


class DropPath(Dropout):
    """In training, zeroes each whole example of `(batch, ...)` with probability `rate`.

    At the end of a residual branch, this is stochastic depth. The other examples are divided by
    `1 - rate`. In evaluation, nothing changes.

    >>> ctx = fnn.Context(train=True, key=jax.random.key(0))
    >>> y, ctx = fnn.nn.DropPath(0.5).run({}, ctx, jnp.ones((8, 16)))
    >>> bool((y == y[:, :1]).all())
    True
    """

    def _drawn(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return _check_batch(shape)[0], *[1] * (len(shape) - 1)


def _check_batch(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) < 2:
        raise ShapeError(f"expected an input of shape (batch, ..., channels); got {shape}")
    return shape
