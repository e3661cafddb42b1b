"""T5, and with it Flan-T5."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpy.typing import NDArray

from fnn import nn
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.module import Module, as_layer
from fnn.core.paths import Tree
from fnn.models import stacks
from fnn.nn.attention import warn_unless_decoded_alike


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """With `scaled`, the decoder's output is divided by the root of its width before the head."""

    vocabulary: int
    start: int
    width: int
    depth: int
    decoder_depth: int
    heads: int
    head_size: int
    hidden: int
    gated: bool
    activation: Callable[[jax.Array], jax.Array]
    buckets: int
    reach: int
    eps: float
    dropout: float
    head: str | None
    tied: bool
    scaled: bool


class Tower(Module):
    """The encoder or the decoder. Its blocks share one bias, which goes by distance."""

    def __init__(self, s: Settings, depth: int, decoder: bool, repeat: bool) -> None:
        self._settings, self._decoder = s, decoder
        norm = functools.partial(nn.RMSNorm, eps=s.eps)
        attention = functools.partial(
            nn.MultiHeadAttention,
            s.width,
            s.heads,
            head_size=s.head_size,
            scale=1.0,
            bias=False,
            dropout=s.dropout,
        )

        def block() -> nn.AttentionBlock:
            mlp = nn.FeedForward(
                s.width,
                s.hidden,
                gated=s.gated,
                activation=s.activation,
                bias=False,
                dropout=s.dropout,
            )
            cross = attention() if decoder else None
            return nn.AttentionBlock(
                attention(causal=decoder), mlp, cross_attention=cross, norm=norm, dropout=s.dropout
            )

        self.distances = nn.Embedding(s.buckets, s.heads)
        self.blocks = stacks.stack([block() for _ in range(depth)], repeat)
        self.norm, self.drop = norm(s.width), nn.Dropout(s.dropout)

    def __call__(self, x: jax.Array, *context: jax.Array, **masks: Any) -> jax.Array:
        if x.ndim != 3:
            raise ShapeError(f"expected ids of shape (batch, length); got {x.shape[:-1]}")
        bias = self.bias(0, x.shape[1], x.shape[1])
        x = stacks.through(self.blocks, self.drop(x), *context, bias=bias, **masks)
        return self.drop(self.norm(x))

    def bias(self, start: ArrayLike, queries: int, keys: int) -> jax.Array:
        """`(1, heads, queries, keys)`, for the queries from the place `start` on."""
        s = self._settings
        ahead = jnp.arange(keys) - (start + jnp.arange(queries))[:, None]
        buckets = jnp.asarray(_buckets(s.buckets, s.reach, self._decoder))
        bias = self.distances(buckets[ahead.clip(-s.reach, s.reach) + s.reach])
        return jnp.moveaxis(bias, -1, 0)[None]


class T5(Module):
    """From `tokens` and the decoder's `previous` ones to logits, or to the last hidden states."""

    def __init__(self, s: Settings, *, repeat: bool = False) -> None:
        self._settings = s
        self.tokens = nn.Embedding(s.vocabulary, s.width)
        self.encoder = Tower(s, s.depth, False, repeat)
        self.decoder: Any = Tower(s, s.decoder_depth, True, repeat) if s.decoder_depth else None
        self.head = nn.Linear(s.width, s.vocabulary, bias=False) if s.head and not s.tied else None

    @property
    def start(self) -> int:
        """The token with which `previous` begins."""
        return self._settings.start

    def __call__(
        self, tokens: ArrayLike, previous: ArrayLike | None = None, *, mask: ArrayLike | None = None
    ) -> jax.Array:
        """Encode `tokens`, and predict the token after each of `previous`.

        Args:
            tokens: The encoder's input ids, `(batch, length)`.
            previous: The decoder's input ids, `(batch, steps)`. They begin with `start` and are
                padded on the right. A model without a decoder takes none.
            mask: True or 1 on the real `tokens`, `(batch, length)`.

        Returns:
            Logits, `(batch, steps, vocabulary)`. Without a head it is the decoder's last hidden
            states, and without a decoder the encoder's.

        Raises:
            ArgumentError: `previous` is missing, or is given to a model without a decoder.
        """
        if (previous is None) != (self.decoder is None):
            raise ArgumentError("T5 takes the decoder's input, previous, unless it has no decoder")
        encoded = self.encode(tokens, mask=mask)
        if previous is None:
            return encoded
        x: jax.Array = self.decoder(self.tokens(previous), encoded, context_mask=mask)
        return self._logits(x) if self._settings.head else x

    @as_layer
    def encode(self, tokens: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
        """The encoder's last hidden states, `(batch, length, width)`."""
        x = self.tokens(stacks.read_tokens(tokens, mask, self.tokens.count))
        return self.encoder(x, key_mask=mask)

    def begin(
        self, tokens: jax.Array, capacity: int, *, mask: ArrayLike | None = None
    ) -> tuple[jax.Array, Tree]:
        """The decoder's first input, and a cache for `capacity` tokens that holds the encoding."""
        if not self._settings.head:
            raise ArgumentError("this checkpoint has no head for words, so it cannot generate")
        encoded, blocks = self.encode(tokens, mask=mask), self.decoder.blocks
        _, contexts = stacks.scan(
            blocks, lambda block, *_: (None, block.cache_context(encoded, context_mask=mask)), None
        )
        own = stacks.empty_caches(blocks, tokens.shape[0], capacity)
        return jnp.full((tokens.shape[0], 1), self.start), (own, contexts, mask)

    @as_layer
    def decode(self, tokens: ArrayLike, cache: Tree) -> tuple[jax.Array, Tree]:
        """The logits after the decoder's next `tokens`, and the cache that has them."""
        warn_unless_decoded_alike(self)
        (own, contexts, mask), x = cache, self.tokens(tokens)
        start, capacity = stacks.extent(own)
        bias = self.decoder.bias(start, x.shape[1], capacity)

        def advance(block: Any, x: jax.Array, caches: Tree) -> Any:
            return block.decode(x, *caches, context_mask=mask, bias=bias)

        both = [*zip(own, contexts, strict=True)] if isinstance(own, list) else (own, contexts)
        x, own = stacks.scan(self.decoder.blocks, advance, x, both)
        return self._logits(self.decoder.norm(x[:, -1])), (own, contexts, mask)

    def _logits(self, x: jax.Array) -> jax.Array:
        x = x * self._settings.width**-0.5 if self._settings.scaled else x
        return self.tokens.attend(x) if self.head is None else self.head(x)


def _buckets(count: int, reach: int, causal: bool) -> NDArray[np.int32]:
    """For each offset of a key from `-reach` to `reach`: near ones exactly, far ones by the log.

    In float32, since that decides the side on which an offset at a border falls.
    """
    ahead = np.arange(-reach, reach + 1)
    count, distance = (count, np.maximum(-ahead, 0)) if causal else (count // 2, abs(ahead))
    exact = count // 2
    logarithm = np.log(np.maximum(distance, exact).astype("f4") / exact, dtype=float).astype("f4")
    far = exact + (logarithm / math.log(reach / exact) * (count - exact)).astype(int)
    buckets = np.where(distance < exact, distance, np.minimum(far, count - 1))
    return (buckets if causal else buckets + count * (ahead > 0)).astype(np.int32)
