"""Resizing by PyTorch's rules, one axis at a time."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from fnn.core.dtypes import floating, is_half, widened
from fnn.ops.windows import numpy_for

Method: TypeAlias = Literal["nearest", "linear", "cubic"]

_SLOPE = -0.75  # of the cubic kernel at 1: PyTorch's and OpenCV's, where JAX has -0.5


def resize(x: jax.Array, size: Sequence[int], method: Method, align_corners: bool) -> jax.Array:
    """`(batch, *spatial, channels)` with the spatial shape `size`, without antialiasing."""
    if method == "nearest":
        y = widened(x) if is_half(x.dtype) else x  # in which the gradient is summed
        for axis, (old, new) in enumerate(zip(x.shape[1:-1], size, strict=True), 1):
            if new % old != 0:
                xp = numpy_for(old, new)
                y = jnp.take(y, xp.arange(new) * xp.asarray(old) // xp.asarray(new), axis)
            else:
                y = jnp.repeat(y, new // old, axis)
        return y.astype(x.dtype)
    y = widened(x)
    for axis, (old, new) in enumerate(zip(x.shape[1:-1], size, strict=True), 1):
        if old != new:
            cells, shares = _taps(old, new, method, align_corners)
            shares = shares.reshape(*shares.shape, *[1] * (x.ndim - axis - 1)).astype(y.dtype)
            parts = (y.take(at, axis) * share for at, share in zip(cells, shares, strict=True))
            y = functools.reduce(jnp.add, parts)
    return y.astype(floating(x).dtype)


def _taps(old: int, new: int, method: Method, align_corners: bool) -> tuple[Any, Any]:
    """The cells that make each result, and their shares, `(taps, new)`. A border's cell repeats."""
    xp = numpy_for(old, new)
    # Each result's place in the input, as a fraction of integers, which float32 could not hold.
    results, old, new = xp.arange(new), xp.asarray(old), xp.asarray(new)
    if align_corners:
        above, below = results * (old - 1), xp.maximum(new - 1, 1)
    else:
        above, below = (2 * results + 1) * old - new, 2 * new
    offsets = np.c_[[0, 1] if method == "linear" else [-1, 0, 1, 2]]
    taps, distances = above // below + offsets, abs(above % below / below - offsets)
    if method == "linear":
        shares = 1 - distances
    else:
        near = ((_SLOPE + 2) * distances - (_SLOPE + 3)) * distances**2 + 1
        far = _SLOPE * (distances - 1) * (distances - 2) ** 2
        shares = xp.where(distances <= 1, near, far)
    return taps.clip(0, old - 1).astype(np.int32), shares


def crop_matrix(length: int, start: jax.Array, count: jax.Array, size: int) -> jax.Array:
    """`(size, length)`: takes `count` cells from `start` to `size`, linearly and antialiased."""
    scale, cells = count / size, jnp.arange(length) - start
    places = (jnp.arange(size)[:, None] + 0.5) * scale - 0.5
    shares = jnp.maximum(1 - abs(cells - places) / jnp.maximum(scale, 1), 0)
    shares = jnp.where((cells >= 0) & (cells < count), shares, 0)
    return shares / shares.sum(1, keepdims=True)
