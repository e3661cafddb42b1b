"""Convolution: its checks, and the choice of a lowering."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from fnn.core.dtypes import widened
from fnn.core.errors import ShapeError, check_choice, check_int
from fnn.ops import conv_direct, conv_transformed
from fnn.ops.windows import Padding, Sizes, Windows

Algorithm: TypeAlias = Literal["auto", "direct"]
Lowering: TypeAlias = Callable[[jax.Array, jax.Array, Windows], jax.Array]

# An exported program has a symbolic batch size, which cannot be compared.
_NOMINAL_BATCH = 32
# The most elements that a lowering may hold in one temporary array.
_MAX_TEMPORARY = 2**23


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
    x, weight = jnp.asarray(x, dtype), jnp.asarray(weight, dtype)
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
    batch = math.prod(x_shape[: -windows.rank - 1])
    batch = batch if isinstance(batch, int) else _NOMINAL_BATCH
    channels, (inputs, out) = x_shape[-1], w_shape[-2:]
    positions = batch * math.prod(windows.output)
    can_unfold = windows.cells <= 64 and positions * windows.cells * channels <= _MAX_TEMPORARY

    if inputs != channels:
        if inputs == 1 and windows.cells <= 64:
            return conv_direct.depthwise
        return (
            conv_direct.unfolded if can_unfold and channels > 8 * inputs else conv_direct.canonical
        )

    # A transform would let rounding noise from later positions into a causal convolution.
    causal = any(before > after for before, after in windows.padding)
    exact = algorithm == "direct" or causal or jnp.dtype(dtype).itemsize < 4
    if not exact and windows.rank == 2 and min(windows.window) > 1:
        terms = 3 * math.prod(conv_transformed.periods(windows)) // 2
        pixels = math.prod(windows.size), math.prod(windows.output)
        transforms = batch * (pixels[0] * channels + pixels[1] * out)
        # Multiplications, with each stored element of the kernel's spectrum counted as 100.
        spectral = terms * (transforms + (batch + windows.cells + 100) * channels * out)
        direct = batch * (pixels[0] + 2 * pixels[1]) / 3 * windows.cells * channels * out
        fits = terms * max(batch * channels, batch * out, channels * out) <= _MAX_TEMPORARY
        if fits and windows.cells > 9 and spectral < 1.1 * direct:
            return conv_transformed.spectral
        tiles = windows.output[1] // conv_transformed.tile_width(windows)
        if channels == 1 and out <= 32 and tiles <= 4 and can_unfold:
            return conv_transformed.banded

    # Unfolding pays where its rows are short, or where many outputs share them.
    pays = windows.cells * channels <= 75 or out >= max(128, 2 * channels)
    if windows.cells == 1 or (can_unfold and pays):
        return conv_direct.unfolded
    return conv_direct.canonical


@functools.partial(jax.jit, static_argnums=(2, 3))
def _lowered(x: jax.Array, w: jax.Array, windows: Windows, lowering: Lowering) -> jax.Array:
    def on_cpu(x: jax.Array, w: jax.Array) -> jax.Array:
        return lowering(widened(x), widened(w), windows).astype(x.dtype)

    plain = functools.partial(conv_direct.plain, windows=windows)
    if lowering is conv_direct.plain:
        return plain(x, w)
    y: jax.Array = lax.platform_dependent(x, w, cpu=on_cpu, default=plain)
    return y
