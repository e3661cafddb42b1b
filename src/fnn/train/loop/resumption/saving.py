"""Saving a run as it goes, and picking it up again."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from fnn.checks.arguments import check_int
from fnn.core.errors import ArgumentError, FileError
from fnn.core.paths import Tree, flatten, refill
from fnn.data.batches import Batches, settings
from fnn.files import PathLike
from fnn.parallel.group import Group
from fnn.store import checkpoints as folder
from fnn.store import unchanging
from fnn.store.checkpoints import Checkpoints
from fnn.store.weights import conform
from fnn.train.feeding import loaders, ownership
from fnn.train.feeding.cursor import Cursor
from fnn.train.loop.resumption import origins
from fnn.train.loop.resumption import position as positions
from fnn.train.loop.resumption.current import Current
from fnn.train.loop.resumption.position import Position
from fnn.train.reporting.history import History, scalars
from fnn.train.step import programs


class Saver:
    """Writes a state together with its position, which is all that a bit-exact resume needs."""

    def __init__(
        self, checkpoints: Checkpoints | PathLike, every: int | None, data: Iterable[Any]
    ) -> None:
        if not isinstance(checkpoints, Checkpoints):
            checkpoints = Checkpoints(checkpoints)
        self.checkpoints, self.required_metric = checkpoints, folder.required_metric(checkpoints)
        self.every = None if every is None else check_int("checkpoint_every", every)
        self._length = loaders.length(data)
        self._settings = settings(data) if isinstance(data, Batches) else {"length": self._length}
        # The position that the folder has, or that there is no need to write.
        self.saved: Position | None = None
        self._first_step = 0
        self._first: unchanging.Summaries = {}
        self._sharer = unchanging.Sharer(self.checkpoints.directory)

    def watch(self, current: Current) -> None:
        """Note the arrays before the first step, so that frozen ones are written only once."""
        self._first_step = current.position.step
        self._first = unchanging.summaries(current.state) if current.group.index == 0 else {}

    def resume(self, current: Current, has_work: Callable[[Position], bool]) -> bool:
        """Claim the folder, and move `current` to its latest checkpoint if it has one."""
        current.group.first(functools.partial(folder.claim, self.checkpoints))
        folder.check_shared(self.checkpoints, current.group)
        if self.checkpoints.latest() is None:
            return False
        like = programs.shapes(current.state)
        if current.donate and current.position.origin.seed is not None:  # a fresh one
            ownership.release(current.state)
        state, position = self._load(like, current.position)
        origins.resume(current, state, position, training=has_work(position))
        self.saved = current.position
        return True

    def fall_back(self, current: Current) -> None:
        """Move `current`, whose state is used up, to the latest checkpoint."""
        current.adopt(*self._load(programs.shapes(current.state), current.position))

    def is_due(self, position: Position) -> bool:
        if self.every and position.step % self.every == 0:
            return position.step > position.first_step
        return bool(position.row) and (self.every is None or bool(self.checkpoints.keep_best))

    def save(self, state: Tree, position: Position, row: dict[str, float] | None = None) -> None:
        """`row` gives the metrics, where the history has no row for this step."""
        if position is self.saved:
            return
        record = positions.to_json(position, Group.of(state).gather(vars(position.cursor)))
        weak = [path for path, leaf in flatten(state).items() if getattr(leaf, "weak_type", False)]
        metrics = scalars(position.row or row or {})
        if self.required_metric not in (None, *metrics):
            metrics = {}
        extra = {"run": record | {"data": self._settings, "weak": weak}}
        self._sharer.earlier = self._first if position.step > self._first_step else {}
        folder.write(self.checkpoints, state, position.step, metrics, extra, self._sharer)
        self.saved = position

    def close(self) -> None:
        self.checkpoints.close()

    def _load(self, like: Tree, start: Position) -> tuple[Tree, Position]:
        path, contents = folder.read(self.checkpoints, like)
        step, record = contents.info["step"], contents.info.get("run", {})
        position = self._read(record, step, path, Group.of(like)) if record else None
        found, given = flatten(contents.tree), flatten(like)
        # Steps may change a type, as when a Python 0 becomes a float.
        free = position is not None and position.origin.types == start.origin.types
        changed = {
            name: found[name]
            for name in given.keys() & found.keys()
            if free or _is_other_number(given[name], found[name])
        }
        state = conform(contents.tree, refill(like, changed), None, path)
        weak = {name: _weakened(found[name]) for name in record.get("weak", ())}
        return refill(state, weak), position or self._infer(step, start)

    def _read(self, record: dict[str, Any], step: int, path: Path, group: Group) -> Position:
        try:
            record = positions.upgraded(record, step, self._length)
        except FileError as error:
            raise FileError(f"cannot resume from {path}: {error}") from None
        for name in self._settings | record["data"]:
            if (then := record["data"].get(name)) != (now := self._settings.get(name)):
                raise ArgumentError(
                    f"cannot resume from {path}: the data's {name} was {then}, and now is {now}. "
                    "Use the same data, or start a new run in another folder."
                )
        cursors = record["cursors"]
        if len({cursor["bookmark"] for cursor in cursors}) > 1 and len(cursors) != group.size:
            raise ArgumentError(
                f"cannot resume from {path}: each of {len(cursors)} processes had its own place in "
                f"the data, and now there are {group.size}. Start from checkpoints.restore(state)."
            )
        return positions.from_json(record, cursors[group.index % len(cursors)])

    def _infer(self, step: int, start: Position) -> Position:
        """For a checkpoint that the loop did not write: where in the data its step falls."""
        if not self._length:
            return Position(step, Cursor(), step, 0)
        first = min(start.step, step)
        first_epoch, (epochs, batch) = -(-first // self._length), divmod(step - first, self._length)
        rows: list[dict[str, float]] = [
            {"epoch": i, "step": first + i * self._length} for i in range(1, epochs + 1)
        ]
        cursor = Cursor(first_epoch + epochs, batch)
        return Position(step, cursor, first, first_epoch, history=History(rows))


def _weakened(array: Any) -> Any:
    """`array` as if made from a Python number, which takes on the type of what it meets."""
    zeros = jnp.full(array.shape, np.zeros((), array.dtype).item())
    return zeros.at[...].set(array) if zeros.dtype == array.dtype else array


def _is_other_number(given: Any, found: Any) -> bool:
    """Whether one is an integer and the other a float, as a rate of 1 and one of 0.5 are."""
    integers = {jnp.issubdtype(getattr(x, "dtype", type(x)), jnp.integer) for x in (given, found)}
    return np.shape(given) == np.shape(found) == () and len(integers) == 2
