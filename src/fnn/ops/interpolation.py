"""Resizing by PyTorch's rules, one axis at a time."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from fnn.core.dtypes import floating, is_half, widened

Method: TypeAlias = Literal["nearest", "linear", "cubic"]

_SLOPE = -0.75  # of the cubic kernel at 1: PyTorch's and OpenCV's, where JAX has -0.5


def resize(x: jax.Array, size: Sequence[int], method: Method, align_corners: bool) -> jax.Array:
    """`(batch, *spatial, channels)` with the spatial shape `size`, without antialiasing."""
    if method == "nearest":
        y = widened(x) if is_half(x.dtype) else x  # in which the gradient is summed
        for axis, (old, new) in enumerate(zip(x.shape[1:-1], size, strict=True), 1):
            if new % old:
                y = jnp.take(y, np.arange(new) * old // new, axis)
            else:
                y = jnp.repeat(y, new // old, axis)
        return y.astype(x.dtype)
    y = widened(x)
    for axis, (old, new) in enumerate(zip(x.shape[1:-1], size, strict=True), 1):
        if old != new:
            matrix = jnp.asarray(_matrix(old, new, method, align_corners), y.dtype)
            y = jnp.moveaxis(jnp.tensordot(y, matrix, (axis, 1), precision="highest"), -1, axis)
    return y.astype(floating(x).dtype)


def _matrix(old: int, new: int, method: Method, align_corners: bool) -> NDArray[Any]:
    """`(new, old)`: each cell's share in each result. Beyond the border, its cell repeats."""
    places = (
        np.linspace(0, old - 1, new) if align_corners else (np.arange(new) + 0.5) * old / new - 0.5
    )
    taps = np.floor(places)[:, None] + np.arange(-1, 3)
    distances = abs(places[:, None] - taps)
    if method == "linear":
        shares = np.maximum(1 - distances, 0)
    else:
        near = ((_SLOPE + 2) * distances - (_SLOPE + 3)) * distances**2 + 1
        far = _SLOPE * (distances - 1) * (distances - 2) ** 2
        shares = np.where(distances <= 1, near, far)
    matrix = np.zeros((new, old))
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1).astype(int)), shares)
    return matrix


def crop_matrix(length: int, start: jax.Array, count: jax.Array, size: int) -> jax.Array:
    """`(size, length)`: takes `count` cells from `start` to `size`, linearly and antialiased."""
    scale, cells = count / size, jnp.arange(length) - start
    places = (jnp.arange(size)[:, None] + 0.5) * scale - 0.5
    shares = jnp.maximum(1 - abs(cells - places) / jnp.maximum(scale, 1), 0)
    shares = jnp.where((cells >= 0) & (cells < count), shares, 0)
    return shares / shares.sum(1, keepdims=True)
