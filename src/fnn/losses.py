"""Losses. Each returns one value per label or element, in at least float32, and averages nothing.

A label out of range raises. Under `jax.jit`, where nothing can raise, its loss is NaN.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn.core.dtypes import widened
from fnn.core.labels import in_range, is_distribution, nan_unless, pair, pick, read_labels

__all__ = ["cross_entropy", "cross_entropy_from_probabilities", "squared_error"]


def squared_error(predictions: ArrayLike, targets: ArrayLike) -> jax.Array:
    """`(predictions - targets) ** 2` per element. `(N, 1)` and `(N,)` pair row by row, as `(N,)`.

    >>> fnn.losses.squared_error(jnp.array([[1.0], [5.0]]), jnp.array([1.0, 2.0]))
    Array([0., 9.], dtype=float32)
    """
    predictions, targets = pair(widened(predictions), targets)
    return jnp.square(predictions - targets)


def cross_entropy(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """Softmax cross-entropy of `logits`, `(..., classes)`. Returns shape `(...)`.

    `labels` are integers of shape `(...)` or `(..., 1)`, or float probabilities, such as one-hot
    rows, of shape `(..., classes)`.

    >>> fnn.losses.cross_entropy(jnp.zeros((1, 2)), jnp.array([1]))
    Array([0.6931472], dtype=float32)
    """
    logits = widened(logits)
    labels = read_labels(logits, labels)
    log_probabilities = jax.nn.log_softmax(logits)
    if labels.shape == logits.shape:
        losses = -(labels * jnp.where(labels == 0, 0, log_probabilities)).sum(-1)
        return nan_unless(is_distribution(labels, "float labels"), losses)
    return nan_unless(in_range(labels, logits.shape[-1]), -pick(log_probabilities, labels))


def cross_entropy_from_probabilities(probabilities: ArrayLike, labels: ArrayLike) -> jax.Array:
    """`cross_entropy` for a model that ends in a softmax. A label of probability 0 costs infinity.

    >>> fnn.losses.cross_entropy_from_probabilities(jnp.array([[0.5, 0.5]]), jnp.array([1]))
    Array([0.6931472], dtype=float32)
    """
    probabilities = widened(probabilities)
    labels = read_labels(probabilities, labels)
    valid = is_distribution(probabilities, "the scores")
    if labels.shape == probabilities.shape:
        losses = -(labels * jnp.log(jnp.where(labels == 0, 1, probabilities))).sum(-1)
        return nan_unless(valid & is_distribution(labels, "float labels"), losses)
    valid &= in_range(labels, probabilities.shape[-1])
    return nan_unless(valid, -jnp.log(pick(probabilities, labels)))
