import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn.ops import pool_lowerings, pooling
from tests.ops.test_convolution import with_gradients
from tests.support import arrays, assert_close, cases, nhwc, normal


def use_plain_forms(monkeypatch):
    monkeypatch.setattr(pooling, "choose_max", lambda _: pool_lowerings.max_plain)
    monkeypatch.setattr(pooling, "choose_sum", lambda _: pool_lowerings.sum_plain)


@cases("pool2d")
def test_tuned_and_plain_forms_match_fluid(name, case, monkeypatch):
    ref, padding = arrays("pool2d", name), case["padding"]
    x, y, dy = (nhwc(ref[key]) for key in ("x", "y", "dy"))
    if isinstance(padding, list) and len(padding) == 4:
        padding = [padding[:2], padding[2:]]
    options = {"stride": case["stride"], "padding": padding, "ceil_mode": case["ceil_mode"]}
    if case["global_pooling"]:
        layer = fnn.nn.GlobalMaxPool() if case["type"] == "max" else fnn.nn.GlobalAvgPool()
        y, dy = y[:, 0, 0], dy[:, 0, 0]
    elif case["type"] == "max":
        layer = fnn.nn.MaxPool2d(case["kernel"], **options)
    else:
        layer = fnn.nn.AvgPool2d(case["kernel"], exclusive=case["exclusive"], **options)
    if "quirk" in case:  # Paddle keeps last windows that hold no input; fnn drops them
        y, dy = y[:, :-1, :-1], dy[:, :-1, :-1]
    assert_close(with_gradients(layer, (x,), dy), (y, nhwc(ref["dx"])))
    use_plain_forms(monkeypatch)
    assert_close(with_gradients(layer, (x,), dy), (y, nhwc(ref["dx"])))


@pytest.mark.parametrize("pool", [fnn.ops.max_pool, fnn.ops.avg_pool])
@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_with_ties_match_the_plain_form(pool, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    window = rng.integers(1, 4, 1 + seed % 3)
    stride = window if seed % 2 else rng.integers(1, 4, len(window))
    x = np.float32(rng.integers(-2, 2, (2, *window + rng.integers(0, 6, len(window)), 3)))
    padding = [rng.integers(0, k, 2).tolist() for k in window]
    options = {"stride": stride.tolist(), "padding": padding, "ceil_mode": seed % 4 < 2}
    fn = functools.partial(pool, window=window.tolist(), **options)
    dy = normal(*jax.eval_shape(fn, x).shape)
    got = with_gradients(fn, (x,), dy)
    use_plain_forms(monkeypatch)
    assert_close(got, with_gradients(fn, (x,), dy))


@pytest.mark.parametrize("pool", [fnn.ops.max_pool, fnn.ops.avg_pool])
@pytest.mark.parametrize("stride", [1, 2])
def test_pooling_works_under_every_transform(pool, stride, monkeypatch):
    def loss(x):
        return jnp.sin(pool(x, 2, stride=stride)).sum()

    def everything(x):
        xs = jnp.stack([x, -x])
        scanned = jax.lax.scan(lambda x, _: (x - jax.grad(loss)(x) / 9, None), x, length=2)[0]
        return (
            jax.jvp(loss, (x,), (x,)),
            jax.hessian(loss)(x),
            jax.vmap(jax.grad(loss))(xs),
            scanned,
        )

    got = jax.jit(functools.partial(everything))(normal(1, 4, 5, 2))
    use_plain_forms(monkeypatch)
    assert_close(got, jax.jit(functools.partial(everything))(normal(1, 4, 5, 2)))


def test_max_pool_keeps_nan_and_handles_integers_and_half_precision():
    assert np.isnan(fnn.ops.max_pool(jnp.array([[[1.0], [jnp.nan]]]), 2)).all()
    for dtype in (jnp.int8, jnp.bfloat16):
        y = fnn.ops.max_pool(jnp.array([[[-5], [-3], [-4]]], dtype), 2, padding=[(1, 0)])
        assert (y.dtype, y.ravel().tolist()) == (dtype, [-5, -3])


def test_avg_pool_of_bytes_does_not_overflow():
    assert fnn.ops.avg_pool(np.uint8([[[200], [255]]]), 2) == 227.5


def test_ceil_mode_keeps_a_window_that_overhangs_a_short_input():
    assert fnn.ops.avg_pool(jnp.array([[[1.0], [3.0]]]), 3, ceil_mode=True) == 2
