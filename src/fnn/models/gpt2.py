"""GPT-2."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn import nn
from fnn.checks.arguments import check_int
from fnn.core.dtypes import to_array
from fnn.core.errors import ShapeError
from fnn.core.module import Module, as_layer
from fnn.core.paths import Tree
from fnn.init import Normal
from fnn.interop.conventions import TorchConvention
from fnn.models import stacks
from fnn.models.source import Source
from fnn.nn.attention import warn_unless_decoded_alike
from fnn.ops.products import add_shared


class GPT2(Module):
    """From token ids, `(batch, length)`, to logits, `(batch, length, vocabulary)`.

    The defaults are those of the smallest GPT-2, but without dropout. The output layer is tied to
    the embedding. With `repeat`, `blocks` is one `fnn.nn.Repeat`, and depth costs no compile time.
    `attention_dropout` and `embedding_dropout` replace `dropout` in those places.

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
        dense_in_out=True,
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
        """`mask` is True or 1 on real tokens. Padding takes up no position."""
        x = self._embed(tokens, mask, 0)
        x = stacks.through(self.blocks, x, **_masking(mask))
        return self.tokens.attend(self.norm(x))

    def init_cache(self, batch: int, capacity: int) -> Tree:
        """An empty cache for `decode`, with room for `capacity` tokens."""
        return stacks.empty_caches(self.blocks, batch, capacity)

    @as_layer
    def decode(
        self, tokens: ArrayLike, cache: Tree, *, mask: ArrayLike | None = None
    ) -> tuple[jax.Array, Tree]:
        """The logits after `tokens`, `(batch, vocabulary)`, and the cache that has them in it.

        `mask` covers the whole cache.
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
        places = self.positions(stacks.positions_of(mask, start, *count))
        return self.drop(add_shared(self.tokens(tokens), places))


def _masking(mask: ArrayLike | None) -> dict[str, Any]:
    """A block of the user's own need take no mask until there is one."""
    return {} if mask is None else {"key_mask": mask}
