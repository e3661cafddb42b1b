"""One training step, as pure functions."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import optax

from fnn.core.context import Buffers, Context, Params
from fnn.core.dtypes import widened
from fnn.core.errors import ShapeError, check_choice, check_int
from fnn.core.module import Module, call
from fnn.core.paths import Selector, Tree, choose, flatten, refill
from fnn.optim.averaging import is_ema
from fnn.optim.search import find
from fnn.parallel.placement import Placement, check_placement, hold, split_batch
from fnn.train import scaling
from fnn.train.objectives import Objective, Totals, batch_size, mean, measure
from fnn.train.state import TrainState

Metrics: TypeAlias = dict[str, jax.Array]
Reduction: TypeAlias = Literal["mean", "sum"]
Gate: TypeAlias = Literal["none", "layer", "graph"]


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
) -> Callable[[TrainState, Any], tuple[TrainState, Metrics]]:
    """The pure function `step(state, batch) -> (state, metrics)`, for you to `jax.jit`.

    It is `compute_gradients`, which explains the options, and then `apply_gradients`. The metrics
    are the means of the objective's entries, before the update.

    >>> model, optimizer = fnn.nn.Linear(1, 1), optax.sgd(0.1)
    >>> step = jax.jit(fnn.make_step(model, fnn.supervised(fnn.losses.squared_error), optimizer))
    >>> state = fnn.TrainState.create(model, optimizer, jax.random.key(0))
    >>> state, metrics = step(state, (jnp.zeros((4, 1)), jnp.full(4, 3.0)))
    >>> metrics
    {'loss': Array(9., dtype=float32)}
    """
    gradient = Gradient.of(model, objective, wrt, reduction, microbatches, gate, placement)

    def step(state: TrainState, batch: Any) -> tuple[TrainState, Metrics]:
        state, totals = take_step(gradient, optimizer, state, batch)
        return state, gradient.metrics(totals)

    return step


def compute_gradients(
    model: Module,
    objective: Objective,
    state: TrainState,
    batch: Any,
    *,
    wrt: Selector | None = None,
    reduction: Reduction = "mean",
    microbatches: int = 1,
    gate: Gate = "none",
    placement: Placement | None = None,
) -> tuple[Params, TrainState, Metrics]:
    """The gradients of the loss, `state` with its new buffers, and the metrics.

    Args:
        wrt: Selects the parameters that get a gradient. The others get None.
        reduction: Whether the loss is the mean or the sum of its elements.
        microbatches: Accumulate over this many parts of the batch, to save memory. The result is
            that of the whole batch, except that BatchNorm and dropout see each part on its own.
        gate: Have XLA finish the gradients of each layer, or all of them, before it uses any.
            This orders the work and changes no value.
        placement: Split the batch over its devices. See `fnn.parallel`.

    >>> model, optimizer = fnn.nn.Linear(1, 1), optax.sgd(0.1)
    >>> state = fnn.TrainState.create(model, optimizer, jax.random.key(0))
    >>> objective = fnn.supervised(fnn.losses.squared_error)
    >>> batch = jnp.zeros((4, 1)), jnp.ones(4)
    >>> grads, state, metrics = fnn.compute_gradients(model, objective, state, batch, wrt="bias")
    >>> grads
    {'bias': Array([-2.], dtype=float32), 'weight': None}
    >>> state = fnn.apply_gradients(optimizer, state, grads)
    """
    gradient = Gradient.of(model, objective, wrt, reduction, microbatches, gate, placement)
    grads, buffers, totals = gradient(state, batch)
    return grads, state.replace(buffers=buffers), gradient.metrics(totals)


def apply_gradients(
    optimizer: optax.GradientTransformation, state: TrainState, grads: Params, **extra: Any
) -> TrainState:
    """Update the parameters and count the step. A parameter whose gradient is None stays as it is.

    `extra` goes to the optimizer, with `grad`. L-BFGS, for one, needs `value` and `value_fn`.
    """
    if scaling.is_scaled(state.opt_state):
        bare = state.replace(opt_state=state.opt_state.inner)
        return scaling.guard(state, apply_gradients(optimizer, bare, grads, **extra), grads)
    given, params = flatten(grads), flatten(state.params)
    untrained = {path: leaf for path, leaf in params.items() if path not in given}
    if untrained:
        zeros = jax.tree.map(jnp.zeros_like, state.params)
        grads = jax.tree.map(lambda zero, grad: zero if grad is None else grad, zeros, grads)
        if find(state.opt_state, is_ema):  # which must not count the updates that are dropped here
            extra["untrained"] = frozenset(untrained)
    update = optax.with_extra_args_support(optimizer).update
    updates, opt_state = update(grads, state.opt_state, state.params, **{"grad": grads, **extra})
    return state.replace(
        step=state.step + 1,
        params=refill(optax.apply_updates(state.params, updates), untrained),
        # A float32 rate would otherwise widen half-precision slots, and change the state's type.
        opt_state=jax.tree.map(
            lambda new, old: jnp.asarray(new, old.dtype), opt_state, state.opt_state
        ),
    )


def take_step(
    gradient: "Gradient", optimizer: optax.GradientTransformation, state: TrainState, batch: Tree
) -> tuple[TrainState, Totals]:
    def value_fn(params: Params) -> jax.Array:
        held = gradient.hold_untrained(params, state.params)
        return gradient.metrics(gradient(state.replace(params=held), batch, True)[2])["loss"]

    grads, buffers, totals = gradient(state, batch)
    extra = {"value": gradient.metrics(totals)["loss"], "value_fn": value_fn}
    after = apply_gradients(optimizer, state.replace(buffers=buffers), grads, **extra)
    return hold(gradient.placement, after), totals


def training_context(state: TrainState) -> Context:
    return Context(train=True, key=jax.random.fold_in(state.key, state.step), buffers=state.buffers)


@dataclasses.dataclass(frozen=True)
class Gradient:
    """How the gradient is taken. It is hashable, so that compiled loops can be found again."""

    model: Module
    objective: Objective
    wrt: Selector | None
    reduction: Reduction
    microbatches: int
    gate: Gate
    placement: Placement | None

    @classmethod
    def of(
        cls,
        model: Module,
        objective: Objective,
        wrt: Selector | None = None,
        reduction: Reduction = "mean",
        microbatches: int = 1,
        gate: Gate = "none",
        placement: Placement | None = None,
    ) -> "Gradient":
        check_choice("reduction", reduction, ["mean", "sum"])
        check_choice("gate", gate, ["none", "layer", "graph"])
        wrt = tuple(wrt) if isinstance(wrt, list) else wrt
        parts = check_int("microbatches", microbatches)
        placement = placement and check_placement(placement)
        return cls(model, objective, wrt, reduction, parts, gate, placement)

    def __call__(
        self, state: TrainState, batch: Tree, value_only: bool = False
    ) -> tuple[Params, Buffers, Totals]:
        trained = {} if value_only else self._trained(state.params)
        summed = self.reduction == "sum"

        def differentiate(ctx: Context, part: Tree) -> tuple[Context, tuple[Tree, Totals]]:
            rows = split_batch(self.placement, part)

            def loss(trained: dict[str, jax.Array]) -> tuple[jax.Array, tuple[Context, Totals]]:
                params = refill(state.params, trained)
                totals, after = call(measure, self.model, params, ctx, self.objective, rows, summed)
                whole = self.microbatches == 1
                value = self.metrics(totals)["loss"] if whole else totals["loss"][0]
                return value, (after, totals)

            grads, (after, totals) = scaling.grad(loss, trained, state.opt_state)
            return after, (grads, totals)

        ctx = training_context(state)
        if self.microbatches == 1:
            ctx, (grads, totals) = differentiate(ctx, batch)
        else:
            ctx, (sums, totals) = _accumulate(differentiate, ctx, batch, self.microbatches)
            weight = totals["loss"][1] if self.reduction == "mean" else jnp.ones(())
            grads = {p: mean((sums[p], weight)).astype(leaf.dtype) for p, leaf in trained.items()}
        gated = dict.fromkeys(flatten(state.params)) | self._gated(grads)
        return refill(state.params, gated), ctx.buffers, totals

    def metrics(self, totals: Totals) -> Metrics:
        means = {name: mean(total) for name, total in totals.items()}
        return means if self.reduction == "mean" else means | {"loss": totals["loss"][0]}

    def hold_untrained(self, params: Params, held: Params) -> Tree:
        return refill(held, self._trained(params))

    def _trained(self, params: Params) -> dict[str, jax.Array]:
        leaves = flatten(params)
        return leaves if self.wrt is None else {p: leaves[p] for p in choose(leaves, self.wrt)}

    def _gated(self, grads: dict[str, jax.Array]) -> dict[str, jax.Array]:
        if self.gate == "none":
            return grads
        groups: dict[str, dict[str, jax.Array]] = {}
        for path, grad in grads.items():
            layer = path.rpartition("/")[0] if self.gate == "layer" else ""
            groups.setdefault(layer, {})[path] = grad
        held = map(jax.lax.optimization_barrier, groups.values())
        return {path: grad for group in held for path, grad in group.items()}


def _accumulate(
    fn: Callable[[Context, Tree], tuple[Context, Tree]], ctx: Context, batch: Tree, parts: int
) -> tuple[Context, Tree]:
    """The sum of `fn` over at most `parts` parts of the batch. The last may be short."""
    total = batch_size(batch)
    if any(jnp.shape(leaf)[:1] != (total,) for leaf in jax.tree.leaves(batch)):
        raise ShapeError(f"microbatches needs every array of the batch to have {total} rows")
    size = -(-total // parts)
    full = total // size * size
    fn = jax.jit(fn)  # so that it is traced once for its shapes and the loop

    def add(carry: tuple[Context, Tree], part: Tree) -> tuple[tuple[Context, Tree], None]:
        after, result = fn(carry[0], part)
        return (after, jax.tree.map(jnp.add, carry[1], result)), None

    stacked = jax.tree.map(lambda x: x[:full].reshape(-1, size, *x.shape[1:]), batch)
    _, shapes = jax.eval_shape(fn, ctx, jax.tree.map(lambda x: x[0], stacked))
    zeros = jax.tree.map(lambda shape: widened(jnp.zeros_like(shape)), shapes)
    carry, _ = jax.lax.scan(add, (ctx, zeros), stacked)
    return add(carry, jax.tree.map(lambda x: x[full:], batch))[0] if full < total else carry
