"""Dynamic loss scaling, which keeps small float16 gradients from rounding to zero."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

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
    policies = (vars(layer).get("_fnn_precision") for _, layer in modules(model))
    if any(policy and policy.compute == jnp.float16 for policy in policies):
        return Scaled(opt_state, jnp.float32(_INITIAL), jnp.int32(0))
    return opt_state


def is_scaled(opt_state: Tree) -> TypeGuard[Scaled]:
    return isinstance(opt_state, Scaled)


def grad(loss: Callable[[Tree], tuple[jax.Array, Any]], params: Tree, opt_state: Tree) -> Any:
    """`jax.grad` with auxiliary results. The backward pass is scaled, and its result is not."""
    if not is_scaled(opt_state):
        return jax.grad(loss, has_aux=True)(params)
    value, backward, aux = jax.vjp(loss, params, has_aux=True)
    (grads,) = backward(opt_state.loss_scale.astype(value.dtype))
    return jax.tree.map(lambda g: (g / opt_state.loss_scale).astype(g.dtype), grads), aux


def guard(
    before: tuple[Tree, Scaled], after: tuple[Tree, Tree], grads: Tree
) -> tuple[Tree, Scaled]:
    """The parameters and slots `after` an update or, on overflow, the old at half the scale."""
    params, (inner, scale, streak) = before
    finite = jnp.array([jnp.isfinite(g).all() for g in jax.tree.leaves(grads)]).all()
    # At a scale of 1 the scaling is not the cause, so the NaN goes through, for fit to report.
    skip = ~finite & (scale > 1)
    params, inner = jax.tree.map(lambda old, new: jnp.where(skip, old, new), (params, inner), after)
    grow = streak + 1 >= _GROWTH_PERIOD
    scale = jnp.where(skip, scale / 2, jnp.where(grow, jnp.minimum(scale * 2, _LARGEST), scale))
    streak = jnp.where(skip | grow, 0, streak + 1)
    return params, Scaled(inner, scale, streak)
