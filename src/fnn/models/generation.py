"""Generating tokens from any model that can decode from a cache."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpy.typing import NDArray

from fnn.checks.arguments import check_int
from fnn.core.context import Buffers, Context, Params
from fnn.core.dtypes import namespace
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.module import Module, call
from fnn.core.paths import Tree
from fnn.core.rewriting import modules
from fnn.models import prompts
from fnn.models.gpt2 import GPT2
from fnn.models.sampling import Sampler, sampler
from fnn.nn.embedding import Embedding
from fnn.ops.products import decoding


class _Job(NamedTuple):
    """What stays the same through a call. `mask` covers the whole cache."""

    params: Params
    buffers: Buffers
    sampler: Sampler
    stop: Any
    mask: Any


class _Progress(NamedTuple):
    """The first `step` columns of `tokens` are chosen. `lengths` leaves out those after a stop."""

    cache: Tree
    tokens: jax.Array
    seen: jax.Array | None
    lengths: jax.Array
    ended: jax.Array
    step: jax.Array


def generate(
    model: Module,
    params: Params,
    prompt: ArrayLike | Sequence[Sequence[int]],
    steps: int,
    *,
    key: jax.Array | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    mask: ArrayLike | None = None,
    stop: int | Sequence[int] | None = None,
    fill: int | None = None,
    on_tokens: Callable[[NDArray[Any]], object] | None = None,
    buffers: Buffers | None = None,
) -> jax.Array:
    """Continue each prompt with a language model, one token at a time.

    Without a `key` it takes the likeliest token at each step, and with one it samples. Unlike
    `generate` in transformers, it returns only the new tokens, and it reads no settings from a
    checkpoint. The prompts' length and `steps` are each rounded up to 16, 32, 48, 64, 96, 128 and
    so on, and each pair of sizes is compiled once.

    A model of your own needs two methods. `init_cache(batch, capacity)` returns an empty cache.
    `decode(tokens, cache, *, mask)` returns the logits after the last of `tokens`,
    `(batch, vocabulary)`, and the new cache. Its `mask`, `(batch, capacity)`, is False at the
    padding. If `decode` takes no `mask`, all prompts must have the same length, and no size is
    rounded. If the model has Embeddings named `tokens` and `positions`, the prompts' ids and
    lengths are checked against them.

    An encoder-decoder has `begin(tokens, capacity, *, mask)` in place of `init_cache`. That method
    returns the decoder's first input and a cache, and `decode` is then given no mask.

    Args:
        model: A `GPT2`, a language model from `pretrained`, or your own. It runs in evaluation
            mode.
        params: The model's weights, from `init`, `pretrained` or training.
        prompt: Token ids, `(batch, length)`, or a list of prompts of any lengths.
        steps: The most tokens to add to each prompt, like `max_new_tokens` in transformers.
        key: The random key to sample with, such as `jax.random.key(0)`. The same key gives the same
            tokens.
        temperature: The logits are divided by it before sampling. It is 1 by default, and 0 always
            takes the likeliest token.
        top_k: Sample from only this many of the likeliest tokens. By default there is no limit,
            where transformers has 50.
        top_p: Sample from only the fewest likeliest tokens that hold this share of the probability.
            It applies after `top_k`.
        repetition_penalty: Above 1, it discourages the tokens that the text already has. Their
            positive logits are divided by it, and their negative ones are multiplied by it.
        mask: For a `prompt` that is already padded, True or 1 on its real tokens, in its shape. The
            padding may be on either side.
        stop: One or more tokens that end a row. The stop token is kept as the row's last, and the
            work ends early once every row has ended.
        fill: The id that pads a row after its end. By default it is the first of `stop`.
        on_tokens: A function that is called after each step with that step's tokens, `(batch,)`.
        buffers: The model's buffers, if it has any.

    Returns:
        The new token ids, `(batch, steps)`, without the prompts. Where the logits held NaN, the id
        is -1.

    Raises:
        ShapeError: `prompt` is not rows of integers, `mask` does not fit it, the prompt and `steps`
            do not fit in the model's context, or `decode` returns logits of another rank.
        ArgumentError: `temperature`, `top_k` or `top_p` asks for sampling and there is no `key`; an
            option or a token id is out of range; a prompt has no real token; prompts of unequal
            length come with a `mask`; or the model lacks the methods above.

    >>> model = fnn.models.GPT2(100, context=32, width=16, depth=2, heads=2)
    >>> params, key = model.init(jax.random.key(0)), jax.random.key(1)
    >>> fnn.models.generate(model, params, [[1, 2], [3]], 5, key=key, top_p=0.9, stop=0).shape
    (2, 5)
    """
    tokens, real = prompts.read(prompt, mask, _count(model, "tokens"))
    stops = np.array(
        [check_int("stop", x, 0) for x in np.ravel(() if stop is None else stop).tolist()], "i4"
    )
    fill = int(stops[0] if stops.size else 0) if fill is None else check_int("fill", fill, -(2**31))
    length, room = _sizes(model, real, check_int("steps", steps))
    choice = sampler(key, temperature, top_k, top_p, repetition_penalty)
    tokens, real = prompts.resized(tokens, length), prompts.resized(real, length)
    whole = namespace(real).pad(real, [(0, 0), (0, room - 1)], constant_values=True)
    job = _Job(params, buffers or {}, choice, stops, whole if _takes_mask(model) else None)

    progress = _begin(model, job, tokens, real, room)
    if on_tokens is None:
        return _on_device(_result(_go_on(model, job, progress, steps), steps, fill))
    for count in range(1, steps + 1):
        progress = _go_on(model, job, progress, count)
        on_tokens(_result(progress, count, fill)[:, -1])
        if np.asarray(progress.ended).all():
            break
    return _on_device(_result(progress, steps, fill))


def _sizes(model: Any, real: Any, steps: int) -> tuple[int, int]:
    """The length of the padded prompts, and the room for new tokens."""
    if not hasattr(model, "decode") or not (
        hasattr(model, "init_cache") or hasattr(model, "begin")
    ):
        raise ArgumentError(f"{type(model).__name__} lacks decode and init_cache, to generate with")
    known = isinstance(real, np.ndarray)
    longest = int(real.sum(1).max()) if known else real.shape[1]
    context = _count(model, "positions")
    if context and longest + steps - 1 > context:
        raise ShapeError(
            f"expected a prompt (batch, length) that fits, with {steps} more tokens, in the "
            f"context of {context}; got {(len(real), longest)}"
        )
    if hasattr(model, "begin") or _takes_mask(model):
        return prompts.bucket(longest), prompts.bucket(steps)
    if not (known and real[:, -longest:].all()):
        raise ArgumentError(f"{type(model).__name__}.decode takes no mask, so it cannot be padded")
    return longest, steps


def _takes_mask(model: Any) -> bool:
    """fnn's models hand the mask to their blocks, which the user may have replaced."""

    def takes(layer: Any, name: str) -> bool:
        return not hasattr(layer, "decode") or name in inspect.signature(layer.decode).parameters

    blocks = (
        layer for _, layer in modules(model) if isinstance(model, GPT2) and layer is not model
    )
    own = not hasattr(model, "begin") and takes(model, "mask")
    return own and all(takes(block, "key_mask") for block in blocks)


def _count(model: Any, name: str) -> int | None:
    table = getattr(model, name, None)
    return table.count if isinstance(table, Embedding) else None


@functools.partial(jax.jit, static_argnames=("model", "room"))
def _begin(model: Any, job: _Job, tokens: jax.Array, real: jax.Array, room: int) -> _Progress:
    """Read the prompts, and choose the first tokens."""
    batch = tokens.shape[0]
    if hasattr(model, "begin"):
        tokens, cache = _run(model, job, lambda m: m.begin(tokens, room, mask=real))
        real = jnp.ones(tokens.shape, bool)
    else:
        cache = _run(model, job, lambda m: m.init_cache(batch, tokens.shape[1] + room - 1))
    logits, cache = _decode(model, job, tokens, cache)
    seen = None
    if job.sampler.penalty is not None:
        seen = jnp.zeros(logits.shape, bool).at[jnp.arange(batch)[:, None], tokens].max(real)
    nothing = jnp.zeros(batch, jnp.int32)
    empty = jnp.zeros((batch, room), jnp.int32)
    return _extend(job, _Progress(cache, empty, seen, nothing, nothing != 0, jnp.int32(0)), logits)


@functools.partial(jax.jit, static_argnames="model", donate_argnames="progress")
def _go_on(model: Any, job: _Job, progress: _Progress, until: int) -> _Progress:
    def advance(now: _Progress) -> _Progress:
        logits, cache = _decode(model, job, now.tokens[:, now.step - 1, None], now.cache)
        return _extend(job, now._replace(cache=cache), logits)

    return jax.lax.while_loop(lambda now: (now.step < until) & ~now.ended.all(), advance, progress)


def _extend(job: _Job, now: _Progress, logits: jax.Array) -> _Progress:
    token = job.sampler.choose(logits, now.seen, now.step).astype(jnp.int32)
    return _Progress(
        now.cache,
        now.tokens.at[:, now.step].set(token),
        None if now.seen is None else now.seen.at[jnp.arange(token.shape[0]), token].set(True),
        now.lengths + ~now.ended,
        now.ended | (token[:, None] == job.stop).any(1),
        now.step + 1,
    )


def _decode(model: Any, job: _Job, tokens: jax.Array, cache: Tree) -> Any:
    options = {} if job.mask is None else {"mask": job.mask}
    logits, cache = _run(model, job, lambda m: m.decode(tokens, cache, **options))
    if logits.ndim != 2:
        raise ShapeError(
            f"decode must give the last token's logits, (batch, vocabulary); got {logits.shape}"
        )
    return logits, cache


def _run(model: Any, job: _Job, fn: Callable[[Any], Any]) -> Any:
    with decoding():
        return call(fn, model, job.params, Context(train=False, buffers=job.buffers))[0]


def _result(progress: _Progress, steps: int, fill: int) -> Any:
    """On the host where it can be, so that another number of steps compiles nothing."""
    xp: Any = jnp if isinstance(progress.tokens, jax.core.Tracer) else np
    tokens, lengths = xp.asarray(progress.tokens), xp.asarray(progress.lengths)
    return xp.where(np.arange(steps) < lengths[:, None], tokens[:, :steps], fill)


def _on_device(tokens: Any) -> jax.Array:
    """`jnp.asarray` would compile a copy for each shape."""
    placed: jax.Array = jax.device_put(tokens)
    return placed
