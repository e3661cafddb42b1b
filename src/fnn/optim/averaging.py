"""An exponential moving average of the parameters, kept in the optimizer's state."""

import warnings
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fnn.checks.arguments import check_real
from fnn.core.dtypes import widened
from fnn.core.errors import ArgumentError
from fnn.core.paths import Tree, flatten, refill
from fnn.optim.arguments import extended
from fnn.optim.search import find


class EmaState(NamedTuple):
    inner: Tree
    step: jax.Array
    moving_average: Tree
    # The average is divided by this when it is read.
    debias: jax.Array


def ema(
    optimizer: optax.GradientTransformation,
    decay: float,
    *,
    num_updates: bool | int = False,
    zero_debias: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Wrap an optimizer so that it also keeps an exponential moving average of the parameters.

    After each update, `avg -= (1 - decay) · (avg - params)`. The average is kept in the optimizer's
    state, in at least float32, and does not affect training. Make this the outermost
    transformation, so that it sees the final updates, and read the result with
    `fnn.optim.averaged`.

    Args:
        optimizer: The optax optimizer that does the training.
        decay: The share of the old average that each update keeps, such as 0.999.
        num_updates: Warms the decay up. With True, update `n` uses
            `min(decay, (1 + n) / (10 + n))`, with `n` counted from 0. An integer does the same,
            with `n` counted from that number.
        zero_debias: Start the average at zero, and divide it by `1 - decay^t` after `t` updates, so
            that the initial parameters play no part. By default, the average starts at the initial
            parameters. Together with `num_updates`, the division uses the current decay, as in
            TensorFlow, which leaves the first averages a few percent too large.

    Returns:
        An optax optimizer that gives the same updates as `optimizer`.

    Raises:
        ArgumentError: `decay` is outside `[0, 1)`, or `num_updates` is below -1. The result's
            `init` raises it for a parameter that holds integers, and its `update` if it is not
            given the parameters.

    >>> optimizer = fnn.optim.ema(optax.sgd(1.0), 0.75)
    >>> _, opt_state = optimizer.update(jnp.array(-4.0), optimizer.init(0.0), 0.0)
    >>> fnn.optim.averaged(opt_state)
    Array(1., dtype=float32)
    """
    if check_real("decay", decay, 0, 1) == 1:
        raise ArgumentError("decay must be below 1, or the average would never move")
    inner = extended(optimizer)
    first = 0 if num_updates is True else num_updates
    if not isinstance(first, jax.core.Tracer) and first < -1:  # -1 starts with a decay of 0
        raise ArgumentError(f"num_updates counts the updates made so far; got {num_updates}")

    def init(params: Tree) -> EmaState:
        for path, leaf in flatten(params).items():
            if not jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
                raise ArgumentError(f"cannot average {path!r}, which holds integers")
        average = jax.tree.map(lambda leaf: jnp.copy(widened(leaf)), params)
        return EmaState(inner.init(params), jnp.int32(0), average, jnp.float32(1))

    def update(
        grads: Tree,
        state: EmaState,
        params: Tree = None,
        *,
        untrained: Collection[str] = (),
        **extra: Any,
    ) -> tuple[Tree, EmaState]:
        if params is None:
            raise ArgumentError("ema needs the parameters: update(grads, opt_state, params)")
        updates, inner_state = inner.update(grads, state.inner, params, **extra)
        kept = {path: leaf for path, leaf in flatten(params).items() if path in untrained}
        new = refill(optax.apply_updates(params, updates), kept)
        # 1 - decay is taken before rounding to float32, where a decay near 1 has few digits.
        rate, count = jnp.float32(1 - decay), optax.safe_increment(state.step)
        if num_updates is not False:
            rate = jnp.maximum(rate, 9 / (10.0 + first + state.step))
        old, debias = state.moving_average, state.debias
        if zero_debias:
            old = jax.tree.map(lambda leaf: jnp.where(state.step == 0, 0, leaf), old)
            debias = -jnp.expm1(count * jnp.log1p(-rate))
        average = jax.tree.map(lambda a, p: a - rate * (a - p), old, new)
        return updates, EmaState(inner_state, count, average, debias)

    return optax.GradientTransformationExtraArgs(init, update)


def averaged(opt_state: Tree) -> Tree:
    """Read the moving average of the parameters from the state of an `fnn.optim.ema` optimizer.

    Args:
        opt_state: The optimizer's state, such as `state.opt_state`. One that was loaded from a file
            as plain dicts works too.

    Returns:
        A tree with the paths and shapes of the parameters, in at least float32, to use in their
        place. The correction of `zero_debias` is already applied.

    Raises:
        ArgumentError: The state holds no moving average, or more than one.

    >>> optimizer, params = fnn.optim.ema(optax.sgd(1.0), 0.5), {"w": jnp.array(0.0)}
    >>> _, opt_state = optimizer.update({"w": jnp.array(-4.0)}, optimizer.init(params), params)
    >>> fnn.optim.averaged(opt_state)
    {'w': Array(2., dtype=float32)}
    """
    found = find(opt_state, is_ema)
    if len(found) != 1:
        raise ArgumentError(
            f"this state holds {len(found)} moving averages, not one. Train with "
            "fnn.optim.ema(optimizer, decay), and pass state.opt_state."
        )
    state = found[0] if isinstance(found[0], EmaState) else EmaState(**found[0])
    return jax.tree.map(lambda leaf: leaf / state.debias, state.moving_average)


def warn_unless_last(opt_state: Tree) -> None:
    """The state of an `optax.chain` is a plain tuple."""
    for chain in find(opt_state, lambda node: type(node) is tuple):
        if find(chain[:-1], is_ema):
            warnings.warn(
                "fnn.optim.ema is followed by another transformation, so it averages parameters "
                "that the model never has. Put it outside: fnn.optim.ema(optax.chain(...), decay).",
                stacklevel=3,
            )
        elif chain:
            warn_unless_last(chain[-1])


def is_ema(node: Any) -> bool:
    return isinstance(node, EmaState) or (
        isinstance(node, Mapping) and {*node} == {*EmaState._fields}
    )
