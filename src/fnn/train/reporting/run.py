"""What a callback sees of a run."""

from collections.abc import Callable
from typing import Any

from fnn.train.reporting.history import History


class Run:
    """A training run as a callback sees it; the constructor is not public.

    A callback is any function of a Run, given to `fnn.fit` or `fnn.iterate` in `callbacks`. It is
    called after each row of the history, which by default means after each epoch. If it has a
    method `before_steps(run)`, that is called once when the run starts or resumes.

    Attributes:
        state: The current state. A callback may assign another, for example with a new learning
            rate.
        history: The rows so far.
        step: The global step, as a Python integer.
        totals: For each training metric that is a mean, its `(sum, weight)` since the run began.
            The differences between two readings give the exact mean of the steps between them.
        memory: A dict that is saved in checkpoints, so that a callback can go on as it was after a
            resume. All callbacks share it, so each should use a key of its own. It may hold
            numbers, text, bytes, small arrays, and lists, tuples, sets and dicts of them.
        period: The `steps` of the `fnn.Every` that is making this call, or None.
        stopped: Whether a callback has called `stop`.

    >>> def stop_when_small(run):
    ...     if run.metrics["loss"] < 0.3:
    ...         run.stop()
    >>> step, data = lambda x, batch: (x / 2, {"loss": x}), [np.zeros(1)]
    >>> _, history = fnn.iterate(
    ...     step, 1.0, data, epochs=10, callbacks=[stop_when_small], progress=False
    ... )
    >>> history["loss"]
    [1.0, 0.5, 0.25]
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
        """The latest metrics by name.

        If a row of the history ends at this step, they are that row. Between two rows, they are the
        training metrics over the steps since the last row.
        """
        return self._metrics

    def stop(self) -> None:
        """End the run once the callbacks that are due have run.

        The run is saved if it has checkpoints, and returns its state and history as usual.
        """
        self.stopped = True

    def require(self, metric: str, purpose: str = "use") -> None:
        """Check that the history will have a column.

        Call it from a callback's `before_steps`, so that a mistyped name costs no training. If
        another callback might still add the column, there is only a warning at that point.

        Args:
            metric: The name of the column, such as `"val_loss"`.
            purpose: A verb for the error message. `"stop on"` gives "cannot stop on 'val_loss'".

        Raises:
            ArgumentError: The history will have no such column. The message lists those that it
                has.
        """
        self._require(metric, purpose)


def show(run: Run, step: int, metrics: dict[str, float], totals: dict[str, list[float]]) -> None:
    run.step, run._metrics = step, metrics
    run.totals = {name: (total, weight) for name, (total, weight) in totals.items()}
