"""Pretrained models, from a folder or from the Hugging Face Hub."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fnn.checks.arguments import check_int
from fnn.core.context import Buffers, Params
from fnn.core.declarations import Param, create_all
from fnn.core.errors import ArgumentError
from fnn.core.keys import check_key
from fnn.core.module import Module, declared
from fnn.core.rewriting import rebuilt
from fnn.files import PathLike
from fnn.interop.links import link_tensors
from fnn.interop.torch_weights import from_torch
from fnn.models.hub import decoders, encoders, vision
from fnn.models.hub.config import Config, Request
from fnn.models.hub.family import Blueprint, Origin
from fnn.models.hub.files import Repository
from fnn.models.source import Source
from fnn.nn.surgery import with_precision
from fnn.parallel.placement import Placement

# By `model_type`, or timm's `architecture`: the prefix under a head, and the reader.
FAMILIES: dict[str, tuple[str, Callable[[Request], Blueprint]]] = {
    "bert": ("bert.", encoders.read),
    "roberta": ("roberta.", encoders.read),
    "xlm-roberta": ("roberta.", encoders.read),
    "distilbert": ("distilbert.", encoders.read),
    "vit": ("vit.", vision.read_vit),
    "dinov2": ("dinov2.", vision.read_vit),
    **dict.fromkeys(decoders.LLAMAS, ("model.", decoders.read_llama)),
    "gpt2": ("transformer.", decoders.read_gpt2),
    "t5": ("", decoders.read_t5),
    **{f"resnet{depth}": ("", vision.read_resnet) for depth in (18, 34, 50, 101, 152)},
}


def pretrained(
    name: PathLike,
    *,
    classes: int | None = None,
    dtype: DTypeLike | None = None,
    revision: str | None = None,
    head: str | None = None,
    key: jax.Array | None = None,
    repeat: bool = False,
    placement: Placement | None = None,
) -> tuple[Any, Params, Buffers]:
    """`(model, params, buffers)` of a checkpoint, whose `config.json` chooses the family.

    The families are BERT, RoBERTa, XLM-RoBERTa and DistilBERT; ViT and DINOv2; Llama, SmolLM,
    Mistral, Qwen2 and Qwen3; T5; GPT-2; and timm's plain ResNets. With a head, a model gives
    logits, and without one the last hidden states; GPT-2 always gives logits. No code of the
    checkpoint's ever runs.

    Args:
        name: A folder, or a name on the Hugging Face Hub, which needs the `pretrained` extra.
        classes: Replace any head with a fresh classifier. A trained pooler before it stays.
        dtype: In which to hold the weights and to compute. It is float32 whatever the file has.
        revision: A branch, tag or commit on the Hub.
        head: Whether that classifier is for the "sequence" or for its "tokens". By default it is
            of the checkpoint's own kind, or else for the sequence.
        key: From which that classifier is drawn, in place of seed 0.
        repeat: Stack the blocks in an `fnn.nn.Repeat`, so that depth costs no compile time.
        placement: Put each array on its devices as it is read.

    Raises:
        ArgumentError: The config has a value that changes the result, and that fnn lacks.
    """
    if classes is None and (head is not None or key is not None):
        raise ArgumentError("head= and key= are for a fresh head, which needs classes=")
    repository = Repository(name, revision)
    config = Config(repository.json("config.json")).without_aliases()
    prefix, read = family_of(config, name)
    tensors = {plain_name(name, prefix): x for name, x in repository.tensors().items()}
    classes = None if classes is None else check_int("classes", classes)
    blueprint = read(Request(config, tensors, classes, head, repeat))
    model = _finished(blueprint, config, prefix, classes)
    if dtype is not None and jnp.dtype(dtype) != jnp.float32:
        if jnp.dtype(dtype) == jnp.float16 and config.get("model_type") == "t5":
            raise ArgumentError("T5's activations overflow in float16; use bfloat16")
        model = with_precision(model, params=dtype, compute=dtype)
    if blueprint.fresh:
        key = jax.random.key(0) if key is None else check_key(key)
        tensors |= _fresh_tensors(model, blueprint.fresh, key)
    return model, *from_torch(model, tensors, ignore=blueprint.spare, placement=placement)


def family_of(config: Config, name: PathLike) -> tuple[str, Callable[[Request], Blueprint]]:
    kind = config.get("architecture") or config.get("model_type")
    if str(kind) not in FAMILIES:
        raise ArgumentError(f"{name} is a {kind!r:.80}; fnn has {', '.join(FAMILIES)}")
    config.refuse("quantization_config", "auto_map", "pruned_heads")
    return FAMILIES[kind]


def plain_name(name: str, prefix: str) -> str:
    """The first checkpoints of BERT call a norm's arrays gamma and beta."""
    name = re.sub(r"LayerNorm\.gamma$", "LayerNorm.weight", name.removeprefix(prefix))
    return re.sub(r"LayerNorm\.beta$", "LayerNorm.bias", name)


def _finished(blueprint: Blueprint, config: Config, prefix: str, classes: int | None) -> Module:
    """GPT-2 and ResNet, which anyone can build, stay equal to what their constructors give."""
    values = {**config.values, "architectures": [blueprint.architecture]}
    if classes is not None:
        values = with_labels(values, classes)
    prefix = "" if blueprint.architecture.endswith("Model") else prefix
    origin = Origin(json.dumps(values), prefix, blueprint.heads, (*blueprint.copies.items(),))
    added: dict[str, Any] = {"_origin": origin, "torch_convention": blueprint.convention}
    if blueprint.convention is None:
        added = {"_source": Source(json.dumps(config.values))}
    model: Module = rebuilt(blueprint.model, vars(blueprint.model) | added)
    return model


def with_labels(config: Mapping[str, Any], classes: int) -> dict[str, Any]:
    labels = [f"LABEL_{i}" for i in range(classes)]
    kept = {
        k: v for k, v in config.items() if k not in ("num_labels", "_num_labels", "problem_type")
    }
    return kept | {
        "id2label": dict(enumerate(labels)),
        "label2id": {x: i for i, x in enumerate(labels)},
    }


def _fresh_tensors(model: Module, layers: tuple[str, ...], key: jax.Array) -> dict[str, Any]:
    """They take the place of the checkpoint's, and so go the same way to the devices."""
    fresh = {p: d for p, d in declared(model, Param).items() if p.partition("/")[0] in layers}
    arrays = jax.device_get(create_all(fresh, key))
    links = {name: parts[0] for name, parts in link_tensors(model, None, None).items()}
    return {name: x.layout(arrays[x.path]) for name, x in links.items() if x.path in fresh}
