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
    """Have `fnn.fit` or `fnn.iterate` call a callback every so many steps.

    Without this wrapper, a callback is called after each row of the history, which by default means
    after each epoch.

    Args:
        steps: The callback is called whenever the global step is a multiple of this.
        callback: A function of the `fnn.Run`. Between two rows, `run.metrics` holds the training
            metrics since the last row, and no validation.

    Raises:
        ArgumentError: `steps` is not a positive integer, or `callback` cannot be called.

    >>> step, data = lambda count, batch: (count + 1, {}), [np.zeros(1)] * 5
    >>> report = fnn.Every(2, lambda run: print(run.step))
    >>> _ = fnn.iterate(step, 0, data, callbacks=[report], progress=False)
    2
    4
    """

    steps: int
    callback: Callback

    def __post_init__(self) -> None:
        check_int("steps", self.steps)
        check_callback(self.callback)

    def before_steps(self, run: Run) -> None:
        """Call the `before_steps` method of `callback`, if it has one.

        Args:
            run: The run that is about to start or resume. The loop passes it.
        """
        if hasattr(self.callback, "before_steps"):
            self._pass_on(self.callback.before_steps, run)

    def __call__(self, run: Run) -> None:
        """Call `callback`, with `run.period` set to `steps`. The loop decides when this is due.

        Args:
            run: The run in progress.
        """
        self._pass_on(self.callback, run)

    def _pass_on(self, callback: Callback, run: Run) -> None:
        outer, run.period = run.period, self.steps
        try:
            callback(run)
        finally:
            run.period = outer


@dataclasses.dataclass(frozen=True)
class EarlyStopping:
    """A callback that stops training once a metric has stopped improving.

    It judges each row of the history, which means each epoch, or each `validate_every` steps.
    Inside `fnn.Every`, it judges a training metric by its mean since the last call, and an
    `fnn.metrics.Tally` by its value since the last row.

    The stopped run returns its last state, not its best. To get the best one, train with
    `fnn.Checkpoints(..., keep_best=metric)`.

    Args:
        metric: The column of the history to follow.
        patience: The run stops after this many judgments in a row without an improvement.
        min_delta: A value is an improvement only if it beats the best so far by more than this.
        mode: `"min"` if a lower metric is better, and `"max"` if a higher one is.

    Raises:
        ArgumentError: `patience` is below 1, `min_delta` is negative, `mode` is unknown, or
            `metric` names an accuracy while `mode` is `"min"`.

    >>> step, data = lambda state, batch: (state, {"loss": 1.0}), [np.zeros(1)]
    >>> stop = fnn.EarlyStopping("loss", patience=2)
    >>> _, history = fnn.iterate(step, 0, data, epochs=10, callbacks=[stop], progress=False)
    >>> history["epoch"]
    [1, 2, 3]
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
        """Check the metric's name, and keep a resumed run stopped if it had stopped.

        Args:
            run: The run that is about to start or resume. The loop passes it.

        Raises:
            ArgumentError: The history will have no column named `metric`.
        """
        run.require(self.metric, "stop on")
        if self._key(run) not in run.memory:
            self._take(run, [row.get(self.metric) for row in run.history])
        self._decide(run)

    def __call__(self, run: Run) -> None:
        """Judge the metric's new values, and stop the run if the patience is used up.

        Args:
            run: The run in progress. The count is kept in its `memory`, and so survives a resume.

        Raises:
            ArgumentError: The history lacks `metric`, or it is a table and not one number.
        """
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
