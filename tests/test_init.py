import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn import init
from tests.support import CASES, KEY, assert_close, assert_identical

OBSERVED = CASES["initializers"]["observed"]
RANDOM = [
    init.Normal(1.5, 0.25),
    init.TruncatedNormal(),
    init.Uniform(),
    init.Xavier(),
    init.Kaiming(),
    init.Orthogonal(),
]


def assert_moments(values, mean, std, kurtosis):
    values = np.float64(values)
    assert values.mean() == pytest.approx(mean, abs=0.02 * std)
    assert values.std() == pytest.approx(std, rel=0.02)
    assert (((values - values.mean()) / values.std()) ** 4).mean() == pytest.approx(
        kurtosis, abs=0.1
    )


@pytest.mark.parametrize(
    ("initializer", "mean", "std", "kurtosis"),
    [
        (init.Normal(), 0, 1, 3),
        (init.Normal(1.5, 0.25), 1.5, 0.25, 3),
        (init.TruncatedNormal(1, 2), 1, 2 * 0.8796, 2.366),
        (init.Uniform(2, 5), 3.5, 3 / 12**0.5, 1.8),
        (init.Xavier(), 0, (2 / (800 + 1600)) ** 0.5, 1.8),
        (init.Xavier(distribution="normal", gain=2), 0, 2 * (2 / 2400) ** 0.5, 3),
        (init.Kaiming(), 0, (2 / 800) ** 0.5, 3),
        (init.Kaiming(distribution="uniform", mode="fan_out", negative_slope=1), 0, 1 / 40, 1.8),
    ],
)
def test_draws_have_the_moments_of_their_distribution(initializer, mean, std, kurtosis):
    assert_moments(initializer(KEY, (5, 5, 32, 64), jnp.float32), mean, std, kurtosis)


@pytest.mark.parametrize(
    ("layer", "name"), [(fnn.nn.Linear(300, 200), "Linear"), (fnn.nn.Conv2d(32, 64, 5), "Conv2D")]
)
def test_layer_defaults_match_paddles(layer, name):
    params, seen = layer.init(KEY), OBSERVED[name]["weight"]
    assert_moments(params["weight"], 0, seen["std"], seen["kurtosis"])
    assert not params["bias"].any()


def test_the_fans_are_those_of_jaxs_initializers():
    shape = (3, 2, 4, 5)
    assert_close(init.Xavier()(KEY, shape), jax.nn.initializers.glorot_uniform()(KEY, shape))
    he_uniform = jax.nn.initializers.he_uniform()
    assert_close(init.Kaiming(distribution="uniform")(KEY, shape), he_uniform(KEY, shape))


def test_orthogonal_columns_are_orthogonal():
    matrix = np.float64(init.Orthogonal(gain=2)(KEY, (3, 4, 5))).reshape(12, 5)
    assert_close(matrix.T @ matrix, 4 * np.eye(5))


@pytest.mark.parametrize("case", OBSERVED["Constant"])
def test_a_constant_in_float16_is_the_nearest_value(case):
    bits = np.asarray(init.Constant(case["value"])(KEY, (), jnp.float16)).view(np.uint16)
    assert bits == int(case["ieee_nearest_float16_bits"], 16)


@pytest.mark.parametrize("initializer", RANDOM, ids=repr)
def test_half_precision_is_drawn_in_float32_and_jit_agrees(initializer):
    wide = initializer(KEY, (6, 5), jnp.float32)
    for dtype in (jnp.float16, jnp.bfloat16):
        assert_identical(initializer(KEY, (6, 5), dtype), wide.astype(dtype))
    layer = fnn.nn.Linear(6, 5, weight_init=initializer, bias_init=init.Constant(1))
    assert_close(jax.jit(layer.init)(KEY), layer.init(KEY), 1e-6)
    assert {initializer: 1}[pickle.loads(pickle.dumps(initializer))] == 1


@pytest.mark.parametrize("initializer", [i for i in RANDOM if "Orth" not in repr(i)], ids=repr)
def test_values_cut_from_a_longer_draw_equal_those_of_an_exact_one(initializer, monkeypatch):
    shapes = (1, 1), (13, 5), (300, 301)
    cut = [initializer(KEY, shape) for shape in shapes]
    monkeypatch.setattr(init, "_STOCK_SIZES", (0,))
    assert_identical(cut, [initializer(KEY, shape) for shape in shapes])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: init.Normal(std=-1), "std"),
        (lambda: init.Uniform(1, 0), "high"),
        (lambda: init.Xavier(distribution="gauss"), "one of"),
        (lambda: init.Kaiming()(KEY, (3,)), "inputs and outputs"),
        (lambda: init.Normal()(KEY, (3,), jnp.int32), "draws floats"),
        (lambda: init.Constant(0.5)(KEY, (3,), jnp.int32), "does not fit"),
        (lambda: fnn.param((3,), init.Normal), r"such as fnn.init.Normal\(\)"),
        (lambda: fnn.nn.Linear(1, 1, dtype=jnp.float64).init(KEY), "jax_enable_x64"),
    ],
)
def test_bad_options_raise(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_constant_beyond_its_type_names_the_type():
    with pytest.raises(fnn.ArgumentError, match="is int8, "):
        init.Constant(300)(KEY, (2,), jnp.int8)
