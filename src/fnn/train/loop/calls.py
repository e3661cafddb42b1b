"""Calling callbacks, and knowing before the first step which metrics they can count on."""

import operator
import warnings
from collections.abc import Iterator
from typing import Any

import jax

from fnn.core.errors import ArgumentError, suggestion
from fnn.core.paths import Tree, flatten
from fnn.store import structure, values
from fnn.train.feeding import ownership
from fnn.train.feeding.feed import Feed
from fnn.train.loop.plan import Job, Plan
from fnn.train.loop.resumption.current import Current
from fnn.train.reporting.callbacks import Callback, Every
from fnn.train.reporting.history import columns
from fnn.train.reporting.rates import rate_columns
from fnn.train.reporting.run import Run, show


class Caller:
    """A callback takes effect whole or, if it raises, not at all: a resumed run calls it again.

    What it does to the run in one process holds in all.
    """

    def __init__(
        self, plan: Plan, current: Current, feed: Feed, expected: "Expectations", saved: bool
    ) -> None:
        self._plan, self._current, self._feed, self._saved = plan, current, feed, saved
        self.run = Run(current.position.history, expected.require)
        if current.position.memory:
            self.run.memory = values.loads(current.position.memory)

    def update(self) -> None:
        """Bring `run` up to date, so that it holds on to no earlier state."""
        self.run.state, position = self._current.state, self._current.position
        show(self.run, position.step, position.metrics, position.totals)

    def announce(self) -> bool:
        """Call each `before_steps`, and return whether there was one."""
        hooks = [
            c.before_steps for c in self._plan.callbacks.values() if hasattr(c, "before_steps")
        ]
        for hook in hooks:
            self._call(hook, self._current.position.due)
        return bool(hooks)

    def call_due(self) -> None:
        while due := self._current.position.due:
            self._call(self._plan.callbacks.get(due[0], lambda run: None), due[1:])

    def _call(self, callback: Callback, due: tuple[str, ...]) -> None:
        run, current, position = self.run, self._current, self._current.position
        self.update()
        run.state = jax.tree.map(lambda leaf: leaf, current.state)  # whose dicts it may write to
        changes: dict[str, Any] = {"due": due}

        def attempt() -> list[bool]:
            callback(run)
            changed = not _is_same(run.state, current.state)
            if changed:
                _check_type(run.state, current.state)
            if changed and self._saved:
                _check_paths(run.state, current.state)
            changes["cursor"] = self._feed.marked(position.cursor)
            if self._saved:
                changes["memory"] = _dump(run.memory)
            return [run.stopped, changed]

        run.stopped, changed = map(any, zip(*current.group.each(attempt), strict=True))
        if changed:
            state = ownership.apart_from(run.state, current.state) if current.donate else run.state
            current.adopt(state, position.replace(**changes))
        else:
            current.move(**changes)
        self.update()


class Expectations:
    """What is known of a run before its first step."""

    def __init__(self, job: Job, plan: Plan, current: Current, feed: Feed) -> None:
        self._job, self._plan, self._current, self._feed = job, plan, current, feed
        self._begun = False

    def begin(self) -> None:
        """From now on, the history itself says which columns there are."""
        self._begun = True

    def rehearse(self, saved: bool) -> None:
        """Trace all that the run is known to need."""
        state = self._current.state
        if saved:
            structure.encode(state)
        for batch in self._feed.samples(self._plan.steps_left(self._current.position)):
            after = self._feed.engine.program((), state, batch).carry
            if saved:
                _check_paths(after, state)
        if self._job.validation:
            self._job.validation.prepare(state)

    def require(self, metric: str, purpose: str) -> None:
        position = self._current.position
        if metric in position.totals or (position.history and metric in position.history[-1]):
            return
        if not (position.history if self._begun else self._plan.has_work(position)):
            return
        known: set[str] = set()
        for names in [{*columns(position.history)}] if self._begun else self._foresee(metric):
            if names is None or metric in names:
                return
            known |= names
        hint = suggestion(metric, known)
        if metric.startswith("val_") and not self._job.validation:
            hint = " This run has no validation."
        message = f"cannot {purpose} {metric!r}; there are {sorted(known)}.{hint}"
        if self._begun or self._is_closed() or any(metric in _slips(name) for name in known):
            raise ArgumentError(message)
        warnings.warn(f"{message} Unless a callback adds it, the run will fail.", stacklevel=1)

    def _foresee(self, metric: str) -> Iterator[set[str] | None]:
        """The coming columns, the cheapest to learn first. None stands for any."""
        state, validation = self._current.state, self._job.validation
        yield {"epoch", "step", *rate_columns(state), *columns(self._current.position.history)}
        if validation and metric.startswith("val"):
            yield validation.names(state, metric, self._feed.samples)
        # At the very end of a loader's pass, there is no batch to learn from.
        samples = self._feed.samples()
        yield self._feed.engine.names((), state, samples) if samples else None
        yield self._feed.engine.names((), state, self._feed.known_batches())

    def _is_closed(self) -> bool:
        """Whether no function of the user's gets to write into the rows."""
        callbacks = self._plan.callbacks.values()
        return all(isinstance(c, Every) or hasattr(c, "before_steps") for c in callbacks)


def _slips(name: str) -> Iterator[str]:
    """`name` with a letter dropped, doubled or swapped. No callback would call a metric that."""
    for i in range(1, len(name)):
        if name[i - 1 : i + 1].isalpha():
            yield name[:i] + name[i + 1 :]
            yield name[: i + 1] + name[i:]
            yield name[: i - 1] + name[i] + name[i - 1] + name[i + 1 :]


def _is_same(new: Tree, old: Tree) -> bool:
    one: Any = jax.tree.structure(new)
    leaves = map(jax.tree.leaves, (new, old))
    return one == jax.tree.structure(old) and all(map(operator.is_, *leaves))


def _check_type(new: Tree, old: Tree) -> None:
    if type(new) is not type(old) and not jax.tree_util.all_leaves([new, old]):
        raise ArgumentError(f"the state is a {type(old).__name__}; got {type(new).__name__}")


def _check_paths(new: Tree, old: Tree) -> None:
    if differing := flatten(new).keys() ^ flatten(old).keys():
        raise ArgumentError(
            f"a run with checkpoints must keep the paths of its state, or it could not be resumed; "
            f"{min(differing)!r} comes or goes"
        )


def _dump(memory: dict[Any, Any]) -> str | None:
    text = values.dumps(memory, "run.memory")
    if values.holds_classes(text):
        raise ArgumentError(
            "cannot save run.memory: it holds an instance of a class. Use numbers, text, bytes, "
            "arrays, and lists, tuples, sets and dicts of them."
        )
    return text if memory else None
