import json

import jax
import numpy as np
import pytest

import fnn
from fnn.models import GPT2, ResNet, pretrained, save_pretrained
from tests.support import KEY, arrays, assert_close, assert_identical, nhwc
from tests.zoo import HUB

CONFIG = {
    "model_type": "gpt2",
    "vocab_size": 7,
    "n_positions": 4,
    "n_embd": 8,
    "n_layer": 1,
    "n_head": 2,
}


@pytest.mark.parametrize(
    ("model", "count"),
    [
        (ResNet(18), 11_689_512),
        (ResNet(34), 21_797_672),
        (ResNet(50), 25_557_032),
        (ResNet(20, 10), 272_474),
        (GPT2(), 124_439_808),
    ],
    ids=lambda value: type(value).__name__,
)
def test_models_have_their_published_sizes(model, count):
    assert fnn.summary(model).parameters == count


def test_a_folder_loads_with_hugging_faces_names(tmp_path):
    model = GPT2(7, context=4, width=8, depth=1, heads=2, dropout=0.1)
    tensors = fnn.interop.to_torch(model, model.init(KEY))
    assert tensors["h.0.attn.c_attn.weight"].shape == (8, 24)
    saved = {f"transformer.{name}": value for name, value in tensors.items()}
    extras = {"lm_head.weight": tensors["wte.weight"], "transformer.h.0.attn.bias": np.ones(1)}
    fnn.save(tmp_path / "model.safetensors", saved | extras)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG), encoding="utf-8-sig")
    loaded, params, buffers = pretrained(str(tmp_path))
    assert (loaded, buffers) == (model, {})
    assert_identical(params, model.init(KEY))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"architecture": "resnet50d"}), "'resnet50d'"),
        (json.dumps(CONFIG), "model.safetensors"),
        ("[1", "not a JSON object"),
    ],
)
def test_a_folder_that_cannot_load_says_why(text, message, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(fnn.Error, match=message):
        pretrained(tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gpt2", "activation_function": "mish"},
        {"model_type": "bert", "position_embedding_type": "relative_key"},
        {"model_type": "bert", "is_decoder": True},
        {"model_type": "gpt2", "is_causal": False},
        {"model_type": "mistral", "layer_types": ["full_attention"]},
        {"model_type": "bert", "architectures": ["BertForMultipleChoice"]},
        {"model_type": "bert", "num_hidden_layers": 10**9},
        {"model_type": "llama", "rope_scaling": {"type": "yarn"}},
        {"model_type": "llama", "quantization_config": {"bits": 4}},
        {"model_type": "llama", "auto_map": {"AutoModel": "own.Model"}},
        {"model_type": "llama", "hidden_size": "wide"},
        {"architecture": "resnet18", "model_args": {"output_stride": 8}},
    ],
    ids=lambda config: [*config][1],
)
def test_what_is_not_implemented_is_refused_by_name(config, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    fnn.save(tmp_path / "model.safetensors", {})
    named = r"|".join([[*config][1], "MultipleChoice", "yarn", "output_stride"])
    with pytest.raises(fnn.ArgumentError, match=named):
        pretrained(tmp_path)


def test_t5_is_refused_in_float16(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    fnn.save(tmp_path / "model.safetensors", {})
    with pytest.raises(fnn.ArgumentError, match="overflow in float16; use bfloat16"):
        pretrained(tmp_path, dtype="float16")


def test_an_index_names_only_files_beside_it(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../b"}}')
    with pytest.raises(fnn.FileError, match="a file beside it"):
        pretrained(tmp_path)


def test_a_headless_resnet_with_timms_arguments_loads_and_takes_a_head(tmp_path):
    model = ResNet(18, 0, in_channels=1)
    params = jax.tree.map(lambda x: np.full(x.shape, 0.5, "f4"), jax.eval_shape(model.init, KEY))
    save_pretrained(tmp_path, model, params, model.init_buffers())
    config = json.loads((tmp_path / "config.json").read_text())
    config["model_args"] |= {"global_pool": "avg"}
    config["pretrained_cfg"] = {
        "input_size": [1, 2, 2],
        "crop_pct": 0.5,
        "mean": [0.2],
        "std": [0.5],
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert pretrained(tmp_path)[0] == model
    headed, loaded, _ = pretrained(tmp_path, classes=3)
    assert (headed, loaded.pop("fc")["weight"].shape) == (ResNet(18, 3, in_channels=1), (512, 3))
    assert_identical(loaded, params)
    save_pretrained(tmp_path, *pretrained(tmp_path))
    pixels = np.arange(16, dtype=np.uint8).reshape(4, 4)
    expected = (pixels[None, 1:3, 1:3, None] / 255 - 0.2) / 0.5
    assert_close(fnn.models.preprocessor(tmp_path)(pixels), expected)


def test_a_model_that_its_config_cannot_describe_is_not_saved(tmp_path):
    model = GPT2(7, context=4, width=8, depth=1, heads=2)
    changed = fnn.replace(model, "norm", fnn.nn.RMSNorm(8))
    narrow = fnn.replace(
        model, "**/attention", fnn.nn.MultiHeadAttention(8, 2, causal=True, window=2)
    )
    adapted = fnn.add_lora(model, model.init(KEY), "**/query", KEY)
    for job in adapted, (changed, changed.init(KEY)), (narrow, narrow.init(KEY)):
        with pytest.raises(fnn.ArgumentError, match="not as the checkpoint's family has it"):
            save_pretrained(tmp_path, *job)
    assert not [*tmp_path.iterdir()]


@pytest.mark.pretrained
def test_resnet18_matches_timm():
    ref, (model, params, buffers) = (
        arrays("pretrained", "resnet18"),
        pretrained("timm/resnet18.a1_in1k"),
    )
    forward = jax.jit(fnn.predict, static_argnums=0)
    assert_close(
        forward(model, params, buffers, nhwc(np.float32(ref["images"]))), ref["logits"], 1e-4
    )


@pytest.mark.pretrained
def test_distilgpt2_matches_transformers():
    ref, (model, params, _) = (
        arrays("pretrained", "distilgpt2"),
        pretrained("distilbert/distilgpt2"),
    )
    tokens = np.atleast_2d(ref["tokens"])
    logits = jax.jit(model.apply)(params, tokens)[:, -1]
    assert_close(logits, np.atleast_2d(ref["last_logits"]), 1e-4)
    assert np.array_equal(
        fnn.models.generate(model, params, tokens, 30), np.atleast_2d(ref["greedy"])
    )


def test_a_resnet_pools_each_image_whatever_axes_come_before_it():
    identities = ["conv1", "layer2", "layer3", "layer1/[12]", "layer1/0/conv2", "**/bn?"]
    model = fnn.replace(ResNet(20, 0), identities, fnn.nn.Identity())
    params = {"layer1": {"0": {"conv1": {"weight": np.zeros((3, 3, 16, 16), "f4")}}}}
    images = np.random.default_rng(0).random((2, 2, 4, 4, 16), "f4")
    for given in images, images[0, 0]:
        assert_close(jax.jit(model.apply)(params, given), given.mean((-3, -2)))


@pytest.mark.parametrize("leading", [(), (2, 1)])
def test_vit_and_t5_need_one_batch_axis(leading):
    images, tokens = np.zeros((*leading, 32, 32, 3)), np.zeros((*leading, 5), int)
    for name, inputs in ("ViTModel", [images]), ("T5ForConditionalGeneration", [tokens] * 2):
        with pytest.raises(fnn.ShapeError, match=r"expected .*\(batch, "):
            jax.eval_shape(HUB[name].apply, jax.eval_shape(HUB[name].init, KEY), *inputs)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: fnn.models.MLP([3, 0]), r"sizes\[1\]"),
        (lambda: fnn.models.MLP([3, 2], dropout=2), "dropout"),
        (lambda: ResNet(20, -1), "classes"),
        (lambda: GPT2(0), "vocabulary"),
        (lambda: GPT2(context=0), "context"),
        (lambda: GPT2(hidden=0), "hidden"),
        (lambda: GPT2(embedding_dropout=2), "embedding_dropout"),
    ],
)
def test_a_ready_model_names_its_own_argument(make, name):
    with pytest.raises(fnn.ArgumentError, match=f"^{name} must"):
        make()
