"""Scaled dot-product attention, and rotary positions."""

import functools
from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from fnn.checks.arguments import check_choice, check_real
from fnn.checks.values import nan_unless
from fnn.core.dtypes import floating, to_array, widened
from fnn.core.errors import ArgumentError, ShapeError
from fnn.ops.masks import read_mask, set_aside

Algorithm: TypeAlias = Literal["auto", "cudnn"]

# Causal attention on the CPU takes the queries in up to this many blocks, of at least this size.
_MAX_BLOCKS, _MIN_BLOCK = 4, 64


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    causal: bool = False,
    dropout: float = 0.0,
    dropout_key: jax.Array | None = None,
    algorithm: Algorithm = "auto",
) -> jax.Array:
    """`softmax(query · key / sqrt(size)) · value`, with the softmax in at least float32.

    Args:
        query: `(..., queries, heads, size)`. The result has this shape.
        key, value: `(..., keys, kv_heads, size)`, where `kv_heads` divides `heads`.
        mask: True where a query may attend. It has every axis of `(..., heads, queries, keys)`,
            any of which may be 1. A query that may attend to nothing gives zeros. What a query
            may not attend to has no effect on it, even if it is NaN. Negative integers, which
            look additive, raise, or give NaN under `jax.jit`.
        causal: Query `i` attends to the keys up to `i`.
        algorithm: "cudnn" asks for cuDNN's fused kernel, which needs a GPU and half precision, and
            takes no dropout. An exported program never uses it.

    >>> x = jnp.ones((2, 10, 4, 8))
    >>> fnn.ops.attention(x, x, x, causal=True).shape
    (2, 10, 4, 8)
    """
    check_choice("algorithm", algorithm, ["auto", "cudnn"])
    q = floating(query)
    k, v = jnp.asarray(key, q.dtype), jnp.asarray(value, q.dtype)
    _check_shapes(q, k, v, causal)
    scores = (*q.shape[:-3], q.shape[-2], q.shape[-3], k.shape[-3])
    allowed, valid = (None, None) if mask is None else read_mask(mask, scores)
    if check_real("dropout", dropout, 0, 1) and (dropout_key is None or dropout == 1):
        raise ArgumentError("dropout must be below 1, and needs a dropout_key")

    spoilt = None
    if causal or allowed is not None:
        q, k, v, spoilt = set_aside(q, k, v, allowed, causal)

    y: jax.Array
    if algorithm == "cudnn" and not any(map(jax.export.is_symbolic_dim, q.shape)):
        if dropout or jax.default_backend() != "gpu":
            raise ArgumentError("algorithm='cudnn' needs an NVIDIA GPU, and takes no dropout")
        y = _fused(q, k, v, None if allowed is None else jnp.broadcast_to(allowed, scores), causal)
    elif dropout and dropout_key is not None:
        kept = jax.random.bernoulli(dropout_key, jnp.float32(1 - dropout), scores)
        y = _lowered(q, k, v, allowed, kept, causal) / (1 - dropout)
    else:
        y = _lowered(q, k, v, allowed, None, causal)
    y = y if spoilt is None else y + spoilt
    return y if valid is None else nan_unless(valid, y)


def rotary(x: ArrayLike, positions: ArrayLike, *, base: float = 10_000.0) -> jax.Array:
    """Turn `x`, `(..., length, heads, size)`, by angles set by `positions`, `(..., length)`.

    Feature `i` pairs with `i + size / 2`, as in GPT-NeoX and Llama's Hugging Face weights.

    >>> fnn.ops.rotary(jnp.ones((10, 4, 8)), jnp.arange(10)).shape
    (10, 4, 8)
    """
    x, positions = floating(x), to_array(positions, "positions")
    if x.ndim < 3 or x.shape[-1] % 2 or positions.shape[-1:] != x.shape[-3:-2]:
        raise ShapeError(
            f"expected (..., length, heads, an even size) and positions (..., length); got "
            f"{x.shape} and {positions.shape}"
        )
    first, second = jnp.split(widened(x), 2, -1)
    rates = base ** -(jnp.arange(first.shape[-1], dtype=first.dtype) / first.shape[-1])
    angles = positions[..., None, None] * rates
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    turned = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(turned, -1).astype(x.dtype)


def _fused(
    q: jax.Array, k: jax.Array, v: jax.Array, allowed: jax.Array | None, causal: bool
) -> jax.Array:
    if causal and allowed is not None:
        allowed = jnp.tril(allowed)
    y: jax.Array = jax.nn.dot_product_attention(
        q, k, v, mask=allowed, is_causal=causal, implementation="cudnn"
    )
    return y if allowed is None else jnp.where(allowed.any(-1).swapaxes(-1, -2)[..., None], y, 0)


def plain(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    allowed: jax.Array | None,
    kept: jax.Array | None,
    causal: bool,
) -> jax.Array:
    """Attention with heads before positions. A causal block of queries is the last of its keys."""
    queries, keys = q.shape[-2], k.shape[-2]
    wide = jnp.promote_types(q.dtype, jnp.float32)
    scores = jnp.einsum("...qd,...kd->...qk", q, k, preferred_element_type=wide)
    visible = jnp.tri(queries, keys, keys - queries, bool) if causal else None
    if allowed is not None:
        visible = allowed if visible is None else visible & allowed
    if visible is not None:
        scores = jnp.where(visible, scores, -jnp.inf)
    top = lax.stop_gradient(scores.max(-1, keepdims=True))
    weights = jnp.exp(scores - jnp.where(top == -jnp.inf, 0, top))
    total = weights.sum(-1, keepdims=True)
    if kept is not None:
        weights = jnp.where(kept, weights, 0)
    # Dividing the result, and not the weights, saves passes over the largest array.
    y = jnp.einsum("...qk,...kd->...qd", weights.astype(v.dtype), v, preferred_element_type=wide)
    return (y / jnp.where(total == 0, 1, total)).astype(v.dtype)


def blocked(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    allowed: jax.Array | None,
    kept: jax.Array | None,
    causal: bool,
) -> jax.Array:
    """Causal attention in blocks of queries, each of which skips the keys that come after it."""
    length = q.shape[-2]
    if not causal or not isinstance(length, int):
        return plain(q, k, v, allowed, kept, causal)
    size, parts = max(_MIN_BLOCK, -(-length // _MAX_BLOCKS)), []
    # The gradient of a split is one concatenation; that of slices is a padded array for each.
    qs, ks, vs = (jnp.split(x, [*range(size, length, size)], -2) for x in (q, k, v))
    for i, start in enumerate(range(0, length, size)):
        rows, columns = slice(start, start + size), slice(start + size)
        first, second = (
            None
            if m is None
            else jnp.broadcast_to(m, (*m.shape[:-2], length, length))[..., rows, columns]
            for m in (allowed, kept)
        )
        keys, values = (jnp.concatenate(blocks[: i + 1], -2) for blocks in (ks, vs))
        parts.append(plain(qs[i], keys, values, first, second, True))
    return jnp.concatenate(parts, -2)


@functools.partial(jax.jit, static_argnums=5)
def _lowered(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    allowed: jax.Array | None,
    kept: jax.Array | None,
    causal: bool,
) -> jax.Array:
    k, v = (jnp.repeat(x, q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    operands = [x.swapaxes(-2, -3) for x in (q * q.shape[-1] ** -0.5, k, v)]
    tuned, default = (functools.partial(form, causal=causal) for form in (blocked, plain))
    y: jax.Array = lax.platform_dependent(*operands, allowed, kept, cpu=tuned, default=default)
    return y.swapaxes(-2, -3)


def _check_shapes(q: jax.Array, k: jax.Array, v: jax.Array, causal: bool) -> None:
    alike = q.ndim == k.ndim >= 3 and k.shape == v.shape and q.shape[:-3] == k.shape[:-3]
    if not alike or q.shape[-1] != k.shape[-1] or q.shape[-2] % k.shape[-2] or k.shape[-3] == 0:
        raise ShapeError(
            "expected a query (..., queries, heads, size), and a key and a value (..., keys, "
            f"kv_heads, size); got {q.shape}, {k.shape} and {v.shape}"
        )
    if causal and q.shape[-3] != k.shape[-3]:
        raise ShapeError(
            f"causal attention needs as many queries as keys; got {q.shape[-3]} and {k.shape[-3]}. "
            "Pass a mask that says how they align."
        )
