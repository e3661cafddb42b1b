"""`fit`: the training loop."""

import contextlib
import functools
import math
import signal
import warnings
from collections.abc import Generator, Iterable, Sequence
from typing import Any

import jax
import optax

from fnn.core.errors import ArgumentError, check_int
from fnn.core.files import PathLike
from fnn.core.module import Module
from fnn.core.paths import Selector
from fnn.optim.rates import get_learning_rate
from fnn.parallel.group import reporting_losses
from fnn.parallel.placement import Placement, check_placement, group_of
from fnn.store.checkpoints import Checkpoints, reopen
from fnn.train import divergence, loaders
from fnn.train.callbacks import Callback, EarlyStopping, Every
from fnn.train.engine import Engine
from fnn.train.evaluation import Evaluator
from fnn.train.feed import Feed
from fnn.train.history import History
from fnn.train.objectives import Objective
from fnn.train.progress import Progress
from fnn.train.run import Interrupted, Run
from fnn.train.saving import Saver
from fnn.train.signals import Signals
from fnn.train.state import TrainState
from fnn.train.step import Gate, Gradient, Reduction, take_step


def fit(
    model: Module,
    objective: Objective,
    optimizer: optax.GradientTransformation,
    data: Iterable[Any],
    *,
    epochs: int | None = None,
    max_steps: int | None = None,
    validation: Iterable[Any] | None = None,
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
) -> tuple[TrainState, History]:
    """Train with the step of `make_step`, and return the last state and the history.

    Args:
        data: Any iterable of batches. `fnn.data.Batches` is the fastest, since many of its steps
            run in one dispatch.
        epochs: Passes over `data`, counted from `state`. One, unless `max_steps` is given.
        max_steps: A budget of steps, counted from `state`.
        validation: Batches to evaluate on after each epoch.
        state: Where to start; it stays usable. By default, a fresh state from `seed`.
        callbacks: Functions of the `Run`, called after each epoch. See also `Every`.
        checkpoints: Saved after each epoch, or else every `checkpoint_every` steps, and on
            stopping. If the folder has a checkpoint, the run goes on from there, bit for bit.
            Given as a path, the folder keeps what it was last told to, or else the last five.
        wrt, reduction, microbatches, gate: See `compute_gradients`. The history holds means.
        placement: The devices to train on, from `fnn.parallel`. In a cluster, every process makes
            the same call, with the same data.

    Raises:
        Diverged: A step gave NaN or infinity.
        Interrupted: Ctrl-C or SIGTERM arrived. Both carry `.state` and `.history`.

    >>> x = jnp.linspace(-1, 1, 64)[:, None]
    >>> data = fnn.data.Batches((x, 3 * x + 1), 16, shuffle=True)
    >>> objective = fnn.supervised(fnn.losses.squared_error)
    >>> state, history = fnn.fit(
    ...     fnn.nn.Linear(1, 1), objective, optax.sgd(0.3), data, epochs=20, progress=False
    ... )
    >>> round(state.params["weight"].item(), 3), len(history)
    (3.0, 20)
    """
    group = group_of(check_placement(placement))
    gradient = Gradient.of(model, objective, wrt, reduction, microbatches, gate, placement)
    budgets = _budgets(epochs, max_steps, data, validation)
    if checkpoints is not None and not isinstance(checkpoints, Checkpoints):
        checkpoints = reopen(checkpoints)
    if state is None:
        state = TrainState.create(model, optimizer, jax.random.key(seed), placement=placement)
    elif not isinstance(state, TrainState):
        raise ArgumentError("state must be a TrainState; see TrainState.create(..., params=params)")
    elif placement:
        state = placement.put(state)

    loop = _Loop(gradient, optimizer, data, Run(state), budgets, callbacks, checkpoints is not None)
    if validation is not None:
        loop.validate = Evaluator(model, objective, validation, "validation", placement)
    with (
        contextlib.closing(Saver(checkpoints, checkpoint_every, data)) as saver,
        Signals(group) as signals,
        reporting_losses(),
    ):
        resumed = saver.resume(loop.run)
        try:
            with Progress(progress and group.index == 0, loop.total_steps()) as shown:
                history = loop.train(saver, signals, shown, resumed)
        except KeyboardInterrupt:
            if not signals.agreed:  # the other processes could not join in a save
                raise
            saver.save(loop.run)
            saved = "" if checkpoints is None else f" and saved in {checkpoints.directory}"
            interrupted = Interrupted(f"stopped at step {loop.run.step}{saved}", loop.run)
            interrupted.signal = signals.received or signal.SIGINT
            raise interrupted from None
    return loop.run.state, history


class _Loop:
    def __init__(
        self,
        gradient: Gradient,
        optimizer: optax.GradientTransformation,
        data: Iterable[Any],
        run: Run,
        budgets: tuple[float, float],
        callbacks: Sequence[Callback],
        saving: bool,
    ) -> None:
        self.gradient, self.run, (self.epochs, self.steps) = gradient, run, budgets
        self.engine = _engine(gradient, optimizer)
        self.feed = Feed(self.engine, data, "data", marking=saving)
        self.length = loaders.length(data)
        self.validate: Evaluator | None = None
        callbacks = tuple(callbacks)
        self.periodic = [c for c in callbacks if isinstance(c, Every)]
        self.after_epoch = [c for c in callbacks if not isinstance(c, Every)]

    def train(self, saver: Saver, signals: Signals, progress: Progress, resumed: bool) -> History:
        run, saved = self.run, self.run._bookmark
        if resumed:
            self.announce_resume(progress)
        while self.has_work():
            # A run that starts from a trained state goes on with new shuffles.
            earlier_epochs = -(-run._first_step // self.length) if self.length else 0
            self.feed.start(earlier_epochs + len(run.history), run._position, saved)
            saved = None
            if not self.pass_over_data(saver, signals, progress):
                break
            run._end_epoch(self.row(), self.feed.bookmark())
            progress.show_epoch(run.history[-1])
            self.call(self.after_epoch)
            saver.after_epoch(run)
        saver.save(run)
        signals.check()
        # The row of an unfinished epoch is not saved, since a later run may finish that epoch.
        return History([*run.history, self.row()]) if run._position else run.history

    def pass_over_data(self, saver: Saver, signals: Signals, progress: Progress) -> bool:
        """Train to the end of the epoch, and return whether it got there."""
        run = self.run
        periods = [n for n in (saver.every, *(c.steps for c in self.periodic)) if n]
        while not (0 < run._position == self.length and self.feed.is_drained()):
            signals.check()
            limit = min([self.steps_left(), *(n - run.step % n for n in periods)])
            if limit <= 0 or run._stopped:
                return False
            if not (stretch := self.feed.advance((), run.state, limit)):
                break
            divergence.check(run, stretch, self.engine, self.gradient)
            run._advance(stretch)
            progress.show_steps(run)
            self.call([c for c in self.periodic if run.step % c.steps == 0])
            if saver.every and run.step % saver.every == 0 and run._position != self.length:
                saver.save(run)
        return True

    def call(self, callbacks: Sequence[Callback]) -> None:
        """Run callbacks. What they do to the run in one process holds in all."""
        run, before, placement = self.run, self.run.state, self.gradient.placement
        for callback in callbacks:
            callback(run)
        if callbacks and placement:
            outcomes = group_of(placement).gather([run._stopped, run.state is not before])
            run._stopped, changed = map(any, zip(*outcomes, strict=True))
            run.state = placement.put(run.state) if changed else before

    def row(self) -> dict[str, float]:
        run = self.run
        row = {"epoch": len(run.history) + 1, "step": run.step, **run.metrics}
        if self.validate:
            measured = self.validate(run.state.params, run.state.buffers)
            row |= {f"val_{name}": value for name, value in measured.items()}
        if (rate := get_learning_rate(run.state.opt_state)) is not None:
            row["learning_rate"] = float(rate)
        return row

    def announce_resume(self, progress: Progress) -> None:
        for callback in self.after_epoch:
            if isinstance(callback, EarlyStopping) and not self.run._position:
                callback(self.run)
        if self.has_work():
            progress.say(f"resuming at step {self.run.step}")
        else:
            message = f"the checkpoint at step {self.run.step} ends this run; nothing was trained"
            warnings.warn(message, stacklevel=4)

    def has_work(self) -> bool:
        run = self.run
        unfinished = self.steps_left() > 0 or run._position == self.length
        return len(run.history) < self.epochs and unfinished and not run._stopped

    def steps_left(self) -> float:
        return self.steps - (self.run.step - self.run._first_step)

    def total_steps(self) -> int | None:
        total = min(self.steps, self.epochs * (self.length or math.inf) if self.epochs else 0)
        return None if math.isinf(total) else int(total)


def _budgets(epochs: int | None, steps: int | None, *datasets: object) -> tuple[float, float]:
    if epochs is None:
        return (1, math.inf) if steps is None else (math.inf, check_int("max_steps", steps, 0))
    if check_int("epochs", epochs, 0) > 1 and any(isinstance(d, Generator) for d in datasets):
        raise ArgumentError(
            "a generator is used up after one epoch; give a list, or an object that can be "
            "iterated again"
        )
    return epochs, math.inf if steps is None else check_int("max_steps", steps, 0)


@functools.lru_cache(maxsize=16)
def _engine(gradient: Gradient, optimizer: optax.GradientTransformation) -> Engine:
    return Engine(
        lambda _, state, batch: take_step(gradient, optimizer, state, batch), gradient.placement
    )
