"""Pooling layers."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn.core.dtypes import floating, to_array
from fnn.core.errors import ShapeError
from fnn.core.module import Module
from fnn.ops.modes import replaceable
from fnn.ops.pooling import avg_pool, check_pool_padding, max_pool
from fnn.ops.windows import Padding, Sizes, check_padding, per_axis


class Pool(Module):
    _rank: ClassVar[int]

    def __init__(
        self,
        window: Sizes,
        *,
        stride: Sizes | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
    ) -> None:
        self.window = per_axis("window", window, self._rank)
        self.stride = per_axis("stride", window if stride is None else stride, self._rank)
        self.padding = check_padding(padding, self._rank)
        self.ceil_mode = ceil_mode
        check_pool_padding(padding, self.window)


class MaxPool(Pool):
    def __call__(self, x: ArrayLike) -> jax.Array:
        return max_pool(
            x, self.window, stride=self.stride, padding=self.padding, ceil_mode=self.ceil_mode
        )


class AvgPool(Pool):
    def __init__(
        self,
        window: Sizes,
        *,
        stride: Sizes | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        exclusive: bool = True,
    ) -> None:
        super().__init__(window, stride=stride, padding=padding, ceil_mode=ceil_mode)
        self.exclusive = exclusive

    def __call__(self, x: ArrayLike) -> jax.Array:
        return avg_pool(
            x,
            self.window,
            stride=self.stride,
            padding=self.padding,
            ceil_mode=self.ceil_mode,
            exclusive=self.exclusive,
        )


class MaxPool2d(MaxPool):
    """`fnn.ops.max_pool` over `(..., height, width, channels)`. `stride` defaults to the window.

    >>> fnn.nn.MaxPool2d(2).apply({}, jnp.ones((8, 24, 24, 20))).shape
    (8, 12, 12, 20)
    """

    _rank = 2


class MaxPool1d(MaxPool):
    """`MaxPool2d` for `(..., length, channels)`."""

    _rank = 1


class MaxPool3d(MaxPool):
    """`MaxPool2d` for `(..., depth, height, width, channels)`."""

    _rank = 3


class AvgPool2d(AvgPool):
    """`fnn.ops.avg_pool` over `(..., height, width, channels)`.

    Unlike in PyTorch, padding does not count towards the divisor unless `exclusive=False`.

    >>> fnn.nn.AvgPool2d(3, stride=2, padding=1).apply({}, jnp.ones((8, 24, 24, 20))).shape
    (8, 12, 12, 20)
    """

    _rank = 2


class AvgPool1d(AvgPool):
    """`AvgPool2d` for `(..., length, channels)`."""

    _rank = 1


class AvgPool3d(AvgPool):
    """`AvgPool2d` for `(..., depth, height, width, channels)`."""

    _rank = 3


class GlobalAvgPool(Module):
    """The mean over every spatial axis, from `(batch, *spatial, channels)` to `(batch, channels)`.

    >>> fnn.nn.GlobalAvgPool().apply({}, jnp.ones((8, 7, 7, 64))).shape
    (8, 64)
    """

    def __call__(self, x: ArrayLike) -> jax.Array:
        return global_mean(_spatial(floating(x)))


class GlobalMaxPool(Module):
    """The maximum over every spatial axis. In a tie, the first maximum gets the gradient.

    >>> fnn.nn.GlobalMaxPool().apply({}, jnp.ones((8, 7, 7, 64))).shape
    (8, 64)
    """

    def __call__(self, x: ArrayLike) -> jax.Array:
        return first_max(_positions(_spatial(to_array(x))), 1)


@replaceable
def global_mean(x: jax.Array) -> jax.Array:
    return _positions(x).mean(1)


@replaceable
def first_max(x: jax.Array, axis: int) -> jax.Array:
    """The maximum, whose gradient goes to its first occurrence. `jnp.max` would share it out."""
    return jnp.take_along_axis(x, x.argmax(axis, keepdims=True), axis).squeeze(axis)


def _spatial(x: jax.Array) -> jax.Array:
    if x.ndim < 3 or 0 in x.shape[1:-1]:
        raise ShapeError(f"expected an input of shape (batch, *spatial, channels); got {x.shape}")
    return x


def _positions(x: jax.Array) -> jax.Array:
    return x.reshape(x.shape[0], math.prod(x.shape[1:-1]), x.shape[-1])
