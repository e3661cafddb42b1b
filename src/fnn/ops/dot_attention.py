"""Scaled dot-product attention."""

import dataclasses
import math
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from fnn.checks.arguments import check_choice, check_real
from fnn.checks.values import nan_unless
from fnn.core.dtypes import floating, to_array
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.paths import describe
from fnn.ops.backward import WithBackward
from fnn.ops.bernoulli import bernoulli
from fnn.ops.masks import read_mask, set_aside
from fnn.ops.modes import replaceable
from fnn.ops.operation import Arrays, Gaps, Kernel, Types
from fnn.ops.windows import is_free

Algorithm: TypeAlias = Literal["auto", "cudnn"]

# For a single query, the kernel's copy of the keys costs more than it saves.
_LEAST_QUERIES = 2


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
    bias: ArrayLike | None = None,
    scale: float | None = None,
) -> jax.Array:
    """`softmax(scale · query · key + bias) · value`, with the softmax in at least float32.

    Args:
        query: `(..., queries, heads, size)`. The result has this shape.
        key, value: `(..., keys, kv_heads, size)`, where `kv_heads` divides `heads`.
        mask: True where a query may attend. It has every axis of `(..., heads, queries, keys)`,
            any of which may be 1. A query that may attend to nothing gives zeros. What a query
            may not attend to has no effect on it, even if it is NaN. Negative integers, which
            look additive, raise, or give NaN under `jax.jit`.
        causal: Query `i` attends to the keys up to `i`.
        algorithm: "cudnn" asks for cuDNN's fused kernel, which needs a GPU and half precision, and
            takes no dropout or bias. An exported program never uses it.
        bias: Floats with the axes of `mask`.
        scale: `1 / sqrt(size)` by default.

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

    kept = None
    if dropout and dropout_key is not None:
        kept = bernoulli(dropout_key, 1 - dropout, scores)
    bias = None if bias is None else _checked_bias(bias, scores)
    scale = None if scale is None else check_real("scale", scale)
    y = weighted_values(q, k, v, allowed, bias, kept, causal, scale, algorithm)
    y = y / (1 - dropout) if dropout else y
    return y if valid is None else nan_unless(valid, y)


@replaceable
def weighted_values(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    allowed: jax.Array | None,
    bias: jax.Array | None,
    kept: jax.Array | None,
    causal: bool,
    scale: float | None,
    algorithm: Algorithm,
) -> jax.Array:
    """`attention`, once its arguments are checked. Dropout keeps the weights that are `kept`."""
    spoilt = None
    if causal or allowed is not None:
        q, k, v, spoilt = set_aside(q, k, v, allowed, causal)
    if scale is not None and bias is None:
        q *= scale * q.shape[-1] ** 0.5

    y: jax.Array
    if algorithm == "cudnn" and not is_free(*q.shape):
        if kept is not None or bias is not None or jax.default_backend() != "gpu":
            raise ArgumentError(
                "algorithm='cudnn' needs an NVIDIA GPU, and takes no dropout and no bias"
            )
        scores = (*q.shape[:-3], q.shape[-2], q.shape[-3], k.shape[-3])
        y = _fused(q, k, v, None if allowed is None else jnp.broadcast_to(allowed, scores), causal)
    elif bias is not None:
        weights = attention_weights(q, k, allowed, causal, bias, scale)
        weights = weights if kept is None else jnp.where(kept, weights, 0)
        v = jnp.repeat(v, q.shape[-2] // v.shape[-2], -2)
        y = jnp.einsum("...hqk,...khd->...qhd", weights, v).astype(v.dtype)
    else:
        y = _attend(q, k, v, allowed, kept, causal)
    return y if spoilt is None else y + spoilt


def attention_weights(
    query: jax.Array,
    key: jax.Array,
    mask: ArrayLike | None,
    causal: bool,
    bias: ArrayLike | None,
    scale: float | None,
) -> jax.Array:
    """The softmax of `attention`, `(..., heads, queries, keys)`, in at least float32."""
    key = jnp.repeat(key, query.shape[-2] // key.shape[-2], -2)
    wide = jnp.promote_types(query.dtype, jnp.float32)
    scores = jnp.einsum("...qhd,...khd->...hqk", query, key, preferred_element_type=wide)
    scores *= query.shape[-1] ** -0.5 if scale is None else scale
    if bias is not None:
        scores += _checked_bias(bias, scores.shape).astype(wide)
    if mask is not None:
        scores = jnp.where(read_mask(mask, scores.shape)[0], scores, -jnp.inf)
    if causal:
        scores = jnp.where(jnp.tri(scores.shape[-1], dtype=bool), scores, -jnp.inf)
    top = lax.stop_gradient(scores.max(-1, keepdims=True))
    weights = jnp.exp(scores - jnp.where(top == -jnp.inf, 0, top))
    total = weights.sum(-1, keepdims=True)
    return weights / jnp.where(total == 0, 1, total)


def _checked_bias(bias: ArrayLike, scores: tuple[int, ...]) -> jax.Array:
    bias = to_array(bias, "the bias")
    sizes = zip(bias.shape, scores, strict=False)
    fits = bias.ndim == len(scores) and all(n in (1, m) for n, m in sizes)
    if not fits or not jnp.issubdtype(bias.dtype, jnp.floating):
        raise ShapeError(
            f"expected a float bias of shape {scores}, in which any axis may be 1; "
            f"got {describe(bias)}"
        )
    return bias


def _fused(
    q: jax.Array, k: jax.Array, v: jax.Array, allowed: jax.Array | None, causal: bool
) -> jax.Array:
    if causal and allowed is not None:
        allowed = jnp.tril(allowed)
    y: jax.Array = jax.nn.dot_product_attention(
        q, k, v, mask=allowed, is_causal=causal, implementation="cudnn"
    )
    return y if allowed is None else jnp.where(allowed.any(-1).swapaxes(-1, -2)[..., None], y, 0)


def _attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    allowed: jax.Array | None,
    kept: jax.Array | None,
    causal: bool,
) -> jax.Array:
    leading, (queries, heads, size), groups = q.shape[:-3], q.shape[-3:], k.shape[-2]
    alike = allowed is None or allowed.shape[-3] == 1
    if queries == 1 and heads > groups and alike and kept is None:
        # The heads that share their keys stand in as queries, which saves repeating a cache.
        folded = q.reshape(*leading, groups, heads // groups, size).swapaxes(-2, -3)
        return _attend(folded, k, v, allowed, None, False).swapaxes(-2, -3).reshape(q.shape)

    def with_one_batch_axis(x: jax.Array | None) -> jax.Array:
        if x is None:
            return jnp.ones((1, 1, 1, 1), bool)
        if all(n == 1 for n in x.shape[:-3]):
            return x.reshape(1, *x.shape[-3:])
        whole = jnp.broadcast_to(x, (*leading, *x.shape[-3:]))
        return whole.reshape(math.prod(leading), *x.shape[-3:])

    operation = _Attention(causal, allowed is not None, kept is not None)
    return operation.run(*map(with_one_batch_axis, (q, k, v, allowed, kept)))[0].reshape(q.shape)


@dataclasses.dataclass(frozen=True)
class _Attention(WithBackward):
    """Of `q`, `k`, `v`, what is allowed before the softmax, and what dropout keeps after it."""

    causal: bool
    masked: bool
    dropped: bool

    per_example = (0, 1, 2, 3, 4)

    def plain(self, *inputs: jax.Array) -> Arrays:
        q, k, v, allowed, kept = inputs
        k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
        q, k, v = (x.swapaxes(1, 2) for x in (q * q.shape[-1] ** -0.5, k, v))
        wide = jnp.promote_types(q.dtype, jnp.float32)
        scores = jnp.einsum("nhqd,nhkd->nhqk", q, k, preferred_element_type=wide)
        if self.causal:
            allowed &= jnp.tri(q.shape[2], dtype=bool)
        if self.causal or self.masked:
            scores = jnp.where(allowed, scores, -jnp.inf)
        top = lax.stop_gradient(scores.max(-1, keepdims=True))
        weights = jnp.exp(scores - jnp.where(top == -jnp.inf, 0, top))
        total = weights.sum(-1, keepdims=True)
        if self.dropped:
            weights = jnp.where(kept, weights, 0)
        # Dividing the result, and not the weights, saves passes over the largest array.
        y = jnp.einsum("nhqk,nhkd->nhqd", weights.astype(v.dtype), v, preferred_element_type=wide)
        return [(y / jnp.where(total == 0, 1, total)).astype(v.dtype).swapaxes(1, 2)]

    def native(self, kernel: Kernel, results: Types, *inputs: jax.Array) -> Arrays:
        return kernel("attention", results, inputs, dataclasses.astuple(self))

    def backward(self, kernel: Kernel, inputs: Arrays, outputs: Arrays, cotangents: Arrays) -> Gaps:
        arrays = *inputs, *cotangents
        return kernel("attention_gradient", inputs[:3], arrays, dataclasses.astuple(self))

    def has_kernel(self, *inputs: Any) -> bool:
        return bool(inputs[0].shape[1] >= _LEAST_QUERIES)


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
