"""Running a fresh program beside the function that it was made from.

With a free batch size, a comparison such as `x.shape[0] == 1` is simply false, so a program can
take another branch than its model.
"""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnn.core.errors import ArgumentError, Error, ShapeError
from fnn.core.keys import is_key, unwrap_key
from fnn.core.paths import Tree, describe, flatten
from fnn.export.function import PLATFORMS, Function

_ADVICE = "Does the model branch on the batch size? In a program, that size equals no number."


def check(
    function: Function,
    original: Callable[[Tree], Tree],
    arguments: Tree,
    batched: str,
    compared: Callable[[str], bool] = lambda path: True,
) -> None:
    """Raise if they differ on `arguments`, and warn if they do on its first example alone.

    `batched` is the key of the arguments that have a batch axis. `compared` picks outputs by path.
    """
    if jax.export.default_export_platform() not in PLATFORMS or not _is_at_hand(arguments):
        return
    whole = jax.tree.map(_filled, arguments[batched])
    first = jax.tree.map(lambda x: x[:1] if np.ndim(x) else x, whole)
    size = max(len(x) for x in jax.tree.leaves(whole) if np.ndim(x))

    def difference(batch: Tree) -> tuple[str, bool] | None:
        given = {**arguments, batched: batch}
        want, got = flatten(jax.jit(original)(given)), flatten(function(given))
        tolerance = 1e-3 if _is_precise(function) else 5e-2
        if want.keys() != got.keys():
            return f"it gives {[*got]}, and the model {[*want]}", True
        found = (_compare(p, got[p], want[p], tolerance) for p in want if compared(p))
        return next(filter(None, found), None)

    try:
        jax.eval_shape(original, {**arguments, batched: whole})
    except ArgumentError:  # it asks for a kernel that this machine lacks, and the program does not
        return
    if size and (found := difference(whole)):
        message = f"the program differs from the model on the example: {found[0]}. {_ADVICE}"
        if found[1]:
            raise ShapeError(message)
        warnings.warn(message, stacklevel=3)
    try:
        found = difference(first) if size > 1 else None
    except (Error, TypeError, ValueError, AssertionError):  # the model takes no batch of one
        return
    if found:
        message = f"the program differs from the model on a batch of one: {found[0]}. {_ADVICE}"
        warnings.warn(message, stacklevel=3)


def _compare(path: str, got: Any, want: Any, tolerance: float) -> tuple[str, bool] | None:
    """What differs, and whether that is beyond doubt. Rounding can tip an `argmax`."""
    name = repr(path) if path else "the output"
    got, want = (np.asarray(unwrap_key(x)) for x in (got, want))
    if got.shape != want.shape:
        return f"{name} is {describe(got)}, and the model's is {describe(want)}", True
    if not jnp.issubdtype(want.dtype, jnp.inexact):
        wrong = (got != want).sum()
        return (f"{name} differs in {wrong} of {want.size} places", False) if wrong else None
    got, want = (
        x.astype(np.result_type(float, 1j if np.iscomplexobj(x) else 0)) for x in (got, want)
    )
    both = np.isfinite(got) & np.isfinite(want)
    gap, scale = (np.abs(x).max(initial=0) for x in (got[both] - want[both], want[both]))
    if gap > tolerance * scale + 1e-5:
        return f"{name} is off by {gap:.3g}, in values of up to {scale:.3g}", True
    if (np.isfinite(got) != np.isfinite(want)).any():
        return f"{name} is finite in other places", False
    return None


def _is_precise(function: Function) -> bool:
    """Accelerators multiply float32 with fewer bits."""
    return jax.default_backend() == "cpu" and not any(t in function.text for t in ("f16>", "f8E"))


def _is_at_hand(arguments: Tree) -> bool:
    arrays = [leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array)]
    return not any(isinstance(x, jax.core.Tracer) or not x.is_fully_addressable for x in arrays)


def _filled(leaf: Any) -> Any:
    """An example may be a mere shape."""
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    if is_key(leaf):
        return jax.random.split(jax.random.key(0), leaf.shape)
    if jnp.issubdtype(leaf.dtype, jnp.floating):
        return np.random.default_rng(0).random(leaf.shape).astype(leaf.dtype)
    return np.ones(leaf.shape, leaf.dtype)
