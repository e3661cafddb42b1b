"""`fit`: the loop over the step of `make_step`."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
import optax

from fnn.core.errors import ArgumentError
from fnn.core.module import Module
from fnn.core.paths import Selector
from fnn.files import PathLike
from fnn.optim.plateaus import sees_minibatches
from fnn.optim.rates import hyperparameters
from fnn.parallel.placement import Placement, check_placement
from fnn.store.checkpoints import Checkpoints
from fnn.train.loop.driver import Loop
from fnn.train.loop.evaluation import Evaluator, Validator
from fnn.train.loop.plan import Job, Plan, refuse_generator
from fnn.train.reporting.callbacks import Callback
from fnn.train.reporting.history import History
from fnn.train.step import programs
from fnn.train.step.diagnosis import explain
from fnn.train.step.gradients import Gate, Gradient, Reduction
from fnn.train.step.objectives import Objective
from fnn.train.step.state import TrainState, initial_slots
from fnn.train.step.updates import take_step


def fit(
    model: Module,
    objective: Objective,
    optimizer: optax.GradientTransformation,
    data: Iterable[Any],
    *,
    epochs: int | None = None,
    max_steps: int | None = None,
    validation: Iterable[Any] | None = None,
    validate_every: int | None = None,
    state: TrainState | None = None,
    seed: int = 0,
    progress: bool = True,
    callbacks: Sequence[Callback] = (),
    checkpoints: Checkpoints | PathLike | None = None,
    checkpoint_every: int | None = None,
    wrt: Selector | None = None,
    reduction: Reduction = "mean",
    microbatches: int = 1,
    gate: Gate = "none",
    placement: Placement | None = None,
    donate: bool = False,
    report_norms: bool | Selector = False,
) -> tuple[TrainState, History]:
    """Train a model, with optional validation, callbacks and checkpoints.

    Each step computes the gradient of the objective's loss on one batch, and applies the optimizer,
    as the step of `fnn.make_step` does. The steps are compiled for you. The model, the objective
    and the optimizer are read anew at each call of `fit`, so changes to them take effect.

    The run is recorded in a history, which gets a *row* of metrics after each epoch, or every
    `validate_every` steps. Any exception that ends the run carries the last good state as `.state`,
    and the rows so far as `.history`.

    Args:
        model: The plain model, as it was constructed.
        objective: A function `objective(model, batch)` that returns a dict with a `"loss"` and any
            metrics, each of which is averaged. It gets the bound model, which can be called
            directly, as in `model(x)`. `fnn.supervised` makes one from a loss function.
        optimizer: An optax optimizer, such as `optax.adam(1e-3)`.
        data: Any iterable of batches. `fnn.data.Batches` is the fastest, since many of its steps
            run in one call to the device.
        epochs: The number of whole passes over `data`, counted from `state`. The default is one, or
            no limit if `max_steps` is given.
        max_steps: The most steps to take, counted from `state`. If an earlier call returned
            `state`, the steps go on with the batches that would have come next in that call.
        validation: Batches to evaluate for each row. Their metrics get the prefix `val_`.
        validate_every: Add a row at each multiple of this many steps, instead of after each epoch.
            It applies without `validation` too.
        state: The state to start from, which stays usable unless `donate` is set. To start from
            given parameters, make one with `fnn.TrainState.create`. By default, it is a fresh one.
        seed: Determines the fresh state's parameters and its random numbers, such as dropout masks.
            It is ignored if `state` is given, and does not affect the order of the data.
        progress: Show the rows, the speed and the time left.
        callbacks: Functions that are called with an `fnn.Run` after each row. Wrap one in
            `fnn.Every` to have it called by steps instead.
        checkpoints: A folder or an `fnn.Checkpoints`. The run is saved there after each row, and
            when it stops or fails. If the folder has a checkpoint already, the run resumes from it,
            bit for bit. The folder keeps as many checkpoints as it was last told to, or else five.
        checkpoint_every: Save at each multiple of this many steps, instead of after each row. With
            `keep_best`, the run is saved after each row as well.
        wrt: Train only the parameters that this glob, or list of globs, picks, as in `fnn.select`.
        reduction: Whether the gradient is that of the `"mean"` or of the `"sum"` of the loss's
            elements. The history holds means in both cases.
        microbatches: Accumulate each gradient over this many parts of the batch, to save memory.
            BatchNorm, or a contrastive loss, then sees each part on its own.
        gate: Have the compiler finish the gradients of each layer (`"layer"`), or all of them
            (`"graph"`), before it uses any. This orders the work and changes no value.
        placement: The devices to train on, from `fnn.parallel`. In a cluster, every process makes
            the same call, with the same data.
        donate: Let each step reuse the memory of the state before it, so that one copy is held
            instead of two. `state`, and each `run.state` in a callback, then cannot be used after
            the next step, and a run that diverges falls back on its last checkpoint.
        report_norms: If True, add `grad_norm`, `update_norm` and `param_norm` to the history, as
            `fnn.make_step` defines them. A selector also adds them for each layer that it picks.

    Returns:
        `(state, history)`. The state is the last one, and has the trained `params` and `buffers`.
        The history's training metrics are means over the steps since the row before.

    Raises:
        Diverged: A step gave NaN or infinity.
        Interrupted: Ctrl-C or SIGTERM arrived.
        ArgumentError: An option is invalid, the objective returns no `"loss"`, `data` is empty or
            is a generator that would be needed twice, or the checkpoint was saved with other data
            settings.
        TreeError: `state`, or the checkpoint to resume from, does not fit the model.
        FileError: The checkpoints cannot be read or written, or another process is saving there.

    >>> x = jnp.linspace(-1, 1, 64)[:, None]
    >>> data = fnn.data.Batches((x, 3 * x + 1), 16, shuffle=True)
    >>> objective = fnn.supervised(fnn.losses.squared_error)
    >>> state, history = fnn.fit(
    ...     fnn.nn.Linear(1, 1), objective, optax.sgd(0.3), data, epochs=20, progress=False
    ... )
    >>> round(state.params["weight"].item(), 3), len(history)
    (3.0, 20)
    """
    check_placement(placement)
    programs.load_extensions()
    gradient = Gradient(model, objective, wrt, reduction, microbatches, gate, placement)
    plan = Plan(data, epochs, max_steps, validate_every, callbacks)
    if not isinstance(state, TrainState | None):
        raise ArgumentError("state must be a TrainState; see TrainState.create(..., params=params)")
    job = Job(
        step=functools.partial(take_step, gradient, optimizer, report_norms),
        validation=None if validation is None else _validator(gradient, validation, plan),
        placement=placement,
        donate=donate,
        is_loss=lambda name: name == "loss",
        explain=functools.partial(explain, dataclasses.replace(gradient, placement=None)),
        hyperparameters=functools.partial(_own_hyperparameters, model, optimizer),
        seed=int(seed) if state is None else None,
    )
    if state is None:
        if not -(2**31) <= int(seed) < 2**32 and jax.dtypes.canonicalize_dtype(int) == np.int32:
            warnings.warn(f"JAX keeps 32 bits of a seed, so {seed} is {seed % 2**32}", stacklevel=2)
        state = TrainState.create(model, optimizer, jax.random.key(seed), placement=placement)
    if validation is not None and sees_minibatches(state):
        warnings.warn(
            "this reduce_on_plateau follows the loss of each minibatch. To have it follow the "
            "validation, wrap it in fnn.optim.on_validation.",
            stacklevel=2,
        )
    loop = Loop(job, plan, state, data, checkpoints, checkpoint_every)
    del state  # or its memory would be held until the end
    return loop.run(progress)


def _validator(gradient: Gradient, data: Iterable[Any], plan: Plan) -> Validator:
    if plan.has_many_rows:
        refuse_generator(data)
    model, objective, placement = gradient.model, gradient.objective, gradient.placement
    watching = bool(plan.callbacks)
    return Validator(
        Evaluator(model, objective, data, "validation", placement, watching=watching), data
    )


def _own_hyperparameters(
    model: Module, optimizer: optax.GradientTransformation, state: TrainState
) -> dict[str, Any]:
    """The injected values that `optimizer` was made with, whatever `state` now holds."""

    def initial(state: TrainState) -> dict[str, Any]:
        slots = initial_slots(model, optimizer, state.params)
        return hyperparameters(state.replace(opt_state=slots))

    found = programs.run_once(initial, state) if hyperparameters(state) else {}
    return {path: np.asarray(value).tolist() for path, value in found.items()}
