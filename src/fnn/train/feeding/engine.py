"""A step for batches of any shape, and the totals that it gives."""

import dataclasses
import warnings
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from fnn.core.paths import Tree, describe
from fnn.core.tally import Tally
from fnn.parallel.placement import Placement, replicated
from fnn.train.step import programs
from fnn.train.step.programs import Program
from fnn.train.step.totals import Totals

# From (what stays fixed, what is carried, a batch) to what is carried on, and the batch's totals.
Step: TypeAlias = Callable[[Tree, Tree, Tree], tuple[Tree, Totals]]
# The signatures of (what stays fixed, what is carried), and of the batch.
Key: TypeAlias = tuple[Hashable, Hashable]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Row:
    """A step's means in one array, `(names, 2)`, which is one transfer, and its tallies."""

    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    guessed: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    values: Any
    tallies: dict[str, Tally]


class _Traced(NamedTuple):
    program: Program
    equations: Hashable
    shapes: Tree


class Engine:
    """Traces `step` once for each shape of its arguments. It lasts for one call of `fit`."""

    def __init__(self, step: Step, placement: Placement | None) -> None:
        self.placement, self._step = placement, step
        self.expected_shapes = 7  # of batches; any more get a warning
        self._traced: dict[Key, _Traced] = {}
        self._guessed_sizes: set[Hashable] = set()

    def program(self, fixed: Tree, carry: Tree, batch: Tree, held: Hashable = None) -> Program:
        """`held` is the signature of `(fixed, carry)`, if the caller has it."""
        key = held or programs.signature((fixed, carry)), programs.signature(batch)
        if key not in self._traced:
            self._traced[key] = self._trace((fixed, carry, batch), self._traced)
            self._warn_of_guesses(self._traced[key].program.row.guessed, key[1])
            self._warn_of_shapes(batch)
        return self._traced[key].program

    def names(self, fixed: Tree, carry: Tree, batches: Iterable[Tree]) -> set[str]:
        """The entries that the step gives for any of `batches`."""
        held = programs.signature((fixed, carry))
        rows = (self.program(fixed, carry, batch, held).row for batch in batches)
        return {name for row in rows for name in (*row.names, *row.tallies)}

    def refresh(self) -> bool:
        """Trace again, and return whether anything that the step reads has changed."""
        if jax.config.jax_disable_jit:
            return False
        fresh: dict[Key, _Traced] = {}
        for key, traced in self._traced.items():
            fresh[key] = self._trace(traced.shapes, fresh)
        changed = any(fresh[key].equations != self._traced[key].equations for key in fresh)
        if changed:
            self._traced = fresh
        return changed

    def _trace(self, arguments: Tree, others: dict[Key, _Traced]) -> _Traced:
        first = next((traced.program for traced in others.values()), None)
        program, equations = programs.trace(self._step_with_row, *arguments, first=first)
        return _Traced(program, equations, programs.shapes(arguments))

    def _step_with_row(self, fixed: Tree, carry: Tree, batch: Tree) -> tuple[Tree, Row]:
        carry, (means, tallies) = self._step(fixed, carry, batch)
        names = tuple(sorted(means, key=lambda name: (name != "loss", name)))
        values = jnp.array([[means[name].sum, means[name].weight] for name in names])
        guessed = tuple(name for name in names if means[name].guessed)
        row = Row(names, guessed, values.reshape(len(names), 2), tallies)
        if self.placement:
            row = lax.with_sharding_constraint(row, replicated(self.placement))
        return carry, row

    def _warn_of_shapes(self, batch: Tree) -> None:
        if len({shapes for _, shapes in self._traced}) == self.expected_shapes + 1:
            warnings.warn(
                f"the batches have had {self.expected_shapes + 1} different shapes, and the step "
                f"is compiled again for each; the latest is {jax.tree.map(describe, batch)}. Pad "
                "them to a few sizes, as fnn.data.RaggedBatches does.",
                stacklevel=1,
            )

    def _warn_of_guesses(self, names: tuple[str, ...], sizes: Hashable) -> None:
        """Among batches of one shape, any weight gives the same mean."""
        if names and sizes not in self._guessed_sizes:
            self._guessed_sizes.add(sizes)
            if len(self._guessed_sizes) == 2:
                warnings.warn(
                    f"{names[0]!r} is a scalar, and the arrays of a batch differ in length, so its "
                    "mean weights each batch by the shortest. Return a value for each example, or "
                    "fnn.Weighted(value, count).",
                    stacklevel=1,
                )
