"""Convolution and its transpose: their checks and their geometry."""

import dataclasses
import functools
import warnings
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn.checks.arguments import check_choice, check_int
from fnn.core.dtypes import narrowed
from fnn.core.errors import ArgumentError, ShapeError
from fnn.ops.convolution.contractions import Contraction, Convolution, InputGradient
from fnn.ops.convolution.direct import turned
from fnn.ops.convolution.subpixel import output_size
from fnn.ops.modes import by_platform
from fnn.ops.windows import Padding, Sizes, Windows, check_padding, per_axis

Algorithm: TypeAlias = Literal["auto", "direct"]


def conv(
    x: ArrayLike,
    weight: ArrayLike,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    algorithm: Algorithm = "auto",
) -> jax.Array:
    """Slide `weight` over `x` and sum the products, as PyTorch's `conv1d`, `conv2d` and `conv3d`.

    Args:
        x: `(..., *spatial, in)`, with channels last. If `weight` and `x` both hold integers, the
            sums are exact within the range of their common type. Below 32 bits, that warns.
        weight: `(*window, in // groups, out)`. Its rank decides the number of spatial axes.
        stride: The step between windows: one integer, or one for each axis.
        padding: Zeros at each end: an integer, one for each axis, a `(before, after)` pair for each
            axis, `"VALID"` for none, or `"SAME"`, which puts the odd cell at the end.
        dilation: The step between the cells of a window.
        groups: The channels are split into so many groups, each convolved by itself.
        algorithm: On the CPU, `"auto"` may use Winograd's transform on tiles of 6×6 pixels. Its
            error is relative to the largest value in a tile, and a NaN reaches the whole tile. A
            window of zeros still gives exactly zero. `"direct"` sums exactly the products of the
            definition. Accelerators always use XLA's own convolution.

    Returns:
        `(..., *output, out)`, in the common type of `x` and `weight`. An axis of `n` cells with its
        padding gives `(n - dilation · (window - 1) - 1) // stride + 1`.

    Raises:
        ShapeError: If the channels do not fit `weight`, or `x` is smaller than a window.
        ArgumentError: If an option is out of range, or has the wrong number of entries.

    >>> fnn.ops.conv(jnp.ones((8, 28, 28, 1)), jnp.ones((5, 5, 1, 20)), stride=2).shape
    (8, 12, 12, 20)
    """
    x, weight, windows = _prepare(x, weight, stride, padding, dilation, groups, algorithm)
    windows.check_fit(x.shape)
    return _apply(Convolution, windows, groups, algorithm, x, weight)


def conv_transpose(
    x: ArrayLike,
    weight: ArrayLike,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    algorithm: Algorithm = "auto",
) -> jax.Array:
    """Spread each cell of `x` over a window of the output, as PyTorch's `conv_transpose` does.

    Args:
        x: `(..., *spatial, in)`, with channels last.
        weight: `(*window, in // groups, out)`. Its rank decides the number of spatial axes.
        stride: The step between windows of the output: one integer, or one for each axis.
        padding: Cells that are cut from each end of the output: an integer, one for each axis, a
            `(before, after)` pair for each axis, or `"SAME"`, which gives `n · stride` cells.
        output_padding: Cells that are added at the far end of each axis.
        dilation: The step between the cells of a window.
        groups: The channels are split into so many groups, each convolved by itself.
        algorithm: `"direct"` rules out Winograd's transform on the CPU, which rounds otherwise.

    Returns:
        `(..., *output, out)`. An axis of `n` cells becomes `(n - 1) · stride + dilation ·
        (window - 1) + 1`, less the padding and plus `output_padding`.

    Raises:
        ShapeError: If the channels do not fit `weight`, or the padding leaves no output.
        ArgumentError: If an option is out of range, or `output_padding` comes with `"SAME"`.

    >>> fnn.ops.conv_transpose(jnp.ones((8, 7, 7, 4)), jnp.ones((2, 2, 4, 3)), stride=2).shape
    (8, 14, 14, 3)
    """
    x, weight, windows = _prepare(x, weight, stride, 0, dilation, groups, algorithm)
    pairs = check_padding(padding, windows.rank)
    extra = per_axis("output_padding", output_padding, windows.rank, 0)
    if isinstance(pairs, str):
        if any(extra):
            raise ArgumentError("output_padding cannot be combined with padding='SAME'")
        totals = [k - s for k, s in zip(windows.span, windows.stride, strict=True)]
        pairs = tuple((max(total, 0) // 2, total - max(total, 0) // 2) for total in totals)
    crop = tuple((lo, hi - more) for (lo, hi), more in zip(pairs, extra, strict=True))
    size = output_size(dataclasses.replace(windows, padding=crop))
    if any(n < 1 for n in (*size, *windows.size)):
        raise ShapeError(f"padding {padding} leaves no output from an input of shape {x.shape}")
    # It is the gradient of the convolution that goes the other way.
    windows = dataclasses.replace(windows, size=size, padding=crop)
    return _apply(InputGradient, windows, groups, algorithm, x, weight)


def _prepare(
    x: ArrayLike,
    weight: ArrayLike,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
    algorithm: Algorithm,
) -> tuple[jax.Array, jax.Array, Windows]:
    """Check the arguments of a convolution, and bring its operands to one type."""
    check_choice("algorithm", algorithm, ["auto", "direct"])
    dtype = jnp.result_type(x, weight)
    if jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize < 4:
        warnings.warn(
            f"a convolution in {dtype} wraps around at sums beyond that type's range. Convert "
            "one of its operands to int32.",
            stacklevel=3,
        )
    x, weight = (narrowed(a, dtype, "a convolution") for a in (x, weight))
    if weight.ndim < 3 or weight.shape[-1] % check_int("groups", groups):
        raise ShapeError(
            f"expected a weight of shape (*window, in // groups, out), with out divisible by "
            f"groups={groups}; got {weight.shape}"
        )
    windows = Windows.over(x.shape, weight.shape[:-2], stride, padding, dilation)
    check_channels(x.shape, weight.shape[-2] * groups, windows.rank)
    return x, weight, windows


def check_channels(shape: tuple[int, ...], channels: int, rank: int | None = None) -> None:
    """Raise unless `shape` ends in `channels`. `rank` counts the spatial axes, where known."""
    if shape[-1:] == (channels,):
        return
    first = 1 if rank is None else len(shape) - rank - 1
    hint = ""
    if 0 <= first < len(shape) - 1 and shape[first] == channels:
        hint = f". It looks channels-first; use jnp.moveaxis(x, {first}, -1)."
    elif channels == 1:
        hint = ". If it has no channel axis, use x[..., None]."
    raise ShapeError(f"expected an input of shape (..., {channels}); got {shape}{hint}")


def _apply(
    kind: type[Contraction],
    windows: Windows,
    groups: int,
    algorithm: Algorithm,
    x: jax.Array,
    weight: jax.Array,
) -> jax.Array:
    def in_groups(groups: int, x: jax.Array, weight: jax.Array) -> jax.Array:
        contraction = kind(windows, groups, algorithm)
        form = contraction.run if jnp.issubdtype(x.dtype, jnp.floating) else contraction.plain
        weight = turned(weight, groups) if kind is InputGradient else weight
        return windows.batched(lambda batch: form(batch, weight)[0], x)

    def one_output_each(x: jax.Array, weight: jax.Array) -> jax.Array:
        """The CPU's depthwise forms have one output for each input, so `x` repeats its channels."""
        return in_groups(weight.shape[-1], jnp.repeat(x, weight.shape[-1] // groups, -1), weight)

    if weight.shape[-2] == 1 and 1 < groups < weight.shape[-1]:
        return by_platform(one_output_each, functools.partial(in_groups, groups), x, weight)
    return in_groups(groups, x, weight)
