"""Writing a model as a checkpoint that transformers, or timm, loads."""

import json
from typing import Any

import numpy as np
import safetensors.numpy

from fnn import nn
from fnn.core import fields
from fnn.core.context import Buffers, Params
from fnn.core.declarations import Declaration
from fnn.core.errors import ArgumentError
from fnn.core.module import Module, declared
from fnn.core.rewriting import modules
from fnn.files import PathLike, local, replacing, write_text
from fnn.interop.torch_weights import to_torch
from fnn.models.gpt2 import GPT2
from fnn.models.hub import loading
from fnn.models.hub.config import ACTIVATIONS, Config, Request
from fnn.models.hub.family import Origin
from fnn.models.hub.files import WEIGHTS
from fnn.models.resnet import Bottleneck, ResNet
from fnn.models.source import Source

_FREE = "dropout", "algorithm", "torch_convention"


def save_pretrained(
    folder: PathLike, model: Module, params: Params, buffers: Buffers | None = None
) -> None:
    """Write a model as a Hugging Face checkpoint: `config.json` and `model.safetensors`.

    `pretrained` loads the folder again, and so does transformers, or timm for a ResNet. To add the
    tokenizer or the image settings, call `save(folder)` on the model's `preprocessor`.

    Args:
        folder: Where to write. It is created if need be. The two files are replaced, and any others
            stay.
        model: A model from `pretrained`, a `GPT2` or a `ResNet`. Merge any LoRA into it first.
        params, buffers: The model's arrays, which are saved in the types that they have.

    Raises:
        ArgumentError: The model is of another kind, or has been changed in a way that its config
            cannot describe.
        TreeError: `params` or `buffers` does not fit the model.
        FileError: The files cannot be written.

    >>> model = fnn.models.GPT2(100, context=32, width=16, depth=1, heads=2)
    >>> fnn.models.save_pretrained(folder, model, model.init(jax.random.key(0)))
    >>> sorted(path.name for path in folder.iterdir())
    ['config.json', 'model.safetensors']
    >>> loaded, params, buffers = fnn.models.pretrained(folder)
    >>> params["tokens"]["weight"].shape
    (100, 16)
    """
    origin = _origin(model)
    config, tensors = json.loads(origin.config), to_torch(model, params, buffers)
    _check_described(model, config, tensors)
    tensors |= {copy: tensors[name].copy() for name, copy in origin.copies if name in tensors}
    named = {
        name if name.startswith(origin.heads) else origin.prefix + name: x
        for name, x in tensors.items()
    }
    config.pop("torch_dtype", None)
    config["dtype"] = max(tensors.values(), key=np.size).dtype.name
    with replacing(local(folder) / WEIGHTS) as written:
        safetensors.numpy.save_file(named, written, {"format": "pt"})
    write_text(local(folder) / "config.json", json.dumps(config, indent=2) + "\n")


def _origin(model: Module) -> Origin:
    if isinstance(origin := getattr(model, "_origin", None), Origin):
        return origin
    source = json.loads(getattr(model, "_source", Source()).config)
    if isinstance(model, GPT2):
        return Origin(json.dumps(source | _gpt2_config(model)), "transformer.")
    if isinstance(model, ResNet):
        inputs = {"pretrained_cfg": source.get("pretrained_cfg", {})}
        return Origin(json.dumps(_resnet_config(model) | inputs), "")
    raise ArgumentError(
        f"save_pretrained takes a model from pretrained, a GPT2 or a ResNet; "
        f"got {type(model).__name__}"
    )


def _gpt2_config(model: GPT2) -> dict[str, Any]:
    block = next(layer for _, layer in modules(model) if isinstance(layer, nn.TransformerBlock))
    names = [name for name, function in ACTIVATIONS.items() if function == block.activation]
    if not names:
        raise ArgumentError("a config can name only fnn.nn's GELU, ReLU, SiLU and Tanh as layers")
    return {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "vocab_size": model.tokens.count,
        "n_positions": model.positions.count,
        "n_embd": model.tokens.features,
        "n_layer": model.depth,
        "n_head": block.attention.heads,
        "n_inner": block.up.out_features,
        "layer_norm_epsilon": model.norm.eps,
        "activation_function": names[0],
        "resid_pdrop": block.drop.rate,
        "attn_pdrop": block.attention.dropout,
        "embd_pdrop": model.drop.rate,
    }


def _resnet_config(model: ResNet) -> dict[str, Any]:
    blocks = [
        layer
        for path, layer in modules(model)
        if hasattr(layer, "downsample") and not layer._fnn_wraps
    ]
    depth = 2 + len(blocks) * (3 if isinstance(blocks[0], Bottleneck) else 2)
    classes = getattr(model.fc, "out_features", 0)
    arguments = {"in_chans": model.conv1.in_channels, "num_classes": classes}
    return {"architecture": f"resnet{depth}", "num_classes": classes, "model_args": arguments}


def _check_described(model: Module, config: dict[str, Any], tensors: dict[str, Any]) -> None:
    """Loading the config must give the same layers."""
    _, read = loading.family_of(Config(config), "this model")
    stacked = any(isinstance(layer, nn.Repeat) for _, layer in modules(model))
    twin = read(Request(Config(config), tensors, None, None, stacked)).model
    if differences := _outline(model) ^ _outline(twin):
        raise ArgumentError(
            f"{min(differences)[0] or 'the model'} is not as the checkpoint's family has it. Merge "
            "any LoRA and fold any parametrization first, or use fnn.save."
        )
    classes = getattr(getattr(model, "head", None), "out_features", None)
    stated = len(config.get("id2label", "01"))
    if "Classification" in str(config.get("architectures")) and classes not in (None, stated):
        config |= loading.with_labels(config, classes)


def _outline(model: Module) -> set[tuple[str, str]]:
    """Its layers and their settings, but for those that leave the result of evaluation alone."""
    found = {(path, str(item.shape)) for path, item in declared(model, Declaration).items()}
    for path, layer in modules(model):
        if not (layer._fnn_wraps or isinstance(layer, nn.Dropout)):
            own = {k: v for k, v in vars(layer).items() if k not in _FREE and not k.startswith("_")}
            plain = [
                item for item in fields.walk(own) if not isinstance(item[1], Module | Declaration)
            ]
            found.add((path, f"{type(layer).__name__}{plain}"))
    return found
