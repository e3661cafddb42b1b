"""Sums, extremes and orders along axes.

ONNX Runtime passes over a NaN when it compares, and JAX does not. So these rules look for it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fnn.export.to_onnx.arrays import Array, Unsupported, carrier
from fnn.export.to_onnx.rules.elementwise import as_numbers, wrapped
from fnn.export.to_onnx.translation import Step, rule

_REDUCTIONS = {f"reduce_{name}": f"Reduce{name.title()}" for name in ("sum", "prod", "max", "min")}
_REDUCTIONS |= {"reduce_and": "ReduceMin", "reduce_or": "ReduceMax"}
_RUNNING: dict[str, Callable[..., jax.Array]] = {
    "cumprod": jnp.multiply,
    "cummax": jnp.maximum,
    "cummin": jnp.minimum,
    "cumlogsumexp": jnp.logaddexp,
}


def _along(x: Array, kind: str, axes: Sequence[int]) -> Array:
    order = [axis for axis in x.whole_order if axis in x.order or axis in axes]
    value = x.graph.op(kind, x.full(order), [*map(order.index, axes)])
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return x.like(value, order, shape).squeezed(axes)


@rule(*_REDUCTIONS)
def _reduce(step: Step, x: Array, axes: Sequence[int], **_: Any) -> Sequence[Array]:
    if not axes:
        return [x]
    kind = _REDUCTIONS[step.primitive]
    if step.primitive in ("reduce_and", "reduce_or") and x.dtype != bool:
        raise Unsupported("one over the bits of integers")
    if (
        x.contents is not None
        and x.dtype == bool
        and (x.is_all(True) or x.is_all(False))
        and 0 not in x.shape
    ):
        return [Array.of(x.graph, x.contents.all()).broadcast(step.shape, ())]
    if kind == "ReduceMin" and x.dtype == bool:  # to ONNX Runtime 1.23, that of no integers is 0
        return step.trace(lambda x: ~(~x).any(axes), x)
    y = wrapped(_along(as_numbers(x), kind, axes))
    if x.dtype == bool:  # the maximum of no integers is the lowest, and not zero
        return step.trace(lambda y: y > 0, y)
    if kind in ("ReduceMax", "ReduceMin") and jnp.issubdtype(x.dtype, jnp.floating):
        return step.trace(lambda x, y: y + _nan_or_zero(x).sum(axes), x, y)
    return [y]


def _nan_or_zero(x: jax.Array) -> jax.Array:
    return x.clip(0, 0)


def _sortable(x: Array) -> Array:
    """Numbers in JAX's order, with NaN after infinity, for which float64 has room."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return as_numbers(x)
    op, wide, top = x.graph.op, x.astype(np.float64), np.finfo(np.float64).max
    return wide.like(
        op("Where", op("IsNaN", wide.value), np.float64("inf"), op("Min", wide.value, top)), x.order
    )


@rule("argmax", "argmin")
def _extreme(step: Step, x: Array, axes: Sequence[int], **_: Any) -> Array:
    if step.primitive == "argmin":  # NaN wins here too
        (x,) = step.trace(lambda x: -x if jnp.issubdtype(x.dtype, jnp.floating) else ~x, x)
    order, graph = x.whole_order, step.graph
    value = graph.op("ArgMax", _sortable(x).full(order), axis=order.index(axes[0]), keepdims=0)
    kept = [axis - (axis > axes[0]) for axis in order if axis != axes[0]]
    return step.result(graph.cast(value, carrier(step.dtype)), kept)


@rule("top_k")
def _top_k(step: Step, x: Array, k: Any, axis: int = -1, **_: Any) -> list[Array]:
    graph, order = step.graph, x.whole_order
    place = order.index(axis % x.ndim)
    keys = _sortable(x).full(order)
    indices = graph.node("TopK", [keys, graph.sizes([k])], {"axis": place}, 2).outputs[1]
    values = graph.op("GatherElements", x.full(order), indices, axis=place)
    return [step.result(values, order), step.result(graph.cast(indices, np.int32), order, 1)]


@rule("sort")
def _sort(step: Step, *operands: Array, dimension: int, num_keys: int, **_: Any) -> Sequence[Array]:
    """TopK keeps equal elements in order, so sorting by each key from the last sorts by all."""
    graph, order = step.graph, operands[0].whole_order
    place, count = order.index(dimension), graph.sizes([step.shape[dimension]])
    for key in reversed(range(num_keys)):
        keys = _sortable(operands[key]).full(order)
        indices = graph.node("TopK", [keys, count], {"axis": place, "largest": 0}, 2).outputs[1]
        gather = functools.partial(graph.op, "GatherElements", axis=place)
        operands = tuple(x.like(gather(x.full(order), indices), order) for x in operands)
    return operands


@rule("cumsum")
def _cumsum(step: Step, x: Array, axis: int, reverse: bool) -> Array:
    order = x.whole_order
    value = step.graph.op("CumSum", x.full(order), order.index(axis), reverse=int(reverse))
    return wrapped(step.result(value, order))


@rule(*_RUNNING)
def _running(step: Step, x: Array, axis: int, reverse: bool) -> list[Array]:
    combine = _RUNNING[step.primitive]

    def advance(carry: tuple[jax.Array, jax.Array], x: jax.Array) -> Any:
        is_first, before = carry
        after = jnp.where(is_first, x, combine(before, x))
        return (jnp.array(False), after), after

    def scanned(x: jax.Array) -> jax.Array:
        x = jnp.moveaxis(x, axis, 0)
        start = jnp.array(True), jnp.zeros(x.shape[1:], x.dtype)
        return jnp.moveaxis(lax.scan(advance, start, x, reverse=reverse)[1], 0, axis)

    return step.trace(scanned, x)
