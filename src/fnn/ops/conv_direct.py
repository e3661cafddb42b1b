"""Convolutions that sum exactly the products of the definition.

Each takes `x` of shape `(batch, *size, in)` and `w` of shape `(*window, in // groups, out)`.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from fnn.ops.backward import Arrays, Passes, stored
from fnn.ops.offsets import subpixel
from fnn.ops.products import dense
from fnn.ops.sums import sum_to_channels
from fnn.ops.windows import Pairs, Windows, nominal

# XLA sums a weight's gradient in longer runs the more outputs there are. Beyond so many positions
# times outputs, the rounding error nears 1e-5; see `benchmarks/convolution.py`.
_MAX_TERMS = 2**20
# From so many outputs on, skipping the gaps of a stride saves more than its copies cost.
_MANY_POSITIONS = 3000


def plain(x: jax.Array, w: jax.Array, windows: Windows) -> jax.Array:
    """XLA's own convolution: the form for accelerators, and the one that the others must equal."""
    return _convolve(x, w, windows.stride, windows.padding, None, windows.dilation)


def canonical(x: jax.Array, w: jax.Array, windows: Windows) -> jax.Array:
    """XLA's convolution, with gradients that stay fast inside a loop.

    The CPU backend has a fast kernel for channels-last convolutions only, and does not rearrange
    others inside a loop. So both gradients are spelt out in that layout.
    """
    if x.shape[-1] != w.shape[-2]:
        groups = x.shape[-1] // w.shape[-2]
        parts = zip(jnp.split(x, groups, -1), jnp.split(w, groups, -1), strict=True)
        return jnp.concatenate([canonical(*part, windows) for part in parts], -1)
    ones = (1,) * windows.rank

    def forward(x: jax.Array, w: jax.Array) -> Arrays:
        return [_upright(x, w, windows.stride, windows.padding, ones, windows.dilation)]

    def saving(x: jax.Array, w: jax.Array) -> tuple[Arrays, Arrays]:
        return forward(x := stored(x), w), [x, w]

    def unstrided(x: jax.Array, w: jax.Array, padding: Pairs) -> jax.Array:
        return _upright(x, stored(w), ones, padding, ones, ones)

    def backward(_: Arrays, saved: Arrays, cotangents: Arrays) -> Arrays:
        (x, w), dy = saved, stored(cotangents[0])
        turned = w.reshape(windows.cells, *w.shape[-2:]).swapaxes(1, 2)
        turned = turned.reshape(*windows.window, w.shape[-1], w.shape[-2])
        if windows.stride == ones or _positions(dy) < _MANY_POSITIONS:
            flipped = jnp.flip(turned, range(windows.rank))
            dx = _upright(dy, flipped, ones, windows.reversed, windows.stride, windows.dilation)
        else:
            back = dataclasses.replace(windows, size=windows.output, padding=windows.edges)
            dx = subpixel(dy, turned, back, unstrided)
        return dx, _inward(functools.reduce(operator.add, _weight_gradients(x, dy, windows)))

    return Passes(forward, saving, backward)(x, w)[0]


def _weight_gradients(x: jax.Array, dy: jax.Array, windows: Windows) -> Iterator[jax.Array]:
    """That of each strip of rows. In it, the batch and the input channels trade places."""
    rows, ones = windows.output[0], (1,) * windows.rank
    terms = _positions(dy) * min(max(dy.shape[-1], 8), 64)
    count = min(rows, 16, -(-terms // _MAX_TERMS))
    for first, last in itertools.pairwise(rows * i // count for i in range(count + 1)):
        start = first * windows.stride[0] - windows.padding[0][0]
        stop = start + (last - first - 1) * windows.stride[0] + windows.span[0]
        strip = x[:, max(start, 0) : max(stop, 0) if count > 1 else None]
        before = min(max(-start, 0), stop - start)
        edges = ((before, stop - start - before - strip.shape[1]), *windows.edges[1:])
        pixels = _flat(strip).swapaxes(0, 2).reshape(x.shape[-1], *strip.shape[1:-1], x.shape[0])
        kernel = _inward(dy[:, first:last])
        yield _upright(pixels, kernel, windows.dilation, edges, ones, windows.stride)


def _positions(y: jax.Array) -> int:
    return nominal(y.shape[0]) * math.prod(y.shape[1:-1])


def _flat(x: jax.Array) -> jax.Array:
    """`x` with one spatial axis, whose transpose XLA cannot fold into a convolution's layout."""
    return lax.collapse(x, 1, x.ndim - 1)


def _inward(x: jax.Array) -> jax.Array:
    """From `(first, *spatial, last)` to `(*spatial, first, last)`."""
    return _flat(x).swapaxes(0, 1).reshape(*x.shape[1:-1], x.shape[0], x.shape[-1])


def _upright(
    x: jax.Array,
    w: jax.Array,
    stride: Sequence[int],
    padding: Pairs,
    x_dilation: Sequence[int],
    w_dilation: Sequence[int],
) -> jax.Array:
    """XLA would swap a kernel with a smaller input and lose the fast layout, so pad that first."""
    if math.prod(w.shape[:-2]) <= math.prod(x.shape[1:-1]):
        return _convolve(x, w, stride, padding, x_dilation, w_dilation)
    edges = [(*pair, d - 1) for pair, d in zip(padding, x_dilation, strict=True)]
    x = stored(lax.pad(x, x.dtype.type(0), [(0, 0, 0), *edges, (0, 0, 0)]))
    return _convolve(x, w, stride, ((0, 0),) * len(edges), None, w_dilation)


def _convolve(
    x: jax.Array,
    w: jax.Array,
    stride: Sequence[int],
    padding: Pairs,
    x_dilation: Sequence[int] | None,
    w_dilation: Sequence[int],
) -> jax.Array:
    axes = "0123456789"[: w.ndim - 2]
    layouts, groups = (f"N{axes}C", f"{axes}IO", f"N{axes}C"), x.shape[-1] // w.shape[-2]
    return lax.conv_general_dilated(x, w, stride, padding, x_dilation, w_dilation, layouts, groups)


def unfolded(x: jax.Array, w: jax.Array, windows: Windows) -> jax.Array:
    """Gather each window into a row, then take one matrix product for each group."""
    groups, out = x.shape[-1] // w.shape[-2], w.shape[-1]
    x = windows.pad(x)
    shifts = list(windows.shifts(stored(x) if windows.cells > 1 else x))
    if groups == 1:
        return dense(jnp.concatenate(shifts, -1), w.reshape(-1, out))
    rows = jnp.concatenate([s.reshape(-1, groups, w.shape[-2]) for s in shifts], -1)
    y = jnp.einsum("ngk,kgo->ngo", rows, w.reshape(-1, groups, out // groups))
    return y.reshape(x.shape[0], *windows.output, out)


def depthwise(x: jax.Array, w: jax.Array, windows: Windows) -> jax.Array:
    """With one input channel in each group, the convolution is a sum of shifted products."""

    def shifted(x: jax.Array, w: jax.Array, windows: Windows = windows) -> Arrays:
        shifts = windows.shifts(stored(windows.pad(x)))
        products = map(operator.mul, shifts, w.reshape(windows.cells, -1))
        return [functools.reduce(operator.add, products)]

    def backward(inputs: Arrays, _: Arrays, cotangents: Arrays) -> Arrays:
        (x, w), (dy,) = inputs, cotangents
        spread, back = windows.transposed(dy)
        (dx,) = shifted(spread, jnp.flip(w, range(windows.rank)), back)
        dy, shifts = stored(dy), windows.shifts(stored(windows.pad(x)))
        dw = jnp.stack([sum_to_channels(operator.mul, shift, dy) for shift in shifts])
        return dx, dw.reshape(w.shape)

    x = jnp.repeat(x, w.shape[-1] // x.shape[-1], -1)
    return Passes(shifted, lambda x, w: (shifted(x, w), []), backward)(x, w)[0]
