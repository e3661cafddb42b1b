"""Layers and losses against their PyTorch twins, in values and gradients.

With FNN_TORCH_ANSWERS=FOLDER, a run that has PyTorch writes its answers there, and a run without it
reads them. That serves a JAX whose Python has no small build of PyTorch.
"""

import collections
import functools
import importlib.util
import os
import pickle
import urllib.parse
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn import losses, nn
from fnn.interop import from_torch, to_torch
from tests import outsider
from tests.support import assert_close, normal

ANSWERS = os.environ.get("FNN_TORCH_ANSWERS")
RECORDED = bool(ANSWERS) and not importlib.util.find_spec("torch")
torch = mock.MagicMock() if RECORDED else pytest.importorskip("torch")
T, F = torch.nn, torch.nn.functional
ASKED = collections.Counter()
MODES = {"reflect": T.ReflectionPad2d, "replicate": T.ReplicationPad2d, "circular": T.CircularPad2d}


def channels_last(module, x):
    y = module(x.movedim(-1, 1))
    return y.movedim(1, -1)


def call(module, *inputs):
    return module(*inputs)


def run_twin(twin, inputs, theirs, train):
    """Its weights beforehand, its output, its gradients, and its buffers afterwards."""
    torch.manual_seed(0)
    twin.train(train).zero_grad()
    for tensor in twin.parameters():
        tensor.data += 0.3 * torch.randn_like(tensor)
    weights = {name: tensor.clone().numpy() for name, tensor in twin.state_dict().items()}
    tensors = [torch.tensor(x, requires_grad=x.dtype.kind == "f") for x in inputs]
    output = theirs(twin, *tensors)
    output.backward(torch.tensor(normal(*output.shape, seed=7)))
    input_grads = [tensor.grad.numpy() if tensor.requires_grad else None for tensor in tensors]
    after = {name: tensor.grad.numpy() for name, tensor in twin.named_parameters()}
    after |= {name: x.numpy() for name, x in twin.named_buffers() if x.is_floating_point()}
    return weights, output.detach().numpy(), input_grads, after


def ask(*question):
    if not ANSWERS:
        return run_twin(*question)
    ASKED[test := os.environ["PYTEST_CURRENT_TEST"].partition("::")[2]] += 1
    path = Path(ANSWERS, f"{urllib.parse.quote(test, '')}-{ASKED[test]}")
    if not RECORDED:
        path.write_bytes(pickle.dumps(run_twin(*question)))
    return pickle.loads(path.read_bytes())


def compare(layer, twin, *inputs, theirs=call, ours=call, train=True, **conversion):
    """From the twin's weights: outputs, gradients of inputs and parameters, and new buffers."""
    weights, expected, expected_input_grads, after = ask(twin, inputs, theirs, train)
    given = weights if RECORDED else {name: torch.tensor(x) for name, x in weights.items()}
    params, buffers = from_torch(layer, given, **conversion)
    dy = normal(*expected.shape, seed=7)

    def loss(params, inputs):
        y, ctx = fnn.call(ours, layer, params, fnn.Context(train=train, buffers=buffers), *inputs)
        return (y * dy).sum(), (y, ctx.buffers)

    grad = jax.jit(jax.grad(loss, (0, 1), has_aux=True, allow_int=True))
    (grads, input_grads), (y, buffers) = grad(params, inputs)
    assert_close(y, expected)
    for got, wanted in zip(input_grads, expected_input_grads, strict=True):
        if wanted is not None:
            assert_close(got, wanted)
    state = to_torch(layer, grads, buffers, **conversion)
    assert {*state} == {*weights}
    assert_close({name: state[name] for name in after}, after)


def ids(value):
    return type(value).__name__ if isinstance(value, fnn.Module) else ""


@pytest.mark.parametrize(
    ("layer", "twin"),
    [
        *(
            (getattr(nn, n)(), getattr(T, n)())
            for n in ("ReLU", "LeakyReLU", "ELU", "GELU", "SiLU")
        ),
        *((getattr(nn, n)(), getattr(T, n)()) for n in ("Sigmoid", "Tanh", "Identity", "Flatten")),
        (nn.GELU(approximate=True), T.GELU("tanh")),
        (nn.Softmax(), T.Softmax(-1)),
        (nn.LogSoftmax(), T.LogSoftmax(-1)),
        (nn.Dropout(0.0), T.Dropout(0.0)),
        (nn.PReLU(), T.PReLU()),
        (nn.Linear(6, 4), T.Linear(6, 4)),
        (nn.LayerNorm(6), T.LayerNorm(6)),
        (nn.LayerNorm(6, bias=False), T.LayerNorm(6, bias=False)),
        (nn.RMSNorm(6), T.RMSNorm(6, eps=1e-6)),
        (
            nn.Remat(nn.Sequential(nn.Linear(6, 6), nn.Tanh())),
            T.Sequential(T.Linear(6, 6), T.Tanh()),
        ),
        (nn.Repeat(nn.Linear(6, 6), 3), T.Sequential(*(T.Linear(6, 6) for _ in range(3)))),
    ],
    ids=ids,
)
def test_layers_on_the_last_axis(layer, twin):
    x = normal(3, 5, 6)
    x[0, 0, 0] = 0
    compare(layer, twin, x)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("Conv", (4, 6, 3), {"stride": 2, "padding": 1}),
        ("Conv", (4, 6, 2), {"dilation": 2, "groups": 2, "bias": False}),
        ("Conv", (4, 8, 3), {"groups": 4, "padding": 1}),
        *(("Conv", (4, 2, 3), {"padding": 2, "padding_mode": mode}) for mode in MODES),
        ("ConvTranspose", (4, 6, 2), {"stride": 2}),
        ("ConvTranspose", (4, 6, 3), {"stride": 2, "padding": 1, "output_padding": 1}),
        (
            "ConvTranspose",
            (4, 6, 2),
            {"stride": 3, "dilation": 3, "groups": 2, "output_padding": 2},
        ),
        ("MaxPool", (3,), {"stride": 2, "padding": 1}),
        ("MaxPool", (2,), {"padding": 1, "ceil_mode": True}),
        ("AvgPool", (2,), {"ceil_mode": True}),
    ],
)
def test_windowed_layers(name, arguments, options, rank):
    layer, twin = (getattr(library, f"{name}{rank}d")(*arguments, **options) for library in (nn, T))
    compare(layer, twin, normal(2, *(5, 6, 4)[:rank], 4), theirs=channels_last)


@pytest.mark.parametrize(
    ("layer", "twin"),
    [
        (nn.AvgPool2d(3, stride=2, padding=1), T.AvgPool2d(3, 2, 1, count_include_pad=False)),
        (nn.AvgPool2d(3, stride=2, padding=1, exclusive=False), T.AvgPool2d(3, 2, 1)),
        (nn.AdaptiveAvgPool((3, 9)), T.AdaptiveAvgPool2d((3, 9))),
        (nn.AdaptiveMaxPool((3, 4)), T.AdaptiveMaxPool2d((3, 4))),
        (nn.GlobalAvgPool(), T.Sequential(T.AdaptiveAvgPool2d(1), T.Flatten())),
        (nn.GlobalMaxPool(), T.Sequential(T.AdaptiveMaxPool2d(1), T.Flatten())),
        (nn.Upsample((2, 3)), T.Upsample(scale_factor=(2, 3))),
        (nn.Upsample((2, 3), method="linear"), T.Upsample(scale_factor=(2, 3), mode="bilinear")),
        (nn.GroupNorm(2, 4), T.GroupNorm(2, 4)),
        (nn.GroupNorm(4, 4, affine=False), T.InstanceNorm2d(4)),
        (nn.BatchNorm(4), T.BatchNorm2d(4)),
    ],
    ids=ids,
)
@pytest.mark.parametrize("train", [True, False])
def test_layers_on_images_with_ties(layer, twin, train):
    compare(layer, twin, normal(2, 5, 7, 4).round(), theirs=channels_last, train=train)


@pytest.mark.parametrize(
    ("layer", "twin"),
    [
        (nn.PReLU(4), T.PReLU(4)),
        (nn.InstanceNorm(4), T.InstanceNorm2d(4)),
        (nn.InstanceNorm(4, affine=True), T.InstanceNorm2d(4, affine=True)),
        (nn.Sequential(outsider.Norm(4)), T.Sequential(T.BatchNorm2d(4))),
        (nn.Pad(1), T.ZeroPad2d(1)),
        *(
            (nn.Pad([(4, 0), (1, 2)], mode=mode), twin((1, 2, 4, 0)))
            for mode, twin in MODES.items()
        ),
        (nn.Resize((8, 3), method="nearest"), T.Upsample((8, 3))),
        (nn.Upsample(2, method="cubic"), T.Upsample(scale_factor=2, mode="bicubic")),
        *(
            (
                nn.Resize(size, method=method, align_corners=corners),
                T.Upsample(size, mode=f"bi{method}", align_corners=corners),
            )
            for size in [(8, 3), (1, 7)]
            for method in ("linear", "cubic")
            for corners in (False, True)
        ),
    ],
    ids=ids,
)
def test_padding_resizing_and_more_on_images(layer, twin):
    compare(layer, twin, normal(2, 5, 7, 4), theirs=channels_last)


@pytest.mark.parametrize(
    ("layer", "twin"),
    [(nn.ChannelDropout(0.25), T.Dropout2d(0.25)), (nn.DropPath(0.25), None)],
    ids=ids,
)
def test_dropping_channels_and_examples(layer, twin):
    """The masks differ, so the share of the zeros and of the rest are compared."""

    def shares(y):
        return (y == 0).all(-2).all(-2), (abs(y - 1 / 0.75) < 1e-6).all(-2).all(-2)

    def theirs(m, x):
        # Stochastic depth is channel dropout with a single channel.
        return channels_last(m, x) if twin else m(x.flatten(1, 2)[:, None]).reshape(x.shape)

    x = np.ones((2000, 2, 2, 3), "f4")
    expected = ask(twin or T.Dropout2d(0.25), [x], theirs, True)[1]
    got = np.asarray(layer.run({}, fnn.Context(train=True, key=jax.random.key(0)), x)[0])
    for ours, wanted in zip(shares(got), shares(expected), strict=True):
        assert [ours.mean(), ours.all(1).mean()] == pytest.approx(
            [wanted.mean(), wanted.all(1).mean()], abs=0.04
        )


@pytest.mark.parametrize("size", [(4, 3), (9, 20)])
def test_a_resized_crop_is_an_antialiased_resize_of_its_box(size):
    def theirs(_, x):
        box = x[:, :, 2:14].movedim(-1, 1)
        return F.interpolate(box, size, mode="bilinear", antialias=True).movedim(1, -1)

    compare(
        nn.RandomResizedCrop(size), T.Identity(), normal(2, 9, 16, 3), theirs=theirs, train=False
    )


@pytest.mark.parametrize("kind", ["WeightNorm", "SpectralNorm"])
@pytest.mark.parametrize("train", [True, False])
def test_parametrizations(kind, train):
    class Twinned(getattr(nn, kind)):
        torch_convention = fnn.interop.TorchConvention(
            names={"scale": "original0", "u": "0._u", "v": "0._v"},
            layouts={"scale": lambda g: g[:, None, None]},
        )

    torch.manual_seed(0)
    wrap = getattr(
        T.utils.parametrizations, "weight_norm" if kind == "WeightNorm" else "spectral_norm"
    )
    names = {
        "weight_parametrization": "parametrizations.weight",
        "weight": "parametrizations.weight.original" + "1" * (kind == "WeightNorm"),
    }
    layer = fnn.parametrize(nn.Conv1d(4, 5, 3), "weight", Twinned)
    compare(
        layer,
        wrap(T.Conv1d(4, 5, 3)),
        normal(2, 6, 4),
        theirs=channels_last,
        train=train,
        names=names,
    )


def test_slopes_after_flatten_are_reordered():
    layer = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.PReLU(18), nn.Linear(18, 4))
    twin = T.Sequential(T.Conv2d(2, 3, 2), T.Flatten(), T.PReLU(18), T.Linear(18, 4))
    twin[2].weight.data = torch.linspace(-1, 1, 18)
    compare(layer, twin, normal(2, 3, 4, 2), theirs=channels_last, flattened={"2": 3, "3": 3})


def test_a_linear_after_flatten_has_its_rows_reordered():
    layer = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(18, 4))
    twin = T.Sequential(T.Conv2d(2, 3, 2), T.Flatten(), T.Linear(18, 4))
    compare(layer, twin, normal(2, 3, 4, 2), theirs=channels_last, flattened={"2": 3})


def test_embedding_with_tied_output():
    compare(
        nn.Embedding(7, 4),
        T.Embedding(7, 4),
        np.array([[0, 6, 0], [3, 3, 1]]),
        theirs=lambda m, ids: m(ids) @ m.weight.T,
        ours=lambda m, ids: m.attend(m(ids)),
    )


@pytest.mark.parametrize("width", [8, 6])
def test_cross_attention_with_both_masks(width):
    mask, real = normal(5, 7) > -0.5, np.arange(7) < np.array([[7], [4]])
    mask[:, 0] = True
    forbidden = {"attn_mask": torch.tensor(~mask), "key_padding_mask": torch.tensor(~real)}
    compare(
        nn.MultiHeadAttention(8, 2, context_features=width),
        T.MultiheadAttention(8, 2, kdim=width, vdim=width, batch_first=True),
        normal(2, 5, 8),
        normal(2, 7, width),
        theirs=lambda m, x, context: m(x, context, context, **forbidden)[0],
        ours=lambda m, x, context: m(x, context, mask=mask[None, None], key_mask=real),
    )


@pytest.mark.parametrize("length", [5, 150])
def test_causal_grouped_query_attention(length):
    def theirs(_, *qkv):
        qkv = (x.transpose(1, 2) for x in qkv)
        return F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True).transpose(1, 2)

    inputs = normal(2, length, 6, 4), normal(2, length, 2, 4), normal(2, length, 2, 4, seed=1)
    compare(
        nn.Identity(),
        T.Identity(),
        *inputs,
        theirs=theirs,
        ours=lambda _, *x: fnn.ops.attention(*x, causal=True),
    )


@pytest.mark.parametrize("norm_first", [True, False])
def test_transformer_block(norm_first):
    twin = T.TransformerEncoderLayer(8, 2, 32, 0.0, "gelu", batch_first=True, norm_first=norm_first)
    layer = nn.TransformerBlock(8, 2, causal=True, norm_first=norm_first)
    mask = T.Transformer.generate_square_subsequent_mask(5)
    compare(layer, twin, normal(2, 5, 8), theirs=lambda m, x: m(x, mask))


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
@pytest.mark.parametrize("both", [False, True])
def test_recurrent_layers_with_lengths_and_a_given_state(name, both):
    lengths, parts = np.array([3, 5, 1]), 2 if name == "LSTM" else 1

    def theirs(m, x, start):
        packed = T.utils.rnn.pack_padded_sequence(x, torch.tensor(lengths), True, False)
        y, end = m(packed, tuple(start) if parts == 2 else start[0])
        end = torch.stack(end, 1) if parts == 2 else end
        return torch.cat([T.utils.rnn.pad_packed_sequence(y, True)[0].ravel(), end.ravel()])

    def ours(m, x, start):
        states = tuple(tuple(s) if parts == 2 else s[0] for s in start.swapaxes(0, 1))
        result = m(x, states if both else states[0], lengths=lengths)
        return jnp.concatenate([*map(jnp.ravel, jax.tree.leaves(result))])

    layer = getattr(nn, name)(4, 6, bidirectional=both)
    twin = getattr(T, name)(4, 6, batch_first=True, bidirectional=both)
    compare(layer, twin, normal(3, 5, 4), normal(parts, 1 + both, 3, 6), theirs=theirs, ours=ours)


@pytest.mark.parametrize("name", ["LSTM", "RNN"])
def test_stacks_of_built_in_cells_and_of_ones_own(name):
    lengths = np.array([3, 5, 1])

    def theirs(m, x):
        y, end = m(T.utils.rnn.pack_padded_sequence(x, torch.tensor(lengths), True, False))
        end = torch.stack(end, 1) if name == "LSTM" else end
        return torch.cat([T.utils.rnn.pad_packed_sequence(y, True)[0].ravel(), end.ravel()])

    def ours(m, x):
        return jnp.concatenate([*map(jnp.ravel, jax.tree.leaves(m(x, lengths=lengths)))])

    cell = nn.LSTMCell if name == "LSTM" else outsider.Cell
    layer = nn.StackedRNN(*(nn.RNN(cell(width, 3), bidirectional=True) for width in (4, 6)))
    twin = getattr(T, name)(4, 3, 2, batch_first=True, bidirectional=True)
    compare(layer, twin, normal(3, 5, 4), theirs=theirs, ours=ours)


def test_recurrent_cells():
    x, h, c = normal(3, 4), normal(3, 6), normal(3, 6, seed=1)
    compare(nn.GRUCell(4, 6), T.GRUCell(4, 6), x, h, ours=lambda m, x, h: m(x, h)[0])
    compare(
        *(nn.LSTMCell(4, 6), T.LSTMCell(4, 6), x, h, c),
        theirs=lambda m, x, *state: torch.stack(m(x, state)),
        ours=lambda m, x, *state: jnp.stack(m(x, state)[1]),
    )


LABELS, SOFT = np.array([0, 3, 1, 3, 2]), np.float32(jax.nn.softmax(normal(5, 4, seed=1)))
CLASS_WEIGHTS = np.float32([0.5, 2, 1, 3])


def weighted_mean(logits, labels, **options):
    entry = losses.weighted_cross_entropy(logits, labels, **options)
    return (entry.values * entry.weights).sum() / entry.weights.sum()


@pytest.mark.parametrize(
    ("ours", "theirs", "targets"),
    [
        (losses.squared_error, T.MSELoss(reduction="none"), normal(5, 4, seed=1)),
        (
            losses.absolute_error,
            T.L1Loss(reduction="none"),
            normal(5, 4) * np.float32([1, 2, 0, -1]),
        ),
        (
            functools.partial(losses.huber, delta=0.5),
            T.HuberLoss("none", 0.5),
            normal(5, 4, seed=1),
        ),
        (losses.binary_cross_entropy, T.BCEWithLogitsLoss(reduction="none"), SOFT),
        (
            losses.kl_divergence,
            lambda x, p: F.kl_div(x.log_softmax(1), p, reduction="none").sum(1),
            SOFT,
        ),
        (losses.cross_entropy, T.CrossEntropyLoss(reduction="none"), LABELS),
        (
            lambda x, y: losses.cross_entropy_from_probabilities(jax.nn.softmax(x), y),
            T.CrossEntropyLoss(reduction="none"),
            SOFT,
        ),
        *(
            (
                functools.partial(losses.cross_entropy, label_smoothing=0.2),
                T.CrossEntropyLoss(reduction="none", label_smoothing=0.2),
                labels,
            )
            for labels in (LABELS, SOFT)
        ),
        *(
            (
                functools.partial(
                    weighted_mean, class_weights=CLASS_WEIGHTS, ignore=1, label_smoothing=s
                ),
                T.CrossEntropyLoss(torch.tensor(CLASS_WEIGHTS), ignore_index=1, label_smoothing=s),
                LABELS,
            )
            for s in (0.0, 0.2)
        ),
    ],
)
def test_losses(ours, theirs, targets):
    compare(
        *(nn.Identity(), T.Identity(), normal(5, 4)),
        theirs=lambda _, x: theirs(x, torch.tensor(targets)),
        ours=lambda _, x: ours(x, targets),
    )


@pytest.mark.skipif(RECORDED, reason="needs PyTorch itself")
def test_pytorch_loads_saved_weights_strictly(tmp_path):
    from safetensors.torch import load_file

    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm(3), nn.GlobalAvgPool(), nn.Linear(3, 4))
    pool = T.Sequential(T.AdaptiveAvgPool2d(1), T.Flatten())
    twin, x = (
        T.Sequential(T.Conv2d(2, 3, 2), T.BatchNorm2d(3), pool, T.Linear(3, 4)),
        normal(2, 4, 4, 2),
    )
    params, buffers = model.init(jax.random.key(0)), model.init_buffers()
    fnn.save(tmp_path / "w", to_torch(model, params, buffers))
    twin.load_state_dict(load_file(tmp_path / "w"))
    expected = channels_last(twin.eval(), torch.tensor(x)).detach().numpy()
    assert_close(fnn.predict(model, params, buffers, x), expected)
