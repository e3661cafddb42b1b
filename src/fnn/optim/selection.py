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
    """Turn a selector into the `mask=` argument of optax, for example to limit weight decay.

    Args:
        selector: A glob over parameter paths, or a list of globs, as in `fnn.select`.

    Returns:
        A function from the parameters to a tree of the same structure, which is True at the
        selected paths and False at the others.

    Raises:
        ArgumentError: When the result is called, a glob matches no parameter.

    >>> optimizer = optax.adamw(1e-3, weight_decay=0.1, mask=fnn.optim.mask("**/weight"))
    >>> fnn.optim.mask("**/weight")({"fc": {"bias": 0.0, "weight": 0.0}})
    {'fc': {'bias': False, 'weight': True}}
    """
    return functools.partial(select, selector=selector)


def freeze(
    optimizer: optax.GradientTransformation, selector: Selector
) -> optax.GradientTransformationExtraArgs:
    """Wrap an optimizer so that it leaves the selected parameters exactly as they are.

    This takes the place of PyTorch's `requires_grad = False`. The frozen parameters get no weight
    decay and no optimizer state, such as Adam's moments, and `jax.jit` drops the computation of
    their gradients. Running statistics still change, unless `fnn.evaluating` holds their layers.

    Args:
        optimizer: The optax optimizer for the other parameters. It never sees the frozen ones.
        selector: The parameters to freeze, as a glob over their paths or a list of globs, as in
            `fnn.select`. `"!head"` freezes all but the head.

    Returns:
        An optax optimizer for all the parameters, whose updates are zero for the frozen ones.

    Raises:
        ArgumentError: In the result's `init`, a glob matches no parameter.

    >>> optimizer = fnn.optim.freeze(optax.sgd(0.5), "body")
    >>> params = grads = {"body": jnp.array(1.0), "head": jnp.array(1.0)}
    >>> updates, _ = optimizer.update(grads, optimizer.init(params))
    >>> jax.tree.map(float, optax.apply_updates(params, updates))
    {'body': 1.0, 'head': 0.5}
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
