"""Matrix products and convolutions."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from fnn.export.to_onnx.arrays import Array, Unsupported
from fnn.export.to_onnx.rules.elementwise import as_numbers, wrapped
from fnn.export.to_onnx.rules.shapes import flipped, padded
from fnn.export.to_onnx.translation import Step, rule


@rule("dot_general")
def _dot(step: Step, a: Array, b: Array, dimension_numbers: Any, **_: Any) -> Array:
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    a_free = [axis for axis in a.whole_order if axis not in (*a_summed, *a_batch)]
    b_free = [axis for axis in b.whole_order if axis not in (*b_summed, *b_batch)]
    batch, rows, inner = ([a.shape[i] for i in axes] for axes in (a_batch, a_free, a_summed))
    columns = [b.shape[axis] for axis in b_free]
    # Against a single matrix, the rows may lie along several axes.
    lines = [math.prod(rows)] if batch or not rows else rows
    a, b = (as_numbers(x.astype(step.dtype)) for x in (a, b))
    a = a.transposed([*a_batch, *a_free, *a_summed]).reshaped([*batch, *lines, math.prod(inner)])
    b = b.transposed([*b_batch, *b_summed, *b_free])
    b = b.reshaped([*batch, math.prod(inner), math.prod(columns)])
    value = step.graph.op("MatMul", a.full(), b.full())
    y = a.like(value, range(a.ndim), (*a.shape[:-1], b.shape[-1]))
    places = [*range(len(batch))]
    places += [len(batch) + sorted(a_free).index(axis) for axis in a_free]
    places += [len(batch) + len(rows) + sorted(b_free).index(axis) for axis in b_free]
    y = y.reshaped([*batch, *rows, *columns]).broadcast(step.shape, places)
    return wrapped(y.astype(step.dtype))


@rule("conv_general_dilated")
def _convolve(
    step: Step,
    x: Array,
    w: Array,
    dimension_numbers: lax.ConvDimensionNumbers,
    window_strides: Sequence[int],
    padding: Sequence[Sequence[Any]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    feature_group_count: int,
    batch_group_count: int,
    **_: Any,
) -> Array:
    if batch_group_count > 1 or not jnp.issubdtype(step.dtype, jnp.floating):
        raise Unsupported("one of integers, or with groups of examples")
    # From here on, the axes are in ONNX's order: channels come before the spatial axes.
    x = x.astype(step.dtype).transposed(dimension_numbers.lhs_spec)
    w = w.astype(step.dtype).transposed(dimension_numbers.rhs_spec)
    shape = tuple(step.shape[axis] for axis in dimension_numbers.out_spec)
    options = {"dilations": [*rhs_dilation], "group": feature_group_count}
    options |= {"kernel_shape": [*w.shape[2:]]}
    if max(lhs_dilation) > 1 and max(window_strides) == 1:
        y = _transposed(x, w, padding, lhs_dilation, options)
    else:
        if max(lhs_dilation) > 1:
            gaps = [(0, 0, n - 1) for n in (1, 1, *lhs_dilation)]
            (x,) = step.trace(lambda x: lax.pad(x, x.dtype.type(0), gaps), x)
        pads, rest = _own_share(padding)
        x = padded(x, _zero(x), rest)
        value = step.graph.op(
            "Conv", x.full(), w.full(), strides=[*window_strides], pads=pads, **options
        )
        y = x.like(value, range(x.ndim), shape)
    return y.broadcast(step.shape, dimension_numbers.out_spec)


def _transposed(
    x: Array, w: Array, padding: Sequence[Sequence[Any]], strides: Sequence[int], options: Any
) -> Array:
    """A convolution over an input with gaps is the transpose of a strided one."""
    (out, ins, *window), groups = w.shape, options["group"]
    w = flipped(w, range(2, w.ndim)).reshaped([groups, out // groups, ins, *window])
    w = w.transposed([0, 2, 1, *range(3, w.ndim)]).reshaped([groups * ins, out // groups, *window])
    reach = [(k - 1) * d for k, d in zip(window, options["dilations"], strict=True)]
    crops = [[r - n for n in pair] for r, pair in zip(reach, padding, strict=True)]
    pads, rest = _own_share(crops)
    axes = zip(x.shape[2:], strides, reach, pads[: len(window)], pads[len(window) :], strict=True)
    shape = x.shape[0], out, *((n - 1) * s + r + 1 - lo - hi for n, s, r, lo, hi in axes)
    value = x.graph.op(
        "ConvTranspose", x.full(), w.full(), strides=[*strides], pads=pads, **options
    )
    y = x.like(value, range(x.ndim), shape)
    return padded(y, _zero(y), [[-n for n in pair] for pair in rest])


def _own_share(padding: Sequence[Sequence[Any]]) -> tuple[list[int], list[list[Any]]]:
    """The `pads` of an operator, which are fixed and not negative, and the rest for every axis."""
    own = [[n if isinstance(n, int) and n > 0 else 0 for n in pair] for pair in padding]
    rest = [[lo - a, hi - b] for (lo, hi), (a, b) in zip(padding, own, strict=True)]
    return [pair[end] for end in (0, 1) for pair in own], [[0, 0], [0, 0], *rest]


def _zero(x: Array) -> Array:
    return Array.of(x.graph, np.zeros((), x.dtype))
