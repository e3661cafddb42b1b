import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from tests.ops.forms import EACH_FORM, EACH_KERNEL, FORMS, draws, using, with_gradients
from tests.support import arrays, assert_close, cases, nhwc, normal


@cases("pool2d")
def test_every_form_matches_fluid(name, case):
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
    for form in FORMS:
        with using(form):
            assert_close(with_gradients(layer, (x,), dy), (y, nhwc(ref["dx"])))


@EACH_KERNEL
@draws(30)
def test_the_kernel_matches_the_definition_at_edge_sizes(form, seed):
    rng = np.random.default_rng(seed)
    rank, channels = 1 + seed % 3, rng.choice([1, 3, 7, 8, 9, 16, 17, 33, 70])
    window, stride = rng.integers(1, 5, rank), rng.integers(1, 4, rank)
    size = window + rng.choice([0, 1, 9] + [300] * (rank == 1) + [40] * (rank == 2), rank)
    if seed % 5 < 2:  # each pixel in at most one window
        stride, size = window, size // window * window
    x = np.float32(rng.integers(-3, 3, (rng.choice([1, 3]), *size, channels)))
    padding = [rng.integers(0, k, 2).tolist() for k in window]
    padded = np.pad(x, [(0, 0), *padding, (0, 0)], constant_values=-np.inf)
    output = (padded.shape[1:-1] - window) // stride + 1
    cells = [np.s_[:, *map(slice, c, c + output * stride, stride)] for c in np.ndindex(*window)]
    shifts = np.stack([padded[cell] for cell in cells])
    dy, dx = normal(*shifts.shape[1:]), np.zeros(padded.shape)
    for i, cell in enumerate(cells):
        dx[cell] += dy * (shifts.argmax(0) == i)
    pool = functools.partial(
        fnn.ops.max_pool, window=window.tolist(), stride=stride.tolist(), padding=padding
    )
    with using(form):
        got = with_gradients(pool, (x,), dy)
    assert_close(got, (shifts.max(0), dx[np.isfinite(padded)].reshape(x.shape)))


@pytest.mark.parametrize("pool", [fnn.ops.max_pool, fnn.ops.avg_pool])
@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_with_ties_match_the_plain_form(pool, seed):
    rng = np.random.default_rng(seed)
    window = rng.integers(1, 4, 1 + seed % 3)
    stride = window if seed % 2 else rng.integers(1, 4, len(window))
    x = np.float32(rng.integers(-2, 2, (2, *window + rng.integers(0, 6, len(window)), 3)))
    padding = [rng.integers(0, k, 2).tolist() for k in window]
    options = {"stride": stride.tolist(), "padding": padding, "ceil_mode": seed % 4 < 2}
    fn = functools.partial(pool, window=window.tolist(), **options)
    dy = normal(*jax.eval_shape(fn, x).shape)
    with using("xla"):
        got = with_gradients(fn, (x,), dy)
    with using("plain"):
        assert_close(got, with_gradients(fn, (x,), dy))


@pytest.mark.thorough
@pytest.mark.parametrize("pool", [fnn.ops.max_pool, fnn.ops.avg_pool])
@pytest.mark.parametrize("stride", [1, 2])
def test_pooling_works_under_every_transform(pool, stride):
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

    with using("xla"):
        got = jax.jit(everything)(normal(1, 4, 5, 2))
    with using("plain"):
        assert_close(got, jax.jit(everything)(normal(1, 4, 5, 2)))


@EACH_FORM
def test_max_pool_keeps_a_nan_wherever_it_is(form):
    with using(form):
        assert np.isnan(fnn.ops.max_pool(jnp.array([[[1.0, jnp.nan], [jnp.nan, 1.0]]]), 2)).all()


def test_max_pool_handles_integers_and_half_precision():
    for dtype in (jnp.int8, jnp.bfloat16):
        y = fnn.ops.max_pool(jnp.array([[[-5], [-3], [-4]]], dtype), 2, padding=[(1, 0)])
        assert (y.dtype, y.ravel().tolist()) == (dtype, [-5, -3])


def test_avg_pool_of_bytes_does_not_overflow():
    assert fnn.ops.avg_pool(np.uint8([[[200], [255]]]), 2) == 227.5


def test_ceil_mode_keeps_a_window_that_overhangs_a_short_input():
    assert fnn.ops.avg_pool(jnp.array([[[1.0], [3.0]]]), 3, ceil_mode=True) == 2
