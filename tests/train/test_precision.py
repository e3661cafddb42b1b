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
    Custom,
    assert_close,
    assert_identical,
    blobs,
    normal,
    stateful_net,
    training,
)


def dtypes(tree):
    return {leaf.dtype.name for leaf in jax.tree.leaves(tree)}


@pytest.mark.parametrize("stored", ["float32", "bfloat16"])
def test_one_policy_sets_the_three_types_and_statistics_stay_wide(stored):
    model = fnn.with_precision(stateful_net(), compute="bfloat16", params=stored, output="float16")
    params = model.init(KEY)
    (y, seen), ctx = fnn.capture(model, "*").run(params, training(model), blobs()[0])
    assert [dtypes(t) for t in (params, seen, y, ctx.buffers)] == [
        {stored},
        {"bfloat16"},
        {"float16"},
        {"float32"},
    ]


def test_a_subtree_can_have_its_own_policy():
    model = fnn.with_precision(
        fnn.with_precision(stateful_net(), compute="bfloat16"), "out", compute="float32"
    )
    _, seen = fnn.predict(
        fnn.capture(model, ["act", "out"]), model.init(KEY), model.init_buffers(), blobs()[0]
    )
    assert (seen["act"].dtype, seen["out"].dtype) == ("bfloat16", "float32")


def test_half_precision_statistics_are_taken_in_float32():
    x = jnp.float16(normal(4096, 2) * 200)  # its squares overflow float16
    wide = np.float64(x)
    layer = fnn.with_precision(nn.BatchNorm(2), compute=jnp.float16)
    assert_close(
        layer.run(layer.init(KEY), training(layer), x)[0], (wide - wide.mean(0)) / wide.std(0), 1e-3
    )


@pytest.mark.parametrize("compute", ["bfloat16", "float16"])
def test_mixed_precision_trains_with_the_same_objective_and_loop(compute):
    def loss(model):
        return fnn.fit(
            model, CLASSIFICATION, optax.adam(0.02), [blobs()] * 20, epochs=2, progress=False
        )[1][-1]["loss"]

    assert loss(fnn.with_precision(stateful_net(), compute=compute)) == pytest.approx(
        loss(stateful_net()), rel=0.15
    )


def test_loss_scaling_keeps_gradients_that_float16_would_lose():
    def objective(model, x):
        return {"loss": 1e-8 * model(x)}

    model = fnn.with_precision(nn.Linear(1, 1), compute=jnp.float16)
    state = fnn.TrainState.create(model, optax.sgd(1), KEY)
    grads, *_ = fnn.compute_gradients(model, objective, state, jnp.ones((1, 1)))
    assert_close(grads["bias"], np.array([1e-8]), 1e-3)


def test_an_overflow_skips_the_update_and_halves_the_scale_which_later_grows():
    model, optimizer = fnn.with_precision(nn.Linear(1, 1), compute=jnp.float16), optax.adam(0.1)
    state, step = (
        fnn.TrainState.create(model, optimizer, KEY),
        jax.jit(fnn.make_step(model, REGRESSION, optimizer)),
    )
    skipped, _ = step(state, (jnp.zeros((1, 1)), jnp.full(1, 100.0)))
    assert_identical(
        (skipped.params, skipped.opt_state.inner), (state.params, state.opt_state.inner)
    )
    assert skipped.opt_state.loss_scale == 2**14
    calm = fnn.data.Batches((np.zeros((2000, 1)), np.zeros(2000)), 1)
    assert (
        fnn.fit(model, REGRESSION, optimizer, calm, state=skipped, progress=False)[
            0
        ].opt_state.loss_scale
        == 2**15
    )
    with pytest.raises(fnn.Diverged, match="step 15"):  # no scale can help this one
        fnn.fit(
            model, REGRESSION, optimizer, [(np.zeros((1, 1)), np.full(1, 1e6))] * 20, progress=False
        )


def test_float64_works_when_jax_has_it_on():
    x, y = np.random.default_rng(0).normal(size=(2, 8, 1))
    with jax.enable_x64():
        model = fnn.with_precision(
            nn.Linear(1, 1), compute="float64", params="float64", output="float64"
        )
        data = fnn.data.Batches((x, y), 8)
        state, _ = fnn.fit(model, REGRESSION, optax.sgd(0.4), data, epochs=200, progress=False)
    found = np.r_[np.asarray(state.params["weight"])[0], np.asarray(state.params["bias"])]
    assert_close(found, np.polyfit(x[:, 0], y[:, 0], 1), 1e-12)


def fresh(model, optimizer=None):
    return fnn.TrainState.create(model, optimizer or optax.sgd(0.1), KEY)


@pytest.mark.parametrize("wrap", [lambda m: m, nn.Remat, lambda m: nn.Repeat(m, 1)])
def test_a_users_own_layer_gets_its_whole_gradient_in_bfloat16(wrap):
    ones = fnn.init.Constant(1.0)
    layer = Custom(
        lambda m, x: x * m.gain + m.shift + m.table[jnp.zeros(len(x), int)],
        **{name: fnn.param((2,), ones) for name in ("gain", "shift")},
        table=fnn.param((1, 2), ones),
    )
    model = fnn.with_precision(wrap(layer), compute="bfloat16")
    gradients = functools.partial(fnn.compute_gradients, model, lambda m, x: {"loss": m(x)})
    grads = jax.jit(gradients)(fresh(model), np.ones((30_000, 2), "f4"))[0]
    assert_close(grads, jax.tree.map(lambda grad: np.full(grad.shape, 0.5), grads), 0.01)


def test_a_layer_that_is_called_again_and_again_gets_its_whole_gradient():
    def forward(m, x):
        return jax.lax.scan(lambda _, row: (None, m.fc(row)), None, x)[1]

    model = fnn.with_precision(Custom(forward, fc=nn.Linear(1, 1)), compute="bfloat16")
    grads = jax.grad(lambda p: model.apply(p, jnp.ones((3000, 1))).mean())(model.init(KEY))
    assert_close(grads, jax.tree.map(np.ones_like, grads), 0.01)


def test_float16_trains_in_microbatches_as_it_does_whole():
    model = fnn.with_precision(nn.Linear(3, 3), compute="float16")
    x = abs(normal(10, 4096, 3)) / 3
    whole, parts = (
        fnn.fit(model, REGRESSION, optax.sgd(0.1), [(x, x)] * 10, microbatches=n, progress=False)[0]
        for n in (1, 4)
    )
    assert_close(parts.params, whole.params, 2e-3)
    assert parts.opt_state.loss_scale == whole.opt_state.loss_scale


def test_a_skipped_step_leaves_the_buffers_alone():
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm(8), nn.Linear(8, 1))
    model = fnn.with_precision(net, compute="float16")
    state, step = fresh(model), jax.jit(fnn.make_step(model, REGRESSION, optax.sgd(0.1)))
    for inputs, targets in (6e4, 0), (1, 1e4):
        after, _ = step(state, (normal(16, 4) * inputs, np.full(16, targets, "f4")))
        assert_identical((after.params, after.buffers), (state.params, state.buffers))


def test_training_half_precision_parameters_warns_and_adapters_are_float32():
    base = fnn.with_precision(stateful_net(), compute="bfloat16", params="bfloat16")
    with pytest.warns(UserWarning, match="trained in bfloat16"):
        fnn.fit(base, CLASSIFICATION, optax.adam(1e-3), [blobs()], progress=False)
    model, params = fnn.add_lora(base, base.init(KEY), "out", KEY)
    assert dtypes([params["out"]["lora_a"], params["out"]["lora_b"]]) == {"float32"}
    assert dtypes(fnn.add_lora(base, base.init(KEY), "out", KEY, dtype="bfloat16")[1]) == {
        "bfloat16"
    }
    optimizer = fnn.optim.freeze(optax.adam(1e-5), "!**/lora_*")
    state, _ = fnn.fit(model, CLASSIFICATION, optimizer, [blobs()], progress=False)
    with pytest.warns(UserWarning, match="out/weight is bfloat16, which rounds away"):
        fnn.merge_lora(model, state.params)


def test_float64_without_jaxs_setting_is_refused():
    with pytest.raises(ValueError, match="jax_enable_x64"):
        fnn.with_precision(nn.Tanh(), compute="float64").apply({}, jnp.ones(1))
