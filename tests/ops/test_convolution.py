import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn.ops.convolution import direct
from fnn.ops.convolution.contractions import Convolution
from fnn.ops.windows import Windows
from tests.ops import definitions
from tests.ops.forms import EACH_FORM, EACH_KERNEL, KERNELS, draws, using, with_gradients
from tests.support import arrays, assert_close, cases, hwio, nhwc, normal

# Around the widths of a vector, of a register tile and of a block.
CHANNELS = [1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 23, 24, 25, 31, 33, 48, 63, 65, 129, 200]


def by_definition(x, w, *options, **named):
    """The output, a random gradient for it, and those of `x` and `w`."""
    dy = normal(*definitions.output_shape(x, w, *options, **named))
    y, dx, dw = definitions.by_definition(x, w, dy, *options, **named)
    return y, dy, dx, dw


def check(conv, x, w, options):
    y, dy, *gradients = by_definition(x, w, **options)
    assert_close(with_gradients(conv, (x, w), dy), (y, *gradients))


def small_problem(rng, groups=None, inputs=None, outputs=None):
    rank, *sizes = (int(n) for n in rng.integers(1, 4, 4))
    groups, inputs, outputs = (
        a or b for a, b in zip((groups, inputs, outputs), sizes, strict=True)
    )
    window, stride, dilation = (rng.integers(1, top, rank) for top in (6 - rank, 4, 3))
    size = (window - 1) * dilation + stride + rng.integers(0, 4, rank)
    x = normal(rng.integers(1, 4), *size, groups * inputs)
    padding = rng.integers(0, 4, (rank, 2)).tolist()
    options = {"stride": stride.tolist(), "padding": padding, "dilation": dilation.tolist()}
    return x, normal(*window, inputs, groups * outputs), options | {"groups": groups}


def edge_problem(rng):
    while True:
        rank, kind = int(rng.choice([1, 2, 2, 3])), rng.choice(["dense", "grouped", "depthwise"])
        first, second = (int(n) for n in rng.choice(CHANNELS, 2))
        groups, inputs, outputs = {
            "dense": (1, first, second),
            "grouped": (int(rng.integers(2, 4)), first, second),
            "depthwise": (first, 1, int(rng.choice([1, 1, 2]))),
        }[kind]
        window, stride, dilation = (
            rng.choice(c, rank) for c in ([1, 2, 3, 5], [1, 1, 2, 3], [1, 1, 2])
        )
        padding = rng.integers(0, 5, (rank, 2)) * rng.integers(2)
        if rng.random() < 0.15:
            window, stride, padding = window**0, stride**0, padding * 0
        size = rng.choice([1, 2, 5, 7, 13, 30] + [500] * (rank == 1), rank)
        batch = rng.choice([1, 1, 2, 3, 9, 33])
        work = batch * np.prod(size + padding.sum(1)) * window.prod() * groups * inputs * outputs
        if (size + padding.sum(1) > (window - 1) * dilation).all() and work < 3e7:
            x, w = normal(batch, *size, groups * inputs), normal(*window, inputs, groups * outputs)
            options = {"stride": stride, "padding": padding, "dilation": dilation}
            return x, w, {name: a.tolist() for name, a in options.items()} | {"groups": groups}


def winograd(x, w, padding):
    """The transform, even where it does not pay."""
    return Convolution(Windows.over(x.shape, w.shape[:2], 1, padding), 1, "winograd").of(x, w)


def unstrided(padding):
    return {"stride": [1, 1], "padding": padding, "dilation": [1, 1], "groups": 1}


@cases("conv2d")
def test_every_form_matches_fluid(name, case):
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
    for form in ["plain", "xla", *KERNELS]:
        with using(form):
            got = with_gradients(layer.apply, (params, nhwc(ref["x"])), nhwc(ref["dy"]))
        assert_close(got, (nhwc(ref["y"]), grads, nhwc(ref["dx"])))


def test_same_padding_respects_dilation():
    x, w = normal(1, 9, 9, 2), normal(3, 3, 2, 2)
    expected = by_definition(x, w, [1, 1], [(2, 2), (2, 2)], [2, 2], 1)[0]
    assert_close(fnn.ops.conv(x, w, padding="SAME", dilation=2), expected)


@EACH_KERNEL
@draws(80)
def test_kernels_match_the_definition_at_edge_sizes(form, seed):
    x, w, options = edge_problem(np.random.default_rng(seed))
    with using(form):
        check(functools.partial(fnn.ops.conv, **options), x, w, options)


@EACH_KERNEL
@draws(8)
def test_few_outputs_match_the_definition(form, seed):
    x, w, options = small_problem(np.random.default_rng(seed), groups=1, inputs=13)
    options["stride"] = [1] * (x.ndim - 2)
    options["padding"] = np.minimum(options["padding"], np.c_[[*w.shape[:-2]]] - 1).tolist()
    with using(form):
        check(functools.partial(fnn.ops.conv, **options), x, w, options)


@EACH_KERNEL
@draws(40)
def test_winograd_matches_the_definition_at_edge_sizes(form, seed):
    rng = np.random.default_rng(seed)
    side, (inputs, outputs) = rng.choice([3, 3, 5]), rng.choice(CHANNELS, 2)
    size = rng.choice([1, 2, 3, 4, 5, 6, 7, 9, 17, 40], 2)
    padding = [[int(max(rng.integers(side + 1), (side + 1 - n) // 2))] * 2 for n in size]
    batch = rng.choice([1, 2, 9, 40] if size.prod() * inputs * outputs < 1e5 else [1, 2])
    x, w = normal(batch, *size, inputs), normal(side, side, inputs, outputs)
    with using(form):
        check(functools.partial(winograd, padding=padding), x, w, unstrided(padding))


@EACH_KERNEL
@pytest.mark.parametrize(
    ("x_shape", "w_shape"),
    [
        ((2, 6, 6, 300), (3, 3, 300, 310)),  # its transformed weights come in pieces
        ((1, 4, 4, 700), (1, 1, 700, 650)),
        ((64, 64, 64, 1), (3, 3, 1, 2)),  # long sums
        ((32, 64, 64, 8), (3, 3, 8, 8)),
    ],
)
def test_wide_layers_and_long_sums_match_the_definition(form, x_shape, w_shape):
    x, w, padding = normal(*x_shape) + 1, normal(*w_shape), [(w_shape[0] // 2,) * 2] * 2
    with using(form):
        for conv in (winograd, functools.partial(fnn.ops.conv, algorithm="direct")):
            check(functools.partial(conv, padding=padding), x, w, unstrided(padding))


@pytest.mark.parametrize(
    "kind", [direct.Stock, direct.ChannelsLast, direct.Unfolded, direct.Depthwise]
)
@pytest.mark.parametrize("seed", range(6))
def test_xlas_forms_match_the_definition(kind, seed, monkeypatch):
    if seed % 2:  # the gradients for large inputs
        monkeypatch.setattr(direct, "_MAX_TERMS", 25)
        monkeypatch.setattr(direct, "_MANY_POSITIONS", 0)
    sizes = {"inputs": 1, "outputs": 1} if kind is direct.Depthwise else {}
    x, w, options = small_problem(np.random.default_rng(seed), **sizes)
    y, dy, *gradients = by_definition(x, w, **options)
    groups = options.pop("groups")
    form = kind(Windows.over(x.shape, w.shape[:-2], **options), groups)
    run = jax.jit(
        lambda x, w, dy: (form.forward(x, w), form.to_input(dy, w), form.to_weight(x, dy))
    )
    assert_close(run(x, w, dy), (y, *gradients))


@EACH_FORM
@draws(8)
def test_a_transposed_convolution_is_the_adjoint_of_a_convolution(form, seed):
    rng = np.random.default_rng(seed)
    x, w, options = small_problem(rng) if form in ("plain", "xla") else edge_problem(rng)
    y, dy, dx, dw = by_definition(x, w, **options)
    spans = (np.array(w.shape[:-2]) - 1) * options["dilation"] + 1
    left_over = (x.shape[1:-1] + np.sum(options["padding"], 1) - spans) % options["stride"]
    w, dw = (definitions.swapped(array, options["groups"]) for array in (w, dw))
    transpose = functools.partial(
        fnn.ops.conv_transpose, output_padding=left_over.tolist(), **options
    )
    with using(form):
        assert_close(with_gradients(transpose, (dy, w), x), (dx, y, dw))


@pytest.mark.parametrize(("window", "stride"), [(3, 2), (4, 2), (1, 3), (2, 1)])
def test_same_padding_is_the_adjoint_of_a_same_convolution(window, stride):
    w, dy = normal(window, 2, 3), normal(1, 4, 3)
    conv = functools.partial(fnn.ops.conv, stride=stride, padding="SAME")
    expected = with_gradients(conv, (normal(1, 4 * stride, 2), w), dy)[1]
    assert_close(
        fnn.ops.conv_transpose(dy, w.swapaxes(1, 2), stride=stride, padding="SAME"), expected
    )


@EACH_FORM
@pytest.mark.parametrize("side", [3, 5])
def test_a_blank_window_gives_exactly_zero_forwards_and_backwards(form, side):
    spots = np.random.default_rng(side).random((8, 23, 22, 1)) < 0.03
    x, w = normal(8, 23, 22, 32) * spots, normal(side, side, 32, 32)
    x[..., :20] = 0
    padded = np.pad(spots, [(0, 0), *[(side // 2,) * 2] * 2, (0, 0)])
    reached = np.lib.stride_tricks.sliding_window_view(padded, (side, side), (1, 2)).any((3, 4, 5))
    with using(form):
        y, dx, _ = with_gradients(functools.partial(winograd, padding="SAME"), (x, w), x)
    np.testing.assert_array_equal(np.any(y, -1), reached)
    np.testing.assert_array_equal(np.any(dx, -1), reached)


@EACH_KERNEL
@pytest.mark.parametrize("value", [np.nan, 1e30])
def test_a_bad_pixel_reaches_only_its_tiles_and_under_direct_only_its_windows(form, value):
    clean, w = normal(4, 24, 24, 32), normal(3, 3, 32, 32)
    x = clean.copy()
    x[1, 9, 13, 5] = value
    for algorithm, rows, columns in ("auto", (8, 12), (12, 16)), ("direct", (8, 11), (12, 15)):
        with using(form):
            a, b = (fnn.ops.conv(x, w, padding=1, algorithm=algorithm) for x in (x, clean))
        expected = itertools.product([1], range(*rows), range(*columns))
        assert {*map(tuple, np.argwhere(np.any(a != b, -1)))} <= {*expected}
        assert np.any(a != b)


@EACH_KERNEL
def test_no_noise_comes_through_causal_padding_or_a_masked_kernel(form):
    x, w = normal(4, 24, 24, 32), normal(3, 3, 32, 32)
    later, masked = x.copy(), w.copy()
    later[:, 10:], masked[2] = 1000, 0
    with using(form):
        for weight, padding in (w, [(2, 0), (1, 1)]), (masked, 1):
            a, b = (fnn.ops.conv(x, weight, padding=padding)[:, :10] for x in (x, later))
            np.testing.assert_array_equal(a, b)


def test_integers_are_exact_and_half_precision_keeps_its_type():
    x, w = np.full((1, 3, 1), 2**25 + 1, np.int32), np.ones((2, 1, 1), np.int32)
    assert fnn.ops.conv(x, w).ravel().tolist() == [2**26 + 2] * 2
    assert fnn.ops.conv_transpose(x, w).ravel().tolist()[:2] == [2**25 + 1, 2**26 + 2]
    x, w = jnp.bfloat16(normal(2, 6, 6, 3)), jnp.bfloat16(normal(3, 3, 3, 4))
    y = fnn.ops.conv(x, w)
    assert y.dtype == jnp.bfloat16
    assert_close(y, by_definition(x, w, **unstrided([(0, 0)] * 2))[0], 2**-8)


def test_narrow_integers_warn_that_their_sums_wrap():
    x, w = np.full((1, 9, 1), 100, np.int8), np.full((9, 1, 1), 2, np.int8)
    with pytest.warns(UserWarning, match="in int8 wraps around"):
        fnn.ops.conv(x, w)
    assert fnn.ops.conv(x, np.int32(w)).item() == 1800


def test_any_number_of_batch_axes_and_of_spatial_axes_works():
    x, w = normal(2, 3, 5, 5, 2), normal(3, 3, 2, 4)
    expected = by_definition(x[1], w, **unstrided([(0, 0)] * 2))[0]
    assert_close(fnn.ops.conv(x, w)[1], expected)
    assert_close(fnn.ops.conv(x[1, 0], w), expected[0])
    assert_close(fnn.ops.conv(x[1, :, None, None], w[None, None])[:, 0, 0], expected)


@EACH_FORM
def test_an_empty_batch_gives_an_empty_output_and_a_gradient_of_zero(form):
    x, w = normal(0, 5, 5, 2), normal(3, 3, 2, 4)
    with using(form):
        got = with_gradients(fnn.ops.conv, (x, w), normal(0, 3, 3, 4))
    assert_close(got, (normal(0, 3, 3, 4), x, 0 * w))


@EACH_KERNEL
def test_a_long_moving_average_keeps_its_precision(form):
    x, w = np.full((1, 8003, 3), 0.1, "f4"), np.full((8000, 1, 3), 0.1, "f4")
    with using(form):
        assert_close(
            fnn.ops.conv(x, w, groups=3), np.full((1, 4, 3), 8000 * float(x[0, 0, 0]) ** 2)
        )


@EACH_KERNEL
@pytest.mark.parametrize("groups", [1, 2])
def test_a_weights_gradient_keeps_its_precision_over_many_pixels(form, groups):
    x, w = np.full((6, 1024, 1024, 2), 0.1, "f4"), np.ones((2, 2, 2 // groups, 2), "f4")
    with using(form):
        dw = jax.grad(lambda w: fnn.ops.conv(x, w, groups=groups).sum())(w)
    assert_close(dw, np.full(w.shape, 6 * 1023**2 * float(x.flat[0])))
