"""Tiny random checkpoints of each family, saved by transformers, and loaded back into it."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnn
from fnn.core.paths import flatten
from fnn.models import generate, pretrained, save_pretrained
from tests.support import assert_close, assert_identical, normal

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
pytestmark = [pytest.mark.thorough, pytest.mark.filterwarnings("default:::(transformers|torch)")]

SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 24,
}
TEXT = SIZES | {"vocab_size": 19, "max_position_embeddings": 40}
DISTIL = {"vocab_size": 19, "dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 8}
IMAGE = SIZES | {"image_size": 12, "patch_size": 4}
LLAMA = TEXT | {"num_key_value_heads": 2, "pad_token_id": 2, "bos_token_id": 1, "eos_token_id": 3}
T5 = {"vocab_size": 19, "d_model": 16, "d_kv": 6, "d_ff": 24, "num_layers": 2, "num_heads": 2}
T5 |= {
    "decoder_start_token_id": 0,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 7,
}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 4.0, "low_freq_factor": 1.0}
LLAMA3 |= {
    "high_freq_factor": 3.0,
    "original_max_position_embeddings": 16,
}
WINDOW = {"use_sliding_window": True, "sliding_window": 3}
CASES = [
    ("BertModel", TEXT | {"type_vocab_size": 3, "layer_norm_eps": 0.1}),
    ("BertForMaskedLM", TEXT | {"hidden_act": "gelu_new"}),
    ("BertForMaskedLM", TEXT | {"tie_word_embeddings": False}),
    ("BertForSequenceClassification", TEXT | {"num_labels": 3}),
    ("RobertaForMaskedLM", TEXT | {"hidden_act": "relu", "type_vocab_size": 1}),
    ("RobertaForTokenClassification", TEXT | {"pad_token_id": 3}),
    ("XLMRobertaForSequenceClassification", TEXT | {"num_labels": 1}),
    ("DistilBertForMaskedLM", DISTIL),
    ("DistilBertForSequenceClassification", DISTIL | {"sinusoidal_pos_embds": True}),
    ("ViTModel", IMAGE | {"qkv_bias": False}),
    ("ViTForImageClassification", IMAGE | {"num_labels": 5}),
    ("Dinov2Model", IMAGE | {"use_swiglu_ffn": True}),
    ("Dinov2ForImageClassification", IMAGE | {"mlp_ratio": 2, "drop_path_rate": 0.1}),
    (
        "LlamaForCausalLM",
        LLAMA | {"rope_parameters": LLAMA3, "head_dim": 12, "tie_word_embeddings": True},
    ),
    ("LlamaForSequenceClassification", LLAMA | {"attention_bias": True, "mlp_bias": True}),
    ("MistralForCausalLM", LLAMA | {"sliding_window": 4}),
    ("Qwen2ForCausalLM", LLAMA | WINDOW | {"max_window_layers": 1}),
    (
        "Qwen3Model",
        LLAMA
        | {
            "head_dim": 8,
            "rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 99.0},
        },
    ),
    ("SmolLM3ForCausalLM", LLAMA | WINDOW | {"no_rope_layer_interval": 2}),
    (
        "GPT2LMHeadModel",
        {
            "vocab_size": 19,
            "n_embd": 8,
            "n_layer": 2,
            "n_head": 2,
            "n_inner": 12,
            "attn_pdrop": 0.3,
            "activation_function": "relu",
            "bos_token_id": 1,
            "eos_token_id": 3,
        },
    ),
    ("T5ForConditionalGeneration", T5),
    (
        "T5ForConditionalGeneration",
        T5
        | {
            "feed_forward_proj": "gated-gelu",
            "tie_word_embeddings": False,
            "num_decoder_layers": 3,
        },
    ),
    ("T5EncoderModel", T5),
]
DECODERS = [case for case in CASES if case[0].endswith(("CausalLM", "HeadModel", "Generation"))]
RNG = np.random.default_rng(0)
TOKENS, RIGHT = RNG.integers(4, 19, (3, 9)), np.arange(9) < np.c_[[9, 5, 2]]


def saved(name, config, folder):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    twin = kind(kind.config_class(**config)).eval()
    for weight in twin.parameters():
        weight.data = torch.randn(weight.shape) * 0.3 + (weight.ndim == 1) * 0.5
    twin.save_pretrained(folder, max_shard_size="8KB" if "Qwen" in name else "1GB")
    return twin


def inputs(name, config):
    """Ours, theirs, and the mask of the outputs that count."""
    if "patch_size" in config:
        images = normal(2, 22, 8, 3) if "For" in name else normal(2, 12, 12, 3)
        resizing = {"interpolate_pos_encoding": True} if "ViT" in name else {}
        return {"images": images}, {"pixel_values": images.transpose(0, 3, 1, 2), **resizing}, None
    mask = RIGHT[:, ::-1].copy() if name.endswith(("CausalLM", "HeadModel")) else RIGHT
    tokens = np.where(mask, TOKENS, config.get("pad_token_id", int("Roberta" in name)))
    ours, theirs = (
        {"tokens": tokens, "mask": mask},
        {"input_ids": tokens, "attention_mask": mask * 1},
    )
    if name.startswith("Bert"):
        ours["segments"] = theirs["token_type_ids"] = TOKENS % 2
    if name == "LlamaForSequenceClassification":  # it goes by the padding's id
        del ours["mask"], theirs["attention_mask"]
    if name.startswith("GPT2"):
        theirs["position_ids"] = (mask.cumsum(1) - 1).clip(0)
    if name.endswith("Generation"):
        ours["previous"] = theirs["decoder_input_ids"] = np.tile(TOKENS, 2)[:, :11].copy()
    return ours, theirs, None if name.endswith(("Generation", "SequenceClassification")) else mask


def run(twin, arrays):
    given = {k: torch.tensor(x) if isinstance(x, np.ndarray) else x for k, x in arrays.items()}
    return twin(**given)[0]


@pytest.mark.parametrize(("name", "config"), CASES, ids=[name for name, _ in CASES])
def test_outputs_and_gradients_match_and_the_model_loads_back(name, config, tmp_path):
    twin = saved(name, config, tmp_path / "theirs")
    model, params, _ = pretrained(tmp_path / "theirs")
    ours, theirs, real = inputs(name, config)
    expected = run(twin, theirs)
    counts = 1 if real is None else real[..., None]
    direction = np.float32(normal(*expected.shape) * counts)
    (expected * torch.tensor(direction)).sum().backward()

    @jax.jit
    def both(params):
        output, back = jax.vjp(lambda params: model.apply(params, **ours), params)
        return output, back(direction)[0]

    output, grads = both(params)
    assert_close(output * counts, expected.detach().numpy() * counts, 1e-4)
    # The gradients go back as if they were weights, and so get transformers' own names.
    save_pretrained(tmp_path / "ours", model, grads)
    back, report = type(twin).from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not any(report.values())
    wanted = {path: x.grad for path, x in twin.named_parameters() if x.grad is not None}
    # The keys' bias has no gradient at all, and so no share of one to be within.
    floor = 0.01 * max(grad.abs().max() for grad in wanted.values())
    for path, grad in wanted.items():
        error = (back.get_parameter(path) - grad).abs().max()
        assert error <= 1e-4 * max(grad.abs().max(), floor), path
    save_pretrained(tmp_path / "ours", model, params)
    back = type(twin).from_pretrained(tmp_path / "ours")
    # PyTorch's last bit depends on a weight's alignment, and these lie where the file has them.
    for weight in back.parameters():
        weight.data = weight.data.clone()
    assert torch.equal(run(back, theirs), expected)


@pytest.mark.parametrize(("name", "config"), DECODERS, ids=[name for name, _ in DECODERS])
def test_greedy_tokens_match_for_prompts_of_unequal_length(name, config, tmp_path):
    twin = saved(name, config, tmp_path)
    # The padding is a token of each prompt, since transformers penalizes it.
    mask = RIGHT if "T5" in name else RIGHT[:, ::-1].copy()
    tokens = np.where(mask, TOKENS, TOKENS[:, :1] if "T5" in name else TOKENS[:, -1:])
    options = {
        "max_new_tokens": 12,
        "repetition_penalty": 1.5,
        "eos_token_id": [3, 7],
        "pad_token_id": 2,
    }
    whole = twin.generate(
        torch.tensor(tokens), attention_mask=torch.tensor(mask * 1), use_cache=False, **options
    )
    expected = whole[:, 1 if "T5" in name else 9 :].numpy()
    model, params, _ = pretrained(tmp_path, repeat=not name.startswith(("Qwen2", "Smol")))
    prompts = [row[real].tolist() for row, real in zip(tokens, mask, strict=True)]
    got = generate(model, params, prompts, 12, repetition_penalty=1.5, stop=[3, 7], fill=2)
    assert (
        got.tolist()
        == np.pad(expected, [(0, 0), (0, 12 - expected.shape[1])], constant_values=2).tolist()
    )


@pytest.mark.parametrize(
    ("case", "head", "result"),
    [
        (0, "tokens", "BertForTokenClassification"),
        (3, None, "BertForSequenceClassification"),
        (4, None, "RobertaForSequenceClassification"),
        (7, None, "DistilBertForSequenceClassification"),
        (9, None, "ViTForImageClassification"),
        (13, None, "LlamaForSequenceClassification"),
    ],
)
def test_a_fresh_head_keeps_the_body_and_loads_into_transformers(case, head, result, tmp_path):
    first = saved(*CASES[case], tmp_path / "a")
    model, params, _ = pretrained(tmp_path / "a", classes=6, head=head)
    save_pretrained(tmp_path / "b", model, params)
    twin, report = getattr(transformers, result).from_pretrained(
        tmp_path / "b", output_loading_info=True
    )
    assert not any(report.values()) and type(twin).__name__ == twin.config.architectures[0]
    before = first.base_model.state_dict()
    assert all(torch.equal(x, before.get(k, x)) for k, x in twin.base_model.state_dict().items())
    ours, theirs, _ = inputs(result, CASES[case][1])
    output = jax.jit(lambda: model.apply(params, **ours))()
    assert output.shape[-1] == 6
    assert_close(output, run(twin, theirs).detach().numpy(), 1e-4)


@pytest.mark.parametrize(
    ("name", "dropped", "added"),
    [
        ("GPT2LMHeadModel", [], {"num_attention_heads": 4}),
        ("DistilBertForMaskedLM", ["n_heads"], {"num_attention_heads": 4}),
        ("T5EncoderModel", ["num_heads", "d_kv"], {"num_attention_heads": 2, "head_dim": 6}),
        ("SmolLM3ForCausalLM", ["layer_types", "no_rope_layers"], {}),
        ("Qwen2ForCausalLM", ["layer_types"], {}),
    ],
)
def test_a_config_with_other_keys_means_the_same_to_both(name, dropped, added, tmp_path):
    config = dict(CASES)[name]
    kind = type(saved(name, config, tmp_path))
    values = json.loads((tmp_path / "config.json").read_text())
    for key in dropped:
        del values[key]
    (tmp_path / "config.json").write_text(json.dumps(values | added))
    model, params, _ = pretrained(tmp_path)
    ours, theirs, real = inputs(name, config)
    expected = run(kind.from_pretrained(tmp_path), theirs).detach().numpy()
    assert_close(jax.jit(model.apply)(params, **ours)[real], expected[real], 1e-4)


def test_a_bfloat16_file_loads_in_either_type_and_onto_devices(tmp_path):
    twin = saved("Qwen2ForCausalLM", LLAMA, tmp_path / "a").bfloat16()
    twin.save_pretrained(tmp_path / "b", max_shard_size="4KB")
    placement = fnn.parallel.fully_sharded("cpu")
    model, half, _ = pretrained(
        tmp_path / "b", dtype=jnp.bfloat16, repeat=True, placement=placement
    )
    whole, params, _ = pretrained(tmp_path / "b", repeat=True)
    assert_identical(jax.tree.map(lambda x: np.float32(x), half), params)
    shardings = flatten(placement.shardings(half))
    assert all(
        (x.dtype, x.sharding) == (jnp.bfloat16, shardings[p]) for p, x in flatten(half).items()
    )
    expected = run(twin.float(), {"input_ids": TOKENS}).detach().numpy()
    assert_close(jax.jit(whole.apply)(params, TOKENS), expected, 1e-4)
    assert abs(jax.jit(model.apply)(half, TOKENS) - expected).max() < 0.05 * abs(expected).max()
    assert generate(model, half, TOKENS, 2).shape == (3, 2)
    save_pretrained(tmp_path / "c", model, half)
    assert json.loads((tmp_path / "c/config.json").read_text())["dtype"] == "bfloat16"


def test_t5s_buckets_have_the_same_borders():
    from transformers.models.t5.modeling_t5 import T5Attention

    from fnn.models.t5 import _buckets

    for count, reach in (32, 128), (64, 256), (32, 1024), (16, 36), (10, 45):
        for causal in True, False:
            offsets = torch.arange(-reach, reach + 1)
            expected = T5Attention._relative_position_bucket(offsets, not causal, count, reach)
            assert _buckets(count, reach, causal).tolist() == expected.tolist()
