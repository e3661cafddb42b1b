"""Accuracy, which like a loss is one value for each label."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn.checks.arguments import check_int
from fnn.checks.labels import pick, read_labels, weigh_labels
from fnn.checks.values import in_range, is_distribution, nan_unless
from fnn.core.dtypes import widened
from fnn.core.errors import ArgumentError
from fnn.core.weighted import Weighted


def accuracy(scores: ArrayLike, labels: ArrayLike, *, k: int = 1) -> jax.Array:
    """1.0 where the label is among the `k` highest of `scores`, `(..., classes)`, and else 0.0.

    Labels are as in `fnn.losses.cross_entropy`. Ties go to the lower class, as in `argmax`. A row
    with a NaN score gives NaN.

    >>> fnn.metrics.accuracy(jnp.array([[0.1, 0.9], [0.5, 0.5]]), jnp.array([1, 1]))
    Array([1., 0.], dtype=float32)
    """
    scores = widened(scores)
    labels, classes = read_labels(scores, labels), scores.shape[-1]
    if check_int("k", k) > classes:
        raise ArgumentError(f"k is {k}, but there are only {classes} classes")
    if labels.shape == scores.shape:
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
    """`accuracy`, with labels that count as in `fnn.losses.weighted_cross_entropy`.

    >>> fnn.metrics.weighted_accuracy(jnp.eye(2), jnp.array([0, -1]), ignore=-1).weights
    Array([1., 0.], dtype=float32)
    """
    labels, weights = weigh_labels(widened(scores), labels, class_weights, ignore)
    return Weighted(accuracy(scores, labels, k=k), weights)
