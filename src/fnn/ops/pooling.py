"""Max and average pooling."""

import dataclasses
import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from fnn.core.dtypes import floating, is_half, to_array, widened
from fnn.core.errors import ArgumentError
from fnn.ops.maxima import Maxima
from fnn.ops.modes import by_platform, replaceable
from fnn.ops.windows import Padding, Sizes, Windows, check_padding, is_free, numpy_for, per_axis


def max_pool(
    x: ArrayLike,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
) -> jax.Array:
    """Takes the maximum of each window of a channels-last array, for each channel separately.

    Padding is never the maximum. In a tie, the whole gradient goes to the first maximum.

    Args:
        x: `(batch, *spatial, channels)`. If `window` is a sequence, its length is the number of
            spatial axes, and any number of batch axes may come before them.
        window: The window's size, as one integer or one for each spatial axis. This is PyTorch's
            `kernel_size`.
        stride: The step between windows, in the same form. It defaults to `window`.
        padding: The cells added at both ends of each spatial axis, which must be fewer than the
            window's size. Give one integer, or an integer or a `(before, after)` pair for each
            axis. "VALID" adds none, and "SAME" adds enough to give `ceil(size / stride)` outputs.
        ceil_mode: Keep a last window that overhangs the padded input, provided that it holds at
            least one input cell.

    Returns:
        `(batch, *pooled, channels)`, in the type of `x`. An axis of `size` cells becomes
            `(size + before + after - window) // stride + 1`, or one more if `ceil_mode` keeps a
            window.

    Raises:
        ArgumentError: `window`, `stride` or `padding` is malformed, or the padding is not smaller
            than the window.
        ShapeError: `x` has too few axes, or the window does not fit in the padded input.

    >>> fnn.ops.max_pool(jnp.arange(5.0).reshape(1, 5, 1), 2, ceil_mode=True).ravel()
    Array([1., 3., 4.], dtype=float32)
    """
    x = to_array(x)
    windows = _windows(x.shape, window, stride, padding, ceil_mode)
    # Where windows overlap, a pixel's gradient is a sum, which half precision cannot hold.
    summed = is_half(x.dtype) and any(map(operator.lt, windows.stride, windows.window))
    maxima = windows.batched(lambda x: Maxima(windows).run(x)[0], widened(x) if summed else x)
    return maxima.astype(x.dtype) if summed else maxima


def avg_pool(
    x: ArrayLike,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    exclusive: bool = True,
) -> jax.Array:
    """Takes the mean of each window of a channels-last array, for each channel separately.

    By default, padding does not count towards the mean. In PyTorch it does.

    Args:
        x: `(batch, *spatial, channels)`. If `window` is a sequence, its length is the number of
            spatial axes, and any number of batch axes may come before them.
        window: The window's size, as one integer or one for each spatial axis. This is PyTorch's
            `kernel_size`.
        stride: The step between windows, in the same form. It defaults to `window`.
        padding: The cells added at both ends of each spatial axis, which must be fewer than the
            window's size. Give one integer, or an integer or a `(before, after)` pair for each
            axis. "VALID" adds none, and "SAME" adds enough to give `ceil(size / stride)` outputs.
        ceil_mode: Keep a last window that overhangs the padded input, provided that it holds at
            least one input cell.
        exclusive: If True, each sum is divided by the number of input cells in its window, as with
            PyTorch's `count_include_pad=False`. If False, it is divided by the window's full size.
            That matches PyTorch's default, except that PyTorch never counts the overhang of
            `ceil_mode`.

    Returns:
        `(batch, *pooled, channels)`, in the type of `x`, or in float32 if `x` holds integers. An
            axis of `size` cells becomes `(size + before + after - window) // stride + 1`, or one
            more if `ceil_mode` keeps a window.

    Raises:
        ArgumentError: `window`, `stride` or `padding` is malformed, or the padding is not smaller
            than the window.
        ShapeError: `x` has too few axes, or the window does not fit in the padded input.

    >>> fnn.ops.avg_pool(jnp.arange(5.0).reshape(1, 5, 1), 2, ceil_mode=True).ravel()
    Array([0.5, 2.5, 4. ], dtype=float32)
    """
    x = floating(x)
    windows = _windows(x.shape, window, stride, padding, ceil_mode)
    return windows.batched(lambda x: window_means(x, windows, exclusive), widened(x)).astype(
        x.dtype
    )


@replaceable
def window_means(x: jax.Array, windows: Windows, exclusive: bool) -> jax.Array:
    counts = _real_cells(windows) if exclusive else windows.cells
    sums: jax.Array = _sums(x, windows)
    return sums / jnp.asarray(counts, sums.dtype)


def check_pool_padding(padding: Padding, window: tuple[int, ...]) -> None:
    pairs = check_padding(padding, len(window))
    if not isinstance(pairs, str) and any(max(p) >= k for p, k in zip(pairs, window, strict=True)):
        raise ArgumentError(
            f"padding {padding} must be smaller than the window {window}, or a window could hold "
            "no input"
        )


def _windows(
    shape: tuple[int, ...], window: Sizes, stride: Sizes | None, padding: Padding, ceil_mode: bool
) -> Windows:
    rank = len(window) if isinstance(window, Sequence) else max(len(shape) - 2, 1)
    window = per_axis("window", window, rank)
    check_pool_padding(padding, window)
    windows = Windows.over(shape, window, window if stride is None else stride, padding)
    if ceil_mode:
        pairs = []
        for n, k, s, (lo, hi) in zip(
            windows.size, window, windows.stride, windows.padding, strict=True
        ):
            # The last window is the one that rounding up gives, unless it starts in the padding.
            last = jax.core.min_dim(-((k - n - lo - hi) // s), (n + lo - 1) // s)
            pairs.append((lo, jax.core.max_dim(hi, jax.core.max_dim(last, 0) * s + k - n - lo)))
        windows = dataclasses.replace(windows, padding=tuple(pairs))
    windows.check_fit(shape)
    return windows


def _real_cells(windows: Windows) -> ArrayLike:
    """How many input cells each window holds, shaped to divide the output."""
    if not any(map(any, windows.padding)):
        return windows.cells
    xp = numpy_for(*windows.size)
    counts = xp.ones(())
    for axis, (before, _) in enumerate(windows.padding):
        starts = xp.arange(windows.output[axis]) * windows.stride[axis] - before
        stops = xp.minimum(starts + windows.window[axis], windows.size[axis])
        counts = counts[..., None] * (stops - xp.maximum(starts, 0))
    cells: ArrayLike = counts[..., None]
    return cells


@functools.partial(jax.jit, static_argnums=1)
def _sums(x: jax.Array, windows: Windows) -> jax.Array:
    def reduced(x: jax.Array) -> jax.Array:
        return windows.reduce(x, x.dtype.type(0), lax.add)

    if windows.stride != windows.window or is_free(*windows.size):
        return reduced(x)
    return by_platform(lambda x: windows.tiles(x).sum(windows.cell_axes), reduced, x)
