"""Calls, branches and loops."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from fnn.export.to_onnx.arrays import Array, Order, Unsupported, reshape
from fnn.export.to_onnx.graph import Graph
from fnn.export.to_onnx.rules.indexing import taken
from fnn.export.to_onnx.rules.shapes import flipped, stacked
from fnn.export.to_onnx.translation import Step, rule

# A scan over stacked weights, such as Repeat's, is written out up to this length. A runtime can
# then prepare and quantize each weight, and need not copy it out of its stack.
_MAX_UNROLLED = 128


@rule("jit", "remat2", "checkpoint", "composite")
def _call(step: Step, *operands: Array, jaxpr: Any, **_: Any) -> list[Array]:
    return step.inline(jaxpr, *operands)


@rule("call", "closed_call", "custom_jvp_call", "custom_vjp_call", "eval_jaxpr")
def _custom_call(step: Step, *operands: Array, call_jaxpr: Any, **_: Any) -> list[Array]:
    return step.inline(call_jaxpr, *operands)


@rule("platform_index")
def _platform(step: Step, platforms: Sequence[Sequence[str] | None]) -> Array:
    """The default branch if there is one, and else the CPU's."""
    on_cpu = [i for i, names in enumerate(platforms) if names is None or "cpu" in names]
    return Array.of(step.graph, np.int32(max(on_cpu, default=0)))


@rule("cond")
def _cond(step: Step, index: Array, *operands: Array, branches: Any, **_: Any) -> list[Array]:
    graph = step.graph
    if index.contents is not None:
        return step.inline(branches[index.contents.item()], *operands)

    def from_branch(i: int) -> list[Array]:
        if i == len(branches) - 1:
            return step.inline(branches[i], *operands)
        chosen = graph.op("Equal", index.full(), np.int32(i))
        with graph.nested():
            then = graph.body([], [y.full() for y in step.inline(branches[i], *operands)])
        with graph.nested():
            otherwise = graph.body([], [y.full() for y in from_branch(i + 1)])
        bodies = {"then_branch": then, "else_branch": otherwise}
        node = graph.node("If", [chosen], bodies, len(step.results))
        return [step.result(value, index=j) for j, value in enumerate(node.outputs)]

    return from_branch(0)


@rule("while")
def _while(
    step: Step,
    *operands: Array,
    cond_jaxpr: Any,
    cond_nconsts: int,
    body_jaxpr: Any,
    body_nconsts: int,
) -> list[Array]:
    graph, shared = step.graph, cond_nconsts + body_nconsts
    start = operands[shared:]

    def goes_on(carry: Sequence[Array]) -> ir.Value:
        (answer,) = step.inline(cond_jaxpr, *operands[:cond_nconsts], *carry)
        if answer.ndim:
            raise Unsupported("a loop that ends at another step for each example")
        return answer.full()

    with graph.nested():
        inputs, before = _loop_inputs(graph, start)
        after = step.inline(body_jaxpr, *operands[cond_nconsts:shared], *before)
        body = graph.body(inputs, [goes_on(after), *_carried(after, before)])
    given = [None, goes_on(start), *_carried(start, before)]
    values = graph.node("Loop", given, {"body": body}, len(start)).outputs
    return [x.like(value, x.order) for x, value in zip(before, values, strict=True)]


@rule("scan")
def _scan(
    step: Step, *operands: Array, jaxpr: Any, length: Any, reverse: bool, **layout: Any
) -> list[Array]:
    if "ft_in" in layout:  # in newer versions of JAX
        shared, carried, _ = map(len, layout["ft_in"].unpack())
    else:
        shared, carried = layout["num_consts"], layout["num_carry"]
    start, xs = operands[shared : shared + carried], operands[shared + carried :]

    def advance(carry: Sequence[Array], x: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        results = step.inline(jaxpr, *operands[:shared], *carry, *x)
        return results[:carried], results[carried:]

    xs = tuple(flipped(x, [0] * reverse) for x in xs)
    over_weights = any(x.ndim > 1 and x.contents is not None and 0 in x.varying for x in xs)
    if over_weights and isinstance(length, int) and length <= _MAX_UNROLLED:
        last, rows = [*start], []
        for i in range(length):
            last, row = advance(last, [_row(x, i) for x in xs])
            rows.append(row)
        ys = [stacked(column, 0) for column in zip(*rows, strict=True)]
    else:
        last, ys = _loop(step, advance, start, xs, length)
    return [*last, *(flipped(y, [0] * reverse) for y in ys)]


def _loop(
    step: Step, advance: Any, start: Sequence[Array], xs: Sequence[Array], length: Any
) -> tuple[list[Array], list[Array]]:
    graph = step.graph
    xs = [x.like(x.full(order := _first_axis_first(x)), order) for x in xs]
    with graph.nested():
        inputs, before = _loop_inputs(graph, start)
        index = Array(graph, inputs[0], (), (), np.dtype(np.int64))
        after, row = advance(before, [taken(x, index, 0) for x in xs])
        outputs = [inputs[1], *_carried(after, before), *(y.full() for y in row)]
        body = graph.body(inputs, outputs)
    given = [graph.size(length), np.True_, *_carried(start, before)]
    values = graph.node("Loop", given, {"body": body}, len(step.results)).outputs
    last = [x.like(value, x.order) for x, value in zip(before, values, strict=False)]
    # A loop of no steps does not know the shape of a row.
    ys = [
        step.result(reshape(graph, values[i], step.results[i].shape), index=i)
        for i in range(len(start), len(values))
    ]
    return last, ys


def _row(x: Array, i: int) -> Array:
    """A row of a constant is a constant of its own, so that the stack can go."""
    row = taken(x, Array.of(x.graph, np.int32(i)), 0)
    return row if row.contents is None else row.like(x.graph.constant(row.contents), row.order)


def _first_axis_first(x: Array) -> Order:
    return [0, *(axis for axis in x.whole_order if axis)]


def _loop_inputs(graph: Graph, carry: Sequence[Array]) -> tuple[list[ir.Value], list[Array]]:
    """The inputs of a Loop's body: the step, whether to go on, and the carry, also as arrays."""
    arrays = [x.like(ir.val(graph.name("carry")), x.whole_order) for x in carry]
    index = ir.val(graph.name("step"), ir.DataType.INT64, ())
    goes_on = ir.val(graph.name("goes_on"), ir.DataType.BOOL, ())
    return [index, goes_on, *(x.value for x in arrays)], arrays


def _carried(arrays: Sequence[Array], like: Sequence[Array]) -> list[ir.Value]:
    return [x.full(other.order) for x, other in zip(arrays, like, strict=True)]
