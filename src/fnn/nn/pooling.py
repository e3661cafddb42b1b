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
        """Sets where the windows lie.

        Args:
            window: The window's size, as one integer or one for each spatial axis. This is
                PyTorch's `kernel_size`.
            stride: The step between windows, in the same form. It defaults to `window`.
            padding: The cells added at both ends of each spatial axis, which must be fewer than the
                window's size. Give one integer, or an integer or a `(before, after)` pair for each
                axis. "VALID" adds none, and "SAME" adds enough to give `ceil(size / stride)`
                outputs.
            ceil_mode: Keep a last window that overhangs the padded input, provided that it holds at
                least one input cell.

        Raises:
            ArgumentError: `window`, `stride` or `padding` is malformed, or the padding is not
                smaller than the window.
        """
        self.window = per_axis("window", window, self._rank)
        self.stride = per_axis("stride", window if stride is None else stride, self._rank)
        self.padding = check_padding(padding, self._rank)
        self.ceil_mode = ceil_mode
        check_pool_padding(padding, self.window)


class MaxPool(Pool):
    def __call__(self, x: ArrayLike) -> jax.Array:
        """Takes the maximum of each window, for each channel separately.

        Args:
            x: `(..., *spatial, channels)`, with one, two or three spatial axes, as the class's name
                says. There may be any number of batch axes, or none.

        Returns:
            `(..., *pooled, channels)`, in the type of `x`. An axis of `size` cells becomes
                `(size + before + after - window) // stride + 1`, or one more if `ceil_mode` keeps a
                window.

        Raises:
            ShapeError: `x` has too few axes, or the window does not fit in the padded input.
        """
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
        """Sets where the windows lie, and what their sums are divided by.

        Args:
            window: The window's size, as one integer or one for each spatial axis. This is
                PyTorch's `kernel_size`.
            stride: The step between windows, in the same form. It defaults to `window`.
            padding: The cells added at both ends of each spatial axis, which must be fewer than the
                window's size. Give one integer, or an integer or a `(before, after)` pair for each
                axis. "VALID" adds none, and "SAME" adds enough to give `ceil(size / stride)`
                outputs.
            ceil_mode: Keep a last window that overhangs the padded input, provided that it holds at
                least one input cell.
            exclusive: If True, each sum is divided by the number of input cells in its window, as
                with PyTorch's `count_include_pad=False`. If False, it is divided by the window's
                full size. That matches PyTorch's default, except that PyTorch never counts the
                overhang of `ceil_mode`.

        Raises:
            ArgumentError: `window`, `stride` or `padding` is malformed, or the padding is not
                smaller than the window.
        """
        super().__init__(window, stride=stride, padding=padding, ceil_mode=ceil_mode)
        self.exclusive = exclusive

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Takes the mean of each window, for each channel separately.

        Args:
            x: `(..., *spatial, channels)`, with one, two or three spatial axes, as the class's name
                says. There may be any number of batch axes, or none.

        Returns:
            `(..., *pooled, channels)`, in the type of `x`, or in float32 if `x` holds integers. An
                axis of `size` cells becomes `(size + before + after - window) // stride + 1`, or
                one more if `ceil_mode` keeps a window.

        Raises:
            ShapeError: `x` has too few axes, or the window does not fit in the padded input.
        """
        return avg_pool(
            x,
            self.window,
            stride=self.stride,
            padding=self.padding,
            ceil_mode=self.ceil_mode,
            exclusive=self.exclusive,
        )


class MaxPool2d(MaxPool):
    """Takes the maximum of each window of images, `(..., height, width, channels)`.

    Padding is never the maximum. In a tie, the whole gradient goes to the first maximum.

    >>> fnn.nn.MaxPool2d(2).apply({}, jnp.ones((8, 24, 24, 20))).shape
    (8, 12, 12, 20)
    """

    _rank = 2


class MaxPool1d(MaxPool):
    """Takes the maximum of each window of sequences, `(..., length, channels)`.

    Padding is never the maximum. In a tie, the whole gradient goes to the first maximum.

    >>> fnn.nn.MaxPool1d(2).apply({}, jnp.arange(4.0).reshape(4, 1)).ravel()
    Array([1., 3.], dtype=float32)
    """

    _rank = 1


class MaxPool3d(MaxPool):
    """Takes the maximum of each window of volumes, `(..., depth, height, width, channels)`.

    Padding is never the maximum. In a tie, the whole gradient goes to the first maximum.

    >>> fnn.nn.MaxPool3d((1, 2, 2)).apply({}, jnp.ones((1, 4, 4, 4, 3))).shape
    (1, 4, 2, 2, 3)
    """

    _rank = 3


class AvgPool2d(AvgPool):
    """Takes the mean of each window of images, `(..., height, width, channels)`.

    Unlike in PyTorch, padding does not count towards the mean unless `exclusive=False`.

    >>> fnn.nn.AvgPool2d(3, stride=2, padding=1).apply({}, jnp.ones((8, 24, 24, 20))).shape
    (8, 12, 12, 20)
    """

    _rank = 2


class AvgPool1d(AvgPool):
    """Takes the mean of each window of sequences, `(..., length, channels)`.

    Unlike in PyTorch, padding does not count towards the mean unless `exclusive=False`.

    >>> fnn.nn.AvgPool1d(2, padding=1).apply({}, jnp.array([[1.0], [2.0], [3.0]])).ravel()
    Array([1. , 2.5], dtype=float32)
    """

    _rank = 1


class AvgPool3d(AvgPool):
    """Takes the mean of each window of volumes, `(..., depth, height, width, channels)`.

    Unlike in PyTorch, padding does not count towards the mean unless `exclusive=False`.

    >>> fnn.nn.AvgPool3d(2).apply({}, jnp.ones((1, 4, 4, 4, 3))).shape
    (1, 2, 2, 2, 3)
    """

    _rank = 3


class GlobalAvgPool(Module):
    """Takes the mean of each channel over all the spatial axes, and removes those axes.

    On images, this is PyTorch's `AdaptiveAvgPool2d(1)` followed by `Flatten`.

    >>> fnn.nn.GlobalAvgPool().apply({}, jnp.ones((8, 7, 7, 64))).shape
    (8, 64)
    """

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Averages each example over its positions.

        Args:
            x: `(batch, *spatial, channels)`, with at least one spatial axis.

        Returns:
            `(batch, channels)`, in the type of `x`, or in float32 if `x` holds integers.

        Raises:
            ShapeError: `x` has no spatial axis, or an empty one.
        """
        return global_mean(_spatial(floating(x)))


class GlobalMaxPool(Module):
    """Takes the maximum of each channel over all the spatial axes, and removes those axes.

    On images, this is PyTorch's `AdaptiveMaxPool2d(1)` followed by `Flatten`. In a tie, the whole
    gradient goes to the first maximum.

    >>> fnn.nn.GlobalMaxPool().apply({}, jnp.ones((8, 7, 7, 64))).shape
    (8, 64)
    """

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Takes each example's maximum over its positions.

        Args:
            x: `(batch, *spatial, channels)`, with at least one spatial axis.

        Returns:
            `(batch, channels)`, in the type of `x`.

        Raises:
            ShapeError: `x` has no spatial axis, or an empty one.
        """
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
