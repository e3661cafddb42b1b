"""Programs as files, which run without the model's code. Load one only from a source you trust."""

from fnn.export.frozen import FrozenProgram, inference
from fnn.export.loading import load
from fnn.export.trainable import TrainingProgram, training

__all__ = ["FrozenProgram", "TrainingProgram", "inference", "load", "training"]
