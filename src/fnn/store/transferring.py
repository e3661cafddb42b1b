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
    """The paths that were `loaded`, those `skipped` with the reason, and the source's `unused`."""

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
    """`like`, with each array replaced by the one of the same path and shape in `source`.

    Args:
        source: A tree, a file, or `Checkpoints`. Floats are cast to the types of `like`.
        only: Selects the paths of `like` that may be replaced.
        take: The part of `source` to read, such as "params" of a checkpoint.
        under: The part of `like` to write, such as "backbone".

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
