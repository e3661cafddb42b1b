"""Primitives that make, move, cut and join arrays."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnn.export.to_onnx.arrays import Array, carrier, leading
from fnn.export.to_onnx.translation import Step, rule

_BEFORE_ALL = np.iinfo(np.int64).min


@rule("copy", "device_put", "name", "optimization_barrier", "stop_gradient")
@rule("layout_constraint", "mesh_cast", "reshard", "sharding_constraint")
def _unchanged(step: Step, *operands: Array, **_: Any) -> Sequence[Array]:
    return operands


@rule("broadcast_in_dim")
def _broadcast(step: Step, x: Array, broadcast_dimensions: Sequence[int], **_: Any) -> Array:
    return x.broadcast(step.shape, broadcast_dimensions)


@rule("transpose")
def _transpose(step: Step, x: Array, permutation: Sequence[int]) -> Array:
    return x.transposed(permutation)


@rule("squeeze")
def _squeeze(step: Step, x: Array, dimensions: Sequence[int]) -> Array:
    return x.squeezed(dimensions)


@rule("reshape")
def _reshape(step: Step, x: Array, dimensions: Sequence[int] | None, **_: Any) -> Array:
    return (x if dimensions is None else x.transposed(dimensions)).reshaped(step.shape)


@rule("iota")
def _iota(step: Step, dimension: int, **_: Any) -> Array:
    count = step.graph.op("Range", 0, step.graph.size(step.shape[dimension]), 1)
    return step.result(step.graph.cast(count, carrier(step.dtype)), [dimension])


@rule("dim_as_value")
def _size(step: Step, dim: Any) -> Array:
    return step.result(step.graph.cast(step.graph.size(dim), carrier(step.dtype)))


@rule("empty", "empty2")
def _empty(step: Step, **_: Any) -> list[Array]:
    return step.trace(lambda: jnp.zeros(step.shape, step.dtype))


def sliced(x: Array, starts: Sequence[Any], shape: Sequence[Any], steps: Sequence[int]) -> Array:
    """The part of `x` that has this shape."""
    cut = [axis for axis in x.varying if shape[axis] != x.shape[axis]]
    order = [a if a is not None and (a in cut or shape[a] == x.shape[a]) else None for a in x.order]
    if not cut:
        return x.like(x.value, order, tuple(shape))
    ends = [starts[axis] + (shape[axis] - 1) * steps[axis] + 1 for axis in cut]
    bounds = x.graph.sizes([starts[axis] for axis in cut]), x.graph.sizes(ends)
    places, strides = [*map(x.order.index, cut)], [steps[axis] for axis in cut]
    return x.like(x.graph.op("Slice", x.value, *bounds, places, strides), order, tuple(shape))


def flipped(x: Array, axes: Sequence[int]) -> Array:
    if not (places := [x.order.index(axis) for axis in axes if axis in x.varying]):
        return x
    starts, ends = [-1] * len(places), [_BEFORE_ALL] * len(places)
    return x.like(x.graph.op("Slice", x.value, starts, ends, places, starts), x.order)


def padded(x: Array, fill: Array, pairs: Sequence[Sequence[Any]]) -> Array:
    """A negative amount cuts off. That comes last, since it may reach the other end's padding."""
    more = [[jax.core.max_dim(n, 0) for n in pair] for pair in pairs]
    shape = [n + sum(pair) for n, pair in zip(x.shape, pairs, strict=True)]
    if any(n != 0 for pair in more for n in pair):
        order = x.whole_order
        pads = x.graph.sizes([more[axis][end] for end in (0, 1) for axis in order])
        grown = tuple(n + sum(pair) for n, pair in zip(x.shape, more, strict=True))
        x = x.like(x.graph.op("Pad", x.full(order), pads, fill.full()), order, grown)
    starts = [added[0] - pair[0] for added, pair in zip(more, pairs, strict=True)]
    return sliced(x, starts, shape, [1] * x.ndim)


@rule("slice")
def _slice(step: Step, x: Array, start_indices: Any, strides: Any, **_: Any) -> Array:
    return sliced(x, start_indices, step.shape, strides or [1] * x.ndim)


@rule("rev")
def _rev(step: Step, x: Array, dimensions: Sequence[int]) -> Array:
    return flipped(x, dimensions)


@rule("pad")
def _pad(step: Step, x: Array, fill: Array, padding_config: Sequence[Sequence[Any]]) -> Array:
    pairs = []
    for axis, (before, after, gap) in enumerate(padding_config):
        if gap != 0 and x.shape[axis] != 0:
            shape = x.shape
            x = x.reshaped((*shape[: axis + 1], 1, *shape[axis + 1 :]))
            x = padded(x, fill, [(0, gap * (i == axis + 1)) for i in range(x.ndim)])
            x = x.reshaped((*shape[:axis], shape[axis] * (gap + 1), *shape[axis + 1 :]))
            after -= gap
        pairs.append((before, after))
    return fill.broadcast(step.shape, ()) if 0 in x.shape else padded(x, fill, pairs)


def joined(parts: Sequence[Array], axis: int) -> Array:
    parts = [x for x in parts if 0 not in x.shape]
    lead = leading(parts)
    order, shape = lead.whole_order, [*lead.shape]
    shape[axis] = sum(x.shape[axis] for x in parts)
    value = lead.graph.op("Concat", *(x.full(order) for x in parts), axis=order.index(axis))
    return lead.like(value, order, tuple(shape))


def stacked(parts: Sequence[Array], axis: int) -> Array:
    places = [i + (i >= axis) for i in range(parts[0].ndim)]
    shape = *parts[0].shape[:axis], 1, *parts[0].shape[axis:]
    return joined([x.broadcast(shape, places) for x in parts], axis)


@rule("concatenate")
def _concatenate(step: Step, *parts: Array, dimension: int) -> Array:
    return joined(parts, dimension)


@rule("stack")
def _stack(step: Step, *parts: Array, axis: int) -> Array:
    return stacked(parts, axis)


@rule("split")
def _split(step: Step, x: Array, sizes: Sequence[Any], axis: int) -> list[Array]:
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    pairs = [*ends]
    return step.trace(lambda x: [lax.slice_in_dim(x, *pair, axis=axis) for pair in pairs], x)


@rule("unstack")
def _unstack(step: Step, x: Array, axis: int) -> list[Array]:
    return step.trace(
        lambda x: [lax.index_in_dim(x, i, axis, False) for i in range(x.shape[axis])], x
    )


@rule("tile")
def _tile(step: Step, x: Array, reps: Sequence[Any]) -> Array:
    shape = [size for pair in zip(reps, x.shape, strict=True) for size in pair]
    return x.broadcast(shape, range(1, 2 * x.ndim, 2)).reshaped(step.shape)
