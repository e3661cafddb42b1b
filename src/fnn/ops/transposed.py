"""Transposed convolution."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from fnn.core.errors import ArgumentError, ShapeError
from fnn.ops.convolution import Algorithm, conv, prepare
from fnn.ops.offsets import output_size, subpixel
from fnn.ops.windows import Padding, Pairs, Sizes, Windows, check_padding, per_axis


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
    x, weight, windows = prepare(x, weight, stride, 0, dilation, groups, algorithm)
    pairs = check_padding(padding, windows.rank)
    extra = per_axis("output_padding", output_padding, windows.rank, 0)
    if isinstance(pairs, str):
        if any(extra):
            raise ArgumentError("output_padding cannot be combined with padding='SAME'")
        totals = [k - s for k, s in zip(windows.span, windows.stride, strict=True)]
        pairs = tuple((max(total, 0) // 2, total - max(total, 0) // 2) for total in totals)
    crop = tuple((lo, hi - more) for (lo, hi), more in zip(pairs, extra, strict=True))
    windows = Windows(windows.size, windows.window, windows.stride, windows.dilation, crop)
    if min(output_size(windows)) < 1 or min(windows.size) < 1:
        raise ShapeError(f"padding {padding} leaves no output from an input of shape {x.shape}")
    return windows.batched(lambda batch: _lowered(batch, weight, windows, algorithm), x)


def plain(x: jax.Array, w: jax.Array, windows: Windows) -> jax.Array:
    """XLA's convolution of a dilated input. `windows.padding` is what to cut off the output."""
    axes = "0123456789"[: windows.rank]
    edges = zip(windows.span, windows.padding, strict=True)
    return lax.conv_general_dilated(
        x,
        jnp.flip(w, range(windows.rank)),
        (1,) * windows.rank,
        [(k - 1 - lo, k - 1 - hi) for k, (lo, hi) in edges],
        windows.stride,
        windows.dilation,
        (f"N{axes}C", f"{axes}IO", f"N{axes}C"),
        x.shape[-1] // w.shape[-2],
    )


@functools.partial(jax.jit, static_argnums=(2, 3))
def _lowered(x: jax.Array, w: jax.Array, windows: Windows, algorithm: Algorithm) -> jax.Array:
    def convolve(x: jax.Array, w: jax.Array, padding: Pairs) -> jax.Array:
        return conv(x, w, padding=padding, groups=x.shape[-1] // w.shape[-2], algorithm=algorithm)

    tuned = functools.partial(subpixel, windows=windows, convolve=convolve)
    y: jax.Array = lax.platform_dependent(
        x, w, cpu=tuned, default=functools.partial(plain, windows=windows)
    )
    return y
