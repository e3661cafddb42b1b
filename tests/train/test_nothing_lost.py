"""Nothing that a call is given is dropped, and nothing that it has finished is lost."""

import errno
import os
import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy

import fnn
from fnn.data import Batches
from tests.support import KEY
from tests.train.toys import ONES, add, climb, fit, iterate, line, weight

SGD = optax.sgd(1.0)


def injected(rate):
    return optax.inject_hyperparams(optax.sgd)(rate)


def at(value, optimizer=SGD):
    return fnn.TrainState.create(line(value), optimizer, KEY)


def test_the_runs_own_state_is_used_once_the_user_has_changed_it(tmp_path):
    def train(epochs, state):
        return fit(line(), climb, SGD, [ONES], epochs=epochs, state=state, checkpoints=tmp_path)[0]

    changed = train(3, train(2, at(0.0))).replace(params={"weight": np.full((1, 1), 50, "f4")})
    assert weight(train(4, changed)) == 51
    assert weight(train(5, changed)) == 52  # the same script again, as is the next
    assert weight(train(6, at(0.0))) == 53


def test_another_start_is_named_when_a_checkpoint_overrides_it(tmp_path):
    def train(epochs, folder, **options):
        options |= {"epochs": epochs, "checkpoints": tmp_path / folder}
        return weight(fit(line(), climb, SGD, [ONES], **options)[0])

    train(1, "state", state=at(1.0))
    with pytest.warns(UserWarning, match="state that was passed is not used.* in params/weight"):
        assert train(2, "state", state=at(2.0)) == 3
    assert train(3, "state") == 4
    train(1, "seed", seed=1)
    with pytest.warns(UserWarning, match="seed=0 is not used.* began with seed=1"):
        train(2, "seed")


@pytest.mark.parametrize("saved", [True, False])
@pytest.mark.parametrize("first", [1.0, 1])
def test_a_new_rate_is_used_and_the_same_one_leaves_a_callbacks_alone(saved, first, tmp_path):
    def halve(run):
        slots = fnn.optim.set_learning_rate(run.state.opt_state, run.metrics["learning_rate"] / 2)
        run.state = run.state.replace(opt_state=slots)

    state, rates = None, []
    for epochs, rate in enumerate([first, first, 8.0, 8.0], 1):
        options = {"epochs": epochs, "checkpoints": tmp_path} if saved else {"state": state}
        state, history = fit(line(), climb, injected(rate), [ONES], callbacks=[halve], **options)
        rates.append(history[-1]["learning_rate"])
    assert (rates, weight(state)) == ([1, 0.5, 8, 4], 13.5)


def test_a_rate_that_a_hand_written_checkpoint_overrides_is_named(tmp_path):
    with fnn.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(fit(line(), climb, injected(1.0), [ONES])[0])
    with pytest.warns(UserWarning, match="learning_rate is 0.5, but the checkpoint's 1.0 is used"):
        fit(line(), climb, injected(0.5), [ONES], epochs=2, checkpoints=tmp_path)


@pytest.mark.parametrize("data", [Batches(ONES, 4), [ONES] * 2], ids=["resident", "streamed"])
def test_a_slot_that_starts_as_an_integer_is_not_truncated(data, tmp_path):
    def update(grads, total, params):
        return {"weight": -grads["weight"] * (total + 0.25)}, total + 0.25

    job = line(), climb, optax.GradientTransformation(lambda _: 0, update), data
    fit(*job, checkpoints=tmp_path)
    state, _ = fit(*job, epochs=2, checkpoints=tmp_path)
    assert (state.opt_state, weight(state)) == (1, 0.25 + 0.5 + 0.75 + 1)


class Unreadable(OSError):
    pass


def failing(count):
    yield from [ONES] * count
    raise Unreadable


def failing_callback(run):
    run.state.params["weight"] *= 0
    run.memory["spoilt"] = True
    raise Unreadable


@pytest.mark.parametrize(
    ("data", "options", "kind", "step"),
    [
        (failing(37), {}, Unreadable, 37),
        ([ONES] * 37 + [np.ones((8, 2))], {}, ValueError, 37),
        ([ONES] * 37 + [ONES * np.nan], {}, fnn.Diverged, 37),
        ([ONES] * 5, {"validation": failing(1)}, Unreadable, 5),
        ([ONES] * 5, {"callbacks": [failing_callback]}, Unreadable, 5),
        ([ONES] * 5, {"callbacks": [fnn.Every(3, lambda run: sys.exit(2))]}, SystemExit, 3),
        ([ONES] * 5, {"callbacks": [lambda run: setattr(run, "state", None)]}, ValueError, 5),
        ([ONES] * 5, {"callbacks": [lambda run: run.memory.update(a=object())]}, ValueError, 5),
        (iter([ONES] * 5), {"max_steps": 9}, ValueError, 5),
    ],
)
def test_any_error_keeps_its_type_and_the_last_good_state(data, options, kind, step, tmp_path):
    with pytest.raises(kind) as caught:
        fit(line(), climb, SGD, data, checkpoints=tmp_path, **options)
    saved = fnn.Checkpoints(tmp_path).restore(at(0.0))
    assert weight(caught.value.state) == weight(saved) == saved.step == step
    assert f"stopped at step {step} and saved" in caught.value.__notes__[-1]


def test_a_full_disk_leaves_the_state_on_the_error_and_the_last_checkpoint(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill(run):
        if run.step == 3:
            monkeypatch.setattr(safetensors.numpy, "save_file", full)

    with pytest.raises(OSError, match="No space left") as caught:
        fit(line(), climb, SGD, [ONES], epochs=9, callbacks=[fill], checkpoints=tmp_path)
    assert (weight(caught.value.state), len(caught.value.history)) == (3, 3)
    assert fnn.Checkpoints(tmp_path).steps() == [1, 2]


def test_an_errors_own_attributes_are_kept():
    def fail(run):
        raise type("Own", (RuntimeError,), {"state": "its own"})

    with pytest.raises(RuntimeError) as caught:
        iterate(add, 0.0, [ONES], callbacks=[fail])
    assert (caught.value.state, caught.value.fnn_state) == ("its own", 8)


class Loader:
    def __iter__(self):
        return iter([ONES])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"callbacks": [fnn.EarlyStopping("los")]}, "cannot stop on 'los'.*Did you mean 'loss'"),
        ({"callbacks": [fnn.Every(2, fnn.EarlyStopping())]}, "no validation"),
        ({"callbacks": [fnn.EarlyStopping("val_los")], "validation": [ONES]}, "mean 'val_loss'"),
        ({"callbacks": [fnn.EarlyStopping("val_l1")], "validation": Loader()}, "stop on 'val_l1'"),
        ({"keep_best": "val_loss"}, "cannot keep_best by 'val_loss'.*no validation"),
        ({"validation": [np.ones((8, 2))]}, "Linear"),
        ({"validation": []}, "validation has no batches"),
        ({"validation": failing(1), "validate_every": 2}, "used up"),
        ({"validate_every": 0}, "validate_every"),
        ({"callbacks": ["print"]}, "a callback is a function"),
        ({"callbacks": print}, "must be a list"),
    ],
)
def test_what_can_be_known_fails_before_the_first_step(options, message, tmp_path):
    options = {**options}
    checkpoints = fnn.Checkpoints(tmp_path, keep_best=options.pop("keep_best", None))
    with pytest.raises(ValueError, match=message) as caught:
        fit(line(), climb, SGD, [ONES] * 5, checkpoints=checkpoints, **options)
    assert not hasattr(caught.value, "state") or caught.value.state.step == 0
    assert checkpoints.steps() == []


def test_a_short_last_batch_that_cannot_run_fails_before_the_first_step():
    with pytest.raises(TypeError, match="reshape") as caught:
        iterate(lambda total, x: (total + x.reshape(3).sum(), {}), 0.0, Batches(ONES, 3))
    assert caught.value.state == 0


def test_a_callback_may_add_the_metric_that_another_stops_on():
    callbacks = [lambda run: run.metrics.update(mine=1.0), fnn.EarlyStopping("mine", patience=2)]
    with pytest.warns(UserWarning, match="Unless a callback adds it"):
        assert len(iterate(add, 0.0, [ONES], epochs=9, callbacks=callbacks)[1]) == 3


JOB = """
import multiprocessing, signal, sys, time, numpy as np, fnn
def load(i):
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL or sys.argv[1] == "torch"
    time.sleep(0.01)
    return np.ones(1, "f4")
class Rows:
    __len__, __getitem__ = lambda self: 20, lambda self, i: load(i)
class Pooled:
    def __iter__(self):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            yield from pool.imap(load, range(20))
if sys.argv[1] == "torch":
    import torch
    data = torch.utils.data.DataLoader(Rows(), num_workers=2)
else:
    data = Pooled()
announce = fnn.Every(65, lambda run: print(flush=True))
try:
    fnn.iterate(
        lambda total, x: (total + x.sum(), {}), 0.0, data, epochs=10**6, callbacks=[announce],
        checkpoints=sys.argv[2], checkpoint_every=10**6, progress=False,
    )
except fnn.Interrupted as error:
    print(int(error.state), error.signal, flush=True)
"""


@pytest.mark.parametrize("workers", [pytest.param("pool", marks=pytest.mark.slow), "torch"])
def test_sigterm_to_a_job_and_its_workers_saves(workers, tmp_path):
    if workers == "torch":
        pytest.importorskip("torch")
    command = [sys.executable, "-c", JOB, workers, tmp_path]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as job:
        try:
            assert job.stdout.readline() == "\n"  # three pools have been ended by then
            time.sleep(0.02)
            for _ in range(2):  # from a scheduler, and again from a launcher
                os.killpg(job.pid, signal.SIGTERM)
            total, number = map(int, next(filter(str.strip, job.stdout)).split())
        finally:
            os.killpg(job.pid, signal.SIGKILL)
    assert number == signal.SIGTERM
    assert fnn.Checkpoints(tmp_path).restore() == fnn.Checkpoints(tmp_path).latest() == total >= 65


def test_a_rate_that_a_restored_state_overrides_is_named():
    def sgd(rate):
        return optax.inject_hyperparams(optax.sgd)(rate)

    state = jax.device_get(fit(line(), climb, sgd(1.0), [ONES])[0])
    assert weight(fit(line(), climb, sgd(1.0), [ONES], state=state)[0]) == 2
    with pytest.warns(UserWarning, match="learning_rate of 0.5, but the state holds 1.0"):
        fit(line(), climb, sgd(0.5), [ONES], state=state)
    state = state.replace(opt_state=fnn.optim.set_learning_rate(state.opt_state, 0.25))
    assert weight(fit(line(), climb, sgd(0.5), [ONES], state=state)[0]) == 1.25


def test_donation_spares_a_state_that_no_step_uses(tmp_path):
    iterate(add, 0.0, [ONES], checkpoints=tmp_path)
    mine = jnp.float32(5)
    with pytest.raises(ValueError, match="length"):
        iterate(add, mine, [ONES] * 2, checkpoints=tmp_path, donate=True)
    with pytest.warns(UserWarning, match="not used"):
        iterate(add, mine, [ONES], epochs=2, checkpoints=tmp_path, donate=True)
    reset = [lambda run: setattr(run, "state", mine)]
    assert iterate(add, 0.0, [ONES], epochs=3, callbacks=reset, donate=True)[0] == mine == 5


def test_a_transposed_state_is_another_state(tmp_path):
    matrix = np.arange(4.0).reshape(2, 2)
    iterate(add, matrix, [ONES], checkpoints=tmp_path)
    with pytest.warns(UserWarning, match="not used"):
        iterate(add, matrix.T, [ONES], epochs=2, checkpoints=tmp_path)


def test_a_callback_may_add_an_array_under_a_similar_name(tmp_path):
    def note(run):
        run.metrics["loss2"] = jnp.float32(2)

    options = {"callbacks": [note, fnn.EarlyStopping("loss2", patience=2)], "epochs": 9}
    with pytest.warns(UserWarning, match="Unless a callback adds it"):
        history = iterate(add, 0.0, [ONES], checkpoints=tmp_path, **options)[1]
    assert history["loss2"] == [2, 2, 2]


def test_two_early_stoppings_of_one_metric_count_apart():
    def falling(level, _):
        return level - 1, {"loss": level}

    patient = fnn.Every(3, fnn.EarlyStopping("loss", patience=50))
    callbacks = [patient, fnn.EarlyStopping("loss", patience=2)]
    assert iterate(falling, 0.0, [ONES] * 4, epochs=9, callbacks=callbacks)[0] == -36


def test_an_infinity_that_becomes_nan_stops_the_run():
    with pytest.raises(fnn.Diverged):
        iterate(lambda best, _: (best * 0, {}), np.inf, [ONES])
