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
    norms: bool | Selector = False,
) -> tuple[TrainState, History]:
    """Train with the step of `make_step`, and return the last state and the history.

    Args:
        model, objective, optimizer: As for `make_step`. They are read anew at each call.
        data: Any iterable of batches. `fnn.data.Batches` is the fastest, since many of its steps
            run in one dispatch.
        epochs: Whole passes over `data`, counted from `state`. One, unless `max_steps` is given.
        max_steps: A budget of steps, counted from `state`. They take the batches that would have
            come next in the call that gave `state`.
        validation: Batches to evaluate on for each row of the history.
        validate_every: Have a row at each multiple of so many steps, instead of after each epoch.
        state: Where to start; it stays usable. By default, a fresh state from `seed`.
        progress: Show the rows, the rate and the time left.
        callbacks: Functions of the `Run`, called after each row. See also `Every`.
        checkpoints: Saved after each row, or else every `checkpoint_every` steps, and on stopping
            or failing. If the folder has a checkpoint, the run goes on from there, bit for bit.
            The folder keeps what it was last told to, or else the last five.
        wrt, reduction, microbatches, gate: See `compute_gradients`. The history holds means.
        placement: The devices to train on, from `fnn.parallel`. In a cluster, every process makes
            the same call, with the same data.
        donate: Hold one copy of the state instead of two. `state`, and each `run.state`, is then
            used up by the next step, and a NaN falls back on the last checkpoint.
        norms: Add the norms of gradients, updates and parameters to the history: overall if True,
            and also for each layer that a selector picks. See `make_step`.

    Raises:
        Diverged: A step gave NaN or infinity.
        Interrupted: Ctrl-C or SIGTERM arrived. These, and any other exception from the run, carry
            the last good `.state` and the `.history`.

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
        step=functools.partial(take_step, gradient, optimizer, norms),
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
