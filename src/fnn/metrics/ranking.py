"""The area under the ROC curve, from histograms of the scores.

A positive and a negative sample in different bins are ranked exactly. Within a bin, each side is
taken to be normal, with the mean and the variance that it has there. That is exact for a single
pair and for true ties.
"""

import functools
import math
import warnings
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fnn.checks.arguments import check_choice, check_int
from fnn.core.dtypes import namespace
from fnn.core.errors import ArgumentError
from fnn.core.tally import Tally
from fnn.metrics import histograms
from fnn.metrics.samples import Decisions, check_binary, ratio, read_decisions

_MAX_BINS = 2**21  # of all classes together
# The variance within a bin that rounding can make, in squared widths of a bin.
_NOISE = 1e-8
# If more of the pairs than this share a bin, and are no ties, the area may be 1e-3 off.
_CROWDED = 0.15
_TINY = 1e-6  # near 0, the histograms tell scores apart to 2e-9


def auc(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    average: Literal["macro", "weighted", "binary"] | None = "macro",
    multilabel: bool = False,
    weights: ArrayLike | None = None,
    ignore: int | None = None,
    bins: int | None = None,
) -> Tally:
    """Estimates the area under the ROC curve, from histograms of the scores.

    The area is the chance that a random sample of a class scores higher than a random sample
    outside it. Each class is ranked against the rest by its softmax probability, as with
    scikit-learn's `multi_class="ovr"`.

    A class that has no samples, or all of them, scores 0.5 and is left out of the average. If no
    class is left, the average is 0.5. A NaN logit makes the result NaN.

    Args:
        logits: `(..., classes)`, or a single logit for each sample, `(samples,)` or `(..., 1)`. A
            single logit stands for the classes 0 and 1.
        labels: Integer classes, `(...)`, or one-hot floats, `(..., classes)`. With a single logit,
            each label is 0 or 1.
        average: How the scores of the classes are combined. "macro" takes their mean, and
            "weighted" weights each class by its number of labels. "binary" is for two classes only.
            None keeps the score of each class.
        multilabel: Treat each logit as the score of a separate yes-or-no question. `labels` then
            has the shape of `logits`, and holds 0 or 1.
        weights: How much each sample counts, such as the mask of a padded batch. It has the shape
            of the samples, `(...)`, or of their leading axes. By default each counts once.
        ignore: A label whose samples do not count.
        bins: The number of bins in each class's histogram, which adapts to the range of that
            class's log-odds, up to `±2**24`. By default the classes share 2,560 bins, and each has
            at least 256. The result is then within 1e-3 of the exact area or, in a small class,
            within the effect of one or two pairs of samples. If outliers leave too few bins for the
            other scores, a warning says so.

    Returns:
        A `Tally` of this batch's histograms, which `fnn.fit` and `fnn.evaluate` merge over batches.
            `float(tally)` is the area. With `average=None`, `np.asarray(tally)` gives the areas,
            `(classes,)`, or `(1,)` for a single logit, whose two classes have the same area.

    Raises:
        ShapeError: `labels` or `weights` does not fit `logits`.
        ArgumentError: `average` is unknown, or is "binary" with more than two classes; or `bins` is
            below 2, or the classes have more than `2**21` bins in all. It is also raised if a label
            is invalid, except that under `jax.jit` the result is NaN instead.

    >>> scores, labels = jnp.array([-2.0, 0.5, 0.0, 3.0]), jnp.array([0, 0, 1, 1])
    >>> float(fnn.metrics.auc(scores, labels))
    0.75
    """
    if average is not None:
        check_choice("average", average, ["macro", "weighted", "binary"])
    binary = average == "binary"
    found = read_decisions(logits, labels, weights, ignore, multilabel=multilabel, binary=binary)
    if binary:
        check_binary(found)
    classes = found.logits.shape[1]
    if bins is None:
        bins = max(2560 // classes, 256)
    if classes * check_int("bins", bins, 2) > _MAX_BINS:
        raise ArgumentError(
            f"{classes} classes of {bins} bins are more than the limit of {_MAX_BINS} bins in all"
        )
    sums = histograms.count(_log_odds(found), found.truth, found.weights, bins)
    sums = sums._replace(soundness=1 + found.spoilt)
    return Tally(sums, functools.partial(_area, average), merge=histograms.merge)


def _log_odds(found: Decisions) -> jax.Array:
    """Of each class against the mean of the rest, so that an undecided model gives 0."""
    if not found.exclusive:
        return found.logits
    limit = jnp.finfo(found.logits.dtype).max / 4  # type: ignore[no-untyped-call]
    logits, classes = found.logits.clip(-limit, limit), found.logits.shape[1]
    first = logits.argmax(1, keepdims=True) == jnp.arange(classes)
    best = logits.max(1, keepdims=True)
    second = jnp.where(first, -limit, logits).max(1, keepdims=True)
    # The rest of the best class is summed apart, since taking it from the total would leave noise.
    rest_of_best = jnp.exp(jnp.where(first, -limit, logits - second)).sum(1, keepdims=True)
    shares = jnp.exp(logits - best)
    rest = jnp.where(first, rest_of_best, shares.sum(1, keepdims=True) - shares)
    return logits - jnp.where(first, second, best) - jnp.log(rest / (classes - 1))


def _area(average: str | None, sums: histograms.Histograms) -> Any:
    xp = namespace(sums.moments)
    counts, distances, squares = sums.moments
    means = ratio(distances, counts)
    variances = xp.maximum(ratio(squares, counts) - means**2, 0).sum(0)
    gaps = (means[1] - means[0]) / xp.sqrt(variances + _NOISE)
    within = (1 + xp.tanh(gaps * (0.7979 + 0.0357 * gaps * gaps))) / 2  # the normal distribution
    negatives, positives = counts
    outranked = xp.cumsum(negatives, 1) - negatives * (1 - within)
    pairs = positives.sum(1) * negatives.sum(1)
    if xp is np:
        untied = (variances > 100 * _NOISE) | (abs(means[1] - means[0]) > 100 * _NOISE)
        _warn_if_rough(ratio((positives * negatives * untied).sum(1), pairs), sums.bounds)
    spoilt = xp.where(sums.soundness == 1, 0, math.nan)
    areas = ratio((positives * outranked).sum(1), pairs, 0.5) + spoilt
    if average is None:
        return areas
    shares = (pairs != 0) * (positives.sum(1) if average == "weighted" else 1)
    return ratio((areas * shares).sum(), shares.sum(), 0.5) + spoilt


def _warn_if_rough(crowded: Any, bounds: Any) -> None:
    if ((bounds[0] < bounds[1]) & (abs(bounds).max(0) < _TINY)).any():
        warnings.warn(f"the AUC is rough, since all scores are within {_TINY} of 0", stacklevel=1)
    elif crowded.mean() > _CROWDED:
        warnings.warn(
            "the AUC is rough, since many scores lie close together and others far from them; "
            "give fnn.metrics.auc more bins",
            stacklevel=1,
        )
