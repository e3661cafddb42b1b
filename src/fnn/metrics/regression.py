"""Metrics of predicted numbers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn.checks.labels import pair
from fnn.core.dtypes import namespace, widened
from fnn.core.tally import Tally
from fnn.metrics.samples import ratio, spread


def rmse(predictions: ArrayLike, targets: ArrayLike, *, weights: ArrayLike | None = None) -> Tally:
    """Computes the root mean squared error, `sqrt(mean((predictions - targets) ** 2))`.

    With several outputs, each gets its own root mean squared error, and the score is their mean.

    Args:
        predictions: `(samples,)`, or `(..., outputs)`.
        targets: An array of the same shape. For a single output, one of the two may lack the last
            axis, so a number for each step of a sequence is `(batch, time, 1)` in at least one.
        weights: How much each sample counts, such as the mask of a padded batch. It has the shape
            of the leading axes of `targets`, or its whole shape to weight each output apart. An
            output whose weights are all zero is left out of the mean.

    Returns:
        A `Tally` of this batch's sums, which `fnn.fit` and `fnn.evaluate` combine over batches.
            `float(tally)` is the score, which is NaN if no sample counts.

    Raises:
        ShapeError: `targets` or `weights` does not fit `predictions`.

    >>> float(fnn.metrics.rmse(jnp.array([3.0, 3.0]), jnp.array([1.0, 5.0])))
    2.0
    """
    errors, _, weights = _table(predictions, targets, weights)
    return Tally(((weights * errors**2).sum(0), weights.sum(0)), _root_of_mean)


def r2(predictions: ArrayLike, targets: ArrayLike, *, weights: ArrayLike | None = None) -> Tally:
    """Computes R², the share of the targets' variance that the predictions explain.

    It is `1 - sum((predictions - targets) ** 2) / sum((targets - mean(targets)) ** 2)`. With
    several outputs, each gets its own R², and the score is their mean. As in scikit-learn, targets
    that are all equal give 1 if they are predicted exactly, and otherwise 0.

    Args:
        predictions: `(samples,)`, or `(..., outputs)`.
        targets: An array of the same shape. For a single output, one of the two may lack the last
            axis, so a number for each step of a sequence is `(batch, time, 1)` in at least one.
        weights: How much each sample counts, such as the mask of a padded batch. It has the shape
            of the leading axes of `targets`, or its whole shape to weight each output apart. An
            output whose weights are all zero is left out of the mean.

    Returns:
        A `Tally` of this batch's sums, which `fnn.fit` and `fnn.evaluate` combine over batches.
            `float(tally)` is the score, which is NaN if no sample counts.

    Raises:
        ShapeError: `targets` or `weights` does not fit `predictions`.

    >>> float(fnn.metrics.r2(jnp.array([2.0, 4.0]), jnp.array([1.0, 5.0])))
    0.75
    """
    errors, targets, weights = _table(predictions, targets, weights)
    weight = weights.sum(0)
    # From one of the targets, so that equal ones have no spread at all.
    some = jnp.take_along_axis(targets, (weights != 0).argmax(0, keepdims=True), 0)[0]
    pivot = some + ratio((weights * (targets - some)).sum(0), weight)
    sums = _Spread(
        pivots=jnp.ones_like(weight),
        pivot=pivot,
        weight=weight,
        first=(weights * (targets - pivot)).sum(0),
        second=(weights * (targets - pivot) ** 2).sum(0),
        errors=(weights * errors**2).sum(0),
    )
    return Tally(sums, _explained, merge=_around_one_pivot)


class _Spread(NamedTuple):
    """Moments around a pivot, since those around zero lose the variance of large targets.

    `pivots` is 1 unless the arrays were added by hand, which would add the pivots too.
    """

    pivots: Any
    pivot: Any
    weight: Any
    first: Any
    second: Any
    errors: Any


def _around_one_pivot(a: _Spread, b: _Spread) -> _Spread:
    pivot = namespace(a.pivot).where(a.weight >= b.weight, a.pivot, b.pivot)
    first = second = 0
    for part in a, b:
        shift = part.pivot - pivot
        first += part.first + shift * part.weight
        second += part.second + shift * (2 * part.first + shift * part.weight)
    pivots = a.pivots * b.pivots
    return _Spread(pivots, pivot, a.weight + b.weight, first, second, a.errors + b.errors)


def _explained(sums: _Spread) -> Any:
    variation = sums.second - ratio(sums.first**2, sums.weight)
    scores = 1 - ratio(sums.errors, variation, (sums.errors != 0) + 0 * sums.errors)
    scores = namespace(scores).where(sums.pivots == 1, scores, float("nan"))
    return _over_outputs(scores, sums.weight)


def _root_of_mean(sums: Any) -> Any:
    squares, weight = sums
    return _over_outputs(ratio(squares, weight) ** 0.5, weight)


def _over_outputs(scores: Any, weight: Any) -> Any:
    """The mean score of the outputs that count."""
    counted = (weight != 0).astype(scores.dtype)
    return ratio((scores * counted).sum(), counted.sum(), float("nan"))


def _table(
    predictions: ArrayLike, targets: ArrayLike, weights: ArrayLike | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The errors, the targets and their weights, each `(samples, outputs)`."""
    predictions, targets = widened(predictions), widened(targets)
    outputs = targets.shape[-1] if predictions.ndim == targets.ndim > 1 else 1
    predictions, targets = jax.lax.stop_gradient(pair(predictions, targets))
    weights = spread(weights, targets.shape)
    errors, targets = (jnp.where(weights == 0, 0, x) for x in (predictions - targets, targets))
    return errors.reshape(-1, outputs), targets.reshape(-1, outputs), weights.reshape(-1, outputs)
