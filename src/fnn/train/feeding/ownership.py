"""A state as arrays of the loop's own, which a step may overwrite."""

from typing import Any

import jax
import jax.numpy as jnp

from fnn.core.dtypes import check_integers
from fnn.core.errors import ArgumentError
from fnn.core.keys import unwrap_key
from fnn.core.paths import Tree
from fnn.parallel.placement import Placement
from fnn.train.step import programs


def check(state: Tree) -> Tree:
    if is_used_up(state):
        raise ArgumentError(
            "this state has been used up by donation. Go on from the state that the call returned."
        )
    return state


def adopt(state: Tree, placement: Placement | None, donate: bool) -> Tree:
    """`state` as arrays on the devices. With `donate`, no two of them share their memory."""
    state = jax.tree.map_with_path(_as_array, check(state))
    state = placement.put(state) if placement else state
    if not donate:
        return state
    seen: set[int] = set()

    def unshared(leaf: jax.Array) -> jax.Array:
        address = unwrap_key(leaf).addressable_data(0).unsafe_buffer_pointer()
        repeated = address in seen
        seen.add(address)
        return copy(leaf) if repeated else leaf

    return jax.tree.map(unshared, state)


def copy(state: Tree) -> Tree:
    return programs.run(_copies, state)


def apart_from(state: Tree, own: Tree) -> Tree:
    """`state`, with a copy of each array that is not among the loop's `own`."""
    known = {*map(id, jax.tree.leaves(own))}
    return jax.tree.map(
        lambda x: jnp.copy(x) if isinstance(x, jax.Array) and id(x) not in known else x, state
    )


def release(state: Tree) -> None:
    """Free its memory now, whoever still refers to it."""
    for leaf in jax.tree.leaves(state):
        leaf.delete()


def is_used_up(state: Tree) -> bool:
    return any(isinstance(x, jax.Array) and x.is_deleted() for x in jax.tree.leaves(state))


def _copies(state: Tree) -> Tree:
    return jax.tree.map(jnp.copy, state)


def _as_array(keys: Any, leaf: Any) -> jax.Array:
    if isinstance(leaf, jax.Array):
        return leaf
    name = f"state{jax.tree_util.keystr(keys)}"
    try:
        return jnp.array(check_integers(name, leaf))
    except TypeError:
        raise ArgumentError(
            f"a state is a tree of arrays and numbers, and {name} is {leaf!r:.80}. Let the step "
            "close over whatever else it needs."
        ) from None
