"""The checkpoints of Llama and its kin, GPT-2, and T5."""

from typing import Any

from fnn import ops
from fnn.core.errors import ArgumentError
from fnn.interop.conventions import TorchConvention
from fnn.models import llama, t5
from fnn.models.gpt2 import GPT2
from fnn.models.hub.config import ACTIVATIONS, Config, Request, are_equal
from fnn.models.hub.family import Blueprint, attention, in_blocks

# By `model_type`: the classes' name, and the defaults that differ from Llama's.
LLAMAS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("Llama", {}),
    "mistral": ("Mistral", {"num_key_value_heads": 8, "sliding_window": 4096}),
    "qwen2": ("Qwen2", {"num_key_value_heads": 32, "sliding_window": 4096}),
    "qwen3": ("Qwen3", {"num_key_value_heads": 32, "sliding_window": 4096, "head_dim": 128}),
    "smollm3": (
        "SmolLM3",
        {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True},
    ),
}
_LLAMA_BLOCK = {
    **attention("attention", *(f"self_attn.{n}_proj" for n in "qkvo")),
    **{f"mlp/{n}": f"mlp.{n}_proj" for n in ("gate", "up", "down")},
    "attention/query_norm": "self_attn.q_norm",
    "attention/key_norm": "self_attn.k_norm",
    "norm1": "input_layernorm",
    "norm2": "post_attention_layernorm",
}


def read_llama(request: Request) -> Blueprint:
    kind = request.config.get("model_type")
    title, defaults = LLAMAS[kind]
    config = Config(defaults | dict(request.config.values))
    config.refuse("rope_interleaved")
    config.among("is_causal", True)
    endings = {
        "ForCausalLM": "words",
        "ForSequenceClassification": "sequence",
        f"{title}Model": None,
    }
    head = request.head(
        endings, "sequence" if "score.weight" in request.tensors else "words", ["sequence"]
    )
    width, heads = config.count("hidden_size", 4096), config.count("num_attention_heads", 32)
    depth = config.depth("num_hidden_layers", 32)
    base, scaling = _rotation(config)
    bias = kind not in ("mistral", "qwen2") and config.flag("attention_bias", False)
    tied = request.is_tied(
        "lm_head.weight", "embed_tokens.weight", "tie_word_embeddings" in defaults
    )
    settings = llama.Settings(
        vocabulary=config.count("vocab_size", 32000),
        padding=config.token("pad_token_id", None),
        width=width,
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_size=config.count("head_dim", width // heads),
        hidden=config.count("intermediate_size", 11008),
        activation=config.activation("hidden_act", "silu"),
        windows=_windows(config, kind, depth),
        rotary_bases=tuple(base if turns else None for turns in _turning(config, kind, depth)),
        rotary_scaling=scaling,
        qk_norm=kind == "qwen3",
        qkv_bias=bias or kind == "qwen2",
        out_bias=bias,
        mlp_bias=kind in ("llama", "smollm3") and config.flag("mlp_bias", False),
        eps=config.real("rms_norm_eps", 1e-6),
        attention_dropout=config.real("attention_dropout", 0),
        head=head,
        classes=request.count_classes("score.weight"),
        tied=head == "words" and tied,
    )
    names = {"tokens": "embed_tokens", "head": "score" if head == "sequence" else "lm_head"}
    fresh = request.classes is not None
    return Blueprint(
        llama.Llama(settings, repeat=request.repeat),
        TorchConvention(names=names | in_blocks("blocks", "layers", _LLAMA_BLOCK)),
        next(title * bool(head) + ending for ending, own in endings.items() if own == head),
        heads=("lm_head.", "score."),
        spare=("*.inv_freq", "lm_head.weight", *["score.*"] * fresh),
        fresh=("head",) * fresh,
    )


def _rotation(config: Config) -> tuple[float, ops.RotaryScaling | None]:
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    for section in config, rope:
        section.among("partial_rotary_factor", 1.0, None)
    rope.refuse("full_attention", "sliding_attention")
    base = rope.real("rope_theta", config.real("rope_theta", 10_000))
    kind = rope.among(
        "rope_type" if "rope_type" in rope.values else "type", "default", "linear", "llama3"
    )
    if kind != "llama3":
        return base, ops.RotaryScaling(rope.real("factor", 1)) if kind == "linear" else None
    context = rope.count(
        "original_max_position_embeddings", config.count("max_position_embeddings", 2048)
    )
    context = config.count("original_max_position_embeddings", context)
    low, high = rope.real("low_freq_factor", 1), rope.real("high_freq_factor", 4)
    factor = rope.real("factor", 8)
    return base, ops.RotaryScaling(factor, trained_length=context, min_turns=low, max_turns=high)


def _turning(config: Config, kind: str, depth: int) -> list[bool]:
    """Whether each block has rotary positions."""
    if kind != "smollm3":
        return [True] * depth
    interval = config.count("no_rope_layer_interval", 4)
    usual = [(i + 1) % interval != 0 for i in range(depth)]
    return [*map(bool, _by_block(config, "no_rope_layers", usual))]


def _windows(config: Config, kind: str, depth: int) -> tuple[int | None, ...]:
    size = None if config.get("sliding_window") is None else config.count("sliding_window", 1)
    if kind in ("llama", "mistral"):
        only = "sliding_attention" if kind == "mistral" and size else "full_attention"
        if any(each != only for each in config.get("layer_types") or ()):
            config.refuse("layer_types")
        return (size if kind == "mistral" else None,) * depth
    used = config.flag("use_sliding_window", False)
    narrow = [i >= config.count("max_window_layers", 28, 0) for i in range(depth)]
    if kind == "smollm3":
        narrow = [not turns for turns in _turning(config, kind, depth)]
    usual = ["sliding_attention" if each and used else "full_attention" for each in narrow]
    kinds = _by_block(config, "layer_types", usual)
    for each in kinds:
        Config({"layer_types": each}).among("layer_types", "full_attention", "sliding_attention")
    used |= kind == "smollm3"
    return tuple(size if used and each == "sliding_attention" else None for each in kinds)


def _by_block(config: Config, key: str, default: list[Any]) -> list[Any]:
    values = config.get(key) or default
    if not isinstance(values, list) or len(values) < len(default):
        raise ArgumentError(f"the config's {key} must list each of the {len(default)} blocks")
    return values[: len(default)]


def read_gpt2(request: Request) -> Blueprint:
    config = request.config
    config.refuse("scale_attn_by_inverse_layer_idx", "add_cross_attention")
    config.among("scale_attn_weights", True)
    config.among("is_causal", True)
    config.among("tie_word_embeddings", True)
    if request.classes is not None:
        raise ArgumentError("GPT-2 takes no fresh head")
    if any(name.startswith(("score.", "classifier.", "qa_outputs.")) for name in request.tensors):
        raise ArgumentError(f"fnn lacks the head of the architecture {request.architecture}")
    model = GPT2(
        config.count("vocab_size", 50257),
        context=config.count("n_positions", 1024),
        width=(width := config.count("n_embd", 768)),
        depth=config.depth("n_layer", 12),
        heads=config.count("n_head", 12),
        hidden=config.count("n_inner", 4 * width),
        eps=config.real("layer_norm_epsilon", 1e-5),
        activation=config.activation("activation_function", "gelu_new"),
        dropout=config.real("resid_pdrop", 0.1),
        attention_dropout=config.real("attn_pdrop", 0.1),
        embedding_dropout=config.real("embd_pdrop", 0.1),
        repeat=request.repeat,
    )
    tied = request.is_tied("lm_head.weight", "wte.weight", True)
    spare = "*.attn.bias", "*.attn.masked_bias", *["lm_head.weight"] * tied
    return Blueprint(model, architecture="GPT2LMHeadModel", spare=spare)


def read_t5(request: Request) -> Blueprint:
    config, tensors = request.config, request.tensors
    config.refuse("is_decoder", "is_causal")
    head = request.head(
        {
            "ForConditionalGeneration": "words",
            "WithLMHeadModel": "words",
            "T5Model": None,
            "EncoderModel": None,
        },
        "words",
        [],
    )
    alone = (request.architecture or "").endswith("EncoderModel")
    form = config.among(
        "feed_forward_proj", "relu", *ACTIVATIONS, *(f"gated-{n}" for n in ACTIVATIONS)
    )
    usual = "gelu_new" if form == "gated-gelu" else form.removeprefix("gated-")
    gated, depth = (
        config.flag("is_gated_act", form.startswith("gated-")),
        config.depth("num_layers", 6),
    )
    settings = t5.Settings(
        vocabulary=config.count("vocab_size", 32128),
        start=config.count("decoder_start_token_id", config.count("pad_token_id", 0, 0), 0),
        width=config.count("d_model", 512),
        depth=depth,
        decoder_depth=0 if alone else config.depth("num_decoder_layers", depth),
        heads=config.count("num_heads", 8),
        head_size=config.count("d_kv", 64),
        hidden=config.count("d_ff", 2048),
        gated=gated,
        activation=config.activation("dense_act_fn", usual),
        buckets=(buckets := config.count("relative_attention_num_buckets", 32, 4)),
        reach=config.count("relative_attention_max_distance", 128, buckets // 2 + 1),
        eps=config.real("layer_norm_epsilon", 1e-6),
        dropout=config.real("dropout_rate", 0.1),
        head=head,
        tied=are_equal(*(tensors.get(f"{n}.weight") for n in ("lm_head", "shared")))
        or "lm_head.weight" not in tensors,
        scaled=config.flag("scale_decoder_outputs", config.flag("tie_word_embeddings", True)),
    )
    names = (
        {"tokens": "shared", "head": "lm_head"}
        | _tower("encoder", 1, gated)
        | _tower("decoder", 2, gated)
    )
    copies = [f"{tower}.embed_tokens.weight" for tower in ("encoder", "decoder")]
    spare = [name for name in copies if are_equal(tensors.get(name), tensors.get("shared.weight"))]
    spare += [
        "lm_head.weight",
        "*.EncDecAttention.relative_attention_bias.weight",
        *["decoder.*"] * alone,
    ]
    return Blueprint(
        t5.T5(settings, repeat=request.repeat),
        TorchConvention(names=names),
        "T5ForConditionalGeneration" if head else "T5EncoderModel" if alone else "T5Model",
        spare=tuple(spare),
    )


def _tower(tower: str, last: int, gated: bool) -> dict[str, str]:
    """`last` numbers the MLP among the parts of a block."""
    mlp = {"gate": "wi_0", "up": "wi_1" if gated else "wi", "down": "wo"}
    block = {
        **attention("attention", *(f"layer.0.SelfAttention.{n}" for n in "qkvo")),
        **attention("cross_attention", *(f"layer.1.EncDecAttention.{n}" for n in "qkvo")),
        **{f"mlp/{own}": f"layer.{last}.DenseReluDense.{name}" for own, name in mlp.items()},
        "norm1": "layer.0.layer_norm",
        "cross_norm": "layer.1.layer_norm",
        "norm2": f"layer.{last}.layer_norm",
    }
    return in_blocks(f"{tower}/blocks", f"{tower}.block", block) | {
        f"{tower}/distances": f"{tower}.block.0.layer.0.SelfAttention.relative_attention_bias",
        f"{tower}/norm": f"{tower}.final_layer_norm",
    }
