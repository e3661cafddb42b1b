"""Multi-head attention."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from fnn.checks.arguments import check_choice, check_int, check_real
from fnn.checks.values import nan_unless, require
from fnn.core.declarations import Initializer
from fnn.core.effects import is_training, next_key
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.module import Module, as_layer
from fnn.init import Xavier
from fnn.nn.dropout import check_rate
from fnn.nn.linear import Linear
from fnn.nn.masking import in_context, in_new_positions, in_sequence
from fnn.ops.dot_attention import Algorithm, attention, attention_weights
from fnn.ops.masks import joined, read_mask
from fnn.ops.rotation import Scaling, rotary

_EXPECTED = "expected an input of shape (..., length, features)"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache:
    """Keys and values, `(batch, capacity, kv_heads, size)`, of which the first `length` are set."""

    keys: jax.Array
    values: jax.Array
    length: jax.Array


@dataclasses.dataclass(frozen=True)
class Scoring:
    """Options that share one attribute, since subclasses may have given their names other uses."""

    scale: float | None = None
    window: int | None = None
    rotary_scaling: Scaling | None = None


class MultiHeadAttention(Module):
    """Attention over `(..., length, features)`, with the Linears `query`, `key`, `value` and `out`.

    Args:
        kv_heads: Fewer heads for keys and values: grouped-query attention.
        head_size: `features // heads` by default.
        context_features: The width of the `context`, for cross-attention.
        rotary_base: Turns on rotary positions; 10,000 is usual. See `fnn.ops.rotary`.
        rotary_scaling: A `fnn.ops.RotaryScaling`, for a longer context.
        window: A query attends only to keys that are fewer than so many places from it.
        scale: Multiplies the scores, in place of `1 / sqrt(head_size)`.
        qk_norm: Makes `query_norm` and `key_norm` from the head size, as `fnn.nn.RMSNorm` does.
        out_bias: Whether `out` has a bias, where that differs from `bias`.
        dropout: Applies to the attention weights.
        algorithm: See `fnn.ops.attention`.

    >>> layer = fnn.nn.MultiHeadAttention(32, 4, causal=True)
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.ones((2, 10, 32))).shape
    (2, 10, 32)
    """

    # These are set only where they differ.
    scoring = Scoring()
    query_norm: Any = None
    key_norm: Any = None

    def __init__(
        self,
        features: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        head_size: int | None = None,
        context_features: int | None = None,
        causal: bool = False,
        rotary_base: float | None = None,
        dropout: float = 0.0,
        bias: bool = True,
        weight_init: Initializer = Xavier(),
        dtype: DTypeLike = jnp.float32,
        algorithm: Algorithm = "auto",
        rotary_scaling: Scaling | None = None,
        window: int | None = None,
        scale: float | None = None,
        qk_norm: Callable[[int], Module] | None = None,
        out_bias: bool | None = None,
    ) -> None:
        self.heads = check_int("heads", heads)
        self.kv_heads = heads if kv_heads is None else check_int("kv_heads", kv_heads)
        if heads % self.kv_heads or (head_size is None and check_int("features", features) % heads):
            raise ArgumentError(
                f"heads={heads} must divide features={features}, and kv_heads must divide heads"
            )
        self.head_size = (
            features // heads if head_size is None else check_int("head_size", head_size)
        )
        self.causal = causal
        self.rotary_base = (
            None if rotary_base is None else check_real("rotary_base", rotary_base, 1)
        )
        if rotary_base and self.head_size % 2:
            raise ArgumentError(f"rotary positions need an even head size; got {self.head_size}")
        self.dropout = check_rate("dropout", dropout)
        check_choice("algorithm", algorithm, ["auto", "cudnn"])
        if algorithm == "cudnn" and dropout:
            raise ArgumentError("algorithm='cudnn' takes no dropout")
        self.algorithm: Algorithm = algorithm

        if rotary_scaling is not None and not rotary_base:
            raise ArgumentError("rotary_scaling has no effect without rotary_base")
        if (scale, window, rotary_scaling) != (None, None, None):
            self.scoring = Scoring(
                None if scale is None else check_real("scale", scale),
                None if window is None else check_int("window", window),
                rotary_scaling,
            )

        def linear(inputs: int, outputs: int, bias: bool = bias) -> Linear:
            return Linear(inputs, outputs, bias=bias, weight_init=weight_init, dtype=dtype)

        source = features if context_features is None else context_features
        self.query = linear(features, heads * self.head_size)
        self.key = linear(source, self.kv_heads * self.head_size)
        self.value = linear(source, self.kv_heads * self.head_size)
        self.out = linear(heads * self.head_size, features, bias if out_bias is None else out_bias)
        if qk_norm is not None:
            self.query_norm, self.key_norm = qk_norm(self.head_size), qk_norm(self.head_size)

    def __call__(
        self,
        x: ArrayLike,
        context: ArrayLike | KVCache | None = None,
        *,
        mask: ArrayLike | None = None,
        key_mask: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        bias: ArrayLike | None = None,
    ) -> jax.Array:
        """Attend from `x` to `context`, or to `x` itself.

        Masks are True where attention is allowed, the opposite of `torch.nn.MultiheadAttention`'s.
        `mask` is `(..., heads, queries, keys)`, where any axis may be 1, and `key_mask`, which
        marks the real tokens, is `(..., keys)`. `positions` replaces 0, 1, 2, ... in rotary
        positions. What lies at a position that no query attends to, NaN included, reaches no
        other position's output and no gradient. `bias` has the axes of `mask`, and is added to the
        scores.
        """
        q, k, v, mask, spoilt = self._prepare(x, context, mask, key_mask, positions)
        y = self._attend(q, k, v, mask, bias, self.causal, self.algorithm)
        return y if spoilt is None else y + spoilt

    def weights(
        self,
        x: ArrayLike,
        context: ArrayLike | KVCache | None = None,
        *,
        mask: ArrayLike | None = None,
        key_mask: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        bias: ArrayLike | None = None,
    ) -> jax.Array:
        """The weights of the same call, `(..., heads, queries, keys)`, before any dropout."""
        q, k, _, mask, _ = self._prepare(x, context, mask, key_mask, positions)
        return attention_weights(q, k, mask, self.causal, bias, self.scoring.scale)

    def cache_context(self, context: ArrayLike, *, key_mask: ArrayLike | None = None) -> KVCache:
        """The keys and values of a `context`, which later calls can take in its place."""
        _, context = in_context(context, context, None, key_mask)
        keys, values = self._keys_and_values(context)
        return KVCache(keys, values, jnp.asarray(keys.shape[-3], jnp.int32))

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike = jnp.float32) -> KVCache:
        """An empty cache for `decode`, with room for `capacity` positions."""
        shape = (batch, check_int("capacity", capacity), self.kv_heads, self.head_size)
        return KVCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.int32(0))

    @as_layer
    def decode(
        self,
        x: ArrayLike,
        cache: KVCache,
        *,
        key_mask: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        bias: ArrayLike | None = None,
    ) -> tuple[jax.Array, KVCache]:
        """Causal attention for the next positions, `(batch, new, features)`, and the longer cache.

        `key_mask` is `(batch, capacity)`, and `bias` is `(batch, heads, new, capacity)`. Rotary
        `positions` are by default the places in the cache. A full cache raises; under `jax.jit` it
        gives NaN.
        """
        warn_unless_decoded_alike(self)
        if not self.causal:
            raise ArgumentError("decoding from a cache needs causal=True")
        if jnp.ndim(x) != 3 or jnp.shape(x)[0] != cache.keys.shape[0]:
            raise ShapeError(f"expected ({cache.keys.shape[0]}, new, features); got {jnp.shape(x)}")
        places, capacity = cache.length + jnp.arange(jnp.shape(x)[1]), cache.keys.shape[1]
        fits = require(places < capacity, places, "the cache has no room for position {}")
        x = in_new_positions(x, cache.length, capacity, key_mask)
        q, k, v = self._project(x, x, positions, places)
        keys, values = (
            jax.lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), cache.length, 1)
            for old, new in ((cache.keys, k), (cache.values, v))
        )
        mask = (jnp.arange(capacity) <= places[:, None])[None, None]
        allowed = self._allowed(q, keys, places, mask, key_mask)
        y = self._attend(q, keys, values, allowed, bias, False, "auto")
        return nan_unless(fits.all(), y), KVCache(keys, values, cache.length + places.shape[0])

    def _prepare(
        self, x: Any, context: Any, mask: Any, key_mask: Any, positions: Any
    ) -> tuple[jax.Array, jax.Array, jax.Array, Any, jax.Array | None]:
        """The queries, keys and values, the whole mask, and a term for the output."""
        if (self.rotary_base or self.scoring.window) and context is not None:
            option = "rotary positions are" if self.rotary_base else "a window is"
            raise ArgumentError(f"{option} for self-attention; this call has a context")
        if context is None:
            x, spoilt = in_sequence(x, mask, key_mask)
        else:
            x, context, spoilt = *in_context(x, context, mask, key_mask), None
        if jnp.ndim(x) < 2:
            raise ShapeError(f"{_EXPECTED}; got {jnp.shape(x)}")
        places = jnp.arange(jnp.shape(x)[-2])
        q, k, v = self._project(x, x if context is None else context, positions, places)
        return q, k, v, self._allowed(q, k, places, mask, key_mask), spoilt

    def _project(
        self, x: ArrayLike, context: Any, positions: ArrayLike | None, places: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        q = self._by_head(self.query(x), self.query_norm)
        if isinstance(context, KVCache):
            k, v = context.keys, context.values
        else:
            k, v = self._keys_and_values(context)
        if self.rotary_base:
            at = places if positions is None else positions
            q, k = (
                rotary(y, at, base=self.rotary_base, scaling=self.scoring.rotary_scaling)
                for y in (q, k)
            )
        elif positions is not None:
            raise ArgumentError("positions have no effect without rotary_base")
        return q, k, v

    def _keys_and_values(self, context: ArrayLike) -> tuple[jax.Array, jax.Array]:
        if jnp.ndim(context) < 2:
            raise ShapeError(f"{_EXPECTED}; got {jnp.shape(context)}")
        return self._by_head(self.key(context), self.key_norm), self._by_head(self.value(context))

    def _by_head(self, y: jax.Array, norm: Any = None) -> jax.Array:
        y = y.reshape(*y.shape[:-1], y.shape[-1] // self.head_size, self.head_size)
        return y if norm is None else norm(y)

    def _allowed(
        self, q: jax.Array, k: jax.Array, places: jax.Array, mask: Any, key_mask: Any
    ) -> Any:
        scores = (*q.shape[:-3], self.heads, q.shape[-3], k.shape[-3])
        if key_mask is not None:
            mask = joined(mask, key_mask, scores)
        if self.scoring.window is None:
            return mask
        near = abs(places[:, None] - jnp.arange(k.shape[-3])) < self.scoring.window
        if mask is None:
            return near.reshape(*[1] * (len(scores) - 2), *near.shape)
        allowed, valid = read_mask(mask, scores)
        return allowed & near if valid is None else jnp.where(valid, allowed & near, jnp.int8(-1))

    def _attend(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        mask: ArrayLike | None,
        bias: ArrayLike | None,
        causal: bool,
        algorithm: Algorithm,
    ) -> jax.Array:
        rate = self.dropout if is_training(self) else 0.0
        dropping: Any = {"dropout": rate, "dropout_key": next_key(self) if rate else None}
        options: Any = {"mask": mask, "causal": causal, "bias": bias, "scale": self.scoring.scale}
        y = attention(q, k, v, algorithm=algorithm, **options, **dropping)
        return self.out(jax.lax.collapse(y, -2))


def warn_unless_decoded_alike(layer: Module) -> None:
    """`decode` does not go through `__call__`, so a subclass that changes one needs the other."""
    nearest = next(kind for kind in type(layer).__mro__ if {"__call__", "decode"} & {*vars(kind)})
    if "decode" not in vars(nearest):
        warnings.warn(
            f"{nearest.__name__} overrides __call__ and not decode, so decoding runs the formula "
            "of its base class. Override decode too.",
            stacklevel=1,
        )
