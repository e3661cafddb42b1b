"""Sums over positions, which a gradient takes."""

import functools
import operator
from collections.abc import Callable

import jax

from fnn.core.dtypes import widened

_MAX_SLABS = 8


def add_shared(x: jax.Array, shared: jax.Array | None) -> jax.Array:
    """`x` plus a bias, or the like, in the type of `x`. Its gradient is summed in float32.

    A sum in bfloat16 stops growing after 256 equal terms.
    """
    if shared is None:
        return x
    wide = widened(x)
    return (wide + shared.astype(wide.dtype)).astype(x.dtype)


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
