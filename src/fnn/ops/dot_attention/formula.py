"""Attention in stock primitives, on a block of queries at a time so that memory is linear."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from fnn.core.dtypes import widened
from fnn.ops.masks import Band
from fnn.ops.windows import is_free

# The most queries whose scores exist at once. More keep a GPU no busier, and fewer would add a
# loop and a second forward pass to the usual lengths of encoders.
BLOCK = 512

Scores = jax.Array | None  # with the axes (..., heads, queries, keys), any of which may be 1


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, allowed: Scores, kept: Scores, band: Band
) -> jax.Array:
    """Dropout keeps the weights that are `kept`."""
    return in_blocks(functools.partial(_attend, band), q, k, v, allowed, kept)


def weights(
    q: jax.Array, k: jax.Array, allowed: Scores, bias: Scores, scale: float | None
) -> jax.Array:
    """The softmax, `(..., heads, queries, keys)`, in at least float32."""
    k = jnp.repeat(k, q.shape[-2] // k.shape[-2], -2)
    wide = jnp.promote_types(q.dtype, jnp.float32)
    scores = jnp.einsum("...qhd,...khd->...hqk", q, k, preferred_element_type=wide)
    scores *= q.shape[-1] ** -0.5 if scale is None else scale
    if bias is not None:
        scores += bias.astype(wide)
    terms, total = _exponentials(scores, allowed)
    return terms / total


def in_blocks(
    fn: Callable[..., jax.Array], q: jax.Array, k: jax.Array, v: jax.Array, *scores: Scores
) -> jax.Array:
    """`fn(places, q, k, v, *scores)` on the queries at some `places` at a time.

    The backward pass computes each block anew.
    """
    queries = q.shape[-3]
    if is_free(queries) or queries <= BLOCK or jax.typeof(q).sharding.spec[-3]:
        return fn(jnp.arange(queries), q, k, v, *scores)
    count = -(-queries // BLOCK)
    size = 8 * -(-queries // (8 * count))

    def cut(x: jax.Array | None, axis: int) -> jax.Array | None:
        if x is None or x.shape[axis] == 1:
            return None
        axis %= x.ndim
        x = jnp.pad(x, [(0, count * size - queries if i == axis else 0) for i in range(x.ndim)])
        return jnp.moveaxis(x.reshape(*x.shape[:axis], count, size, *x.shape[axis + 1 :]), axis, 0)

    wide = widened(k), widened(v)  # in which the blocks' gradients are summed

    def one(block: Any) -> jax.Array:
        places, own, parts = block
        given = (whole if part is None else part for whole, part in zip(scores, parts, strict=True))
        return fn(places, own, *(x.astype(q.dtype) for x in wide), *given)

    places = jnp.arange(count * size).reshape(count, size)
    blocks = places, cut(q, -3), [cut(x, -2) for x in scores]
    y = jnp.moveaxis(lax.map(jax.checkpoint(one, prevent_cse=False), blocks), 0, -4)
    return lax.collapse(y, -4, -2)[..., :queries, :, :]


def _attend(
    band: Band,
    places: jax.Array,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    allowed: Scores,
    kept: Scores,
) -> jax.Array:
    allowed = band.within(allowed, places, k.shape[1])
    k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    q, k, v = (x.swapaxes(1, 2) for x in (q * q.shape[-1] ** -0.5, k, v))
    wide = jnp.promote_types(q.dtype, jnp.float32)
    scores = jnp.einsum("nhqd,nhkd->nhqk", q, k, preferred_element_type=wide)
    terms, total = _exponentials(scores, allowed)
    if kept is not None:
        terms = jnp.where(kept, terms, 0)
    # Dividing the result, and not the weights, saves passes over the largest array.
    y = jnp.einsum("nhqk,nhkd->nhqd", terms.astype(v.dtype), v, preferred_element_type=wide)
    return (y / total).astype(v.dtype).swapaxes(1, 2)


def _exponentials(scores: jax.Array, allowed: Scores) -> tuple[jax.Array, jax.Array]:
    """The two parts of a softmax. Their quotient is zero for a query that may attend to nothing."""
    if allowed is not None:
        scores = jnp.where(allowed, scores, -jnp.inf)
    top = lax.stop_gradient(scores.max(-1, keepdims=True))
    terms = jnp.exp(scores - jnp.where(top == -jnp.inf, 0, top))
    total = terms.sum(-1, keepdims=True)
    return terms, jnp.where(total == 0, 1, total)
