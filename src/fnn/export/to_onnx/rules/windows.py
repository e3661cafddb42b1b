"""Pooling."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnn.export.to_onnx.arrays import Array, Order, Unsupported, carrier
from fnn.export.to_onnx.rules.shapes import padded
from fnn.export.to_onnx.translation import Step, rule

# Marks the node that corrects a MaxPool.
KEEPS_NAN = "MaxPool passes over NaN, and gives no minus infinity. This puts both back."


@rule("reduce_window_max", "reduce_window_sum")
def _pool(
    step: Step,
    x: Array,
    window_dimensions: Sequence[int],
    window_strides: Sequence[int],
    padding: Sequence[Sequence[Any]],
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
) -> Array:
    is_max, is_float = step.primitive.endswith("max"), jnp.issubdtype(x.dtype, jnp.floating)
    if max(base_dilation, default=1) > 1 or not (is_max or carrier(x.dtype) == np.float32):
        raise Unsupported("one over an input with gaps, or for a sum that is not of float32")
    if not all(isinstance(n, int) for n in (*window_dimensions, *window_strides)):
        raise Unsupported("a window of a free size")
    windows = [*zip(window_dimensions, window_strides, padding, strict=True)]
    spatial = [axis for axis, (k, s, pair) in enumerate(windows) if (k, s, *pair) != (1, 1, 0, 0)]
    if not spatial:
        return x
    x = x if is_float else x.astype(np.float64)
    if (
        not all(isinstance(n, int) and 0 <= n < k for k, _, pair in windows for n in pair)
        or max(window_dilation) > 1
    ):
        lowest = -np.inf if is_float else jnp.iinfo(step.dtype).min  # type: ignore[no-untyped-call]
        x = padded(x, Array.of(x.graph, np.array(lowest if is_max else 0, x.dtype)), padding)
        padding = [(0, 0)] * x.ndim
    order = _channels_first(x, spatial)
    axes = [axis for axis in order[2:] if axis is not None]
    options = {
        "kernel_shape": [window_dimensions[axis] for axis in axes],
        "strides": [window_strides[axis] for axis in axes],
        "dilations": [window_dilation[axis] for axis in axes],
        "pads": [padding[axis][end] for end in (0, 1) for axis in axes],
    }
    op, value = step.graph.op, x.full(order)
    if not is_max:
        means = op("AveragePool", value, count_include_pad=1, **options)
        return step.result(op("Mul", means, np.float32(math.prod(window_dimensions))), order)
    maxima = x.like(op("MaxPool", value, **options), order, step.shape)
    if is_float:
        means = op("AveragePool", step.graph.cast(value, np.float32), **options)
        means = (
            Array(step.graph, means, order, step.shape, np.dtype(np.float32)).astype(x.dtype).value
        )
        number = carrier(x.dtype).type
        is_lowest = op("Equal", maxima.value, np.finfo(number).min)
        lost = op("Where", is_lowest, means, op("Clip", means, number(0), number(0)))
        node = step.graph.node("Add", [maxima.value, lost], {})
        node.doc_string, maxima = KEEPS_NAN, maxima.like(node.outputs[0], order)
    return maxima.astype(step.dtype)


@rule("reduce_window_min")
def _min_pool(step: Step, x: Array, **options: Any) -> list[Array]:
    turn = jnp.negative if jnp.issubdtype(x.dtype, jnp.floating) else jnp.invert

    def minima(x: jax.Array) -> jax.Array:
        return turn(lax.reduce_window_max_p.bind(turn(x), **options))

    return step.trace(minima, x)


def _channels_first(x: Array, spatial: Sequence[int]) -> Order:
    """An order with two axes that no window spans, and then at most three."""
    ends = [0, x.ndim - 1, *range(1, x.ndim - 1)]
    others = [axis for axis in x.whole_order if axis not in spatial]
    spanned = [axis for axis in x.whole_order if axis in spatial]
    rest: Order = [*[None] * (2 - len(others)), *others, *spanned]
    for order in (x.whole_order, ends, rest):
        if 3 <= len(order) <= 5 and not {*order[:2]} & {*spatial}:
            return order
    raise Unsupported("a window in an array of more than five axes")
