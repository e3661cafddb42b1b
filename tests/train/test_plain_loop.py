"""`fit` and `iterate` against a plain for loop, over drawn runs. FNN_DRAWS=500 is the long form."""

import dataclasses
import functools
import itertools
import os
import random
import signal
import types

import jax
import numpy as np
import optax
import pytest

import fnn
from fnn import nn
from fnn.data import Batches
from fnn.store import container
from tests.support import CLASSIFICATION, KEY, assert_close, assert_identical, blobs

MODELS = {
    "linear": nn.Linear(4, 3),
    "stateful": nn.Sequential(norm=nn.BatchNorm(4), drop=nn.Dropout(0.25), out=nn.Linear(4, 3)),
}
OPTIMIZER = optax.inject_hyperparams(optax.sgd)(learning_rate=0.1, momentum=0.5)
ARRAYS, HELD_OUT = blobs(20), [blobs(6)]
FAULTS = "budget", "stop", "signal", "loader", "callback", "validation", "disk"
# These go on from the very end of a pass of unknown length, with early stopping.
RARE = 74, 361, 459


def epoch(size, number):
    return [*Batches(ARRAYS, size, shuffle=True, seed=5).epoch(number)]


class Failure(Exception):
    pass


class Trap:
    """Fails once at `place`, after the run has passed `step`."""

    place, step, now = None, 0, 0

    def spring(self, place):
        if place == self.place and self.now >= self.step:
            self.place = None
            raise Failure


class Repeating:
    """Gives one order again and again, and has neither a length nor a state."""

    def __init__(self, size, trap):
        self.size, self.trap = size, trap

    def __iter__(self):
        for batch in epoch(self.size, 0):
            self.trap.spring("loader")
            yield batch


class Measured(Repeating):
    def __len__(self):
        return len(epoch(self.size, 0))


class Stateful(Measured):
    place = {0: (0, 0)}  # noqa: RUF012

    def __iter__(self):
        number, done = self.place[0]
        for batch in epoch(self.size, number)[done:]:
            self.trap.spring("loader")
            self.place = {0: (number, done := done + 1)}
            yield batch
        self.place = {0: (number + 1, 0)}

    def get_state(self):
        return self.place

    def set_state(self, state):
        self.place = state


class Reversing(Batches):
    def __iter__(self):
        for batch in [*super().__iter__()][::-1]:
            self.trap.spring("loader")
            yield batch


def reversing(size, trap):
    data = Reversing(ARRAYS, size, shuffle=True, seed=5)
    data.trap = trap
    return data


def endless(size, trap, skipped=0):
    batches = (batch for number in itertools.count() for batch in epoch(size, number))
    for batch in itertools.islice(batches, skipped, None):
        trap.spring("loader")
        yield batch


# How to make each source, and the batches of its pass of a given number.
SOURCES = {
    "batches": (lambda size, _: Batches(ARRAYS, size, shuffle=True, seed=5), epoch),
    "subclass": (reversing, lambda size, number: epoch(size, number)[::-1]),
    "list": (lambda size, _: epoch(size, 0), lambda size, _: epoch(size, 0)),
    "measured": (Measured, lambda size, _: epoch(size, 0)),
    "repeating": (Repeating, lambda size, _: epoch(size, 0)),
    "stateful": (Stateful, epoch),
    "endless": (endless, lambda size, _: endless(size, Trap())),
}


def draw(seed):
    rng = random.Random(seed)
    calls = [rng.randint(1, 11) for _ in range(rng.randint(1, 3))]
    return types.SimpleNamespace(
        loop=["fit", "iterate"][seed % 2],
        source=[*SOURCES][seed % len(SOURCES)],
        model=rng.choice([*MODELS]),
        size=rng.choice([4, 8]),
        microbatches=rng.choice([1, 1, 2]),
        validated=rng.random() < 0.7,
        validate_every=rng.choice([None, None, 1, 2, 3, 5]),
        checkpoint_every=rng.choice([None, 1, 2, 4]),
        period=rng.choice([None, 1, 3, 4]),
        decaying=rng.random() < 0.6,
        patience=rng.choice([None, None, 1, 2]),
        donate=rng.random() < 0.3,
        calls=calls,
        faults=[
            sorted((rng.randint(1, steps), rng.choice(FAULTS)) for _ in range(rng.randint(0, 3)))
            for steps in calls
        ],
    )


@functools.cache
def compiled(model, microbatches):
    def measure(state, x, y):
        logits = fnn.predict(MODELS[model], state.params, state.buffers, x)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, y)
        return {"loss": losses.mean(), "accuracy": (logits.argmax(1) == y).mean()}

    step = fnn.make_step(MODELS[model], CLASSIFICATION, OPTIMIZER, microbatches=microbatches)
    return jax.jit(step), jax.jit(measure)


def rate(state):
    return np.float32(state.opt_state.hyperparams["learning_rate"])


def scaled_rate(state, factor):
    return state.replace(
        opt_state=fnn.optim.set_learning_rate(state.opt_state, rate(state) * factor)
    )


@dataclasses.dataclass
class Books:
    """What the plain loop keeps during one call."""

    history: list = dataclasses.field(default_factory=list)
    taken: list = dataclasses.field(default_factory=list)
    epoch: int = 1
    best: float = np.inf
    waited: int = 0


def plain_loop(run):
    """The state and the history after each call."""
    step, measure = compiled(run.model, run.microbatches)
    state, books = fnn.TrainState.create(MODELS[run.model], OPTIMIZER, KEY), Books()
    ends = [*itertools.accumulate(run.calls)]

    def add_row():
        row = {"epoch": books.epoch, "step": int(state.step)}
        sizes, metrics = zip(*books.taken, strict=True)
        row |= {k: np.average([m[k] for m in metrics], weights=sizes) for k in metrics[0]}
        if run.validated:
            row |= {f"val_{k}": float(v) for k, v in measure(state, *HELD_OUT[0]).items()}
        books.history.append(row | {"learning_rate": float(rate(state))})
        books.taken.clear()

    def after_row():
        loss = books.history[-1]["val_loss" if run.validated else "loss"]
        improved = loss < books.best - 0.02
        books.best, books.waited = (loss, 0) if improved else (books.best, books.waited + 1)
        return scaled_rate(state, 1 - 0.1 / len(books.history)) if run.decaying else state

    for number in itertools.count():
        batches = SOURCES[run.source][1](run.size, number)
        for i, batch in enumerate(batches, 1):
            state, metrics = step(state, batch)
            books.taken.append((len(batch[1]), metrics))
            at, last = int(state.step), isinstance(batches, list) and i == len(batches)
            if by_steps := run.validate_every and at % run.validate_every == 0:
                add_row()
            if run.period and at % run.period == 0:
                state = scaled_rate(state, 1.05)
            # Without a length, the end of a pass only shows when the next batch is asked for.
            seen_to_end = last and not (run.source == "repeating" and at in ends)
            if seen_to_end and not run.validate_every:
                add_row()
            if by_steps or (seen_to_end and not run.validate_every):
                state = after_row()
            stopped = run.patience and books.waited >= run.patience
            if stopped or at in ends:
                if books.taken:
                    add_row()
                yield state, books.history
                if stopped or at == ends[-1]:
                    return
                books = Books()
            elif last:
                books.epoch += 1


def decay(run):
    run.memory["rows"] = run.memory.get("rows", 0) + 1
    run.state = scaled_rate(run.state, 1 - 0.1 / run.memory["rows"])


def nudge(run):
    run.state = scaled_rate(run.state, 1.05)


def call(run, state, data, steps, trap, **options):
    def watch(run):
        trap.now = run.step
        if run.step == trap.step and trap.place == "stop":
            run.stop()
        if run.step == trap.step and trap.place == "signal":
            signal.raise_signal(signal.SIGTERM)

    class HeldOut:
        def __iter__(self):
            trap.spring("validation")
            return iter(HELD_OUT)

    def validate(state):
        return compiled(run.model, run.microbatches)[1](state, *next(iter(HeldOut())))

    callbacks = [
        *[fnn.Every(trap.step or 1, watch)] * bool(trap.place),
        *[fnn.Every(run.period or 1, nudge)] * bool(run.period),
        *[decay] * run.decaying,
        lambda run: trap.spring("callback"),
    ]
    if run.patience:
        metric = "val_loss" if run.validated else "loss"
        callbacks.append(fnn.EarlyStopping(metric, patience=run.patience, min_delta=0.02))
    options |= {"max_steps": steps, "validate_every": run.validate_every, "callbacks": callbacks}
    options |= {"progress": False, "donate": run.donate}
    model = MODELS[run.model]
    if run.loop == "iterate":
        step = fnn.make_step(model, CLASSIFICATION, OPTIMIZER, microbatches=run.microbatches)
        return fnn.iterate(
            step, state, data, validate=validate if run.validated else None, **options
        )
    options |= {
        "microbatches": run.microbatches,
        "validation": HeldOut() if run.validated else None,
    }
    return fnn.fit(model, CLASSIFICATION, OPTIMIZER, data, state=state, **options)


def broken_calls(run, folder, monkeypatch):
    """The results of the calls, each of which stops, fails and resumes as drawn."""
    trap, write = Trap(), container.write
    monkeypatch.setattr(container, "write", lambda *a: trap.spring("disk") or write(*a))
    state = fnn.TrainState.create(MODELS[run.model], OPTIMIZER, KEY)
    data = SOURCES[run.source][0](run.size, trap)
    for number, (steps, faults) in enumerate(zip(run.calls, run.faults, strict=True)):
        first, options = int(state.step), {}
        if faults:
            options = {
                "checkpoints": folder / str(number),
                "checkpoint_every": run.checkpoint_every,
            }
        for at, place in faults:
            trap.place, trap.step, trap.now = place, first + at, 0
            # Donation would use up the state that the next attempt is given again.
            lender = types.SimpleNamespace(**vars(run) | {"donate": False})
            try:
                call(lender, state, data, at if place == "budget" else steps, trap, **options)
            except (Failure, fnn.Interrupted) as error:
                saved = fnn.Checkpoints(options["checkpoints"]).restore(error.state)
                assert_identical(saved, error.state)
                assert error.state.step >= first + at
            if run.source == "endless":
                data = endless(run.size, trap, first)
        trap.place = None
        state, history = call(run, state, data, steps, trap, **options)
        yield state, history
        if run.source == "endless" and faults:  # a finished run does not read up to its end
            data = endless(run.size, trap, int(state.step))


@pytest.mark.filterwarnings("ignore:going on by skipping", "ignore:the checkpoint at step")
@pytest.mark.parametrize("seed", sorted({*range(int(os.environ.get("FNN_DRAWS", "28"))), *RARE}))
@pytest.mark.thorough
def test_a_run_equals_a_plain_loop_however_it_is_split_and_broken(seed, tmp_path, monkeypatch):
    run = draw(seed)
    results = zip(plain_loop(run), broken_calls(run, tmp_path, monkeypatch), strict=False)
    for (plain, rows), (state, history) in results:
        assert state.step == plain.step, run
        assert [*history] == [pytest.approx(row, rel=1e-4) for row in rows], run
        assert_close((state.params, state.buffers), (plain.params, plain.buffers), 1e-4)
        assert_close(state.opt_state, plain.opt_state, 1e-3)
