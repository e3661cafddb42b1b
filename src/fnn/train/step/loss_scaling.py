"""Dynamic loss scaling, which keeps small float16 gradients from rounding to zero."""

from typing import NamedTuple, TypeGuard

import jax
import jax.numpy as jnp

from fnn.core.module import Module
from fnn.core.paths import Tree
from fnn.core.rewriting import modules

_INITIAL, _LARGEST = 2.0**15, 2.0**24
_GROWTH_PERIOD = 2000


class Scaled(NamedTuple):
    """An optimizer's state, with the scale and the number of steps since it last changed."""

    inner: Tree
    loss_scale: jax.Array
    streak: jax.Array


def attach(model: Module, opt_state: Tree) -> Tree:
    """Add a scale to the optimizer's state if any part of `model` computes in float16."""
    policies = (layer._fnn_settings.precision for _, layer in modules(model))
    if any(policy and policy.compute == jnp.float16 for policy in policies):
        return Scaled(opt_state, jnp.float32(_INITIAL), jnp.int32(0))
    return opt_state


def is_scaled(opt_state: Tree) -> TypeGuard[Scaled]:
    return isinstance(opt_state, Scaled)


def scale_of(opt_state: Tree) -> jax.Array | None:
    return opt_state.loss_scale if is_scaled(opt_state) else None


def is_skipped(scaled: Scaled, grads: Tree) -> jax.Array:
    """At a scale of 1 the scaling is not the cause, so the NaN goes through, for fit to report."""
    finite = jnp.array([jnp.isfinite(g).all() for g in jax.tree.leaves(grads)]).all()
    return ~finite & (scaled.loss_scale > 1)


def guard(
    before: tuple[Tree, Scaled], after: tuple[Tree, Tree], grads: Tree, loss: jax.Array | float
) -> tuple[Tree, Scaled]:
    """The parameters and slots `after` an update or, on overflow, the old at half the scale.

    If the `loss` itself is not finite, the scale is not the cause, and stays.
    """
    params, (inner, scale, streak) = before
    skip = is_skipped(before[1], grads)
    params, inner = jax.tree.map(lambda old, new: jnp.where(skip, old, new), (params, inner), after)
    grow = streak + 1 >= _GROWTH_PERIOD
    overflowed, grow = skip & jnp.isfinite(loss), grow & ~skip
    scale = jnp.where(
        overflowed, scale / 2, jnp.where(grow, jnp.minimum(scale * 2, _LARGEST), scale)
    )
    streak = jnp.where(overflowed | grow, 0, streak + ~skip)
    return params, Scaled(inner, scale, streak)
