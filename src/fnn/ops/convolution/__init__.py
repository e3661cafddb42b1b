"""Convolution and its transpose: their checks and their geometry."""

import dataclasses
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
from fnn.ops.modes import is_tuned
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
    """Cross-correlate `x`, `(..., *spatial, in)`, with `weight`, `(*window, in // groups, out)`.

    `padding` is an integer, one for each axis, a `(before, after)` pair for each axis, `"VALID"`,
    or `"SAME"`, which puts the odd cell at the end.

    On the CPU, `algorithm="auto"` may use Winograd's transform on tiles of 6×6 pixels. Its error is
    relative to the largest value in a tile, and a NaN reaches the whole tile. A window of zeros
    still gives exactly zero. `"direct"` sums exactly the products of the definition. Accelerators
    always use XLA's own convolution.

    >>> fnn.ops.conv(jnp.ones((8, 28, 28, 1)), jnp.ones((5, 5, 1, 20)), stride=2).shape
    (8, 12, 12, 20)
    """
    x, weight, windows = _prepare(x, weight, stride, padding, dilation, groups, algorithm)
    windows.check_fit(x.shape)
    x, groups = _one_output_each(x, weight, groups)
    return _apply(Convolution(windows, groups, algorithm), x, weight)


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

    Shapes are as in `conv`. An axis of `n` cells becomes `(n - 1) · stride + span`, less `padding`
    at each end and plus `output_padding` at the far end. `"SAME"` gives `n · stride`.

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
    x, groups = _one_output_each(x, weight, groups)
    return _apply(InputGradient(windows, groups, algorithm), x, turned(weight, groups))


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


def _one_output_each(x: jax.Array, weight: jax.Array, groups: int) -> tuple[jax.Array, int]:
    """The CPU's depthwise forms have one output for each input, so `x` repeats its channels."""
    if weight.shape[-2] == 1 and 1 < groups < weight.shape[-1] and is_tuned():
        return jnp.repeat(x, weight.shape[-1] // groups, -1), weight.shape[-1]
    return x, groups


def _apply(contraction: Contraction, x: jax.Array, weight: jax.Array) -> jax.Array:
    form = contraction.run if jnp.issubdtype(x.dtype, jnp.floating) else contraction.plain
    return contraction.windows.batched(lambda batch: form(batch, weight)[0], x)
