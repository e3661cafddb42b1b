"""A scan over time whose steps multiply their state by one weight."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from fnn.ops.backward import Arrays, Passes

# From the input's gates, the state's gates and the state, to the next state. Its first is the
# output.
Update: TypeAlias = Callable[[jax.Array, jax.Array, Arrays], Arrays]
Project: TypeAlias = Callable[[jax.Array], jax.Array]


def plain(
    update: Update,
    project: Project,
    gates: jax.Array,
    real: jax.Array,
    state: Arrays,
    reverse: bool,
) -> tuple[Arrays, tuple[jax.Array, jax.Array, Arrays]]:
    """The last state, and for each step its output, its state's gates, and the state it began at.

    `gates` is `(time, batch, width)`. A step that is not `real`, `(time, batch, 1)`, keeps the
    state.
    """

    def step(before: Arrays, now: Arrays) -> tuple[Arrays, tuple[jax.Array, jax.Array, Arrays]]:
        held = project(before[0])
        after = _masked(update, now[1], now[0], held, before)
        return after, (after[0], held, before)

    return lax.scan(step, list(state), (gates, real), reverse=reverse)


@functools.partial(jax.jit, static_argnums=(0, 6))
def hoisted(
    update: Update,
    weight: jax.Array,
    bias: jax.Array,
    gates: jax.Array,
    real: jax.Array,
    state: Arrays,
    reverse: bool,
) -> Arrays:
    """The outputs and last state of `plain`, with the weight's gradient outside the scan."""

    def forward(*inputs: jax.Array) -> tuple[Arrays, Arrays]:
        weight, bias, gates, real, *state = inputs
        last, (outputs, held, before) = plain(
            update, lambda h: h @ weight + bias, gates, real, state, reverse
        )
        return [outputs, *last], [held, *before]

    def backward(inputs: Arrays, saved: Arrays, cotangents: Arrays) -> Arrays:
        (weight, _, gates, real, *_), (held, *before), (dys, *d_last) = inputs, saved, cotangents
        turned = weight.T

        # Each step's gradients overwrite its gates, which saves clearing two arrays of that size.
        def step(carry: Any, now: Arrays) -> tuple[Any, None]:
            (d_after, stacks), (t, dy, counts, *before) = carry, now
            rows = lax.optimization_barrier([stack[t] for stack in stacks])
            _, back = jax.vjp(functools.partial(_masked, update, counts), *rows, before)
            *d_rows, (dh, *rest) = back([d_after[0] + dy, *d_after[1:]])
            d_rows = lax.optimization_barrier(d_rows)
            stacks = [
                lax.dynamic_update_index_in_dim(s, d, t, 0)
                for s, d in zip(stacks, d_rows, strict=True)
            ]
            return ([dh + d_rows[1] @ turned, *rest], stacks), None

        steps, start = [jnp.arange(len(dys)), dys, real, *before], (d_last, [gates, held])
        (d_state, (d_gates, d_held)), _ = lax.scan(step, start, steps, reverse=not reverse)
        d_weight = lax.collapse(before[0], 0, 2).T @ lax.collapse(d_held, 0, 2)
        return d_weight, d_held.sum((0, 1)), d_gates, jnp.zeros_like(real), *d_state

    return Passes(lambda *inputs: forward(*inputs)[0], forward, backward)(
        weight, bias, gates, real, *state
    )


def _masked(
    update: Update, counts: jax.Array, given: jax.Array, held: jax.Array, before: Arrays
) -> Arrays:
    after = update(given, held, before)
    return [jnp.where(counts, new, old) for new, old in zip(after, before, strict=True)]
