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
    """A model's initialization and training step, which run without the model's code.

    `startup` makes the first state, and `main` takes one step. The program holds no weights, so
    save and restore the state with `fnn.Checkpoints`.

    It comes from `training` or `load`; the constructor is not public.

    Attributes:
        metadata: A dict for values of your own, which `save` writes and `load` restores.

    >>> batch = jnp.ones((4, 13)), jnp.ones(4)
    >>> objective = fnn.supervised(fnn.losses.squared_error)
    >>> program = fnn.export.training(fnn.nn.Linear(13, 1), objective, optax.sgd(0.1), batch)
    >>> state = program.startup(seed=0)
    >>> for _ in range(3):
    ...     state, metrics = program.main(state, batch)
    >>> int(state.step), list(metrics)
    (3, ['loss'])
    """

    _kind = "training program"

    def startup(self, seed: int = 0) -> TrainState:
        """Initialize the model and the optimizer.

        Args:
            seed: The result is the state that `fnn.fit` starts from with the same seed.

        Returns:
            The state at step 0. Its `opt_state` is made of plain dicts and tuples instead of
            optax's classes.

        Raises:
            ArgumentError: `seed` is not an integer from 0 to `2**31 - 1`.
            FileError: This version of JAX, or this platform, cannot run the program.
        """
        if check_int("seed", seed, 0) >= 2**31:
            raise ArgumentError(f"seed must be below 2**31; got {seed}")
        return TrainState(**self._functions["startup"]({"seed": np.int32(seed)}))

    def main(self, state: TrainState, batch: Tree) -> Any:
        """Take one training step.

        Args:
            state: The state from `startup`, from an earlier step, or restored from a checkpoint. It
                is not modified.
            batch: Arrays like the export's example batch. Only the free axes may differ in size.

        Returns:
            `(state, metrics)`: the next state, and a dict of the objective's metrics on the batch.
            A program that has no optimizer returns `(grads, state, metrics)` instead, as
            `fnn.compute_gradients` does.

        Raises:
            ArgumentError: `state` is not a `TrainState`.
            TreeError: An array is missing or extra, or has the wrong type or fixed size.
            ShapeError: An array lacks its batch axis, or a free axis has a size that the program
                does not take.
            FileError: This version of JAX, or this platform, cannot run the program.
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
    """Export a model's initialization and training step, to run without the model's code.

    The step is that of `fnn.make_step`. The program runs in JAX on cpu, cuda and tpu, and takes any
    batch size. A metric that is normally totalled over many batches, an `fnn.metrics.Tally`, comes
    back as its value on the one batch.

    Args:
        model: The model to train. It needs no parameters yet, since the program initializes them.
        objective: A function `(model, batch)` that returns the loss and any metrics, as `fnn.fit`
            takes it.
        optimizer: An optax optimizer. With None, the step returns gradients and updates no
            parameter.
        batch: A typical batch. The first axis of every array is the batch axis.
        wrt: A glob over paths, or a list of them, that selects the parameters to train. By default
            all are trained.
        reduction: Whether the loss is the mean or the sum of its elements.
        free_axes: The other axes whose size may vary, each with a name. `{1: "time"}` frees axis 1
            of every array. `{"tokens": {1: "time"}}` frees it only in the array at that path in the
            batch, where a tuple's items are `"0"`, `"1"` and so on. A name like `"8*n"` allows only
            multiples of 8, and `{0: None}` fixes the batch size.

    Returns:
        A program with the methods `startup` and `main`, which you can `save`.

    Raises:
        ShapeError: The step does not work for every size of a free axis, or the program's metrics
            differ from those of `fnn.make_step`.
        ArgumentError: The batch's arrays share no first axis, or `wrt` or `free_axes` names
            something that is not there.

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
