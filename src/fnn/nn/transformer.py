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

    Unlike PyTorch's `TransformerEncoderLayer`, the defaults are batch first, norms first, GELU and
    no dropout, and `dropout` does not apply inside the MLP. Its layers are `norm1`, `attention`,
    `norm2`, `up` and `down`. `AttentionBlock` takes any attention, MLP and norm.

    Args:
        features: The width of the input and of the output.
        heads: The number of attention heads. It divides `features`.
        hidden: The width inside the MLP, four times `features` by default.
        kv_heads: Fewer heads for keys and values, for grouped-query attention.
        causal: A position attends only to itself and to earlier ones.
        rotary_base: Turns on rotary positions. 10,000 is usual.
        dropout: Applies to the attention weights, and to the output of each branch.
        activation: The function inside the MLP.
        norm_first: Each LayerNorm comes before its branch, and not after the sum.
        eps: Added to the variance in the LayerNorms.
        weight_init: Makes the Linears' first weights.
        dtype: The float type of the parameters.
        algorithm: "auto" uses cuDNN's attention where it can, and "cudnn" raises where it cannot.
        attention_dropout: Replaces `dropout` for the attention weights.

    Raises:
        ArgumentError: If the heads do not divide as they must, or a rate is not from 0 to 1.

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
        """Apply the block.

        Args:
            x: `(..., length, features)`.
            mask: True where a query may attend, `(..., heads, length, length)`. Any axis may be 1.
            key_mask: True on the real tokens, `(..., length)`: the opposite of PyTorch's mask.
            positions: Replace 0, 1, 2, ... in rotary positions, `(..., length)`.

        Returns:
            An array of the shape of `x`.

        Raises:
            ShapeError: If `x` or a mask has the wrong shape, or a mask holds floats.
        """
        x, spoilt = in_sequence(floating(x), mask, key_mask)
        normed = self.norm1(x) if self.norm_first else x
        attended = self.attention(normed, mask=mask, key_mask=key_mask, positions=positions)
        y = self._finish(x, attended)
        return y if spoilt is None else y + spoilt

    def init_cache(self, batch: int, capacity: int, dtype: DTypeLike = jnp.float32) -> KVCache:
        """An empty cache for `decode`. It needs no parameters.

        Args:
            batch: The number of sequences.
            capacity: The most positions that it will hold.
            dtype: The float type of the stored keys and values.

        Returns:
            A cache of length 0.
        """
        return self.attention.init_cache(batch, capacity, dtype)

    @as_layer
    def decode(
        self, x: ArrayLike, cache: KVCache, *, key_mask: ArrayLike | None = None
    ) -> tuple[jax.Array, KVCache]:
        """The output for the next positions of sequences whose start is in `cache`.

        Args:
            x: The new positions, `(batch, new, features)`.
            cache: From `init_cache`, or from the last call.
            key_mask: True on the real tokens of the whole cache, `(batch, capacity)`.

        Returns:
            The output, `(batch, new, features)`, and the cache with the new positions.

        Raises:
            ArgumentError: If the block is not causal, or the cache is full. Under `jax.jit` a full
                cache gives NaN.
        """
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
