"""Any step over any state; runs measured in steps; and what the loop holds in memory."""

import gc
import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnn
from fnn import nn
from fnn.data import Batches
from fnn.train.feeding import feed
from fnn.train.loop.sprints import Sprinter
from tests.support import KEY, REGRESSION, assert_identical
from tests.train.toys import ONES, add, climb, fit, iterate, line, weight


@pytest.mark.thorough
@pytest.mark.parametrize("placement", [None, fnn.parallel.fully_sharded("cpu")])
def test_any_tree_runs_validates_and_resumes_as_in_a_plain_loop(placement, tmp_path):
    def step(state, x):
        key, used = jax.random.split(state["key"])
        half = state["half"] * state["weak"]
        sums = state["sums"] + x.sum() + jax.random.randint(used, (4,), 0, 9)
        new = {"key": key, "sums": sums, "half": half, "count": state["count"] + 0.5}
        return state | new, {"x": x, "size": jnp.float32(len(x))}

    start = {
        "key": KEY,
        "sums": np.zeros(4, "f4"),
        "half": jnp.bfloat16(1),
        "weak": 2.0,
        "count": 0,
    }
    data, expected = Batches(np.arange(10.0), 4, shuffle=True), start
    for batch in [*data, *data]:
        expected, _ = step(expected, batch)
    options = {"validate": lambda s: {"count": s["count"]}, "checkpoints": tmp_path}
    iterate(step, start, data, max_steps=2, placement=placement, **options)
    state, history = iterate(step, start, data, epochs=2, placement=placement, **options)
    assert_identical(state, jax.tree.map(jnp.asarray, expected))
    assert history[1] == {"epoch": 2, "step": 6, "size": 3.6, "x": 4.5, "val_count": 3}
    assert state["sums"].sharding.is_fully_replicated == (placement is None)


def test_a_state_may_change_its_structure_unless_it_is_saved(tmp_path):
    def step(last, x):
        return {"x": x, "before": last["x"]}, {}

    state, _ = iterate(step, {"x": None}, Batches(np.arange(5), 2))
    assert (state["x"].tolist(), state["before"].tolist()) == ([4], [2, 3])
    with pytest.raises(ValueError, match="must keep the paths of its state"):
        iterate(step, {"x": None}, [ONES], checkpoints=tmp_path)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (
            lambda s, x: ({"a": s["a"] / (3 - s["n"]), "n": s["n"] + 1}, {}),
            r"state\['a'\] is no lo",
        ),
        (lambda s, x: (s | {"n": s["n"] + 1}, {"d_loss": jnp.log(3 - s["n"])}), "'d_loss' is -inf"),
    ],
)
def test_a_nan_stops_any_step_with_the_last_good_state(step, message):
    with pytest.raises(fnn.Diverged, match=f"at step 3: {message}") as caught:
        iterate(step, {"a": 1.0, "n": 0}, Batches(ONES, 1))
    assert caught.value.state["n"] == 3


@pytest.mark.parametrize(
    ("step", "state", "options", "message"),
    [
        (lambda s, x: s, 0.0, {}, r"returns \(state, metrics\)"),
        (lambda s, x: (s, x.sum()), 0.0, {}, "metrics of type"),
        (lambda s, x: (s, {"step": 1}), 0.0, {}, "history has its own 'step'"),
        (lambda s, x: (s, {"d": {"loss": 1}}), 0.0, {}, "'d' must be an array"),
        (add, {"name": "gan"}, {}, r"state\['name'\] is 'gan'"),
        (add, np.array([2**40]), {}, "beyond int32"),
        (add, 0.0, {"validate": [ONES]}, "must be functions"),
        (add, 0.0, {"validate": float}, "validate returns a dict"),
        (add, 0.0, {"validate": lambda s: {"x": jnp.ones(2)}}, "one number for 'x'"),
    ],
)
def test_mistakes_are_named(step, state, options, message):
    with pytest.raises(ValueError, match=message):
        iterate(step, state, [ONES], **options)


def test_rows_stopping_and_the_best_checkpoint_go_by_steps_on_an_endless_generator(tmp_path):
    checkpoints = fnn.Checkpoints(tmp_path, 1, keep_best="val_loss")
    state, history = iterate(
        add,
        0,
        itertools.repeat(np.ones(1, "i4")),
        validate=lambda total: {"loss": abs(total - 21)},
        validate_every=10,
        callbacks=[fnn.EarlyStopping(patience=2)],
        checkpoints=checkpoints,
    )
    assert (state, history["step"], history["val_loss"]) == (40, [10, 20, 30, 40], [11, 1, 9, 19])
    assert (checkpoints.steps(), checkpoints.best()) == ([20, 40], 20)
    assert history.plot().axes[0].get_xlabel() == "step"


def test_the_last_steps_get_a_row_which_can_be_the_best(tmp_path):
    best = fnn.Checkpoints(tmp_path, keep_best="val_loss")
    options = {"epochs": 2, "validation": [ONES], "validate_every": 3, "checkpoints": best}
    _, history = fit(line(), climb, optax.sgd(1.0), Batches(ONES, 2), **options)
    assert (history["epoch"], history["step"], best.best()) == ([1, 2, 2], [3, 6, 8], 8)
    assert (history["loss"], history["val_loss"]) == ([-1, -4, -6.5], [-3, -6, -8])


@pytest.mark.parametrize("stops", [[], [7, 12]])
def test_early_stopping_in_every_judges_the_steps_since_its_last_call(stops, tmp_path):
    data = [np.float32([x]) for x in [9] * 5 + [1] * 95]  # the mean of the epoch keeps falling
    options = {"callbacks": [fnn.Every(5, fnn.EarlyStopping("loss", patience=2))]}
    for steps in [*stops, 100]:
        _, history = iterate(add, 0.0, data, max_steps=steps, checkpoints=tmp_path, **options)
    assert history["step"] == [20]


def test_a_callback_of_ones_own_keeps_its_memory_and_a_stopped_run_stopped(tmp_path):
    class Quota:
        def before_steps(self, run):
            run.require("loss")
            if len(run.memory.setdefault("seen", {})) == 3:
                run.stop()

        def __call__(self, run):
            run.memory["seen"][run.step] = np.float32(run.totals["loss"])
            self.before_steps(run)
            self.memory = run.memory

    for epochs in 2, 9:
        iterate(add, 0.0, [ONES], epochs=epochs, callbacks=[quota := Quota()], checkpoints=tmp_path)
    assert_identical(quota.memory, {"seen": {n: np.float32([8 * n] * 2) for n in (1, 2, 3)}})
    with pytest.warns(UserWarning, match="nothing was trained"):
        iterate(add, 0.0, [ONES], epochs=9, callbacks=[Quota()], checkpoints=tmp_path)


def copies():
    arrays = [x for x in jax.live_arrays() if x.shape == (37, 11) and not x.is_deleted()]
    return len({x.unsafe_buffer_pointer() for x in arrays})


@pytest.mark.parametrize(("donate", "peak"), [(False, 2), (True, 1)])
def test_the_loop_holds_two_copies_of_the_state_or_with_donation_one(donate, peak, tmp_path):
    during, between = [], []

    class Watching:
        def __iter__(self):
            for _ in range(20):
                during.append(copies())
                yield np.ones((4, 37), "f4"), np.ones((4, 11), "f4")

    gc.collect()
    gc.disable()
    try:
        job = nn.Linear(37, 11), REGRESSION, optax.sgd(0.01), Watching()
        options = {"callbacks": [lambda run: between.append(copies())], "donate": donate}
        for epochs in 1, 3:
            fit(*job, epochs=epochs, checkpoints=tmp_path, **options)
        assert (max(during), max(between), copies()) == (peak, 1, 0)
    finally:
        gc.enable()


@pytest.mark.parametrize("wrap", [lambda data: data, list], ids=["resident", "streamed"])
def test_with_donation_a_nan_falls_back_on_the_last_checkpoint(wrap, tmp_path):
    x = np.ones((9, 1), "f4")
    x[7] = np.nan
    job = line(), climb, optax.sgd(1.0), wrap(Batches(x, 1))
    for every, step in (3, 6), (None, 0):
        with pytest.raises(fnn.Diverged, match="step 7.*input is not finite") as caught:
            fit(*job, donate=True, checkpoints=tmp_path / str(every), checkpoint_every=every)
        assert weight(caught.value.state) == caught.value.state.step == step
    with pytest.raises(fnn.Diverged) as caught:
        fit(*job, donate=True)
    assert caught.value.state is None
    assert "no checkpoint to fall back on" in caught.value.__notes__[0]


def test_donation_takes_an_array_that_is_held_twice_and_uses_up_the_state():
    twice = (jnp.zeros(3),) * 2
    state, _ = iterate(lambda s, x: ((s[0] + 1, s[1] + 2), {}), twice, [ONES] * 2, donate=True)
    assert [part[0] for part in state] == [2, 4]
    with pytest.raises(ValueError, match="used up by donation"):
        iterate(add, twice, [ONES])


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("callbacks", ["EarlyStopping", "Every"]),
        ("events", ["TensorBoard"]),
        ("history", ["History"]),
        ("loop", ["fit"]),
        ("objectives", ["_Supervised"]),
        ("plotting", ["Figure"]),
        ("run", ["Diverged", "Interrupted"]),
        ("scaling", ["Scaled"]),
        ("state", ["TrainState"]),
        ("step", ["make_step", "compute_gradients", "apply_gradients"]),
    ],
)
def test_pickles_find_what_has_moved(module, names):
    for name in names:
        assert pickle.loads(f"cfnn.train.{module}\n{name}\n.".encode()).__name__ == name


@pytest.mark.parametrize("placement", [None, fnn.parallel.data_parallel("cpu")])
@pytest.mark.parametrize("budget", [{"epochs": 40}, {"max_steps": 101}])
@pytest.mark.parametrize("examples", [24, 27])
def test_epochs_with_no_wait_between_them_give_the_same_bits(
    examples, budget, placement, monkeypatch
):
    def step(total, x):
        return 0.9 * total + x @ jnp.arange(len(x)), {"loss": x * total, f"of {len(x)}": total}

    taken, sprint = [], Sprinter.sprint
    monkeypatch.setattr(Sprinter, "sprint", lambda *args: taken.append(sprint(*args)) or taken[-1])
    monkeypatch.setattr(feed, "_SECONDS", 1e3)
    job = step, jnp.float32(1), Batches(np.arange(examples, dtype="f4"), 8, shuffle=True)
    state, history = iterate(*job, placement=placement, **budget)
    assert sum(taken) > 20
    expected = iterate(*job, placement=placement, callbacks=[lambda run: None], **budget)
    assert (state, history) == expected


def test_a_nan_among_epochs_with_no_wait_between_them_is_found(monkeypatch):
    monkeypatch.setattr(feed, "_SECONDS", 1e3)
    with pytest.raises(fnn.Diverged, match="step 127") as caught:
        iterate(lambda power, _: (2 * power, {}), jnp.float32(1), Batches(ONES, 2), epochs=50)
    assert (caught.value.state, len(caught.value.history)) == (2.0**127, 31)


def test_a_step_that_does_not_count_warns():
    state = fnn.TrainState.create(line(), optax.sgd(1.0), KEY)
    with pytest.warns(UserWarning, match="leaves state.step as it was"):
        iterate(lambda state, x: (state, {}), state, [ONES])
    after, _ = iterate(lambda state, x: (state.replace(step=state.step + 1), {}), state, [ONES])
    assert after.step == 1


def test_a_nan_in_validation_warns_and_training_goes_on():
    with pytest.warns(UserWarning, match="validation gave NaN for val_loss"):
        state, _ = fit(line(), climb, optax.sgd(1.0), [ONES], validation=[ONES * np.nan], epochs=2)
    assert weight(state) == 2
