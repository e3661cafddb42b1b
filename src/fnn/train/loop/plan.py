"""What a run is to do: the step, the budgets, and what is due when."""

import collections
import dataclasses
import math
from collections.abc import Callable, Generator, Iterable
from typing import Any, Protocol

from fnn.checks.arguments import check_int
from fnn.core.errors import ArgumentError
from fnn.core.paths import Tree
from fnn.parallel.placement import Placement
from fnn.train.feeding import loaders
from fnn.train.feeding.streams import Guard
from fnn.train.loop.resumption.position import Position
from fnn.train.reporting.callbacks import Callback, Every, check_callback
from fnn.train.step.totals import Totals


class Validation(Protocol):
    """Measures a state. Its names begin with `val_`."""

    def __call__(self, state: Tree, guard: Guard) -> dict[str, float]: ...

    def prepare(self, state: Tree) -> None:
        """Raise for whatever can be known to fail."""

    def names(self, state: Tree, wanted: str, sample: Callable[[], list[Tree]]) -> set[str] | None:
        """Its names, or None if it cannot tell. `sample` gives some batches of the training."""

    def refresh(self) -> bool:
        """Read again what a callback may have changed, and return whether anything had."""


@dataclasses.dataclass(frozen=True)
class Job:
    """All in which `fit` and `iterate` differ.

    Attributes:
        is_loss: Whether a metric of this name must stay finite.
        explain: From the states before and after a bad step, and its batch, to the cause.
        hyperparameters: From a state to the values that the optimizer would start it with.
        seed: That of the first state, unless the user passed the state.
    """

    step: Callable[[Tree, Tree], tuple[Tree, Totals]]
    validation: Validation | None
    placement: Placement | None
    donate: bool
    is_loss: Callable[[str], bool]
    explain: Callable[[Tree, Tree, Tree], str] | None = None
    hyperparameters: Callable[[Tree], dict[str, Any]] = lambda state: {}
    seed: int | None = None


class Plan:
    """The budgets, which are infinite where none is set, and the callbacks by name."""

    def __init__(
        self,
        data: Iterable[Any],
        epochs: int | None,
        max_steps: int | None,
        validate_every: int | None,
        callbacks: Iterable[Callback],
    ) -> None:
        self.steps = math.inf if max_steps is None else check_int("max_steps", max_steps, 0)
        self.epochs: float = 1 if max_steps is None else math.inf
        if epochs is not None:
            self.epochs = check_int("epochs", epochs, 0)
        self.row_every = validate_every
        if validate_every is not None:
            self.row_every = check_int("validate_every", validate_every)
        self._length = loaders.length(data)
        if 1 < self.epochs < math.inf:
            refuse_generator(data)
        self.callbacks: dict[str, Callback] = {}
        self._seen: collections.Counter[str] = collections.Counter()
        if not isinstance(callbacks, Iterable):
            raise ArgumentError(f"callbacks must be a list; got {callbacks!r}")
        for callback in callbacks:
            self.add(callback)

    def add(self, callback: Callback) -> None:
        """Its name is the same in the next process, and if others of other names come or go."""
        check_callback(callback)
        inner = callback.callback if isinstance(callback, Every) else callback
        name = getattr(inner, "__qualname__", type(inner).__qualname__)
        name += f" every {callback.steps}" if isinstance(callback, Every) else ""
        self._seen[name] += 1
        self.callbacks[f"{name} {self._seen[name]}"] = callback

    @property
    def total_steps(self) -> float:
        return min(self.steps, self.epochs * (self._length or math.inf) if self.epochs else 0)

    @property
    def ends_by_steps(self) -> bool:
        """Whether `max_steps` is known to end the run before `epochs` does."""
        return self.epochs == math.inf or self.steps < self.epochs * (self._length or 0)

    @property
    def has_many_rows(self) -> bool:
        if self.row_every:
            return self.row_every < self.total_steps < math.inf
        return 1 < self.epochs < math.inf or self.total_steps > (self._length or math.inf)

    @property
    def periods(self) -> list[int]:
        every = [c.steps for c in self.callbacks.values() if isinstance(c, Every)]
        return [*every, self.row_every] if self.row_every else every

    def steps_left(self, position: Position) -> float:
        return self.steps - (position.step - position.first_step)

    def has_work(self, position: Position) -> bool:
        return position.whole_epochs < self.epochs and self.steps_left(position) > 0

    def due_at(self, step: int) -> tuple[str, ...]:
        periodic = ((name, c) for name, c in self.callbacks.items() if isinstance(c, Every))
        return tuple(name for name, callback in periodic if step % callback.steps == 0)

    def due_after_row(self, due: tuple[str, ...]) -> tuple[str, ...]:
        """Those in `due`, and those that follow each row, in the user's order."""
        return tuple(n for n, c in self.callbacks.items() if n in due or not isinstance(c, Every))


def refuse_generator(data: object) -> None:
    if isinstance(data, Generator):
        raise ArgumentError(
            "a generator is used up after one pass; give a list, or an object that can be "
            "iterated again"
        )
