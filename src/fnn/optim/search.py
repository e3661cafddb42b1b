"""Finding one transformation's state inside a nested optimizer state."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from fnn.core.paths import Tree


def find(opt_state: Tree, wanted: Callable[[Any], bool]) -> list[Any]:
    """The outermost nodes that are `wanted`."""
    return [node for node in jax.tree.leaves(opt_state, is_leaf=wanted) if wanted(node)]


def holds(opt_state: Tree, *kinds: type) -> bool:
    """Whether any node is of one of these classes."""
    return bool(find(opt_state, lambda node: isinstance(node, kinds)))


def survives_nan(opt_state: Tree) -> bool:
    """Whether the optimizer is meant to pass over gradients that are not finite."""

    def skips(node: Any) -> bool:
        return isinstance(node, dict) and {"should_skip", "num_not_finite"} <= node.keys()

    guards = optax.ApplyIfFiniteState, optax.ZeroNansState
    return holds(opt_state, *guards) or bool(find(opt_state, skips))
