"""A whole ONNX model from a function of one tree."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnx_ir as ir
from jax.interpreters import partial_eval
from onnx_ir.passes.common import IdentityEliminationPass, RemoveUnusedNodesPass

import fnn
from fnn.core.errors import ArgumentError
from fnn.core.paths import Tree, flatten
from fnn.export.axes import Axes, describe_bounds, free_in
from fnn.export.to_onnx import rules  # noqa: F401  which registers them
from fnn.export.to_onnx.arrays import Array, Unsupported, carrier, shape_for
from fnn.export.to_onnx.forms import FORMS
from fnn.export.to_onnx.graph import OPSET, SMALL, Graph, known
from fnn.export.to_onnx.translation import Step
from fnn.ops.modes import plain, replaced

# Operators that older runtimes lack. A model asks for their set only if it uses them.
_NEWER = {"RMSNormalization": 23, "BitCast": 26}


def trace(fn: Callable[[Tree], Tree], arguments: Tree) -> tuple[Any, Tree]:
    """The jaxpr of `fn` in the forms that suit ONNX, and the types of its result."""
    with plain(), replaced(FORMS):
        traced = jax.jit(lambda tree: jax.tree.map(jnp.asarray, fn(tree))).trace(arguments)
        return traced.lojax.jaxpr, traced.out_info


def build(
    closed: Any,
    arguments: Tree,
    axes: Axes,
    inputs: Mapping[str, str],
    outputs: Sequence[str],
    layers: Mapping[str, str],
) -> ir.Model:
    """`inputs` has the names of those `arguments` that are no constants, by path."""
    graph, leaves = Graph(), flatten(arguments)
    jaxpr, used = partial_eval.dce_jaxpr(closed.jaxpr, [True] * len(outputs))
    avals = dict(zip(leaves, closed.in_avals, strict=True))
    try:
        given = {
            path: _input(name, leaves[path], avals[path], axes.shapes[path])
            for path, name in inputs.items()
        }
        values = _within_bounds(graph, given, axes)
        operands = [
            _entering(graph, values[path], avals[path])
            if path in given
            else Array.of(graph, leaves[path], path.removeprefix("weights/"))
            for path, use in zip(leaves, used, strict=True)
            if use
        ]
        results = Step(graph, layers).inline(jaxpr, *operands, constants=closed.consts)
        leaving = [_output(graph, name, y) for name, y in zip(outputs, results, strict=True)]
    except Unsupported as error:
        raise ArgumentError(f"an ONNX model cannot take, hold or give {error}") from None
    main = ir.Graph([*given.values()], leaving, nodes=graph.nodes, name=layers[""])
    model = ir.Model(main, ir_version=10, producer_name="fnn", producer_version=fnn.__version__)
    _store_constants(model)
    IdentityEliminationPass()(model)
    opset = max([OPSET, *(_NEWER.get(node.op_type, 0) for node in main.all_nodes())])
    main.opset_imports[""] = opset
    needed = [onnx.helper.make_opsetid("", opset)]
    model.ir_version = onnx.helper.find_min_ir_version_for(needed)
    return model


def _outer_type(dtype: Any) -> ir.DataType:
    """Half precision is float32 in the whole graph. Integers are widened only inside it."""
    wide = carrier(dtype)
    return ir.DataType.from_numpy(np.dtype(dtype) if wide.kind == "i" else wide)


def _input(name: str, example: Any, aval: Any, shape: Sequence[int | str]) -> ir.Value:
    """NumPy's int64, which tokenizers give, stays as it is."""
    is_long = getattr(example, "dtype", None) == np.int64
    return ir.val(name, _outer_type(example.dtype if is_long else aval.dtype), shape)


def _entering(graph: Graph, value: ir.Value, aval: Any) -> Array:
    value = graph.cast(value, carrier(aval.dtype))
    return Array(graph, value, range(aval.ndim), aval.shape, aval.dtype)


def _output(graph: Graph, name: str, y: Array) -> ir.Value:
    if not isinstance(y, Array):
        raise Unsupported("a random key")
    dtype = _outer_type(y.dtype)
    value = graph.op("Identity", graph.cast(y.full(), dtype.numpy()))
    value.name, value.dtype, value.shape = name, dtype, shape_for(y.shape, range(y.ndim))
    return value


def _within_bounds(graph: Graph, given: Mapping[str, ir.Value], axes: Axes) -> dict[str, ir.Value]:
    """Read the free sizes off the inputs, and pass these on only if the model takes them.

    A runtime checks neither that sizes of one name agree, nor any limit. ONNX has no assertion, so
    a Gather goes out of range, and the runtime's error quotes that node's name.
    """
    values = dict(given)
    for path, shape in axes.shapes.items():
        faults, needs = [], []
        for axis, factor, name in free_in(shape):
            size = graph.op("Shape", given[path], start=axis, end=axis + 1)
            if name in graph.free or factor > 1:
                own = graph.free.setdefault(name, graph.op("Div", size, factor))
                expected = own if factor == 1 else graph.op("Mul", own, factor)
                faults.append(graph.op("Not", graph.op("Equal", size, expected)))
                needs.append(f"axis {axis} of size {shape[axis]}")
            own = graph.free.setdefault(name, size)
            if name in axes.bounds:
                low, high = axes.bounds[name]
                faults += [graph.op("Less", own, low), graph.op("Greater", own, high or 2**62)]
                needs.append(describe_bounds(name, (low, high)))
        if given[path].dtype == ir.DataType.INT64 and not jax.config.jax_enable_x64:
            again = graph.cast(graph.cast(given[path], np.int32), np.int64)
            changed = graph.op("Not", graph.op("Equal", again, given[path]))
            faults.append(graph.op("Reshape", changed, [-1]))
            needs.append("values that fit int32")
        if faults:
            count = graph.op("ReduceSum", graph.cast(graph.op("Concat", *faults, axis=0), np.int64))
            check = graph.node("Gather", [[0], count], {})
            check.name = f"{given[path].name} must have {', and '.join(needs)}"
            sizes = graph.op("Add", graph.op("Shape", given[path]), check.outputs[0])
            passed = values[path] = graph.op("Reshape", given[path], sizes, allowzero=1)
            passed.type, passed.shape = given[path].type, given[path].shape
    return values


def _store_constants(model: ir.Model) -> None:
    """Replace the nodes on constants by their results, and make initializers of what is left.

    A weight that is used in two ways, as a tied embedding is, is still stored once.
    """
    RemoveUnusedNodesPass()(model)
    for node in [*model.graph]:
        result = node.outputs[0]
        if (array := known(result)) is None:
            continue
        large = [
            x for x in node.inputs if x is not None and x.const_value and x.const_value.size > SMALL
        ]
        if array.size <= SMALL or all(x.producer() is None and len(x.uses()) == 1 for x in large):
            stored = ir.val(result.name, result.dtype, result.shape, const_value=result.const_value)
            result.replace_all_uses_with(stored)
            model.graph.remove(node, safe=True)
    RemoveUnusedNodesPass()(model)
    for node in model.graph.all_nodes():
        for value in node.inputs:
            if value is not None and value.producer() is None and known(value) is not None:
                model.graph.register_initializer(value)
