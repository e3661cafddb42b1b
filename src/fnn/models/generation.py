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
    stream: Callable[[NDArray[Any]], object] | None = None,
    buffers: Buffers | None = None,
) -> jax.Array:
    """The next `steps` tokens after each prompt, `(batch, steps)`. For NaN logits, the token is -1.

    Prompts and `steps` are rounded up to a few sizes, and each size is compiled once.

    Args:
        model: It has `decode(tokens, cache, *, mask) -> (logits, cache)`, for the logits after the
            last of `tokens`, and `init_cache(batch, capacity)`. `mask`, `(batch, capacity)`, is
            False at the padding; a `decode` without it takes prompts of one length. In place of
            `init_cache`, an encoder-decoder has `begin(tokens, capacity, *, mask)`, which gives the
            decoder's first input and a cache, and its `decode` gets no mask. Ids and lengths are
            checked against its Embeddings `tokens` and `positions`, if it has such.
        prompt: Token ids, `(batch, length)`, or a list of prompts of any lengths.
        key: Without it, the likeliest token is taken.
        temperature: Divides the logits. It is 1 by default, and 0 is greedy.
        top_k, top_p: Draw from so many of the likeliest tokens, and of those from the fewest that
            hold this share of the probability.
        repetition_penalty: Divides the positive logits of the tokens so far, and multiplies their
            negative ones.
        mask: True or 1 on the real tokens of `prompt`.
        stop: Tokens that end a row, as its last. The work ends when all rows have.
        fill: What follows a row's end. By default it is the first of `stop`.
        stream: Is called with each step's tokens, `(batch,)`, as they come.
        buffers: Those of a model that has any.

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
    whole = real.__array_namespace__().pad(real, [(0, 0), (0, room - 1)], constant_values=True)
    job = _Job(params, buffers or {}, choice, stops, whole if _takes_mask(model) else None)

    progress = _begin(model, job, tokens, real, room)
    if stream is None:
        return _on_device(_result(_go_on(model, job, progress, steps), steps, fill))
    for count in range(1, steps + 1):
        progress = _go_on(model, job, progress, count)
        stream(_result(progress, count, fill)[:, -1])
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
