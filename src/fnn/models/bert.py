"""BERT, and with it RoBERTa, XLM-RoBERTa and DistilBERT."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn import nn
from fnn.core.declarations import param
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.module import Module, as_layer
from fnn.init import Constant, Normal
from fnn.models import stacks
from fnn.ops.products import add_shared


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """`head` gives logits for masked "words", for the "sequence", or for each of its "tokens"."""

    variant: Literal["bert", "roberta", "distilbert"]
    vocabulary: int
    context: int
    segments: int
    padding: int | None
    width: int
    depth: int
    heads: int
    hidden: int
    activation: Callable[[jax.Array], jax.Array]
    eps: float
    dropout: float
    attention_dropout: float
    head_dropout: float
    head: str | None
    classes: int
    pooler: bool
    tied: bool


class BERT(Module):
    """From token ids, `(batch, length)`, to the last hidden states, or to a head's logits."""

    def __init__(self, s: Settings, *, repeat: bool = False) -> None:
        self._settings, init = s, Normal(0.0, 0.02)
        norm = functools.partial(nn.LayerNorm, eps=s.eps)
        dense = functools.partial(nn.Linear, s.width, weight_init=init)

        def block() -> nn.AttentionBlock:
            return nn.AttentionBlock(
                nn.MultiHeadAttention(
                    s.width, s.heads, dropout=s.attention_dropout, weight_init=init
                ),
                nn.FeedForward(s.width, s.hidden, activation=s.activation, weight_init=init),
                norm=norm,
                norm_first=False,
                dropout=(0.0 if s.variant == "distilbert" else s.dropout, s.dropout),
            )

        self.tokens = nn.Embedding(s.vocabulary, s.width, weight_init=init)
        self.positions = nn.Embedding(s.context, s.width, weight_init=init)
        self.segments = nn.Embedding(s.segments, s.width, weight_init=init) if s.segments else None
        self.norm, self.drop = norm(s.width), nn.Dropout(s.dropout)
        self.blocks = stacks.stack([block() for _ in range(s.depth)], repeat)
        self.pooler = dense(s.width) if s.pooler else None
        if s.head == "words":
            self.transform, self.word_norm = dense(s.width), norm(s.width)
            self.words = None if s.tied else dense(s.vocabulary, bias=False)
            self.word_bias = param((s.vocabulary,), Constant())
        elif s.head:
            self.head_drop, self.head = nn.Dropout(s.head_dropout), dense(s.classes)

    def __call__(
        self, tokens: ArrayLike, *, mask: ArrayLike | None = None, segments: ArrayLike | None = None
    ) -> jax.Array:
        """Encode the tokens, and apply the head if the model has one.

        Args:
            tokens: Token ids, `(batch, length)`.
            mask: True or 1 on the real tokens, `(batch, length)`.
            segments: For pairs of texts, the text that each token belongs to, `(batch, length)`.

        Returns:
            Logits: `(batch, length, vocabulary)` for masked words, `(batch, classes)` for the
            sequence, or `(batch, length, classes)` for its tokens. Without a head, it is the last
            hidden states, `(batch, length, width)`.
        """
        x, s = self.encode(tokens, mask=mask, segments=segments), self._settings
        if s.head == "words":
            activation = nn.GELU() if s.variant == "roberta" else s.activation
            x = self.word_norm(activation(self.transform(x)))
            logits = self.tokens.attend(x) if self.words is None else self.words(x)
            return add_shared(logits, self.word_bias)
        if s.head == "sequence":
            x = self._pool(self.head_drop(x[..., :1, :]) if s.variant == "roberta" else x)
        return self.head(self.head_drop(x)) if s.head else x

    @as_layer
    def encode(
        self, tokens: ArrayLike, *, mask: ArrayLike | None = None, segments: ArrayLike | None = None
    ) -> jax.Array:
        """The last hidden states, `(batch, length, width)`."""
        s = self._settings
        tokens = stacks.read_tokens(tokens, mask, s.vocabulary)
        x = stacks.untrained_at(s.padding, tokens, self.tokens(tokens))
        if self.segments is not None:
            ids = jnp.zeros(1, jnp.int32) if segments is None else segments
            x = add_shared(x, self.segments(ids))
        elif segments is not None:
            raise ArgumentError("DistilBERT has no segments")
        x = self.drop(self.norm(add_shared(x, self._places(tokens))))
        hidden: jax.Array = stacks.through(self.blocks, x, key_mask=mask)
        return hidden

    @as_layer
    def _pool(self, hidden: jax.Array) -> jax.Array:
        """The pooler's output, `(batch, width)`, from the first token's hidden state."""
        if self.pooler is None:
            raise ArgumentError("this checkpoint has no pooler")
        activation = jax.nn.relu if self._settings.variant == "distilbert" else jnp.tanh
        return activation(self.pooler(hidden[..., 0, :]))

    def _places(self, tokens: jax.Array) -> jax.Array:
        """RoBERTa counts the tokens that are no padding, from the padding's id on."""
        s = self._settings
        first = (s.padding or 0) + 1 if s.variant == "roberta" else 0
        if tokens.shape[-1] > s.context - first:
            raise ShapeError(f"expected at most {s.context - first} tokens; got {tokens.shape}")
        if not first:
            return self.positions(jnp.arange(tokens.shape[-1]))
        real = tokens != first - 1
        ids = real.cumsum(-1) * real + first - 1
        return stacks.untrained_at(s.padding, ids, self.positions(ids))
