"""Scaled dot-product attention."""

from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn.checks.arguments import check_choice, check_int, check_real
from fnn.checks.values import nan_unless
from fnn.core.dtypes import floating, to_array
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.paths import describe
from fnn.ops import bernoulli
from fnn.ops.dot_attention import cudnn, forms, formula
from fnn.ops.dot_attention.formula import Scores
from fnn.ops.masks import Band, read_mask, set_aside
from fnn.ops.modes import replaceable
from fnn.ops.windows import is_free

Algorithm: TypeAlias = Literal["auto", "cudnn"]

# Beyond so many queries, dropout's mask is drawn for a block of them at a time.
_MAX_DRAWN = 2 * formula.BLOCK


class Dropping(NamedTuple):
    key: jax.Array
    chance: float  # that a weight is kept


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
    window: int | None = None,
) -> jax.Array:
    """`softmax(scale · query · key + bias) · value`, with the softmax in at least float32.

    Its memory is linear in the length, apart from a `mask` or `bias` with a row for each query.
    Unlike in PyTorch's `scaled_dot_product_attention`, the heads come after the length.

    Args:
        query: `(..., queries, heads, size)`.
        key, value: `(..., keys, kv_heads, size)`, where `kv_heads` divides `heads`.
        mask: True where a query may attend. It has every axis of `(..., heads, queries, keys)`,
            any of which may be 1. A query that may attend to nothing gives zeros. What a query
            may not attend to has no effect on it, even if it is NaN.
        causal: Query `i` attends only to the keys up to `i`.
        dropout: The chance that a weight is dropped. It applies whenever it is above 0.
        dropout_key: The random key for `dropout`.
        algorithm: "auto" uses cuDNN's fused kernel on an Ampere GPU or later, in half precision,
            for a `size` that is a multiple of 8 up to 128 (256 on Hopper), if there is no dropout,
            no bias, and no mask but one of keys, `(..., 1, 1, keys)`. "cudnn" gives it any mask,
            and raises where cuDNN cannot be used. An exported program never uses cuDNN.
        bias: Floats with the axes of `mask`, which are added to the scores.
        scale: Multiplies the scores, in place of `1 / sqrt(size)`.
        window: A query attends only to keys that are fewer than so many places from it.

    Returns:
        The weighted values, with the shape and the float type of `query`.

    Raises:
        ShapeError: If the shapes do not fit, the mask holds floats, or `causal` or `window` comes
            with more or fewer keys than queries.
        ArgumentError: If `dropout` has no key, or cuDNN is asked for and cannot be used. Also for
            a mask with negative integers, which look additive; under `jax.jit` it gives NaN.

    >>> x = jnp.ones((2, 10, 4, 8))
    >>> fnn.ops.attention(x, x, x, causal=True).shape
    (2, 10, 4, 8)
    """
    check_choice("algorithm", algorithm, ["auto", "cudnn"])
    q = floating(query)
    k, v = jnp.asarray(key, q.dtype), jnp.asarray(value, q.dtype)
    band = Band(bool(causal), None if window is None else check_int("window", window))
    _check_shapes(q, k, v, band)
    if band.window and not is_free(q.shape[-3]) and band.window >= q.shape[-3]:
        band = Band(band.causal)
    allowed, valid = (None, None) if mask is None else read_mask(mask, _scores(q, k))
    if check_real("dropout", dropout, 0, 1) and (dropout_key is None or dropout == 1):
        raise ArgumentError("dropout must be below 1, and needs a dropout_key")

    dropping = Dropping(dropout_key, 1 - dropout) if dropout and dropout_key is not None else None
    bias = None if bias is None else _checked_bias(bias, _scores(q, k))
    scale = None if scale is None else check_real("scale", scale)
    y = weighted_values(q, k, v, allowed, bias, dropping, band, scale, algorithm)
    y = y / (1 - dropout) if dropout else y
    return y if valid is None else nan_unless(valid, y)


@replaceable
def weighted_values(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    allowed: Scores,
    bias: Scores,
    dropping: Dropping | None,
    band: Band,
    scale: float | None,
    algorithm: Algorithm,
) -> jax.Array:
    """`attention`, once its arguments are checked."""
    spoilt, scores = None, _scores(q, k)
    if band != Band() or allowed is not None:
        q, k, v, spoilt = set_aside(q, k, v, allowed, band)
    if scale is not None and bias is None:
        factor = scale * q.shape[-1] ** 0.5
        if q.dtype == jnp.float16 and abs(factor) > 1 and algorithm == "auto":
            bias = jnp.zeros((1,) * len(scores))  # that form scales in float32, with no overflow
        else:
            q *= factor
    fused = _is_fused(q, k, allowed, band, algorithm, dropping is None and bias is None)
    by_rows = dropping is not None and not is_free(*scores) and scores[-2] > _MAX_DRAWN
    kept = bernoulli.bernoulli(*dropping, scores) if dropping and not by_rows else None

    def block(
        places: jax.Array,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        allowed: Scores,
        bias: Scores,
        kept: Scores,
    ) -> jax.Array:
        allowed = band.within(allowed, places, scores[-1], len(scores))
        if dropping and by_rows:
            kept = bernoulli.rows(*dropping, scores, places)
        if bias is None:
            return forms.attend(q, k, v, allowed, kept, Band(), False)
        weights = formula.weights(q, k, allowed, bias, scale)
        weights = weights if kept is None else jnp.where(kept, weights, 0)
        v = jnp.repeat(v, q.shape[-2] // v.shape[-2], -2)
        return jnp.einsum("...hqk,...khd->...qhd", weights, v).astype(v.dtype)

    if bias is not None or by_rows:
        y = formula.in_blocks(block, q, k, v, allowed, bias, kept)
    else:
        y = forms.attend(q, k, v, allowed, kept, band, fused)
    return y if spoilt is None else y + spoilt


def attention_weights(
    q: jax.Array,
    k: jax.Array,
    mask: ArrayLike | None,
    band: Band,
    bias: ArrayLike | None,
    scale: float | None,
) -> jax.Array:
    """The softmax of `attention`, `(..., heads, queries, keys)`, in at least float32."""
    _check_shapes(q, k, k, band)
    scores = _scores(q, k)
    allowed, valid = (None, None) if mask is None else read_mask(mask, scores)
    allowed = band.within(allowed, jnp.arange(scores[-2]), scores[-1])
    bias = None if bias is None else _checked_bias(bias, scores)
    weights = formula.weights(q, k, allowed, bias, scale)
    return weights if valid is None else nan_unless(valid, weights)


def _scores(q: jax.Array, k: jax.Array) -> tuple[int, ...]:
    return (*q.shape[:-3], q.shape[-2], q.shape[-3], k.shape[-3])


def _is_fused(
    q: jax.Array, k: jax.Array, allowed: Scores, band: Band, algorithm: Algorithm, is_bare: bool
) -> bool:
    if is_free(*q.shape, *k.shape):
        return False
    if algorithm == "auto":
        return is_bare and cudnn.is_worthwhile(q, k, allowed, band)
    if not is_bare:
        raise ArgumentError("algorithm='cudnn' needs an NVIDIA GPU, and takes no dropout or bias")
    if unmet := cudnn.unmet(q, band):
        raise ArgumentError(f"algorithm='cudnn' needs {unmet}. 'auto' works everywhere.")
    return q.size > 0 and k.shape[-3] > 1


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


def _check_shapes(q: jax.Array, k: jax.Array, v: jax.Array, band: Band) -> None:
    alike = q.ndim == k.ndim >= 3 and k.shape == v.shape and q.shape[:-3] == k.shape[:-3]
    if not alike or q.shape[-1] != k.shape[-1] or q.shape[-2] % k.shape[-2] or k.shape[-3] == 0:
        raise ShapeError(
            "expected a query (..., queries, heads, size), and a key and a value (..., keys, "
            f"kv_heads, size); got {q.shape}, {k.shape} and {v.shape}"
        )
    if band != Band() and q.shape[-3] != k.shape[-3]:
        raise ShapeError(
            f"{'causal attention' if band.causal else 'a window'} needs as many queries as keys; "
            f"got {q.shape[-3]} and {k.shape[-3]}. Pass a mask that says how they align."
        )
