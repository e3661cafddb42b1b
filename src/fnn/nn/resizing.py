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
        """Sets the size of the output.

        Args:
            size: The output's spatial size, as one integer or one for each spatial axis. This is
                PyTorch's `output_size`, except that no item can be None.

        Raises:
            ArgumentError: A size is not a positive integer.
        """
        self.size = _sizes("size", size)


class AdaptiveAvgPool(AdaptivePool):
    """Divides the spatial axes into a fixed number of bins, and takes the mean of each bin.

    Along an axis of `n` cells that becomes `m`, bin `i` runs from cell `floor(i * n / m)` up to,
    but not including, cell `ceil((i + 1) * n / m)`, as in PyTorch. Bins may therefore overlap.

    >>> fnn.nn.AdaptiveAvgPool((2, 3)).apply({}, jnp.ones((8, 7, 7, 64))).shape
    (8, 2, 3, 64)
    """

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Takes the mean of each bin, for each channel separately.

        Args:
            x: `(batch, *spatial, channels)`, with at least one spatial axis.

        Returns:
            `(batch, *size, channels)`, in the type of `x`, or in float32 if `x` holds integers.

        Raises:
            ShapeError: `x` has no spatial axis, an empty one, or not one for each item of `size`.
        """
        x = floating(x)
        return bin_means(widened(x), _for_axes(self.size, x)).astype(x.dtype)


class AdaptiveMaxPool(AdaptivePool):
    """Divides the spatial axes into a fixed number of bins, and takes the maximum of each bin.

    Along an axis of `n` cells that becomes `m`, bin `i` runs from cell `floor(i * n / m)` up to,
    but not including, cell `ceil((i + 1) * n / m)`, as in PyTorch. Bins may therefore overlap. In a
    tie, the whole gradient goes to the first maximum.

    >>> fnn.nn.AdaptiveMaxPool(1).apply({}, jnp.ones((8, 7, 7, 64))).shape
    (8, 1, 1, 64)
    """

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Takes the maximum of each bin, for each channel separately.

        Args:
            x: `(batch, *spatial, channels)`, with at least one spatial axis.

        Returns:
            `(batch, *size, channels)`, in the type of `x`.

        Raises:
            ShapeError: `x` has no spatial axis, an empty one, or not one for each item of `size`.
        """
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
    """Enlarges the spatial axes by whole factors, as PyTorch's `Upsample` does.

    For a factor that is not an integer, use `Resize`.

    Args:
        scale: The factor, as one integer or one for each spatial axis: PyTorch's `scale_factor`.
        method: "nearest", "linear" or "cubic". On images, the last two are PyTorch's "bilinear" and
            "bicubic".
        align_corners: If True, the centres of the corner cells of the input and the output
            coincide. If False, their outer edges do.

    Raises:
        ArgumentError: A factor is not a positive integer, `method` is unknown, or `align_corners`
            is combined with "nearest".

    >>> fnn.nn.Upsample(2).apply({}, jnp.array([[[1.0], [2.0]]])).ravel()
    Array([1., 1., 2., 2.], dtype=float32)
    """

    def __init__(
        self, scale: Sizes, *, method: Method = "nearest", align_corners: bool = False
    ) -> None:
        self.scale = _sizes("scale", scale)
        super().__init__(method, align_corners)

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Enlarges each example.

        Args:
            x: `(batch, *spatial, channels)`, with at least one spatial axis.

        Returns:
            `x` with the size of each spatial axis multiplied by its factor. The type is kept,
                except that "linear" and "cubic" turn integers into float32.

        Raises:
            ShapeError: `x` has no spatial axis, an empty one, or not one for each item of `scale`.
        """
        scales = _for_axes(self.scale, x := to_array(x))
        size = [n * scale for n, scale in zip(x.shape[1:-1], scales, strict=True)]
        return resize(x, size, self.method, self.align_corners)


class Resize(Interpolation):
    """Brings the spatial axes to a fixed size, as PyTorch's `interpolate` does.

    Shrinking is not antialiased.

    Args:
        size: The output's spatial size, as one integer or one for each spatial axis. One integer
            applies to every axis, whereas torchvision's `Resize` keeps the aspect ratio.
        method: "nearest", "linear" or "cubic". On images, the last two are PyTorch's "bilinear" and
            "bicubic".
        align_corners: If True, the centres of the corner cells of the input and the output
            coincide. If False, their outer edges do.

    Raises:
        ArgumentError: A size is not a positive integer, `method` is unknown, or `align_corners` is
            combined with "nearest".

    >>> layer = fnn.nn.Resize(3, method="linear", align_corners=True)
    >>> layer.apply({}, jnp.array([[[1.0], [2.0]]])).ravel()
    Array([1. , 1.5, 2. ], dtype=float32)
    """

    def __init__(self, size: Sizes, *, method: Method, align_corners: bool = False) -> None:
        self.size = _sizes("size", size)
        super().__init__(method, align_corners)

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Resizes each example.

        Args:
            x: `(batch, *spatial, channels)`, with at least one spatial axis.

        Returns:
            `(batch, *size, channels)`. The type is kept, except that "linear" and "cubic" turn
                integers into float32.

        Raises:
            ShapeError: `x` has no spatial axis, an empty one, or not one for each item of `size`.
        """
        size = _for_axes(self.size, x := to_array(x))
        return resize(x, size, self.method, self.align_corners)


class Pad(Module):
    """Adds cells at both ends of each spatial axis.

    Args:
        padding: The number of cells to add. Give one integer, or an integer or a `(before, after)`
            pair for each spatial axis. The axes are listed in order, whereas PyTorch lists the last
            axis first.
        mode: What the added cells hold. The choices are "zeros"; "reflect", which mirrors the input
            about its border cell; "replicate", which repeats that cell; and "circular", which wraps
            around.

    Raises:
        ArgumentError: `padding` is malformed or negative, or `mode` is unknown.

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
        """Pads each example.

        Args:
            x: `(batch, *spatial, channels)`, with at least one spatial axis.

        Returns:
            `x` with each spatial axis longer by `before + after`, in the same type.

        Raises:
            ShapeError: `x` has no spatial axis, an empty one, or not one for each item of
                `padding`. It is also raised if an axis is too short for the mode: "reflect" needs
                more cells than it adds at one end, and "circular" needs at least as many.
        """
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
