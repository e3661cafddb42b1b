"""Saving a run as it goes, and picking it up again."""

import functools
from collections.abc import Iterable
from typing import Any

from fnn.core.errors import ArgumentError, check_int
from fnn.data.batches import Batches, settings
from fnn.parallel.group import Group
from fnn.store import checkpoints as folder
from fnn.store.checkpoints import Checkpoints
from fnn.store.weights import conform
from fnn.train import loaders
from fnn.train.engine import Sums
from fnn.train.history import History
from fnn.train.run import Run


class Saver:
    """Writes the state together with all else that a bit-exact resume needs."""

    def __init__(
        self, checkpoints: Checkpoints | None, every: int | None, data: Iterable[Any]
    ) -> None:
        if every is not None and checkpoints is None:
            raise ArgumentError("checkpoint_every needs checkpoints=")
        self.every = None if every is None else check_int("checkpoint_every", every)
        self._checkpoints, self._data = checkpoints, data
        self._settings = {"length": loaders.length(data)}
        if checkpoints and isinstance(data, Batches):
            self._settings = settings(data)
        self._saved: tuple[int, int] | None = None

    def resume(self, run: Run) -> bool:
        """Claim the folder, and move `run` to its latest checkpoint if it has one."""
        if self._checkpoints is None:
            return False
        group = Group.of(run.state)
        group.first(functools.partial(folder.claim, self._checkpoints))
        folder.check_shared(self._checkpoints, group)
        if self._checkpoints.latest() is None:
            return False
        path, contents = folder.read(self._checkpoints, run.state)
        run.state = conform(contents.tree, run.state, None, path)
        # A callback may have gone back to an earlier state, while the run counted on.
        run.step = contents.info["step"] if "run" in contents.info else int(run.state.step)
        progress = contents.info.get("run") or self._infer_progress(run)
        for name in self._settings | progress["data"]:
            if (then := progress["data"].get(name)) != (now := self._settings.get(name)):
                raise ArgumentError(
                    f"cannot resume from {path}: the data's {name} was {then}, and now is {now}. "
                    "Use the same data, or start a new run in another folder."
                )
        run.history, run._sums = History(progress["history"]), Sums(progress["sums"])
        run._first_step, run._position = progress["first_step"], progress["position"]
        marks = progress.get("bookmarks", [None])
        if len({*marks}) > 1 and len(marks) != group.size:
            raise ArgumentError(
                f"cannot resume from {path}: each of {len(marks)} processes had its own place in "
                f"the data, and now there are {group.size}. Start from checkpoints.restore(state)."
            )
        run._bookmark = marks[group.index % len(marks)]
        self._saved = run.step, len(run.history)
        return True

    def save(self, run: Run) -> None:
        if self._checkpoints is None or self._saved == (run.step, len(run.history)):
            return
        progress = {
            "first_step": run._first_step,
            "position": run._position,
            "sums": run._sums.totals,
            "history": list(run.history),
            "data": self._settings,
            "bookmarks": Group.of(run.state).gather(run._bookmark),
        }
        metrics = {} if run._position else run.metrics
        folder.write(self._checkpoints, run.state, run.step, metrics, {"run": progress})
        self._saved = run.step, len(run.history)

    def after_epoch(self, run: Run) -> None:
        ranked = self._checkpoints and self._checkpoints.keep_best
        if ranked or self.every is None or run.step % self.every == 0:
            self.save(run)

    def close(self) -> None:
        if self._checkpoints:
            self._checkpoints.close()

    def _infer_progress(self, run: Run) -> dict[str, Any]:
        """For a checkpoint that `fit` did not write: where in the data its step falls."""
        first, epochs, position = run.step, 0, 0
        if length := loaders.length(self._data) or 0:
            first = min(run._first_step, run.step)
            epochs, position = divmod(run.step - first, length)
        history = [{"epoch": i, "step": first + i * length} for i in range(1, epochs + 1)]
        progress = {"first_step": first, "position": position, "sums": {}, "history": history}
        return progress | {"data": self._settings}
