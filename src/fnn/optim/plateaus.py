"""Optax's `reduce_on_plateau`, driven by a metric that is measured between steps."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from fnn.checks.arguments import is_score
from fnn.core.errors import ArgumentError
from fnn.core.paths import Tree
from fnn.optim.search import find


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ObservedState:
    """`fresh` says that `value` has yet to reach the inner transformation."""

    inner: Any
    value: jax.Array
    fresh: jax.Array
    metric: str = dataclasses.field(metadata={"static": True})


def on_validation(
    plateau: optax.GradientTransformationExtraArgs, metric: str = "val_loss"
) -> optax.GradientTransformation:
    """Make `optax.contrib.reduce_on_plateau` follow the validation instead of each minibatch.

    It then acts like PyTorch's `ReduceLROnPlateau`, and its `patience` and `cooldown` count rows of
    the history, which are epochs by default. `fnn.fit` and `fnn.iterate` hand it the metric after
    each row. In a loop of your own, call `fnn.optim.observe`.

    Args:
        plateau: What `optax.contrib.reduce_on_plateau` returned, not chained with anything.
        metric: The column of the history to follow. Lower values must be better.

    Returns:
        An optax transformation that scales the updates. Put it after the optimizer in an
        `optax.chain`.

    Raises:
        ArgumentError: `metric` is named like a score in which higher is better, such as an
            accuracy. The result's `init` raises it if `plateau` is another transformation.

    >>> plateau = fnn.optim.on_validation(optax.contrib.reduce_on_plateau(0.5, patience=2))
    >>> optimizer = optax.chain(optax.adam(1e-3), plateau)
    >>> opt_state = optimizer.init(jnp.zeros(2))
    >>> float(optax.tree_utils.tree_get(opt_state, "scale"))
    1.0
    """
    if metric.endswith("accuracy") or is_score(metric):
        raise ArgumentError(f"a plateau needs a metric in which lower is better; got {metric!r}")

    def init(params: Tree) -> ObservedState:
        if not _is_plateau(inner := plateau.init(params)):
            raise ArgumentError("on_validation takes optax.contrib.reduce_on_plateau(...) alone")
        return ObservedState(inner, jnp.float32(0), jnp.bool(False), metric)

    def update(updates: Tree, state: ObservedState, params: Tree = None) -> tuple[Tree, Any]:
        _, informed = plateau.update((), state.inner, value=state.value)
        inner = jax.tree.map(lambda a, b: jnp.where(state.fresh, a, b), informed, state.inner)
        scaled = jax.tree.map(lambda update: inner.scale * update, updates)
        return scaled, dataclasses.replace(state, inner=inner, fresh=jnp.bool(False))

    return optax.GradientTransformation(init, update)


def observe(opt_state: Tree, metrics: dict[str, ArrayLike]) -> Tree:
    """Hand validation metrics to each `fnn.optim.on_validation` in an optimizer's state.

    This corresponds to PyTorch's `scheduler.step(val_loss)`. It is needed only in a loop of your
    own, because `fnn.fit` and `fnn.iterate` call it for you.

    Args:
        opt_state: An optimizer's state, or any tree that holds one, such as a TrainState.
        metrics: Scalar values by name, such as `{"val_loss": 0.25}`.

    Returns:
        A copy of `opt_state` that holds the metrics. They take effect at the next update.

    Raises:
        ArgumentError: The state has no `on_validation`, or `metrics` lacks a name that one follows.

    >>> optimizer = fnn.optim.on_validation(optax.contrib.reduce_on_plateau(0.5, patience=1))
    >>> opt_state = optimizer.init(jnp.zeros(()))
    >>> for val_loss in (0.25, 0.25):
    ...     opt_state = fnn.optim.observe(opt_state, {"val_loss": val_loss})
    ...     update, opt_state = optimizer.update(jnp.ones(()), opt_state)
    ...     print(update)
    1.0
    0.5
    """
    if not (wanted := observed_metrics(opt_state)):
        raise ArgumentError("this state has no fnn.optim.on_validation to take the metrics")
    if missing := wanted - metrics.keys():
        raise ArgumentError(f"cannot follow {min(missing)!r}; there are {[*metrics]}")

    def told(node: Any) -> Any:
        if not _is_observed(node):
            return node
        value = jnp.full_like(node.value, metrics[node.metric])
        return dataclasses.replace(node, value=value, fresh=jnp.ones_like(node.fresh))

    return jax.tree.map(told, opt_state, is_leaf=_is_observed)


def observed_metrics(state: Tree) -> set[str]:
    return {node.metric for node in find(state, _is_observed)}


def sees_minibatches(state: Tree) -> bool:
    """Whether `state` has a `reduce_on_plateau` outside of `on_validation`."""
    return any(map(_is_plateau, find(state, lambda n: _is_observed(n) or _is_plateau(n))))


def scale(state: Tree) -> jax.Array | None:
    """The factor on the updates, or None unless `state` holds exactly one plateau."""
    found = find(state, _is_plateau)
    return found[0].scale if len(found) == 1 else None


def _is_observed(node: Any) -> bool:
    return isinstance(node, ObservedState)


def _is_plateau(node: Any) -> bool:
    return isinstance(node, optax.contrib.ReduceLROnPlateauState)
