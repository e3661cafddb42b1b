"""GPT-2, and generation from it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn import nn
from fnn.checks.arguments import check_int, check_real
from fnn.checks.values import in_range
from fnn.core.context import Context, Params
from fnn.core.dtypes import to_array
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.module import Module, as_layer, call
from fnn.core.paths import Tree
from fnn.init import Normal
from fnn.interop.conventions import TorchConvention
from fnn.nn.attention import warn_unless_decoded_alike
from fnn.ops.products import add_shared


class GPT2(Module):
    """From token ids, `(batch, length)`, to logits, `(batch, length, vocabulary)`.

    The defaults are those of the smallest GPT-2, but without dropout. The output layer is tied to
    the embedding. With `repeat`, `blocks` is one `fnn.nn.Repeat`, and depth costs no compile time.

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
    ) -> None:
        init, gelu = Normal(0.0, 0.02), nn.GELU(approximate=True)
        block = functools.partial(
            nn.TransformerBlock,
            width,
            heads,
            causal=True,
            dropout=dropout,
            activation=gelu,
            weight_init=init,
        )
        self.tokens = nn.Embedding(vocabulary, width, weight_init=init)
        self.positions = nn.Embedding(context, width, weight_init=init)
        self.drop = nn.Dropout(dropout)
        self.depth = check_int("depth", depth)
        self.blocks: Any = nn.Repeat(block(), depth) if repeat else [block() for _ in range(depth)]
        self.norm = nn.LayerNorm(width)

    def __call__(self, tokens: ArrayLike) -> jax.Array:
        x = self._embed(tokens, 0)
        for block in self.blocks if isinstance(self.blocks, tuple) else [self.blocks]:
            x = block(x)
        return self.tokens.attend(self.norm(x))

    def init_cache(self, batch: int, capacity: int) -> Tree:
        """An empty cache for `decode`, with room for `capacity` tokens."""
        if isinstance(self.blocks, tuple):
            return [block.init_cache(batch, capacity) for block in self.blocks]
        one = self.blocks.layer.init_cache(batch, capacity)
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (self.depth, *x.shape)), one)

    @as_layer
    def decode(self, tokens: ArrayLike, cache: Tree) -> tuple[jax.Array, Tree]:
        """The logits after `tokens`, `(batch, vocabulary)`, and the cache that has them in it."""
        warn_unless_decoded_alike(self)
        if isinstance(self.blocks, tuple):
            x, cache = self._embed(tokens, cache[0].length), list(cache)
            for i, block in enumerate(self.blocks):
                x, cache[i] = block.decode(x, cache[i])
        else:
            x = self._embed(tokens, cache.length[0])
            x, cache = self.blocks.scan(lambda block, x, own: block.decode(x, own), x, cache)
        return self.tokens.attend(self.norm(x[:, -1])), cache

    def _embed(self, tokens: ArrayLike, start: ArrayLike) -> jax.Array:
        tokens = to_array(tokens, "tokens")
        if tokens.ndim < 1 or not 0 < tokens.shape[-1] <= self.positions.count:
            raise ShapeError(
                f"expected ids of shape (batch, 1 to {self.positions.count}); got {tokens.shape}"
            )
        places = self.positions(start + jnp.arange(tokens.shape[-1]))
        return self.drop(add_shared(self.tokens(tokens), places))


def generate(
    model: GPT2,
    params: Params,
    prompt: ArrayLike,
    steps: int,
    *,
    key: jax.Array | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
) -> jax.Array:
    """The next `steps` tokens, `(batch, steps)`, after prompts of one length, `(batch, length)`.

    Without a `key` it is greedy. With one it samples, at `temperature` (1 by default; 0 is greedy)
    and from the `top_k` likeliest tokens. It is compiled once for each shape, and caches keys and
    values. Where the model's logits are NaN, the token is -1.

    >>> model = fnn.models.GPT2(100, context=32, width=16, depth=2, heads=2)
    >>> params, key = model.init(jax.random.key(0)), jax.random.key(1)
    >>> fnn.models.generate(model, params, jnp.array([[1, 2]]), 5, key=key, top_k=10).shape
    (1, 5)
    """
    prompt = to_array(prompt, "the prompt")
    if prompt.ndim != 2 or prompt.shape[1] + check_int("steps", steps) - 1 > model.positions.count:
        raise ShapeError(
            f"expected a prompt (batch, length) that fits, with {steps} more tokens, in the "
            f"context of {model.positions.count}; got {prompt.shape}"
        )
    in_range(prompt, model.tokens.count, "token id")
    if temperature is not None and check_real("temperature", temperature, 0) == 0:
        key = None
    elif key is None and (temperature, top_k) != (None, None):
        raise ArgumentError("sampling needs a key, such as key=jax.random.key(0)")
    top_k = None if top_k is None else min(check_int("top_k", top_k), model.tokens.count)
    tokens: jax.Array = _generate(model, params, prompt, steps, key, temperature or 1.0, top_k)
    return tokens


@functools.partial(jax.jit, static_argnames=("model", "steps", "top_k"))
def _generate(
    model: GPT2,
    params: Params,
    prompt: jax.Array,
    steps: int,
    key: jax.Array | None,
    temperature: float,
    top_k: int | None,
) -> jax.Array:
    def advance(tokens: jax.Array, cache: Tree, step: ArrayLike) -> tuple[jax.Array, Tree]:
        (logits, cache), _ = call(
            lambda m: m.decode(tokens, cache), model, params, Context(train=False)
        )
        scores = logits.astype(jnp.float32)
        if key is not None:
            if top_k is not None:
                best, which = jax.lax.top_k(scores, top_k)
                scores = jnp.put_along_axis(scores - jnp.inf, which, best, -1, inplace=False)
            noise = jax.random.gumbel(jax.random.fold_in(key, step), scores.shape)
            scores = scores / temperature + noise
        return jnp.where(jnp.isnan(logits).any(-1), -1, scores.argmax(-1)), cache

    def body(carry: tuple[jax.Array, Tree], step: jax.Array) -> tuple[Tree, jax.Array]:
        token, cache = advance(carry[0][:, None], carry[1], step)
        return (token, cache), token

    first, cache = advance(
        prompt, model.init_cache(prompt.shape[0], prompt.shape[1] + steps - 1), 0
    )
    _, rest = jax.lax.scan(body, (first, cache), jnp.arange(1, steps))
    return jnp.concatenate([first[None], rest]).T
