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
from fnn.ops.modes import is_tuned, replaceable
from fnn.ops.windows import Padding, Sizes, Windows, check_padding, is_free, numpy_for, per_axis


def max_pool(
    x: ArrayLike,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
) -> jax.Array:
    """The maximum of each window of `x`, `(batch, *spatial, channels)`.

    `stride` defaults to the window. Padding never wins, and in a tie the whole gradient goes to the
    first maximum. `ceil_mode` keeps a last, partial window if it holds an input cell.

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
    """The mean of each window of `x`, `(batch, *spatial, channels)`. See `max_pool`.

    With `exclusive`, the divisor is the number of input cells in the window. Without, it is always
    the window's size. PyTorch counts padding by default, but not the overhang of `ceil_mode`.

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
    if windows.stride == windows.window and is_tuned() and not is_free(*windows.size):
        return windows.tiles(x).sum(windows.cell_axes)
    return windows.reduce(x, x.dtype.type(0), lax.add)
