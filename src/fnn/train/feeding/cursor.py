"""A place in the data."""

import dataclasses
from typing import Any, Self


@dataclasses.dataclass(frozen=True)
class Cursor:
    """Where the next batch comes from.

    Attributes:
        epoch: The number of the pass, which picks the shuffle of a `Batches`.
        batch: The batches taken since the data was last iterated anew.
        carried: The batches of this pass before that, for a loader that keeps its own place.
        ended: The pass is known to have no more batches.
        bookmark: What the loader's `get_state` gave here, as text.
        opening: A hash of the first of the `batch` batches.
        first: A hash of the first batch of the run.
        closing: The bookmark at the end of the pass before.
        unsure: An earlier call got here, and the loader has yet to show whether it starts over.
    """

    epoch: int = 0
    batch: int = 0
    carried: int = 0
    ended: bool = False
    bookmark: str | None = None
    opening: str | None = None
    first: str | None = None
    closing: str | None = None
    unsure: bool = False

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def next_pass(self) -> "Cursor":
        return Cursor(self.epoch + 1, first=self.first, closing=self.bookmark)
