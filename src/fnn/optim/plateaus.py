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
    """`optax.contrib.reduce_on_plateau`, which sees each validation instead of each minibatch.

    Its `patience` and `cooldown` then count rows of the history. `fit` and `iterate` hand it the
    metric after each row; in a loop of your own, call `observe`.

    Args:
        plateau: What `optax.contrib.reduce_on_plateau` returned.
        metric: A column of the history, in which lower is better.

    >>> plateau = fnn.optim.on_validation(optax.contrib.reduce_on_plateau(0.5, patience=2))
    >>> optimizer = optax.chain(optax.adam(1e-3), plateau)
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
    """`opt_state`, in which each `on_validation` has its metric for the next update.

    Args:
        opt_state: An optimizer's state, or any tree that holds one.
        metrics: Values by name, such as `{"val_loss": 0.25}`.

    >>> optimizer = fnn.optim.on_validation(optax.contrib.reduce_on_plateau())
    >>> opt_state = fnn.optim.observe(optimizer.init(jnp.zeros(2)), {"val_loss": 0.25})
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
