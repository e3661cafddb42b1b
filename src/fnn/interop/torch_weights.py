"""PyTorch state dicts in and out."""

import fnmatch
import os
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from fnn.core.context import Buffers, Params
from fnn.core.declarations import Buffer, Declaration, Param
from fnn.core.module import Module, declared
from fnn.core.paths import check_leaves, flatten, nest
from fnn.files import PathLike
from fnn.interop.gathering import Source, gather
from fnn.interop.links import joined_shape, link_tensors
from fnn.parallel.placement import Placement
from fnn.store.lazy import tensors_of


def from_torch(
    model: Module,
    tensors: Mapping[str, Any] | PathLike,
    *,
    names: Mapping[str, str] | None = None,
    flattened: Mapping[str, int] | None = None,
    ignore: str | Iterable[str] = (),
    placement: Placement | None = None,
) -> tuple[Params, Buffers]:
    """`model`'s parameters and buffers, from a PyTorch state dict or a safetensors file of one.

    The load is strict. By default, the path "blocks/0/fc" is the name "blocks.0.fc". A layer can
    declare other names and layouts with a `TorchConvention`.

    Args:
        names: PyTorch's name for a layer, by path. `*` stands for one part of both. Layers that get
            the same name are the parts of one fused tensor, in order.
        flattened: For a Linear, norm or PReLU that takes flattened feature maps, their number of
            channels, since PyTorch flattens channels first. 1 leaves the order alone.
        ignore: Globs over PyTorch's names, such as "pooler.*", for tensors that `model` lacks.
        placement: Put each array on its devices as soon as it is read.

    >>> model = fnn.nn.Sequential(head=fnn.nn.Linear(3, 2, bias=False))
    >>> tensors = {"fc.weight": np.ones((2, 3))}
    >>> params, _ = fnn.interop.from_torch(model, tensors, names={"head": "fc"})
    >>> params["head"]["weight"].shape
    (3, 2)
    """
    given = tensors_of(tensors) if isinstance(tensors, str | os.PathLike) else tensors
    ignored = ["*num_batches_tracked", *([ignore] if isinstance(ignore, str) else ignore)]
    groups = link_tensors(model, names, flattened)
    given = {
        name: value
        for name, value in given.items()
        if name in groups or not any(fnmatch.fnmatchcase(name, glob) for glob in ignored)
    }
    expected = {
        name: jax.ShapeDtypeStruct(joined_shape(links), "f4") for name, links in groups.items()
    }
    check_leaves(expected, given, f"the tensors do not fit {type(model).__name__} (see names=)")

    sources: dict[str, list[Source]] = {}
    for name, links in groups.items():
        start = 0
        for link in links:
            sources.setdefault(link.path, []).append(Source(link, given[name], start))
            start += link.torch_shape[link.axis] if len(links) > 1 else 0
    arrays = gather(model, sources, placement)
    params, buffers = (nest({p: arrays[p] for p in declared(model, k)}) for k in (Param, Buffer))
    return params, buffers


def to_torch(
    model: Module,
    params: Params,
    buffers: Buffers | None = None,
    *,
    names: Mapping[str, str] | None = None,
    flattened: Mapping[str, int] | None = None,
) -> dict[str, NDArray[Any]]:
    """The state dict that `from_torch` reads. `fnn.save` it for `safetensors.torch.load_file`.

    >>> model = fnn.nn.Conv2d(3, 8, 5, bias=False)
    >>> fnn.interop.to_torch(model, model.init(jax.random.key(0)))["weight"].shape
    (8, 3, 5, 5)
    """
    arrays = flatten(params) | flatten(buffers or {})
    check_leaves(
        declared(model, Declaration), arrays, f"the arrays do not fit {type(model).__name__}"
    )
    tensors = {}
    for name, links in link_tensors(model, names, flattened).items():
        parts = [link.layout(np.asarray(arrays[link.path])[link.index]) for link in links]
        joined = np.concatenate(parts, links[0].axis) if len(parts) > 1 else parts[0]
        tensors[name] = np.array(joined, order="C")
        if name.endswith("running_var"):
            tensors[name.replace("running_var", "num_batches_tracked")] = np.array(0, np.int64)
    return tensors
