"""Loss functions.

Each returns one value for each label or element, in at least float32, as PyTorch's losses do with
`reduction="none"`. The training loop takes the mean. In a loop of your own, call `.mean()`.

A label out of range raises `ArgumentError`. Under `jax.jit` the values are not known in time to
raise, so that label's loss is NaN instead. A loss that is masked out, for example by a weight of
zero, adds nothing to the gradient, even if it is NaN.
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
    """Computes `(predictions - targets) ** 2`, as PyTorch's `mse_loss` does.

    Args:
        predictions: An array of any shape.
        targets: An array of the same shape. Either array may have an extra last axis of size 1, so
            `(N, 1)` and `(N,)` are paired row by row. Nothing is broadcast.

    Returns:
        The loss of each element, in the shape that the two arrays share, so `(N, 1)` and `(N,)`
            give `(N,)`. Unlike in PyTorch, the losses are not averaged.

    Raises:
        ShapeError: The shapes differ by more than a last axis of size 1.

    >>> fnn.losses.squared_error(jnp.array([[1.0], [5.0]]), jnp.array([1.0, 2.0]))
    Array([0., 9.], dtype=float32)
    """
    return contained(jnp.square, _errors(predictions, targets))


def absolute_error(predictions: ArrayLike, targets: ArrayLike) -> jax.Array:
    """Computes `abs(predictions - targets)`, as PyTorch's `l1_loss` does.

    The gradient at an error of 0 is 0.

    Args:
        predictions: An array of any shape.
        targets: An array of the same shape. Either array may have an extra last axis of size 1, so
            `(N, 1)` and `(N,)` are paired row by row. Nothing is broadcast.

    Returns:
        The loss of each element, in the shape that the two arrays share, so `(N, 1)` and `(N,)`
            give `(N,)`. Unlike in PyTorch, the losses are not averaged.

    Raises:
        ShapeError: The shapes differ by more than a last axis of size 1.

    >>> fnn.losses.absolute_error(jnp.array([1.0, -5.0]), jnp.zeros(2))
    Array([1., 5.], dtype=float32)
    """
    return contained(lambda errors: errors * jnp.sign(errors), _errors(predictions, targets))


def huber(predictions: ArrayLike, targets: ArrayLike, *, delta: float = 1.0) -> jax.Array:
    """Computes the Huber loss, which is quadratic for small errors and linear for large ones.

    For an absolute error `e`, the loss is `e ** 2 / 2` up to `delta`, and `delta * (e - delta / 2)`
    beyond it, as in PyTorch's `huber_loss`.

    Args:
        predictions: An array of any shape.
        targets: An array of the same shape. Either array may have an extra last axis of size 1, so
            `(N, 1)` and `(N,)` are paired row by row. Nothing is broadcast.
        delta: The absolute error at which the loss becomes linear.

    Returns:
        The loss of each element, in the shape that the two arrays share, so `(N, 1)` and `(N,)`
            give `(N,)`. Unlike in PyTorch, the losses are not averaged.

    Raises:
        ShapeError: The shapes differ by more than a last axis of size 1.
        ArgumentError: `delta` is negative.

    >>> fnn.losses.huber(jnp.array([1.0, -5.0]), jnp.zeros(2))
    Array([0.5, 4.5], dtype=float32)
    """
    loss = functools.partial(optax.huber_loss, delta=check_real("delta", delta, 0))
    return contained(loss, _errors(predictions, targets))


def binary_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """Computes the cross-entropy of a yes-or-no prediction from its logit.

    With `p = sigmoid(logits)`, the loss is `-labels * log(p) - (1 - labels) * log(1 - p)`. This is
    PyTorch's `binary_cross_entropy_with_logits`. PyTorch's `binary_cross_entropy` takes
    probabilities instead.

    Args:
        logits: Scores before the sigmoid, in any shape.
        labels: Values from 0 to 1, in the same shape. Either array may have an extra last axis of
            size 1. Nothing is broadcast.

    Returns:
        The loss of each element, in the shape that the two arrays share, so `(N, 1)` and `(N,)`
            give `(N,)`. Unlike in PyTorch, the losses are not averaged.

    Raises:
        ShapeError: The shapes differ by more than a last axis of size 1.
        ArgumentError: A label is below 0 or above 1. Under `jax.jit`, its loss is NaN instead.

    >>> fnn.losses.binary_cross_entropy(jnp.zeros((1, 1)), jnp.array([1]))
    Array([0.6931472], dtype=float32)
    """

    def loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
        outside = (labels < 0) | (labels > 1)
        valid = require(~outside, labels, "label {:g} is outside the range 0 to 1")
        return nan_unless(valid, optax.sigmoid_binary_cross_entropy(logits, labels))

    return contained(loss, *pair(widened(logits), widened(labels)))


def kl_divergence(logits: ArrayLike, probabilities: ArrayLike) -> jax.Array:
    """Computes the Kullback-Leibler divergence `KL(probabilities ‖ softmax(logits))`.

    With `p = probabilities`, it is the sum of `p * (log(p) - log_softmax(logits))` over the last
    axis. A class of probability 0 adds nothing. The mean of the result over a batch of rows is
    PyTorch's `kl_div` with `reduction="batchmean"`.

    Args:
        logits: The model's scores, `(..., classes)`. Log-probabilities work too.
        probabilities: The target distribution, in the same shape.

    Returns:
        The divergence of each row, `(...)`.

    Raises:
        ShapeError: The shapes differ, or there are fewer than two classes.
        ArgumentError: A row of `probabilities` has a negative value or does not sum to 1. Under
            `jax.jit`, its loss is NaN instead.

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
    """Computes the softmax cross-entropy, `-log_softmax(logits)[label]`.

    No label is ignored, not even PyTorch's -100. To ignore a label or to weight the classes, use
    `weighted_cross_entropy`.

    Args:
        logits: Unnormalized scores, `(..., classes)`. The classes are on the last axis, whereas
            PyTorch has them on the second.
        labels: Integer classes, `(...)` or `(..., 1)`. They may also be float probabilities, such
            as one-hot rows, `(..., classes)`.
        label_smoothing: The share of each label's probability that is spread evenly over all the
            classes, from 0 to 1.

    Returns:
        The loss of each label, `(...)`. Unlike in PyTorch, the losses are not averaged.

    Raises:
        ShapeError: There are fewer than two classes, or `labels` has the wrong shape or type.
        ArgumentError: `label_smoothing` is outside 0 to 1. It is also raised if an integer label is
            out of range or a row of float labels is not a distribution, except that under `jax.jit`
            that label's loss is NaN instead.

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
    """Computes the softmax cross-entropy, with weights for the classes or a label to ignore.

    This is PyTorch's `cross_entropy` with `weight` and `ignore_index`. When an objective returns
    the result, the training loop takes its weighted mean. That averages over the real tokens of a
    padded batch, for example.

    Args:
        logits: Unnormalized scores, `(..., classes)`. The classes are on the last axis, whereas
            PyTorch has them on the second.
        labels: Integer classes, `(...)` or `(..., 1)`.
        class_weights: How much a label of each class counts, `(classes,)`. By default each counts
            once.
        ignore: A label that does not count at all, such as that of padding. It need not be a valid
            class. By default none is ignored, whereas PyTorch ignores -100.
        label_smoothing: The share of each label's probability that is spread evenly over all the
            classes, from 0 to 1. As in PyTorch, each class's part of it counts by that class's
            weight.

    Returns:
        An `fnn.Weighted` whose `values` and `weights` are each `(...)`. The mean loss is
            `sum(values * weights) / sum(weights)`. Use the values only with their weights, since an
            ignored label's value is not zero, and smoothing with class weights rescales the values.

    Raises:
        ShapeError: There are fewer than two classes, `labels` are not integers of the right shape,
            or `class_weights` is not `(classes,)`.
        ArgumentError: `label_smoothing` is outside 0 to 1. It is also raised if a label other than
            `ignore` is out of range, except that under `jax.jit` its loss is NaN instead.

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
    """Computes the cross-entropy `-log(probabilities[label])`, for a model that ends in a softmax.

    Nothing is clipped, so a label of probability 0 has an infinite loss. Where the model can give
    logits, `cross_entropy` avoids that risk.

    Args:
        probabilities: `(..., classes)`, with rows that sum to 1.
        labels: Integer classes, `(...)` or `(..., 1)`. They may also be float probabilities, such
            as one-hot rows, `(..., classes)`.

    Returns:
        The loss of each label, `(...)`. Unlike in PyTorch, the losses are not averaged.

    Raises:
        ShapeError: There are fewer than two classes, or `labels` has the wrong shape or type.
        ArgumentError: An integer label is out of range, or a row of `probabilities` or of float
            labels is not a distribution. Under `jax.jit`, that loss is NaN instead.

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
