"""Recording what layers return."""

import itertools
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import jax


def trace_state() -> object:
    """Differs between the inside and the outside of any JAX transform."""
    from jax.extend.core import get_opaque_trace_state  # slow to import

    return get_opaque_trace_state()


class Stack(NamedTuple):
    """One call of a wrapper that runs so many `copies` of its layer."""

    call: object
    copies: int


class Tap(NamedTuple):
    """`output` has a first axis for each of `stacks`. A `wrapped` layer has its wrapper's path."""

    path: str
    label: str
    output: Any
    stacks: tuple[Stack, ...] = ()
    wrapped: bool = False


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
            if not tap.wrapped:
                calls.setdefault(tap.path, []).append(tap.output)
        return {
            path: outputs if len(outputs) > 1 else outputs[0] for path, outputs in calls.items()
        }


def unstacked(taps: Sequence[Tap]) -> Iterator[tuple[Tap, tuple[int, ...]]]:
    """A tap for each copy of a repeated layer, in the order they ran, with the copy's index."""
    for outermost, run in itertools.groupby(taps, lambda tap: tap.stacks[:1]):
        if not outermost:
            yield from ((tap, ()) for tap in run)
            continue
        stacked = [*run]
        for copy in range(outermost[0].copies):
            own = [_of_copy(tap, copy) for tap in stacked]
            yield from ((tap, (copy, *inner)) for tap, inner in unstacked(own))


def _of_copy(tap: Tap, copy: int) -> Tap:
    return tap._replace(output=jax.tree.map(lambda x: x[copy], tap.output), stacks=tap.stacks[1:])
