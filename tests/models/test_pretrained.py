import json

import jax
import numpy as np
import pytest

import fnn
from fnn.models import GPT2, ResNet, pretrained
from tests.support import KEY, arrays, assert_close, assert_identical, nhwc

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
        (json.dumps(CONFIG | {"activation_function": "relu"}), "activation_function"),
        (json.dumps({"architecture": "resnet50d"}), "'resnet50d'"),
        (json.dumps(CONFIG), "model.safetensors"),
        ("[1", "not a JSON object"),
    ],
)
def test_a_folder_that_cannot_load_says_why(text, message, tmp_path):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(fnn.Error, match=message):
        pretrained(tmp_path)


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
