"""Noticing that a stretch of steps went non-finite, and finding the cause.

The compiled loop checks nothing, which keeps it fast. Each stretch is checked as a whole, and a bad
one is replayed a step at a time.
"""

import dataclasses
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from fnn.core.paths import Tree
from fnn.optim.search import survives_nan
from fnn.parallel.devices import localized
from fnn.train.feeding import ownership, stretches, tallies
from fnn.train.feeding.stretches import Stretch
from fnn.train.loop.failures import Diverged
from fnn.train.loop.plan import Job, Plan
from fnn.train.loop.resumption.current import Current
from fnn.train.step import programs
from fnn.train.step.diagnosis import first_bad, watched


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Counts:
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    values: Any


class Watch:
    """Admits stretches to a run. An infinity that the state was given, as in a mask, is meant."""

    def __init__(self, job: Job, plan: Plan, current: Current) -> None:
        self._job, self._plan, self._current = job, plan, current
        self._edits = -1

    def look(self) -> None:
        """Before a stretch, which may use up the state."""
        if self._edits != self._current.edits:
            state, self._edits = self._current.state, self._current.edits
            self._counts, self._forgiving = _census(state), survives_nan(state)

    def admit(self, stretch: Stretch) -> None:
        """Count `stretch`, or else count its good steps and raise `Diverged`."""
        current = self._current
        if self._count_if_sound(stretch):
            return
        if current.donate:
            self._raise_without_replay(stretch)
        ownership.release(stretch.carry)
        for i in range(len(stretch)):
            single = stretch.repeat(current.spare_state(), i)
            if not self._count_if_sound(single):
                self._raise(current.position.step, self._explain(current.state, single, 0))
        cause = "it went non-finite once and not when replayed, so it is at the edge of overflow"
        self._raise(current.position.step, cause)

    def is_sound(self, state: Tree) -> bool:
        """Whether nothing has become non-finite in `state`. If so, it is watched from now on."""
        if self._spoilt(counts := _census(state)):
            return False
        self._counts = counts
        return True

    def _count_if_sound(self, stretch: Stretch) -> bool:
        bad = self._bad_steps(stretch)
        if (bad.any() and not self._forgiving) or not self.is_sound(stretch.carry):
            return False
        position, totals = (
            self._current.position,
            stretch.totals[~bad] if bad.any() else stretch.totals,
        )
        position = position.replace(
            step=position.step + len(stretch),
            cursor=stretch.cursor,
            sums=stretches.add(position.sums, stretch.names, totals),
            totals=stretches.add(position.totals, stretch.names, totals),
            tallies=tallies.add(position.tallies, stretch.tallies, np.flatnonzero(bad)),
            nonfinite=position.nonfinite + int(bad.sum()),
            due=self._plan.due_at(position.step + len(stretch)),
        )
        self._current.commit(stretch.carry, position)
        return True

    def _bad_steps(self, stretch: Stretch) -> NDArray[np.bool_]:
        losses = [i for i, name in enumerate(stretch.names) if self._job.is_loss(name)]
        if np.isfinite(stretch.totals).all():  # which is much quicker to ask
            return np.zeros(len(stretch), bool)
        return np.asarray(~np.isfinite(stretch.totals[:, losses]).all((1, 2)))

    def _raise_without_replay(self, stretch: Stretch) -> NoReturn:
        bad, step = np.flatnonzero(self._bad_steps(stretch)), self._current.position.step
        last = int(bad[0]) if bad.size and not self._forgiving else len(stretch) - 1
        cause = self._explain(None, stretch, last)
        ownership.release(stretch.carry)
        self._raise(f"{step + last}{' or before' * bool(last)}", cause)

    def _raise(self, step: object, cause: str) -> NoReturn:
        raise self._current.group.agree(Diverged(f"training diverged at step {step}: {cause}"))

    def _explain(self, before: Tree | None, stretch: Stretch, i: int) -> str:
        """What is wrong with step `i`. `before` is None if donation has used it up."""
        batch = localized(stretch.batch(i))
        if found := first_bad(batch, "batch"):
            return f"the input is not finite: {found}"
        if before is not None and self._job.explain:
            return self._job.explain(localized(before), localized(stretch.carry), batch)
        for name, (total, weight) in zip(stretch.names, stretch.totals[i], strict=True):
            if self._job.is_loss(name) and not np.isfinite([total, weight]).all():
                return f"{name!r} is {total}"
        return f"{self._spoilt(_census(stretch.carry))} is no longer finite"

    def _spoilt(self, counts: dict[str, int]) -> str | None:
        worse = (name for name, count in counts.items() if count > self._counts.get(name, 0))
        return next(worse, None)


def _census(state: Tree) -> dict[str, int]:
    """The arrays that hold NaN or infinity, with how many."""
    counts = programs.run(_count, state)
    values = np.asarray(counts.values)
    return {counts.names[i]: values[i] for i in np.flatnonzero(values)}


def _count(state: Tree) -> _Counts:
    leaves = jax.tree.leaves_with_path(watched(state))
    names = tuple(f"state{jax.tree_util.keystr(keys)}" for keys, _ in leaves)
    # NaN counts twice, so that an infinity that was meant cannot turn into one unseen.
    marks = (jnp.uint32(~jnp.isfinite(x)) + jnp.isnan(x) for _, x in leaves)
    return _Counts(names, jnp.array([mark.sum() for mark in marks]))
