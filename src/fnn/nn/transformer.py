"""The transformer block."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from fnn.core.declarations import Initializer
from fnn.core.dtypes import floating
from fnn.core.module import Module, as_layer
from fnn.init import Xavier
from fnn.nn.activations import GELU
from fnn.nn.attention import KVCache, MultiHeadAttention, warn_unless_decoded_alike
from fnn.nn.dropout import Dropout
from fnn.nn.linear import Linear
from fnn.nn.masking import in_new_positions, in_sequence
from fnn.nn.normalization import LayerNorm
from fnn.ops.dot_attention import Algorithm


class TransformerBlock(Module):
    """Self-attention and then an MLP, each with a residual, over `(..., length, features)`.

    The MLP is `hidden` wide, four times `features` by default. Unlike PyTorch's
    `TransformerEncoderLayer`, the defaults are norms first, GELU and no dropout, and `dropout`
    does not apply inside the MLP. `attention_dropout` replaces it for the attention weights. See
    `MultiHeadAttention` for the other options, and `AttentionBlock` for other parts.

    >>> block = fnn.nn.TransformerBlock(32, 4, causal=True, rotary_base=10_000)
    >>> block.apply(block.init(jax.random.key(0)), jnp.ones((2, 10, 32))).shape
    (2, 10, 32)
    """

    def __init__(
        self,
        features: int,
        heads: int,
        *,
        hidden: int | None = None,
        kv_heads: int | None = None,
        causal: bool = False,
        rotary_base: float | None = None,
        dropout: float = 0.0,
        activation: Callable[[jax.Array], jax.Array] = GELU(),
        norm_first: bool = True,
        eps: float = 1e-5,
        weight_init: Initializer = Xavier(),
        dtype: DTypeLike = jnp.float32,
        algorithm: Algorithm = "auto",
        attention_dropout: float | None = None,
    ) -> None:
        hidden = 4 * features if hidden is None else hidden
        self.norm_first = norm_first
        self.norm1 = LayerNorm(features, eps=eps, dtype=dtype)
        self.attention = MultiHeadAttention(
            features,
            heads,
            kv_heads=kv_heads,
            causal=causal,
            rotary_base=rotary_base,
            dropout=dropout if attention_dropout is None else attention_dropout,
            weight_init=weight_init,
            dtype=dtype,
            algorithm=algorithm,
        )
        self.norm2 = LayerNorm(features, eps=eps, dtype=dtype)
        self.up = Linear(features, hidden, weight_init=weight_init, dtype=dtype)
        self.activation = activation
        self.down = Linear(hidden, features, weight_init=weight_init, dtype=dtype)
        self.drop = Dropout(dropout)

    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        key_mask: ArrayLike | None = None,
        positions: ArrayLike | None = None,
    ) -> jax.Array:
        x, spoilt = in_sequence(floating(x), mask, key_mask)
        normed = self.norm1(x) if self.norm_first else x
        attended = self.attention(normed, mask=mask, key_mask=key_mask, positions=positions)
        y = self._finish(x, attended)
        return y if spoilt is None else y + spoilt

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike = jnp.float32) -> KVCache:
        """An empty cache for `decode`."""
        return self.attention.init_cache(batch, capacity, dtype)

    @as_layer
    def decode(
        self, x: ArrayLike, cache: KVCache, *, key_mask: ArrayLike | None = None
    ) -> tuple[jax.Array, KVCache]:
        """The block's output for the next positions. See `MultiHeadAttention.decode`."""
        warn_unless_decoded_alike(self)
        x = floating(x)
        if isinstance(cache, KVCache):
            x = in_new_positions(x, cache.length, cache.keys.shape[1], key_mask)
        normed = self.norm1(x) if self.norm_first else x
        attended, cache = self.attention.decode(normed, cache, key_mask=key_mask)
        return self._finish(x, attended), cache

    def _finish(self, x: jax.Array, attended: jax.Array) -> jax.Array:
        x = x + self.drop(attended)
        if self.norm_first:
            return x + self._mlp(self.norm2(x))
        x = self.norm1(x)
        return self.norm2(x + self._mlp(x))

    def _mlp(self, x: jax.Array) -> jax.Array:
        return self.drop(self.down(self.activation(self.up(x))))
