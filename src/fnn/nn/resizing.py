"""Layers that bring the spatial axes of `(batch, *spatial, channels)` to another size."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fnn.checks.arguments import check_choice, check_int
from fnn.core.dtypes import floating, to_array, widened
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.module import Module
from fnn.nn.pooling import first_max
from fnn.ops.borders import Mode, check_mode, pad
from fnn.ops.interpolation import Method, resize
from fnn.ops.modes import replaceable
from fnn.ops.windows import Sizes, check_padding, numpy_for, per_axis


class AdaptivePool(Module):
    def __init__(self, size: Sizes) -> None:
        self.size = _sizes("size", size)


class AdaptiveAvgPool(AdaptivePool):
    """Averages down to `size`, one integer or one for each spatial axis, in PyTorch's bins.

    >>> fnn.nn.AdaptiveAvgPool((2, 3)).apply({}, jnp.ones((8, 7, 7, 64))).shape
    (8, 2, 3, 64)
    """

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = floating(x)
        return bin_means(widened(x), _for_axes(self.size, x)).astype(x.dtype)


class AdaptiveMaxPool(AdaptivePool):
    """The maximum of each bin of `AdaptiveAvgPool`. In a tie, the first gets the gradient.

    >>> fnn.nn.AdaptiveMaxPool(1).apply({}, jnp.ones((8, 7, 7, 64))).shape
    (8, 1, 1, 64)
    """

    def __call__(self, x: ArrayLike) -> jax.Array:
        x = to_array(x)
        return bin_maxima(x, _for_axes(self.size, x))


@replaceable
def bin_means(x: jax.Array, size: Sequence[int]) -> jax.Array:
    for axis, count in enumerate(size, 1):
        cells, real = _bins(x.shape[axis], count)
        real = real.reshape(*real.shape, *[1] * (x.ndim - axis - 1))
        x = jnp.take(x, cells, axis).mean(axis + 1, where=real)
    return x


@replaceable
def bin_maxima(x: jax.Array, size: Sequence[int]) -> jax.Array:
    for axis, count in reversed([*enumerate(size, 1)]):
        x = first_max(jnp.take(x, _bins(x.shape[axis], count)[0], axis), axis + 1)
    return x


def _bins(length: int, count: int) -> tuple[Any, Any]:
    """The cells of each bin, padded with its last, and which are real."""
    xp = numpy_for(length)
    edges = xp.arange(count + 1)[:, None] * xp.asarray(length)
    starts, stops = edges[:-1] // count, -(-edges[1:] // count)
    widest = (stops - starts).max() if xp is np else length // count + 2
    cells = starts + xp.arange(widest)
    return xp.minimum(cells, stops - 1), cells < stops


class Interpolation(Module):
    align_corners = False

    def __init__(self, method: Method, align_corners: bool) -> None:
        check_choice("method", method, ["nearest", "linear", "cubic"])
        if align_corners and method == "nearest":
            raise ArgumentError("align_corners needs method='linear' or 'cubic'")
        self.method: Method = method
        if align_corners:  # or older pickles would differ
            self.align_corners = True


class Upsample(Interpolation):
    """Multiplies the spatial sizes of `(batch, *spatial, channels)` by `scale`.

    `method` and `align_corners` are those of `Resize`.

    >>> fnn.nn.Upsample(2).apply({}, jnp.array([[[1.0], [2.0]]])).ravel()
    Array([1., 1., 2., 2.], dtype=float32)
    """

    def __init__(
        self, scale: Sizes, *, method: Method = "nearest", align_corners: bool = False
    ) -> None:
        self.scale = _sizes("scale", scale)
        super().__init__(method, align_corners)

    def __call__(self, x: ArrayLike) -> jax.Array:
        scales = _for_axes(self.scale, x := to_array(x))
        size = [n * scale for n, scale in zip(x.shape[1:-1], scales, strict=True)]
        return resize(x, size, self.method, self.align_corners)


class Resize(Interpolation):
    """Brings `(batch, *spatial, channels)` to `size`, as PyTorch's `interpolate` does.

    Args:
        size: One integer, or one for each spatial axis. Shrinking is not antialiased.
        method: "nearest", "linear" or "cubic". On images, the last two are bilinear and bicubic.
        align_corners: Keep the centres of the corner cells in place, instead of their outer edges.

    >>> layer = fnn.nn.Resize(3, method="linear", align_corners=True)
    >>> layer.apply({}, jnp.array([[[1.0], [2.0]]])).ravel()
    Array([1. , 1.5, 2. ], dtype=float32)
    """

    def __init__(
        self, size: Sizes, *, method: Method = "nearest", align_corners: bool = False
    ) -> None:
        self.size = _sizes("size", size)
        super().__init__(method, align_corners)

    def __call__(self, x: ArrayLike) -> jax.Array:
        size = _for_axes(self.size, x := to_array(x))
        return resize(x, size, self.method, self.align_corners)


class Pad(Module):
    """Adds cells at both ends of each spatial axis of `(batch, *spatial, channels)`.

    Args:
        padding: One integer or, for each spatial axis in order, an integer or `(before, after)`.
            PyTorch lists the last axis first.
        mode: "zeros"; "reflect", a mirror at the border's cell; "replicate", which repeats that
            cell; or "circular".

    >>> fnn.nn.Pad([(2, 1)], mode="reflect").apply({}, jnp.array([[[1], [2], [3]]])).ravel()
    Array([3, 2, 1, 2, 3, 2], dtype=int32)
    """

    def __init__(
        self, padding: int | Sequence[int | Sequence[int]], *, mode: Mode = "zeros"
    ) -> None:
        if isinstance(padding, str):
            raise ArgumentError(f"without a window, padding must be numbers; got {padding!r}")
        self.padding: Any = (
            check_padding(padding, len(padding))
            if isinstance(padding, Sequence)
            else check_int("padding", padding, 0)
        )
        self.mode = check_mode("mode", mode)

    def __call__(self, x: ArrayLike) -> jax.Array:
        sides = _for_axes(self.padding, x := to_array(x))
        return pad(x, tuple(n if isinstance(n, tuple) else (n, n) for n in sides), self.mode)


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
