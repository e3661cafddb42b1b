"""JAX's arrays as ONNX's values, with transposing and broadcasting put off until they are needed.

So a convolution's result stays channels-first through the layers that do not care, up to the next
convolution.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from fnn.export.to_onnx.graph import Graph, known

Shape: TypeAlias = tuple[Any, ...]
# For each axis of a value, the axis of an array that it holds. None is a spare axis of size 1.
Order: TypeAlias = Sequence[int | None]

# ONNX Runtime has few kernels for the other types, so their values are held in wider ones.
_CARRIERS = {name: name for name in ("bool", "int32", "int64", "float32", "float64")}
_CARRIERS |= dict.fromkeys(("int8", "uint8", "int16", "uint16"), "int32")
_CARRIERS |= {"uint32": "int64", "float16": "float32", "bfloat16": "float32"}


class Unsupported(Exception):
    """What ONNX has no form for, as the subject of a sentence."""


def carrier(dtype: Any) -> np.dtype[Any]:
    if str(dtype) not in _CARRIERS:
        raise Unsupported(f"the type {dtype}")
    return np.dtype(_CARRIERS[str(dtype)])


@dataclasses.dataclass(frozen=True, eq=False)
class Array:
    """Along an axis that is not in `order`, the array repeats."""

    graph: Graph
    value: ir.Value
    order: Order
    shape: Shape
    dtype: Any

    def __post_init__(self) -> None:
        if self.value.shape is None:
            self.value.shape = shape_for(self.shape, self.order)
        if self.value.dtype is None:
            self.value.dtype = ir.DataType.from_numpy(carrier(self.dtype))

    @classmethod
    def of(cls, graph: Graph, array: Any, name: str | None = None) -> "Array":
        array = np.asarray(array)
        value = graph.constant(np.asarray(array, carrier(array.dtype)), name)
        return cls(graph, value, range(array.ndim), array.shape, array.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def varying(self) -> list[int]:
        """The axes along which the array can vary, in the value's order."""
        return [axis for axis in self.order if axis is not None and self.shape[axis] != 1]

    @property
    def whole_order(self) -> list[int]:
        """All axes, in an order that needs no transposing."""
        order = [axis for axis in self.order if axis is not None]
        for axis in range(self.ndim):
            if axis not in order:
                order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
        return order

    @property
    def contents(self) -> NDArray[Any] | None:
        """Those of the value, if it is a constant."""
        return known(self.value)

    def is_all(self, number: Any) -> bool:
        return self.contents is not None and bool((self.contents == number).all())

    def compact(self, order: Order) -> ir.Value:
        """The value with these axes, each of size 1 if the array repeats along it."""
        graph, value, varying = self.graph, self.value, self.varying
        have = [axis if axis in varying else None for axis in self.order]
        want = [axis if axis in varying else None for axis in order]
        if len(have) == len(want):
            return _transposed(graph, value, have, want)
        if None in have:
            value = graph.op("Squeeze", value, _spare(have))
        value = _transposed(graph, value, varying, [axis for axis in want if axis is not None])
        return graph.op("Unsqueeze", value, _spare(want)) if None in want else value

    def full(self, order: Order | None = None) -> ir.Value:
        """The value with these axes, or JAX's, at their full sizes."""
        order = range(self.ndim) if order is None else order
        value = self.compact(order)
        sizes = [1 if axis is None or axis in self.order else self.shape[axis] for axis in order]
        if any(size != 1 for size in sizes):
            value = self.graph.op("Expand", value, self.graph.sizes(sizes))
        return self.like(value, order).value

    def like(self, value: ir.Value, order: Order, shape: Shape | None = None) -> "Array":
        return Array(self.graph, value, order, self.shape if shape is None else shape, self.dtype)

    def astype(self, dtype: Any) -> "Array":
        value = self.graph.cast(self.value, carrier(dtype := np.dtype(dtype)))
        return dataclasses.replace(self, value=value, dtype=dtype)

    def broadcast(self, shape: Sequence[Any], places: Sequence[int | None]) -> "Array":
        """Axis `i` becomes axis `places[i]` of `shape`. One of size 1 may grow, or go."""

        def moved(axis: int | None) -> int | None:
            if axis is None or (place := places[axis]) is None:
                return None
            return place if shape[place] == self.shape[axis] else None

        return self.like(self.value, [*map(moved, self.order)], tuple(shape))

    def transposed(self, axes: Iterable[int]) -> "Array":
        axes = list(axes)
        return self.broadcast([self.shape[a] for a in axes], np.argsort(axes).tolist())

    def squeezed(self, axes: Sequence[int]) -> "Array":
        kept = [axis for axis in range(self.ndim) if axis not in axes]
        places = [kept.index(axis) if axis in kept else None for axis in range(self.ndim)]
        return self.broadcast([self.shape[axis] for axis in kept], places)

    def reshaped(self, shape: Sequence[Any]) -> "Array":
        shape = tuple(shape)
        if shape == self.shape:
            return self
        old, new = ([i for i, n in enumerate(s) if n != 1] for s in (self.shape, shape))
        sizes = [self.shape[axis] for axis in old], [shape[axis] for axis in new]
        if sizes[0] == sizes[1]:
            places = dict(zip(old, new, strict=True))
            return self.broadcast(shape, [places.get(axis) for axis in range(self.ndim)])
        # Each run of old axes becomes a run of new ones. The runs can stay in the order they are.
        varying = self.varying
        runs = [(old[a], new[b]) for a, b in _runs(*sizes) if {*old[a]} & {*varying}]
        lying = sorted(runs, key=lambda run: min(varying.index(a) for a in run[0] if a in varying))
        if [axis for run in lying for axis in run[0] if axis in varying] == varying:
            runs = lying
        source, order = ([axis for run in runs for axis in run[side]] for side in (0, 1))
        value = self.value if source == varying else self.full(source)
        return self.like(reshape(self.graph, value, [shape[axis] for axis in order]), order, shape)


def reshape(graph: Graph, value: ir.Value, sizes: Sequence[Any]) -> ir.Value:
    if sum(not isinstance(size, int) for size in sizes) == 1 and 0 not in sizes:
        return graph.op("Reshape", value, [n if isinstance(n, int) else -1 for n in sizes])
    return graph.op("Reshape", value, graph.sizes(sizes), allowzero=1)


def shape_for(shape: Shape, order: Order) -> ir.Shape:
    sizes = (1 if axis is None else shape[axis] for axis in order)
    return ir.Shape([size if isinstance(size, int) else str(size) for size in sizes])


def leading(arrays: Iterable[Array]) -> Array:
    """The array whose order the others take: the largest, and of those, one that is transposed."""
    return max(
        arrays, key=lambda x: (len(x.varying), x.contents is None, x.varying != sorted(x.varying))
    )


def _spare(order: Order) -> list[int]:
    return [place for place, axis in enumerate(order) if axis is None]


def _transposed(graph: Graph, value: ir.Value, have: Order, want: Order) -> ir.Value:
    spare = iter(_spare(have))
    perm = [next(spare) if axis is None else have.index(axis) for axis in want]
    return value if perm == sorted(perm) else graph.op("Transpose", value, perm=perm)


def _runs(old: Sequence[Any], new: Sequence[Any]) -> list[tuple[slice, slice]]:
    """Both shapes, cut wherever the sizes up to there have the same product."""
    pairs = itertools.product(range(1, len(old)), range(1, len(new)))
    cuts = [(i, j) for i, j in pairs if math.prod(old[:i]) == math.prod(new[:j])]
    ends = itertools.pairwise([(0, 0), *cuts, (len(old), len(new))])
    return [(slice(a[0], b[0]), slice(a[1], b[1])) for a, b in ends]
