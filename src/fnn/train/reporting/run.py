"""What a callback sees of a run."""

from collections.abc import Callable
from typing import Any

from fnn.train.reporting.history import History


class Run:
    """What a callback sees; the constructor is not public.

    Attributes:
        state: The current state. A callback may assign another, for a new learning rate, say.
        history: The rows so far.
        step: The global step, as a Python integer.
        totals: For each of the step's means, its `(sum, weight)` since the run began. The
            difference of two readings gives the exact mean between them.
        memory: A dict that checkpoints keep, so that a callback goes on as it was after a resume.
            All callbacks share it, so each uses a key of its own. It may hold numbers, text, bytes,
            small arrays, and lists, tuples, sets and dicts of them.
        period: The `steps` of the `Every` that is making this call, or None.
        stopped: Whether a callback has called `stop`.
    """

    def __init__(self, history: History, require: Callable[[str, str], None]) -> None:
        self.state: Any = None
        self.history = history
        self.step = 0
        self.totals: dict[str, tuple[float, float]] = {}
        self.memory: dict[Any, Any] = {}
        self.period: int | None = None
        self.stopped = False
        self._metrics: dict[str, float] = {}
        self._require = require

    @property
    def metrics(self) -> dict[str, float]:
        """The row of the history that ends at this step, or else the means since the last row."""
        return self._metrics

    def stop(self) -> None:
        """Have the run save and return, once the callbacks that are due have run."""
        self.stopped = True

    def require(self, metric: str, purpose: str = "use") -> None:
        """Raise "cannot `purpose` `metric`" if the history will not have that column.

        Call it from a callback's `before_steps`, so that a mistyped name costs no training.
        """
        self._require(metric, purpose)


def show(run: Run, step: int, metrics: dict[str, float], totals: dict[str, list[float]]) -> None:
    run.step, run._metrics = step, metrics
    run.totals = {name: (total, weight) for name, (total, weight) in totals.items()}
