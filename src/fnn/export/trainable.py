"""Training programs: initialization and a step, without the model's code."""

import dataclasses
from typing import Any

import jax
import numpy as np
import optax

from fnn.checks.arguments import check_int
from fnn.core.errors import ArgumentError
from fnn.core.module import Module
from fnn.core.paths import Selector, Tree, flatten, join, refill
from fnn.core.tally import Tally
from fnn.export.axes import Axes, FreeAxes
from fnn.export.function import Function
from fnn.export.program import Program
from fnn.train.step import compute_gradients, make_step
from fnn.train.step.gradients import Reduction
from fnn.train.step.objectives import Objective
from fnn.train.step.state import TrainState


class TrainingProgram(Program):
    """`startup` and `main`. It holds no weights: restore them with `fnn.Checkpoints`.

    It comes from `training` or `load`; the constructor is not public.
    """

    _kind = "training program"

    def startup(self, seed: int = 0) -> TrainState:
        """The state that `fit` starts from with this `seed`. `opt_state` is plain containers."""
        if check_int("seed", seed, 0) >= 2**31:
            raise ArgumentError(f"seed must be below 2**31; got {seed}")
        return TrainState(**self._functions["startup"]({"seed": np.int32(seed)}))

    def main(self, state: TrainState, batch: Tree) -> Any:
        """Take a step on a batch of any size, and return `(state, metrics)`.

        A program without an optimizer returns what `compute_gradients` does instead:
        `(grads, state, metrics)`.
        """
        if not dataclasses.is_dataclass(state):
            raise ArgumentError("main needs a TrainState: run startup, and restore into that")
        result = self._functions["main"]({"state": state, "batch": batch})
        state = refill(state, flatten(result["state"]))
        if "grads" in result:
            return result["grads"], state, result["metrics"]
        return state, result["metrics"]


def training(
    model: Module,
    objective: Objective,
    optimizer: optax.GradientTransformation | None,
    batch: Tree,
    *,
    wrt: Selector | None = None,
    reduction: Reduction = "mean",
    free_axes: FreeAxes | None = None,
) -> TrainingProgram:
    """Export initialization and `make_step` for cpu, cuda and tpu, with a free batch size.

    `batch` is an example, in which the first axis of every array is the batch. It raises if the
    program's metrics on it differ from those of `make_step`. A Tally comes as its value for the
    one batch. `free_axes` is as in `inference`, where an input's name is its path in the batch.

    >>> batch = jnp.ones((4, 13)), jnp.ones(4)
    >>> objective = fnn.supervised(fnn.losses.squared_error)
    >>> program = fnn.export.training(fnn.nn.Linear(13, 1), objective, optax.sgd(0.1), batch)
    >>> state, metrics = program.main(program.startup(0), batch)
    >>> state
    TrainState(step=1, 14 parameters, 0 buffer values)
    """

    def startup(arguments: Tree) -> TrainState:
        key = jax.random.key(arguments["seed"])
        return TrainState.create(model, optimizer or optax.identity(), key)

    def main(arguments: Tree) -> dict[str, Any]:
        state, batch = arguments["state"], arguments["batch"]
        if optimizer is None:
            result = compute_gradients(model, objective, state, batch, wrt=wrt, reduction=reduction)
            return _finished(dict(zip(("grads", "state", "metrics"), result, strict=True)))
        step = make_step(model, objective, optimizer, wrt=wrt, reduction=reduction)
        return _finished(dict(zip(("state", "metrics"), step(state, batch), strict=True)))

    seed = {"seed": np.int32(0)}
    arguments = {"state": jax.eval_shape(startup, seed), "batch": batch}
    axes = Axes.of(arguments, {join("batch", path): path for path in flatten(batch)}, free_axes)
    step, axes = Function.lower_freely(main, arguments, axes, "step")
    # An update is no measure of a difference: Adam makes a whole step of rounding noise.
    given = {"state": jax.jit(startup)(seed), "batch": batch}
    step.check(main, given, axes, True, lambda path: path.startswith("metrics/"))
    return TrainingProgram({"startup": Function.lower(startup, seed, "startup"), "main": step}, {})


def _finished(result: dict[str, Any]) -> dict[str, Any]:
    metrics = result["metrics"].items()
    values = {name: x.finish(x.sums) if isinstance(x, Tally) else x for name, x in metrics}
    return result | {"metrics": values}
