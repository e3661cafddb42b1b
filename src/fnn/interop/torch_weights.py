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
    """Convert a PyTorch state dict into the parameters and buffers of an fnn model.

    Each tensor is rearranged as its layer needs. A Linear weight, for example, is transposed to
    `(in, out)`. By default the layer at the path `"blocks/0/fc"` takes the tensors that are named
    `"blocks.0.fc.*"`. BatchNorm, attention, transformer blocks and recurrent layers know the names
    of their PyTorch twins, and a layer of your own can declare its names and layouts with a
    `TorchConvention`. The load is strict, except that `num_batches_tracked` is ignored. PyTorch
    need not be installed.

    Args:
        model: An fnn model of the same architecture.
        tensors: A state dict of CPU tensors or NumPy arrays, or a safetensors file of one.
        names: From a layer's path to PyTorch's name for it. A `*` matches one part of the path and
            puts it into the name, as in `{"blocks/*/up": "h.*.fc1"}`. Layers that get the same name
            are the parts of one fused tensor, in order.
        flattened: From the path of a Linear layer, a norm or a PReLU that takes flattened feature
            maps to the number of channels in those maps. Its weights are reordered, since PyTorch
            flattens channels first and fnn last. A value of 1 leaves the order alone.
        ignore: Globs over PyTorch's names, such as `"pooler.*"`, for tensors that `model` lacks.
        placement: An `fnn.parallel.Placement`. Each array goes to its devices as soon as it is
            read.

    Returns:
        `(params, buffers)`, in the types that the model declares.

    Raises:
        TreeError: Tensors are missing, extra or of the wrong shape. The message lists all of them.
        ArgumentError: A path in `names` or `flattened` matches no layer, or a Linear layer seems to
            take a convolution's flattened maps and `flattened` does not say whether it does.
        FileError: The file cannot be read.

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
    """Convert an fnn model's parameters and buffers into a PyTorch state dict.

    It is the inverse of `from_torch`, with the same names and layouts. PyTorch need not be
    installed. To hand the result over, write it with `fnn.save` and read it with
    `safetensors.torch.load_file`, or call `torch.from_numpy` on each array.

    Args:
        model: The model that the arrays belong to. Its layers decide the names and the layouts.
        params, buffers: Its arrays. `buffers` can be left out if the model has none.
        names: From a layer's path to PyTorch's name for it. A `*` matches one part of the path and
            puts it into the name, as in `{"blocks/*/up": "h.*.fc1"}`. Layers that get the same name
            are joined, in order, into one tensor.
        flattened: From the path of a Linear layer, a norm or a PReLU that takes flattened feature
            maps to the number of channels in those maps. Its weights are reordered, since PyTorch
            flattens channels first and fnn last. A value of 1 leaves the order alone.

    Returns:
        NumPy arrays by PyTorch's names. Each BatchNorm also gets a `num_batches_tracked` of 0.

    Raises:
        TreeError: `params` or `buffers` does not fit the model.
        ArgumentError: A path in `names` or `flattened` matches no layer, or a Linear layer seems to
            take a convolution's flattened maps and `flattened` does not say whether it does.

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
