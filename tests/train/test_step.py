import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnn
from fnn import nn
from tests.support import (
    CLASSIFICATION,
    KEY,
    REGRESSION,
    arrays,
    assert_close,
    assert_identical,
    blobs,
    cases,
    compilations,
    normal,
    stateful_net,
)

MLP = nn.Sequential(a=nn.Linear(4, 5), act=nn.Tanh(), b=nn.Linear(5, 3))


def gradients(model, objective, batch, params=None, **options):
    state = fnn.TrainState.create(model, optax.identity(), KEY, params=params)
    compute = jax.jit(lambda s, b: fnn.compute_gradients(model, objective, s, b, **options))
    return compute(state, batch)[::2]


@cases("regression")
def test_the_regression_matches_fluid(name, case):
    ref, model = arrays("regression", name), nn.Linear(13, 1)
    params, first = {"weight": ref["w0"], "bias": ref["b0"]}, (ref["x"][0], ref["y"][0])
    assert_close(model.apply(params, first[0]), ref["pred0"])
    assert_close(fnn.losses.squared_error(model.apply(params, first[0]), first[1]), ref["cost0"])
    grads, _ = gradients(model, REGRESSION, first, params)
    assert_close(grads, {"weight": ref["dw0"], "bias": ref["db0"]})
    optimizer = optax.sgd(case["learning_rate"])
    state = fnn.TrainState.create(model, optimizer, KEY, params=params)
    step = jax.jit(fnn.make_step(model, REGRESSION, optimizer))
    for i, batch in enumerate(zip(ref["x"], ref["y"], strict=True)):
        state, metrics = step(state, batch)
        assert_close(metrics["loss"], ref["losses"][i])
        assert_close(state.params, {"weight": ref["w"][i], "bias": ref["b"][i]})
    assert state.step == 20


@cases("linear_regression")
def test_fitting_a_line_matches_tensorflow(name, case):
    def objective(model, batch):
        return {"loss": fnn.losses.squared_error(model(batch[0]), batch[1]).sum() / (2 * 17)}

    ref, model = arrays("linear_regression", name), nn.Linear(1, 1)
    points, params = (ref["x"][:, None], ref["y"]), {"weight": [[case["W0"]]], "bias": [case["b0"]]}
    params = {key: np.float32(value) for key, value in params.items()}
    grads, _ = gradients(model, objective, points, params)
    assert_close(np.array([grads["weight"].item(), grads["bias"].item()]), ref["grad0"])
    optimizer, seen = optax.sgd(case["learning_rate"]), []
    state = fnn.TrainState.create(model, optimizer, KEY, params=params)
    data = fnn.data.Batches(points, 1 if name == "per_sample" else 17)
    for _ in ref["W"]:
        cost = fnn.evaluate(model, objective, state, [points])["loss"]
        seen.append([state.params["weight"].item(), state.params["bias"].item(), cost])
        state, _ = fnn.fit(
            model, objective, optimizer, data, epochs=50, state=state, progress=False
        )
    assert_close([*np.array(seen).T], [ref["W"], ref["b"], ref["cost"]])


def test_make_step_is_the_composition_and_compiles_once():
    model, optimizer, batch = stateful_net(), optax.adam(0.1), blobs(8)
    state = fnn.TrainState.create(model, optimizer, KEY)

    @jax.jit
    def composed(state):
        grads, state, metrics = fnn.compute_gradients(model, CLASSIFICATION, state, batch)
        return fnn.apply_gradients(optimizer, state, grads), metrics

    step = jax.jit(lambda state: fnn.make_step(model, CLASSIFICATION, optimizer)(state, batch))
    after, _ = step(state)
    assert_identical(step(state), composed(state))
    assert after.buffers["norm"]["mean"].any()
    with compilations() as compiled:
        step(after)
    assert compiled == []


def test_each_step_draws_new_masks():
    model, optimizer = stateful_net(), optax.sgd(0.0)
    step = jax.jit(fnn.make_step(model, CLASSIFICATION, optimizer), donate_argnums=0)
    state, first = step(fnn.TrainState.create(model, optimizer, KEY), blobs())
    assert step(state, blobs())[1]["loss"] != first["loss"]


def test_entries_are_averaged_as_stated():
    values, weights = normal(6, 3), np.float32([0, 1, 2, 0, 5, 1])
    values[0] = np.nan

    def objective(model, batch):
        v, w = batch
        return {"loss": fnn.Weighted(v, w), "plain": jnp.stack([w, 3 * w], 1), "scalar": w.mean()}

    data = fnn.data.Batches((values, weights), 4)
    weighted = (np.float64(values[1:]) * weights[1:, None]).sum() / (3 * weights.sum())
    expected = {"loss": weighted, "plain": 3.0, "scalar": 1.5}
    assert_close(fnn.evaluate(nn.ReLU(), objective, ({}, {}), data), expected)


def test_a_batch_of_padding_alone_has_no_gradient():
    def objective(model, batch):
        return {"loss": fnn.Weighted(model(batch), jnp.zeros(2))}

    grads, metrics = gradients(MLP, objective, normal(2, 4))
    assert metrics["loss"] == 0
    assert not any(leaf.any() for leaf in jax.tree.leaves(grads))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("microbatches", [1, 2, 3, 50])
def test_accumulation_equals_the_full_batch(microbatches, reduction):
    def objective(model, batch):
        return {"loss": fnn.Weighted(fnn.losses.cross_entropy(model(batch[0]), batch[1]), batch[2])}

    def by_hand(params):
        losses = optax.softmax_cross_entropy_with_integer_labels(MLP.apply(params, x), y)
        return (losses * w).sum() / (w.sum() if reduction == "mean" else 1)

    (x, y), w = blobs(10), np.float32([0, 0, 0, 0, 0, 1, 1, 4, 1, 2])
    loss, expected = jax.jit(jax.value_and_grad(by_hand))(MLP.init(KEY))
    got = gradients(MLP, objective, (x, y, w), microbatches=microbatches, reduction=reduction)
    assert_close(got, (expected, {"loss": loss}))


@pytest.mark.parametrize(("gate", "barriers"), [("none", 0), ("layer", 2), ("graph", 1)])
def test_gating_adds_barriers_and_changes_no_value(gate, barriers):
    state = fnn.TrainState.create(MLP, optax.sgd(0.1), KEY)
    step = jax.jit(fnn.make_step(MLP, CLASSIFICATION, optax.sgd(0.1), gate=gate))
    assert step.lower(state, blobs()).as_text().count("optimization_barrier") == barriers
    expected = gradients(MLP, CLASSIFICATION, blobs())
    assert_identical(gradients(MLP, CLASSIFICATION, blobs(), gate=gate), expected)


def test_unselected_parameters_get_no_gradient_and_escape_weight_decay():
    grads, _ = gradients(MLP, CLASSIFICATION, blobs(), wrt="b")
    assert grads["a"] == {"weight": None, "bias": None}
    assert_close(grads["b"], gradients(MLP, CLASSIFICATION, blobs())[0]["b"])
    optimizer = fnn.optim.ema(optax.adamw(0.1, weight_decay=1.0), 0.5)
    state = fnn.TrainState.create(MLP, optimizer, KEY)
    after, _ = jax.jit(fnn.make_step(MLP, CLASSIFICATION, optimizer, wrt="b"))(state, blobs())
    assert_identical(after.params["a"], state.params["a"])
    assert_identical(fnn.optim.averaged(after.opt_state)["a"], state.params["a"])
    assert not np.array_equal(after.params["b"]["weight"], state.params["b"]["weight"])


def test_clipping_comes_from_optax():
    optimizer = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(1.0))
    state = fnn.TrainState.create(MLP, optimizer, KEY)
    after, _ = jax.jit(fnn.make_step(MLP, CLASSIFICATION, optimizer))(state, blobs())
    moved = jax.tree.leaves(
        jax.tree.map(lambda a, b: ((a - b) ** 2).sum(), after.params, state.params)
    )
    assert sum(moved) ** 0.5 == pytest.approx(0.01, rel=1e-3)


@pytest.mark.thorough
@pytest.mark.parametrize(("frozen", "wrt"), [(False, None), (True, None), (False, "weight")])
def test_lbfgs_finds_the_least_squares_solution(frozen, wrt):
    x, y = normal(30, 3), normal(30)
    optimizer = fnn.optim.freeze(optax.lbfgs(), "bias") if frozen else optax.lbfgs()
    state, _ = fnn.fit(
        nn.Linear(3, 1), REGRESSION, optimizer, [(x, y)], epochs=15, wrt=wrt, progress=False
    )
    solution = np.linalg.lstsq(np.c_[x, np.full(30, not (frozen or wrt))], y)[0]
    assert_close(np.r_[state.params["weight"][:, 0], state.params["bias"]], solution, 1e-3)


def test_a_plateau_schedule_receives_the_loss():
    optimizer = optax.chain(optax.sgd(0.0), optax.contrib.reduce_on_plateau(0.5, patience=2))
    state, _ = fnn.fit(MLP, CLASSIFICATION, optimizer, [blobs()], epochs=3, progress=False)
    assert state.opt_state[1].scale == 0.5


def test_a_loss_from_elsewhere_does_not_broadcast_a_column():
    model, x, y = nn.Linear(1, 1), normal(5, 1), normal(5)
    params = {"weight": jnp.ones((1, 1)), "bias": jnp.zeros(1)}
    for loss in (optax.l2_loss, lambda a, b: (a - b) ** 2 / 2):
        got = fnn.evaluate(model, fnn.supervised(loss), (params, {}), [(x, y)])
        assert_close(got["loss"], ((x[:, 0] - y) ** 2).mean() / 2)
    with pytest.warns(UserWarning, match=r"shape \(5, 5\).*broadcast"):
        fnn.evaluate(model, lambda m, b: {"loss": (m(b[0]) - b[1]) ** 2}, (params, {}), [(x, y)])


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        (lambda m, b: m(b[0]).mean(), "returns a dict"),
        (fnn.losses.cross_entropy, r"fnn.supervised\(loss\)"),
        (lambda m, b: {"los": b[1]}, r"got the keys \['los'\]"),
        (lambda m, b: {"loss": b[0], "step": b[1]}, "history has its own 'step'"),
        (lambda m, b: {"loss": fnn.Weighted(b[0], jnp.ones(4))}, "leading axes"),
    ],
)
def test_a_malformed_objective_raises(objective, message):
    with pytest.raises(ValueError, match=message):
        gradients(MLP, objective, blobs())


@pytest.mark.parametrize("microbatches", [1, 2])
def test_the_mean_over_padded_sequences_is_over_the_real_tokens(microbatches):
    labels = np.array([[0, -1, -1], [-1, -1, -1], [2, 1, 0], [1, 1, -1]])
    x, real = normal(4, 3, 4), labels >= 0
    objective = fnn.supervised(
        functools.partial(fnn.losses.weighted_cross_entropy, ignore=-1),
        accuracy=functools.partial(fnn.metrics.weighted_accuracy, ignore=-1),
    )
    got = gradients(MLP, objective, (x, labels), microbatches=microbatches)
    assert_close(got, gradients(MLP, CLASSIFICATION, (x[real], labels[real])))


@pytest.mark.parametrize(
    ("rows", "parts", "sizes"), [(10, 4, [3, 3, 2, 2]), (9, 4, [3, 2, 2, 2]), (2, 5, [1, 1])]
)
def test_microbatches_are_even(rows, parts, sizes):
    def objective(model, x):
        return {"loss": model(x), "size": jnp.full(len(x), len(x))}

    model = fnn.nn.Linear(1, 1)
    state = fnn.TrainState.create(model, optax.sgd(1), KEY)
    x = np.ones((rows, 1), "f4")
    metrics = fnn.compute_gradients(model, objective, state, x, microbatches=parts)[2]
    assert metrics["size"] == pytest.approx(np.repeat(sizes, sizes).mean())


def zero_state(optimizer):
    params = {"bias": jnp.zeros(2), "weight": jnp.zeros((1, 2))}
    return fnn.TrainState.create(nn.Linear(1, 2), optimizer, KEY, params=params)


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        *(({"bias": np.ones(s), "weight": None}, "differs: bias") for s in (1, 3, (4, 2))),
        ({"bias": np.ones(2)}, "missing: weight"),
        ({"bias": None, "weight": None, "scale": None}, "extra: scale"),
    ],
)
def test_gradients_must_fit_the_parameters(grads, message):
    with pytest.raises(fnn.TreeError, match=message):
        fnn.apply_gradients(optax.sgd(1.0), zero_state(optax.sgd(1.0)), grads)


def test_gradients_may_be_scalars_or_one_for_each_example():
    averaging = optax.stateless(lambda grads, _: jax.tree.map(lambda g: -g.mean(0), grads))
    for optimizer, grads in [
        (optax.sgd(1.0), {"bias": 2.0, "weight": np.ones(2)}),
        (averaging, {"bias": np.float32([[1, 1], [3, 3]]), "weight": np.ones((2, 1, 2), "f4")}),
    ]:
        step = jax.jit(functools.partial(fnn.apply_gradients, optimizer))
        params = step(zero_state(optimizer), grads).params
        assert (params["bias"].tolist(), params["weight"].tolist()) == ([-2, -2], [[-1, -1]])


def test_a_scalar_gradient_counts_for_each_element_in_a_norm():
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(1.0))
    state = fnn.apply_gradients(optimizer, zero_state(optimizer), {"bias": 1.0, "weight": 1.0})
    assert_close(state.params["bias"], np.full(2, -0.5))


def test_an_objective_that_returns_a_bare_array_is_told_its_shape():
    state = zero_state(optax.sgd(1.0))
    with pytest.raises(fnn.ArgumentError, match=r"got float32\[3,2\]"):
        fnn.compute_gradients(nn.Linear(1, 2), lambda model, x: model(x), state, np.ones((3, 1)))


def test_the_mean_of_a_weighted_is_that_of_its_real_values():
    values, weights = np.array([[1.0, 2.0], [np.nan, 5.0], [3.0, 6.0]]), np.array([1.0, 0.0, 3.0])
    assert fnn.Weighted(values, weights).mean() == (3 + 3 * 9) / 8
    assert fnn.Weighted(values, 0 * weights).mean() == 0


def test_a_state_from_another_optimizer_is_named_as_such():
    state = fnn.TrainState.create(nn.Linear(1, 1), optax.sgd(1.0), KEY)
    with pytest.raises(Exception, match="made by another optimizer"):
        fnn.apply_gradients(optax.adam(1.0), state, state.params)


def test_a_moving_average_that_misses_the_last_transformation_warns():
    averaging, clip = fnn.optim.ema(optax.sgd(1.0), 0.5), optax.clip(0.1)
    fnn.TrainState.create(nn.Linear(1, 1), optax.chain(clip, averaging), KEY)
    for wrong in optax.chain(averaging, clip), optax.chain(clip, optax.chain(averaging, clip)):
        with pytest.warns(UserWarning, match="followed by another transformation"):
            fnn.TrainState.create(nn.Linear(1, 1), wrong, KEY)
