"""Code that runs once for each replica, under `jax.shard_map` or a named `jax.vmap`."""

from typing import Any, Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
from jax import lax

from fnn.checks.arguments import check_choice
from fnn.core.errors import ArgumentError
from fnn.core.paths import Tree

Aggregation: TypeAlias = Literal["none", "sum", "mean", "first"]


def aggregate(tree: Tree, how: Aggregation, axis_name: str = "data") -> Tree:
    """Combine each array across replicas, like `all_reduce` in PyTorch.

    A replica is one of the copies of a function that `jax.shard_map` or a named `jax.vmap` runs,
    and this works only inside one of those. A step that runs under a `Placement` does not need it,
    since that step already sees the whole batch.

    Args:
        tree: This replica's array, or a tuple or dict of its arrays.
        how: `"sum"` or `"mean"` over the replicas, `"first"` for the first replica's value, or
            `"none"` to leave each replica its own.
        axis_name: The name of the mapped axis along which the replicas lie.

    Returns:
        The same structure and shapes. Except with `"none"`, every replica gets the same values.

    Raises:
        ArgumentError: `how` is unknown, or there is no axis called `axis_name`. Under
            `jax.shard_map`, it also refuses the sum or mean of an array that JAX knows to be the
            same in every replica, since that may be a gradient that JAX has already summed.

    >>> jax.vmap(lambda x: fnn.parallel.aggregate(x, "mean"), axis_name="data")(jnp.arange(2.0))
    Array([0.5, 0.5], dtype=float32)
    """
    check_choice("how", how, get_args(Aggregation))
    if how == "none":
        return tree
    replica_count(axis_name)  # which checks the name
    index = lax.axis_index(axis_name)

    def combine(keys: Any, x: jax.Array) -> jax.Array:
        x = jnp.asarray(x)
        if how == "first":
            return jnp.asarray(lax.psum(jnp.where(index == 0, x, 0), axis_name), x.dtype)
        if axis_name in _varying(index) - _varying(x):
            raise ArgumentError(
                f"tree{jax.tree_util.keystr(keys)} is already the same in every replica. JAX sums "
                "the gradient of a replicated parameter itself, so aggregate the loss instead, or "
                f"differentiate at jax.lax.pcast(params, {axis_name!r}, to='varying')."
            )
        return jnp.asarray(lax.psum(x, axis_name) if how == "sum" else lax.pmean(x, axis_name))

    return jax.tree.map_with_path(combine, tree)


def replica_count(axis_name: str) -> int:
    try:
        return lax.axis_size(axis_name)
    except NameError:
        raise ArgumentError(
            f"there is no axis named {axis_name!r} here; it needs jax.shard_map or a named "
            "jax.vmap. Under a placement, a step already sees the whole batch."
        ) from None


def _varying(x: jax.Array) -> frozenset[str]:
    return frozenset(jax.typeof(x).manual_axis_type.varying)
