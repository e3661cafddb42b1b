"""Paths into trees of arrays, such as "blocks/0/weight", and the selectors that pick them."""

import fnmatch
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from fnn.core.errors import ArgumentError, TreeError, suggestion

Tree: TypeAlias = Any
Selector: TypeAlias = str | Sequence[str]


class MayBeEmpty(str):
    """A glob for a layer that is known to hold no parameters, and so need not match any."""


def join(*parts: str) -> str:
    return "/".join(part for part in parts if part)


def flatten(tree: Tree) -> dict[str, Any]:
    """The leaves of any pytree by path, in JAX's order."""
    leaves: dict[str, Any] = {}
    for keys, leaf in jax.tree.leaves_with_path(tree):
        path = jax.tree_util.keystr(keys, simple=True, separator="/")
        if path in leaves:
            raise TreeError(f"two leaves share the path {path!r}; rename the key that holds a '/'")
        leaves[path] = leaf
    return leaves


def refill(tree: Tree, leaves: Mapping[str, Any]) -> Tree:
    """`tree` with each leaf replaced by the one at its path in `leaves`, where there is one."""
    values = [leaves.get(path, leaf) for path, leaf in flatten(tree).items()]
    return jax.tree.unflatten(jax.tree.structure(tree), values)


def nest(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """Nested dicts that hold each leaf at its path."""
    tree: dict[str, Any] = {}
    for path, leaf in leaves.items():
        *parents, name = path.split("/")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[name] = leaf
    return tree


def describe(leaf: Any) -> str:
    """An array's type as JAX prints it: `float32[3,4]`."""
    if not hasattr(leaf, "dtype"):
        return type(leaf).__name__
    return f"{leaf.dtype}[{','.join(map(str, leaf.shape))}]"


def check_leaves(
    expected: Mapping[str, Any], got: Mapping[str, Any], problem: str, *, dtypes: bool = False
) -> None:
    """Raise with every missing, extra and misshapen path, if there is one."""
    lines = [f"missing: {path} {describe(expected[path])}" for path in expected if path not in got]
    lines += [f"extra: {path} {describe(got[path])}" for path in got if path not in expected]
    for path in filter(got.__contains__, expected):
        want, have = expected[path], got[path]
        if np.shape(want) != np.shape(have) or (dtypes and describe(want) != describe(have)):
            lines.append(f"differs: {path} should be {describe(want)}, is {describe(have)}")
    if lines:
        raise TreeError("\n  ".join([f"{problem}:", *lines]))


def _depths(pattern: str, path: str) -> set[int]:
    """The lengths, in names, of the beginnings of `path` that `pattern` matches."""
    parts = path.split("/")
    reached = {0}
    for piece in pattern.split("/"):
        if piece == "**" and reached:
            reached = set(range(min(reached), len(parts) + 1))
        else:
            reached = {
                i + 1 for i in reached if i < len(parts) and fnmatch.fnmatchcase(parts[i], piece)
            }
    return reached


def choose(paths: Iterable[str], selector: Selector) -> list[str]:
    """The paths that `selector` picks, in their given order."""
    paths = list(paths)
    patterns = [selector] if isinstance(selector, str) else selector
    if not (isinstance(patterns, Sequence) and all(isinstance(p, str) for p in patterns)):
        raise ArgumentError(f"a selector is a glob such as '**/bias', or a list; got {selector!r}")
    if not patterns:
        raise ArgumentError(
            "the selector is an empty list, which picks nothing. If it is from fnn.paths_of, the "
            "model has no layer of those classes."
        )
    chosen = set(paths) if patterns[0].startswith("!") else set()
    for pattern in patterns:
        glob = pattern.removeprefix("!")
        found = {path for path in paths if _depths(glob, path)}
        if not found and not isinstance(pattern, MayBeEmpty):
            hint = suggestion(glob, _with_parents(paths)) or f" They begin with {paths[:3]}."
            raise ArgumentError(f"the selector {pattern!r} matches no path.{hint}")
        chosen = chosen | found if glob == pattern else chosen - found
    if not chosen:
        raise ArgumentError(f"the selector {selector!r} excludes every path")
    return [path for path in paths if path in chosen]


def _with_parents(paths: Iterable[str]) -> dict[str, None]:
    split = (path.split("/") for path in paths)
    return {"/".join(names[: i + 1]): None for names in split for i in range(len(names))}


def named_exactly(paths: Iterable[str], selector: Selector) -> list[str]:
    """The paths that `selector` picks for themselves, and not as parts of a parent."""
    patterns = [selector] if isinstance(selector, str) else selector
    return [
        path
        for path in choose(paths, selector)
        if any(path.count("/") + 1 in _depths(pattern, path) for pattern in patterns)
    ]


def select(tree: Tree, selector: Selector) -> Tree:
    """Mark the arrays of a tree that a selector picks, which gives a mask for optax.

    Each array in a tree of nested dicts has a *path*, its keys joined by slashes, such as
    `"blocks/0/weight"`. A *selector* is a glob over those paths, or a list of globs. Every function
    of fnn that takes a selector follows these rules.

    Args:
        tree: Nested dicts or other containers of arrays, usually the parameters.
        selector: In a glob, `*` stands for any part of one name, and `**` for any number of names.
            Naming a layer selects all that it holds. The globs of a list apply in order, and one
            that starts with `!` takes paths away. If the first glob starts with `!`, the selection
            begins with everything, so `"!head"` is all but the head.

    Returns:
        A tree of the same structure, with True at the selected paths and False at the others.

    Raises:
        ArgumentError: A glob matches no path, or the selector excludes every path.

    >>> params = {"body": {"bias": 0.0, "weight": 0.0}, "head": {"bias": 0.0}}
    >>> fnn.select(params, ["**/bias", "!head"])
    {'body': {'bias': True, 'weight': False}, 'head': {'bias': False}}
    """
    # A frozen parameter is None inside its optimizer, and a selector may still name it.
    paths = flatten(jax.tree.map(lambda _: 0, tree, is_leaf=lambda node: node is None))
    chosen = set(choose(paths, selector))
    return refill(tree, {path: path in chosen for path in paths})
