"""Multi-head attention."""

import dataclasses
import warnings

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
from fnn.ops.dot_attention import Algorithm, attention, rotary
from fnn.ops.masks import joined


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KVCache:
    """Keys and values, `(batch, capacity, kv_heads, size)`, of which the first `length` are set."""

    keys: jax.Array
    values: jax.Array
    length: jax.Array


class MultiHeadAttention(Module):
    """Attention over `(..., length, features)`, with the Linears `query`, `key`, `value` and `out`.

    Args:
        kv_heads: Fewer heads for keys and values: grouped-query attention.
        head_size: `features // heads` by default.
        context_features: The width of the `context`, for cross-attention.
        rotary_base: Turns on rotary positions; 10,000 is usual. See `fnn.ops.rotary`.
        dropout: Applies to the attention weights.
        algorithm: See `fnn.ops.attention`.

    >>> layer = fnn.nn.MultiHeadAttention(32, 4, causal=True)
    >>> layer.apply(layer.init(jax.random.key(0)), jnp.ones((2, 10, 32))).shape
    (2, 10, 32)
    """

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

        def linear(inputs: int, outputs: int) -> Linear:
            return Linear(inputs, outputs, bias=bias, weight_init=weight_init, dtype=dtype)

        source = features if context_features is None else context_features
        self.query = linear(features, heads * self.head_size)
        self.key = linear(source, self.kv_heads * self.head_size)
        self.value = linear(source, self.kv_heads * self.head_size)
        self.out = linear(heads * self.head_size, features)

    def __call__(
        self,
        x: ArrayLike,
        context: ArrayLike | None = None,
        *,
        mask: ArrayLike | None = None,
        key_mask: ArrayLike | None = None,
        positions: ArrayLike | None = None,
    ) -> jax.Array:
        """Attend from `x` to `context`, or to `x` itself.

        Masks are True where attention is allowed, the opposite of `torch.nn.MultiheadAttention`'s.
        `mask` is `(..., heads, queries, keys)`, where any axis may be 1, and `key_mask`, which
        marks the real tokens, is `(..., keys)`. `positions` replaces 0, 1, 2, ... in rotary
        positions. What lies at a position that no query attends to, NaN included, reaches no
        other position's output and no gradient.
        """
        if self.rotary_base and context is not None:
            raise ArgumentError("rotary positions are for self-attention; this call has a context")
        if positions is not None and not self.rotary_base:
            raise ArgumentError("positions have no effect without rotary_base")
        if context is None:
            x, spoilt = in_sequence(x, mask, key_mask)
        else:
            x, context, spoilt = *in_context(x, context, mask, key_mask), None
        q, k, v = self._project(x, x if context is None else context, positions)
        y = self._attend(q, k, v, mask, key_mask, self.causal, self.algorithm)
        return y if spoilt is None else y + spoilt

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike = jnp.float32) -> KVCache:
        """An empty cache for `decode`, with room for `capacity` positions."""
        shape = (batch, check_int("capacity", capacity), self.kv_heads, self.head_size)
        return KVCache(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype), jnp.int32(0))

    @as_layer
    def decode(
        self, x: ArrayLike, cache: KVCache, *, key_mask: ArrayLike | None = None
    ) -> tuple[jax.Array, KVCache]:
        """Causal attention for the next positions, `(batch, new, features)`, and the longer cache.

        `key_mask` is `(batch, capacity)`. A full cache raises; under `jax.jit` it gives NaN.
        """
        warn_unless_decoded_alike(self)
        if not self.causal:
            raise ArgumentError("decoding from a cache needs causal=True")
        if jnp.ndim(x) != 3 or jnp.shape(x)[0] != cache.keys.shape[0]:
            raise ShapeError(f"expected ({cache.keys.shape[0]}, new, features); got {jnp.shape(x)}")
        positions, capacity = cache.length + jnp.arange(jnp.shape(x)[1]), cache.keys.shape[1]
        fits = require(positions < capacity, positions, "the cache has no room for position {}")
        x = in_new_positions(x, cache.length, capacity, key_mask)
        q, k, v = self._project(x, x, positions)
        keys, values = (
            jax.lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), cache.length, 1)
            for old, new in ((cache.keys, k), (cache.values, v))
        )
        mask = (jnp.arange(capacity) <= positions[:, None])[None, None]
        y = self._attend(q, keys, values, mask, key_mask, False, "auto")
        return nan_unless(fits.all(), y), KVCache(keys, values, cache.length + len(positions))

    def _project(
        self, x: ArrayLike, context: ArrayLike, positions: ArrayLike | None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        if min(jnp.ndim(x), jnp.ndim(context)) < 2:
            raise ShapeError(
                f"expected an input of shape (..., length, features); got {jnp.shape(x)}"
            )
        q, k, v = (
            y.reshape(*y.shape[:-1], y.shape[-1] // self.head_size, self.head_size)
            for y in (self.query(x), self.key(context), self.value(context))
        )
        if self.rotary_base:
            positions = jnp.arange(q.shape[-3]) if positions is None else positions
            q, k = (rotary(y, positions, base=self.rotary_base) for y in (q, k))
        return q, k, v

    def _attend(
        self,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        mask: ArrayLike | None,
        key_mask: ArrayLike | None,
        causal: bool,
        algorithm: Algorithm,
    ) -> jax.Array:
        if key_mask is not None:
            scores = (*q.shape[:-3], self.heads, q.shape[-3], k.shape[-3])
            mask = joined(mask, key_mask, scores)
        rate = self.dropout if is_training(self) else 0.0
        key = next_key(self) if rate else None
        y = attention(
            q, k, v, mask=mask, causal=causal, dropout=rate, dropout_key=key, algorithm=algorithm
        )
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
