"""Convolutions for XLA, which sum exactly the products of the definition.

`x` is `(batch, *size, in)`, `w` is `(*window, in // groups, out)`, and `dy` is `(batch, *output,
out)`.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnn.ops.convolution.subpixel import subpixel
from fnn.ops.operation import stored
from fnn.ops.products import dense
from fnn.ops.windows import Pairs, Windows, is_free, nominal

# `FNN_KERNELS=off python -m benchmarks.convolution` is the sweep behind these thresholds.
# XLA sums a weight's gradient in longer runs the more outputs there are. Beyond so many positions
# times outputs, the rounding error nears 1e-5.
_MAX_TERMS = 2**20
# From so many outputs on, skipping the gaps of a stride saves more than its copies cost.
_MANY_POSITIONS = 3000
# The most elements of an unfolded input.
_MAX_UNFOLDED = 2**23
_MAX_SLABS = 8


@dataclasses.dataclass(frozen=True)
class Form:
    """Unless a form spells out a gradient, it is JAX's own."""

    windows: Windows
    groups: int

    def forward(self, x: jax.Array, w: jax.Array) -> jax.Array:
        raise NotImplementedError

    def to_input(self, dy: jax.Array, w: jax.Array) -> jax.Array:
        shape = dy.shape[0], *self.windows.size, w.shape[-2] * self.groups
        return _transposed(lambda x: self.forward(x, w), shape, dy)

    def to_weight(self, x: jax.Array, dy: jax.Array) -> jax.Array:
        shape = *self.windows.window, x.shape[-1] // self.groups, dy.shape[-1]
        return _transposed(lambda w: self.forward(x, w), shape, dy)


class Stock(Form):
    """XLA's own convolution: the form for accelerators, and the one that the others must equal."""

    def forward(self, x: jax.Array, w: jax.Array) -> jax.Array:
        windows = self.windows
        return _convolve(x, w, windows.stride, windows.padding, None, windows.dilation)

    def to_input(self, dy: jax.Array, w: jax.Array) -> jax.Array:
        windows, ones = self.windows, (1,) * self.windows.rank
        flipped = jnp.flip(turned(w, self.groups), range(windows.rank))
        return _convolve(dy, flipped, ones, windows.reversed, windows.stride, windows.dilation)


class Integers(Form):
    """A matrix product for each cell of the window, since cuDNN refuses to convolve integers."""

    def forward(self, x: jax.Array, w: jax.Array) -> jax.Array:
        windows = self.windows
        padded = windows.pad(x)
        reach = [(m - 1) * s + 1 for m, s in zip(windows.output, windows.stride, strict=True)]
        starts = np.indices(windows.window, np.int32).reshape(windows.rank, -1).T
        starts *= np.array(windows.dilation, np.int32)

        def add(y: jax.Array, cell: tuple[Any, jax.Array]) -> tuple[jax.Array, None]:
            shift = padded
            for axis, (size, stride) in enumerate(zip(reach, windows.stride, strict=True), 1):
                shift = lax.dynamic_slice_in_dim(shift, cell[0][axis - 1], size, axis)
                shift = lax.slice_in_dim(shift, 0, size, stride, axis)
            shift = shift.reshape(*shift.shape[:-1], self.groups, w.shape[-2])
            return y + jnp.einsum("...gi,igo->...go", shift, cell[1]), None

        cells = w.reshape(windows.cells, w.shape[-2], self.groups, w.shape[-1] // self.groups)
        zero = jnp.zeros((x.shape[0], *windows.output, *cells.shape[-2:]), x.dtype)
        # The first cell is outside the loop, so that the sum has the sharding of the operands.
        y, _ = lax.scan(add, add(zero, (starts[0], cells[0]))[0], (starts[1:], cells[1:]))
        return lax.collapse(y, -2)

    def to_input(self, dy: jax.Array, w: jax.Array) -> jax.Array:
        spread, windows = self.windows.transposed(dy)
        flipped = jnp.flip(turned(w, self.groups), range(windows.rank))
        return Integers(windows, self.groups).forward(spread, flipped)


class ChannelsLast(Form):
    """XLA's convolution, with gradients that stay fast inside a loop.

    The CPU backend has a fast kernel for channels-last convolutions only, and does not rearrange
    others inside a loop. So both gradients are spelt out in that layout.
    """

    def forward(self, x: jax.Array, w: jax.Array) -> jax.Array:
        windows, ones = self.windows, (1,) * self.windows.rank

        def group(x: jax.Array, w: jax.Array) -> jax.Array:
            return _upright(stored(x), w, windows.stride, windows.padding, ones, windows.dilation)

        return self._by_groups(group, x, w)

    def to_input(self, dy: jax.Array, w: jax.Array) -> jax.Array:
        windows, ones = self.windows, (1,) * self.windows.rank

        def unstrided(x: jax.Array, w: jax.Array, padding: Pairs) -> jax.Array:
            return _upright(x, stored(w), ones, padding, ones, ones)

        def group(dy: jax.Array, w: jax.Array) -> jax.Array:
            dy, w = stored(dy), turned(w, 1)
            if windows.stride == ones or _positions(dy) < _MANY_POSITIONS:
                w = stored(jnp.flip(w, range(windows.rank)))
                return _upright(dy, w, ones, windows.reversed, windows.stride, windows.dilation)
            back = dataclasses.replace(windows, size=windows.output, padding=windows.edges)
            return subpixel(dy, w, back, unstrided)

        return self._by_groups(group, dy, w)

    def to_weight(self, x: jax.Array, dy: jax.Array) -> jax.Array:
        def group(x: jax.Array, dy: jax.Array) -> jax.Array:
            strips = _weight_gradients(stored(x), stored(dy), self.windows)
            return _inward(functools.reduce(operator.add, strips))

        return self._by_groups(group, x, dy)

    def _by_groups(self, group: Callable[..., jax.Array], a: jax.Array, b: jax.Array) -> jax.Array:
        parts = (jnp.split(array, self.groups, -1) for array in (a, b))
        return jnp.concatenate([*map(group, *parts)], -1)


class Unfolded(Form):
    """Gather each window into a row, then take one matrix product for each group."""

    def forward(self, x: jax.Array, w: jax.Array) -> jax.Array:
        windows, groups, out = self.windows, self.groups, w.shape[-1]
        x = windows.pad(x)
        shifts = list(windows.shifts(stored(x) if windows.cells > 1 else x))
        if groups == 1:
            return dense(jnp.concatenate(shifts, -1), w.reshape(-1, out))
        rows = jnp.concatenate([s.reshape(-1, groups, w.shape[-2]) for s in shifts], -1)
        y = jnp.einsum("ngk,kgo->ngo", rows, w.reshape(-1, groups, out // groups))
        return y.reshape(x.shape[0], *windows.output, out)


class Depthwise(Form):
    """With one channel in each group, the convolution is a sum of shifted products."""

    def forward(self, x: jax.Array, w: jax.Array) -> jax.Array:
        shifts = self.windows.shifts(stored(self.windows.pad(x)))
        products = map(operator.mul, shifts, w.reshape(self.windows.cells, -1))
        total: jax.Array = functools.reduce(operator.add, products)
        return total

    def to_input(self, dy: jax.Array, w: jax.Array) -> jax.Array:
        spread, back = self.windows.transposed(dy)
        return Depthwise(back, self.groups).forward(spread, jnp.flip(w, range(back.rank)))

    def to_weight(self, x: jax.Array, dy: jax.Array) -> jax.Array:
        dy, shifts = stored(dy), self.windows.shifts(stored(self.windows.pad(x)))
        sums = jnp.stack([_sum_of_products(shift, dy) for shift in shifts])
        return sums.reshape(*self.windows.window, 1, self.groups)


def choose(windows: Windows, groups: int, batch: Any, inputs: int, outputs: int) -> Form:
    """The form for the CPU. `inputs` and `outputs` are those of one group."""
    if is_free(*windows.size, *windows.output):
        return Stock(windows, groups)
    row = windows.cells * inputs * groups
    size = nominal(batch) * math.prod(windows.output) * row
    can_unfold = windows.cells <= 64 and size <= _MAX_UNFOLDED
    if groups > 1 and inputs == outputs == 1 and windows.cells <= 64:
        return Depthwise(windows, groups)
    if groups > 1:
        unfold = can_unfold and groups > 8
    else:
        # Unfolding pays where its rows are short, or many outputs share them, within the cache.
        pays = (row <= 75 or outputs >= max(128, 2 * inputs)) and size <= _MAX_UNFOLDED // 2
        unfold = windows.cells == 1 or (can_unfold and pays)
    return (Unfolded if unfold else ChannelsLast)(windows, groups)


def turned(w: jax.Array, groups: int) -> jax.Array:
    """`w` with the inputs and the outputs of each group trading places."""
    *window, inputs, out = w.shape
    cells = w.reshape(math.prod(window), inputs, groups, out // groups)
    return cells.swapaxes(1, 3).reshape(*window, out // groups, groups * inputs)


def _transposed(
    linear: Callable[[jax.Array], jax.Array], shape: tuple[int, ...], dy: jax.Array
) -> jax.Array:
    gradient: jax.Array = jax.vjp(linear, jnp.zeros_like(dy, shape=shape))[1](dy)[0]
    return gradient


def _sum_of_products(a: jax.Array, b: jax.Array) -> jax.Array:
    """The sum of `a * b` over all axes but the last.

    XLA's CPU backend writes out the whole operand of a reduction. Adding slabs of it first happens
    in the loop that computes it, and leaves a fraction to write. The batch axis is never cut.
    """
    slabs = max(n for n in range(1, _MAX_SLABS + 1) if a.shape[1] % n == 0)
    products = map(operator.mul, jnp.split(a, slabs, 1), jnp.split(b, slabs, 1))
    return stored(functools.reduce(operator.add, products)).sum(tuple(range(a.ndim - 1)))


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
    if is_free(*itertools.chain(*padding)):  # JAX's convolution takes only numbers
        gaps = x_dilation or [1] * len(padding)
        edges = [(*pair, d - 1) for pair, d in zip(padding, gaps, strict=True)]
        x = lax.pad(x, x.dtype.type(0), [(0, 0, 0), *edges, (0, 0, 0)])
        padding, x_dilation = ((0, 0),) * len(padding), None
    return lax.conv_general_dilated(x, w, stride, padding, x_dilation, w_dilation, layouts, groups)
