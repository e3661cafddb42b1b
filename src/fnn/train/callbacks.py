"""Callbacks: functions of the `Run`, which `fit` calls after each epoch."""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal, TypeAlias

from fnn.core.errors import ArgumentError, check_direction, check_int, check_real
from fnn.train.run import Run

Callback: TypeAlias = Callable[[Run], object]


@dataclasses.dataclass(frozen=True)
class Every:
    """Has `fit` call `callback` at each multiple of `steps`, instead of after each epoch.

    >>> callbacks = [fnn.Every(100, lambda run: print(run.step, run.metrics))]
    """

    steps: int
    callback: Callback

    def __post_init__(self) -> None:
        check_int("steps", self.steps)

    def __call__(self, run: Run) -> None:
        self.callback(run)


@dataclasses.dataclass(frozen=True)
class EarlyStopping:
    """Stops once `metric` has not improved by more than `min_delta` for `patience` epochs.

    `fit` returns the last state. To get the best one, use `Checkpoints(keep_best=...)`.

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

    def __call__(self, run: Run) -> None:
        # The history is its only memory, so it decides the same way after a resume.
        if run.history and self.metric not in run.history[-1]:
            raise ArgumentError(f"cannot stop on {self.metric!r}; there are {[*run.history[-1]]}")
        sign, best, waited = (1 if self.mode == "min" else -1), math.inf, 0
        for value in run.history[self.metric]:
            improved = sign * value < best - self.min_delta
            best, waited = (sign * value, 0) if improved else (best, waited + 1)
        if waited >= self.patience:
            run.stop()
