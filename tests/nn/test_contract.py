"""Every public layer goes through everything that a layer must survive."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn import nn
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
    (nn.RandomFlip(), I, S),
    (nn.Flatten(), I, (3,)),
    (nn.Linear(4, 2), V, WIDE),
    (nn.Embedding(6, 4), (3, 5), (3, 5)),  # given floats
    (nn.Conv1d(4, 4, 3, groups=4), S, WIDE),
    (nn.Conv2d(4, 2, 3, stride=2, padding="SAME"), I, WIDE),
    (nn.Conv3d(4, 2, 2), D, WIDE),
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
    (nn.BatchNorm(4), I, WIDE),
    (nn.LayerNorm(4), S, WIDE),
    (nn.RMSNorm(4), S, WIDE),
    (nn.GroupNorm(2, 4), I, WIDE),
    (nn.MultiHeadAttention(4, 2, kv_heads=1, rotary_base=100, dropout=0.25), S, WIDE),
    (nn.TransformerBlock(4, 2, causal=True, dropout=0.25), S, WIDE),
    (nn.LSTMCell(4, 3), V, WIDE),
    (nn.GRUCell(4, 3), V, WIDE),
    (nn.LSTM(4, 3), S, (3, 5, 7)),
    (nn.GRU(4, 3, bidirectional=True), S, V),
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
    assert {type(layer) for layer, *_ in LAYERS} == public


@EACH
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


@pytest.mark.parametrize(
    ("layer", "shape", "wrong"),
    [row for row in LAYERS if row[2] is not ANY],
    ids=lambda v: type(v).__name__,
)
def test_a_wrong_shape_names_the_layer(layer, shape, wrong):
    net = nn.Sequential(here=layer)
    with pytest.raises(ValueError, match=r"^here\S* \(\w+\): .*(expected|window)"):
        fnn.predict(net, {"here": setup(layer, shape)[0]}, net.init_buffers(), jnp.ones(wrong))
