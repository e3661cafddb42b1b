"""Layers that bring the spatial axes of `(batch, *spatial, channels)` to another size."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpy.typing import NDArray

from fnn.checks.arguments import check_choice
from fnn.core.dtypes import floating, is_half, to_array, widened
from fnn.core.errors import ShapeError
from fnn.core.module import Module
from fnn.nn.pooling import first_max
from fnn.ops.windows import Sizes, per_axis


class AdaptivePool(Module):
    def __init__(self, size: Sizes) -> None:
        self.size = _sizes("size", size)

    def _bins(self, x: jax.Array) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """For each axis, the cells of each bin, padded with its last, and which are real."""
        bins = []
        for n, m in zip(x.shape[1:-1], _for_axes(self.size, x), strict=True):
            starts, stops = (
                np.arange(m)[:, None] * n // m,
                -(-np.arange(1, m + 1)[:, None] * n // m),
            )
            cells = starts + np.arange((stops - starts).max())
            bins.append((np.minimum(cells, stops - 1), cells < stops))
        return bins


class AdaptiveAvgPool(AdaptivePool):
    """Averages down to `size`, one integer or one for each spatial axis, in PyTorch's bins.

    >>> fnn.nn.AdaptiveAvgPool((2, 3)).apply({}, jnp.ones((8, 7, 7, 64))).shape
    (8, 2, 3, 64)
    """

    def __call__(self, x: ArrayLike) -> jax.Array:
        y = widened(x := floating(x))
        for axis, (cells, real) in enumerate(self._bins(x), 1):
            real = np.expand_dims(real, tuple(range(2, x.ndim - axis + 1)))
            y = jnp.take(y, cells, axis).mean(axis + 1, where=real)
        return y.astype(x.dtype)


class AdaptiveMaxPool(AdaptivePool):
    """The maximum of each bin of `AdaptiveAvgPool`. In a tie, the first gets the gradient.

    >>> fnn.nn.AdaptiveMaxPool(1).apply({}, jnp.ones((8, 7, 7, 64))).shape
    (8, 1, 1, 64)
    """

    def __call__(self, x: ArrayLike) -> jax.Array:
        y = to_array(x)
        for axis, (cells, _) in reversed([*enumerate(self._bins(y), 1)]):
            y = first_max(jnp.take(y, cells, axis), axis + 1)
        return y


class Upsample(Module):
    """Multiplies each spatial size by `scale`. "linear" is PyTorch's with `align_corners=False`.

    >>> fnn.nn.Upsample(2).apply({}, jnp.array([[[1.0], [2.0]]])).ravel()
    Array([1., 1., 2., 2.], dtype=float32)
    """

    def __init__(self, scale: Sizes, *, method: Literal["nearest", "linear"] = "nearest") -> None:
        check_choice("method", method, ["nearest", "linear"])
        self.scale = _sizes("scale", scale)
        self.method = method

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = to_array(x)
        scales = _for_axes(self.scale, x)
        if self.method == "linear":
            size = (n * scale for n, scale in zip(x.shape[1:-1], scales, strict=True))
            y = jax.image.resize(widened(x), (x.shape[0], *size, x.shape[-1]), "linear")
            return jnp.asarray(y, floating(x).dtype)
        y = widened(x) if is_half(x.dtype) else x  # in which the gradient is summed
        for axis, scale in enumerate(scales, 1):
            y = jnp.repeat(y, scale, axis)
        return y.astype(x.dtype)


def _sizes(name: str, value: Sizes) -> int | tuple[int, ...]:
    return (
        per_axis(name, value, len(value))
        if isinstance(value, Sequence)
        else per_axis(name, value, 1)[0]
    )


def _for_axes(sizes: int | tuple[int, ...], x: jax.Array) -> tuple[int, ...]:
    sizes = (sizes,) * max(x.ndim - 2, 1) if isinstance(sizes, int) else sizes
    if len(sizes) != x.ndim - 2 or 0 in x.shape[1:-1]:
        raise ShapeError(f"expected (batch, {len(sizes)} spatial axes, channels); got {x.shape}")
    return sizes
