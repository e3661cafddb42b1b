"""The gradient of an objective, of the whole batch or accumulated over its parts."""

import dataclasses
import functools
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

from fnn.checks.arguments import check_choice, check_int
from fnn.core.context import Buffers, Context, Params
from fnn.core.dtypes import is_half
from fnn.core.module import Module, call
from fnn.core.paths import Selector, Tree, choose, flatten, refill
from fnn.core.rewriting import modules
from fnn.optim.search import survives_nan
from fnn.parallel.placement import Placement, check_placement, split_batch
from fnn.train.step import backward, loss_scaling
from fnn.train.step.microbatches import accumulate
from fnn.train.step.objectives import Objective, measure
from fnn.train.step.state import TrainState
from fnn.train.step.totals import Totals

Metrics: TypeAlias = dict[str, Any]  # scalars, and a Tally for each entry that is no mean
Reduction: TypeAlias = Literal["mean", "sum"]
Gate: TypeAlias = Literal["none", "layer", "graph"]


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
    """Compute the gradients of an objective's loss on one batch, in training mode.

    This is the first half of a training step, like PyTorch's forward pass and `loss.backward()`.
    `fnn.apply_gradients` is the second half. Both are pure functions, which you can call inside a
    step of your own and compile with `jax.jit`.

    Args:
        model: The plain model, as it was constructed.
        objective: A function `objective(model, batch)` that returns a dict with a `"loss"` and any
            metrics. It gets the bound model, which can be called directly, as in `model(x)`.
            `fnn.supervised` makes one from a loss function.
        state: Provides the parameters, the buffers and the random key. The random numbers depend on
            `state.step`, so two calls at the same step draw the same ones.
        batch: The arrays to pass to `objective`, with the examples on their first axis.
        wrt: Differentiate only with respect to the parameters that this glob, or list of globs,
            picks, as in `fnn.select`. By default, all get a gradient.
        reduction: Whether the loss is the `"mean"` or the `"sum"` of its elements.
        microbatches: Accumulate over this many nearly equal parts of the batch, to save memory. The
            result is that of the whole batch, unless the examples depend on each other. BatchNorm,
            or a contrastive loss, sees each part on its own. Dropout draws other masks.
        gate: Have the compiler finish the gradients of each layer (`"layer"`), or all of them
            (`"graph"`), before it uses any. This orders the work and changes no value.
        placement: The devices over which the batch is split, from `fnn.parallel`.

    Returns:
        `(grads, state, metrics)`. `grads` has the structure and shapes of the parameters, with None
        for those outside `wrt`. `state` has the updated buffers and is otherwise unchanged.
        `metrics` has a scalar for each of the objective's entries, which is its mean, or its sum
        for a summed loss. An `fnn.metrics.Tally` is returned as a Tally.

    Raises:
        ArgumentError: An option is invalid, the objective returns no `"loss"`, or `reduction="sum"`
            meets a loss that is already one number.
        TreeError: `state` does not fit the model.
        ShapeError: With `microbatches`, the arrays of the batch differ in their number of rows.

    >>> model, optimizer = fnn.nn.Linear(1, 1), optax.sgd(0.1)
    >>> state = fnn.TrainState.create(model, optimizer, jax.random.key(0))
    >>> objective = fnn.supervised(fnn.losses.squared_error)
    >>> batch = jnp.zeros((4, 1)), jnp.ones(4)
    >>> grads, state, metrics = fnn.compute_gradients(model, objective, state, batch, wrt="bias")
    >>> grads
    {'bias': Array([-2.], dtype=float32), 'weight': None}
    """
    gradient = Gradient(model, objective, wrt, reduction, microbatches, gate, placement)
    grads, buffers, totals = gradient(state, batch)
    return grads, state.replace(buffers=buffers), gradient.metrics(totals)


def training_context(state: TrainState) -> Context:
    key = jax.random.fold_in(state.key, state.step)
    return Context(train=True, key=key, buffers=state.buffers, step=state.step)


@dataclasses.dataclass(frozen=True)
class Gradient:
    """How the gradient is taken."""

    model: Module
    objective: Objective
    wrt: Selector | None
    reduction: Reduction
    microbatches: int
    gate: Gate
    placement: Placement | None

    def __post_init__(self) -> None:
        check_choice("reduction", self.reduction, ["mean", "sum"])
        check_choice("gate", self.gate, ["none", "layer", "graph"])
        check_int("microbatches", self.microbatches)
        if self.placement:
            check_placement(self.placement)

    def __call__(
        self, state: TrainState, batch: Tree, value_only: bool = False
    ) -> tuple[Params, Buffers, Totals]:
        trained = {} if value_only else self._trained(state.params)
        ctx = training_context(state)
        scale = loss_scaling.scale_of(state.opt_state)

        def differentiate(ctx: Context, part: Tree, share: float) -> tuple[Context, Tree]:
            rows, summed = split_batch(self.placement, part), self.reduction == "sum"

            def loss(trained: dict[str, jax.Array]) -> tuple[jax.Array, tuple[Context, Totals]]:
                params = refill(state.params, trained)
                totals, after = call(measure, self.model, params, ctx, self.objective, rows, summed)
                return totals.loss.sum / self._divisor(totals, share), (after, totals)

            grads, (after, totals) = backward.grad(loss, trained, scale, self._is_half())
            return after, (grads, totals)

        def summed_over(ctx: Context, part: Tree, share: float) -> tuple[Context, Tree]:
            after, (grads, totals) = differentiate(ctx, part, share)
            return after, ({p: g * self._divisor(totals, share) for p, g in grads.items()}, totals)

        if self.microbatches == 1:
            ctx, (grads, totals) = differentiate(ctx, batch, 1)
        else:
            ctx, (sums, totals) = accumulate(summed_over, ctx, batch, self.microbatches)
            grads = {path: total / self._divisor(totals, 1) for path, total in sums.items()}
        grads = {path: grads[path].astype(leaf.dtype) for path, leaf in trained.items()}
        buffers = ctx.buffers
        if loss_scaling.is_scaled(state.opt_state):
            keep = functools.partial(jnp.where, loss_scaling.is_skipped(state.opt_state, grads))
            buffers = refill(buffers, jax.tree.map(keep, flatten(state.buffers), flatten(buffers)))
        if survives_nan(state.opt_state):
            buffers = _unless_spoilt(buffers, state.buffers, [totals.loss.sum, *grads.values()])
        gated = dict.fromkeys(flatten(state.params)) | self._gated(grads)
        return refill(state.params, gated), buffers, totals

    def metrics(self, totals: Totals) -> Metrics:
        means: Metrics = {name: total.mean() for name, total in totals.means.items()}
        return means | totals.tallies | {"loss": self.loss(totals)}

    def loss(self, totals: Totals) -> jax.Array:
        return totals.loss.mean() if self.reduction == "mean" else totals.loss.sum

    def hold_untrained(self, params: Params, held: Params) -> Tree:
        return refill(held, self._trained(params))

    def _divisor(self, totals: Totals, share: float) -> jax.Array:
        """The whole batch's weight, judged from a share of it. float16 cannot hold a bare sum."""
        weight = totals.loss.weight
        return jnp.where((weight == 0) | (self.reduction == "sum"), 1, weight / share)

    def _is_half(self) -> bool:
        policies = (layer._fnn_settings.precision for _, layer in modules(self.model))
        return any(policy and is_half(policy.compute) for policy in policies)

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


def _unless_spoilt(new: Buffers, old: Buffers, results: list[jax.Array]) -> Buffers:
    """A batch that the optimizer passes over must not reach running statistics either."""
    sound = jnp.array([jnp.isfinite(result).all() for result in results]).all()
    for after, before in zip(jax.tree.leaves(new), jax.tree.leaves(old), strict=True):
        if jnp.issubdtype(after.dtype, jnp.inexact):
            sound &= (jnp.isfinite(after) | ~jnp.isfinite(before)).all()
    kept: Buffers = jax.tree.map(lambda after, before: jnp.where(sound, after, before), new, old)
    return kept
