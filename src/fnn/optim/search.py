"""Finding one transformation's state inside a nested optimizer state."""

from collections.abc import Callable
from typing import Any

import jax

from fnn.core.paths import Tree


def find(opt_state: Tree, wanted: Callable[[Any], bool]) -> list[Any]:
    """The outermost nodes that are `wanted`."""
    return [node for node in jax.tree.leaves(opt_state, is_leaf=wanted) if wanted(node)]
