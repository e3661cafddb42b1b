"""Summing over the parts of a batch, one after another."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp

from fnn.core.context import Context
from fnn.core.errors import ShapeError
from fnn.core.paths import Tree
from fnn.train.step.totals import Totals, batch_sizes, combine

# From a context, a part and its share of the batch, to the next context, gradients and totals.
OfPart: TypeAlias = Callable[[Context, Tree, float], tuple[Context, tuple[Tree, Totals]]]


def accumulate(fn: OfPart, ctx: Context, batch: Tree, parts: int) -> tuple[Context, Tree]:
    """The sum of `fn` over `parts` parts, whose sizes differ by at most one: 10 is 3, 3, 2, 2."""
    total = max(batch_sizes(batch), default=1)
    if any(jnp.shape(leaf)[:1] != (total,) for leaf in jax.tree.leaves(batch)):
        raise ShapeError(f"microbatches needs every array of the batch to have {total} rows")
    small, larger = divmod(total, parts)
    fn = jax.jit(fn, static_argnums=2)  # so that it is traced once for its shapes and the loop
    carry, start = (ctx, None), 0
    for count, size in [(larger, small + 1), (parts - larger, small)]:
        if count and size:
            carry = _add(fn, carry, _stacked(batch, start, count, size), size / total, start > 0)
            start += count * size
    return carry


def _stacked(batch: Tree, start: int, count: int, size: int) -> Tree:
    rows = slice(start, start + count * size)
    return jax.tree.map(lambda x: x[rows].reshape(count, size, *x.shape[1:]), batch)


def _add(fn: OfPart, carry: tuple[Context, Tree], stacked: Tree, share: float, begun: bool) -> Tree:
    def add(carry: Tree, part: Tree) -> tuple[Tree, None]:
        ctx, (grads, totals), begun = carry
        ctx, (more_grads, more_totals) = fn(ctx, part, share)
        sums = jax.tree.map(jnp.add, grads, more_grads), combine(totals, more_totals, begun)
        return (ctx, sums, True), None

    ctx, sums = carry
    if not begun:
        first = jax.tree.map(lambda x: x[0], stacked)
        _, shapes = jax.eval_shape(lambda ctx, part: fn(ctx, part, share), ctx, first)
        sums = jax.tree.map(jnp.zeros_like, shapes)
    return jax.lax.scan(add, (ctx, sums, begun), stacked)[0][:2]
