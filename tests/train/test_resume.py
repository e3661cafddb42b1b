import os
import signal

import numpy as np
import pytest

import fnn
from fnn.data import Batches
from tests.support import ROOT, assert_identical, blobs, python
from tests.train.test_fit import fit, shuffled


@pytest.mark.parametrize("make", [shuffled, lambda: [*shuffled()]], ids=["resident", "streamed"])
def test_stopping_after_any_step_and_resuming_changes_no_bit(make, tmp_path):
    options = {"epochs": 2, "validation": Batches(blobs(16), 8)}
    whole, history = fit(make(), **options)
    for steps in range(1, 15):
        state, resumed = fit(make(), max_steps=steps, checkpoints=tmp_path, **options)
        assert state.step == steps
    assert_identical(state, whole)
    assert resumed == history


def test_repeating_a_finished_call_trains_nothing_and_says_so(tmp_path):
    state, history = fit(epochs=2, checkpoints=tmp_path)
    with pytest.warns(UserWarning, match="nothing was trained"):
        again, same = fit(epochs=2, checkpoints=tmp_path)
    assert_identical(again, state)
    assert same == history
    assert_identical(fit(epochs=3, checkpoints=tmp_path)[0], fit(epochs=3)[0])


def test_a_run_that_stopped_early_stays_stopped(tmp_path):
    stop = fnn.EarlyStopping("loss", patience=1, min_delta=9)
    assert len(fit(epochs=9, callbacks=[stop], checkpoints=tmp_path)[1]) == 2
    with pytest.warns(UserWarning, match="nothing was trained"):
        fit(epochs=9, callbacks=[stop], checkpoints=tmp_path)


def test_a_run_that_began_at_a_trained_state_resumes_as_that_run(tmp_path):
    start, _ = fit(max_steps=3)
    fit(max_steps=9, state=start, checkpoints=tmp_path)
    state, history = fit(epochs=2, state=start, checkpoints=tmp_path)
    assert_identical(state, fit(epochs=3)[0])
    assert history["step"] == [7, 14, 21]  # the rest of a pass, and two whole ones


def test_saves_fall_on_epochs_or_on_the_given_period(tmp_path):
    by_epoch, by_step = (fnn.Checkpoints(tmp_path / name, None) for name in "ab")
    _, history = fit(epochs=3, checkpoints=by_epoch)
    fit(epochs=3, checkpoints=by_step, checkpoint_every=5)
    assert (by_epoch.steps(), by_step.steps()) == ([7, 14, 21], [5, 10, 15, 20, 21])
    assert [checkpoint.metrics for checkpoint in by_epoch.listing()] == history


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (Batches(blobs(), 10, shuffle=True, seed=3), "batch_size was 8, and now is 10"),
        (Batches(blobs(), 8, shuffle=True, seed=4), "seed was 3, and now is 4"),
        (Batches(blobs(), 8), "shuffle was True"),
        (Batches(blobs(), 8, shuffle=True, seed=3, drop_last=True), "drop_last"),
        (Batches(blobs(60), 8, shuffle=True, seed=3), r"shape was float32\[50,4\]"),
        (Batches((-blobs()[0], blobs()[1]), 8, shuffle=True, seed=3), "fingerprint"),
    ],
)
def test_resuming_with_other_data_names_the_setting(data, message, tmp_path):
    fit(checkpoints=tmp_path)
    with pytest.raises(ValueError, match=message):
        fit(data, epochs=2, checkpoints=tmp_path)


def test_resuming_warns_about_a_damaged_checkpoint_and_takes_the_one_before(tmp_path):
    checkpoints = fnn.Checkpoints(tmp_path)
    fit(epochs=2, checkpoints=checkpoints)
    newest = checkpoints.listing()[-1].path
    newest.write_bytes(newest.read_bytes()[:-9])
    with pytest.warns(UserWarning, match=f"{newest.name} is damaged"):
        state, _ = fit(epochs=3, checkpoints=checkpoints)
    assert_identical(state, fit(epochs=3)[0])


def test_a_checkpoint_from_a_hand_written_loop_is_accepted(tmp_path):
    with fnn.Checkpoints(tmp_path) as checkpoints:
        checkpoints.save(fit(max_steps=10)[0])
    state, history = fit(epochs=3, checkpoints=tmp_path)
    assert_identical(state, fit(epochs=3)[0])
    assert history["step"] == [7, 14, 21]


@pytest.mark.slow
def test_a_run_killed_at_random_moments_ends_bit_identical(tmp_path):
    """FNN_KILLS=50 runs the long form."""
    kills, rng = int(os.environ.get("FNN_KILLS", "3")), np.random.default_rng(0)

    def run(name, delay=0, syncs=0):
        arguments = tmp_path / name, 12 * kills, delay, syncs
        return python("-m", "tests.train.killable", *arguments, cwd=ROOT, check=False).returncode

    for i in range(kills):
        moment = {"delay": rng.uniform(0.001, 0.04)} if i % 2 else {"syncs": rng.integers(3, 16)}
        assert run("killed", **moment) == -signal.SIGKILL
    assert run("killed") == run("whole") == 0
    assert_identical(
        *(fnn.load(tmp_path / name / "result.safetensors") for name in ("killed", "whole"))
    )
    assert len([*(tmp_path / "killed/checkpoints").glob("*")]) <= 3  # two, and the lock


def test_a_folder_given_as_a_path_keeps_what_it_kept(tmp_path):
    fit(epochs=7, checkpoints=fnn.Checkpoints(tmp_path, None))
    fit(epochs=8, checkpoints=tmp_path)
    assert len(fnn.Checkpoints(tmp_path).steps()) == 8


def test_a_run_whose_callback_went_back_to_an_earlier_state_resumes(tmp_path):
    start, _ = fit(epochs=1)

    def roll_back(run):
        if len(run.history) == 2:
            run.state = start

    fit(epochs=3, callbacks=iter([roll_back]), checkpoints=tmp_path)
    state, history = fit(epochs=4, callbacks=[roll_back], checkpoints=tmp_path)
    whole, expected = fit(epochs=4, callbacks=[roll_back])
    assert (state.step, history) == (3 * start.step, expected)
    assert_identical(state, whole)


def test_one_changed_label_among_thousands_is_noticed(tmp_path):
    x, y = blobs(5000)
    fit(Batches((x, y), 8), max_steps=1, checkpoints=tmp_path)
    y[1] = (y[1] + 1) % 3
    with pytest.raises(ValueError, match="fingerprint"):
        fit(Batches((x, y), 8), max_steps=2, checkpoints=tmp_path)
