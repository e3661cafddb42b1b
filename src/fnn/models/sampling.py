"""Choosing the next token from its logits."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from fnn.checks.arguments import check_int, check_real
from fnn.core.errors import ArgumentError


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sampler:
    """Its numbers are traced, so that other values need no compilation. None leaves a step out."""

    key: jax.Array | None
    temperature: Any
    top_p: Any
    penalty: Any
    top_k: int | None = dataclasses.field(metadata={"static": True})

    def choose(self, logits: jax.Array, seen: jax.Array | None, step: Any) -> jax.Array:
        """A token for each row, or -1 for one with NaN. `seen` marks the tokens so far."""
        scores = logits.astype(jnp.float32)
        if seen is not None:
            lowered = jnp.where(scores > 0, scores / self.penalty, scores * self.penalty)
            scores = jnp.where(seen, lowered, scores)
        if self.key is not None:
            if self.top_k is not None:
                best, which = jax.lax.top_k(scores, min(self.top_k, scores.shape[-1]))
                scores = jnp.put_along_axis(scores - jnp.inf, which, best, -1, inplace=False)
            scores /= self.temperature
            if self.top_p is not None:
                scores = jnp.where(_nucleus(jax.nn.softmax(scores), self.top_p), scores, -jnp.inf)
            scores += jax.random.gumbel(jax.random.fold_in(self.key, step), scores.shape)
        return jnp.where(jnp.isnan(logits).any(-1), -1, scores.argmax(-1))


def sampler(
    key: jax.Array | None,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    penalty: float | None,
) -> Sampler:
    if temperature is not None and check_real("temperature", temperature, 0) == 0:
        key = None
    elif key is None and (temperature, top_k, top_p) != (None, None, None):
        raise ArgumentError("sampling needs a key, such as key=jax.random.key(0)")
    return Sampler(
        key,
        float(temperature or 1),
        None if top_p is None else check_real("top_p", top_p, 0, 1),
        None if penalty is None else check_real("repetition_penalty", penalty, 1e-6),
        None if top_k is None else check_int("top_k", top_k),
    )


def _nucleus(chances: jax.Array, share: Any) -> jax.Array:
    """The fewest likeliest tokens that hold `share`. Their least chance is found bit by bit.

    On the CPU, sorting a vocabulary takes as long as a small model's step.
    """
    bits = chances.view(jnp.int32)  # which rise with a positive float

    def refine(i: jax.Array, least: jax.Array) -> jax.Array:
        higher = least | (1 << (29 - i)).astype(jnp.int32)
        held = jnp.where(bits >= higher, chances, 0).sum(-1, keepdims=True)
        return jnp.where((held >= share) & (held > 0), higher, least)

    found: jax.Array = jax.lax.fori_loop(0, 30, refine, jnp.zeros_like(bits[..., :1]))
    above, tied = (jnp.where(kept, chances, 0) for kept in (bits > found, bits == found))
    before = above.sum(-1, keepdims=True) + tied.cumsum(-1) - tied
    needed: jax.Array = (bits == found) & ((before < share) | (before == 0))
    return needed | (bits > found)
