"""An exponential moving average of the parameters, kept in the optimizer's state."""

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
    """`optimizer`, which also averages the parameters: `avg -= (1 - decay) · (avg - params)`.

    The average starts at the initial parameters, and is kept in at least float32. With
    `zero_debias` it starts at zero and is divided by `1 - decay^t`, so they play no part.
    With `num_updates=True`, update `n` decays by `min(decay, (1 + n) / (10 + n))`; an integer is
    the first `n`. With both, the division uses the current decay, as in TensorFlow, which leaves
    the first averages a few percent too large.

    Make this the outermost transformation, and read the result with `averaged`.

    >>> optimizer = fnn.optim.ema(optax.sgd(1.0), 0.75)
    >>> _, opt_state = optimizer.update(jnp.array(-4.0), optimizer.init(0.0), 0.0)
    >>> fnn.optim.averaged(opt_state)
    Array(1., dtype=float32)
    """
    if check_real("decay", decay, 0, 1) == 1:
        raise ArgumentError("decay must be below 1, or the average would never move")
    inner = extended(optimizer)
    first = 0 if num_updates is True else num_updates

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
    """The averaged parameters in an `ema` optimizer's state, also one loaded as plain dicts."""
    found = find(opt_state, is_ema)
    if len(found) != 1:
        raise ArgumentError(
            f"this state holds {len(found)} moving averages, not one. Train with "
            "fnn.optim.ema(optimizer, decay), and pass state.opt_state."
        )
    state = found[0] if isinstance(found[0], EmaState) else EmaState(**found[0])
    return jax.tree.map(lambda leaf: leaf / state.debias, state.moving_average)


def is_ema(node: Any) -> bool:
    return isinstance(node, EmaState) or (
        isinstance(node, Mapping) and {*node} == {*EmaState._fields}
    )
