"""Metrics for TensorBoard."""

import functools
import time
import uuid
from typing import Any

import jax

from fnn.core.errors import import_extra
from fnn.files import PathLike, local
from fnn.train.reporting.history import scalars
from fnn.train.reporting.run import Run


class TensorBoard:
    """A callback that writes a run's metrics for TensorBoard, after each row of the history.

    Wrap it in `fnn.Every` to write by steps instead. In a cluster, only the first process writes.

    Args:
        directory: The local folder to give to `tensorboard --logdir`. The first write creates it.

    Raises:
        MissingExtraError: The `tensorboard` extra is not installed.
        ArgumentError: `directory` is a URL.

    >>> step, data = lambda state, batch: (state, {"loss": 1.0}), [np.zeros(1)]
    >>> _ = fnn.iterate(step, 0, data, callbacks=[fnn.TensorBoard(folder)], progress=False)
    >>> len([*folder.glob("events.out.tfevents.*")])
    1
    """

    def __init__(self, directory: PathLike) -> None:
        load = functools.partial(import_extra, extra="tensorboard", purpose="writing events")
        self._event = load("tensorboard.compat.proto.event_pb2").Event
        self._records = load("tensorboard.summary.writer.record_writer")
        name = f"events.out.tfevents.{int(time.time())}.{uuid.uuid4().hex[:8]}.fnn"
        self._path = local(directory).absolute() / name

    def __call__(self, run: Run) -> None:
        """Append the current metrics to the event file, at the run's global step.

        Args:
            run: The run in progress. Tables among its metrics, such as a confusion matrix, are left
                out.
        """
        if jax.process_index():
            return
        events: list[dict[str, Any]] = []
        if not self._path.exists():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            # START has TensorBoard drop what a killed run wrote after its last checkpoint.
            events += [{"file_version": "brain.Event:2"}, {"session_log": {"status": "START"}}]
        metrics = {k: v for k, v in scalars(run.metrics).items() if k != "step"}
        events.append(
            {"summary": {"value": [{"tag": k, "simple_value": v} for k, v in metrics.items()]}}
        )
        with self._path.open("ab") as file:
            for fields in events:
                event = self._event(wall_time=time.time(), step=run.step, **fields)
                self._records.RecordWriter(file).write(event.SerializeToString())

    def __repr__(self) -> str:
        return f"TensorBoard({str(self._path.parent)!r})"
