import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import fnn
from fnn import export, nn
from fnn.export.to_onnx import files
from fnn.models.hub.config import Config, Request
from fnn.models.hub.loading import FAMILIES
from tests.export.runtime import Saved, assert_same
from tests.support import KEY, Custom, assert_close, normal

TEXT = {"vocab_size": 19, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT |= {"intermediate_size": 12, "max_position_embeddings": 12}
T5 = {"vocab_size": 19, "d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2}


def random_weights(model):
    leaves, structure = jax.tree.flatten(jax.eval_shape(model.init, KEY))
    params = [
        normal(*x.shape, seed=i) / np.sqrt(x.size / x.shape[-1] + 1) for i, x in enumerate(leaves)
    ]
    buffers = jax.eval_shape(model.init_buffers)
    buffers = jax.tree.map(lambda x: abs(normal(*x.shape)) + 0.5, buffers)
    return structure.unflatten(map(np.float32, params)), buffers


def from_config(kind, config, classes=None, repeat=False):
    config = Config({"model_type": kind, **config})
    return FAMILIES[kind][1](Request(config, {}, classes, None, repeat)).model


def tokens_and_mask(batch, length):
    rng = np.random.default_rng(length)
    return rng.integers(3, 19, (batch, length)), np.arange(length) < rng.integers(
        1, length + 1, (batch, 1)
    )


@pytest.mark.parametrize(
    ("model", "shape", "operators"),
    [
        (fnn.models.LeNet(), (28, 28, 1), {"Conv": 2, "MaxPool": 2, "Transpose": 1}),
        pytest.param(
            fnn.models.ResNet(18, 10),
            (40, 32, 3),
            {"Conv": 20, "BatchNormalization": 20, "GlobalAveragePool": 1, "Transpose": 1},
            marks=pytest.mark.thorough,
        ),
        (
            nn.Sequential(
                *(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.PReLU(4), nn.AvgPool2d(2)),
                *(nn.Upsample(2), nn.Pad(1, mode="reflect"), nn.ConvTranspose2d(4, 2, 2, stride=2)),
                *(nn.GELU(), nn.AdaptiveAvgPool(2), nn.GlobalMaxPool()),
            ),
            (8, 8, 3),
            {"InstanceNormalization": 1, "AveragePool": 2, "ConvTranspose": 1, "Transpose": 1},
        ),
    ],
    ids=["LeNet", "ResNet-18", "others"],
)
def test_images_stay_channels_first_between_onnx_operators(model, shape, operators, tmp_path):
    params, buffers = random_weights(model)
    saved = Saved(export.onnx(model, params, normal(1, *shape), buffers=buffers), tmp_path)
    x = normal(7, *shape)
    assert_same(saved(x), jax.jit(fnn.predict, static_argnums=0)(model, params, buffers, x))
    # LeNet's flattening needs its channels last again.
    expected = operators | {"Transpose": 1 + isinstance(model, fnn.models.LeNet)}
    assert {kind: saved.counts[kind] for kind in operators} == expected


@pytest.mark.parametrize(
    "model",
    [
        from_config("bert", TEXT),
        fnn.models.GPT2(19, context=12, width=8, depth=2, heads=2, repeat=True),
        from_config("roberta", TEXT | {"max_position_embeddings": 14}, classes=3),
        from_config("mistral", TEXT | {"num_key_value_heads": 1, "sliding_window": 3}),
    ],
    ids=["BERT", "GPT-2", "RoBERTa", "Mistral"],
)
@pytest.mark.thorough
def test_a_text_model_takes_a_mask_at_any_length(model, tmp_path):
    (params, _), (tokens, mask) = random_weights(model), tokens_and_mask(2, 5)
    options = {"keywords": {"mask": mask}, "free_axes": {1: "time"}}
    saved = Saved(export.onnx(model, params, tokens, **options), tmp_path)
    program = export.inference(model, params, tokens, **options)
    tokens, mask = tokens_and_mask(7, 12)
    expected = jax.jit(model.apply)(params, tokens, mask=mask)
    assert_same(saved(tokens=tokens, mask=mask), expected)
    assert_close(program(tokens, mask=mask), expected)
    assert saved.counts["Softmax"] == 2
    assert saved.counts["LayerNormalization"] + saved.counts["RMSNormalization"] == 5
    tokens[0, 0] = 19
    assert np.isnan(saved(tokens=tokens, mask=mask)[0][0]).any()
    tokens[0, 0] = 2**32 + 3  # which would wrap around to a valid id
    with pytest.raises(Exception, match="tokens must have .*values that fit int32"):
        saved(tokens=tokens, mask=mask)


@pytest.mark.thorough
def test_a_vit_takes_images_of_any_size(tmp_path):
    model = from_config("vit", TEXT | {"image_size": 8, "patch_size": 4}, classes=3)
    params, free = random_weights(model)[0], {1: "height", 2: "width"}
    saved = Saved(export.onnx(model, params, normal(1, 8, 8, 3), free_axes=free), tmp_path)
    for x in normal(7, 8, 8, 3), normal(1, 13, 4, 3):
        assert_same(saved(x), jax.jit(model.apply)(params, x))


@pytest.mark.thorough
def test_each_input_of_t5_has_its_own_length(tmp_path):
    model = from_config("t5", T5 | {"architectures": ["T5ForConditionalGeneration"]})
    (params, _), (tokens, mask) = random_weights(model), tokens_and_mask(2, 5)
    example, keywords = (tokens, tokens[:, :3]), {"mask": mask}
    with pytest.raises(ValueError, match="calls several sizes 'time'.*axis 1 of previous': 3"):
        export.onnx(model, params, example, keywords=keywords, free_axes={1: "time"})
    free = {"tokens": {1: "source"}, "mask": {1: "source"}, "previous": {1: "target"}}
    saved = Saved(export.onnx(model, params, example, keywords=keywords, free_axes=free), tmp_path)
    (tokens, mask), previous = tokens_and_mask(3, 4), tokens_and_mask(3, 9)[0]
    expected = jax.jit(model.apply)(params, tokens, previous, mask=mask)
    assert_same(saved(tokens, previous, mask=mask), expected)
    with pytest.raises(Exception, match="mask must have .*axis 1 of size source"):
        saved(tokens, previous, mask=mask[:, :1])


def test_a_tied_embedding_is_stored_once_and_repeat_is_written_out(tmp_path):
    model = fnn.models.GPT2(2000, context=4, width=8, depth=3, heads=2, repeat=True)
    params = random_weights(model)[0]
    saved = Saved(export.onnx(model, params, np.ones((1, 4), int), free_axes={1: "t"}), tmp_path)
    stored = sum(np.prod(weight.dims) for weight in saved.proto.graph.initializer)
    assert stored < 1.05 * fnn.summary(model).parameters
    assert (saved.counts["Loop"], saved.counts["Softmax"]) == (0, 3)
    with pytest.raises(Exception, match="tokens must have t from 1 to 4"):
        saved(np.ones((1, 5), int))


class Pair(fnn.Module):
    def __init__(self):
        self.left, self.right = nn.Linear(3, 2), nn.Linear(3, 2)

    def both(self, first, more, *, scale):
        return {"sum": self.left(first) * scale + self.right(more["x"]), "parts": (first, 1.5)}


def test_names_come_from_the_signature_and_the_result_and_metadata_is_saved(tmp_path):
    model, x = Pair(), normal(4, 3)
    params, example = model.init(KEY), (np.uint8(abs(x) * 9), {"x": x})
    options = {"method": "both", "keywords": {"scale": 2.0}}
    exported = export.onnx(model, params, example, **options)
    assert exported.signature() == {
        "inputs": {"first": "uint8[batch,3]", "more_x": "float32[batch,3]", "scale": "float32[]"},
        "outputs": {"parts_0": "uint8[batch,3]", "parts_1": "float32[]", "sum": "float32[batch,2]"},
    }
    exported.metadata = {"note": "é", "classes": np.array(["a", "b"])}
    saved = Saved(exported, tmp_path)
    assert saved.session.get_modelmeta().custom_metadata_map == {
        "note": "é",
        "classes": '["a", "b"]',
    }
    expected = 3 * example[0] @ params["left"]["weight"] + x @ params["right"]["weight"]
    assert_close(saved(example[0], x, np.float32(3))[2], expected)
    assert_close(exported(*example, scale=3)["sum"], expected)
    with pytest.raises(ValueError, match="missing: scale"):
        exported(*example)
    with pytest.raises(ValueError, match=r"first should be uint8\[4,3\], is int64"):
        exported(np.full((4, 3), 256), example[1], scale=3)

    options |= {"method": model.both, "outputs": ["left"], "output_names": ["hidden"]}
    renamed = export.onnx(model, params, example, input_names=["a", "b"], **options)
    assert [[*side] for side in renamed.signature().values()] == [["a", "b_x", "scale"], ["hidden"]]
    assert "right/weight" not in str(Saved(renamed, tmp_path).proto)
    with pytest.raises(ValueError, match="names that all differ"):
        export.onnx(model, params, example, input_names=["hidden", "b"], **options)


def test_output_names_go_with_the_outputs_that_they_are_meant_for(tmp_path):
    def named(**options):
        session = Saved(export.onnx(model, {}, x, **options), tmp_path).session
        names = [output.name for output in session.get_outputs()]
        return dict(zip(names, map(np.ndarray.item, session.run(names, {"x": x})), strict=True))

    model, x = nn.Sequential(lambda x: {"scores": x + 1, "boxes": x - 1}), np.zeros((1, 1), "f4")
    assert named(output_names=["scores", "boxes"]) == {"scores": 1, "boxes": -1}
    assert named(output_names={"scores": "a"}) == {"a": 1, "boxes": -1}
    assert named(outputs=["scores", "boxes"], output_names=["a", "b"]) == {"a": 1, "b": -1}
    with pytest.raises(ValueError, match="a dict has no order"):
        named(output_names=["a", "b"])


@pytest.mark.thorough
def test_one_file_fills_a_cache_and_then_takes_single_tokens(tmp_path):
    model = fnn.models.GPT2(19, context=12, width=8, depth=1, heads=2)
    (params, _), (tokens, _) = random_weights(model), tokens_and_mask(2, 6)
    cache, free = model.init_cache(2, 8), {"tokens": {1: "time"}}
    exported = export.onnx(model, params, (tokens, cache), method="decode", free_axes=free)
    logits, _ = exported(tokens[:, 5:], exported(tokens[:, :5], cache)[1])
    assert_close(logits, model.apply(params, tokens)[:, -1], 1e-4)


@pytest.mark.slow
def test_greedy_generation_exports_whole():
    model = fnn.models.GPT2(19, context=32, width=8, depth=1, heads=2)
    (params, _), (tokens, _) = random_weights(model), tokens_and_mask(3, 6)

    def generate(tokens):
        return fnn.models.generate(model, params, tokens, 4)

    assert_same([export.onnx(nn.Sequential(generate), {}, tokens[:1])(tokens)], generate(tokens))


@pytest.mark.thorough
def test_int8_attention_takes_left_padding():
    model, x = nn.MultiHeadAttention(32, 2, causal=True), normal(2, 40, 32)
    params, real = model.init(KEY), np.arange(40) >= np.c_[[3, 0]]
    exported = export.onnx(model, params, x, keywords={"key_mask": real})
    small = exported.quantized([{"x": x, "key_mask": real}])
    assert_close(small(x=x, key_mask=real), model.apply(params, x, key_mask=real), 0.05)


def test_half_precision_becomes_float32(tmp_path):
    plain = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    model = fnn.with_precision(plain, params=jnp.bfloat16, compute=jnp.bfloat16)
    params, x = model.init(KEY), normal(5, 4)
    expected = plain.apply(jax.tree.map(np.float32, params), x)
    assert_same(Saved(export.onnx(model, params, x), tmp_path)(x), expected)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda x: jnp.fft.fft(x).real, "'convert_element_type'.*complex64|'fft'"),
        (jax.vmap(jax.scipy.special.gammaln), "'lgamma'"),
        (lambda x: x + jax.random.normal(jax.random.key(0), x.shape), "'random_bits'"),
    ],
)
def test_an_unsupported_primitive_is_named_with_its_layer(fn, message):
    inner = nn.Sequential(nn.Linear(4, 4), odd=Custom(lambda m, x: jax.jit(fn)(x)))
    model = nn.Sequential(tower=nn.Repeat(Custom(lambda m, x: m.parts[0](x), parts=[inner]), 2))
    with pytest.raises(ValueError, match=rf"^tower/parts/0/odd \(Custom\): .*({message})"):
        export.onnx(model, model.init(KEY), normal(2, 4))


@pytest.mark.parametrize(
    ("fn", "rows", "message"),
    [
        (lambda x: x + (x.shape[0] == 2), 2, "on the example"),
        (lambda x: x + (x.shape[0] == 1), 2, "on a batch of one"),
        (lambda x: x + (x.shape[0] == 3), 1, "on batch 3"),
        (lambda x: jnp.argsort(x + x.shape[0] * (x.shape[0] == 2) * -x), 2, "differs in"),
    ],
)
def test_an_export_that_differs_from_its_model_raises(fn, rows, message):
    with pytest.raises(ValueError, match=f"the ONNX model differs from the model.*{message}"):
        export.onnx(nn.Sequential(fn), {}, normal(rows, 9))


def test_large_weights_go_beside_the_model_and_a_failed_write_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_INLINE_BYTES", 1000)
    model, x = nn.Linear(40, 40), normal(2, 40)
    for seed in range(2):
        params = model.init(jax.random.key(seed))
        saved = Saved(exported := export.onnx(model, params, x), tmp_path)
        assert_same(saved(x), x @ params["weight"])
        assert sorted(file.suffix for file in tmp_path.iterdir()) == [".data", ".onnx"]
    assert (tmp_path / "model.onnx").stat().st_size < 1000
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}

    def full_disk(model, path, **options):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(files.ir, "save", full_disk)
    with pytest.raises(OSError, match="could not write"):
        exported.save(tmp_path / "model.onnx")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_int8_holds_bytes_and_stays_close(tmp_path):
    model = nn.Sequential(
        nn.Conv1d(3, 32, 3),
        nn.BatchNorm(32),
        nn.ReLU(),
        nn.MaxPool1d(2),
        nn.Flatten(),
        nn.Linear(128, 64),
    )
    (params, buffers), x = random_weights(model), normal(64, 10, 3)
    exported = export.onnx(model, params, x, buffers=buffers)
    exported.metadata = {"classes": ["a"]}
    saved = Saved(exported.quantized([x[:32], {"x": x[32:]}]), tmp_path)
    assert_close(saved(x[:7])[0], fnn.predict(model, params, buffers, x[:7]), 0.05)
    large = [weight for weight in saved.proto.graph.initializer if len(weight.dims) > 1]
    assert [weight.data_type for weight in large] == [onnx.TensorProto.INT8] * 2
    assert [opset.domain for opset in saved.proto.opset_import] == [""]
    assert json.loads(saved.session.get_modelmeta().custom_metadata_map["classes"]) == ["a"]
    assert_same(Saved(exported, tmp_path)(x), fnn.predict(model, params, buffers, x))
    with pytest.raises(ValueError, match="finite"):
        exported.quantized([x * np.nan])


def test_a_stack_of_weights_stays_in_floats():
    model, x = nn.Sequential(lambda x: (x @ normal(2, 4, 3)).sum(0)), normal(5, 4)
    assert_close(export.onnx(model, {}, x).quantized([x])(x), x @ normal(2, 4, 3).sum(0), 0.05)


def test_the_two_kinds_of_file_are_not_mistaken_for_each_other(tmp_path, monkeypatch):
    with pytest.warns(UserWarning, match="no ONNX model"):
        export.inference(nn.Tanh(), {}, normal(1, 2)).save(tmp_path / "program.onnx")
    assert export.load(tmp_path / "program.onnx")(normal(3, 2)).shape == (3, 2)
    export.onnx(nn.Tanh(), {}, normal(1, 2)).save(tmp_path / "model.onnx")
    with pytest.raises(OSError, match="open it with onnxruntime"):
        export.load(tmp_path / "model.onnx")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match="onnx extra"):
        export.onnx(nn.Tanh(), {}, normal(1, 2))
