"""A pytree as JSON and named NumPy arrays, and back, with no reference to any class."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from fnn.core.errors import ArgumentError, TreeError
from fnn.core.keys import is_key, unwrap_key
from fnn.core.paths import Tree, join
from fnn.store import values

# By their codes in safetensors.
FLOAT8 = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_DTYPES = {
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("bool", "bfloat16", "float16", "float32", "float64", "complex64", *FLOAT8.values()),
}
# Far below where Python's JSON reader gives up, wherever it is called from.
MAX_DEPTH = 100


def check(leaves: Mapping[str, Any]) -> None:
    """Raise for any of the leaves, by path, that would not come back as it is."""
    for path, leaf in leaves.items():
        if isinstance(leaf, jax.core.Tracer):
            raise TreeError(
                "cannot save inside jax.jit or another transform; return the tree first"
            )
        if path == "__metadata__":
            raise TreeError("safetensors reserves the name '__metadata__'")
        if problem := _problem(leaf):
            raise TreeError(f"cannot save {path!r}: {problem}")


def _problem(leaf: Any) -> str | None:
    if is_key(leaf):
        named = isinstance(jax.random.key_impl(leaf), str)
        return None if named else "its generator is none of JAX's own. Save its key_data."
    dtype = leaf.dtype if isinstance(leaf, jax.Array) else np.asarray(leaf).dtype
    if not (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_):
        return f"a {type(leaf).__name__} is no array of numbers"
    if dtype.name not in _DTYPES:
        return f"safetensors has no {dtype.name}. Cast it to a type that holds its values."
    return "its mask would be lost" if np.ma.is_masked(leaf) else None


def tensors(leaves: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    """The leaves by path, as contiguous host arrays. A typed key becomes its words."""
    arrays = {path: np.asarray(unwrap_key(leaf), order="C") for path, leaf in leaves.items()}
    return {p: x.astype(x.dtype.newbyteorder("="), copy=False) for p, x in arrays.items()}


def encode(node: Tree, depth: int = 0) -> Any:
    """The containers of a tree. Named tuples, dataclasses and other nodes become dicts."""
    if node is None:
        return None
    if jax.tree_util.all_leaves([node]):
        if is_key(node):
            return {"key": str(jax.random.key_impl(node))}
        return "number" if type(node) in (bool, int, float) else "array"
    if depth >= MAX_DEPTH:
        raise TreeError(f"cannot save a tree that is more than {MAX_DEPTH} levels deep")
    if type(node) in (list, tuple):
        return {type(node).__name__: [encode(child, depth + 1) for child in node]}
    children = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    items = [[_name(key), encode(child, depth + 1)] for (key,), child in children]
    return {"dict": items, **_typed_keys([key for (key,), _ in children])}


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
        case {"dict": items, "keys": keys}:
            named = decode({"dict": items}, read, path)
            return dict(zip(values.loads(keys), named.values(), strict=True))
        case {"dict": items}:
            return {name: decode(child, read, join(path, str(name))) for name, child in items}
        case {"list": items} | {"tuple": items}:
            children = [decode(child, read, join(path, str(i))) for i, child in enumerate(items)]
            return children if "list" in structure else tuple(children)
    raise ValueError(f"unknown node at {path!r}")


def _typed_keys(entries: list[Any]) -> dict[str, str]:
    """A dict's keys, unless their names say all. An instance of a class goes by its name."""
    keys = [entry.key for entry in entries if isinstance(entry, jax.tree_util.DictKey)]
    if len(keys) < len(entries) or all(isinstance(key, str) or type(key) is int for key in keys):
        return {}
    try:
        return {"keys": values.dumps(keys, "the keys", classes=False)}
    except ArgumentError:
        return {}


def _name(key: Any) -> str | int:
    name = getattr(key, "key", None)
    if name == "":
        raise TreeError("cannot save a dict with an empty key")
    return name if type(name) is int else jax.tree_util.keystr((key,), simple=True)
