"""The optimizer's update, and the whole step."""

import contextlib
import functools
import itertools
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fnn.core.context import Params
from fnn.core.dependence import depends, used_leaves
from fnn.core.dtypes import is_half
from fnn.core.errors import ArgumentError
from fnn.core.module import Module
from fnn.core.paths import Selector, Tree, check_leaves, flatten, refill
from fnn.optim.arguments import extended
from fnn.optim.averaging import is_ema
from fnn.optim.search import find, holds
from fnn.parallel.placement import Placement, hold
from fnn.train.step import loss_scaling
from fnn.train.step.gradients import Gate, Gradient, Metrics, Reduction
from fnn.train.step.norms import measure_norms
from fnn.train.step.objectives import Objective
from fnn.train.step.state import TrainState
from fnn.train.step.totals import Totals

_MISFIT = "the gradients do not fit the parameters"
_NEED_A_STEP_OF_THEIR_OWN = {
    optax.LookaheadState: "lookahead keeps two sets of parameters",
    optax.contrib.DifferentiallyPrivateAggregateState: "DP-SGD takes a gradient for each example",
}


def make_step(
    model: Module,
    objective: Objective,
    optimizer: optax.GradientTransformation,
    *,
    wrt: Selector | None = None,
    reduction: Reduction = "mean",
    microbatches: int = 1,
    gate: Gate = "none",
    placement: Placement | None = None,
    report_norms: bool | Selector = False,
) -> Callable[[TrainState, Any], tuple[TrainState, Metrics]]:
    """Make the function that takes one training step, for use in a loop of your own.

    The step does what `fnn.compute_gradients` and then `fnn.apply_gradients` do. It is pure and is
    not yet compiled, so wrap it in `jax.jit`.

    Args:
        model: The plain model, as it was constructed.
        objective: A function `objective(model, batch)` that returns a dict with a `"loss"` and any
            metrics. It gets the bound model, which can be called directly, as in `model(x)`.
            `fnn.supervised` makes one from a loss function.
        optimizer: The optax optimizer with which the TrainState was created.
        wrt: Train only the parameters that this glob, or list of globs, picks, as in `fnn.select`.
        reduction: Whether the loss is the `"mean"` or the `"sum"` of its elements.
        microbatches: Accumulate the gradient over this many parts of the batch, to save memory.
            BatchNorm, or a contrastive loss, then sees each part on its own.
        gate: Have the compiler finish the gradients of each layer (`"layer"`), or all of them
            (`"graph"`), before it uses any. This orders the work and changes no value.
        placement: The devices over which each batch is split, from `fnn.parallel`.
        report_norms: If True, add three Euclidean norms to the metrics. `grad_norm` is that of the
            gradient before any clipping, `update_norm` that of the change, and `param_norm` that of
            the parameters before the change. A selector also adds them for each layer that it
            picks, as in `grad_norm/head`, and for each copy in an `fnn.nn.Repeat`, as in
            `grad_norm/blocks/0`. The norms cover the arrays whose gradient the optimizer reads.
            `optax.apply_if_finite` and `optax.MultiSteps` read all, so put `fnn.optim.freeze`
            outside them to keep frozen arrays out.

    Returns:
        A function `step(state, batch)` that returns `(state, metrics)`. The metrics are measured
        before the update. Each is the scalar mean of one of the objective's entries, or the sum for
        a summed loss. An `fnn.metrics.Tally` is returned as a Tally.

    Raises:
        ArgumentError: An option is invalid. The step raises it if the objective returns no
            `"loss"`, or if the optimizer is lookahead or DP-SGD, which need a step of your own.
        TreeError: The step is given a state that does not fit the model.

    >>> model, optimizer = fnn.nn.Linear(1, 1), optax.sgd(0.1)
    >>> step = jax.jit(fnn.make_step(model, fnn.supervised(fnn.losses.squared_error), optimizer))
    >>> state = fnn.TrainState.create(model, optimizer, jax.random.key(0))
    >>> state, metrics = step(state, (jnp.zeros((4, 1)), jnp.full(4, 3.0)))
    >>> metrics
    {'loss': Array(9., dtype=float32)}
    """
    gradient = Gradient(model, objective, wrt, reduction, microbatches, gate, placement)

    def step(state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        state, totals = take_step(gradient, optimizer, report_norms, state, batch)
        return state, gradient.metrics(totals)

    return step


def apply_gradients(
    optimizer: optax.GradientTransformation, state: TrainState, grads: Params, **extra: Any
) -> TrainState:
    """Update the parameters with an optimizer and count the step, like `optimizer.step()`.

    For a model that computes in float16, gradients that have overflowed leave the parameters as
    they are and halve the loss scale. That step is still counted.

    Args:
        optimizer: The optax optimizer with which `state` was created.
        state: The state to update, usually the one that `fnn.compute_gradients` returned. It is not
            changed.
        grads: The gradients, with the structure and shapes of `state.params`. A parameter whose
            gradient is None stays as it is, and a scalar stands for every element. For an optimizer
            that takes a gradient for each example, such as DP-SGD, each has a batch axis in front.
        **extra: Keywords for the optimizer's `update`, which is also offered the gradients as
            `grad`. L-BFGS, for example, needs `value` and `value_fn`.

    Returns:
        A new state with the updated `params` and `opt_state`, and with `step` increased by one.

    Raises:
        TreeError: A gradient is missing, extra or of the wrong shape.

    >>> optimizer = optax.sgd(0.5)
    >>> state = fnn.TrainState.create(fnn.nn.Linear(1, 1), optimizer, jax.random.key(0))
    >>> state = fnn.apply_gradients(optimizer, state, {"bias": jnp.ones(1), "weight": None})
    >>> int(state.step), state.params["bias"]
    (1, Array([-0.5], dtype=float32))
    """
    if loss_scaling.is_scaled(state.opt_state):
        bare = state.replace(opt_state=state.opt_state.inner)
        after = apply_gradients(optimizer, bare, grads, **extra)
        before = state.params, state.opt_state
        kept, scaled = loss_scaling.guard(
            before, (after.params, after.opt_state), grads, extra.get("value", 0.0)
        )
        return after.replace(params=kept, opt_state=scaled)
    _check_gradients(grads, state.params)
    given, params = flatten(grads), flatten(state.params)
    # An optimizer that takes a norm must see every element that a scalar stands for.
    scalars = [path for path in given if jnp.ndim(given[path]) < jnp.ndim(params[path])]
    grads = refill(grads, {p: jnp.broadcast_to(given[p], jnp.shape(params[p])) for p in scalars})
    untrained = {path: leaf for path, leaf in params.items() if path not in given}
    if untrained:
        grads = _dense(grads, state.params)
        if find(state.opt_state, is_ema):  # which must not count the updates that are dropped here
            extra["untrained"] = frozenset(untrained)
    update = functools.partial(_update, optimizer, state=state, extra=extra)
    with _naming_a_mismatch(optimizer, state):
        updates, opt_state = update(grads)
    updated = refill(optax.apply_updates(state.params, updates), untrained)
    # Only now is it known whether the optimizer takes away the axes that a gradient has in front.
    grown = [p for p, leaf in flatten(updated).items() if jnp.shape(leaf) != jnp.shape(params[p])]
    check_leaves({p: params[p] for p in grown}, {p: given[p] for p in grown}, _MISFIT)
    types = {path: jnp.result_type(leaf) for path, leaf in params.items() if path in given}
    if half := {path: dtype for path, dtype in types.items() if is_half(dtype)}:
        _warn_of_rounding(update, grads, half)
    return state.replace(
        step=state.step + 1,
        params=updated,
        opt_state=jax.tree.map(_keeping_type, opt_state, state.opt_state),
    )


def take_step(
    gradient: Gradient,
    optimizer: optax.GradientTransformation,
    report_norms: bool | Selector,
    state: TrainState,
    batch: Tree,
) -> tuple[TrainState, Totals]:
    def at(params: Params) -> TrainState:
        return state.replace(params=gradient.hold_untrained(params, state.params))

    def value_fn(params: Params) -> jax.Array:
        return gradient.loss(gradient(at(params), batch, value_only=True)[2])

    def grad_fn(params: Params, _: int) -> Params:
        return _dense(gradient(at(params), batch)[0], params)

    for kind, reason in _NEED_A_STEP_OF_THEIR_OWN.items():
        if holds(state.opt_state, kind):
            raise ArgumentError(
                f"{reason}, so it needs a step of your own, which fnn.iterate runs. The manual's "
                "page on optimizers has that step."
            )
    grads, buffers, totals = gradient(state, batch)
    loss = gradient.loss(totals)
    extra: dict[str, Any] = {"value": loss, "value_fn": value_fn}
    if holds(state.opt_state, optax.contrib.SAMState):
        extra["grad_fn"] = grad_fn
    if holds(state.opt_state, optax.contrib.SophiaState, optax.contrib.HutchinsonState):
        extra["obj_fn"] = value_fn
    after = apply_gradients(optimizer, state.replace(buffers=buffers), grads, **extra)
    if report_norms is not False:
        trained = _trained(optimizer, state, grads, extra)
        measured = measure_norms(
            gradient.model, report_norms, grads, state.params, after.params, trained
        )
        if taken := measured.keys() & {*totals.means, *totals.tallies}:
            raise ArgumentError(f"report_norms= gives its own {min(taken)!r}; rename that entry")
        totals.means.update(measured)
    return hold(gradient.placement, after), totals


@contextlib.contextmanager
def _naming_a_mismatch(
    optimizer: optax.GradientTransformation, state: TrainState
) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        with contextlib.suppress(Exception):
            expected = jax.eval_shape(optimizer.init, state.params)
            if flatten(expected).keys() != flatten(state.opt_state).keys():
                error.add_note("state.opt_state was made by another optimizer than this one.")
        raise


def _check_gradients(grads: Params, params: Params) -> None:
    """None and scalars fit any parameter. Otherwise, only the axes in front may differ."""
    expected, got = (
        flatten(jax.tree.map(lambda x: 0 if x is None else x, tree, is_leaf=lambda x: x is None))
        for tree in (params, grads)
    )
    for path in expected.keys() & got.keys():
        want, have = jnp.shape(expected[path]), jnp.shape(got[path])
        shared = have[max(len(have) - len(want), 0) :]
        if not have or (1,) * (len(want) - len(shared)) + shared == want:
            got[path] = expected[path]
    check_leaves(expected, got, _MISFIT)


def _trained(
    optimizer: optax.GradientTransformation, state: TrainState, grads: Params, extra: dict[str, Any]
) -> list[str]:
    """The parameters whose gradient the optimizer reads. Nothing else computes the others'."""
    if loss_scaling.is_scaled(state.opt_state):
        state = state.replace(opt_state=state.opt_state.inner)
    used = used_leaves(lambda g: _update(optimizer, _dense(g, state.params), state, extra), grads)
    return [*itertools.compress(flatten(grads), used)]


def _update(
    optimizer: optax.GradientTransformation, grads: Params, state: TrainState, extra: dict[str, Any]
) -> Any:
    """Offer `grad` and `extra`. SAM, for one, refuses what it has no use for, even in a chain."""
    update = extended(optimizer).update
    offered = {"grad": grads, **extra}
    while True:
        try:
            return update(grads, state.opt_state, state.params, **offered)
        except TypeError as error:
            refused = re.search(r"unexpected keyword argument '(grad|value|\w+_fn)'", str(error))
            if not refused or refused[1] not in offered:
                raise
            del offered[refused[1]]


def _warn_of_rounding(update: Callable[[Params], Any], grads: Params, half: dict[str, Any]) -> None:
    """`half` has the types of the half-precision parameters. Frozen ones lose nothing."""

    def moves(grads: Params) -> list[jax.Array]:
        return [leaf for path, leaf in flatten(update(grads)[0]).items() if path in half]

    if depends(moves, grads):
        dtype = next(iter(half.values()))
        least = float(jnp.finfo(dtype).eps) / 2  # type: ignore[no-untyped-call]
        warnings.warn(
            f"parameters are trained in {dtype}, where an update below about "
            f"{least:.2%} of a value rounds away. Keep them in float32, "
            f"and pass only compute={dtype.name!r} to fnn.with_precision.",
            stacklevel=1,
        )


def _dense(grads: Params, params: Params) -> Params:
    """`grads` with zeros in place of None."""
    filled: Params = jax.tree.map(lambda p, g: jnp.zeros_like(p) if g is None else g, params, grads)
    return filled


def _keeping_type(new: Any, old: Any) -> jax.Array:
    """A float32 rate must not widen half-precision slots. A slot that began as `0` does widen."""
    kinds = jnp.floating, jnp.integer, jnp.bool
    new, old = jnp.asarray(new), jnp.asarray(old)
    alike = any(jnp.issubdtype(new.dtype, k) and jnp.issubdtype(old.dtype, k) for k in kinds)
    return jnp.asarray(new, old.dtype if alike else new.dtype)
