"""Learning rates: a schedule, and access to the rate inside an optimizer's state."""

import fractions
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fnn.checks.arguments import check_choice, check_real
from fnn.core.errors import ArgumentError
from fnn.core.paths import Tree, flatten
from fnn.optim.grouping import by_group
from fnn.optim.search import find

_END = 1e-4

_chosen: weakref.WeakValueDictionary[int, jax.Array] = weakref.WeakValueDictionary()


def polynomial_decay(
    learning_rate: float,
    decay_steps: float,
    *,
    end: float | None = None,
    power: float = 1.0,
    cycle: bool = False,
) -> Callable[[ArrayLike], jax.Array]:
    """Make a schedule that lowers the learning rate along a polynomial, and then holds it.

    The rate at step `t` is `(learning_rate - end) · (1 - t / N)^power + end`, where `N` is
    `decay_steps`. Unlike `optax.polynomial_schedule`, it reaches `end` exactly under `jax.jit` too,
    where rounding can make that one miss the end or, with a fractional power, give NaN.

    Args:
        learning_rate: The rate at step 0.
        decay_steps: The number of steps, not epochs, after which the rate reaches `end`.
        end: The final rate. The default is 1e-4, where PyTorch's `PolynomialLR` ends at zero.
        power: The exponent. The default of 1 gives a straight line.
        cycle: Rise and decay again instead of staying at `end`. `N` is then the first multiple of
            `decay_steps` that is at least `t`.

    Returns:
        A function from the step to the rate. Pass it to an optax optimizer as the learning rate.

    Raises:
        ArgumentError: `learning_rate` is below 1e-4 and `end` is not given, a number is negative,
            or `decay_steps` is below 1. A very large `decay_steps` must be a whole number below
            `2**31`.

    >>> fnn.optim.polynomial_decay(1.0, 4, end=0.0)(jnp.arange(6))
    Array([1.  , 0.75, 0.5 , 0.25, 0.  , 0.  ], dtype=float32)
    """
    check_real("learning_rate", learning_rate, 0)
    if end is None and learning_rate < _END:
        raise ArgumentError(f"the rate would rise from {learning_rate} to {_END}; set end")
    last = check_real("end", _END if end is None else end, 0)
    check_real("power", power, 0)
    check_real("decay_steps", decay_steps, 1, 2**31 - 1)
    # XLA divides by multiplying with a rounded reciprocal, so count the steps left in integers.
    period = fractions.Fraction(decay_steps).limit_denominator(1000)
    ticks, ticks_per_step = period.numerator, period.denominator
    if ticks * ticks_per_step >= 2**31:
        raise ArgumentError(f"round decay_steps={decay_steps} to a whole number")

    def schedule(step: ArrayLike) -> jax.Array:
        step = jnp.asarray(step).astype(int)
        if cycle:
            left = jnp.where(step == 0, ticks, -(step % ticks) * ticks_per_step % ticks)
        else:
            left = jnp.maximum(ticks - jnp.minimum(step, ticks) * ticks_per_step, 0)
        share = left / (step.astype(float) * ticks_per_step + left)
        return jnp.asarray((learning_rate - last) * share**power + last)

    return schedule


def get_learning_rate(opt_state: Tree, *, group: str | None = None) -> jax.Array | None:
    """Read the learning rate from an optimizer's state.

    An optax optimizer keeps its rate in its state only if it is made with
    `optax.inject_hyperparams`. `fnn.fit` then also reports the rate in the history.

    Args:
        opt_state: An optimizer's state, or any tree that holds one, such as a TrainState.
        group: Which group of `fnn.optim.groups` to read. A group's name is its selector, with the
            globs of a tuple joined by commas, as it appears after `learning_rate/` in the history.

    Returns:
        The scalar rate of the latest update, or None if the state holds no rate or several. Unlike
        the rate in the history, it does not include the factor of a `reduce_on_plateau`.

    Raises:
        ArgumentError: There is no group of that name.

    >>> optimizer = optax.inject_hyperparams(optax.sgd)(learning_rate=0.5)
    >>> fnn.optim.get_learning_rate(optimizer.init({}))
    Array(0.5, dtype=float32)
    """
    found = find(_of_group(opt_state, group), _holds_rate)
    return found[0].hyperparams["learning_rate"] if len(found) == 1 else None


def set_learning_rate(
    opt_state: Tree, learning_rate: ArrayLike, *, group: str | None = None
) -> Tree:
    """Change the learning rate in an optimizer's state, without compiling the step again.

    The optimizer must be made with `optax.inject_hyperparams`, which keeps the rate in the state.
    In a callback, write `run.state = fnn.optim.set_learning_rate(run.state, rate)`.

    Args:
        opt_state: An optimizer's state, or any tree that holds one, such as a TrainState.
        learning_rate: The scalar rate for the updates from now on.
        group: Which group of `fnn.optim.groups` to change. A group's name is its selector, with the
            globs of a tuple joined by commas, as it appears after `learning_rate/` in the history.

    Returns:
        A copy of `opt_state` with the new rate.

    Raises:
        ArgumentError: The state holds no rate or several, the rate follows a schedule, or there is
            no group of that name.

    >>> optimizer = optax.inject_hyperparams(optax.sgd)(learning_rate=0.5)
    >>> opt_state = fnn.optim.set_learning_rate(optimizer.init({}), 0.25)
    >>> float(fnn.optim.get_learning_rate(opt_state))
    0.25
    """
    found = find(_of_group(opt_state, group), _holds_rate)
    if len(found) != 1:
        raise ArgumentError(
            f"this state holds {len(found)} learning rates, not one. Make the optimizer with "
            "optax.inject_hyperparams(optax.adam)(learning_rate=1e-3). Of several, name a group=."
        )
    (holder,) = found
    if "learning_rate" in getattr(holder, "hyperparams_states", ()):
        raise ArgumentError("the learning rate follows a schedule, which would overwrite this one")
    dtype = holder.hyperparams["learning_rate"].dtype
    if not jnp.issubdtype(dtype, jnp.floating):  # the rate began as an integer, such as 1
        dtype = jnp.result_type(dtype, learning_rate)
    rate = jnp.asarray(learning_rate, dtype)
    if not isinstance(rate, jax.core.Tracer):
        _chosen[id(rate)] = rate
    changed = holder._replace(hyperparams={**holder.hyperparams, "learning_rate": rate})
    return jax.tree.map(lambda n: changed if n is holder else n, opt_state, is_leaf=_holds_rate)


def was_set(value: Any) -> bool:
    """Whether this very array is a rate that `set_learning_rate` put into a state."""
    return id(value) in _chosen


def hyperparameters(state: Tree) -> dict[str, Any]:
    """By path, the values that `optax.inject_hyperparams` keeps, without the scheduled ones."""
    if not find(state, lambda node: hasattr(node, "hyperparams")):
        return {}
    leaves = flatten(state)
    schedules = [f"{path}/" for path in leaves if "/hyperparams_states/" in f"/{path}"]

    def is_scheduled(path: str) -> bool:
        own = "hyperparams_states/".join(path.rsplit("hyperparams/", 1))
        return any(schedule.startswith(f"{own}/") for schedule in schedules)

    injected = (path for path in leaves if path.split("/")[-2:-1] == ["hyperparams"])
    return {path: leaves[path] for path in injected if not is_scheduled(path)}


def _of_group(opt_state: Tree, group: str | None) -> Tree:
    if group is None:
        return opt_state
    if not (states := by_group(opt_state)):
        raise ArgumentError(
            f"got group={group!r}, but this state has no groups. Leave it out, or make the "
            "optimizer with fnn.optim.groups."
        )
    check_choice("group", group, states)
    return states[group]


def _holds_rate(node: Any) -> bool:
    return "learning_rate" in getattr(node, "hyperparams", ())
