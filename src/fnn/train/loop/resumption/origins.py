"""Nothing that a call is given is dropped for a checkpoint: it is used, or a warning names it."""

import dataclasses
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash

from fnn.core.keys import unwrap_key
from fnn.core.paths import Tree, describe, flatten, refill
from fnn.optim.rates import hyperparameters, was_set
from fnn.train.feeding import ownership
from fnn.train.loop.plan import Job
from fnn.train.loop.resumption.continuation import Ending
from fnn.train.loop.resumption.current import Current
from fnn.train.loop.resumption.position import Origin, Position
from fnn.train.step import programs

# A sketch may be off by this much, since another placement or JAX rounds a fresh state otherwise.
_TOLERANCE = 1e-5


def begin(current: Current, job: Job, earlier: Ending | None, *, saved: bool) -> None:
    """Note what the call was given. Only a `saved` run needs all of it."""
    origin = Origin(hyperparameters=job.hyperparameters(current.state))
    if saved:
        state = current.state
        origin = Origin(job.seed, types(state), [_sketch(state)], origin.hyperparameters)
    current.move(origin=origin)
    if earlier and earlier.hyperparameters:
        _retune(current, earlier.hyperparameters, origin.hyperparameters or {})


def warn_of_other_tuning(current: Current) -> None:
    """For a state whose past is not known, so that its values may have been set on purpose."""
    kept = hyperparameters(current.state)
    for path, value in (current.position.origin.hyperparameters or {}).items():
        if not was_set(kept[path]) and not np.allclose(kept[path], value, 1e-6, 0):
            name = path.rpartition("/")[2]
            warnings.warn(
                f"the optimizer was made with a {name} of {np.float32(value)!s}, but the state "
                f"holds {kept[path]!s}, which is used. Change it in state.opt_state, as "
                "fnn.optim.set_learning_rate does.",
                stacklevel=5,
            )


def resume(current: Current, loaded: Tree, position: Position, *, training: bool) -> None:
    """Go on from a checkpoint, with what `current` has that is new."""
    now = current.position.origin.hyperparameters or {}
    given, start = current.state, current.position
    current.adopt(*_reconcile(given, start, loaded, position))
    if current.donate and start.origin.seed is None and _is_known(start.origin, position.origin):
        ownership.release(given)
    if not training:
        return
    if (before := position.origin.hyperparameters) is None:
        _warn_of_unknown_tuning(current.state, position, now)
    else:
        _retune(current, before, now)
    current.move(origin=dataclasses.replace(current.position.origin, hyperparameters=now))


def types(state: Tree) -> str:
    text = " ".join(f"{path} {describe(leaf)}" for path, leaf in flatten(state).items())
    return xxhash.xxh3_64_hexdigest(text.encode())


def _reconcile(
    given: Tree, start: Position, loaded: Tree, position: Position
) -> tuple[Tree, Position]:
    """The state to go on with, where the call would otherwise `start` at `given`."""
    now, then = start.origin, position.origin
    [sketch] = now.sketches or []
    if now.seed is not None:
        if then.seed not in (None, now.seed):
            _warn(f"seed={now.seed}", position, f"began with seed={then.seed}")
        elif now.seed and then.seed is None and then.sketches and not _is_known(now, then):
            _warn(f"seed={now.seed}", position, "began with a state that was passed")
        return loaded, position
    if then.sketches is None and start.step == position.first_step != position.step:
        return loaded, position
    if _is_known(now, then):
        return loaded, position
    if not _are_identical(given, loaded):
        if start.step != position.step:
            _warn("the state that was passed", position, _how_it_differs(given, sketch, then))
            return loaded, position
        loaded = given  # the run's own state, which the user has changed
    sketches = None if then.sketches is None else [*then.sketches, sketch]
    return loaded, position.replace(origin=dataclasses.replace(then, sketches=sketches))


def _is_known(now: Origin, then: Origin) -> bool:
    """Whether an earlier call of the run was given the same state."""
    [sketch] = now.sketches or []
    return any(not _differences(sketch, known).size for known in then.sketches or ())


def _retune(current: Current, before: dict[str, Any], now: dict[str, Any]) -> None:
    """Use each hyperparameter that the optimizer has `now`, and had not `before`."""
    present = hyperparameters(current.state)
    changed = {
        path: jnp.asarray(value, jnp.result_type(present[path], np.asarray(value).item(0)))
        for path, value in now.items()
        if path in present and before.get(path, value) != value
    }
    if changed:
        current.adopt(refill(current.state, changed), current.position)


def _warn_of_unknown_tuning(state: Tree, position: Position, now: dict[str, Any]) -> None:
    """For a checkpoint that does not say what its optimizer was made with."""
    first_rate = position.history[0].get("learning_rate") if position.history else None
    for path, kept in hyperparameters(state).items():
        if now.get(path, first_rate) not in (np.asarray(kept).tolist(), first_rate):
            warnings.warn(
                f"the optimizer's {path.rpartition('/')[2]} is {now[path]}, but the checkpoint's "
                f"{kept} is used. To change it, pass the restored state with the new value in it.",
                stacklevel=6,
            )


def _warn(what: str, position: Position, reason: str) -> None:
    warnings.warn(
        f"{what} is not used: the run goes on from its checkpoint at step {position.step}, and "
        f"{reason}. To start from it, use another folder.",
        stacklevel=7,
    )


def _how_it_differs(given: Tree, sketch: list[float], then: Origin) -> str:
    paths = [*flatten(given)]
    if not then.sketches or len(then.sketches[0]) != len(sketch):
        return "began with another state"
    differing = [paths[i] or "the state" for i in _differences(sketch, then.sketches[0])]
    return f"began with other values in {', '.join(differing[:3])}{', ...' * (len(differing) > 3)}"


def _sketch(state: Tree) -> list[float]:
    """Three sums for each array. The last one tells an array from its transpose."""
    return [float(x) for x in np.asarray(programs.run(_sums, state)).ravel()]


def _sums(state: Tree) -> jax.Array:
    def sums(leaf: jax.Array) -> list[jax.Array]:
        values = jnp.nan_to_num(jnp.real(unwrap_key(leaf)).astype(jnp.float32), False, 0, 1, -1)
        places = jnp.indices(values.shape, jnp.float32, sparse=True)
        waves = jnp.cos(sum(place * (2 + axis) ** 0.5 for axis, place in enumerate(places)))
        return [values.sum(), jnp.abs(values).sum(), (values * waves).sum()]

    return jnp.nan_to_num(jnp.array([*map(sums, jax.tree.leaves(state))]))


def _differences(one: list[float], other: list[float]) -> Any:
    """The numbers of the arrays that differ."""
    if len(one) != len(other):
        return np.arange(len(one) // 3)
    a, b = np.reshape(one, (-1, 3)), np.reshape(other, (-1, 3))
    return np.flatnonzero((np.abs(a - b) > _TOLERANCE * a[:, 1:2]).any(1))


def _are_identical(one: Tree, other: Tree) -> bool:
    if ownership.is_used_up(one) or types(one) != types(other):
        return False
    return bool(programs.run(_equal, (one, other)))


def _equal(pair: tuple[Tree, Tree]) -> jax.Array:
    one, other = ([*map(unwrap_key, jax.tree.leaves(tree))] for tree in pair)
    same = [jnp.array_equal(a, b, equal_nan=True) for a, b in zip(one, other, strict=True)]
    return jnp.array(same).all()
