"""A scan over time whose steps multiply their state by one weight."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from fnn.core.dtypes import widened
from fnn.ops.backward import Arrays, Passes
from fnn.ops.sums import add_shared

# From the input's gates, the state's gates and the state, to the next state. Its first is the
# output.
Update: TypeAlias = Callable[[jax.Array, jax.Array, Arrays], Arrays]


@functools.partial(jax.jit, static_argnums=(0, 1, 7))
def hoisted(
    update: Update,
    summed: bool,
    weight: jax.Array,
    bias: jax.Array,
    gates: jax.Array,
    real: jax.Array,
    state: Arrays,
    reverse: bool,
) -> Arrays:
    """The outputs, and then the parts of the last state. The weight's gradient is one product.

    `gates` is `(time, batch, width)`. A step that is not `real`, `(time, batch, 1)`, keeps the
    state.

    `summed` says that `update` uses only the sum of its two gates, so that one stack holds both.
    Each pass then overwrites that stack, which saves clearing another of its size.
    """

    def simply(weight: jax.Array, bias: jax.Array, gates: jax.Array, *rest: jax.Array) -> Arrays:
        weight, bias = widened(weight), widened(bias)  # in which the scan sums their gradients

        def step(before: Any, now: Arrays) -> tuple[Any, jax.Array]:
            held = add_shared(before[0] @ weight.astype(gates.dtype), bias)
            after = _masked(update, now[1], [now[0], held], before)
            return after, after[0]

        last, outputs = lax.scan(step, [*rest[1:]], (gates, rest[0]), reverse=reverse)
        return [outputs, *last]

    def forward(*inputs: jax.Array) -> tuple[Arrays, Arrays]:
        weight, bias, gates, real, *state = inputs

        def step(carry: Any, now: Arrays) -> tuple[Any, Any]:
            (before, stack), (t, counts) = carry, now
            held = before[0] @ weight + bias
            # Read after the write, or XLA may copy the whole stack at each step.
            stack = _set(stack, stack[t] + held if summed else held, t)
            rows = lax.optimization_barrier([stack[t]] if summed else [gates[t], held])
            after = _masked(update, counts, rows, before)
            return (after, stack), (after[0], before)

        start = state, gates if summed else jnp.zeros_like(gates)
        steps = [jnp.arange(len(gates)), real]
        (last, stack), (outputs, before) = lax.scan(step, start, steps, reverse=reverse)
        return [outputs, *last], [stack, *before]

    def backward(inputs: Arrays, saved: Arrays, cotangents: Arrays) -> Arrays:
        (weight, _, gates, real, *_), (stack, *before), (dys, *d_last) = inputs, saved, cotangents
        turned = lax.optimization_barrier(weight.T)

        def step(carry: Any, now: Arrays) -> tuple[Any, Arrays]:
            (d_after, stack), (t, dy, counts, *before) = carry, now
            rows = lax.optimization_barrier([stack[t]] if summed else [gates[t], stack[t]])
            _, back = jax.vjp(functools.partial(_masked, update, counts), rows, before)
            d_rows, (dh, *rest) = back([d_after[0] + dy, *d_after[1:]])
            d_rows = lax.optimization_barrier(d_rows)
            d_before = [dh + d_rows[-1] @ turned, *rest]
            if summed:
                return (d_before, _set(stack, d_rows[0], t)), []
            return (d_before, stack), d_rows

        steps = [jnp.arange(len(dys)), dys, real, *before]
        (d_state, stack), d_stacks = lax.scan(step, (d_last, stack), steps, reverse=not reverse)
        d_gates, d_held = (stack, stack) if summed else d_stacks
        d_weight = lax.collapse(before[0], 0, 2).T @ lax.collapse(d_held, 0, 2)
        return d_weight, d_held.sum((0, 1)), d_gates, jnp.zeros_like(real), *d_state

    return Passes(simply, forward, backward)(weight, bias, gates, real, *state)


def _set(stack: jax.Array, row: jax.Array, t: jax.Array) -> jax.Array:
    return jnp.asarray(lax.dynamic_update_index_in_dim(stack, row, t, 0))


def _masked(update: Update, counts: jax.Array, gates: Arrays, before: Arrays) -> Arrays:
    after = update(gates[0], gates[1] if len(gates) > 1 else jnp.zeros_like(gates[0]), before)
    return [jnp.where(counts, new, old) for new, old in zip(after, before, strict=True)]
