"""Running any recurrent cell over time, one call for each step."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp

from fnn.core.context import Context
from fnn.core.effects import binding_of, commit, unbind
from fnn.core.errors import ShapeError
from fnn.core.module import Module, bind_and_run
from fnn.core.paths import Tree, describe
from fnn.ops.windows import is_free


def step_by_step(
    cell: Module, x: jax.Array, state: Tree, real: jax.Array, reverse: bool
) -> tuple[jax.Array, Tree]:
    """The outputs and last state of the bound `cell(x, state)` over `(time, batch, features)`.

    `real`, `(time, batch, 1)`, marks the steps within each sequence's length.
    """
    params, ctx = unbind(cell)
    run = partial(bind_and_run, cell, params, derived=binding_of(cell).all_derived())

    def step(carry: tuple[Context, Tree], now: Tree) -> tuple[tuple[Context, Tree], jax.Array]:
        (ctx, before), (x, real) = carry, now
        result, moved = run(ctx, lambda bound: bound(x, before))
        y, after = _checked(cell, result, x)
        buffers = jax.tree.map(partial(jnp.where, real.any()), moved.buffers, ctx.buffers)
        ctx = dataclasses.replace(moved, buffers=buffers)
        before = jax.tree.map(jnp.zeros_like, after) if before is None else before
        return (ctx, jax.tree.map(lambda new, old: _where(real, new, old), after, before)), y

    x = _reversed(x, real) if reverse else x
    # A cell may not be able to take zeros, so a sequence that has ended repeats its last input.
    last_real = jnp.maximum(real.sum(0, keepdims=True) - 1, 0)
    x = jnp.where(real, x, jax.lax.stop_gradient(jnp.take_along_axis(x, last_real, 0)))
    # The cell makes its own first state from None, so the first step is outside the scan.
    carry, first = step((ctx, state), (x[0], real[0]))
    later = x[1:], real[1:]
    if spare := is_free(x.shape[0]):  # JAX exports no scan that may be empty
        later = jnp.concatenate([x[1:], x[-1:]]), jnp.pad(real[1:], [(0, 1), (0, 0), (0, 0)])
    (ctx, last), rest = jax.lax.scan(step, carry, later)
    commit(cell, ctx)
    outputs = jnp.concatenate([first[None], rest[:-1] if spare else rest])
    return _reversed(outputs, real) if reverse else outputs, last


def _checked(cell: Module, result: Tree, x: jax.Array) -> tuple[jax.Array, Tree]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    rows = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(result)}
    if not is_pair or getattr(result[0], "ndim", None) != 2 or rows != {x.shape[:1]}:
        raise ShapeError(
            f"expected {type(cell).__name__} to return (output, state), with an output of shape "
            f"(batch, features) and a row for each example in each array; for {describe(x)} it "
            f"gave {jax.tree.map(describe, result)}"
        )
    return result[0], result[1]


def _where(real: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return jnp.where(real.reshape(-1, *[1] * (new.ndim - 1)), new, jnp.asarray(old, new.dtype))


def _reversed(x: jax.Array, real: jax.Array) -> jax.Array:
    """Each sequence turned round within its length."""
    steps = jnp.arange(x.shape[0])[:, None, None]
    return jnp.take_along_axis(x, jnp.where(real, real.sum(0) - 1 - steps, steps), 0)
