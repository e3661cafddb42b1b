"""Applying an optimizer to some parameters only."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fnn.core.paths import Selector, Tree, choose, flatten, refill, select
from fnn.optim.arguments import extended, translated


def mask(selector: Selector) -> Callable[[Tree], Tree]:
    """A selector in the form that optax takes as `mask=`.

    >>> optimizer = optax.adamw(1e-3, weight_decay=0.1, mask=fnn.optim.mask("**/weight"))
    """
    return functools.partial(select, selector=selector)


def freeze(
    optimizer: optax.GradientTransformation, selector: Selector
) -> optax.GradientTransformationExtraArgs:
    """`optimizer`, blind to the selected parameters. They keep every bit, and get no slots.

    Under `jax.jit`, XLA then drops the computation of their gradients.

    >>> optimizer = fnn.optim.freeze(optax.adamw(1e-3), ["conv1", "conv2"])
    """
    inner = extended(optimizer)

    def trained(tree: Tree) -> Tree:
        return refill(tree, dict.fromkeys(choose(flatten(tree), selector)))

    def update(grads: Tree, state: Tree, params: Tree = None, **extra: Any) -> tuple[Tree, Tree]:
        extra = translated(extra, trained, lambda part: refill(params, flatten(part)))
        part = None if params is None else trained(params)
        updates, state = inner.update(trained(grads), state, part, **extra)
        return refill(still(grads), flatten(updates)), state

    return optax.GradientTransformationExtraArgs(lambda params: inner.init(trained(params)), update)


def still(grads: Tree) -> Tree:
    """Updates that change no bit of any number. Adding 0.0 would turn -0.0 into 0.0."""
    return jax.tree.map(lambda grad: jnp.full_like(grad, -0.0), grads)
