"""A transformer's block, put together from any attention, MLP and norm."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from fnn.checks.arguments import check_real
from fnn.core.declarations import Initializer, param
from fnn.core.dtypes import floating, widened
from fnn.core.errors import ArgumentError
from fnn.core.module import Module, as_layer
from fnn.init import Constant, Xavier
from fnn.nn.activations import GELU
from fnn.nn.attention import KVCache, MultiHeadAttention, warn_unless_decoded_alike
from fnn.nn.dropout import Dropout, DropPath
from fnn.nn.linear import Linear
from fnn.nn.masking import in_new_positions, in_sequence
from fnn.nn.normalization import LayerNorm


class FeedForward(Module):
    """`down(activation(up(x)))` or, if `gated`, `down(activation(gate(x)) * up(x))`.

    Its layers `gate`, `up` and `down` are Linears. Gated with SiLU, it is SwiGLU.

    Args:
        features: The width of the input and of the output.
        hidden: The width between `up` and `down`.
        gated: Whether there is a `gate`.
        activation: Any function of an array.
        bias: Whether the Linears have biases.
        dropout: The chance that a hidden value is dropped in training, before `down`.
        weight_init: Makes the Linears' first weights.
        dtype: The float type of the parameters.

    >>> mlp = fnn.nn.FeedForward(8, 32, gated=True, activation=fnn.nn.SiLU(), bias=False)
    >>> list(mlp.init(jax.random.key(0)))
    ['gate', 'up', 'down']
    """

    def __init__(
        self,
        features: int,
        hidden: int,
        *,
        gated: bool = False,
        activation: Callable[[jax.Array], jax.Array] = GELU(),
        bias: bool = True,
        dropout: float = 0.0,
        weight_init: Initializer = Xavier(),
        dtype: DTypeLike = jnp.float32,
    ) -> None:
        options: Any = {"bias": bias, "weight_init": weight_init, "dtype": dtype}
        self.gate = Linear(features, hidden, **options) if gated else None
        self.up = Linear(features, hidden, **options)
        self.activation, self.drop = activation, Dropout(dropout)
        self.down = Linear(hidden, features, **options)

    def __call__(self, x: ArrayLike) -> jax.Array:
        """Apply the MLP at each position.

        Args:
            x: `(..., features)`.

        Returns:
            An array of the shape of `x`.
        """
        if self.gate is None:
            return self.down(self.drop(self.activation(self.up(x))))
        return self.down(self.drop(self.activation(self.gate(x)) * self.up(x)))


class AttentionBlock(Module, keeps_precision=True):
    """`attention`, any `cross_attention`, and `mlp`, each with a norm and a residual.

    Args:
        attention: Self-attention over `(..., length, features)`.
        mlp: Any layer that keeps that shape, such as a `FeedForward`.
        cross_attention: Makes it a decoder's block, which attends to a `context`.
        norm: Makes each norm from the number of features.
        norm_first: The norm comes before its branch, and not after the sum.
        dropout: Applies to each branch's output. A pair is for the attentions and for the MLP.
        drop_path: The chance that an example skips a branch.
        layer_scale: Multiply the outputs of `attention` and `mlp` by the trained vectors `scale1`
            and `scale2`, which start at this value.

    Raises:
        ArgumentError: If a rate is not from 0 to 1, or `layer_scale` is no number.

    >>> attention = fnn.nn.MultiHeadAttention(32, 4, causal=True, rotary_base=10_000, bias=False)
    >>> mlp = fnn.nn.FeedForward(32, 96, gated=True, activation=fnn.nn.SiLU(), bias=False)
    >>> block = fnn.nn.AttentionBlock(attention, mlp, norm=fnn.nn.RMSNorm)
    >>> block.apply(block.init(jax.random.key(0)), jnp.ones((2, 10, 32))).shape
    (2, 10, 32)
    """

    def __init__(
        self,
        attention: MultiHeadAttention,
        mlp: Callable[[jax.Array], jax.Array],
        *,
        cross_attention: MultiHeadAttention | None = None,
        norm: Callable[[int], Module] = LayerNorm,
        norm_first: bool = True,
        dropout: float | tuple[float, float] = 0.0,
        drop_path: float = 0.0,
        layer_scale: float | None = None,
    ) -> None:
        features = attention.query.in_features
        self.norm1, self.attention = norm(features), attention
        self.cross_norm = None if cross_attention is None else norm(features)
        self.cross_attention = cross_attention
        self.norm2, self.mlp = norm(features), mlp
        self.norm_first = norm_first
        rates = dropout if isinstance(dropout, tuple) else (dropout, dropout)
        self.drop1, self.drop2 = map(Dropout, rates)
        self.drop_path = DropPath(drop_path) if drop_path else None
        self.scale1 = self.scale2 = None
        if layer_scale is not None:
            start = Constant(check_real("layer_scale", layer_scale))
            self.scale1, self.scale2 = param((features,), start), param((features,), start)

    def __call__(
        self,
        x: ArrayLike,
        context: ArrayLike | KVCache | None = None,
        *,
        mask: ArrayLike | None = None,
        key_mask: ArrayLike | None = None,
        context_mask: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        bias: ArrayLike | None = None,
    ) -> jax.Array:
        """Apply the block.

        Args:
            x: `(..., length, features)`.
            context: What `cross_attention` attends to, `(..., keys, context_features)`, or what
                `cache_context` made of it.
            mask: True where self-attention is allowed, `(..., heads, length, length)`. Any axis may
                be 1.
            key_mask: True on the real tokens of `x`, `(..., length)`.
            context_mask: True on the real tokens of `context`, `(..., keys)`.
            positions: Replace 0, 1, 2, ... in rotary positions, `(..., length)`.
            bias: Floats with the axes of `mask`, which are added to self-attention's scores.

        Returns:
            An array of the shape of `x`.

        Raises:
            ArgumentError: If there is a `context` without `cross_attention`, or the reverse.
            ShapeError: If an input or a mask has the wrong shape, or a mask holds floats.
        """
        x, spoilt = in_sequence(floating(x), mask, key_mask)
        given = self._before(self.norm1, x)
        attended = self.attention(
            given, mask=mask, key_mask=key_mask, positions=positions, bias=bias
        )
        y = self._finish(x, attended, context, context_mask)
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

    def cache_context(
        self, context: ArrayLike, *, context_mask: ArrayLike | None = None
    ) -> KVCache:
        """Project a context once, for many calls of `decode`.

        Args:
            context: `(..., keys, context_features)`.
            context_mask: True on its real tokens, `(..., keys)`. The later calls need it too.

        Returns:
            The keys and values, which a call takes in place of `context`.

        Raises:
            ArgumentError: If the block has no `cross_attention`.
        """
        if self.cross_attention is None:
            raise ArgumentError("a context needs a block with cross_attention")
        return self.cross_attention.cache_context(context, key_mask=context_mask)

    @as_layer
    def decode(
        self,
        x: ArrayLike,
        cache: KVCache,
        context: ArrayLike | KVCache | None = None,
        *,
        key_mask: ArrayLike | None = None,
        context_mask: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        bias: ArrayLike | None = None,
    ) -> tuple[jax.Array, KVCache]:
        """The output for the next positions of sequences whose start is in `cache`.

        Args:
            x: The new positions, `(batch, new, features)`.
            cache: From `init_cache`, or from the last call.
            context: What `cross_attention` attends to, or what `cache_context` made of it.
            key_mask: True on the real tokens of the whole cache, `(batch, capacity)`.
            context_mask: True on the real tokens of `context`, `(batch, keys)`.
            positions: For rotary positions, `(batch, new)`. By default, the places in the cache.
            bias: Added to self-attention's scores, `(batch, heads, new, capacity)`.

        Returns:
            The output, `(batch, new, features)`, and the cache with the new positions.

        Raises:
            ArgumentError: If `attention` is not causal, or the cache is full. Under `jax.jit` a
                full cache gives NaN.
        """
        warn_unless_decoded_alike(self)
        x = in_new_positions(floating(x), cache.length, cache.keys.shape[1], key_mask)
        attended, cache = self.attention.decode(
            self._before(self.norm1, x), cache, key_mask=key_mask, positions=positions, bias=bias
        )
        return self._finish(x, attended, context, context_mask), cache

    def _finish(self, x: Any, attended: jax.Array, context: Any, context_mask: Any) -> jax.Array:
        if (context is None) != (self.cross_attention is None):
            raise ArgumentError("a block takes a context if, and only if, it has cross_attention")
        x = self._add(self.norm1, x, self.drop1(attended), self.scale1)
        if self.cross_attention is not None:
            given = self._before(self.cross_norm, x)
            attended = self.cross_attention(given, context, key_mask=context_mask)
            x = self._add(self.cross_norm, x, self.drop1(attended), None)
        mapped = self.mlp(self._before(self.norm2, x))
        return self._add(self.norm2, x, self.drop2(mapped), self.scale2)

    def _before(self, norm: Any, x: Any) -> Any:
        return norm(x) if self.norm_first else x

    def _add(self, norm: Any, x: jax.Array, y: jax.Array, scale: Any) -> jax.Array:
        if scale is not None:
            y = (widened(y) * scale).astype(y.dtype)
        x = x + (y if self.drop_path is None else self.drop_path(y))
        return x if self.norm_first else norm(x)
