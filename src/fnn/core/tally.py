"""Metrics that are no means."""

import dataclasses
import functools
import operator
import types
from collections.abc import Callable, Hashable
from typing import Any, Self, cast

import jax
import numpy as np

from fnn.core.dtypes import widened
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.paths import Tree


@dataclasses.dataclass(frozen=True, eq=False)
class Tally:
    """A metric that is not a mean, held as sums over a batch and a function that finishes them.

    Return one from an objective for a metric such as F1, which cannot be averaged over batches.
    `fnn.fit`, `fnn.iterate` and `fnn.evaluate` add up the sums over microbatches, devices and
    batches, and report `finish` of the total. The step of `fnn.make_step` returns the Tally itself.

    `a + b` is the Tally of both batches, and `float(a)` or `np.asarray(a)` is its value.

    Args:
        sums: An array, or a tuple or dict of arrays, whose shapes are the same for every batch.
        finish: Computes the metric, a number or an array, from such sums. It gets them as float64
            NumPy arrays.
        merge: Called as `merge(sums, other_sums)` to combine two batches where adding them would be
            wrong, as for a maximum. By default, the sums are added.

    Raises:
        ArgumentError: `finish` is not a function, or two tallies with different `finish` functions
            are added.
        ShapeError: Two tallies whose sums have different shapes are added.

    >>> def error_ratio(outputs, targets):
    ...     sums = abs(outputs - targets).sum(), abs(targets).sum()
    ...     return fnn.metrics.Tally(sums, lambda sums: sums[0] / sums[1])
    >>> float(error_ratio(jnp.ones(2), jnp.ones(2)) + error_ratio(jnp.ones(1), jnp.full(1, 2.0)))
    0.25
    """

    sums: Tree
    finish: Callable[[Any], Any]
    _: dataclasses.KW_ONLY
    merge: Callable[[Any, Any], Any] | None = None

    def __post_init__(self) -> None:
        if not callable(self.finish):
            raise ArgumentError(f"finish must be a function of the sums; got {self.finish!r:.80}")

    def __add__(self, other: "Tally") -> Self:
        if not isinstance(other, Tally):
            return NotImplemented
        if _identity(self.finish) != _identity(other.finish):
            raise ArgumentError("only tallies of the same metric add up; these finish differently")
        return dataclasses.replace(self, sums=merged(self, other.sums))

    def __radd__(self, zero: int) -> Self:
        """`sum` begins with 0."""
        return self if isinstance(zero, int) and zero == 0 else NotImplemented

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        with np.errstate(all="ignore"):
            sums = jax.tree.map(functools.partial(np.asarray, dtype=float), self.sums)
            return np.asarray(self.finish(sums), dtype or float)

    def __float__(self) -> float:
        return float(np.asarray(self))

    def __format__(self, spec: str) -> str:
        return format(np.asarray(self), spec)


jax.tree_util.register_pytree_with_keys(
    Tally,
    lambda t: ([(jax.tree_util.GetAttrKey("sums"), t.sums)], _Rules(t.finish, t.merge)),
    lambda rules, children: Tally(next(iter(children)), rules.finish, merge=rules.merge),
)


def merged(earlier: Tally, sums: Tree) -> Tree:
    """The sums of `earlier` together with those of a further batch."""
    check_alike(*(jax.tree.map(np.shape, tree) for tree in (earlier.sums, sums)))
    both = jax.tree.map(_wide, (earlier.sums, sums))
    return earlier.merge(*both) if earlier.merge else jax.tree.map(operator.add, *both)


def _wide(leaf: Any) -> Any:
    """Sums in half precision soon stop growing, and those of booleans at once."""
    return widened(leaf) if isinstance(leaf, jax.Array) else np.asarray(leaf, float)


def check_alike(shapes: Tree, others: Tree) -> None:
    if shapes != others:
        raise ShapeError(
            f"the sums of a metric must have the same shapes in every batch; got {shapes} and "
            f"{others}. If the last axis of its outputs is time, flatten them. Its options can "
            "change only between rows of the history."
        )


@dataclasses.dataclass(frozen=True, eq=False)
class _Rules:
    """A metric makes its functions anew for each batch, and JAX must find those equal."""

    finish: Callable[[Any], Any]
    merge: Callable[[Any, Any], Any] | None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Rules) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> Hashable:
        return _identity(self.finish), _identity(self.merge)


def _identity(item: Any, depth: int = 8) -> Hashable:
    """A function goes by its code and by what it holds. `depth` ends one that holds itself."""
    parts: Any
    if isinstance(item, functools.partial):
        parts = item.func, item.args, [*item.keywords.items()]
    elif isinstance(item, types.FunctionType):
        cells = [cell.cell_contents for cell in item.__closure__ or ()]
        parts = item.__code__, item.__defaults__, [*(item.__kwdefaults__ or {}).items()], cells
    elif isinstance(item, np.ndarray):
        return item.shape, item.dtype, item.tobytes()
    elif isinstance(item, dict):
        parts = [*item.items()]
    elif isinstance(item, list | tuple):
        parts = item
    else:
        try:
            hash(item)
        except TypeError:
            return id(item)
        return cast(Hashable, (type(item), item))
    return tuple(_identity(part, depth - 1) for part in parts) if depth else id(item)
