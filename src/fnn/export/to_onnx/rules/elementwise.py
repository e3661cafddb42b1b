"""Primitives on each element that ONNX has an operator for, in whatever order the axes lie."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import onnx_ir as ir
from jax import lax

from fnn.export.to_onnx.arrays import Array, Order, Unsupported, carrier, leading
from fnn.export.to_onnx.translation import Step, rule

_ARITHMETIC = {
    name: name.capitalize()
    for name in (
        *("abs", "add", "ceil", "erf", "exp", "floor", "log", "max", "min", "mul", "neg", "pow"),
        *("acos", "acosh", "asin", "asinh", "atan", "atanh", "cos", "cosh", "sin", "sinh", "tan"),
        *("sign", "sqrt", "sub", "tanh"),
    )
} | {"add_any": "Add", "logistic": "Sigmoid"}
_COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual"}
_COMPARISONS |= {"gt": "Greater", "ge": "GreaterOrEqual"}


def pointwise(build: Callable[..., ir.Value], operands: Sequence[Array], like: Any) -> Array:
    """`build` of the operands' values, as an array with the shape and type of `like`."""
    lead, varying = leading(operands), {axis for x in operands for axis in x.varying}
    order: Order = lead.order
    if not varying <= {*lead.varying}:
        order = [axis for axis in lead.whole_order if axis in varying]
    value = build(
        *(_broadcastable(x, order) if x is not lead else x.compact(order) for x in operands)
    )
    order = [a if a is not None and (a in varying or like.shape[a] == 1) else None for a in order]
    return Array(lead.graph, value, order, like.shape, like.dtype)


def _broadcastable(x: Array, order: Order) -> ir.Value:
    """A bias stays a vector, which is how runtimes know it."""
    needed = [*itertools.dropwhile(lambda axis: axis not in x.varying, order)]
    return x.compact(order if len(x.order) == len(order) else needed)


def as_numbers(x: Array) -> Array:
    return x.astype(np.int32) if x.dtype == bool else x


def wrapped(x: Array) -> Array:
    """Integers that are held in a wider type, wrapped around as they would be in their own."""
    if not jnp.issubdtype(x.dtype, jnp.integer) or (wide := carrier(x.dtype)) == x.dtype:
        return x
    limits, op = np.iinfo(x.dtype), x.graph.op
    low, count = wide.type(limits.min), wide.type(2**limits.bits)
    if not low:
        return x.like(op("Mod", x.value, count), x.order)
    return x.like(op("Add", op("Mod", op("Sub", x.value, low), count), low), x.order)


def _computed(step: Step, build: Callable[..., ir.Value], *operands: Array) -> Array:
    """For operands of the result's type. ONNX has no arithmetic on booleans."""
    operands = tuple(as_numbers(x.astype(step.dtype)) for x in operands)
    like = step.results[0].update(dtype=operands[0].dtype)
    return wrapped(pointwise(build, operands, like).astype(step.dtype))


@rule(*_ARITHMETIC)
def _arithmetic(step: Step, *operands: Array, **_: Any) -> Array:
    kind = _ARITHMETIC[step.primitive]
    if kind == "Max" and carrier(step.dtype) == np.float32:
        for x, other in (operands, operands[::-1]):
            if other.is_all(0) and x.shape == step.shape:
                return step.result(step.graph.op("Relu", x.value), x.order)
    return _computed(step, functools.partial(step.graph.op, kind), *operands)


@rule("div", "rem")
def _divide(step: Step, a: Array, b: Array, **_: Any) -> Array:
    op, is_quotient = step.graph.op, step.primitive == "div"
    divide = functools.partial(op, "Div") if is_quotient else functools.partial(op, "Mod", fmod=1)
    if jnp.issubdtype(step.dtype, jnp.floating) or (b.contents is not None and b.contents.all()):
        return _computed(step, divide, a, b)
    number = carrier(step.dtype).type

    def guarded(a: ir.Value, b: ir.Value) -> ir.Value:
        """A zero is an error in ONNX Runtime, even where the result goes unused."""
        zero = op("Equal", b, number(0))
        return op(
            "Where",
            zero,
            number(-1) if is_quotient else a,
            divide(a, op("Where", zero, number(1), b)),
        )

    return _computed(step, guarded, a, b)


@rule("rsqrt")
def _rsqrt(step: Step, x: Array, **_: Any) -> Array:
    return _computed(step, lambda x: step.graph.op("Reciprocal", step.graph.op("Sqrt", x)), x)


@rule("round")
def _round(step: Step, x: Array, rounding_method: Any) -> Any:
    def away_from_zero(x: Any) -> Any:
        whole = jnp.floor(abs(x))
        return jnp.sign(x) * (whole + (abs(x) - whole >= 0.5))

    if rounding_method == lax.RoundingMethod.AWAY_FROM_ZERO:
        return step.trace(away_from_zero, x)
    return step.result(step.graph.op("Round", x.value), x.order)


@rule(*_COMPARISONS)
def _compare(step: Step, a: Array, b: Array) -> Array:
    build = functools.partial(step.graph.op, _COMPARISONS[step.primitive])
    return pointwise(build, [as_numbers(a), as_numbers(b)], step)


@rule("and", "or", "xor", "not")
def _logic(step: Step, *operands: Array) -> Any:
    kind = step.primitive.capitalize()
    if step.dtype != bool:
        return _computed(step, functools.partial(step.graph.op, f"Bitwise{kind}"), *operands)
    if kind in ("And", "Or"):
        for x, other in (operands, operands[::-1]):
            if other.is_all(kind == "And") or x.is_all(kind == "Or"):
                return x.broadcast(step.shape, range(x.ndim))
    return pointwise(functools.partial(step.graph.op, kind), operands, step)


@rule("select_n")
def _select(step: Step, which: Array, *cases: Array) -> Any:
    for i, case in enumerate(cases):
        if which.is_all(i):
            return case

    def one_by_one(which: Any, *cases: Any) -> Any:
        return jnp.select([which == i for i in range(len(cases))], cases)

    if which.dtype != bool:
        return step.trace(one_by_one, which, *cases)
    if step.dtype == bool:
        return step.trace(lambda which, no, yes: (which & yes) | (~which & no), which, *cases)
    return pointwise(functools.partial(step.graph.op, "Where"), [which, *cases[::-1]], step)


@rule("convert_element_type")
def _convert(step: Step, x: Array, **_: Any) -> Array:
    if not jnp.issubdtype(step.dtype, jnp.integer) or np.can_cast(x.dtype, step.dtype):
        return x.astype(step.dtype)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return wrapped(x.astype(step.dtype))
    # JAX stops at the ends of the range, and takes NaN for zero. ONNX leaves both undefined.
    op, limits = step.graph.op, np.iinfo(step.dtype)
    wide = step.graph.cast(x.value, np.float64 if limits.bits > 16 else carrier(x.dtype))
    number = np.float64 if limits.bits > 16 else carrier(x.dtype).type
    top = min(number(limits.max), number(2**63 - 1024))  # the last float64 within int64
    clipped = op("Where", op("IsNaN", wide), number(0), op("Clip", wide, number(limits.min), top))
    return step.result(step.graph.cast(clipped, carrier(step.dtype)), x.order)


@rule("bitcast_convert_type")
def _bitcast(step: Step, x: Array, **_: Any) -> Array:
    if {np.dtype(x.dtype).itemsize, step.dtype.itemsize} != {4}:
        raise Unsupported("one between types that are not of 32 bits")
    graph, to = step.graph, ir.DataType.from_numpy(step.dtype)
    bits = graph.op("BitCast", graph.cast(x.value, x.dtype), to=int(to))
    return step.result(graph.cast(bits, carrier(step.dtype)), x.order)
