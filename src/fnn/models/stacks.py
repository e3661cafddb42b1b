"""A model's blocks, as a list or as one `Repeat`, and the masks that go with them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn import nn
from fnn.core.dtypes import to_array
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.module import Module
from fnn.core.paths import Tree
from fnn.ops.masks import read_mask


def stack(blocks: Sequence[Module], repeat: bool) -> Any:
    if not repeat:
        return blocks
    if any(block != blocks[0] for block in blocks):
        raise ArgumentError("the blocks of this model differ, so repeat=True cannot stack them")
    return nn.Repeat(blocks[0], len(blocks))


def scan(
    blocks: Any, fn: Callable[[Any, Any, Tree], tuple[Any, Tree]], x: Any, owns: Tree = None
) -> tuple[Any, Tree]:
    """`x, result = fn(block, x, own)` for each block in turn. Returns `x` and the results."""
    if not isinstance(blocks, tuple):
        both: tuple[Any, Tree] = blocks.scan(fn, x, owns)
        return both
    results = []
    for block, own in zip(blocks, owns or [None] * len(blocks), strict=True):
        x, result = fn(block, x, own)
        results.append(result)
    return x, results


def through(blocks: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    for block in blocks if isinstance(blocks, tuple) else [blocks]:
        x = block(x, *args, **kwargs)
    return x


def empty_caches(blocks: Any, batch: int, capacity: int) -> Tree:
    if isinstance(blocks, tuple):
        return [block.init_cache(batch, capacity) for block in blocks]
    while not isinstance(blocks, nn.Repeat):
        blocks = blocks.layer
    block: Any = blocks.layer
    one = block.init_cache(batch, capacity)
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (blocks.count, *x.shape)), one)


def extent(caches: Tree) -> tuple[jax.Array, int]:
    """The places that are filled, and all of them."""
    first = caches[0] if isinstance(caches, list) else caches
    return first.length.ravel()[0], first.keys.shape[-3]


def read_tokens(tokens: ArrayLike, mask: ArrayLike | None, vocabulary: int) -> jax.Array:
    """Under the mask, an id that is out of range becomes 0."""
    tokens = to_array(tokens, "tokens")
    if tokens.ndim < 1 or tokens.shape[-1] == 0:
        raise ShapeError(f"expected ids of shape (batch, length); got {tokens.shape}")
    if mask is None:
        return tokens
    wide = tokens.astype(jnp.promote_types(tokens.dtype, jnp.int32))
    return jnp.where(
        read_mask(mask, tokens.shape)[0] | ((wide >= 0) & (wide < vocabulary)), wide, 0
    )


def positions_of(mask: ArrayLike | None, start: ArrayLike, count: int) -> jax.Array:
    """Those of `count` tokens from the place `start` on. Only real tokens take up a position."""
    places = jnp.arange(count) + start
    if mask is None:
        return places
    before = (jnp.asarray(mask) != 0).cumsum(-1) - 1
    return jnp.take(jnp.maximum(before, 0), places, -1, mode="clip")


def new_part(mask: ArrayLike | None, start: ArrayLike, count: int) -> jax.Array | None:
    """Of a mask over a whole cache."""
    return None if mask is None else jnp.take(mask, start + jnp.arange(count), -1, mode="clip")


def untrained_at(padding: int | None, ids: jax.Array, rows: jax.Array) -> jax.Array:
    """As in PyTorch, the padding's embedding gets no gradient from a lookup."""
    if padding is None:
        return rows
    return jnp.where((ids == padding)[..., None], jax.lax.stop_gradient(rows), rows)
