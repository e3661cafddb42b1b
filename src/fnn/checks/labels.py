"""How predictions are paired with targets, and scores with class labels."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn.core.dtypes import to_array
from fnn.core.errors import ShapeError
from fnn.core.paths import describe


def pair(predictions: ArrayLike, targets: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Both in one shape. They may differ by a last axis of size 1, and nothing is broadcast."""
    predictions, targets = to_array(predictions), to_array(targets, "targets")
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
    labels = to_array(labels, "labels")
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


def pick(scores: jax.Array, labels: jax.Array) -> jax.Array:
    """Each row's score for its label. Unlike a gather, this fuses, and so does its gradient."""
    return jnp.where(labels[..., None] == jnp.arange(scores.shape[-1]), scores, 0).sum(-1)
