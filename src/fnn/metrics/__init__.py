"""Metrics, each of which is a function of `(outputs, targets)`.

`accuracy` gives one value for each label, as a loss does, and the training loop takes the mean.
Metrics such as `f1` are not means over examples, so they cannot be averaged over batches. These
give a `Tally`, which holds sums that the loop adds up over the batches before it computes the
score. In a loop of your own, join tallies with `+`, and read the score with `float` or
`np.asarray`.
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
