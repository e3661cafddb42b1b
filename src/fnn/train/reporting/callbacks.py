"""Callbacks: functions of the `Run`, which the loop calls after each row of the history."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from fnn.checks.arguments import check_direction, check_int, check_real
from fnn.core.errors import ArgumentError
from fnn.train.reporting.history import refuse_table
from fnn.train.reporting.run import Run

Callback: TypeAlias = Callable[[Run], object]


@dataclasses.dataclass(frozen=True)
class Every:
    """Has the loop call `callback` at each multiple of `steps`, instead of after each row.

    >>> callbacks = [fnn.Every(100, lambda run: print(run.step, run.metrics))]
    """

    steps: int
    callback: Callback

    def __post_init__(self) -> None:
        check_int("steps", self.steps)
        check_callback(self.callback)

    def before_steps(self, run: Run) -> None:
        """Passes the call on, if `callback` has such a method."""
        if hasattr(self.callback, "before_steps"):
            self._pass_on(self.callback.before_steps, run)

    def __call__(self, run: Run) -> None:
        self._pass_on(self.callback, run)

    def _pass_on(self, callback: Callback, run: Run) -> None:
        outer, run.period = run.period, self.steps
        try:
            callback(run)
        finally:
            run.period = outer


@dataclasses.dataclass(frozen=True)
class EarlyStopping:
    """Stops once `metric` has not improved by more than `min_delta`, `patience` times in a row.

    It judges each row of the history: each epoch, or each `validate_every` steps. Inside `Every`,
    it judges a training metric by its mean since the last call, or a Tally by its value since the
    last row. The run returns the last state. To get the best one, use
    `Checkpoints(keep_best=...)`.

    >>> callbacks = [fnn.EarlyStopping("val_accuracy", patience=2, mode="max")]
    """

    metric: str = "val_loss"
    _: dataclasses.KW_ONLY
    patience: int = 3
    min_delta: float = 0.0
    mode: Literal["min", "max"] = "min"

    def __post_init__(self) -> None:
        check_int("patience", self.patience)
        check_real("min_delta", self.min_delta, 0)
        check_direction(self.metric, self.mode)

    def before_steps(self, run: Run) -> None:
        """Checks the metric's name, and keeps a resumed run stopped if it had stopped."""
        run.require(self.metric, "stop on")
        if self._key(run) not in run.memory:
            self._take(run, [row.get(self.metric) for row in run.history])
        self._decide(run)

    def __call__(self, run: Run) -> None:
        memory = self._memory(run)
        if self.metric in run.totals and "step" not in run.metrics:  # between two rows
            total, weight = map(operator.sub, run.totals[self.metric], memory["totals"])
            self._take(run, [total / weight if weight else None])
        elif self.metric in run.metrics and "step" not in run.metrics:  # a tally
            self._take(run, [run.metrics[self.metric]])
        else:
            run.require(self.metric, "stop on")
            self._take(run, [row.get(self.metric) for row in run.history[memory["rows"] :]])
        self._decide(run)

    def _key(self, run: Run) -> tuple[Any, ...]:
        # Without the patience, so that a run can be resumed with more of it.
        return "EarlyStopping", self.metric, self.mode, float(self.min_delta), run.period

    def _memory(self, run: Run) -> dict[str, Any]:
        fresh = {"best": math.inf, "waited": 0, "rows": 0, "totals": (0.0, 0.0)}
        memory: dict[str, Any] = run.memory.setdefault(self._key(run), fresh)
        return memory

    def _take(self, run: Run, values: list[float | None]) -> None:
        memory, sign = self._memory(run), 1 if self.mode == "min" else -1
        for value in values:
            refuse_table(value, self.metric, "stop on")
        for value in (sign * float(value) for value in values if value is not None):
            if value < memory["best"] - self.min_delta:
                memory.update(best=value, waited=0)
            else:
                memory["waited"] += 1
        memory.update(rows=len(run.history), totals=run.totals.get(self.metric, (0.0, 0.0)))

    def _decide(self, run: Run) -> None:
        if self._memory(run)["waited"] >= self.patience:
            run.stop()


def check_callback(callback: object) -> None:
    if not callable(callback):
        raise ArgumentError(f"a callback is a function of the run; got {callback!r}")
