"""Histograms of scores that narrow to where the scores are, and merge exactly.

Each score has an integer key, which grows evenly near zero and by the logarithm further out. At
level `n`, a bin holds `2**n` keys. A class has the lowest level at which its keys fit in the bins,
so merging gives the histogram that all the scores would have had at once.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnn.core.dtypes import namespace

_EVEN, _LARGEST = np.float32(2**-6), np.float32(2**24)
_LEVELS = np.arange(31, dtype=np.int32)


class Histograms(NamedTuple):
    """Of the negative and the positive samples of each class.

    Attributes:
        moments: `(3, 2, classes, bins)`: the weights, and their products with the first two powers
            of the distance from the middle of the bin, in widths.
        bounds: `(2, classes)`: the least and the greatest score.
        soundness: 1, unless a score was NaN or the arrays were added by hand.
    """

    moments: Any
    bounds: Any
    soundness: Any


def count(scores: jax.Array, truth: jax.Array, weights: jax.Array, bins: int) -> Histograms:
    """All three arrays are `(samples, classes)`."""
    scores, classes = scores.clip(-_LARGEST, _LARGEST).astype(jnp.float32), scores.shape[1]
    least = scores.min(0, where=weights != 0, initial=_LARGEST)
    bounds = jnp.stack([least, scores.max(0, where=weights != 0, initial=-_LARGEST)])
    keys, (first, level) = _key(scores), _grid(bounds, bins)
    index = ((keys >> level) - first).clip(0, bins - 1)
    offsets, places = _middle_within(keys, level), (jnp.arange(classes), index)
    # Summed from a score of the same bin, since rounding in a long sum would tell ties apart.
    pivots = jnp.full((classes, bins), -0.5).at[places].max(jnp.where(weights == 0, -0.5, offsets))
    powers = jnp.stack([weights * (offsets - pivots[places]) ** power for power in range(3)])
    moments = jnp.zeros((3, 2, classes, bins), powers.dtype)
    moments = moments.at[:, jnp.int32(truth), *places].add(powers)
    return Histograms(jnp.stack(_moved(moments, 1, pivots)), bounds, jnp.ones(()))


def merge(a: Histograms, b: Histograms) -> Histograms:
    return _joined(a, jax.tree.map(lambda x: x[None], b))


def merge_stack(total: Histograms, stack: Histograms) -> Histograms:
    """The bits of `merge` with each of `stack` in turn, in NumPy and ten times as fast."""
    least, greatest = np.array([total.bounds, *stack.bounds]).swapaxes(0, 1)
    so_far = np.stack([np.minimum.accumulate(least), np.maximum.accumulate(greatest)], 1)
    _, levels = _grid(so_far[1:], total.moments.shape[-1])
    changes = np.flatnonzero(np.diff(levels, axis=0).any(1)) + 1
    for start, stop in itertools.pairwise([0, *changes, len(levels)]):
        total = _joined(total, Histograms(*(x[start:stop] for x in stack)))
    return total


def _joined(total: Histograms, stack: Histograms) -> Histograms:
    xp = namespace(total.moments)
    every = xp.concatenate([total.bounds[None], stack.bounds])
    bounds = xp.stack([every[:, 0].min(0), every[:, 1].max(0)])
    moments = _add(xp.zeros_like(total.moments), bounds, total.moments[None], every[:1])
    moments = _add(moments, bounds, stack.moments, stack.bounds)
    return Histograms(moments, bounds, total.soundness * stack.soundness.prod())


def _key(scores: Any) -> Any:
    """The bits of positive floats rise with their values."""
    bits = (abs(scores).astype(np.float32) + _EVEN).view(np.int32) - _EVEN.view(np.int32)
    return namespace(scores).where(scores < 0, -bits, bits)


def _grid(bounds: Any, bins: int) -> tuple[Any, Any]:
    """Each class's first bin, and its level."""
    keys = _key(bounds)
    least, greatest = keys[..., 0, :], keys[..., 1, :]
    spans = (greatest[..., None] >> _LEVELS) - (least[..., None] >> _LEVELS)
    level = (spans >= bins).sum(-1, dtype=np.int32)
    return least >> level, level


def _middle_within(index: Any, rise: Any) -> Any:
    """Where a bin's middle lies in the bin `rise` levels higher, in widths from its middle."""
    parts = 1 << rise
    return ((index & (parts - 1)) + 0.5) / parts - 0.5


def _moved(moments: Any, scale: Any, shift: Any) -> list[Any]:
    """The moments after each distance has become `distance * scale + shift`."""
    weights, distances, squares = moments
    scaled = distances * scale
    shifted = scaled + shift * weights
    return [weights, shifted, squares * scale**2 + shift * (scaled + shifted)]


def _add(total: Any, bounds: Any, stack: Any, stack_bounds: Any) -> Any:
    """Add a stack of moments to `total`. NumPy does that in place, and passes over empty bins."""
    xp, (classes, bins) = namespace(total), total.shape[2:]
    (first, level), (own_first, own_level) = _grid(bounds, bins), _grid(stack_bounds, bins)
    starts = xp.arange(2 * classes, dtype=np.int32).reshape(2, classes) * bins - first
    # A line is the bins of one side of one class in one histogram of the stack.
    lines = xp.broadcast_arrays(starts, own_first[:, None], (level - own_level)[:, None])
    sums, size = total.reshape(3, -1), total.size // 3
    used = np.flatnonzero(stack[:, 0] != 0) if xp is np else jnp.arange(len(stack) * size)
    weights_at = used + used // size * (2 * size)
    moments = [stack.take(weights_at + power * size) for power in range(3)]
    line = used // bins
    start, own_first, rise = (x.take(line) for x in lines)
    index = own_first + (used - line * bins)
    moved = _moved(moments, 1 / (1 << rise), _middle_within(index, rise))
    places = start + (index >> rise)
    if xp is not np:  # an empty bin may lie outside, and adds nothing wherever it goes
        return sums.at[:, places].add(jnp.array(moved, total.dtype)).reshape(total.shape)
    for powers, values in zip(sums, moved, strict=True):
        np.add.at(powers, places, values.astype(powers.dtype))
    return sums.reshape(total.shape)
