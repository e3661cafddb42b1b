"""Accuracy, which like a loss is one value for each label."""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn.checks.arguments import check_int
from fnn.checks.labels import pick, read_labels, weigh_labels
from fnn.checks.values import in_range, is_distribution, nan_unless
from fnn.core.dtypes import widened
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.weighted import Weighted


def accuracy(scores: ArrayLike, labels: ArrayLike, *, k: int = 1) -> jax.Array:
    """Tells for each label whether it is among the `k` classes with the highest scores.

    Ties go to the lower class, as in `argmax`. There must be a score for each of at least two
    classes, so the single logit of a binary classifier will not do. For that, write
    `(logits.reshape(labels.shape) > 0) == labels`. Unlike in `f1`, scores of one axis are always
    one sample's classes, and float labels beside them that sum to 1 are its one-hot row.

    Args:
        scores: Logits or probabilities, `(..., classes)`.
        labels: Integer classes, `(...)` or `(..., 1)`. They may also be float probabilities, such
            as one-hot rows, `(..., classes)`, in which case the most probable class is the label.
        k: How many of the highest scores count as a hit. 5 gives top-5 accuracy.

    Returns:
        1.0 for each hit and 0.0 for each miss, `(...)`, whose mean is the accuracy. A row with a
            NaN score gives NaN.

    Raises:
        ShapeError: There are fewer than two classes, or `labels` has the wrong shape or type.
        ArgumentError: `k` is not an integer from 1 to `classes`. It is also raised if an integer
            label is out of range or a row of float labels is not a distribution, except that under
            `jax.jit` that label gives NaN instead.

    >>> fnn.metrics.accuracy(jnp.array([[0.1, 0.9], [0.5, 0.5]]), jnp.array([1, 1]))
    Array([1., 0.], dtype=float32)
    """
    scores = widened(scores)
    with _binary_hint(scores):
        labels, classes = read_labels(scores, labels), scores.shape[-1]
    if check_int("k", k) > classes:
        raise ArgumentError(f"k is {k}, but there are only {classes} classes")
    if labels.shape == scores.shape:
        with _binary_hint(scores):
            valid = is_distribution(labels, "float labels") & ~jnp.isnan(labels).any(-1)
        labels = labels.argmax(-1)
    else:
        valid = in_range(labels, classes)
    own = pick(scores, labels)[..., None]
    ahead = (scores > own) | ((scores == own) & (jnp.arange(classes) < labels[..., None]))
    hits = (ahead.sum(-1) < k).astype(jnp.float32)
    return nan_unless(valid & ~jnp.isnan(scores).any(-1), hits)


def weighted_accuracy(
    scores: ArrayLike,
    labels: ArrayLike,
    *,
    k: int = 1,
    class_weights: ArrayLike | None = None,
    ignore: int | None = None,
) -> Weighted:
    """Computes `accuracy`, with weights for the classes or a label to ignore.

    The labels count as they do in `fnn.losses.weighted_cross_entropy`.

    Args:
        scores: Logits or probabilities, `(..., classes)`.
        labels: Integer classes, `(...)` or `(..., 1)`.
        k: How many of the highest scores count as a hit. Ties go to the lower class.
        class_weights: How much a label of each class counts, `(classes,)`. By default each counts
            once.
        ignore: A label that does not count at all, such as that of padding. It need not be a valid
            class.

    Returns:
        An `fnn.Weighted` whose `values`, 1.0 for a hit and 0.0 for a miss, and `weights` are each
            `(...)`. The training loop reports `sum(values * weights) / sum(weights)`.

    Raises:
        ShapeError: There are fewer than two classes, `labels` are not integers of the right shape,
            or `class_weights` is not `(classes,)`.
        ArgumentError: `k` is not an integer from 1 to `classes`. It is also raised if a label other
            than `ignore` is out of range, except that under `jax.jit` it gives NaN instead.

    >>> fnn.metrics.weighted_accuracy(jnp.eye(2), jnp.array([0, -1]), ignore=-1).weights
    Array([1., 0.], dtype=float32)
    """
    with _binary_hint(scores := widened(scores)):
        labels, weights = weigh_labels(scores, labels, class_weights, ignore)
    return Weighted(accuracy(scores, labels, k=k), weights)


@contextlib.contextmanager
def _binary_hint(scores: jax.Array) -> Iterator[None]:
    """Add the fix to an error about scores that may be a single logit for each sample."""
    try:
        yield
    except (ArgumentError, ShapeError) as error:
        if scores.ndim == 1 or scores.shape[-1:] == (1,):
            error.args = (
                f"{error.args[0]}. With a single logit for each sample, the accuracy is "
                "(logits.reshape(labels.shape) > 0) == labels.",
            )
        raise
