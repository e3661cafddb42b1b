"""Metrics that count a classifier's decisions."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fnn.checks.arguments import check_choice
from fnn.core.tally import Tally
from fnn.metrics.samples import Average, Decisions, check_binary, ratio, read_decisions


def f1(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    average: Average = "auto",
    multilabel: bool = False,
    weights: ArrayLike | None = None,
    ignore: int | None = None,
) -> Tally:
    """Computes the F1 score, the harmonic mean of precision and recall, as scikit-learn does.

    A class scores `2 * TP / (2 * TP + FP + FN)`, from its true positives, false positives and false
    negatives. It scores 0 where that would divide by zero.

    The predicted class is that of the highest logit. A single logit predicts class 1 if it is above
    0, so pass logits and not probabilities. Outside `jax.jit`, values that plainly are
    probabilities get a warning. A NaN logit makes the result NaN.

    Args:
        logits: `(..., classes)`, or a single logit for each sample, `(samples,)` or `(..., 1)`. A
            single logit stands for the classes 0 and 1.
        labels: Integer classes, `(...)`, or one-hot floats, `(..., classes)`. With a single logit,
            each label is 0 or 1.
        average: How the scores of the classes are combined. "macro" takes their mean, and leaves
            out any class that is neither a label nor a prediction, unless `multilabel`. "weighted"
            weights each class by its number of labels. "micro" pools the counts of all classes.
            "binary" takes the score of class 1 of two. None keeps the score of each class. "auto"
            means "binary" for a single logit without `multilabel`, and otherwise "macro".
        multilabel: Treat each logit as a separate yes or no, which is yes above 0. `labels` then
            has the shape of `logits`, and holds 0 or 1.
        weights: How much each sample counts, such as the mask of a padded batch. It has the shape
            of the samples, `(...)`, or of their leading axes. By default each counts once.
        ignore: A label whose samples do not count.

    Returns:
        A `Tally` of this batch's counts, which `fnn.fit` and `fnn.evaluate` add up over batches.
            `float(tally)` is the score. With `average=None`, `np.asarray(tally)` gives the scores,
            `(classes,)`, which for a single logit are those of the classes 0 and 1.

    Raises:
        ShapeError: `labels` or `weights` does not fit `logits`.
        ArgumentError: `average` is unknown, or is "binary" with more than two classes. It is also
            raised if a label is invalid, except that under `jax.jit` the result is NaN instead.

    >>> logits = jnp.array([[2.0, 0.0], [2.0, 0.0], [0.0, 2.0]])
    >>> print(f"{fnn.metrics.f1(logits, jnp.array([0, 1, 1])):.3f}")
    0.667
    """
    return _scored(0.5, logits, labels, average, multilabel, weights, ignore)


def precision(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    average: Average = "auto",
    multilabel: bool = False,
    weights: ArrayLike | None = None,
    ignore: int | None = None,
) -> Tally:
    """Computes precision, the share of the predictions of a class that are right.

    A class that is never predicted scores 0.

    The predicted class is that of the highest logit. A single logit predicts class 1 if it is above
    0, so pass logits and not probabilities. Outside `jax.jit`, values that plainly are
    probabilities get a warning. A NaN logit makes the result NaN.

    Args:
        logits: `(..., classes)`, or a single logit for each sample, `(samples,)` or `(..., 1)`. A
            single logit stands for the classes 0 and 1.
        labels: Integer classes, `(...)`, or one-hot floats, `(..., classes)`. With a single logit,
            each label is 0 or 1.
        average: How the scores of the classes are combined. "macro" takes their mean, and leaves
            out any class that is neither a label nor a prediction, unless `multilabel`. "weighted"
            weights each class by its number of labels. "micro" pools the counts of all classes.
            "binary" takes the score of class 1 of two. None keeps the score of each class. "auto"
            means "binary" for a single logit without `multilabel`, and otherwise "macro".
        multilabel: Treat each logit as a separate yes or no, which is yes above 0. `labels` then
            has the shape of `logits`, and holds 0 or 1.
        weights: How much each sample counts, such as the mask of a padded batch. It has the shape
            of the samples, `(...)`, or of their leading axes. By default each counts once.
        ignore: A label whose samples do not count.

    Returns:
        A `Tally` of this batch's counts, which `fnn.fit` and `fnn.evaluate` add up over batches.
            `float(tally)` is the score. With `average=None`, `np.asarray(tally)` gives the scores,
            `(classes,)`, which for a single logit are those of the classes 0 and 1.

    Raises:
        ShapeError: `labels` or `weights` does not fit `logits`.
        ArgumentError: `average` is unknown, or is "binary" with more than two classes. It is also
            raised if a label is invalid, except that under `jax.jit` the result is NaN instead.

    >>> float(fnn.metrics.precision(jnp.array([1.0, 1.0, -1.0]), jnp.array([1, 0, 0])))
    0.5
    """
    return _scored(0.0, logits, labels, average, multilabel, weights, ignore)


def recall(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    average: Average = "auto",
    multilabel: bool = False,
    weights: ArrayLike | None = None,
    ignore: int | None = None,
) -> Tally:
    """Computes recall, the share of the samples of a class that are predicted as that class.

    A class without any samples scores 0.

    The predicted class is that of the highest logit. A single logit predicts class 1 if it is above
    0, so pass logits and not probabilities. Outside `jax.jit`, values that plainly are
    probabilities get a warning. A NaN logit makes the result NaN.

    Args:
        logits: `(..., classes)`, or a single logit for each sample, `(samples,)` or `(..., 1)`. A
            single logit stands for the classes 0 and 1.
        labels: Integer classes, `(...)`, or one-hot floats, `(..., classes)`. With a single logit,
            each label is 0 or 1.
        average: How the scores of the classes are combined. "macro" takes their mean, and leaves
            out any class that is neither a label nor a prediction, unless `multilabel`. "weighted"
            weights each class by its number of labels. "micro" pools the counts of all classes.
            "binary" takes the score of class 1 of two. None keeps the score of each class. "auto"
            means "binary" for a single logit without `multilabel`, and otherwise "macro".
        multilabel: Treat each logit as a separate yes or no, which is yes above 0. `labels` then
            has the shape of `logits`, and holds 0 or 1.
        weights: How much each sample counts, such as the mask of a padded batch. It has the shape
            of the samples, `(...)`, or of their leading axes. By default each counts once.
        ignore: A label whose samples do not count.

    Returns:
        A `Tally` of this batch's counts, which `fnn.fit` and `fnn.evaluate` add up over batches.
            `float(tally)` is the score. With `average=None`, `np.asarray(tally)` gives the scores,
            `(classes,)`, which for a single logit are those of the classes 0 and 1.

    Raises:
        ShapeError: `labels` or `weights` does not fit `logits`.
        ArgumentError: `average` is unknown, or is "binary" with more than two classes. It is also
            raised if a label is invalid, except that under `jax.jit` the result is NaN instead.

    >>> float(fnn.metrics.recall(jnp.array([1.0, 1.0, -1.0]), jnp.array([1, 0, 0])))
    1.0
    """
    return _scored(1.0, logits, labels, average, multilabel, weights, ignore)


def confusion_matrix(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    ignore: int | None = None,
) -> Tally:
    """Counts how often the samples of each class are predicted as each class.

    The predicted class is that of the highest logit. A single logit predicts class 1 if it is above
    0. A NaN logit makes every count NaN.

    Args:
        logits: `(..., classes)`, or a single logit for each sample, `(samples,)` or `(..., 1)`. A
            single logit stands for the classes 0 and 1.
        labels: Integer classes, `(...)`, or one-hot floats, `(..., classes)`. With a single logit,
            each label is 0 or 1.
        weights: How much each sample counts, such as the mask of a padded batch. It has the shape
            of the samples, `(...)`, or of their leading axes. By default each counts once.
        ignore: A label whose samples do not count.

    Returns:
        A `Tally` of this batch's counts. `np.asarray(tally)` is the matrix, `(classes, classes)`,
            in which row `i` and column `j` counts the samples of class `i` that were predicted as
            `j`. `fnn.evaluate` gives it as an array, and a training history holds it as nested
            lists.

    Raises:
        ShapeError: `labels` or `weights` does not fit `logits`.
        ArgumentError: A label is invalid. Under `jax.jit`, the counts are NaN instead.

    >>> np.asarray(fnn.metrics.confusion_matrix(jnp.array([1.0, 1.0, -1.0]), jnp.array([1, 0, 0])))
    array([[1., 1.],
           [0., 1.]])
    """
    found = read_decisions(logits, labels, weights, ignore)
    truth, chosen = _by_class(found, multilabel=False)
    # A scatter would add one by one, and so stop counting at 2**24.
    weighted = jnp.where(truth, found.weights, 0)
    counts = jnp.matmul(weighted.T, chosen.astype(weighted.dtype), precision="highest")
    return Tally(counts + found.spoilt, _as_they_are)


def _as_they_are(counts: Any) -> Any:
    return counts


def _by_class(found: Decisions, multilabel: bool) -> tuple[jax.Array, jax.Array]:
    """The labels and the decisions, `(samples, classes)`. A single logit stands for two classes."""
    if found.exclusive:
        best = found.logits.argmax(1, keepdims=True)
        return found.truth, best == jnp.arange(found.logits.shape[1])
    _warn_of_probabilities(found)
    truth, chosen = found.truth, found.logits > 0
    if multilabel:
        return truth, chosen
    return jnp.concatenate([~truth, truth], 1), jnp.concatenate([~chosen, chosen], 1)


def _warn_of_probabilities(found: Decisions) -> None:
    """Many logits hardly ever span 0 to 1 without leaving it. Exact zeros are decided rightly."""
    if isinstance(found.logits, jax.core.Tracer):
        return
    values = np.asarray(found.logits)
    values = values[values != 0]
    if values.size >= 20 and 0 < values.min() < 0.25 and 0.75 < values.max() <= 1:
        warnings.warn(
            "these logits look like probabilities, and each one above 0 predicts class 1. Pass "
            "the logits, or probabilities - 0.5.",
            stacklevel=1,
        )


def _scored(
    recall_share: float,
    logits: ArrayLike,
    labels: ArrayLike,
    average: Average,
    multilabel: bool,
    weights: ArrayLike | None,
    ignore: int | None,
) -> Tally:
    if average is not None:
        check_choice("average", average, ["auto", "macro", "micro", "weighted", "binary"])
    binary = average == "binary"
    found = read_decisions(logits, labels, weights, ignore, multilabel=multilabel, binary=binary)
    if binary:
        check_binary(found)
    if average == "auto":
        average = "macro" if found.exclusive or multilabel else "binary"
    truth, chosen = _by_class(found, multilabel)
    kinds = jnp.stack([truth & chosen, truth, chosen])
    counts = jnp.where(kinds, found.weights, 0).sum(1) + found.spoilt
    return Tally(counts, functools.partial(_score, recall_share, average, not multilabel))


def _score(recall_share: float, average: Average, exclusive: bool, counts: Any) -> Any:
    """Precision, recall and F1 each divide the hits by a blend of labels and decisions."""
    hits, labelled, chosen = counts.sum(1, keepdims=True) if average == "micro" else counts
    scores = ratio(hits, recall_share * labelled + (1 - recall_share) * chosen)
    if average is None:
        return scores
    if average in ("binary", "micro"):
        return scores[-1]
    occurs = (labelled + chosen != 0) | (not exclusive)
    shares = labelled if average == "weighted" else occurs
    return ratio((scores * shares).sum(), shares.sum())
