"""Where a call begins, so that many short calls see the batches of one long call.

The step of the state says where that is in a `Batches` or a list. For other loaders, and for a
state with no step, each call notes where it ended, for as long as the state that it gave lives.
"""

import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnn.core.paths import Tree
from fnn.data.batches import Batches, is_plain
from fnn.train.feeding import loaders
from fnn.train.feeding.cursor import Cursor
from fnn.train.loop.resumption.position import Position


class Ending(NamedTuple):
    step: int
    cursor: Cursor
    hyperparameters: dict[str, Any] | None
    structure: Any
    source: Callable[[], Any]  # gives the data, while that lives


_endings: dict[int, Ending] = {}


def remember(state: Tree, position: Position, data: object = None) -> None:
    known = position.origin.hyperparameters
    source = weakref.ref(data) if type(data).__weakrefoffset__ else lambda: None
    ending = Ending(position.step, position.cursor, known, jax.tree.structure(state), source)
    for leaf in _anchors(state) if position.step else ():
        if id(leaf) not in _endings:
            weakref.finalize(leaf, _endings.pop, id(leaf))
        _endings[id(leaf)] = ending


def recall(state: Tree) -> Ending | None:
    """The end of the call that gave `state`, which the user may since have changed in part."""
    found = (_endings[id(leaf)] for leaf in _anchors(state) if id(leaf) in _endings)
    ending = max(found, key=lambda ending: ending.step, default=None)
    if _own_step(state) is None and ending and ending.structure != jax.tree.structure(state):
        return None
    return ending


def begin(state: Tree, earlier: Ending | None, data: Any, by_steps: bool) -> Position:
    """The start of a run from `state`. Unless it goes `by_steps`, that is the start of a pass."""
    own = _own_step(state)
    step = earlier.step if earlier else 0 if own is None else int(own)
    cursor = _cursor(step, earlier, data, by_steps) if step > 0 else Cursor()
    return Position(step, cursor, step, cursor.epoch, lead_in=cursor.batch > 0)


def warn_if_restarting(position: Position, earlier: Ending | None, data: Any) -> None:
    """For a run by steps, from a trained state, on data in which its place is not known."""
    if position.step and not (earlier or loaders.length(data) or _keeps_place(data)):
        warnings.warn(
            f"the state is at step {position.step}, but its place in this data is not known, so "
            "the data is read from its start. To go on exactly, use checkpoints=.",
            stacklevel=4,
        )


def _cursor(step: int, earlier: Ending | None, data: Any, by_steps: bool) -> Cursor:
    length, last = loaders.length(data), earlier and earlier.cursor
    counted = Cursor(*divmod(step, length)) if length else Cursor()
    if last and isinstance(data, Batches) and not is_plain(data):  # its length may be off
        counted = Cursor(last.epoch, last.batch, opening=last.opening)
    if not by_steps:
        return Cursor(counted.epoch + (counted.batch > 0))
    if isinstance(data, Batches | Sequence) and not loaders.has_state(data):
        return counted
    if loaders.is_stream(data) or (last and (last.ended or not last.batch)):
        return Cursor(counted.epoch)
    if earlier and earlier.source() is data and earlier.cursor.bookmark and not _keeps_place(data):
        return earlier.cursor  # which has the state of the iterator
    if last and last.opening:
        return last.replace(unsure=True)
    return Cursor(counted.epoch) if _keeps_place(data) else counted


def _keeps_place(data: object) -> bool:
    return isinstance(data, Iterator) or loaders.has_state(data)


def _own_step(state: Tree) -> Any:
    step = state.get("step") if isinstance(state, Mapping) else getattr(state, "step", None)
    is_number = isinstance(step, int | np.generic | np.ndarray | jax.Array) and not np.ndim(step)
    return step if is_number and jnp.issubdtype(jnp.result_type(step), jnp.integer) else None


def _anchors(state: Tree) -> list[jax.Array]:
    step = _own_step(state)
    leaves = jax.tree.leaves(state) if step is None else [step]
    return [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
