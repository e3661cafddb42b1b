"""Half precision in code of the user's own, and steps that must leave things as they are."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnn
from fnn import init, nn
from tests.support import KEY, REGRESSION, Custom, assert_close, assert_identical, normal


def gradients(model, params, batch):
    state = fnn.TrainState.create(model, optax.sgd(1), KEY, params=params)
    return jax.jit(lambda *both: fnn.compute_gradients(model, REGRESSION, *both)[0])(state, batch)


def assert_bfloat16_follows(model, params, batch):
    half = fnn.with_precision(model, compute="bfloat16")
    assert_close(gradients(half, params, batch), gradients(model, params, batch), 0.02)


def test_a_parameter_that_a_scan_closes_over():
    def forward(self, x):
        def step(h, x):
            return (jnp.tanh(x + h * self.gain + self.bias),) * 2

        return jax.lax.scan(step, x[0], x)[1]

    model = Custom(forward, **{n: fnn.param((4,), init.Constant(0.3)) for n in ("gain", "bias")})
    assert_bfloat16_follows(model, model.init(KEY), (normal(3000, 2, 4), np.ones((3000, 2, 4))))


def test_a_gru_with_a_long_memory():
    model = Custom(lambda self, x: self.gru(x)[0], gru=nn.GRU(3, 4))
    params = model.init(KEY)
    params["gru"]["forward"]["input"]["bias"] += np.repeat(np.float32([0, 5, 0]), 4)
    assert_bfloat16_follows(model, params, (normal(4, 600, 3), np.ones((4, 600, 4))))


def test_shard_map_inside_a_model():
    mesh, split = jax.sharding.Mesh(jax.devices()[:2], "d"), jax.P("d")
    times = jax.shard_map(jnp.multiply, mesh=mesh, in_specs=(split, jax.P()), out_specs=split)
    model = Custom(lambda self, x: times(x, self.w), w=fnn.param((3,), init.Constant(2.0)))
    assert_bfloat16_follows(model, model.init(KEY), (normal(4, 3), normal(4, 3)))


def test_one_pixel_that_wins_many_windows():
    x = jnp.zeros((1, 1799, 1), jnp.bfloat16).at[0, 899].set(1)
    grad = jax.grad(lambda x: fnn.ops.max_pool(x, 900, stride=1).sum())(x)
    assert grad.max() == 900


def test_a_small_adapter_in_a_half_precision_lstm_has_its_effect():
    lstm, x = nn.LSTM(4, 4, dtype="bfloat16"), normal(2, 5, 4)
    model, params = fnn.add_lora(lstm, lstm.init(KEY), "**/hidden", KEY, rank=2)
    params["forward"]["hidden"]["lora_b"] += 1e-4
    wide = fnn.with_precision(model, compute="float32")
    assert_close(model.apply(params, x), wide.apply(jax.tree.map(jnp.float32, params), x), 1e-6)


def test_float16_without_loss_scaling_is_warned_of():
    model = nn.Linear(3, 1)
    with pytest.warns(UserWarning, match="float16 without loss scaling"):
        gradients(model, model.init(KEY), (np.float16(normal(4, 3)), normal(4)))


def test_a_nan_batch_does_not_lower_the_loss_scale():
    model, optimizer = fnn.with_precision(nn.Linear(3, 1), compute="float16"), optax.sgd(1)
    state = fnn.TrainState.create(model, optimizer, KEY)
    step = jax.jit(fnn.make_step(model, REGRESSION, optimizer))
    after, _ = step(state, (normal(4, 3) * np.nan, normal(4)))
    assert_identical((after.params, after.opt_state), (state.params, state.opt_state))


def test_a_step_that_is_skipped_for_its_gradient_leaves_the_statistics():
    zero = fnn.param((), init.Constant(0.0))
    model = Custom(lambda self, x: self.norm(x) + jnp.sqrt(self.w**2), norm=nn.BatchNorm(2), w=zero)
    state = fnn.TrainState.create(model, optax.apply_if_finite(optax.sgd(1), 9), KEY)
    _, after, metrics = fnn.compute_gradients(model, REGRESSION, state, (normal(8, 2),) * 2)
    assert np.isfinite(metrics["loss"])
    assert_identical(after.buffers, state.buffers)


def test_a_call_from_a_mixin_obeys_the_policy():
    class Mixin:
        def __call__(self, x):
            return x

    class Layer(Mixin, fnn.Module):
        pass

    assert fnn.with_precision(Layer(), compute="bfloat16").apply({}, jnp.float32(1.001)) == 1
