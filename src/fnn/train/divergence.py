"""Finding the step that went non-finite, and its cause.

The compiled loop checks nothing, which keeps it fast. Each stretch is checked as a whole, and a bad
one is replayed a step at a time.
"""

import dataclasses
import functools
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from fnn.core.errors import Error
from fnn.core.module import bind_and_run
from fnn.core.paths import Tree, flatten
from fnn.core.taps import Taps
from fnn.parallel.devices import localized
from fnn.train.engine import Engine, Stretch
from fnn.train.objectives import measure
from fnn.train.run import Diverged, Run
from fnn.train.state import TrainState
from fnn.train.step import Gradient, training_context


def check(run: Run, stretch: Stretch, engine: Engine, gradient: Gradient) -> None:
    """Raise `Diverged` if `stretch`, which began at `run.state`, went non-finite."""
    if _is_sound(run.state, stretch):
        return
    for i in range(len(stretch)):
        batch = stretch.batch(i)
        state, row = engine.one((), run.state, batch)
        single = Stretch(state, row.names, np.asarray(row.values)[None], stretch.batch)
        if not _is_sound(run.state, single):
            alone = dataclasses.replace(gradient, placement=None)
            _raise(run, _explain(alone, *localized((run.state, state, batch))))
        run._advance(single)
    _raise(run, "it went non-finite once and not when replayed, so it is at the edge of overflow")


def _raise(run: Run, cause: str) -> NoReturn:
    error = Diverged(f"training diverged at step {run.step}: {cause}", run)
    error.add_note("This error's .state is the last good state, and .history the epochs so far.")
    raise error


def _is_sound(before: TrainState, stretch: Stretch) -> bool:
    finite = bool(np.isfinite(stretch.totals[:, 0]).all())
    return finite and not _any_spoilt(_watched(before), _watched(stretch.carry))


def _watched(state: TrainState) -> Tree:
    return state.params, state.buffers, _slots(state)


def _slots(state: TrainState) -> Tree:
    """An infinite slot freezes its weight for good. Line searches mean their infinite scalars."""

    def is_slot(leaf: jax.Array) -> bool:
        return jnp.ndim(leaf) > 0 and jnp.issubdtype(leaf.dtype, jnp.inexact)

    return jax.tree.map(lambda leaf: leaf if is_slot(leaf) else None, state.opt_state)


def _spoilt(old: jax.Array, new: jax.Array) -> jax.Array:
    """An infinity that was there before, such as a mask's, is meant."""
    return (jnp.isfinite(old) & ~jnp.isfinite(new)).any()


@jax.jit
def _any_spoilt(old: Tree, new: Tree) -> jax.Array:
    return jnp.array(jax.tree.leaves(jax.tree.map(_spoilt, old, new))).any()


def _explain(gradient: Gradient, before: TrainState, after: TrainState, batch: Tree) -> str:
    """Run the step without jit, and name the first thing in it that is not finite."""
    if found := _first_bad(batch, "batch"):
        return f"the input is not finite: {found}"
    taps, ctx = Taps(), training_context(before)
    run = functools.partial(measure, objective=gradient.objective, batch=batch)
    try:
        totals, _ = bind_and_run(gradient.model, before.params, ctx, run, taps=taps)
    except Error as error:
        return str(error)
    if not np.isfinite(totals["loss"][0]):
        culprit = next((tap.label for tap in taps.seen if _first_bad(tap.output, "")), None)
        if culprit:
            return f"the output of {culprit} is the first that is not finite"
        return f"the loss is {totals['loss'][0]}, though every layer's output is finite"

    bad = [path for path, g in flatten(gradient(before, batch)[0]).items() if _first_bad(g, "")]
    if bad:
        order = {tap.path: i for i, tap in enumerate(taps.seen)}
        last = max(bad, key=lambda path: order.get(path.rpartition("/")[0], -1))
        return f"the loss is finite, but the gradient of {last} is not"
    if found := _first_bad(after.params, "params") or _first_bad(_slots(after), "opt_state"):
        return f"the gradients are finite, but the optimizer's update is not: {found}"
    return _first_bad(after.buffers, "buffers") or "the compiled step overflowed"


def _first_bad(tree: Tree, name: str) -> str | None:
    for keys, leaf in jax.tree.leaves_with_path(tree):
        concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        if concrete and jnp.issubdtype(leaf.dtype, jnp.inexact) and not np.isfinite(leaf).all():
            index = [int(i) for i in np.unravel_index(np.isfinite(leaf).argmin(), leaf.shape)]
            return f"{name}{jax.tree_util.keystr(keys)} holds {leaf[*index]} at {index}"
    return None
