"""Running a fresh export beside the function that it was made from.

With a free size, a comparison such as `x.shape[0] == 1` is simply false, so an export can take
another branch than its model.
"""

import dataclasses
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnn.core.errors import ArgumentError, Error, ShapeError
from fnn.core.keys import is_key, unwrap_key
from fnn.core.paths import Tree, describe, flatten, refill
from fnn.export.axes import BATCH, Axes, shape_at

_ADVICE = "Does the model branch on the batch size, or another free one? Those equal no number."
# Powers of two, and multiples of the other small numbers. Tracing at a size costs little.
_ROUND_SIZES = 4, 8, 16, 32, 60, 64, 128, 224, 256, 512
_MAX_CHECKED = 2**20  # elements of an input


class Difference(NamedTuple):
    """It is not `certain` where rounding could be the cause, as when that tips an `argmax`."""

    text: str
    certain: bool


@dataclasses.dataclass(frozen=True)
class Twins:
    """Two functions of one tree. `compared` picks their outputs by path.

    A `strict` check raises for every size. Otherwise only the example and other lengths do. Code
    that `may_branch` on a size is tried at many, which fnn's own layers need not be.
    """

    subject: str
    exported: Callable[[Tree], Tree]
    original: Callable[[Tree], Tree]
    half_precision: bool
    may_branch: bool
    strict: bool = False
    compared: Callable[[str], bool] = lambda path: True

    def check(self, arguments: Tree, axes: Axes) -> None:
        if not _is_at_hand(arguments) or 0 in axes.sizes.values():
            return
        arguments = jax.tree.map(_filled, arguments)
        try:
            jax.eval_shape(self.original, arguments)
        except (
            ArgumentError
        ):  # it asks for a kernel that this machine lacks, and the export does not
            return
        self._report("the example", self._difference(arguments), True)
        for sizes in itertools.chain(
            _other_sizes(axes, self.strict), self._odd_sizes(arguments, axes)
        ):
            if self._outline(axes.abstract(arguments, sizes)) is None:
                continue
            place = ", ".join(f"{name} {size}" for name, size in sizes.items())
            batch_alone = sizes == {BATCH: 1}
            found = self._difference(_resized(arguments, axes, sizes))
            self._report(
                "a batch of one" if batch_alone else place, found, self.strict or not batch_alone
            )

    def _odd_sizes(self, arguments: Tree, axes: Axes) -> Iterator[dict[str, int]]:
        """Round sizes at which the model takes a new path, as after `if length % 4`."""
        if not (self.may_branch and axes.sizes.keys() - {BATCH}):
            return
        seen = {None, self._outline(axes.abstract(arguments, axes.sizes))}
        for size in _ROUND_SIZES:
            sizes = {name: int(np.clip(size, *axes.range(name))) for name in axes.sizes}
            sizes |= {BATCH: min(axes.sizes[BATCH], 2)} if BATCH in sizes else {}
            if (
                max(math.prod(shape_at(shape, sizes)) for shape in axes.shapes.values())
                > _MAX_CHECKED
            ):
                return
            if (outline := self._outline(axes.abstract(arguments, sizes))) not in seen:
                seen.add(outline)
                yield sizes

    def _outline(self, arguments: Tree) -> tuple[str, ...] | None:
        """The model's primitives in order, or None if it takes no such sizes."""
        try:
            return tuple(_primitives(jax.jit(self.original).trace(arguments).jaxpr))
        except (Error, TypeError, ValueError, AssertionError):
            return None

    def _report(self, place: str, found: Difference | None, raises: bool) -> None:
        if found is None:
            return
        message = f"{self.subject} differs from the model on {place}: {found.text}. {_ADVICE}"
        if raises and found.certain:
            raise ShapeError(message)
        warnings.warn(message, stacklevel=4)

    def _difference(self, arguments: Tree) -> Difference | None:
        want, got = flatten(jax.jit(self.original)(arguments)), flatten(self.exported(arguments))
        if want.keys() != got.keys():
            return Difference(f"it gives {[*got]}, and the model {[*want]}", True)
        found = (self._compare(p, got[p], want[p]) for p in want if self.compared(p))
        return max(filter(None, found), key=lambda difference: difference.certain, default=None)

    def _compare(self, path: str, got: Any, want: Any) -> Difference | None:
        name = repr(path) if path else "the output"
        got, want = (np.asarray(unwrap_key(x)) for x in (got, want))
        if got.shape != want.shape:
            return Difference(
                f"{name} is {describe(got)}, and the model's is {describe(want)}", True
            )
        # Accelerators multiply float32 with fewer bits.
        precise = jax.default_backend() == "cpu" and not self.half_precision
        if not jnp.issubdtype(want.dtype, jnp.inexact):
            wrong = int((got != want).sum())
            certain = self.strict and precise and wrong > want.size // 100
            text = f"{name} differs in {wrong} of {want.size} places"
            return Difference(text, certain) if wrong else None
        got, want = (x.astype(complex if np.iscomplexobj(x) else float) for x in (got, want))
        both = np.isfinite(got) & np.isfinite(want)
        gap, scale = (np.abs(x).max(initial=0) for x in (got[both] - want[both], want[both]))
        if gap > (1e-3 if precise else 5e-2) * scale + 1e-5:
            return Difference(f"{name} is off by {gap:.3g}, in values of up to {scale:.3g}", True)
        if (np.isfinite(got) != np.isfinite(want)).any():
            return Difference(f"{name} is finite in other places", self.strict and precise)
        return None


def _other_sizes(axes: Axes, strict: bool) -> Iterator[dict[str, int]]:
    """The least sizes, and then sizes that differ from the example's and from each other."""
    least = {name: axes.range(name)[0] for name in axes.sizes}
    if least != axes.sizes:
        yield least
    other = {}
    for step, (name, size) in enumerate(axes.sizes.items(), 1):
        low, high = axes.range(name)
        other[name] = size + step if size + step <= high else max(size - step, low)
    if BATCH in other:
        other[BATCH] = 2 if axes.sizes[BATCH] == 3 else 3
    if other.keys() - {BATCH} or (strict and least == axes.sizes != other):
        yield other


def _primitives(jaxpr: Any) -> Iterator[str]:
    from jax.extend.core import jaxprs_in_params  # slow to import

    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from _primitives(inner)


def _resized(arguments: Tree, axes: Axes, sizes: Mapping[str, int]) -> Tree:
    """The example, cut or repeated. Repeated floats shrink a little, so that rows differ."""
    leaves, resized = flatten(arguments), {}
    for path, shape in axes.shapes.items():
        x = np.asarray(unwrap_key(leaves[path]))
        for axis, size in enumerate(shape_at(shape, sizes)):
            rounds, places = np.divmod(np.arange(size), max(x.shape[axis], 1))
            x = x.take(places, axis)
            if jnp.issubdtype(x.dtype, jnp.floating):
                shrinking = 0.9 ** rounds.reshape(-1, *[1] * (x.ndim - axis - 1))
                x = x * shrinking.astype(x.dtype)
        resized[path] = jax.random.wrap_key_data(jnp.asarray(x)) if is_key(leaves[path]) else x
    return refill(arguments, resized)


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
