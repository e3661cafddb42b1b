"""The gradient of an objective, of the whole batch or accumulated over its parts."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

from fnn.core.context import Buffers, Context, Params
from fnn.core.dtypes import widened
from fnn.core.errors import ShapeError, check_choice, check_int
from fnn.core.module import Module, call
from fnn.core.paths import Selector, Tree, choose, flatten, refill
from fnn.parallel.placement import Placement, check_placement, split_batch
from fnn.train.step import loss_scaling
from fnn.train.step.objectives import Objective, measure
from fnn.train.step.state import TrainState
from fnn.train.step.totals import Total, Totals, batch_sizes

Metrics: TypeAlias = dict[str, jax.Array]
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
    gradient = Gradient(model, objective, wrt, reduction, microbatches, gate, placement)
    grads, buffers, totals = gradient(state, batch)
    return grads, state.replace(buffers=buffers), gradient.metrics(totals)


def training_context(state: TrainState) -> Context:
    return Context(train=True, key=jax.random.fold_in(state.key, state.step), buffers=state.buffers)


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
        summed = self.reduction == "sum"

        def differentiate(ctx: Context, part: Tree) -> tuple[Context, tuple[Tree, Totals]]:
            rows = split_batch(self.placement, part)

            def loss(trained: dict[str, jax.Array]) -> tuple[jax.Array, tuple[Context, Totals]]:
                params = refill(state.params, trained)
                totals, after = call(measure, self.model, params, ctx, self.objective, rows, summed)
                whole = self.microbatches == 1
                value = self.metrics(totals)["loss"] if whole else totals["loss"].sum
                return value, (after, totals)

            grads, (after, totals) = loss_scaling.grad(loss, trained, state.opt_state)
            return after, (grads, totals)

        ctx = training_context(state)
        if self.microbatches == 1:
            ctx, (grads, totals) = differentiate(ctx, batch)
        else:
            ctx, (sums, totals) = _accumulate(differentiate, ctx, batch, self.microbatches)
            weight = totals["loss"].weight if self.reduction == "mean" else jnp.ones(())
            grads = {p: Total(sums[p], weight).mean().astype(x.dtype) for p, x in trained.items()}
        gated = dict.fromkeys(flatten(state.params)) | self._gated(grads)
        return refill(state.params, gated), ctx.buffers, totals

    def metrics(self, totals: Totals) -> Metrics:
        means = {name: total.mean() for name, total in totals.items()}
        return means if self.reduction == "mean" else means | {"loss": totals["loss"].sum}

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
    total = max(batch_sizes(batch), default=1)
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
