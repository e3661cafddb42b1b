"""The training state, objectives, and one step as pure functions."""

from fnn.train.step.gradients import compute_gradients
from fnn.train.step.updates import apply_gradients, make_step

__all__ = ["apply_gradients", "compute_gradients", "make_step"]
