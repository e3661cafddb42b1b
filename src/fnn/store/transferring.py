"""Taking what fits from other weights."""

import dataclasses
import os
import warnings

import jax
import jax.numpy as jnp

from fnn.core.errors import TreeError
from fnn.core.paths import Selector, Tree, choose, describe, flatten, join, refill
from fnn.store.checkpoints import Checkpoints
from fnn.store.weights import load


@dataclasses.dataclass(frozen=True)
class TransferReport:
    """What `fnn.transfer` did with each array. Print it for an overview.

    Args:
        loaded: The paths that were replaced.
        skipped: The reason for each path that was not replaced.
        unused: The source's paths that have no counterpart.
    """

    loaded: list[str]
    skipped: dict[str, str]
    unused: list[str]

    def __str__(self) -> str:
        lines = [f"loaded {len(self.loaded)} arrays"]
        lines += [f"  skipped {path}: {reason}" for path, reason in self.skipped.items()]
        return "\n".join(lines + [f"  unused {path}" for path in self.unused])


def transfer(
    source: Tree, like: Tree, *, only: Selector | None = None, take: str = "", under: str = ""
) -> tuple[Tree, TransferReport]:
    """Copy every array that fits from other weights into a tree, as for fine-tuning.

    An array fits if it has the same path and shape, and either the same dtype or floats on both
    sides. Floats are cast to the types of `like`. This resembles PyTorch's
    `load_state_dict(strict=False)`, except that an array of another shape is skipped too.

    Args:
        source: A tree of arrays, the path of a safetensors file, or an `fnn.Checkpoints`, whose
            latest checkpoint is read.
        like: The tree to fill, usually the fresh parameters of the new model. It is not changed.
        only: Replace just the paths of `like` that this glob, or list of globs, picks, as in
            `fnn.select`.
        take: The path of the part of `source` to read, such as `"params"` in a checkpoint.
        under: The path of the part of `like` to write, such as `"backbone"`.

    Returns:
        `(tree, report)`, where `tree` is a copy of `like` with the fitting arrays replaced. The
        report can be printed. Its `loaded` lists the replaced paths, `skipped` maps each other path
        of `like` to the reason, and `unused` lists the source's paths that `like` lacks.

    Raises:
        TreeError: No array fits at all.
        FileError: The source's file is missing or damaged.
        ArgumentError: A glob matches nothing.

    >>> old = fnn.nn.Linear(3, 2, bias=False).init(jax.random.key(0))
    >>> new = fnn.nn.Sequential(body=fnn.nn.Linear(3, 2)).init(jax.random.key(1))
    >>> new, report = fnn.transfer(old, new, under="body")
    >>> print(report)
    loaded 1 arrays
      skipped body/bias: not in the source
    """
    if isinstance(source, Checkpoints):
        source = source.restore()
    elif isinstance(source, str | os.PathLike):
        source = load(source)
    found, wanted = flatten(source), flatten(like)
    prefix = join(take.strip("/"), "*").removesuffix("*")
    origins = {
        join(under.strip("/"), p.removeprefix(prefix)): p for p in found if p.startswith(prefix)
    }
    selected = set(wanted if only is None else choose(wanted, only))
    loaded, skipped = {}, {}
    for path, leaf in wanted.items():
        if path not in selected:
            skipped[path] = "not selected"
        elif path not in origins:
            skipped[path] = "not in the source"
        elif _fits(array := found[origins[path]], leaf):
            loaded[path] = array if array.dtype == leaf.dtype else _cast(path, array, leaf.dtype)
        else:
            skipped[path] = f"it is {describe(leaf)}, and the source has {describe(array)}"
    if not loaded:
        first = next(iter(wanted), "")
        raise TreeError(
            f"nothing in the source fits. It has paths such as {next(iter(found), '')!r}, and the "
            f"model such as {first!r}; take= and under= strip and add a prefix."
        )
    unused = [origin for path, origin in origins.items() if path not in wanted]
    return refill(like, loaded), TransferReport([*loaded], skipped, unused)


def _cast(path: str, array: Tree, dtype: Tree) -> Tree:
    cast = jnp.asarray(array, dtype)
    if not isinstance(cast, jax.core.Tracer) and (jnp.isinf(cast) & jnp.isfinite(array)).any():
        warnings.warn(f"{path} has values beyond {dtype}, which became infinite", stacklevel=3)
    return cast


def _fits(array: Tree, leaf: Tree) -> bool:
    if not (hasattr(array, "dtype") and hasattr(leaf, "dtype")) or array.shape != leaf.shape:
        return False
    return array.dtype == leaf.dtype or all(
        jnp.issubdtype(a.dtype, jnp.floating) for a in (array, leaf)
    )
