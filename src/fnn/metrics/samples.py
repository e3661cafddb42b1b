"""Outputs and targets as a table, with a weighted row for each sample."""

from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn.checks.labels import pair, read_labels
from fnn.checks.values import in_range, is_distribution, nan_where, require
from fnn.core.dtypes import namespace, to_array, widened
from fnn.core.errors import ArgumentError, ShapeError

Average: TypeAlias = Literal["auto", "macro", "micro", "weighted", "binary"] | None


class Decisions(NamedTuple):
    """A yes or no for each sample and class. The first three are `(samples, classes)`.

    Attributes:
        exclusive: The logits are a softmax's, and not each a sigmoid's.
        spoilt: NaN if a sample that counts has a NaN logit or a bad label, and else 0.
    """

    logits: jax.Array
    truth: jax.Array
    weights: jax.Array
    exclusive: bool
    spoilt: jax.Array


def read_decisions(
    logits: ArrayLike,
    labels: ArrayLike,
    weights: ArrayLike | None,
    ignore: int | None,
    *,
    multilabel: bool = False,
    binary: bool = False,
) -> Decisions:
    """`binary` allows a single logit for each label in any shape, where that could be classes."""
    logits, labels = jax.lax.stop_gradient((widened(logits), to_array(labels, "labels")))
    one_hot = labels.shape[-1:] == (2,) and jnp.issubdtype(labels.dtype, jnp.floating)
    paired = labels.shape in (logits.shape, (*logits.shape, 1))
    single = paired and (logits.ndim == 1 or (binary and not one_hot))
    if multilabel or single or logits.shape[-1:] == (1,):
        logits, labels = pair(logits, labels)
        classes = logits.shape[-1] if multilabel and logits.ndim > 1 else 1
        weights = _counted(spread(weights, labels.shape), labels, ignore)
        labels = jnp.where(weights == 0, 0, labels)
        valid = require((labels == 0) | (labels == 1), labels, "label {:g} is neither 0 nor 1")
        truth, exclusive = labels == 1, False
    else:
        labels, classes = _class_labels(logits, labels), logits.shape[-1]
        weights = spread(weights, logits.shape[:-1])
        if labels.shape == logits.shape:
            labels = jnp.where(weights[..., None] == 0, 1 / classes, labels)
            valid = is_distribution(labels, "float labels") & ~jnp.isnan(labels).any(-1)
            labels = labels.argmax(-1)
            weights = _counted(weights, labels, ignore)
        else:
            weights = _counted(weights, labels, ignore)
            valid = in_range(jnp.where(weights == 0, 0, labels), classes)
        truth, exclusive = labels[..., None] == jnp.arange(classes), True
        weights = jnp.broadcast_to(weights[..., None], logits.shape)
    logits = jnp.where(weights == 0, 0, logits)
    spoilt = nan_where(~valid.all() | jnp.isnan(logits).any(), logits.dtype)
    logits, truth, weights = (x.reshape(-1, classes) for x in (logits, truth, weights))
    return Decisions(logits, truth, weights, exclusive, spoilt)


def spread(weights: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array:
    """Weights for all of `shape`, from those for its leading axes."""
    weights = jax.lax.stop_gradient(widened(1.0 if weights is None else weights))
    if weights.shape == (*shape, 1):
        return weights[..., 0]
    if weights.shape != shape[: weights.ndim]:
        raise ShapeError(
            f"weights must have the shape {shape}, or that of its leading axes; got {weights.shape}"
        )
    return jax.lax.broadcast_in_dim(weights, shape, tuple(range(weights.ndim)))


def ratio(upper: Any, lower: Any, otherwise: Any = 0.0) -> Any:
    """`upper / lower`, or `otherwise` where that would divide by zero, in NumPy or in JAX."""
    xp = namespace(lower)
    return xp.where(lower == 0, otherwise, upper / xp.where(lower == 0, 1, lower))


def check_binary(decisions: Decisions) -> None:
    if (classes := decisions.logits.shape[1]) > 1 + decisions.exclusive:
        raise ArgumentError(f"average='binary' is for two classes; got {classes} logits")


def _counted(weights: jax.Array, labels: jax.Array, ignore: int | None) -> jax.Array:
    return weights if ignore is None else jnp.where(widened(labels) == ignore, 0, weights)


def _class_labels(logits: jax.Array, labels: jax.Array) -> jax.Array:
    if labels.shape == logits.shape and not jnp.issubdtype(labels.dtype, jnp.floating):
        raise ShapeError(
            f"logits and integer labels both have the shape {logits.shape}. If a sample can have "
            "several classes, pass multilabel=True. If there is one class, flatten both."
        )
    return read_labels(logits, labels)
