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
    """In training, zeroes each element with probability `rate` and scales up the rest.

    >>> ctx = fnn.Context(train=True, key=jax.random.key(0))
    >>> y, ctx = fnn.nn.Dropout(0.5).run({}, ctx, jnp.ones(100))
    >>> jnp.unique(y)
    Array([0., 2.], dtype=float32)
    """

    def __init__(self, rate: float) -> None:
        self.rate = check_rate("rate", rate)

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = floating(x)
        drawn = self._drawn(x.shape)
        if not is_training(self) or self.rate == 0:
            return x
        keep = bernoulli(next_key(self), 1 - self.rate, drawn)
        return jnp.where(keep, x / (1 - self.rate), 0)

    def _drawn(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape


class ChannelDropout(Dropout):
    """In training, zeroes whole channels of each example of `(batch, ..., channels)`.

    Each goes with probability `rate`, and the rest are scaled up: PyTorch's `Dropout2d`, for any
    number of spatial axes.

    >>> ctx = fnn.Context(train=True, key=jax.random.key(0))
    >>> y, ctx = fnn.nn.ChannelDropout(0.5).run({}, ctx, jnp.ones((8, 5, 5, 16)))
    >>> bool((y == y[:, :1, :1]).all())
    True
    """

    def _drawn(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return _check_batch(shape)[0], *[1] * (len(shape) - 2), shape[-1]


class DropPath(Dropout):
    """In training, zeroes whole examples of `(batch, ...)`: stochastic depth, in a residual branch.

    Each goes with probability `rate`, and the rest are scaled up.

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
