"""Naming the first thing in a step that is not finite."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from fnn.core.errors import Error
from fnn.core.module import bind_and_run
from fnn.core.paths import Tree, flatten
from fnn.core.taps import Taps, unstacked
from fnn.train.step.gradients import Gradient, training_context
from fnn.train.step.objectives import measure
from fnn.train.step.state import TrainState


def watched(state: Tree) -> Tree:
    """The floats of any state that should stay finite. Optimizers mean their infinite scalars."""

    def is_slots(node: Tree) -> bool:
        return type(node).__module__.startswith("optax.")

    def keep(node: Tree) -> Tree:
        if isinstance(node, TrainState):
            return node.replace(opt_state=_arrays(node.opt_state))
        return _arrays(node) if is_slots(node) else node

    kept = jax.tree.map(keep, state, is_leaf=lambda n: isinstance(n, TrainState) or is_slots(n))
    return jax.tree.map(lambda x: x if jnp.issubdtype(x.dtype, jnp.inexact) else None, kept)


def _arrays(slots: Tree) -> Tree:
    return jax.tree.map(lambda leaf: leaf if jnp.ndim(leaf) else None, slots)


def explain(gradient: Gradient, before: TrainState, after: TrainState, batch: Tree) -> str:
    """Run the step without jit, and name the first thing in it that is not finite."""
    taps, ctx = Taps(), training_context(before)
    run = functools.partial(measure, objective=gradient.objective, batch=batch)
    try:
        totals, _ = bind_and_run(gradient.model, before.params, ctx, run, taps=taps)
    except Error as error:
        return str(error)
    if not jnp.isfinite(totals.loss.sum):
        for tap, copy in unstacked(taps.seen):
            if first_bad(tap.output, ""):
                return f"the output of {tap.label}{_in(copy)} is the first that is not finite"
        return f"the loss is {totals.loss.sum}, though every layer's output is finite"

    if culprit := _last_bad(flatten(gradient(before, batch)[0]), taps):
        return f"the loss is finite, but the gradient of {culprit} is not"
    if found := first_bad(after.params, "params") or first_bad(
        _arrays(after.opt_state), "opt_state"
    ):
        return f"the gradients are finite, but the optimizer's update is not: {found}"
    return first_bad(after.buffers, "buffers") or "the compiled step overflowed"


def _last_bad(grads: dict[str, jax.Array], taps: Taps) -> str | None:
    """Of the gradients that are not finite, the one that the backward pass meets first."""
    bad = {path: grad for path, grad in grads.items() if first_bad(grad, "")}
    wrappers = {tap.path for tap in taps.seen if tap.wrapped}
    layers = [tap for tap in taps.seen if tap.wrapped or tap.path not in wrappers]
    for tap, copy in reversed([*unstacked(layers)]):
        for path in bad:
            if path.rpartition("/")[0] == tap.path and first_bad(bad[path][copy], ""):
                return path + _in(copy)
    return next(iter(bad), None)


def _in(copy: tuple[int, ...]) -> str:
    return f" in copy {', '.join(map(str, copy))} (from 0)" if copy else ""


def first_bad(tree: Tree, name: str) -> str | None:
    """Where `tree`, which a message calls `name`, first holds NaN or infinity."""
    for keys, leaf in jax.tree.leaves_with_path(tree):
        concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
        if concrete and jnp.issubdtype(leaf.dtype, jnp.inexact) and not np.isfinite(leaf).all():
            index = [int(i) for i in np.unravel_index(np.isfinite(leaf).argmin(), leaf.shape)]
            return f"{name}{jax.tree_util.keystr(keys)} holds {leaf[*index]} at {index}"
    return None
