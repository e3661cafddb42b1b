"""Sums of products over the leading axes, without storing the products."""

import functools
import operator
from collections.abc import Callable

import jax

_MAX_SLABS = 8


def sum_to_channels(term: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """The sum of the elementwise `term(*arrays)` over all axes but the last.

    XLA's CPU backend writes out the whole operand of a reduction. Adding slabs of it first happens
    in the loop that computes it, and leaves a fraction to write. The batch axis is never cut.
    """
    rows = arrays[0].shape[1] if arrays[0].ndim > 2 else 1
    slabs = max(n for n in range(1, _MAX_SLABS + 1) if rows % n == 0)
    if slabs > 1:
        cuts = (slice(i, i + rows // slabs) for i in range(0, rows, rows // slabs))
        total = functools.reduce(operator.add, (term(*(a[:, cut] for a in arrays)) for cut in cuts))
        total = jax.lax.optimization_barrier(total)
    else:
        total = term(*arrays)
    return total.sum(tuple(range(total.ndim - 1)))
