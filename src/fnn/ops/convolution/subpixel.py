"""A transposed convolution that multiplies none of the gaps of its stride."""

import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from fnn.ops.windows import Pairs, Windows, interleave

# An ordinary convolution of an input with a weight, under a padding.
Convolve: TypeAlias = Callable[[jax.Array, jax.Array, Pairs], jax.Array]


def subpixel(x: jax.Array, w: jax.Array, windows: Windows, convolve: Convolve) -> jax.Array:
    """An ordinary convolution with an output channel for each offset within the stride.

    `windows.padding` is what to cut off the output.
    """
    rank, stride, (inputs, out) = windows.rank, windows.stride, w.shape[-2:]
    zero = w.dtype.type(0)
    taps = [-(-k // s) for k, s in zip(windows.span, stride, strict=True)]
    edges = zip(taps, stride, windows.span, windows.dilation, strict=True)
    w = lax.pad(w, zero, [*((0, j * s - k, d - 1) for j, s, k, d in edges), (0, 0, 0), (0, 0, 0)])
    w = w.reshape(*interleave(taps, stride), inputs, out)
    evens, odds = range(0, 2 * rank, 2), range(1, 2 * rank, 2)
    w = jnp.flip(w, evens).transpose(*evens, 2 * rank, *odds, 2 * rank + 1)
    w = w.reshape(*taps, inputs, math.prod(stride) * out)

    y = convolve(x, w, tuple((j - 1, j - 1) for j in taps))
    coarse = y.shape[1:-1]
    y = y.reshape(*y.shape[:-1], *stride, out)
    spatial = interleave(range(1, rank + 1), range(rank + 1, 2 * rank + 1))
    y = y.transpose(0, *spatial, 2 * rank + 1)
    y = y.reshape(y.shape[0], *(m * s for m, s in zip(coarse, stride, strict=True)), out)
    axes = zip(windows.padding, output_size(windows), y.shape[1:-1], strict=True)
    return lax.pad(
        y, zero, [(0, 0, 0), *((-lo, lo + m - n, 0) for (lo, _), m, n in axes), (0, 0, 0)]
    )


def output_size(windows: Windows) -> tuple[int, ...]:
    axes = zip(windows.size, windows.stride, windows.span, windows.padding, strict=True)
    return tuple((n - 1) * s + k - sum(crop) for n, s, k, crop in axes)
