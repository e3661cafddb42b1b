import math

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
    arrays,
    assert_close,
    assert_identical,
    normal,
    training,
)


def test_flatten_and_linear_match_fluids_fc():
    ref, net = arrays("ops", "fc_rank3"), nn.Sequential(nn.Flatten(), nn.Linear(15, 2))
    assert_close(net.apply({"1": {"weight": ref["w"], "bias": ref["b"]}}, ref["x"]), ref["y"])


@pytest.mark.parametrize(
    ("layer", "formula"),
    [
        (nn.ReLU(), lambda x: np.maximum(x, 0)),
        (nn.LeakyReLU(0.2), lambda x: np.maximum(x, 0.2 * x)),
        (nn.ELU(2.0), lambda x: np.where(x > 0, x, 2 * np.expm1(x))),
        (nn.GELU(), lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2),
        (nn.SiLU(), lambda x: x / (1 + np.exp(-x))),
        (nn.Sigmoid(), lambda x: 1 / (1 + np.exp(-x))),
        (nn.Tanh(), np.tanh),
        (nn.Softmax(), lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True)),
        (nn.LogSoftmax(), lambda x: x - np.log(np.exp(x).sum(-1, keepdims=True))),
    ],
    ids=lambda value: type(value).__name__,
)
def test_activations_follow_their_formulas(layer, formula):
    assert_close(layer.apply({}, normal(3, 7)), formula(np.float64(normal(3, 7))))


def test_relus_gradient_at_zero_is_zero():
    assert jax.grad(nn.ReLU())(0.0) == 0


def test_dropout_keeps_the_mean_and_does_nothing_in_evaluation():
    layer, x = nn.Dropout(0.2), jnp.ones(100_000)
    y, _ = layer.run({}, training(layer), x)
    assert np.unique(y).tolist() == [0, 1.25]
    assert (y == 0).mean() == pytest.approx(0.2, abs=0.005)
    assert_identical(layer.apply({}, x), x)


def test_batch_norm_normalizes_tracks_and_evaluates_as_defined():
    layer, x = nn.BatchNorm(3, momentum=0.25), normal(4, 5, 3) * 3 + 100
    params, wide = {"weight": normal(3), "bias": normal(3, seed=1)}, np.float64(x).reshape(-1, 3)

    def expected(mean, var):
        return (x - mean) / np.sqrt(var + 1e-5) * params["weight"] + params["bias"]

    y, ctx = layer.run(params, training(layer), x)
    assert_close(y, expected(wide.mean(0), wide.var(0)))
    buffers = {"mean": 0.25 * wide.mean(0), "var": 0.75 + 0.25 * wide.var(0, ddof=1)}
    assert_close(ctx.buffers, buffers)
    assert_close(fnn.predict(layer, params, ctx.buffers, x), expected(**buffers))
    _, after = layer.run(params, fnn.Context(train=False, buffers=ctx.buffers), x)
    assert_identical(after.buffers, ctx.buffers)


def test_batch_norm_refuses_to_train_on_one_value():
    layer = nn.BatchNorm(3)
    with pytest.raises(ValueError, match="drop_last"):
        layer.run(layer.init(KEY), training(layer), jnp.ones((1, 3)))


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (nn.Linear(13, 1), (20, 12), r"expected an input of shape \(\.\.\., 13\); got \(20, 12\)$"),
        (nn.Conv2d(3, 4, 3), (8, 3, 32, 32), r"got \(8, 3, 32, 32\).*channels-first"),
        (nn.BatchNorm(3), (8, 3, 32, 32), "channels-first"),
        (nn.Conv2d(1, 4, 3), (8, 28, 28), "no channel axis"),
        (nn.Conv2d(1, 4, 3), (8, 784), "2 spatial axes"),
        (nn.Conv2d(1, 4, 5), (8, 4, 9, 1), r"window spans \(5, 5\)"),
        (nn.Conv2d(1, 4, 3, dilation=3), (8, 6, 9, 1), r"window spans \(7, 7\)"),
        (nn.MaxPool2d(2), (8, 1, 9, 1), "window spans"),
        (nn.AvgPool2d(3), (8, 9, 2, 1), "window spans"),
        (nn.GlobalAvgPool(), (8, 3), "spatial"),
    ],
)
def test_a_wrong_shape_names_the_layer_and_the_cause(layer, shape, message):
    net = nn.Sequential(body=nn.Sequential(layer))
    with pytest.raises(ValueError, match=rf"^body/0 \({type(layer).__name__}\): .*{message}"):
        fnn.predict(net, net.init(KEY), net.init_buffers(), jnp.ones(shape))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Dropout(1.5), "between 0 and 1"),
        (lambda: nn.Dropout(1), "drop everything"),
        (lambda: nn.Dropout(math.nan), "between 0 and 1"),
        (lambda: nn.Conv2d(3, 4, 3, padding="SAEM"), "Did you mean 'SAME'"),
        (lambda: nn.Conv2d(3, 4, 3, padding=[1, 1, 2, 2]), r"2 \(before, after\) pairs"),
        (lambda: nn.Conv2d(3, 4, 3, padding=-1), "at least 0"),
        (lambda: nn.Conv2d(4, 6, 3, groups=4), "must divide"),
        (lambda: nn.Conv2d(4, 6, (3, 3, 3)), "window must be one integer or 2"),
        (lambda: nn.Conv2d(4, 6, 3, stride=0), "stride"),
        (lambda: nn.Conv2d(4, 6, 3, algorithm="fast"), "algorithm"),
        (lambda: nn.MaxPool2d(2, padding=2), "smaller than the window"),
        (lambda: nn.Linear(2.0, 3), "in_features"),
        (lambda: nn.BatchNorm(3, momentum=2), "momentum"),
        (lambda: nn.Sequential([nn.ReLU()]), "must be a Module instance"),
        (lambda: nn.Sequential(nn.ReLU), "must be a Module instance"),
    ],
)
def test_bad_options_raise_at_construction(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_layer_computes_in_the_float_type_of_its_input():
    model = fnn.models.LeNet()
    for given, expected in [(jnp.bfloat16,) * 2, (jnp.float16,) * 2, (jnp.uint8, jnp.float32)]:
        params = jax.eval_shape(model.init, KEY)
        assert (
            jax.eval_shape(model.apply, params, jnp.ones((1, 28, 28, 1), given)).dtype == expected
        )


@pytest.mark.parametrize("bad", [5, -1])
def test_a_token_id_out_of_range_is_never_a_plausible_number(bad):
    model = nn.Sequential(embed=nn.Embedding(5, 3))
    params, ids = model.init(KEY), np.array([[0, bad]])
    message = rf"embed \(Embedding\): id {bad} is outside the range 0 to 4"
    with pytest.raises(ValueError, match=message):
        model.apply(params, ids)
    assert np.isnan(jax.jit(model.apply)(params, ids)).all(-1).tolist() == [[False, True]]
    with pytest.raises(fnn.Diverged, match=message):
        fnn.fit(model, CLASSIFICATION, optax.sgd(1), [(ids, ids * 0)], progress=False)


def test_padding_cannot_reach_a_recurrent_layer_and_a_bad_length_shows():
    layer, x = nn.LSTM(2, 3, bidirectional=True), normal(2, 4, 2)
    params, x[1, 2:] = layer.init(KEY), np.nan
    run = jax.jit(lambda params, lengths: layer.apply(params, x, lengths=lengths)[0])
    assert_close(run(params, np.array([4, 2]))[1:, :2], layer.apply(params, x[1:, :2])[0])
    grads = jax.grad(lambda p: run(p, np.array([4, 2])).sum())(params)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(grads))
    assert np.isnan(run(params, np.array([5, -1]))).all()
    with pytest.raises(ValueError, match="length 5 is outside the range 0 to 4"):
        layer.apply(params, x, lengths=np.array([5, 2]))


def test_narrow_integers_are_checked_against_the_whole_range():
    layer = nn.GRU(1, 1)
    outputs, _ = layer.apply(layer.init(KEY), jnp.ones((1, 300, 1)), lengths=np.uint8([200]))
    assert (outputs != 0).sum() == 200


def test_gelu_takes_pytorchs_spellings():
    for spelling, expected in ("none", 0.8413447), ("tanh", 0.8411920):
        assert nn.GELU(approximate=spelling).apply({}, 1.0) == pytest.approx(expected, abs=1e-6)
    with pytest.raises(fnn.ArgumentError, match="'none', 'tanh'"):
        nn.GELU(approximate="exact")


def test_rotary_refuses_a_bad_base_and_positions_of_another_batch():
    x = np.ones((2, 5, 1, 4))
    for base in -1.0, 0, jnp.float32(-1):
        with pytest.raises(fnn.ArgumentError, match="base must be positive"):
            fnn.ops.rotary(x, np.arange(5), base=base)
    with pytest.raises(fnn.ShapeError, match=r"\(3, 5\)"):
        fnn.ops.rotary(x, np.ones((3, 5)))
    traced = jax.eval_shape(lambda base: fnn.ops.rotary(x, np.ones((1, 5)), base=base), 100.0)
    assert traced.shape == x.shape
