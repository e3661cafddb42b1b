"""Metrics that count a classifier's decisions."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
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
    """The harmonic mean of precision and recall, as scikit-learn computes it.

    The decision is the class of the highest logit or, of a single logit, whether it is above 0. A
    class scores 0 where its formula would divide by zero. One that is neither among the labels nor
    among the decisions is left out of the macro average, unless `multilabel`. A NaN logit, or a
    label out of range under `jax.jit`, makes the result NaN.

    Args:
        logits: `(..., classes)`, or a single logit for each sample, `(samples,)` or `(..., 1)`.
        labels: Integers, `(...)`, or one-hot floats. For a single logit, 0 or 1.
        average: "macro" is the mean over the classes, and "weighted" weights that by their labels.
            "micro" pools the counts. "binary" is the score of class 1 of two. None gives an array
            with the score of each class. "auto" is "binary" for a single logit, and else "macro".
        multilabel: Each logit is a decision of its own, and `labels` has a 0 or 1 for each.
        weights: How much each sample counts: the mask of a padded batch, say.
        ignore: A label whose samples do not count.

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
    """The share of the decisions for a class that are right. It is 0 for a class never chosen.

    The arguments, and the average over classes, are those of `f1`.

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
    """The share of the samples of a class that are found. It is 0 for a class without any.

    The arguments, and the average over classes, are those of `f1`.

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
    """`(classes, classes)`: in row `i` and column `j`, the samples of class `i` taken for `j`.

    `evaluate` gives it as an array, and a history holds it as nested lists.

    Args:
        logits: `(..., classes)`, or a single logit for each sample, which stands for two classes.
        labels: Integers, `(...)`, or one-hot floats. For a single logit, 0 or 1.
        weights: How much each sample counts: the mask of a padded batch, say.
        ignore: A label whose samples do not count.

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
    truth, chosen = found.truth, found.logits > 0
    if multilabel:
        return truth, chosen
    return jnp.concatenate([~truth, truth], 1), jnp.concatenate([~chosen, chosen], 1)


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
