"""All of a run but its state, as one value that a checkpoint holds."""

import base64
import dataclasses
import json
from typing import Any, Self

import numpy as np

from fnn.core.errors import FileError
from fnn.store import values
from fnn.train.feeding import tallies as tallying
from fnn.train.feeding.cursor import Cursor
from fnn.train.feeding.stretches import Sums, means
from fnn.train.reporting.history import History

VERSION = 2


@dataclasses.dataclass(frozen=True)
class Origin:
    """What the run was given, by which a later call tells a repeat from something new.

    Attributes:
        seed: The seed of the first state, unless a state was passed.
        types: A hash of that state's paths, shapes and dtypes.
        sketches: A sketch of each state that was passed. None if that is not known.
        hyperparameters: By path, the optimizer's own injected values. None if not known.
    """

    seed: int | None = None
    types: str | None = None
    sketches: list[list[float]] | None = None
    hyperparameters: dict[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class Position:
    """Where a run stands.

    Attributes:
        step: The global step.
        cursor: The place in the data.
        first_step, first_epoch: The step and the pass at which the run began.
        lead_in: It began in the middle of that pass, which so is none of its `epochs`.
        history: The rows so far. It only grows, and the positions of one run share it.
        sums, tallies, nonfinite: The totals since the last row, and the steps left out of them.
        totals: The totals since the run began.
        due: The names of the callbacks that have yet to run at this step.
        memory: `run.memory` as text, if the run is saved.
    """

    step: int
    cursor: Cursor
    first_step: int
    first_epoch: int
    lead_in: bool = False
    history: History = dataclasses.field(default_factory=History)
    sums: Sums = dataclasses.field(default_factory=dict)
    tallies: tallying.Tallies = dataclasses.field(default_factory=dict)
    nonfinite: int = 0
    totals: Sums = dataclasses.field(default_factory=dict)
    due: tuple[str, ...] = ()
    memory: str | None = None
    origin: Origin = Origin()

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def epoch(self) -> int:
        """The number of the pass in this run, from 1."""
        return self.cursor.epoch - self.first_epoch + 1

    @property
    def whole_epochs(self) -> int:
        return max(0, self.epoch - 1 - self.lead_in)

    @property
    def row(self) -> dict[str, float] | None:
        """The row of the history that ends at this step."""
        return self.history[-1] if self.history and self.history[-1]["step"] == self.step else None

    @property
    def has_unreported_steps(self) -> bool:
        return self.step > self.first_step and self.row is None

    @property
    def metrics(self) -> dict[str, float]:
        return self.row or means(self.sums) | tallying.values(self.tallies)


def to_json(position: Position, cursors: list[dict[str, Any]]) -> dict[str, Any]:
    """`cursors` has the place of each process."""
    own = {name: value for name, value in vars(position).items() if name != "cursor"}
    plain: dict[str, Any] = {
        "history": [*map(_plain_row, position.history)],
        "origin": vars(position.origin),
    }
    plain["tallies"] = tallying.to_json(position.tallies)
    return {"version": VERSION, **own, **plain, "cursors": cursors}


def _plain_row(row: dict[str, Any]) -> dict[str, Any]:
    """A callback may have written arrays into it."""
    return {name: np.asarray(x).tolist() if hasattr(x, "dtype") else x for name, x in row.items()}


def from_json(record: dict[str, Any], cursor: dict[str, Any]) -> Position:
    names = {field.name for field in dataclasses.fields(Position)}
    fields = {name: value for name, value in record.items() if name in names}
    fields.update(
        cursor=Cursor(**cursor),
        history=History(record["history"]),
        tallies=tallying.from_json(record.get("tallies", {})),
        due=tuple(record.get("due", ())),
        origin=Origin(**record.get("origin", {})),
    )
    return Position(**fields)


def upgraded(record: dict[str, Any], step: int, length: int | None) -> dict[str, Any]:
    """The record of a run, of any version, in the present one."""
    if (version := record.get("version", 1)) > VERSION:
        raise FileError(f"its run has format version {version}; upgrade fnn")
    if version == VERSION:
        return record
    first_epoch = -(-record["first_step"] // length) if length else 0
    place = {"epoch": first_epoch + len(record["history"]), "batch": record["position"]}
    cursors = [place | {"bookmark": _bookmark(mark)} for mark in record.get("bookmarks", [None])]
    new = {"step": step, "first_epoch": first_epoch, "totals": record["sums"], "cursors": cursors}
    return record | new


def _bookmark(version_1: str | None) -> str | None:
    if version_1 is None:
        return None
    entry = json.loads(version_1)
    state = base64.b64decode(entry["bytes"]) if "bytes" in entry else entry["json"]
    return values.dumps(state, "the data's state")
