"""Convolution: its checks, and the choice of a lowering."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from fnn.checks.arguments import check_choice, check_int
from fnn.core.dtypes import narrowed, widened
from fnn.core.errors import ShapeError
from fnn.ops import bilinear, conv_direct, conv_transformed
from fnn.ops.windows import Padding, Sizes, Windows, nominal

Algorithm: TypeAlias = Literal["auto", "direct"]
Lowering: TypeAlias = Callable[[jax.Array, jax.Array, Windows], jax.Array]

# The most elements that a lowering may hold in one temporary array.
_MAX_TEMPORARY = 2**23
# A transform's cost for each pixel grows with the map's side.
_MAX_TRANSFORMED_SIZE = 64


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

    On the CPU, `algorithm="auto"` may go through a transform. That is as accurate relative to the
    largest output, but turns exact zeros and ties into rounding noise and spreads a NaN over the
    image. `"direct"` never does. Accelerators always use XLA's own convolution.

    >>> fnn.ops.conv(jnp.ones((8, 28, 28, 1)), jnp.ones((5, 5, 1, 20)), stride=2).shape
    (8, 12, 12, 20)
    """
    x, weight, windows = prepare(x, weight, stride, padding, dilation, groups, algorithm)
    windows.check_fit(x.shape)
    lowering = choose(x.shape, weight.shape, x.dtype, windows, algorithm)
    return windows.batched(lambda batch: _lowered(batch, weight, windows, lowering), x)


def prepare(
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


def choose(
    x_shape: tuple[int, ...],
    w_shape: tuple[int, ...],
    dtype: Any,
    windows: Windows,
    algorithm: Algorithm,
) -> Lowering:
    """The CPU lowering for these shapes. `benchmarks/convolution.py` sets the thresholds."""
    if not jnp.issubdtype(dtype, jnp.floating):
        return conv_direct.plain
    batch = nominal(math.prod(x_shape[: -windows.rank - 1]))
    channels, (inputs, out) = x_shape[-1], w_shape[-2:]
    positions = batch * math.prod(windows.output)
    can_unfold = windows.cells <= 64 and positions * windows.cells * channels <= _MAX_TEMPORARY

    if inputs != channels:
        if inputs == 1 and windows.cells <= 64:
            return conv_direct.depthwise
        many_groups = channels > 8 * inputs
        return conv_direct.unfolded if can_unfold and many_groups else conv_direct.canonical

    # Unfolding pays where its rows are short, or many outputs share them, while they stay in cache.
    row = windows.cells * channels
    pays = (row <= 75 or out >= max(128, 2 * channels)) and positions * row <= _MAX_TEMPORARY // 2
    unfold = windows.cells == 1 or (can_unfold and pays)
    direct = conv_direct.unfolded if unfold else conv_direct.canonical

    # A transform would let rounding noise from later positions into a causal convolution.
    causal = any(before > after for before, after in windows.padding)
    exact = algorithm == "direct" or causal or jnp.dtype(dtype).itemsize < 4
    if exact or windows.rank != 2 or min(windows.window) == 1:
        return direct
    tiles = windows.output[1] // conv_transformed.tile_width(windows)
    if channels == 1 and out <= 32 and tiles <= 4 and can_unfold:
        return conv_transformed.banded
    if max(windows.padded) > _MAX_TRANSFORMED_SIZE:
        return direct
    # Costs are in multiplications of a forward pass.
    read, written = batch * math.prod(windows.size), positions
    costs: dict[Lowering, float] = {
        direct: 0.9 * written * math.prod(w_shape) + 36 * (read * channels + written * out)
    }
    options = {conv_transformed.spectral: bilinear.fourier}
    if max(windows.stride) == 1 and min(windows.window) > 2:
        options[conv_transformed.winograd] = bilinear.toom_cook
    for lowering, form in options.items():
        down, across = map(form, windows.axes())
        costs[lowering] = _transform_cost(down, across, batch, channels, out)
    return min(costs, key=costs.__getitem__)


def _transform_cost(
    down: bilinear.Form, across: bilinear.Form, batch: int, channels: int, out: int
) -> float:
    (rows, height), (columns, width) = down.of_input.shape, across.of_input.shape
    new_height, new_width = len(down.to_output), len(across.to_output)
    terms, weights = batch * rows * columns, rows * across.terms * channels * out
    if max(terms * channels, terms * out, weights) > _MAX_TEMPORARY:
        return math.inf
    there = channels * rows * width * (height + columns)
    back = out * new_height * columns * (rows + new_width)
    mixing = terms * (channels * out + 24 * (channels + out))
    # Transformed weights are used once by each example, and the larger ones fall out of the cache.
    return float(batch * (there + back) + mixing + (18 if weights < 2**21 else 45) * weights)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _lowered(x: jax.Array, w: jax.Array, windows: Windows, lowering: Lowering) -> jax.Array:
    def on_cpu(x: jax.Array, w: jax.Array) -> jax.Array:
        return lowering(widened(x), widened(w), windows).astype(x.dtype)

    plain = functools.partial(conv_direct.plain, windows=windows)
    if lowering is conv_direct.plain:
        return plain(x, w)
    y: jax.Array = lax.platform_dependent(x, w, cpu=on_cpu, default=plain)
    return y
