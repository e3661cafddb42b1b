"""How PyTorch names and lays out the arrays of a layer."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from numpy.typing import NDArray

from fnn import nn
from fnn.core.module import Module
from fnn.nn.recurrent import Cell

Layout: TypeAlias = Callable[[NDArray[Any]], NDArray[Any]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TorchConvention:
    """How PyTorch names and lays out a layer's arrays, for `from_torch` and `to_torch`.

    Set it as the class attribute or the property `torch_convention` of your layer, and it applies
    wherever that layer is nested. Its paths and names are relative to that layer. A `*` matches one
    part of a path, and puts that part into the name. If the conventions of two layers cover the
    same array, the outer layer's wins.

    Args:
        names: From the path of a child or an array to PyTorch's name for it. A child's arrays are
            then called `name.weight` and so on. If the name has a `{}`, the array's own name goes
            there instead, as in `"in_proj_{}"`. Arrays that get the same name are joined, in order,
            into one tensor.
        layouts: From the path of an array to a function that turns it, as a NumPy array, into
            PyTorch's tensor. The function may only move elements, so that fnn can invert it.
        flattened: From the path of a Linear layer or a norm that takes flattened feature maps to
            the number of channels in those maps. PyTorch flattens channels first, and fnn last.
        linear_in_out: Whether each Linear weight is stored as `(in, out)`, as in Hugging Face's
            `Conv1D`, instead of PyTorch's `(out, in)`. For this option the innermost layer that
            sets it wins.

    >>> class Projection(fnn.Module):
    ...     torch_convention = fnn.interop.TorchConvention(
    ...         names={"matrix": "proj.weight"}, layouts={"matrix": np.transpose}
    ...     )
    ...     def __init__(self):
    ...         self.matrix = fnn.param((3, 2), fnn.init.Normal())
    ...     def __call__(self, x):
    ...         return x @ self.matrix
    >>> model = fnn.nn.Sequential(head=Projection())
    >>> tensors = fnn.interop.to_torch(model, model.init(jax.random.key(0)))
    >>> tensors["head.proj.weight"].shape
    (2, 3)
    """

    names: Mapping[str, str] = dataclasses.field(default_factory=dict)
    layouts: Mapping[str, Layout] = dataclasses.field(default_factory=dict)
    flattened: Mapping[str, int] = dataclasses.field(default_factory=dict)
    linear_in_out: bool | None = None

    def __hash__(self) -> int:
        """So that a module can hold one."""
        return hash((frozenset(self.names.items()), self.linear_in_out))


_PROJECTIONS = "query", "key", "value"
_NAMES: dict[type[Module], dict[str, str]] = {
    nn.BatchNorm: {"mean": "running_mean", "var": "running_var"},
    nn.MultiHeadAttention: {**dict.fromkeys(_PROJECTIONS, "in_proj_{}"), "out": "out_proj"},
    nn.TransformerBlock: {"attention": "self_attn", "up": "linear1", "down": "linear2"},
    Cell: {"input": "{}_ih", "hidden": "{}_hh"},
    nn.RNN: {"forward": "{}_l0", "backward": "{}_l0_reverse"},
    nn.StackedRNN: {"layers/*/forward": "{}_l*", "layers/*/backward": "{}_l*_reverse"},
}


def declared_by(module: Module) -> TorchConvention | None:
    """A wrapper would pass on that of its layer."""
    own = None if module._fnn_wraps else getattr(module, "torch_convention", None)
    return own if isinstance(own, TorchConvention) else None


def built_in(module: Module) -> Iterator[TorchConvention]:
    """Those of fnn's layers, which cannot import this package."""
    if (
        isinstance(module, nn.MultiHeadAttention)
        and module.key.in_features != module.query.in_features
    ):
        yield TorchConvention(names={name: f"{name[0]}_proj_{{}}" for name in _PROJECTIONS})
    for kind, names in _NAMES.items():
        if isinstance(module, kind):
            yield TorchConvention(names=names, linear_in_out=False if kind is Cell else None)
