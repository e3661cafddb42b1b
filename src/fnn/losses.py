"""Losses. Each returns one value per label or element, in at least float32, and averages nothing.

A label out of range raises. Under `jax.jit`, where nothing can raise, its loss is NaN. A loss
that is masked out, as by a weight of zero, adds nothing to the gradient, even if it is NaN.
"""

import functools

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fnn.checks.arguments import check_real
from fnn.checks.containment import contained
from fnn.checks.labels import pair, pick, read_labels, weigh_labels
from fnn.checks.values import in_range, is_distribution, nan_unless, require
from fnn.core.dtypes import widened
from fnn.core.errors import ShapeError
from fnn.core.weighted import NEGLIGIBLE, Weighted

__all__ = [
    "absolute_error",
    "binary_cross_entropy",
    "cross_entropy",
    "cross_entropy_from_probabilities",
    "huber",
    "kl_divergence",
    "squared_error",
    "weighted_cross_entropy",
]


def squared_error(predictions: ArrayLike, targets: ArrayLike) -> jax.Array:
    """`(predictions - targets) ** 2` per element. `(N, 1)` and `(N,)` pair row by row, as `(N,)`.

    >>> fnn.losses.squared_error(jnp.array([[1.0], [5.0]]), jnp.array([1.0, 2.0]))
    Array([0., 9.], dtype=float32)
    """
    return contained(jnp.square, _errors(predictions, targets))


def absolute_error(predictions: ArrayLike, targets: ArrayLike) -> jax.Array:
    """`|predictions - targets|` per element: the L1 loss. Its gradient at 0 is 0.

    >>> fnn.losses.absolute_error(jnp.array([1.0, -5.0]), jnp.zeros(2))
    Array([1., 5.], dtype=float32)
    """
    return contained(lambda errors: errors * jnp.sign(errors), _errors(predictions, targets))


def huber(predictions: ArrayLike, targets: ArrayLike, *, delta: float = 1.0) -> jax.Array:
    """Per element, half the squared error up to an error of `delta`, and linear beyond it.

    >>> fnn.losses.huber(jnp.array([1.0, -5.0]), jnp.zeros(2))
    Array([0.5, 4.5], dtype=float32)
    """
    loss = functools.partial(optax.huber_loss, delta=check_real("delta", delta, 0))
    return contained(loss, _errors(predictions, targets))


def binary_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """Sigmoid cross-entropy per element, from logits. `labels` lie between 0 and 1.

    >>> fnn.losses.binary_cross_entropy(jnp.zeros((1, 1)), jnp.array([1]))
    Array([0.6931472], dtype=float32)
    """

    def loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
        outside = (labels < 0) | (labels > 1)
        valid = require(~outside, labels, "label {:g} is outside the range 0 to 1")
        return nan_unless(valid, optax.sigmoid_binary_cross_entropy(logits, labels))

    return contained(loss, *pair(widened(logits), widened(labels)))


def kl_divergence(logits: ArrayLike, probabilities: ArrayLike) -> jax.Array:
    """`KL(probabilities ‖ softmax(logits))` over the last axis. Log-probabilities are logits too.

    >>> fnn.losses.kl_divergence(jnp.zeros((1, 2)), jnp.array([[1.0, 0.0]]))
    Array([0.6931472], dtype=float32)
    """
    logits, probabilities = widened(logits), widened(probabilities)
    if logits.shape != probabilities.shape:
        raise ShapeError(
            f"logits {logits.shape} and probabilities {probabilities.shape} must match"
        )

    def loss(logits: jax.Array, p: jax.Array) -> jax.Array:
        entropy = -(p * jnp.log(jnp.where(p > 0, p, 1))).sum(-1)
        return _cross_entropy(logits, p, 0) - entropy

    return contained(loss, logits, read_labels(logits, probabilities))


def cross_entropy(
    logits: ArrayLike, labels: ArrayLike, *, label_smoothing: float = 0.0
) -> jax.Array:
    """Softmax cross-entropy of `logits`, `(..., classes)`. Returns shape `(...)`.

    `labels` are integers of shape `(...)` or `(..., 1)`, or float probabilities, such as one-hot
    rows, of shape `(..., classes)`. `label_smoothing` spreads that share over all classes.

    >>> fnn.losses.cross_entropy(jnp.zeros((1, 2)), jnp.array([1]))
    Array([0.6931472], dtype=float32)
    """
    logits, smoothing = widened(logits), check_real("label_smoothing", label_smoothing, 0, 1)
    loss = functools.partial(_cross_entropy, smoothing=smoothing)
    return contained(loss, logits, read_labels(logits, labels))


def _cross_entropy(logits: jax.Array, labels: jax.Array, smoothing: float) -> jax.Array:
    log_probabilities = jax.nn.log_softmax(logits)
    if labels.shape == logits.shape:
        losses = -(labels * jnp.where(labels == 0, 0, log_probabilities)).sum(-1)
        valid = is_distribution(labels, "float labels")
    else:
        losses, valid = -pick(log_probabilities, labels), in_range(labels, logits.shape[-1])
    if smoothing:
        losses = (1 - smoothing) * losses - smoothing * log_probabilities.mean(-1)
    return nan_unless(valid, losses)


def weighted_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    class_weights: ArrayLike | None = None,
    ignore: int | None = None,
    label_smoothing: float = 0.0,
) -> Weighted:
    """`cross_entropy` in which labels count by their class's weight, and `ignore` not at all.

    In an objective, the result is averaged over the labels that count: the real tokens, say.

    >>> logits, labels = jnp.zeros((3, 2)), jnp.array([1, 0, -1])
    >>> fnn.losses.weighted_cross_entropy(logits, labels, ignore=-1).weights
    Array([1., 1., 0.], dtype=float32)
    """
    logits = widened(logits)
    given, (labels, weights) = labels, weigh_labels(logits, labels, class_weights, ignore)
    if class_weights is None or not check_real("label_smoothing", label_smoothing, 0, 1):
        return Weighted(cross_entropy(logits, labels, label_smoothing=label_smoothing), weights)
    # As in PyTorch, each class's share of the smoothing counts by that class's weight.
    shares = jnp.broadcast_to(jnp.asarray(class_weights, logits.dtype), logits.shape)
    spread = label_smoothing * contained(_spread, logits, shares)
    # So a label of a class of weight zero still has a loss, unless it is ignored.
    counted = weigh_labels(logits, given, None, ignore)[1] != 0
    weights = jnp.where((weights == 0) & counted, NEGLIGIBLE, weights)
    own = jnp.where(weights == NEGLIGIBLE, 0, (1 - label_smoothing) * cross_entropy(logits, labels))
    return Weighted(own + spread / jnp.where(weights == 0, 1, weights), weights)


def _spread(logits: jax.Array, shares: jax.Array) -> jax.Array:
    return -(jax.nn.log_softmax(logits) * shares).mean(-1)


def cross_entropy_from_probabilities(probabilities: ArrayLike, labels: ArrayLike) -> jax.Array:
    """`cross_entropy` for a model that ends in a softmax. A label of probability 0 costs infinity.

    >>> fnn.losses.cross_entropy_from_probabilities(jnp.array([[0.5, 0.5]]), jnp.array([1]))
    Array([0.6931472], dtype=float32)
    """
    probabilities = widened(probabilities)
    return contained(_from_probabilities, probabilities, read_labels(probabilities, labels))


def _from_probabilities(probabilities: jax.Array, labels: jax.Array) -> jax.Array:
    valid = is_distribution(probabilities, "the scores")
    if labels.shape == probabilities.shape:
        losses = -(labels * jnp.log(jnp.where(labels == 0, 1, probabilities))).sum(-1)
        return nan_unless(valid & is_distribution(labels, "float labels"), losses)
    valid &= in_range(labels, probabilities.shape[-1])
    return nan_unless(valid, -jnp.log(pick(probabilities, labels)))


def _errors(predictions: ArrayLike, targets: ArrayLike) -> jax.Array:
    predictions, targets = pair(widened(predictions), widened(targets))
    return predictions - targets
