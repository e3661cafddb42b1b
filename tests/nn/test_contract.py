"""Every public layer goes through everything that a layer must survive."""

import functools
import inspect
import math
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn import nn
from fnn.core.rewriting import modules
from tests import outsider
from tests.export.runtime import Saved, assert_same
from tests.support import KEY, assert_close, assert_identical, normal, stateful_net, training

ANY = None  # the layer takes every shape
V, S, I, D = (3, 4), (3, 5, 4), (3, 5, 5, 4), (3, 3, 3, 3, 4)  # noqa: E741
WIDE = (3, 5, 5, 5, 7)
# A layer, the shape of an input, and a shape that it must refuse.
LAYERS = [
    *((kind(), V, ANY) for kind in (nn.ReLU, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Sigmoid)),
    *((kind(), V, ANY) for kind in (nn.Tanh, nn.Softmax, nn.LogSoftmax, nn.Identity)),
    (nn.Dropout(0.5), V, ANY),
    (nn.RandomCrop((4, 5), padding=1), I, S),
    (nn.ChannelDropout(0.5), I, (3,)),
    (nn.DropPath(0.25), S, (3,)),
    (nn.PReLU(4), S, WIDE),
    (nn.RandomFlip(), I, S),
    (nn.RandomResizedCrop((4, 3)), I, S),
    (nn.Pad([(2, 1)], mode="reflect"), S, (3, 2, 4)),
    (nn.Flatten(), I, (3,)),
    (nn.Linear(4, 2), V, WIDE),
    (nn.Embedding(6, 4), (3, 5), (3, 5)),  # given floats
    (nn.Conv1d(4, 4, 3, groups=4), S, WIDE),
    (nn.Conv2d(4, 2, 3, stride=2, padding="SAME"), I, WIDE),
    (nn.Conv3d(4, 2, 2), D, WIDE),
    (
        fnn.parametrize(
            nn.Conv1d(4, 2, 3, padding="SAME", padding_mode="circular"), "weight", nn.WeightNorm
        ),
        S,
        WIDE,
    ),
    (fnn.parametrize(nn.Linear(4, 2), "weight", nn.SpectralNorm), V, WIDE),
    (nn.ConvTranspose1d(4, 2, 3, stride=2, groups=2), S, WIDE),
    (nn.ConvTranspose2d(4, 2, 3, stride=2, padding="SAME"), I, WIDE),
    (nn.ConvTranspose3d(4, 2, 2, stride=2), D, WIDE),
    (nn.MaxPool1d(3, stride=2), S, (3, 2, 4)),
    (nn.MaxPool2d(2), I, (3, 1, 5, 4)),
    (nn.MaxPool3d(2), D, S),
    (nn.AvgPool1d(3, stride=2, padding=1), S, (3,)),
    (nn.AvgPool2d(2, ceil_mode=True), I, V),
    (nn.AvgPool3d(2), D, S),
    (nn.GlobalAvgPool(), I, V),
    (nn.GlobalMaxPool(), I, V),
    (nn.AdaptiveAvgPool((2, 3)), I, S),
    (nn.AdaptiveMaxPool(2), I, V),
    (nn.Upsample(2), S, V),
    (nn.Upsample((2, 3), method="linear"), I, S),
    (nn.Resize((7, 3), method="cubic", align_corners=True), I, S),
    (nn.InstanceNorm(4, affine=True), I, V),
    (outsider.Norm(4), I, WIDE),
    (nn.BatchNorm(4), I, WIDE),
    (nn.LayerNorm(4), S, WIDE),
    (nn.RMSNorm(4), S, WIDE),
    (nn.GroupNorm(2, 4), I, WIDE),
    (nn.MultiHeadAttention(4, 2, kv_heads=1, rotary_base=100, dropout=0.25), S, WIDE),
    (nn.TransformerBlock(4, 2, causal=True, dropout=0.25), S, WIDE),
    (nn.FeedForward(4, 6, gated=True, dropout=0.25), S, WIDE),
    (nn.MultiHeadAttention(4, 2, head_size=4, window=3, scale=0.3, qk_norm=nn.RMSNorm), S, WIDE),
    (
        nn.AttentionBlock(
            nn.MultiHeadAttention(4, 2), nn.FeedForward(4, 6), drop_path=0.25, layer_scale=0.5
        ),
        S,
        WIDE,
    ),
    (nn.LSTMCell(4, 3), V, WIDE),
    (nn.GRUCell(4, 3), V, WIDE),
    (nn.LSTM(4, 3), S, (3, 5, 7)),
    (nn.GRU(4, 3, bidirectional=True), S, V),
    (nn.RNN(outsider.Cell(4, 3), bidirectional=True), S, V),
    (nn.StackedRNN(nn.GRU(4, 3), nn.LSTM(3, 3), dropout=0.25), S, V),
    (stateful_net(), S, WIDE),
    (nn.Remat(stateful_net()), S, WIDE),
    (nn.Repeat(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm(4), nn.Dropout(0.25)), 2), S, WIDE),
]
EACH = pytest.mark.parametrize(
    ("layer", "shape", "wrong"), LAYERS, ids=[type(layer).__name__ for layer, *_ in LAYERS]
)


def setup(layer, shape):
    """Parameters that are all away from their defaults, and an input."""
    leaves, structure = jax.tree.flatten(jax.eval_shape(layer.init, KEY))
    params = structure.unflatten([normal(*leaf.shape, seed=i) / 2 for i, leaf in enumerate(leaves)])
    x = normal(*shape)
    return params, np.int32(abs(x) * 9 % 6) if isinstance(layer, nn.Embedding) else x


def test_every_public_layer_is_listed():
    public = {value for value in map(vars(nn).get, nn.__all__) if issubclass(value, fnn.Module)}
    between = (m for layer, *_ in LAYERS for path, m in modules(layer) if "parametrization" in path)
    assert {*map(type, between), *(type(row[0]) for row in LAYERS)} - {outsider.Norm} == public


@EACH
@pytest.mark.thorough
def test_transforms_agree_with_eager_calls_and_finite_differences(layer, shape, wrong):
    (params, x), ctx = setup(layer, shape), training(layer)
    inputs = (params, x) if x.dtype == np.float32 else (params,)

    def forward(params, x=x, ctx=ctx, run=layer.run):
        y, after = run(params, ctx, x)
        return y, after.buffers

    def loss(inputs, **options):
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(forward(*inputs, **options)[0]))

    @jax.jit
    def transformed(inputs, direction):
        pair = jnp.stack([x[::-1], x])
        rows = [jax.vmap(lambda x: forward(inputs[0], x))(pair)]
        rows.append(jax.lax.map(lambda x: forward(inputs[0], x), pair))
        outputs = [forward(*inputs), *jax.tree.map(lambda y: y[1], rows)]
        grads = jax.grad(loss)(inputs), jax.grad(loss)(inputs, run=jax.checkpoint(layer.run))
        return outputs, grads, jax.jvp(loss, (inputs,), (direction,))[1]

    direction = jax.tree.map(lambda a: normal(*a.shape, seed=99), inputs)
    outputs, grads, slope = transformed(inputs, direction)
    assert_close(outputs, [forward(*inputs)] * 3)
    flat, again, along = (
        np.concatenate([*map(np.ravel, jax.tree.leaves(t))]) for t in (*grads, direction)
    )
    assert_close(again, flat)
    scale = float(np.linalg.norm(flat * along))
    assert float(slope) == pytest.approx(float(flat @ along), abs=1e-5 * scale)

    with jax.enable_x64():
        wide = jax.jit(loss)
        up, down = (
            wide(
                jax.tree.map(lambda a, d, h=h: np.float64(a) + h * np.float64(d), inputs, direction)
            )
            for h in (1e-6, -1e-6)
        )
        assert float(slope) == pytest.approx(float(up - down) / 2e-6, abs=1e-4 * scale)


@EACH
@pytest.mark.thorough
def test_bfloat16_pickle_files_and_export(layer, shape, wrong, tmp_path):
    (params, x), buffers = setup(layer, shape), layer.init_buffers()
    mixed = fnn.with_precision(layer, compute=jnp.bfloat16, output=jnp.bfloat16)
    expected, half = jax.jit(lambda: [fnn.predict(m, params, buffers, x) for m in (layer, mixed)])()
    assert_close(half, expected, 0.05)
    if x.dtype == np.float32:
        kept = jax.eval_shape(layer.run, params, training(layer), jnp.bfloat16(x))[0]
        assert {y.dtype.name for y in jax.tree.leaves(kept)} == {"bfloat16"}

    assert pickle.loads(pickle.dumps(layer)) == layer
    fnn.save(tmp_path / "weights", (params, buffers))
    like = jax.eval_shape(layer.init, KEY), buffers
    assert_identical(fnn.load(tmp_path / "weights", like=like), (params, buffers))

    fnn.export.inference(layer, params, x[:1], buffers=buffers).save(tmp_path / "program")
    assert_close(fnn.export.load(tmp_path / "program")(x), expected)


@EACH
@pytest.mark.thorough
def test_onnx_and_programs_at_other_batch_sizes_and_lengths(layer, shape, wrong, tmp_path):
    params, x = setup(layer, shape)
    buffers = jax.tree.map(lambda leaf: np.float32(leaf + 0.3), layer.init_buffers())
    between = range(1, len(shape) - (x.dtype == np.float32))
    options = {"buffers": buffers, "free_axes": {axis: f"size{axis}" for axis in between}}
    saved = Saved(fnn.export.onnx(layer, params, x, **options), tmp_path)
    program = fnn.export.inference(layer, params, x, **options) if between else None
    for batch, longer in (1, 3), (7, 0):
        other = batch, *(n + longer * (axis in between) for axis, n in enumerate(shape) if axis)
        x = setup(layer, other)[1]
        expected = jax.jit(functools.partial(fnn.predict, layer))(params, buffers, x)
        assert_same(saved(x), expected)
        if program and longer:
            assert_close(program(x), expected)


@pytest.mark.parametrize(
    ("layer", "shape", "wrong"),
    [row for row in LAYERS if row[2] is not ANY],
    ids=lambda v: type(v).__name__,
)
def test_a_wrong_shape_names_the_layer(layer, shape, wrong):
    net = nn.Sequential(here=layer)
    with pytest.raises(ValueError, match=r"^here\S* \(\w+\): .*(expected|window)"):
        fnn.predict(net, {"here": setup(layer, shape)[0]}, net.init_buffers(), jnp.ones(wrong))


def with_parameters(layer, shape):
    """A model in which `layer` has parameters before it, and an input of 30,000 positions."""
    rows = -(-30_000 // math.prod(shape[1:-1]))
    if isinstance(layer, nn.Embedding):
        return layer, np.arange(30_000, dtype=np.int32).reshape(-1, 5) % 3
    return nn.Sequential(nn.Linear(4, 4), layer), normal(rows, *shape[1:])


@pytest.mark.parametrize("compute", ["bfloat16", "float16"])
@EACH
@pytest.mark.slow
def test_half_precision_sums_gradients_over_30000_positions(layer, shape, wrong, compute):
    model, x = with_parameters(layer, shape)
    params = setup(model, shape)[0]

    def gradient(model):
        def loss(params):
            y = jax.tree.leaves(model.run(params, training(model), x)[0])[0]
            # Terms of one sign, which a sum in half precision soon stops adding.
            return (y + 0.25 * y**2).sum(-1, where=np.arange(y.shape[-1]) % 3 == 0).mean() * 256

        return jax.grad(loss)(params)

    half = fnn.with_precision(model, compute=compute)
    got, want = jax.jit(lambda: (gradient(half), gradient(model)))()
    # A bias before a norm has no gradient at all, and so no share of one to be within.
    floor = 0.1 * max(np.linalg.norm(leaf) for leaf in jax.tree.leaves(want))
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        size = np.linalg.norm(b)
        assert np.linalg.norm(a - b) <= 0.02 * (size if size > 1e-3 * floor else floor), path


@EACH
@pytest.mark.slow
def test_float64_goes_through_no_float32(layer, shape, wrong):
    params, x = setup(layer, shape)
    buffers = jax.tree.map(lambda leaf: np.float32(leaf + 0.3), layer.init_buffers())
    wide = jax.tree.map(lambda a: np.float64(a) if a.dtype == "f4" else a, (params, buffers, x))
    with jax.enable_x64():
        exact = fnn.with_precision(layer, compute="float64")
        got, want = jax.jit(
            lambda: (fnn.predict(exact, params, buffers, x), fnn.predict(layer, *wide))
        )()
    assert {y.dtype.name for y in jax.tree.leaves(got)} == {"float64"}
    assert_close(got, want, 1e-13)


REAL = np.arange(5) < np.array([[5], [2], [3]])
# Each way to tell a layer that the positions outside REAL are padding.
HIDING = [
    ("lengths", REAL.sum(1)),
    ("key_mask", REAL),
    ("key_mask", np.int32(REAL)),
    ("mask", REAL[:, None, None]),
    ("mask", REAL[:, None, None] & REAL[:, None, :, None]),
    ("mask", np.broadcast_to(REAL[:, None, None], (3, 2, 5, 5))),
]
MASKED = [
    pytest.param(layer, {name: value}, id=f"{type(layer).__name__}-{name}{i}")
    for layer, *_ in [*LAYERS, (nn.TransformerBlock(4, 2, norm_first=False),)]
    for i, (name, value) in enumerate(HIDING)
    if name in inspect.signature(layer.__call__).parameters
]


@pytest.mark.parametrize(("layer", "hiding"), MASKED)
@pytest.mark.thorough
def test_what_a_mask_hides_reaches_no_real_output_and_no_gradient(layer, hiding):
    params, x = setup(layer, S)

    @jax.jit
    @jax.value_and_grad
    def loss(params, x):
        y = jax.tree.leaves(layer.run(params, training(layer), x, **hiding)[0])[0]
        return jnp.sin(jnp.where(REAL[..., None], y, 0)).sum()

    for junk in np.nan, np.inf, -3e38, 1e20, 1e6:
        assert_close(loss(params, np.where(REAL[..., None], x, np.float32(junk))), loss(params, x))
    spoilt = x.copy()
    spoilt[1, 1] = np.nan
    assert np.isnan(loss(params, spoilt)[0])


@pytest.mark.parametrize(("layer", "hiding"), MASKED)
@pytest.mark.thorough
def test_in_onnx_too_a_mask_hides_nan_and_a_real_one_shows(layer, hiding, tmp_path):
    params, x = setup(layer, S)
    saved = Saved(fnn.export.onnx(layer, params, x, keywords=hiding), tmp_path)
    x = np.where(REAL[..., None], x, np.float32("nan"))
    x[2, 1, 0] = np.nan
    assert_same(saved(x, **hiding), jax.jit(layer.apply)(params, x, **hiding))
