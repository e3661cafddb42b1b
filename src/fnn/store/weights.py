"""Saving and loading trees of arrays."""

import contextlib

import numpy as np

from fnn.core.errors import ArgumentError
from fnn.core.paths import Selector, Tree, check_leaves, choose, flatten, nest, refill
from fnn.files import PathLike
from fnn.store import container


def save(path: PathLike, tree: Tree, *, only: Selector | None = None) -> None:
    """Write a tree of arrays, such as the parameters or a TrainState, to one safetensors file.

    The file has a checksum, and is written atomically, so a failed save leaves any older file as it
    was. Unlike `torch.save`, this pickles nothing. Read the file with `fnn.load`.

    Args:
        path: The local file to write. Missing folders are created, and an existing file is
            replaced.
        tree: Any pytree, which means arrays, numbers and random keys in nested dicts, lists, tuples
            or other containers that JAX knows.
        only: Save just the paths that this glob, or list of globs, picks, as in `fnn.select`.

    Raises:
        TreeError: The tree holds something that safetensors cannot store, such as a string, or the
            call is inside `jax.jit` or another transform.
        FileError: The file cannot be written.
        ArgumentError: `path` is a URL, or a glob matches nothing.

    >>> fnn.save(folder / "w.safetensors", {"scale": jnp.ones(2)})
    >>> fnn.load(folder / "w.safetensors")
    {'scale': Array([1., 1.], dtype=float32)}
    """
    container.write(path, container.Contents("weights", {}, subset(tree, only)))


def load(path: PathLike, *, like: Tree = None, only: Selector | None = None) -> Tree:
    """Read a tree of arrays from a safetensors file. Loading runs no code from the file.

    To load weights that fit only in part, use `fnn.transfer`.

    Args:
        path: A local file that `fnn.save`, `fnn.Checkpoints` or another library wrote.
        like: A template, such as fresh parameters or a TrainState. The file must hold exactly its
            paths, shapes and dtypes.
        only: Take just the paths that this glob, or list of globs, picks, as in `fnn.select`. The
            other paths keep their values from `like`, or are left out if there is no `like`.

    Returns:
        The saved tree. With `like`, it has the container classes of `like`, and its arrays are
        placed on devices in the same way. Without `like`, named tuples and dataclasses come back as
        dicts, and another library's file comes back as one flat dict.

    Raises:
        FileError: The file is missing or damaged, or is not a safetensors file.
        TreeError: The file does not fit `like`. The message lists every difference.
        ArgumentError: `path` is a URL, or a glob matches nothing.

    >>> fnn.save(folder / "w.safetensors", {"bias": jnp.ones(1), "scale": jnp.ones(1)})
    >>> like = {"bias": jnp.zeros(1), "scale": jnp.zeros(1)}
    >>> fnn.load(folder / "w.safetensors", like=like, only="scale")
    {'bias': Array([0.], dtype=float32), 'scale': Array([1.], dtype=float32)}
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
