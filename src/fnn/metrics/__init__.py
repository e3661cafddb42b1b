"""Metrics, each a function of `(outputs, targets)`.

`accuracy` gives one value for each label, like a loss. Those that are no means give a `Tally`.
"""

from fnn.core.tally import Tally
from fnn.metrics.counts import confusion_matrix, f1, precision, recall
from fnn.metrics.hits import accuracy, weighted_accuracy
from fnn.metrics.likelihood import perplexity
from fnn.metrics.ranking import auc
from fnn.metrics.regression import r2, rmse

__all__ = [
    "Tally",
    "accuracy",
    "auc",
    "confusion_matrix",
    "f1",
    "perplexity",
    "precision",
    "r2",
    "recall",
    "rmse",
    "weighted_accuracy",
]
