"""GPT-2."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn import nn
from fnn.checks.arguments import check_int
from fnn.checks.values import require
from fnn.core.dtypes import to_array
from fnn.core.errors import ShapeError
from fnn.core.module import Module, as_layer
from fnn.core.paths import Tree
from fnn.init import Normal
from fnn.interop.conventions import TorchConvention
from fnn.models import stacks
from fnn.models.source import Source
from fnn.nn.attention import warn_unless_decoded_alike
from fnn.nn.dropout import check_rate
from fnn.ops.products import add_shared


class GPT2(Module):
    """The GPT-2 language model, which predicts each token from those before it.

    The defaults are those of the smallest GPT-2, except that there is no dropout, where
    transformers has 0.1. The output layer shares its weights with the token embedding. For trained
    weights use `pretrained`, and to continue a text use `generate`.

    Args:
        vocabulary: The number of different tokens.
        context: The most tokens that a sequence can have.
        width: The size of the embeddings and of the hidden states.
        depth: The number of transformer blocks.
        heads: The number of attention heads. It must divide `width`.
        dropout: The rate of dropout on the embeddings, on the attention weights, and on the output
            of each attention and each MLP.
        repeat: Make `blocks` one `fnn.nn.Repeat` instead of a list. The block is then compiled once
            whatever the depth, and its parameters are stacked along a first axis of size `depth`.
        hidden: The width inside each block's MLP. By default it is `4 * width`.
        eps: What each LayerNorm adds to the variance.
        activation: The function inside each MLP. By default it is the tanh approximation of GELU.
        attention_dropout: A rate that replaces `dropout` for the attention weights.
        embedding_dropout: A rate that replaces `dropout` for the embeddings.

    Raises:
        ArgumentError: A size is not a positive integer, `heads` does not divide `width`, or a rate
            is not between 0 and 1.

    >>> model = fnn.models.GPT2(100, context=32, width=16, depth=2, heads=2)
    >>> model.apply(model.init(jax.random.key(0)), jnp.array([[1, 2, 3]])).shape
    (1, 3, 100)
    """

    torch_convention = TorchConvention(
        names={
            "tokens": "wte",
            "positions": "wpe",
            "norm": "ln_f",
            "blocks/*/norm1": "h.*.ln_1",
            "blocks/*/norm2": "h.*.ln_2",
            **{f"blocks/*/attention/{n}": "h.*.attn.c_attn" for n in ("query", "key", "value")},
            "blocks/*/attention/out": "h.*.attn.c_proj",
            "blocks/*/up": "h.*.mlp.c_fc",
            "blocks/*/down": "h.*.mlp.c_proj",
        },
        linear_in_out=True,
    )

    def __init__(
        self,
        vocabulary: int = 50257,
        *,
        context: int = 1024,
        width: int = 768,
        depth: int = 12,
        heads: int = 12,
        dropout: float = 0.0,
        repeat: bool = False,
        hidden: int | None = None,
        eps: float = 1e-5,
        activation: Callable[[jax.Array], jax.Array] = nn.GELU(approximate=True),
        attention_dropout: float | None = None,
        embedding_dropout: float | None = None,
    ) -> None:
        for name, size in {"vocabulary": vocabulary, "context": context, "width": width}.items():
            check_int(name, size)
        if hidden is not None:
            check_int("hidden", hidden)
        check_rate("dropout", dropout)
        check_rate("attention_dropout", attention_dropout or 0)
        check_rate("embedding_dropout", embedding_dropout or 0)
        init = Normal(0.0, 0.02)
        block = functools.partial(
            nn.TransformerBlock,
            width,
            heads,
            hidden=hidden,
            causal=True,
            dropout=dropout,
            attention_dropout=attention_dropout,
            activation=activation,
            eps=eps,
            weight_init=init,
        )
        self.tokens = nn.Embedding(vocabulary, width, weight_init=init)
        self.positions = nn.Embedding(context, width, weight_init=init)
        self.drop = nn.Dropout(dropout if embedding_dropout is None else embedding_dropout)
        self.depth = check_int("depth", depth)
        self.blocks: Any = nn.Repeat(block(), depth) if repeat else [block() for _ in range(depth)]
        self.norm = nn.LayerNorm(width, eps=eps)
        self._source = Source()

    def __call__(self, tokens: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
        """Predict the next token at every position.

        Args:
            tokens: Token ids, `(batch, length)`.
            mask: True or 1 on the real tokens and False or 0 on the padding, `(batch, length)`.
                Padding takes up no position, so it may be on either side.

        Returns:
            Logits, `(batch, length, vocabulary)`. Those at position `i` are for token `i + 1`.

        Raises:
            ShapeError: `tokens` is empty or holds no integers, `mask` does not fit it, or there is
                no mask and `length` exceeds `context`.
            ArgumentError: An id is outside the vocabulary, or `mask` marks more than `context` real
                tokens in a row. Under `jax.jit` these give NaN instead.
        """
        x = self._embed(tokens, mask, 0)
        x = stacks.through(self.blocks, x, **_masking(mask))
        return self.tokens.attend(self.norm(x))

    def init_cache(self, batch: int, capacity: int) -> Tree:
        """Make an empty cache of attention keys and values for `decode`. It needs no parameters.

        Args:
            batch: The number of sequences that are decoded together.
            capacity: The most tokens that each sequence will have, counting prompt and padding.

        Returns:
            A list with an `fnn.nn.KVCache` for each block. With `repeat`, it is one `KVCache` whose
            arrays have a first axis of size `depth`.

        Raises:
            ArgumentError: `capacity` is not a positive integer.
        """
        return stacks.empty_caches(self.blocks, batch, capacity)

    @as_layer
    def decode(
        self, tokens: ArrayLike, cache: Tree, *, mask: ArrayLike | None = None
    ) -> tuple[jax.Array, Tree]:
        """Read more tokens after those in `cache`, and predict the one that follows.

        `generate` calls this for you. To write a loop of your own, run it with `fnn.call`, which
        supplies the parameters.

        Args:
            tokens: The ids that the cache has not seen yet, `(batch, new)`.
            cache: What `init_cache` or the previous call returned. It is not modified.
            mask: False or 0 on the padding. It covers the whole cache, `(batch, capacity)`.

        Returns:
            The logits after the last of `tokens`, `(batch, vocabulary)`, and a new cache that
            includes `tokens`.

        Raises:
            ShapeError: `tokens` is empty, or it or `mask` does not fit the cache.
            ArgumentError: An id is outside the vocabulary, or the cache or the context is full.
                Under `jax.jit` these give NaN instead.

        >>> model = fnn.models.GPT2(100, context=32, width=16, depth=1, heads=2)
        >>> params, ctx = model.init(jax.random.key(0)), fnn.Context(train=False)
        >>> tokens, cache = jnp.array([[1, 2, 3]]), model.init_cache(1, 8)
        >>> (logits, cache), _ = fnn.call(fnn.models.GPT2.decode, model, params, ctx, tokens, cache)
        >>> logits.shape, int(cache[0].length)
        ((1, 100), 3)
        """
        warn_unless_decoded_alike(self)
        cache = [*cache] if isinstance(cache, tuple) else cache
        x = self._embed(tokens, mask, stacks.extent(cache)[0])
        x, cache = stacks.scan(
            self.blocks, lambda block, x, own: block.decode(x, own, **_masking(mask)), x, cache
        )
        return self.tokens.attend(self.norm(x[:, -1])), cache

    def _embed(self, tokens: ArrayLike, mask: ArrayLike | None, start: ArrayLike) -> jax.Array:
        count = jnp.shape(tokens := to_array(tokens, "tokens"))[-1:]
        if not count or count == (0,) or (mask is None and count[0] > self.positions.count):
            raise ShapeError(
                f"expected ids of shape (batch, 1 to {self.positions.count}); got {tokens.shape}"
            )
        tokens = stacks.read_tokens(tokens, stacks.new_part(mask, start, *count), self.tokens.count)
        places, most = stacks.positions_of(mask, start, *count), self.positions.count
        require(places < most, places, f"a row has more real tokens than the context of {most}")
        return self.drop(add_shared(self.tokens(tokens), self.positions(places)))


def _masking(mask: ArrayLike | None) -> dict[str, Any]:
    """A block of the user's own need take no mask until there is one."""
    return {} if mask is None else {"key_mask": mask}
