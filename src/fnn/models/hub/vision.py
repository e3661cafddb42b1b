"""The checkpoints of ViT, DINOv2 and timm's ResNets."""

from typing import Any

import numpy as np

from fnn import nn
from fnn.core.errors import ArgumentError
from fnn.interop.conventions import TorchConvention
from fnn.models import vit
from fnn.models.hub.config import Request
from fnn.models.hub.family import Blueprint, attention, in_blocks
from fnn.models.resnet import ResNet

_ENDINGS = {"ForImageClassification": "sequence", "ViTModel": None, "Dinov2Model": None}
_NAMES = {
    "patches": "embeddings.patch_embeddings.projection",
    "class_token": "embeddings.cls_token",
    "mask_token": "embeddings.mask_token",
    "positions": "embeddings.position_embeddings",
    "norm": "layernorm",
    "pooler": "pooler.dense",
    "head": "classifier",
}
_ATTENTION = attention(
    "attention",
    *(f"attention.attention.{n}" for n in ("query", "key", "value")),
    "attention.output.dense",
)
_VIT = {
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "mlp/up": "intermediate.dense",
    "mlp/down": "output.dense",
}
_DINO = {
    "norm1": "norm1",
    "norm2": "norm2",
    "scale1": "layer_scale1.lambda1",
    "scale2": "layer_scale2.lambda1",
    "mlp/up": "mlp.fc1",
    "mlp/down": "mlp.fc2",
}
_GATED = {"mlp/gate": "mlp.weights_in", "mlp/up": "mlp.weights_in", "mlp/down": "mlp.weights_out"}
# What timm's `model_args` may hold besides the sizes. The last two do not change the result.
_RESNET_ARGUMENTS = "in_chans", "num_classes", "global_pool", "img_size", "zero_init_last"
_RESNET_DEFAULTS = {"output_stride": 32, "drop_rate": 0, "drop_path_rate": 0, "drop_block_rate": 0}


def _as_tokens(rows: Any) -> Any:
    return rows.reshape(1, -1, rows.shape[-1])


def read_vit(request: Request) -> Blueprint:
    config, tensors = request.config, request.tensors
    config.refuse("is_causal")
    dino, width = config.get("model_type") == "dinov2", config.count("hidden_size", 768)
    head = request.head(
        _ENDINGS, "sequence" if "classifier.weight" in tensors else None, ["sequence"]
    )
    gated, hidden = (
        dino and config.flag("use_swiglu_ffn", False),
        config.count("intermediate_size", 3072),
    )
    if dino:
        hidden = int(width * config.real("mlp_ratio", 4))
        hidden = (int(hidden * 2 / 3) + 7) // 8 * 8 if gated else hidden
    pooler, mask_token = (tensors.get(name) for name in ("pooler.dense.bias", _NAMES["mask_token"]))
    settings = vit.Settings(
        variant="dinov2" if dino else "vit",
        size=config.pair("image_size", 224),
        patch=config.pair("patch_size", 14 if dino else 16),
        channels=config.count("num_channels", 3),
        width=width,
        depth=config.depth("num_hidden_layers", 12),
        heads=config.count("num_attention_heads", 12),
        hidden=hidden,
        gated=gated,
        activation=nn.SiLU() if gated else config.activation("hidden_act", "gelu"),
        qkv_bias=config.flag("qkv_bias", True),
        eps=config.real("layer_norm_eps", 1e-6 if dino else 1e-12),
        dropout=config.real("hidden_dropout_prob", 0),
        attention_dropout=config.real("attention_probs_dropout_prob", 0),
        drop_path=config.real("drop_path_rate", 0) if dino else 0.0,
        layer_scale=config.real("layerscale_value", 1) if dino else None,
        classes=request.count_classes("classifier.weight") if head else 0,
        pooler=None if head or pooler is None else np.shape(pooler)[0],
        mask_token=None if mask_token is None else np.shape(mask_token),
    )
    block = _ATTENTION | (_DINO if dino else _VIT) | (_GATED if gated else {})
    convention = TorchConvention(
        names=_NAMES | in_blocks("blocks", "encoder.layer", block),
        layouts=dict.fromkeys(["class_token", "positions"], _as_tokens),
    )
    fresh = request.classes is not None
    return Blueprint(
        vit.ViT(settings, repeat=request.repeat),
        convention,
        ("Dinov2" if dino else "ViT") + ("ForImageClassification" if head else "Model"),
        heads=("classifier.",),
        spare=("pooler.*", "classifier.*", "decoder.*") if fresh else ("pooler.*",),
        fresh=("head",) * fresh,
    )


def read_resnet(request: Request) -> Blueprint:
    config = request.config
    arguments = config.section("model_args")
    for key in arguments.values.keys() - {*_RESNET_ARGUMENTS}:
        arguments.among(key, _RESNET_DEFAULTS.get(key))
    for section in config, arguments:
        section.among("global_pool", "avg")
    if request.repeat or request.new_head not in (None, "sequence"):
        raise ArgumentError("a ResNet takes neither repeat= nor head=")
    classes = arguments.count("num_classes", config.count("num_classes", 1000, 0), 0)
    first = np.shape(request.tensors.get("conv1.weight", ()))
    model = ResNet(
        int(config.get("architecture").removeprefix("resnet")),
        classes if request.classes is None else request.classes,
        in_channels=first[1] if len(first) == 4 else 3,
    )
    fresh = request.classes is not None
    return Blueprint(model, spare=("fc.*",) * fresh, fresh=("fc",) * fresh)
