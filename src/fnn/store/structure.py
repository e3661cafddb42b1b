"""A pytree as JSON and named NumPy arrays, and back, with no reference to any class."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from fnn.core.errors import TreeError
from fnn.core.keys import is_key, unwrap_key
from fnn.core.paths import Tree, join


def tensors(leaves: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    """The leaves by path, as contiguous host arrays. A typed key becomes its words."""
    arrays = {}
    for path, leaf in leaves.items():
        if isinstance(leaf, jax.core.Tracer):
            raise TreeError(
                "cannot save inside jax.jit or another transform; return the tree first"
            )
        array = np.asarray(unwrap_key(leaf), order="C")
        if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
            raise TreeError(f"cannot save {path!r}: a {type(leaf).__name__} is no array of numbers")
        if path == "__metadata__":
            raise TreeError("safetensors reserves the name '__metadata__'")
        arrays[path] = array.astype(array.dtype.newbyteorder("="), copy=False)
    return arrays


def encode(node: Tree) -> Any:
    """The containers of a tree. Named tuples, dataclasses and other nodes become dicts."""
    if node is None:
        return None
    if jax.tree_util.all_leaves([node]):
        if is_key(node):
            return {"key": str(jax.random.key_impl(node))}
        return "number" if type(node) in (bool, int, float) else "array"
    if type(node) in (list, tuple):
        return {type(node).__name__: [encode(child) for child in node]}
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return {"dict": [[_name(key), encode(child)] for (key,), child in children]}


def decode(structure: Any, read: Callable[[str], Any], path: str = "") -> Tree:
    """Rebuild a tree from `encode`'s result, calling `read` with the path of each leaf."""
    match structure:
        case None:
            return None
        case "array":
            return read(path)
        case "number":
            return read(path).item()
        case {"key": impl}:
            return jax.random.wrap_key_data(read(path), impl=impl)
        case {"dict": items}:
            return {name: decode(child, read, join(path, str(name))) for name, child in items}
        case {"list": items} | {"tuple": items}:
            children = [decode(child, read, join(path, str(i))) for i, child in enumerate(items)]
            return children if "list" in structure else tuple(children)
    raise ValueError(f"unknown node at {path!r}")


def _name(key: Any) -> str | int:
    name = getattr(key, "key", None)
    if name == "":
        raise TreeError("cannot save a dict with an empty key")
    return name if type(name) is int else jax.tree_util.keystr((key,), simple=True)
