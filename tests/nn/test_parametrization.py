import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnn
from fnn import nn
from tests.support import (
    KEY,
    Custom,
    assert_close,
    assert_identical,
    normal,
    stateful_net,
    training,
)


class Positive(fnn.Module):
    def __call__(self, stored):
        return jnp.exp(stored)

    def invert(self, weight):
        return jnp.log(weight), {}


def tied(self, x):
    return self.lstm(self.tower(x))[0] @ self.table.weight.T


PLAIN = Custom(
    tied,
    tower=nn.Repeat(nn.Remat(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm(4))), 2),
    lstm=nn.LSTM(4, 3),
    table=nn.Embedding(5, 3),
)
WEIGHTS, X = ["**/weight", "!tower/1"], normal(2, 3, 4)
predict = jax.jit(fnn.predict, static_argnums=0)


@pytest.mark.thorough
def test_weight_norm_changes_no_output_and_folds_back():
    model = fnn.parametrize(PLAIN, WEIGHTS, nn.WeightNorm)
    plain = jax.jit(PLAIN.init)(KEY), jax.tree.map(lambda x: x + 0.5, PLAIN.init_buffers())
    params, buffers = fnn.init_parametrizations(model, *plain)
    assert_close(params, jax.jit(model.init)(KEY))
    assert_close(predict(model, params, buffers, X), predict(PLAIN, *plain, X))
    assert pickle.loads(pickle.dumps(model)) == model != PLAIN

    moved = jax.tree.map(lambda x: x + normal(*x.shape), params)
    folded = fnn.merge_parametrizations(model, moved, buffers)
    assert folded[0] == PLAIN
    assert_close(predict(*folded, X), predict(model, moved, buffers, X))
    lengths = np.linalg.norm(folded[1]["tower"]["0"]["weight"], axis=1)
    assert_close(lengths, abs(moved["tower"]["0"]["weight_parametrization"]["scale"]))


def test_spectral_norm_follows_the_weight_through_training():
    model = fnn.parametrize(nn.Repeat(nn.Linear(4, 4), 2), "weight", nn.SpectralNorm)
    objective = fnn.supervised(fnn.losses.squared_error)
    state, _ = fnn.fit(model, objective, optax.sgd(0.003), [(X, -X)] * 30, progress=False)
    assert np.asarray(state.buffers["weight_parametrization"]["u"]).all()
    for buffers in state.buffers, model.init_buffers():
        weights = fnn.merge_parametrizations(model, state.params, buffers)[1]["weight"]
        assert_close(np.linalg.norm(weights, 2, (1, 2)), np.ones(2), 1e-3)


def test_a_module_of_ones_own_with_and_without_an_inverse():
    layer = nn.Linear(3, 3, weight_init=fnn.init.Constant(2.0))
    positive = fnn.parametrize(layer, "weight", Positive())
    assert_close(positive.init(KEY)["weight"], np.full((3, 3), np.log(2)))
    assert_close(positive.apply(positive.init(KEY), np.eye(3)), np.full((3, 3), 2))
    upper = fnn.parametrize(layer, "weight", nn.Sequential(jnp.triu))
    assert_close(upper.apply(layer.init(KEY), np.eye(3)), np.triu(np.full((3, 3), 2)))


def test_it_runs_in_float32_and_leaves_other_layers_their_keys():
    seen = []
    noting = nn.Sequential(lambda w: seen.append(w.dtype) or w, nn.Dropout(1e-9))
    plain = fnn.with_precision(stateful_net(), compute=jnp.bfloat16)
    model = fnn.parametrize(plain, "hidden", noting)
    outputs = [m.run(plain.init(KEY), training(m), X)[0] for m in (plain, model, nn.Remat(model))]
    assert_identical(outputs[1], outputs[0])
    assert_close(outputs[2], outputs[0], 0.02)
    assert seen == [np.float32] * 2


def test_weights_of_zero_stay_finite_and_can_learn():
    layer = nn.Linear(4, 2, weight_init=fnn.init.Constant())
    for kind in nn.SpectralNorm, nn.WeightNorm:
        model = fnn.parametrize(layer, "weight", kind)
        grads = jax.grad(lambda p, m=model: m.run(p, training(m), X)[0].sum())(model.init(KEY))
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(grads))
    moved = jax.tree.map(lambda p, g: p - 1e-6 * g, model.init(KEY), grads)
    assert 0 < abs(fnn.merge_parametrizations(model, moved, {})[1]["weight"]).max() < 1e-4


def test_a_weight_is_not_inverted_twice():
    class Positive(fnn.Module):
        def __call__(self, weight):
            return jnp.exp(weight)

        def invert(self, weight):
            return jnp.log(weight), {}

    plain = nn.Sequential(norm=nn.LayerNorm(4), fc=nn.Linear(4, 2))
    first = fnn.parametrize(plain, "norm/weight", Positive())
    second = fnn.parametrize(first, "fc/weight", nn.WeightNorm)
    arrays = fnn.init_parametrizations(first, plain.init(KEY), {})
    with pytest.raises(fnn.ArgumentError, match="only="):
        fnn.init_parametrizations(second, *arrays)
    params, _ = fnn.init_parametrizations(second, *arrays, only="fc")
    assert_close(second.apply(params, X), plain.apply(plain.init(KEY), X))


def test_any_cell_sees_one_weight_through_a_sequence():
    class Own(nn.LSTMCell):
        def __call__(self, x, state=None):
            return super().__call__(x, state)

    def outputs(cell):
        model = fnn.parametrize(nn.RNN(cell(4, 4)), "**/hidden/weight", nn.Dropout(0.5))
        return model.run(model.init(KEY), training(model), normal(2, 5, 4))[0][0]

    assert_close(outputs(Own), outputs(nn.LSTMCell))


def test_mistakes_are_named():
    layer = nn.Linear(3, 2)
    model = fnn.parametrize(layer, "weight", nn.WeightNorm)
    adapted = fnn.add_lora(*(net := nn.Sequential(model), net.init(KEY)), "0", KEY)
    for attempt, message in [
        (lambda: fnn.parametrize(layer, "**", nn.WeightNorm), "two or more axes"),
        (
            lambda: fnn.parametrize(model, "weight", nn.SpectralNorm),
            "has a parametrization already",
        ),
        (
            lambda: fnn.parametrize(layer, "weight", nn.Sequential(jnp.sum)).apply(
                layer.init(KEY), X
            ),
            "must return",
        ),
        (lambda: fnn.merge_parametrizations(layer, layer.init(KEY), {}), "no parametrization"),
        (lambda: fnn.init_parametrizations(model, {}, {}), "missing: weight"),
        (lambda: fnn.merge_lora(*adapted), "fnn.merge_parametrizations first"),
    ]:
        with pytest.raises(ValueError, match=message):
            attempt()
