"""Real checkpoints, from raw input on, beside transformers. `make hub` adds the large ones."""

import json
import os

import jax
import numpy as np
import pytest
from PIL import Image

from fnn.models import generate, preprocessor, pretrained
from tests.support import assert_close

pytestmark = [pytest.mark.pretrained, pytest.mark.filterwarnings("default:::(transformers|torch)")]
LARGE = pytest.mark.skipif("FNN_ALL_CHECKPOINTS" not in os.environ, reason="a large download")
MINILM, SMOL, T5 = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
)
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEXTS = [
    "translate English to German: The café's crêpes weren't bad at all.",
    "My name is",
    "1, 2, 3, 4,",
]


def large(*names):
    return [pytest.param(name, marks=LARGE) for name in names]


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def twin_of(transformers, name):
    kind = transformers.AutoConfig.from_pretrained(name).architectures[0]
    return getattr(transformers, kind).from_pretrained(name, dtype="float32").requires_grad_(False)


@pytest.mark.parametrize(
    "name",
    [
        MINILM,
        T5,
        *large(
            SMOL,
            SST2,
            "FacebookAI/roberta-base",
            "google-bert/bert-base-uncased",
            "google/flan-t5-small",
            "distilbert/distilgpt2",
        ),
    ],
)
def test_text_models(name, transformers):
    twin, (model, params, _) = twin_of(transformers, name), pretrained(name, repeat="t5" in name)
    causal, prepare = twin.can_generate() and "t5" not in name, preprocessor(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        name, padding_side="left" if causal else "right"
    )
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    theirs, ours = tokenizer(TEXTS, padding=True, return_tensors="pt"), prepare(TEXTS)
    assert np.array_equal(ours["tokens"], theirs["input_ids"])
    assert np.array_equal(ours["mask"], theirs["attention_mask"])
    cut = tokenizer(TEXTS, TEXTS[::-1], padding="max_length", truncation=True, max_length=13)
    assert prepare(TEXTS, TEXTS[::-1], length=13)["tokens"].tolist() == cut["input_ids"]

    more, real = {}, ours["mask"]
    if "t5" in name:
        ours["previous"], more["decoder_input_ids"] = ours["tokens"], theirs["input_ids"]
    if causal:
        more["position_ids"] = (theirs["attention_mask"].cumsum(1) - 1).clip(0)
    output, expected = (
        np.asarray(jax.jit(model.apply)(params, **ours)),
        twin(**theirs, **more)[0].numpy(),
    )
    assert_close(*(x[real] if x.ndim == 3 else x for x in (output, expected)), 1e-4)
    if twin.can_generate():
        whole = twin.generate(**theirs, max_new_tokens=20, do_sample=False, pad_token_id=0)
        new = whole[:, real.shape[1] if causal else 1 :]
        got = generate(model, params, ours["tokens"], 20, mask=real, stop=prepare.stop, fill=0)
        assert got[:, : new.shape[1]].tolist() == new.tolist()
        assert prepare.decode(got) == tokenizer.batch_decode(new, skip_special_tokens=True)


@pytest.mark.parametrize("name", ["facebook/dinov2-small", *large("google/vit-base-patch16-224")])
def test_image_models(name, transformers, tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 14, 3), np.uint8))
    images = [noise.resize((333, 251)), noise.resize((100, 177)).convert("L")]
    images[0].save(tmp_path / "first.png")
    kind = (
        transformers.BitImageProcessorPil if "dino" in name else transformers.ViTImageProcessorPil
    )
    theirs = kind.from_pretrained(name)([x.convert("RGB") for x in images], return_tensors="pt")
    ours = preprocessor(name)([tmp_path / "first.png", np.asarray(images[1])])
    assert_close(ours, theirs["pixel_values"].numpy().transpose(0, 2, 3, 1))
    model, params, _ = pretrained(name, repeat=True)
    assert_close(
        jax.jit(model.apply)(params, ours), twin_of(transformers, name)(**theirs)[0].numpy(), 1e-4
    )


@pytest.mark.parametrize("name", [MINILM, SST2])
def test_berts_tokens_under_any_version_of_tokenizers(name, tmp_path):
    preprocessor(name).save(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    prepare = preprocessor(tmp_path)
    arrays = prepare(["Hello, World", ""], ["hello", "world"])
    assert arrays["tokens"].tolist() == [
        [101, 7592, 1010, 2088, 102, 7592, 102],
        [101, 102, 2088, 102, 0, 0, 0],
    ]
    assert arrays["segments"].tolist() == [[0, 0, 0, 0, 0, 1, 1], [0, 0, 1, 1, 0, 0, 0]]
    assert prepare.decode(arrays["tokens"]) == ["hello, world hello", "world"]
    with pytest.warns(UserWarning, match="cut to the model's 512"):
        assert prepare("a " * 600)["tokens"][0, 510:].tolist() == [1037, 102]


def test_the_tokenizers_config_and_added_tokens_count(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    (tmp_path / "vocab.txt").write_bytes(
        b"[PAD]\r\n[UNK]\r\n[CLS]\r\n[SEP]\r\n[MASK]\r\nco\r\n##vid\r\na\r\n"
    )
    (tmp_path / "added_tokens.json").write_text('{"covid": 8}')
    assert preprocessor(tmp_path).encode("A covid") == [[2, 7, 8, 3]]
    options = '{"do_lower_case": false, "truncation_side": "left"}'
    (tmp_path / "tokenizer_config.json").write_text(options)
    assert preprocessor(tmp_path).encode("co co A a", length=4) == [[2, 1, 7, 3]]


def test_the_tokenizers_config_can_put_a_space_before_a_text(tmp_path):
    preprocessor("distilbert/distilgpt2").save(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    vocabulary = json.loads((tmp_path / "tokenizer.json").read_bytes())["model"]["vocab"]
    assert preprocessor(tmp_path).encode("Hello") == [[vocabulary["Hello"]]]
    (tmp_path / "tokenizer_config.json").write_text('{"add_prefix_space": true}')
    assert preprocessor(tmp_path).encode("Hello") == [[vocabulary["ĠHello"]]]
