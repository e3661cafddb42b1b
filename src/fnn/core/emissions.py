"""The values that layers have emitted during one call."""

from typing import Any, NamedTuple


class Source(NamedTuple):
    """The path of a layer from the outermost model, and the name under which it emits."""

    path: str
    name: str


class Emissions:
    """A value cannot be taken out of a JAX transform, so there only its source is kept."""

    def __init__(self) -> None:
        self.values: list[tuple[Source, Any]] = []
        self.early = 0  # the first so many are from parametrizations
        self.hidden: set[Source] = set()
        self.read: set[Source] = set()

    def add(self, source: Source, value: Any, in_transform: bool) -> None:
        if in_transform:
            self.hidden.add(source)
        else:
            self.values.append((source, value))

    def take(self) -> list[tuple[Source, Any]]:
        taken, self.values = self.values, []
        return taken

    def absorb(self, inner: "Emissions", in_transform: bool) -> None:
        """Take over those of a nested `run`. Its caller passes on what it has read."""
        self.hidden |= inner.hidden
        for source, value in inner.values:
            if source not in inner.read:
                self.add(source, value, in_transform)
