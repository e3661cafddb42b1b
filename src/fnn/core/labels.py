"""How predictions are paired with targets, and scores with class labels."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.paths import describe


def pair(predictions: ArrayLike, targets: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Both in one shape. They may differ by a last axis of size 1, and nothing is broadcast."""
    predictions, targets = jnp.asarray(predictions), jnp.asarray(targets)
    if predictions.shape == (*targets.shape, 1):
        return predictions[..., 0], targets
    if targets.shape == (*predictions.shape, 1):
        return predictions, targets[..., 0]
    if predictions.shape != targets.shape:
        raise ShapeError(
            f"predictions of shape {predictions.shape} do not pair with targets of {targets.shape}"
        )
    return predictions, targets


def read_labels(scores: jax.Array, labels: ArrayLike) -> jax.Array:
    """Integer labels of shape `scores.shape[:-1]`, or float probabilities shaped like `scores`."""
    labels = jnp.asarray(labels)
    if scores.ndim == 0 or scores.shape[-1] < 2:
        raise ShapeError(
            f"expected a score for each of two or more classes on the last axis; got {scores.shape}"
        )
    rows = scores.shape[:-1]
    if jnp.issubdtype(labels.dtype, jnp.floating):
        if labels.shape == scores.shape:
            return labels
    elif labels.shape in (rows, (*rows, 1)):
        return labels.reshape(rows).astype(jnp.promote_types(labels.dtype, jnp.int32))
    raise ShapeError(
        f"scores of shape {scores.shape} need integer labels of shape {rows}, or one-hot floats of "
        f"shape {scores.shape}; got {describe(labels)}"
    )


def in_range(indices: jax.Array, count: int, noun: str = "label") -> jax.Array:
    """Where `0 <= indices < count`."""
    indices = indices.astype(jnp.promote_types(indices.dtype, jnp.int32))  # or `count` may wrap
    valid = (indices >= 0) & (indices < count)
    return require(valid, indices, f"{noun} {{}} is outside the range 0 to {count - 1}")


def weigh_labels(
    scores: jax.Array, labels: ArrayLike, class_weights: ArrayLike | None, ignore: int | None
) -> tuple[jax.Array, jax.Array]:
    """Integer labels, with 0 in place of the ignored one, and how much each of them counts."""
    labels, classes = read_labels(scores, labels), scores.shape[-1]
    if labels.shape == scores.shape:
        raise ShapeError(f"class weights and ignoring need integer labels; got {describe(labels)}")
    counted = jnp.ones(labels.shape, bool) if ignore is None else labels != ignore
    labels = jnp.where(counted, labels, 0)
    if class_weights is None:
        return labels, counted.astype(scores.dtype)
    class_weights = jnp.asarray(class_weights, scores.dtype)
    if class_weights.shape != (classes,):
        raise ShapeError(f"expected {classes} class weights; got shape {class_weights.shape}")
    # A label out of range keeps a weight, so that its NaN shows.
    weights = class_weights.at[labels].get(mode="fill", fill_value=1, wrap_negative_indices=False)
    return labels, jnp.where(counted, weights, 0)


def is_distribution(rows: jax.Array, noun: str) -> jax.Array:
    """Where the last axis holds probabilities, give or take half-precision rounding."""
    low, total = rows.min(-1), rows.sum(-1)
    positive = require(~(low < 0), low, f"{noun} must be probabilities, but one is {{:g}}")
    summing = ~(abs(total - 1) > 0.02)
    return positive & require(summing, total, f"{noun} must sum to 1, but one row gives {{:g}}")


def require(valid: jax.Array, values: jax.Array, message: str) -> jax.Array:
    """Raise about the first invalid value. While tracing, leave the caller to put NaN there."""
    if not isinstance(valid, jax.core.Tracer) and not np.all(valid):
        value = np.asarray(jax.lax.stop_gradient(values))[~np.asarray(valid)][0]
        raise ArgumentError(message.format(value))
    return valid


def nan_unless(valid: jax.Array, values: jax.Array) -> jax.Array:
    """`values`, with NaN in place of the invalid ones and of their gradients."""
    # The product alone is not enough: XLA turns one with a converted boolean into a select.
    poison = jnp.where(valid, 0, jnp.nan).astype(values.dtype)
    return values * (1 + poison) + poison


def pick(scores: jax.Array, labels: jax.Array) -> jax.Array:
    """Each row's score for its label. Unlike a gather, this fuses, and so does its gradient."""
    return jnp.where(labels[..., None] == jnp.arange(scores.shape[-1]), scores, 0).sum(-1)
