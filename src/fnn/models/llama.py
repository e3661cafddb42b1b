"""Llama, and with it SmolLM, Mistral, Qwen2 and Qwen3."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn import nn, ops
from fnn.core.errors import ArgumentError
from fnn.core.module import Module, as_layer
from fnn.core.paths import Tree
from fnn.init import Normal
from fnn.models import stacks
from fnn.nn.attention import warn_unless_decoded_alike


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """`windows` and `rotary_bases` have an item for each block. `head` is "words" or "sequence"."""

    vocabulary: int
    padding: int | None
    width: int
    heads: int
    kv_heads: int
    head_size: int
    hidden: int
    activation: Callable[[jax.Array], jax.Array]
    windows: tuple[int | None, ...]
    rotary_bases: tuple[float | None, ...]
    rotary_scaling: ops.RotaryScaling | None
    qk_norm: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    eps: float
    attention_dropout: float
    head: str | None
    classes: int
    tied: bool


class Llama(Module):
    """From token ids, `(batch, length)`, to logits, or without a head to the last hidden states."""

    def __init__(self, s: Settings, *, repeat: bool = False) -> None:
        self._settings, init = s, Normal(0.0, 0.02)
        norm = functools.partial(nn.RMSNorm, eps=s.eps)

        def block(window: int | None, rotary_base: float | None) -> nn.AttentionBlock:
            attention = nn.MultiHeadAttention(
                s.width,
                s.heads,
                kv_heads=s.kv_heads,
                head_size=s.head_size,
                causal=True,
                window=window,
                rotary_base=rotary_base,
                rotary_scaling=s.rotary_scaling if rotary_base else None,
                qk_norm=norm if s.qk_norm else None,
                bias=s.qkv_bias,
                out_bias=s.out_bias,
                dropout=s.attention_dropout,
                weight_init=init,
            )
            mlp = nn.FeedForward(
                s.width,
                s.hidden,
                gated=True,
                activation=s.activation,
                bias=s.mlp_bias,
                weight_init=init,
            )
            return nn.AttentionBlock(attention, mlp, norm=norm)

        self.tokens = nn.Embedding(s.vocabulary, s.width, weight_init=init)
        self.blocks = stacks.stack([*map(block, s.windows, s.rotary_bases)], repeat)
        self.norm = norm(s.width)
        outputs = s.classes if s.head == "sequence" else s.vocabulary
        own = s.head and not s.tied
        self.head = nn.Linear(s.width, outputs, bias=False, weight_init=init) if own else None

    def __call__(self, tokens: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
        """Run the decoder, and apply the head if the model has one.

        Args:
            tokens: Token ids, `(batch, length)`.
            mask: True or 1 on the real tokens, `(batch, length)`. Padding may be on either side.

        Returns:
            The logits of each next token, `(batch, length, vocabulary)`. A classifier reads the
            last token that is not padding, and gives `(batch, classes)`. Without a head, it is the
            last hidden states, `(batch, length, width)`.
        """
        x = self._embed(tokens, mask)
        positions = stacks.positions_of(mask, 0, x.shape[-2])

        def advance(block: Any, x: jax.Array, _: None) -> tuple[jax.Array, None]:
            return block(x, key_mask=mask, positions=_if_rotary(block, positions)), None

        x = self.norm(stacks.scan(self.blocks, advance, x)[0])
        if self._settings.head == "sequence":
            padding = -1 if self._settings.padding is None else self._settings.padding
            real = jnp.asarray(tokens) != padding if mask is None else mask
            real = jnp.broadcast_to(real, x.shape[:-1]) != 0
            last = real.cumsum(-1).argmax(-1)
            x = jnp.take_along_axis(x, last[..., None, None], -2)[..., 0, :]
        return self._logits(x) if self._settings.head else x

    def init_cache(self, batch: int, capacity: int) -> Tree:
        """An empty cache for `decode`, with room for `capacity` tokens."""
        if self._settings.head != "words":
            raise ArgumentError("this checkpoint has no head for words, so it cannot generate")
        return stacks.empty_caches(self.blocks, batch, capacity)

    @as_layer
    def decode(
        self, tokens: ArrayLike, cache: Tree, *, mask: ArrayLike | None = None
    ) -> tuple[jax.Array, Tree]:
        """The logits after `tokens`, and the cache that has them. `mask` covers the whole cache."""
        warn_unless_decoded_alike(self)
        new = stacks.extent(cache)[0], jnp.shape(tokens)[-1]
        x, positions = (
            self._embed(tokens, stacks.new_part(mask, *new)),
            stacks.positions_of(mask, *new),
        )

        def advance(block: Any, x: jax.Array, own: nn.KVCache) -> Any:
            return block.decode(x, own, key_mask=mask, positions=_if_rotary(block, positions))

        x, cache = stacks.scan(self.blocks, advance, x, cache)
        return self._logits(self.norm(x[:, -1])), cache

    def _embed(self, tokens: ArrayLike, mask: ArrayLike | None) -> jax.Array:
        tokens = stacks.read_tokens(tokens, mask, self.tokens.count)
        return stacks.untrained_at(self._settings.padding, tokens, self.tokens(tokens))

    def _logits(self, x: jax.Array) -> jax.Array:
        return self.tokens.attend(x) if self.head is None else self.head(x)


def _if_rotary(block: Any, positions: jax.Array) -> jax.Array | None:
    return positions if block.attention.rotary_base else None
