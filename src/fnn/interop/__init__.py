"""Bridges to Flax, which is imported on first use, and to PyTorch's weights, without PyTorch."""

from fnn.interop.conventions import TorchConvention
from fnn.interop.from_flax import from_linen, from_nnx
from fnn.interop.to_flax import to_linen, to_nnx
from fnn.interop.torch_weights import from_torch, to_torch

__all__ = [
    "TorchConvention",
    "from_linen",
    "from_nnx",
    "from_torch",
    "to_linen",
    "to_nnx",
    "to_torch",
]
