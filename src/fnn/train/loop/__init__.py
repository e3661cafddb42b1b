"""The one loop, with its position, checkpoints, signals and failures."""

from fnn.train.loop.evaluation import evaluate
from fnn.train.loop.iteration import iterate
from fnn.train.loop.prediction import predict_batches
from fnn.train.loop.training import fit

__all__ = ["evaluate", "fit", "iterate", "predict_batches"]
