"""An ONNX graph under construction: its nodes, its constants, and the sizes of its free axes."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx.reference.ops import load_op

from fnn.export.sizes import evaluate

OPSET = 21
# A constant of up to so many elements is not worth the nodes that would compute it.
SMALL = 4096
# Operators that are computed at once where their inputs are constants.
_FOLDED = {
    *("Cast", "Concat", "Expand", "Gather", "Range", "Reshape", "Slice", "Squeeze", "Transpose"),
    *("Add", "Div", "MatMul", "Max", "Min", "Mul", "Neg", "Pow", "Reciprocal", "Sqrt", "Sub"),
    *("And", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not", "Or", "Where"),
    *("Abs", "Cos", "Exp", "Floor", "Log", "ReduceSum", "Sin", "Unsqueeze"),
}
_ON_SIZES = {"add": "Add", "subtract": "Sub", "multiply": "Mul", "power": "Pow", "mod": "Mod"}
_ON_SIZES |= {"maximum": "Max", "minimum": "Min"}


@dataclasses.dataclass
class _Scope:
    """The nodes of the main graph, or of the body of a loop or a branch."""

    nodes: list[ir.Node] = dataclasses.field(default_factory=list)
    known: dict[object, ir.Node] = dataclasses.field(default_factory=dict)


class Graph:
    """A node that repeats an earlier one is that one. `layer` goes into the names of new nodes."""

    def __init__(self) -> None:
        self.layer = ""
        self.free: dict[str, ir.Value] = {}  # the size of each free axis, as int64[1]
        self._scopes = [_Scope()]
        self._constants: dict[object, ir.Value] = {}
        self._numbers = itertools.count()

    @property
    def nodes(self) -> list[ir.Node]:
        return self._scopes[-1].nodes

    def name(self, kind: str) -> str:
        return f"{self.layer}/{kind}_{next(self._numbers)}".lstrip("/")

    def constant(self, array: Any, name: str | None = None) -> ir.Value:
        """Python's integers become int64, which ONNX wants for axes and shapes."""
        array = np.asarray(array, None if hasattr(array, "dtype") else np.int64)
        shared = name is None and array.size <= SMALL
        key = (array.dtype, array.shape, array.tobytes()) if shared else object()
        if key not in self._constants:
            self._constants[key] = known_as(ir.val(name or self.name("constant")), array)
        return self._constants[key]

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """The output of an operator on values or constants. None is an input that is left out."""
        return self.node(kind, inputs, attributes).outputs[0]

    def node(
        self, kind: str, inputs: Sequence[Any], attributes: dict[str, Any], outputs: int = 1
    ) -> ir.Node:
        values = [x if x is None or isinstance(x, ir.Value) else self.constant(x) for x in inputs]
        # Repeats of these are meant: each output of a graph needs a node of its own.
        unique = kind in ("Identity", "If", "Loop")
        key = object() if unique else (kind, *values, repr(attributes))
        for scope in self._scopes:
            if key in scope.known:
                return scope.known[key]
        node = ir.node(kind, values, attributes, num_outputs=outputs, name=self.name(kind))
        for i, output in enumerate(node.outputs):
            output.name = f"{node.name}_{i}"
        folded = kind in _FOLDED and _fold(node, attributes)
        scope = self._scopes[0 if folded else -1]
        scope.nodes.append(node)
        scope.known[key] = node
        return node

    def cast(self, value: ir.Value, dtype: Any) -> ir.Value:
        to = ir.DataType.from_numpy(np.dtype(dtype))
        if value.dtype != to:
            value = self.op("Cast", value, to=int(to))
            value.dtype = to
        return value

    def sizes(self, sizes: Sequence[Any]) -> ir.Value:
        """A vector of int64, from numbers and JAX's symbolic sizes."""
        if all(isinstance(size, int | np.integer) for size in sizes):
            return self.constant(list(sizes))
        inner, self._scopes = self._scopes, self._scopes[:1]  # a size is the same in every loop
        parts = [self._vector(evaluate(size, self.free, self._on_sizes)) for size in sizes]
        vector = parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)
        self._scopes = inner
        return vector

    def size(self, size: Any) -> ir.Value:
        return self.op("Squeeze", self.sizes([size]), [0])

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        """New nodes go to the body of a loop or a branch, which `body` ends."""
        self._scopes.append(_Scope())
        try:
            yield
        finally:
            self._scopes.pop()

    def body(self, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> ir.Graph:
        own = [self.op("Identity", value) for value in outputs]
        for copy, value in zip(own, outputs, strict=True):
            copy.type, copy.shape = value.type, value.shape
        return ir.Graph(inputs, own, nodes=self.nodes, name=self.name("body"))

    def _vector(self, size: int | ir.Value) -> ir.Value:
        return size if isinstance(size, ir.Value) else self.constant([size])

    def _on_sizes(self, operation: str, a: Any, b: Any) -> ir.Value:
        a, b = self._vector(a), self._vector(b)
        if operation == "floor_divide":  # Div rounds towards zero
            return self.op("Div", self.op("Sub", a, self.op("Mod", a, b)), b)
        return self.op(_ON_SIZES[operation], a, b)


def known(value: ir.Value | None) -> NDArray[Any] | None:
    """The contents of a value that is a constant."""
    return None if value is None or value.const_value is None else value.const_value.numpy()


def known_as(value: ir.Value, array: NDArray[Any]) -> ir.Value:
    value.const_value = ir.Tensor(array, name=value.name)
    value.dtype, value.shape = value.const_value.dtype, ir.Shape(array.shape)
    return value


def _fold(node: ir.Node, attributes: dict[str, Any]) -> bool:
    """Note the result of a node on constants, unless it is much larger than they are."""
    arrays = [array for array in map(known, node.inputs) if array is not None]
    if len(arrays) < len(node.inputs):
        return False
    with np.errstate(all="ignore"):
        result = np.asarray(load_op("", node.op_type, OPSET).eval(*arrays, **attributes))
    if result.size > sum(array.size for array in arrays) + SMALL:
        return False
    known_as(node.outputs[0], result)
    return True
