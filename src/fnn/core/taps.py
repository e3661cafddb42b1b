"""Recording what layers return."""

from collections.abc import Container
from typing import Any, NamedTuple


def trace_state() -> object:
    """Differs between the inside and the outside of any JAX transform."""
    from jax.extend.core import get_opaque_trace_state  # slow to import

    return get_opaque_trace_state()


class Tap(NamedTuple):
    path: str
    label: str
    output: Any


class Taps:
    """Collects the outputs of the `wanted` layers (None for all), in the order they finish.

    An output inside a transform cannot be taken out of it, so its path goes into `hidden`.
    """

    def __init__(self, wanted: Container[str] | None = None) -> None:
        self.wanted = wanted
        self.seen: list[Tap] = []
        self.hidden: set[str] = set()
        self._trace = trace_state()

    def add(self, tap: Tap) -> None:
        if self.wanted is None or tap.path in self.wanted:
            if trace_state() == self._trace:
                self.seen.append(tap)
            else:
                self.hidden.add(tap.path)

    def by_path(self) -> dict[str, Any]:
        """Each layer's output, or the list of them if it was called more than once."""
        calls: dict[str, list[Any]] = {}
        for tap in self.seen:
            calls.setdefault(tap.path, []).append(tap.output)
        return {
            path: outputs if len(outputs) > 1 else outputs[0] for path, outputs in calls.items()
        }
