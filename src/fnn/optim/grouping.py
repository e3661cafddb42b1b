"""An optimizer for each group of parameters."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import optax

from fnn.core.errors import ArgumentError
from fnn.core.paths import Tree, flatten, refill, select
from fnn.optim.arguments import extended, translated
from fnn.optim.averaging import is_ema
from fnn.optim.search import find

_LONGEST_NAME = 40


class GroupsState(NamedTuple):
    """The state of each group's optimizer, by the group's name."""

    groups: dict[str, Tree]


def groups(
    optimizers: Mapping[Any, optax.GradientTransformation],
) -> optax.GradientTransformationExtraArgs:
    """Give each group of parameters its own optimizer, like PyTorch's parameter groups.

    Each optimizer sees only the parameters of its group. To clip the gradients of all groups
    together, put the clipping before this in an `optax.chain`. If a group's optimizer is made with
    `optax.inject_hyperparams`, its rate appears in the history under a name such as
    `learning_rate/head`.

    Args:
        optimizers: A dict from selectors to optax optimizers. A key is a glob over parameter paths,
            as in `fnn.select`, or a tuple of globs. Every parameter must be in exactly one group.
            `optax.set_to_zero()` leaves a group as it is.

    Returns:
        One optax optimizer for all the parameters.

    Raises:
        ArgumentError: `optimizers` is empty, or is not such a dict. The result's `init` raises it
            if a parameter is in no group or in two, if a glob matches nothing, or if a group's
            optimizer includes `fnn.optim.ema`, which belongs outside.

    >>> optimizer = fnn.optim.groups({"head": optax.sgd(1.0), "!head": optax.sgd(0.25)})
    >>> params = grads = {"body": jnp.array(1.0), "head": jnp.array(1.0)}
    >>> jax.tree.map(float, optimizer.update(grads, optimizer.init(params))[0])
    {'body': -0.25, 'head': -1.0}
    """
    if not (isinstance(optimizers, Mapping) and optimizers):
        raise ArgumentError(f"expected a dict from selectors to optimizers; got {optimizers!r:.80}")
    members: dict[str, tuple[Any, Any]] = {}
    for selector, optimizer in optimizers.items():
        if not hasattr(optimizer, "update"):
            raise ArgumentError(
                f"the group {selector!r} needs an optimizer such as optax.adam(1e-3), or "
                f"optax.set_to_zero() to stay as it is; got {optimizer!r:.80}"
            )
        name = _name(selector)
        members[f"{name} {len(members)}" if name in members else name] = (
            selector,
            extended(optimizer),
        )

    def init(params: Tree) -> GroupsState:
        _check_partition(params, [*optimizers])
        states = {n: inner.init(_part(s, params)) for n, (s, inner) in members.items()}
        if find(states, is_ema):
            raise ArgumentError("put fnn.optim.ema outside groups, to average all parameters")
        return GroupsState(states)

    def update(grads: Tree, state: Tree, params: Tree = None, **extra: Any) -> tuple[Tree, Tree]:
        if state.groups.keys() != members.keys():
            raise ArgumentError(f"the state has the groups {[*state.groups]}, not {[*members]}")
        updates: dict[str, Any] = {}
        states = {}
        for name, (selector, inner) in members.items():
            own = functools.partial(_part, selector)
            given = translated(extra, own, lambda part: refill(params, flatten(part)))
            part = None if params is None else own(params)
            moves, states[name] = inner.update(own(grads), state.groups[name], part, **given)
            updates |= flatten(moves)
        return refill(grads, updates), GroupsState(states)

    return optax.GradientTransformationExtraArgs(init, update)


def outer_groups(state: Tree) -> dict[str, Tree]:
    """The state of each group in `state` that is in no other, by name."""
    found: dict[str, Tree] = {}
    for node in find(state, _is_groups):
        for name, inner in node.groups.items():
            found[f"{name} {len(found)}" if name in found else name] = inner
    return found


def by_group(state: Tree) -> dict[str, Tree]:
    """The state of each innermost group, by the joined names of those that it is in."""
    found: dict[str, Tree] = {}
    for name, inner in outer_groups(state).items():
        found |= {f"{name}/{n}": x for n, x in by_group(inner).items()} or {name: inner}
    return found


def outside_groups(state: Tree) -> Tree:
    return jax.tree.map(lambda node: None if _is_groups(node) else node, state, is_leaf=_is_groups)


def _is_groups(node: Any) -> bool:
    return isinstance(node, GroupsState)


def _name(selector: Any) -> str:
    if isinstance(selector, str):
        return selector
    if not (isinstance(selector, tuple) and selector and all(isinstance(s, str) for s in selector)):
        raise ArgumentError(f"a group's key is a glob or a tuple of them; got {selector!r:.80}")
    whole = ",".join(selector)
    return whole if len(whole) <= _LONGEST_NAME else f"{selector[0]},..."


def _part(selector: Any, tree: Tree) -> Tree:
    chosen = flatten(select(tree, selector))
    return refill(tree, {path: None for path in flatten(tree) if not chosen[path]})


def _check_partition(params: Tree, selectors: list[Any]) -> None:
    owners: dict[str, list[Any]] = {path: [] for path in flatten(params)}
    for selector in selectors:
        for path in flatten(_part(selector, params)):
            owners[path].append(selector)
    for path, found in owners.items():
        if len(found) > 1:
            raise ArgumentError(
                f"{path} is in two groups, {found[0]!r:.80} and {found[1]!r:.80}. Take it out "
                "of one with a glob that starts with '!', as in ('**/bias', '!head')."
            )
    if missing := [path for path, found in owners.items() if not found]:
        raise ArgumentError(
            f"{len(missing)} parameters are in no group, such as {missing[0]}. The group "
            "'!head' is all but 'head', and optax.set_to_zero() leaves a group as it is."
        )
