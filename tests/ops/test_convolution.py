import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn.ops import conv_direct, conv_transformed, convolution
from tests.support import arrays, assert_close, cases, hwio, nhwc, normal

# Each lowering, and which (spatial rank, groups, inputs per group) it takes.
LOWERINGS = {
    conv_direct.plain: lambda rank, groups, inputs: True,
    conv_direct.canonical: lambda rank, groups, inputs: True,
    conv_direct.unfolded: lambda rank, groups, inputs: True,
    conv_direct.depthwise: lambda rank, groups, inputs: inputs == 1,
    conv_transformed.banded: lambda rank, groups, inputs: rank == 2 and groups == 1,
    conv_transformed.spectral: lambda rank, groups, inputs: rank == 2 and groups == 1,
    conv_transformed.winograd: lambda rank, groups, inputs: rank == 2 and groups == 1,
}
EACH_LOWERING = pytest.mark.parametrize("lowering", LOWERINGS, ids=lambda f: f.__name__)


@pytest.fixture
def force(monkeypatch):
    return lambda lowering: monkeypatch.setattr(convolution, "choose", lambda *_: lowering)


def by_definition(x, w, stride, padding, dilation, groups):
    """The convolution in float64, an output position at a time."""
    x, w = np.pad(np.float64(x), [(0, 0), *padding, (0, 0)]), np.float64(w)
    spans = (np.array(w.shape[:-2]) - 1) * dilation + 1
    y = np.zeros((len(x), *(x.shape[1:-1] - spans) // stride + 1, w.shape[-1]))
    kernel = w.reshape(-1, w.shape[-2], groups, w.shape[-1] // groups)
    for position in np.ndindex(y.shape[1:-1]):
        starts = np.array(position) * stride
        patch = x[:, *map(slice, starts, starts + spans, dilation)]
        patch = patch.reshape(len(x), -1, groups, w.shape[-2])
        y[:, *position] = np.einsum("nkgi,kigo->ngo", patch, kernel).reshape(len(x), -1)
    return y


def random_problem(rng, takes):
    while not takes(*(choice := [int(rng.integers(1, 4)) for _ in range(3)])):
        pass
    rank, groups, inputs = choice
    window, stride, dilation = (rng.integers(1, top, rank) for top in (6 - rank, 4, 3))
    size = (window - 1) * dilation + stride + rng.integers(0, 4, rank)
    x = rng.normal(size=(rng.integers(1, 4), *size, groups * inputs)).astype("f4")
    w = rng.normal(size=(*window, inputs, groups * rng.integers(1, 4))).astype("f4")
    padding = rng.integers(0, 4, (rank, 2)).tolist()
    options = {"stride": stride.tolist(), "padding": padding, "dilation": dilation.tolist()}
    return x, w, options | {"groups": groups}


def with_gradients(fn, inputs, dy):
    @jax.jit
    def run(inputs, dy):
        y, back = jax.vjp(fn, *inputs)
        return y, *back(dy)

    return run(inputs, dy)


@cases("conv2d")
def test_every_lowering_matches_fluid(name, case, force):
    ref, padding = arrays("conv2d", name), case["padding"]
    if isinstance(padding, list) and len(padding) == 4:
        padding = [padding[:2], padding[2:]]
    # With SAME, Paddle ignores the dilation.
    dilation = 1 if "quirk" in case else case["dilation"]
    options = {"stride": case["stride"], "dilation": dilation, "groups": case["groups"]}
    layer = fnn.nn.Conv2d(
        case["x_shape"][1],
        case["out_channels"],
        case["kernel"],
        padding=padding,
        bias=case["bias"],
        **options,
    )
    params, grads = {"weight": hwio(ref["w"])}, {"weight": hwio(ref["dw"])}
    if case["bias"]:
        params["bias"], grads["bias"] = ref["b"], ref["db"]
    for lowering, takes in LOWERINGS.items():
        if takes(2, case["groups"], ref["w"].shape[1]):
            force(lowering)
            got = with_gradients(layer.apply, (params, nhwc(ref["x"])), nhwc(ref["dy"]))
            assert_close(got, (nhwc(ref["y"]), grads, nhwc(ref["dx"])))


def test_same_padding_respects_dilation():
    x, w = normal(1, 9, 9, 2), normal(3, 3, 2, 2)
    expected = by_definition(x, w, [1, 1], [(2, 2), (2, 2)], [2, 2], 1)
    assert_close(fnn.ops.conv(x, w, padding="SAME", dilation=2), expected)


@EACH_LOWERING
@pytest.mark.parametrize("seed", range(6))
def test_random_shapes_match_the_definition_in_values_and_gradients(lowering, seed, force):
    x, w, options = random_problem(np.random.default_rng(seed), LOWERINGS[lowering])
    expected, conv = by_definition(x, w, **options), functools.partial(fnn.ops.conv, **options)
    dy = normal(*expected.shape)
    force(conv_direct.plain)
    plain = with_gradients(conv, (x, w), dy)
    force(lowering)
    got = with_gradients(conv, (x, w), dy)
    assert_close(got[0], expected)
    assert_close(got, plain)


@pytest.mark.parametrize("lowering", [conv_transformed.banded, conv_transformed.spectral])
@pytest.mark.parametrize("seed", range(2))
def test_the_forms_for_long_batches_match_the_definition(lowering, seed, force):
    x, w, options = random_problem(np.random.default_rng(seed), LOWERINGS[lowering])
    x = normal(33, *np.add(x.shape[1:-1], 8), x.shape[-1])
    expected, conv = by_definition(x, w, **options), functools.partial(fnn.ops.conv, **options)
    dy = normal(*expected.shape)
    force(conv_direct.plain)
    plain = with_gradients(conv, (x, w), dy)
    force(lowering)
    assert_close(with_gradients(conv, (x, w), dy), (expected, *plain[1:]))


@EACH_LOWERING
def test_every_lowering_works_under_every_transform(lowering, force):
    x, w = normal(2, 5, 4, 1), normal(3, 3, 1, 2)

    def loss(x, w):
        return jnp.sin(fnn.ops.conv(x, w, padding=1)).sum()

    def everything(x, w):
        grad = jax.grad(loss, (0, 1))
        xs, ws = jnp.stack([x, -2 * x]), jnp.stack([w, w / 3])
        return (
            jax.jvp(loss, (x, w), (x / 2, w**2)),
            jax.hessian(loss, (0, 1))(x, w),
            jax.vmap(grad)(xs, ws),
            jax.vmap(grad, (0, None))(xs, w),
            jax.lax.scan(lambda w, x: (w - 0.1 * grad(x, w)[1], None), w, xs)[0],
            jax.grad(lambda w: jax.lax.map(jax.checkpoint(lambda x: loss(x, w)), xs).sum())(w),
        )

    force(conv_direct.plain)
    expected = jax.jit(functools.partial(everything))(x, w)
    force(lowering)
    assert_close(jax.jit(functools.partial(everything))(x, w), expected)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "lowering"),
    [
        ((64, 28, 28, 1), (5, 5, 1, 20), conv_transformed.banded),
        ((64, 12, 12, 20), (5, 5, 20, 50), conv_transformed.spectral),
        ((32, 18, 18, 64), (3, 3, 64, 64), conv_transformed.winograd),
    ],
)
def test_transforms_are_kept_from_where_exactness_matters(x_shape, w_shape, lowering):
    def chosen(dtype=jnp.float32, algorithm="auto", padding=0):
        windows = convolution.Windows.over(x_shape, w_shape[:2], 1, padding)
        return convolution.choose(x_shape, w_shape, dtype, windows, algorithm)

    assert chosen() is lowering
    exact = [chosen(jnp.bfloat16), chosen(jnp.int32), chosen(algorithm="direct")]
    exact.append(chosen(padding=[(1, 0), (0, 0)]))
    assert {f.__module__ for f in exact} == {conv_direct.__name__}


def test_direct_keeps_zeros_exact_and_a_nan_in_its_windows():
    x = np.zeros((64, 12, 12, 20), "f4")
    x[:, 0, 0], x[0, 11, 11] = 1, np.nan
    y = np.asarray(fnn.ops.conv(x, normal(5, 5, 20, 50), algorithm="direct"))
    assert np.argwhere(np.isnan(y).any(-1)).tolist() == [[0, 7, 7]]
    assert not y[1:, 1:].any()


def test_integers_are_exact_and_half_precision_keeps_its_type():
    x, w = np.full((1, 3, 1), 2**25 + 1, np.int32), np.ones((2, 1, 1), np.int32)
    assert fnn.ops.conv(x, w).ravel().tolist() == [2**26 + 2] * 2
    x, w = jnp.bfloat16(normal(2, 6, 6, 3)), jnp.bfloat16(normal(3, 3, 3, 4))
    y = fnn.ops.conv(x, w)
    assert y.dtype == jnp.bfloat16
    assert_close(y, by_definition(x, w, [1, 1], [(0, 0)] * 2, [1, 1], 1), 2**-8)


def test_any_number_of_batch_axes_works():
    x, w = normal(2, 3, 5, 5, 2), normal(3, 3, 2, 4)
    expected = by_definition(x[1], w, [1, 1], [(0, 0)] * 2, [1, 1], 1)
    assert_close(fnn.ops.conv(x, w)[1], expected)
    assert_close(fnn.ops.conv(x[1, 0], w), expected[0])
    assert fnn.ops.conv(x[0, :0], w).shape == (0, 3, 3, 4)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_accelerators_get_xlas_own_convolution(platform):
    traced = jax.jit(fnn.ops.conv).trace(normal(64, 12, 12, 20), normal(5, 5, 20, 50))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.convolution" in text
    assert "dot_general" not in text


@pytest.mark.parametrize("seed", range(100, 108))
def test_the_gradients_for_large_inputs_equal_the_plain_ones(seed, force, monkeypatch):
    monkeypatch.setattr(conv_direct, "_MAX_TERMS", 25)
    monkeypatch.setattr(conv_direct, "_MANY_POSITIONS", 0)
    x, w, options = random_problem(np.random.default_rng(seed), lambda rank, *_: rank < 3)
    dy, results = normal(*by_definition(x, w, **options).shape), []
    for lowering in (conv_direct.canonical, conv_direct.plain):
        force(lowering)
        results.append(with_gradients(functools.partial(fnn.ops.conv, **options), (x, w), dy))
    assert_close(*results)
