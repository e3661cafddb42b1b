"""Reading and writing at places that are themselves arrays.

An index out of range is an error in ONNX, so each is clipped first. JAX's fill comes afterwards.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from jax import lax

from fnn.export.to_onnx.arrays import Array, Unsupported
from fnn.export.to_onnx.rules.elementwise import as_numbers, wrapped
from fnn.export.to_onnx.rules.shapes import sliced
from fnn.export.to_onnx.translation import Step, rule

_REDUCTIONS = {"scatter": "none", "scatter-sub": "add"}
_REDUCTIONS |= {f"scatter-{name}": name for name in ("add", "mul", "min", "max")}


def taken(x: Array, indices: Array, axis: int) -> Array:
    """`jnp.take`, for indices within range."""
    order, own = x.whole_order, indices.whole_order
    shape = *x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]
    value = x.graph.op("Gather", x.full(order), indices.full(own), axis=order.index(axis))
    places: list[int] = []
    for a in order:
        places += [axis + i for i in own] if a == axis else [a + (indices.ndim - 1) * (a > axis)]
    return x.like(value, places, shape)


def _clipped(start: jax.Array, last: Any) -> tuple[jax.Array, jax.Array]:
    """`start` within 0 and `last`, and whether it was."""
    start = start.astype(jnp.promote_types(start.dtype, jnp.int32))
    clipped = start.clip(0, jnp.asarray(last, start.dtype))
    return clipped, clipped == start


@rule("dynamic_slice")
def _dynamic_slice(step: Step, x: Array, *starts: Array, **_: Any) -> Array:
    return _window(step, x, dict(enumerate(starts)), step.shape)


def _window(step: Step, x: Array, starts: dict[int, Array], shape: Sequence[Any]) -> Array:
    graph = step.graph
    for axis in [axis for axis in x.varying if axis in starts and shape[axis] != x.shape[axis]]:
        last = x.shape[axis] - shape[axis]
        start, _ = step.trace(functools.partial(_clipped, last=last), starts[axis])
        first = graph.cast(start.full([None]), np.int64)
        end = graph.op("Add", first, graph.sizes([shape[axis]]))
        value = graph.op("Slice", x.value, first, end, [x.order.index(axis)])
        x = x.like(value, x.order, (*x.shape[:axis], shape[axis], *x.shape[axis + 1 :]))
    return sliced(x, [0] * x.ndim, shape, [1] * x.ndim)


@rule("dynamic_update_slice")
def _dynamic_update_slice(step: Step, x: Array, update: Array, *starts: Array) -> Sequence[Array]:
    axes = tuple(range(x.ndim))
    numbers = lax.ScatterDimensionNumbers(axes, (), axes)

    def scatter(x: jax.Array, update: jax.Array, *starts: jax.Array) -> jax.Array:
        return lax.scatter(x, jnp.stack(starts), update, numbers, mode="clip")

    return [update] if x.shape == update.shape else step.trace(scatter, x, update, *starts)


@rule("gather")
def _gather(
    step: Step,
    x: Array,
    indices: Array,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[Any],
    mode: Any,
    fill_value: Any,
    **_: Any,
) -> Sequence[Array]:
    numbers, axes = dimension_numbers, dimension_numbers.start_index_map
    locate = functools.partial(_locate, x.shape, step.shape, numbers, slice_sizes)
    places, valid = step.trace(locate, indices)
    if indices.ndim == 1 and not numbers.operand_batching_dims:
        starts = dict(zip(axes, step.trace(_columns, indices), strict=True))
        y = _window(step, x, starts, slice_sizes).squeezed(numbers.collapsed_slice_dims)
    elif (
        len(axes) == 1
        and numbers.collapsed_slice_dims == axes
        and not numbers.operand_batching_dims
    ):
        y = _along_one_axis(step, x, indices, axes[0], numbers.offset_dims, slice_sizes)
    else:
        y = taken(x.reshaped([math.prod(x.shape)]), places, 0)
    if mode != lax.GatherScatterMode.FILL_OR_DROP:
        return [y]
    return step.trace(lambda y, valid: jnp.where(valid, y, y.dtype.type(fill_value)), y, valid)


def _along_one_axis(
    step: Step, x: Array, indices: Array, axis: int, offsets: Sequence[int], sizes: Sequence[Any]
) -> Array:
    x = sliced(x, [0] * x.ndim, (*sizes[:axis], x.shape[axis], *sizes[axis + 1 :]), [1] * x.ndim)
    clip = functools.partial(_clipped, last=x.shape[axis] - 1)
    y = taken(x, step.trace(clip, indices.squeezed([indices.ndim - 1]))[0], axis)
    others = [place for place in range(y.ndim) if place not in offsets]
    return y.broadcast(step.shape, [*offsets[:axis], *others, *offsets[axis:]])


@rule(*_REDUCTIONS)
def _scatter(
    step: Step,
    x: Array,
    indices: Array,
    updates: Array,
    dimension_numbers: Any,
    mode: Any,
    update_jaxpr: Any,
    **_: Any,
) -> Array:
    if step.primitive == "scatter" and update_jaxpr is not None:
        raise Unsupported("an update by a function")
    if 0 in updates.shape:
        return x
    numbers = lax.GatherDimensionNumbers(*dimension_numbers)  # the same fields, by other names
    windows = iter(updates.shape[place] for place in numbers.offset_dims)
    single = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    sizes = [1 if axis in single else next(windows) for axis in range(x.ndim)]
    count = math.prod(x.shape)

    def flat(x: jax.Array, indices: jax.Array, updates: jax.Array) -> list[jax.Array]:
        """Updates that are to be dropped go to one more place at the end."""
        places, valid = _locate(x.shape, updates.shape, numbers, sizes, indices)
        if mode != lax.GatherScatterMode.CLIP:
            places = jnp.where(valid, places, count)
        updates = -updates if step.primitive == "scatter-sub" else updates
        return [jnp.pad(x.ravel(), (0, 1)), places.ravel(), updates.ravel()]

    operands = step.trace(flat, as_numbers(x), indices, as_numbers(updates))
    value = _scattered(operands, _REDUCTIONS[step.primitive])
    if step.primitive in ("scatter-min", "scatter-max") and jnp.issubdtype(x.dtype, jnp.floating):
        # These pass over NaN, and a sum does not.
        marks = step.trace(lambda x, at, new: (x.clip(0, 0), at, new.clip(0, 0)), *operands)
        value = step.graph.op("Add", value, _scattered(marks, "add"))
    y = sliced(operands[0].like(value, [0]), [0], [count], [1])
    return wrapped(y.reshaped(x.shape).astype(x.dtype))


def _scattered(operands: Sequence[Array], reduction: str) -> ir.Value:
    values = (operand.full() for operand in operands)
    return operands[0].graph.op("ScatterElements", *values, reduction=reduction)


def _columns(indices: jax.Array) -> list[jax.Array]:
    return [lax.index_in_dim(indices, i, -1, keepdims=False) for i in range(indices.shape[-1])]


def _locate(
    source: Sequence[Any],
    shape: Sequence[Any],
    numbers: lax.GatherDimensionNumbers,
    sizes: Sequence[Any],
    indices: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """For each element of a gather's result, its place in the flat source, and whether it fits."""
    outer = [axis for axis in range(len(shape)) if axis not in numbers.offset_dims]
    single = {*numbers.collapsed_slice_dims, *numbers.operand_batching_dims}
    windowed = [axis for axis in range(len(source)) if axis not in single]
    counters = dict(zip(windowed, numbers.offset_dims, strict=True))
    batched = (outer[axis] for axis in numbers.start_indices_batching_dims)
    counters.update(zip(numbers.operand_batching_dims, batched, strict=True))
    starts = dict(zip(numbers.start_index_map, _columns(indices), strict=True))
    places, valid = jnp.zeros(shape, int), jnp.ones(shape, bool)
    for axis, size in enumerate(source):
        places *= size
        if axis in counters:
            places += lax.broadcasted_iota(int, shape, counters[axis])
        if axis in starts:
            start, fits = _clipped(starts[axis], size - sizes[axis])
            places += lax.broadcast_in_dim(start, shape, outer)
            valid &= lax.broadcast_in_dim(fits, shape, outer)
    return places, valid
