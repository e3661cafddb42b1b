"""Tallies in the loop, and outputs for a whole dataset."""

import gc
import itertools
import operator

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn import metrics as sk

import fnn
from fnn import metrics, nn
from fnn.train.feeding import tallies
from tests.support import KEY, assert_close, blobs, compilations, normal, stateful_net
from tests.train.toys import fit, iterate

pytestmark = pytest.mark.thorough

MODEL, SGD = nn.Linear(4, 3), optax.sgd(0.1)
OBJECTIVE = fnn.supervised(
    fnn.losses.cross_entropy, f1=metrics.f1, auc=metrics.auc, table=metrics.confusion_matrix
)
DATA = fnn.data.Batches(blobs(), 8, shuffle=True)


def test_a_row_has_the_metric_of_the_outputs_of_all_its_steps(tmp_path):
    state, step = fnn.TrainState.create(MODEL, SGD, KEY), fnn.make_step(MODEL, OBJECTIVE, SGD)
    callbacks = [fnn.TensorBoard(tmp_path)]
    histories = [
        fnn.fit(MODEL, OBJECTIVE, SGD, DATA, epochs=3, callbacks=callbacks)[1],
        *(iterate(step, state, DATA, epochs=3)[1] for _ in range(2)),  # the second one sprints
    ]
    assert len(histories[0].plot().axes) == 3
    step = jax.jit(step)
    for epoch in range(3):
        labels, chosen, total = [], [], 0
        for x, y in DATA.epoch(epoch):
            labels, chosen = [*labels, *y], [*chosen, *np.argmax(MODEL.apply(state.params, x), 1)]
            state, found = step(state, (x, y))
            total += found["f1"]
        expected = pytest.approx(sk.f1_score(labels, chosen, average="macro"))
        assert float(total) == expected
        for history in histories:
            assert history[epoch]["f1"] == expected
            assert history[epoch]["table"] == sk.confusion_matrix(labels, chosen).tolist()


def test_tallies_survive_a_resume_and_serve_early_stopping(tmp_path):
    def run(**options):
        stopping = fnn.EarlyStopping("val_f1", mode="max", patience=2, min_delta=0.05)
        options |= {"validation": [blobs()], "callbacks": [stopping], "epochs": 50}
        return fit(MODEL, OBJECTIVE, SGD, DATA, **options)[1]

    whole = run()
    assert 2 < len(whole) < 50
    for steps in 10, 17, None:
        checkpoints = fnn.Checkpoints(tmp_path, keep_best="val_auc", mode="max")
        resumed = run(checkpoints=checkpoints, max_steps=steps)
        assert resumed[-1].keys() == whole[-1].keys()
    assert resumed == whole
    with pytest.warns(UserWarning, match="pass mode='max'"):
        fnn.EarlyStopping("val_f1")


def test_a_step_that_is_passed_over_is_not_counted():
    x, y = blobs(16)
    x[9] = np.nan
    optimizer = optax.apply_if_finite(SGD, 5)
    (row,) = fit(MODEL, OBJECTIVE, optimizer, fnn.data.Batches((x, y), 4))[1]
    assert (row["nonfinite_steps"], np.sum(row["table"])) == (1, 12)


def test_a_metric_with_fresh_functions_and_its_own_merge_compiles_once():
    def objective(model, x):
        highest = metrics.Tally(
            x.max(), lambda top: top * factor, merge=lambda a, b: (a + b + abs(a - b)) / 2
        )
        return {"loss": model(x), "highest": highest}

    x, job = -1 - abs(normal(11, 4)), (MODEL, objective, SGD)
    for factor in 1, 2:
        fit(*job, fnn.data.Batches(x, 5), microbatches=2)
        with compilations() as names:
            history = fit(*job, fnn.data.Batches(x, 5), microbatches=2)[1]
        assert (history["highest"], names) == ([pytest.approx(factor * x.max())], [])


def test_what_cannot_be_added_is_refused():
    x, y = normal(4, 3), np.arange(4) % 3
    with pytest.raises(fnn.ArgumentError, match="finish differently"):
        metrics.f1(x, y) + metrics.recall(x, y)
    with pytest.raises(fnn.ArgumentError, match="a Tally is for metrics"):
        fnn.evaluate(nn.Identity(), fnn.supervised(metrics.f1), ({}, {}), [(x, y)])
    objective = fnn.supervised(fnn.losses.squared_error, rmse=metrics.rmse)
    with pytest.raises(fnn.ShapeError, match="same shapes in every batch"):
        fnn.evaluate(nn.Identity(), objective, ({}, {}), [(x, x), (x[:, :2], x[:, :2])])


@pytest.mark.parametrize("placement", [None, fnn.parallel.data_parallel("cpu")])
def test_predict_batches_gives_what_one_call_would(placement):
    model, (x, y) = fnn.capture(stateful_net(), "norm"), blobs(23)
    job = model, model.init(KEY), model.init_buffers()
    got = fnn.predict_batches(*job, fnn.data.Batches(x, 8), placement=placement)
    assert_close(got, fnn.predict(*job, x))
    assert type(got[0]) is np.ndarray
    pairs = iter(fnn.data.Batches((x, y), 8))
    assert_close(fnn.predict_batches(*job, pairs, method=lambda m, batch: m(batch[0])[0]), got[0])


def test_predict_batches_holds_a_few_outputs_on_the_device():
    held = []

    def batches():
        for _ in range(8):
            gc.collect(0)
            held.append(sum(array.shape == (7, 11) for array in jax.live_arrays()))
            yield np.ones((7, 11))

    assert fnn.predict_batches(nn.Tanh(), {}, {}, batches()).shape == (56, 11)
    assert 1 <= max(held) <= 3


def test_predict_batches_says_when_rows_would_not_line_up():
    x = normal(6, 3)
    with pytest.warns(UserWarning, match="shuffle or drop_last"):
        fnn.predict_batches(nn.Tanh(), {}, {}, fnn.data.Batches(x, 3, shuffle=True))
    for batches, method, message in [
        ([x], lambda m, x: x.T, "a row for each example"),
        ([x, x[:, :2]], "__call__", "cannot join"),
        (iter([]), "__call__", "no batches"),
    ]:
        with pytest.raises(ValueError, match=message):
            fnn.predict_batches(nn.Tanh(), {}, {}, batches, method=method)


@pytest.mark.filterwarnings("ignore:the AUC is rough")
def test_histograms_get_the_same_bits_however_the_steps_are_grouped():
    rng = np.random.default_rng(0)
    scales = np.float32([1e-4] * 3 + [1, 1e-3, 0.1, 1, 1e-4, 1e3, 1, 0.01, 0])
    logits = 2 + scales[:, None, None] * normal(12, 30, 3)
    stacked = jax.vmap(metrics.auc)(logits, rng.integers(0, 3, (12, 30)))
    rows = [jax.tree.map(lambda x, i=i: np.float64(x[i]), stacked) for i in range(12)]
    for cuts in [0, 12], [0, 1, 3, 4, 8, 9, 12], range(13):
        for left_out in [], [5]:
            running = {}
            for start, stop in itertools.pairwise(cuts):
                part = jax.tree.map(operator.itemgetter(slice(start, stop)), {"auc": stacked})
                parts = tallies.stack(part, range(start, stop), True)
                running = tallies.add(running, parts, left_out)
            plain = sum(row for i, row in enumerate(rows) if i not in left_out)
            for got, expected in zip(running["auc"].leaves, plain.sums, strict=True):
                np.testing.assert_array_equal(got, expected)


def test_early_stopping_judges_a_tally_between_rows():
    def step(count, batch):
        return count + 1, {"error": metrics.rmse(batch, 0 * batch)}

    stopping = fnn.Every(10, fnn.EarlyStopping("error", patience=2))
    data = fnn.data.Batches(np.linspace(1, 2, 200, dtype="f4"), 2)
    assert fnn.iterate(step, jnp.int32(0), data, callbacks=[stopping], progress=False)[0] == 30


def test_a_table_cannot_be_the_best_or_stop_a_run(tmp_path):
    best = fnn.Checkpoints(tmp_path, keep_best="table")
    for options in {"checkpoints": best}, {"callbacks": [fnn.EarlyStopping("table")]}:
        with pytest.raises(fnn.ArgumentError, match="is a table"):
            fit(MODEL, OBJECTIVE, SGD, DATA, **options)


def test_names_say_which_way_is_better():
    for name, mode in ("val_roc_auc", "min"), ("F1_macro", "min"), ("val_rmse", "max"):
        with pytest.warns(UserWarning, match="is better"):
            fnn.EarlyStopping(name, mode=mode)
    fnn.EarlyStopping("soft_f1_loss")


def test_tallies_add_in_float32_and_warn_if_they_finish_differently():
    def summed(x):
        return metrics.Tally(x, abs)

    assert float(summed(jnp.bfloat16(256)) + summed(jnp.bfloat16(1))) == 257
    assert float(summed(jnp.bool(True)) + summed(jnp.bool(True))) == 2

    def objective(model, batch):
        size = len(batch)
        return {"loss": 0.0, "mean": metrics.Tally(batch.sum(), lambda total: total / size)}

    with pytest.warns(UserWarning, match="finish differently"):
        fnn.evaluate(nn.Identity(), objective, ({}, {}), fnn.data.Batches(np.ones(10), 4))


def test_tallies_come_finished_from_validate_and_from_a_program():
    state = fnn.TrainState.create(MODEL, SGD, KEY)
    expected = fnn.evaluate(MODEL, OBJECTIVE, state, [blobs()])
    _, (row,) = fnn.iterate(
        lambda s, b: (s, {}), 0, [1], validate=lambda _: expected, progress=False
    )
    assert row["val_table"] == expected["table"].tolist()
    _, found = fnn.export.training(MODEL, OBJECTIVE, SGD, blobs()).main(state, blobs())
    assert (found["f1"], found["auc"]) == pytest.approx((expected["f1"], expected["auc"]), 1e-5)


def test_outputs_whose_first_axis_only_looks_like_the_batch_are_refused():
    model = fnn.capture(nn.Repeat(nn.Sequential(fc=nn.Linear(3, 3)), 4), "fc")
    with pytest.raises(fnn.ShapeError, match="a row for each example"):
        fnn.predict_batches(model, model.init(KEY), {}, [np.ones((4, 3))])
