"""Pretrained models, from a folder or from the Hugging Face Hub."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from fnn.core.context import Buffers, Params
from fnn.core.errors import ArgumentError, FileError, import_extra
from fnn.files import PathLike, local
from fnn.interop.torch_weights import from_torch
from fnn.models.gpt2 import GPT2
from fnn.models.resnet import ResNet
from fnn.store.weights import load

# Settings that change what GPT-2 computes, and the only value of each that fnn implements.
_GPT2_FIXED = {
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


def pretrained(name: PathLike) -> tuple[Any, Params, Buffers]:
    """`(model, params, buffers)` for a timm ResNet-18, 34 or 50, or for a GPT-2.

    `name` is a folder with `config.json` and `model.safetensors`, or a name on the Hugging Face
    Hub, such as "timm/resnet18.a1_in1k" or "distilbert/distilgpt2". Names need the `pretrained`
    extra. A ResNet takes channels-last images, normalized as its `config.json` says.
    """
    path = _file(name, "config.json")
    try:
        config = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise FileError(f"{path} is not a JSON object: {error}") from None
    kind = config.get("architecture") or config.get("model_type")
    if kind not in ("resnet18", "resnet34", "resnet50", "gpt2") or config.get("model_args"):
        raise ArgumentError(f"{name} is a {kind!r}; fnn has plain resnet18, 34 and 50, and gpt2")
    model: GPT2 | ResNet
    if kind == "gpt2":
        model = _gpt2(config)
        tensors = _gpt2_tensors(load(_file(name, "model.safetensors")))
    else:
        model = ResNet(int(kind.removeprefix("resnet")), config.get("num_classes", 1000))
        tensors = load(_file(name, "model.safetensors"))
    return model, *from_torch(model, tensors)


def _gpt2(config: dict[str, Any]) -> GPT2:
    for key, value in _GPT2_FIXED.items():
        if config.get(key, value) != value:
            raise ArgumentError(f"fnn's GPT-2 has {key}={value!r}, and this one {config[key]!r}")
    return GPT2(
        config.get("vocab_size", 50257),
        context=config.get("n_positions", 1024),
        width=config.get("n_embd", 768),
        depth=config.get("n_layer", 12),
        heads=config.get("n_head", 12),
        dropout=config.get("resid_pdrop", 0.1),
    )


def _gpt2_tensors(tensors: dict[str, Any]) -> dict[str, Any]:
    """Without the prefix, the stored causal masks, and the tied copy of the embedding."""
    masks = (".attn.bias", ".attn.masked_bias")
    kept = {k.removeprefix("transformer."): v for k, v in tensors.items() if not k.endswith(masks)}
    if "lm_head.weight" in kept and np.array_equal(
        kept["lm_head.weight"], kept.get("wte.weight", ())
    ):
        del kept["lm_head.weight"]
    return kept


def _file(name: PathLike, file: str) -> Path:
    if (folder := local(name)).is_dir() or isinstance(name, os.PathLike):
        if not (folder / file).is_file():
            raise FileError(f"{name} is not a folder that holds {file}")
        return folder / file
    huggingface_hub = import_extra(
        "huggingface_hub", "pretrained", f"{name} is no folder, and fetching it"
    )
    try:
        return Path(huggingface_hub.hf_hub_download(name, file))
    except Exception as error:  # its errors share no base class
        raise FileError(
            f"{name} is no folder, and its {file} could not be fetched: {error}"
        ) from error
