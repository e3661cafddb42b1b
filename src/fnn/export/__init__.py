"""Models as files that run without their code: programs for JAX, and ONNX for anywhere else.

Load a program only from a source you trust.
"""

from fnn.export.frozen import FrozenProgram, inference
from fnn.export.loading import load
from fnn.export.onnx_model import OnnxModel, onnx
from fnn.export.trainable import TrainingProgram, training

__all__ = [
    "FrozenProgram",
    "OnnxModel",
    "TrainingProgram",
    "inference",
    "load",
    "onnx",
    "training",
]
