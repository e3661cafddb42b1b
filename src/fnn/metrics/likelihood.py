"""Perplexity."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn.core.dtypes import namespace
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
    """Computes perplexity, the exponential of the mean cross-entropy over all tokens.

    Args:
        logits: Unnormalized scores, `(..., classes)`.
        labels: Integer classes, `(...)`, or float probabilities, `(..., classes)`.
        weights: How much each token counts, such as the mask of a padded batch. It has the shape of
            the tokens, `(...)`, or of their leading axes. By default each counts once.
        ignore: A label whose tokens do not count.

    Returns:
        A `Tally` of this batch's sums, which `fnn.fit` and `fnn.evaluate` add up over batches.
            `float(tally)` is the perplexity, which is NaN if no token counts.

    Raises:
        ShapeError: There are fewer than two classes, or `labels` or `weights` does not fit
            `logits`.
        ArgumentError: An integer label is out of range, or a row of float labels is not a
            distribution. Under `jax.jit`, the result is NaN instead.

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
    return namespace(total).exp(total / weight)
