"""Saving and loading trees of arrays."""

import contextlib

import numpy as np

from fnn.core.errors import ArgumentError
from fnn.core.paths import Selector, Tree, check_leaves, choose, flatten, nest, refill
from fnn.files import PathLike
from fnn.store import container


def save(path: PathLike, tree: Tree, *, only: Selector | None = None) -> None:
    """Write any pytree of arrays to one safetensors file, atomically and with a checksum.

    `only` is a selector; with it, just those paths are saved.

    >>> fnn.save(folder / "w.safetensors", {"scale": jnp.ones(2)})
    >>> fnn.load(folder / "w.safetensors")
    {'scale': Array([1., 1.], dtype=float32)}
    """
    container.write(path, container.Contents("weights", {}, subset(tree, only)))


def load(path: PathLike, *, like: Tree = None, only: Selector | None = None) -> Tree:
    """Read a safetensors file. Loading runs no code, and a damaged file raises.

    With `like`, the file must hold exactly the paths, shapes and dtypes of that tree, and the
    result has its classes and shardings. Without, named tuples and dataclasses come back as dicts,
    and another library's file as one flat dict. `only` is a selector: just those paths are read,
    and the others keep their values from `like`.
    """
    return conform(container.read(path, like).tree, like, only, path)


def subset(tree: Tree, only: Selector | None) -> Tree:
    if only is None:
        return tree
    leaves = flatten(tree)
    return nest({path: leaves[path] for path in choose(leaves, only)})


def conform(tree: Tree, like: Tree, only: Selector | None, source: PathLike) -> Tree:
    """Put the arrays of a loaded `tree` into the structure of `like`, strictly."""
    if like is None:
        return subset(tree, only)
    expected, found = flatten(subset(like, only)), flatten(tree)
    if only is not None:
        with contextlib.suppress(ArgumentError):  # then every expected path is reported missing
            found = flatten(subset(tree, only))
    check_leaves(expected, found, f"{source} does not fit the given tree", dtypes=True)
    on_host = {
        p: np.array(found[p]) for p, leaf in expected.items() if isinstance(leaf, np.ndarray)
    }
    return refill(like, found | on_host)
