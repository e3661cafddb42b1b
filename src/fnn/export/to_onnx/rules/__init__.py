"""A rule for each of JAX's primitives that ONNX can express. Importing this registers them."""

from fnn.export.to_onnx.rules import (
    control,
    elementwise,
    formulas,
    indexing,
    products,
    reductions,
    shapes,
    windows,
)

__all__ = [
    "control",
    "elementwise",
    "formulas",
    "indexing",
    "products",
    "reductions",
    "shapes",
    "windows",
]
