"""Perplexity."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn.core.errors import ShapeError
from fnn.core.tally import Tally
from fnn.metrics.samples import read_decisions


def perplexity(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    ignore: int | None = None,
) -> Tally:
    """`exp` of the mean cross-entropy over all tokens. Like a mean, it is NaN if none counts.

    Args:
        logits: `(..., classes)`.
        labels: Integers, `(...)`, or probabilities, `(..., classes)`.
        weights: How much each token counts: the mask of a padded batch, say.
        ignore: A label whose tokens do not count.

    >>> print(f"{fnn.metrics.perplexity(jnp.zeros((2, 5, 8)), jnp.ones((2, 5), int)):.3f}")
    8.000
    """
    found = read_decisions(logits, labels, weights, ignore)
    if not found.exclusive:
        raise ShapeError(f"expected logits of two or more classes; got shape {jnp.shape(logits)}")
    soft = jnp.shape(labels) == jnp.shape(logits)
    shares = jnp.reshape(labels, found.truth.shape) if soft else found.truth
    counted = (shares != 0) & (found.weights != 0)
    losses = -jnp.where(counted, shares * jax.nn.log_softmax(found.logits), 0).sum(1)
    weights = found.weights[:, 0]
    return Tally(((losses * weights).sum() + found.spoilt, weights.sum()), _exp_of_mean)


def _exp_of_mean(sums: Any) -> Any:
    total, weight = sums
    return total.__array_namespace__().exp(total / weight)
