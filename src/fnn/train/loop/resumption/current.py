"""A run's state together with its position."""

from typing import Any

from fnn.core.paths import Tree
from fnn.parallel.placement import Placement, group_of
from fnn.train.feeding import ownership
from fnn.train.loop.resumption.position import Position


class Current:
    """`state` and `position` only change together, so the run can be saved at any moment.

    Attributes:
        edits: How often the state was replaced by something other than steps.
    """

    state: Tree
    position: Position

    def __init__(
        self, state: Tree, position: Position, placement: Placement | None, donate: bool
    ) -> None:
        self._placement, self.donate, self.group = placement, donate, group_of(placement)
        self.edits = 0
        self.adopt(state, position)

    def commit(self, state: Tree, position: Position) -> None:
        # One call, so that a KeyboardInterrupt cannot fall between the two.
        vars(self).update(state=state, position=position)

    def adopt(self, state: Tree, position: Position) -> None:
        """Commit a state that comes from outside the steps."""
        self.edits += 1
        self.commit(ownership.adopt(state, self._placement, self.donate), position)

    def move(self, **changes: Any) -> None:
        self.position = self.position.replace(**changes)

    def spare_state(self) -> Tree:
        """A state for steps to overwrite. The present one is kept, in case they go wrong."""
        return self.state if self.donate else ownership.copy(self.state)
