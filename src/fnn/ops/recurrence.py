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

# Up to this many rows, the state is the operand that the CPU's product should repack at each step.
_FEW_ROWS = 32


def plain(
    update: Update,
    project: Project,
    gates: jax.Array,
    real: jax.Array,
    state: Arrays,
    reverse: bool,
) -> Arrays:
    """The outputs, and then the parts of the last state.

    `gates` is `(time, batch, width)`. A step that is not `real`, `(time, batch, 1)`, keeps the
    state.
    """

    def step(before: Any, now: Arrays) -> tuple[Any, jax.Array]:
        after = _masked(update, now[1], [now[0], project(before[0])], before)
        return after, after[0]

    last, outputs = lax.scan(step, list(state), (gates, real), reverse=reverse)
    return [outputs, *last]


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
    """As `plain`, with the weight's gradient outside the scan.

    `summed` says that `update` uses only the sum of its two gates, so that one stack holds both.
    Each pass overwrites the stacks that it reads, which saves clearing arrays of that size.
    """

    def simply(weight: jax.Array, bias: jax.Array, gates: jax.Array, *rest: jax.Array) -> Arrays:
        return plain(update, lambda h: h @ weight + bias, gates, rest[0], rest[1:], reverse)

    def forward(*inputs: jax.Array) -> tuple[Arrays, Arrays]:
        weight, bias, gates, real, *state = inputs
        product = _times(weight)

        def step(carry: Any, now: Arrays) -> tuple[Any, Any]:
            (before, stack), (t, counts) = carry, now
            held = product(before[0]) + bias
            rows = lax.optimization_barrier([stack[t] + held] if summed else [gates[t], held])
            after = _masked(update, counts, rows, before)
            return (after, _set(stack, rows[-1], t)), (after[0], before)

        start = state, gates if summed else jnp.zeros_like(gates)
        steps = [jnp.arange(len(gates)), real]
        (last, stack), (outputs, before) = lax.scan(step, start, steps, reverse=reverse)
        return [outputs, *last], [stack, *before]

    def backward(inputs: Arrays, saved: Arrays, cotangents: Arrays) -> Arrays:
        (weight, _, gates, real, *_), (stack, *before), (dys, *d_last) = inputs, saved, cotangents
        product = _times(weight.T)

        def step(carry: Any, now: Arrays) -> tuple[Any, None]:
            (d_after, stacks), (t, dy, counts, *before) = carry, now
            rows = lax.optimization_barrier([stack[t] for stack in stacks])
            _, back = jax.vjp(functools.partial(_masked, update, counts), rows, before)
            d_rows, (dh, *rest) = back([d_after[0] + dy, *d_after[1:]])
            d_rows = lax.optimization_barrier(d_rows)
            stacks = [_set(stack, row, t) for stack, row in zip(stacks, d_rows, strict=True)]
            return ([dh + product(d_rows[-1]), *rest], stacks), None

        start = d_last, [stack] if summed else [gates, stack]
        steps = [jnp.arange(len(dys)), dys, real, *before]
        (d_state, d_stacks), _ = lax.scan(step, start, steps, reverse=not reverse)
        d_gates, d_held = d_stacks[0], d_stacks[-1]
        d_weight = lax.collapse(before[0], 0, 2).T @ lax.collapse(d_held, 0, 2)
        return d_weight, d_held.sum((0, 1)), d_gates, jnp.zeros_like(real), *d_state

    return Passes(simply, forward, backward)(weight, bias, gates, real, *state)


def _times(weight: jax.Array) -> Project:
    turned = lax.optimization_barrier(weight.T)

    def turned_product(h: jax.Array) -> jax.Array:
        y: jax.Array = lax.optimization_barrier(jnp.inner(turned, h))
        return y.T

    def product(h: jax.Array) -> jax.Array:
        if jax.export.is_symbolic_dim(h.shape[0]) or h.shape[0] > _FEW_ROWS:
            return h @ weight
        y: jax.Array = lax.platform_dependent(h, cpu=turned_product, default=lambda h: h @ weight)
        return y

    return product


def _set(stack: jax.Array, row: jax.Array, t: jax.Array) -> jax.Array:
    return jnp.asarray(lax.dynamic_update_index_in_dim(stack, row, t, 0))


def _masked(update: Update, counts: jax.Array, gates: Arrays, before: Arrays) -> Arrays:
    after = update(gates[0], gates[1] if len(gates) > 1 else jnp.zeros_like(gates[0]), before)
    return [jnp.where(counts, new, old) for new, old in zip(after, before, strict=True)]
