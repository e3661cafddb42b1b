"""Filling a model's arrays from tensors, with little more memory than the arrays take."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from fnn.core.declarations import Buffer, Declaration, Param
from fnn.core.dtypes import narrowed, to_array
from fnn.core.module import Module, declared
from fnn.core.paths import flatten, nest
from fnn.interop.links import Link
from fnn.parallel import devices
from fnn.parallel.placement import Placement, replicated
from fnn.store.lazy import Stored

_PIECE = 2**19  # the elements that are read at once
_ALIGNMENT = 64  # of memory that JAX's CPU device takes over without a copy


class Source(NamedTuple):
    """The array of `link` is `tensor` from `start` on, along the link's axis."""

    link: Link
    tensor: Any
    start: int


def gather(
    model: Module, sources: Mapping[str, list[Source]], placement: Placement | None
) -> dict[str, jax.Array]:
    """The largest come first, while there is room for a copy on the way to a device."""
    items, shardings = declared(model, Declaration), _shardings(model, placement)
    arrays = {}
    for path in sorted(items, key=lambda path: -math.prod(items[path].shape)):
        array = _empty(items[path])
        for source in sources[path]:
            copy: Any = (*source.link.index, ...)
            _fill(array[copy], source)
        if placement:
            arrays[path] = devices.put(array, shardings[path])
        elif array.dtype == jax.dtypes.canonicalize_dtype(array.dtype):
            arrays[path] = jax.device_put(array, may_alias=True).block_until_ready()
        else:
            arrays[path] = to_array(array, path)
    return arrays


def _shardings(model: Module, placement: Placement | None) -> dict[str, Any]:
    if not placement:
        return {}
    shapes = {p: jax.ShapeDtypeStruct(d.shape, d.dtype) for p, d in declared(model, Param).items()}
    whole = dict.fromkeys(declared(model, Buffer), replicated(placement))
    return flatten(placement.shardings(nest(shapes))) | whole


def _empty(item: Declaration) -> NDArray[Any]:
    size = math.prod(item.shape) * np.dtype(item.dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size].view(item.dtype).reshape(item.shape)


def _fill(array: NDArray[Any], source: Source) -> None:
    link, tensor, start = source
    tensor = tensor if isinstance(tensor, Stored) else _to_numpy(tensor)
    target = link.layout(array)
    is_view = np.may_share_memory(target, array)
    if not target.ndim:
        target[...] = _converted(np.asarray(tensor), array, link)
    rows = max(_PIECE // max(math.prod(target.shape[1:]), 1), 1)
    for first in range(0, len(target) if target.ndim else 0, rows):
        piece = target[first : first + rows]
        if link.axis:
            values = tensor[first : first + rows][:, start : start + piece.shape[1]]
        else:
            values = tensor[start + first : start + first + len(piece)]
        piece[...] = _converted(values, array, link)
    if not is_view:
        # A layout only moves elements, so applying it to their positions gives its inverse.
        positions = link.layout(np.arange(array.size, dtype=np.int32).reshape(array.shape))
        array.reshape(-1)[positions] = target


def _to_numpy(tensor: Any) -> NDArray[Any]:
    """PyTorch hands NumPy no bfloat16 or float8. float32 holds their values exactly."""
    if getattr(tensor, "requires_grad", False):
        tensor = tensor.detach()
    if str(getattr(tensor, "dtype", "")).startswith(("torch.bfloat16", "torch.float8")):
        tensor = tensor.float()
    return np.asarray(tensor)


def _converted(values: NDArray[Any], array: NDArray[Any], link: Link) -> Any:
    return narrowed(values, array.dtype, link.name) if array.dtype.kind in "iu" else values
