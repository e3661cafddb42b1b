import os
import pickle
import pty
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnn
from fnn import nn
from fnn.data import Batches
from fnn.train.loop.divergence import Watch
from tests.support import (
    CLASSIFICATION,
    KEY,
    REGRESSION,
    Custom,
    assert_close,
    assert_identical,
    blobs,
    compilations,
    normal,
    stateful_net,
)

MODEL, OPTIMIZER = stateful_net(), optax.adam(0.02)


def shuffled():
    return Batches(blobs(), 8, shuffle=True, seed=3)


def fit(data=None, **options):
    data = shuffled() if data is None else data
    return fnn.fit(MODEL, CLASSIFICATION, OPTIMIZER, data, **{"progress": False} | options)


@pytest.mark.parametrize("make", [shuffled, lambda: Batches(blobs(), 10), lambda: [*shuffled()]])
def test_fit_equals_a_plain_loop_with_exact_epoch_means(make):
    state, history = fit(make(), epochs=3)
    plain, data = fnn.TrainState.create(MODEL, OPTIMIZER, KEY), make()
    step = jax.jit(fnn.make_step(MODEL, CLASSIFICATION, OPTIMIZER))
    for epoch, row in enumerate(history, 1):
        total = np.zeros(2)
        for batch in data:
            plain, metrics = step(plain, batch)
            total += len(batch[1]) * np.array([metrics["loss"], metrics["accuracy"]])
        means = dict(zip(("loss", "accuracy"), total / 50, strict=True))
        assert row == pytest.approx({"epoch": epoch, "step": int(plain.step), **means}, rel=1e-5)
    assert_close((state.params, state.buffers), (plain.params, plain.buffers), 1e-4)


def test_validation_is_in_evaluation_mode_and_exact_with_a_short_batch():
    x, y = blobs(21)
    state, history = fit(validation=Batches((x, y), 8))
    logits = np.float64(fnn.predict(MODEL, state.params, state.buffers, x))
    losses = np.log(np.exp(logits).sum(1)) - logits[range(21), y]
    assert history[0]["val_loss"] == pytest.approx(losses.mean(), rel=1e-5)
    assert history[0]["val_accuracy"] == pytest.approx((logits.argmax(1) == y).mean())
    assert_identical(state, fit()[0])


@pytest.mark.thorough
def test_a_short_last_batch_costs_one_compilation_and_a_second_call_none():
    def steps_compiled(count, optimizer):
        with compilations() as names:
            objective = fnn.supervised(fnn.losses.cross_entropy, accuracy=fnn.metrics.accuracy)
            data = Batches(blobs(count), 8, shuffle=True)
            fnn.fit(
                stateful_net(),
                objective,
                optimizer,
                data,
                epochs=3,
                validation=data,
                progress=False,
            )
        return len(names)

    steps_compiled(40, optax.sgd(0.1)), steps_compiled(43, optax.sgd(0.1))
    for count, expected in [(40, 1), (43, 2)]:
        assert [steps_compiled(count, optax.sgd(1 / count)) for _ in range(2)] == [expected, 0]


def test_many_steps_share_a_dispatch(monkeypatch):
    lengths, admit = [], Watch.admit
    monkeypatch.setattr(Watch, "admit", lambda w, s: (lengths.append(len(s)), admit(w, s)))
    fit(Batches(blobs(20_000), 2))
    assert sum(lengths) == 10_000
    assert len(lengths) < 1000


def test_epochs_count_from_the_given_state_which_stays_usable():
    first, _ = fit(epochs=1)
    second, history = fit(epochs=2, state=first)
    assert (history["epoch"], history["step"]) == ([1, 2], [14, 21])
    assert_identical(second, fit(epochs=3)[0])
    assert_identical(first, fit(epochs=1)[0])


def test_a_step_budget_ends_mid_epoch_with_a_row_for_it():
    state, history = fit(max_steps=10)
    assert (state.step, history["step"]) == (10, [7, 10])
    assert fit(max_steps=14)[1]["step"] == [7, 14]
    assert fit(max_steps=100, epochs=1)[0].step == 7
    assert fit((blobs(8) for _ in iter(int, 1)), max_steps=5)[1]["step"] == [5]


def test_a_loader_may_reuse_its_buffers():
    def refilling():
        x, y = (array.copy() for array in blobs(10))
        for batch in Batches(blobs(), 10):
            x[:], y[:] = batch
            yield x, y

    assert_identical(fit(refilling())[0], fit([*Batches(blobs(), 10)])[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": blobs()}, "Wrap arrays as fnn.data.Batches"),
        ({"validation": blobs()}, "validation must be an iterable of batches"),
        ({"data": []}, "gave no batches"),
        ({"data": (b for b in [blobs()]), "epochs": 2}, "used up"),
        ({"data": iter([blobs()]), "epochs": 2}, "used up"),
        ({"epochs": -1}, "epochs"),
        ({"state": {}}, "must be a TrainState"),
        ({"checkpoint_every": 5}, "needs checkpoints="),
        ({"callbacks": [fnn.EarlyStopping()]}, "cannot stop on 'val_loss'"),
    ],
)
def test_bad_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        fit(**options)


def test_callbacks_run_when_due_and_can_stop():
    seen = []
    callbacks = [
        lambda run: seen.append(("epoch", run.step, run.metrics["epoch"])),
        fnn.Every(5, lambda run: seen.append((int(run.state.step), *run.metrics))),
        fnn.Every(12, lambda run: run.stop()),
    ]
    state, _ = fit(epochs=9, callbacks=callbacks)
    assert seen == [(5, "loss", "accuracy"), ("epoch", 7, 1), (10, "loss", "accuracy")]
    assert state.step == 12


@pytest.mark.parametrize(
    ("losses", "options", "epochs"),
    [
        ([5, 4, 4, 3, 3.5, 3, 0], {}, 6),
        ([5, 4.9, 4.8, 0], {"min_delta": 0.5}, 3),
        ([1, 2, 1, 1, 9], {"mode": "max"}, 4),
    ],
)
def test_early_stopping_waits_for_its_patience(losses, options, epochs):
    class Scripted:
        values = iter(losses)

        def __iter__(self):
            yield np.float32([next(self.values)])

    stop = fnn.EarlyStopping("loss", patience=2, **options)
    _, history = fnn.fit(
        nn.ReLU(), lambda m, b: {"loss": b}, optax.sgd(0), Scripted(), epochs=9, callbacks=[stop]
    )
    assert len(history) == epochs


def test_stopping_on_a_falling_accuracy_is_refused():
    with pytest.raises(ValueError, match="mode='max'"):
        fnn.EarlyStopping("val_accuracy")


def test_a_rate_changed_between_steps_is_used_reported_and_not_compiled():
    def halve(run):
        rate = fnn.optim.set_learning_rate(run.state.opt_state, run.metrics["learning_rate"] / 2)
        run.state = run.state.replace(opt_state=rate)

    def train(**options):
        model = Custom(forward, w=fnn.param((), fnn.init.Constant(0.0)))
        return fnn.fit(model, objective, optimizer, [np.ones(1)], progress=False, **options)

    forward, objective = (lambda m: m.w), (lambda m, b: {"loss": m()})
    optimizer = optax.inject_hyperparams(optax.sgd)(learning_rate=1.0)
    train(callbacks=[halve])
    with compilations() as compiled:
        state, history = train(epochs=3, callbacks=[halve])
    assert (history["learning_rate"], state.params["w"], compiled) == ([1, 0.5, 0.25], -1.75, [])


@pytest.mark.parametrize("wrap", [lambda batches: batches, list], ids=["resident", "streamed"])
def test_a_nan_input_stops_the_run_with_the_last_good_state(wrap):
    x, y = blobs()
    x[34, 2] = np.nan
    with pytest.raises(fnn.Diverged, match=r"step 3: .*batch\[0\] holds nan at \[4, 2\]") as caught:
        fit(wrap(Batches((x, y), 10)), epochs=2)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.state.step, error.history) == (3, [])
    assert_close(error.state.params, fit(Batches(blobs(), 10), max_steps=3)[0].params, 1e-4)


def test_a_label_out_of_range_is_named_by_fit_and_evaluate():
    x, y = blobs()
    y[44] = 7
    with pytest.raises(fnn.Diverged, match="step 4: label 7 is outside the range 0 to 2"):
        fit(Batches((x, y), 10))
    with pytest.raises(ValueError, match="label 7 is outside the range 0 to 2"):
        fnn.evaluate(MODEL, CLASSIFICATION, fit()[0], Batches((x, y), 10))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("middle", "rate", "message"),
    [
        (
            lambda m, x: jnp.log(x - 99),
            0.1,
            r"step 0: the output of middle \(Custom\) is the first",
        ),
        (lambda m, x: jnp.sqrt(x * 0), 0.1, "step 0: the loss is finite, but the gradient of a/"),
        (lambda m, x: x, np.inf, r"step 0: .*optimizer's update is not: params\['a'\]"),
        (lambda m, x: x * 1e30, 0.1, "step 0: the loss is inf, though every layer"),
    ],
)
def test_divergence_names_its_cause(middle, rate, message):
    model = nn.Sequential(a=nn.Linear(2, 2), middle=Custom(middle), b=nn.Linear(2, 1))
    data = Batches((normal(8, 2), normal(8)), 4)
    with pytest.raises(fnn.Diverged, match=message) as caught:
        fnn.fit(model, REGRESSION, optax.sgd(rate), data, progress=False)
    assert_identical(caught.value.state.params, model.init(KEY))


def test_a_buffer_that_starts_infinite_is_no_divergence():
    def forward(m, x):
        return m.fc(x) + jnp.exp(m.mask.value)

    model = Custom(forward, fc=nn.Linear(4, 3), mask=fnn.Buffer((), fnn.init.Constant(-np.inf)))
    assert fnn.fit(model, CLASSIFICATION, OPTIMIZER, [blobs()], progress=False)[0].step == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_hands_back_the_state_and_resumes_exactly(number, tmp_path, request):
    before = signal.default_int_handler  # a shell's background job would ignore SIGINT
    inherited = signal.signal(number, before)
    request.addfinalizer(lambda: signal.signal(number, inherited))
    send = fnn.Every(10, lambda run: signal.raise_signal(number))
    with pytest.raises(KeyboardInterrupt, match="step 10 and saved") as caught:
        fit(epochs=3, callbacks=[send], checkpoints=tmp_path)
    assert (caught.value.state.step, len(caught.value.history)) == (10, 1)
    assert (caught.value.signal, signal.getsignal(number)) == (number, before)
    assert_identical(fit(epochs=3, checkpoints=tmp_path)[0], fit(epochs=3)[0])


def test_an_interrupt_from_the_loader_keeps_the_finished_steps():
    def loader():
        yield from [blobs(8)] * 7
        raise KeyboardInterrupt

    with pytest.raises(fnn.Interrupted) as caught:
        fit(loader())
    assert caught.value.state.step == 7


def test_progress_goes_to_standard_error_as_plain_lines(capsys):
    fit(epochs=2, progress=True)
    out, err = capsys.readouterr()
    assert (out, [line[:16] for line in err.splitlines()]) == (
        "",
        ["epoch 1  step 7 ", "epoch 2  step 14"],
    )
    fit()
    assert capsys.readouterr() == ("", "")


@pytest.mark.slow
def test_a_terminal_shows_a_bar(tmp_path):
    parent, child = pty.openpty()
    command = [sys.executable, "-m", "fnn", "train", "line", "--set", "train.epochs=3"]
    process = subprocess.Popen(
        command, cwd=tmp_path, stderr=child, env=os.environ | {"TERM": "xterm"}
    )
    os.close(child)
    shown = b""
    with pytest.raises(OSError):  # the end of a pseudo-terminal
        while chunk := os.read(parent, 4096):
            shown += chunk
        raise OSError
    os.close(parent)
    assert process.wait() == 0
    assert "━" in shown.decode()
    assert b"1/3" in shown


def test_a_slot_that_overflows_under_a_finite_loss_stops_the_run():
    batch = np.full((1, 1), 1e11, np.float32), np.zeros(1, np.float32)
    with pytest.raises(fnn.Diverged, match=r"step 0: .*opt_state\[0\].nu\['weight'\] holds inf"):
        fnn.fit(nn.Linear(1, 1), REGRESSION, OPTIMIZER, [batch], progress=False)


def test_a_sum_needs_the_losses_apart():
    def objective(model, x):
        return {"loss": model(x).sum()}

    with pytest.raises(ValueError, match="this loss is one number"):
        fnn.fit(nn.Linear(1, 1), objective, OPTIMIZER, [normal(4, 1)], reduction="sum")


@pytest.mark.parametrize("placement", [None, fnn.parallel.one_device()])
def test_a_loaders_integers_do_not_wrap_around(placement):
    batch = np.array([2**32 + 5]), np.zeros((1, 1), np.float32)
    with pytest.raises(ValueError, match="beyond int32"):
        fnn.fit(nn.Embedding(8, 1), REGRESSION, OPTIMIZER, [batch], placement=placement)
