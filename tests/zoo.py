"""A tiny model of every ready kind, built without weights."""

import numpy as np

import fnn
from fnn.models.hub.config import Config, Request
from fnn.models.hub.loading import family_of

_SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 24,
}
_TEXT = _SIZES | {"vocab_size": 19, "max_position_embeddings": 40}
_DISTIL = {"vocab_size": 19, "dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 8}
_IMAGE = _SIZES | {"image_size": 32, "patch_size": 8}
_LLAMA = _TEXT | {"num_key_value_heads": 1, "head_dim": 8}
_T5 = {"vocab_size": 19, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
_POOLED = {"pooler.dense.weight": np.zeros((16, 16)), "pooler.dense.bias": np.zeros(16)}
CHECKPOINTS = {
    "BertForMaskedLM": ("bert", _TEXT),
    "BertForSequenceClassification": ("bert", _TEXT),
    "RobertaForTokenClassification": ("roberta", _TEXT),
    "RobertaForSequenceClassification": ("roberta", _TEXT),
    "DistilBertForSequenceClassification": ("distilbert", _DISTIL),
    "ViTModel": ("vit", _IMAGE),
    "ViTForImageClassification": ("vit", _IMAGE),
    "Dinov2ForImageClassification": ("dinov2", _IMAGE | {"use_swiglu_ffn": True}),
    "LlamaForSequenceClassification": ("llama", _LLAMA),
    "MistralForCausalLM": ("mistral", _LLAMA | {"sliding_window": 4}),
    "Qwen3ForCausalLM": ("qwen3", _LLAMA),
    "T5ForConditionalGeneration": ("t5", _T5 | {"feed_forward_proj": "gated-gelu"}),
}


def _from_config(architecture, kind, options):
    config = Config(options | {"model_type": kind, "architectures": [architecture]})
    _, read = family_of(config, architecture)
    tensors = _POOLED if architecture == "ViTModel" else {}
    return read(Request(config, tensors, None, None, False)).model


HUB = {name: _from_config(name, *config) for name, config in CHECKPOINTS.items()}
OWN = {
    "LeNet": fnn.models.LeNet(),
    "MLP": fnn.models.MLP([2, 3, 4]),
    "GPT2": fnn.models.GPT2(19, context=16, width=16, depth=2, heads=2),
    **{f"ResNet{depth}": fnn.models.ResNet(depth) for depth in (18, 20, 50)},
}
READY = OWN | HUB


def inputs_of(name):
    """The positional and the keyword arguments of a call."""
    if name.startswith(("ResNet", "ViT", "Dinov2")):
        return (np.zeros((4, 32, 32, 3), "f4"),), {}
    if name in ("LeNet", "MLP"):
        return (np.zeros((4, 28, 28, 1) if name == "LeNet" else (4, 2), "f4"),), {}
    tokens = np.zeros((4, 9), "i4")
    return (tokens,) * (2 if name.startswith("T5") else 1), {"mask": tokens == 0}
