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
    """Load a Hugging Face checkpoint as an fnn model with its weights.

    The checkpoint's `config.json` chooses the family. Weights are read from safetensors files only,
    and no code of the checkpoint's ever runs. `preprocessor` makes the model's inputs, and
    `fnn.predict(model, params, buffers, *inputs)` runs it. The families take these inputs:

    - BERT, RoBERTa, XLM-RoBERTa and DistilBERT: `(tokens, *, mask=None, segments=None)`.
    - GPT-2, Llama, SmolLM, Mistral, Qwen2 and Qwen3: `(tokens, *, mask=None)`.
    - T5: `(tokens, previous, *, mask=None)`. `previous` is the decoder's input, which begins with
      the id `model.start`.
    - ViT, DINOv2 and timm's plain ResNets: `(images)`, as `(batch, height, width, channels)`.

    `tokens` holds ids, `(batch, length)`, and `mask` is True or 1 on the real ones. A model returns
    one array: logits if it has a head, and otherwise the last hidden states, or a ResNet's pooled
    features. GPT-2 always gives logits.

    Args:
        name: A local folder, or a name on the Hugging Face Hub. Downloading needs fnn's
            `pretrained` extra.
        classes: Replace any head with an untrained classifier of this many classes. A trained
            pooler before the head stays. GPT-2 and T5 cannot take one.
        dtype: The type in which to hold the weights and to compute. By default it is float32,
            whatever the file has.
        revision: A branch, tag or commit on the Hub.
        head: Whether the new classifier labels the whole `"sequence"` or, in the BERT families,
            each of its `"tokens"`. By default it is of the same kind as the checkpoint's own
            classifier, or else for the sequence.
        key: The random key that initializes the new classifier. By default it is that of seed 0.
        repeat: Stack the blocks in an `fnn.nn.Repeat`, so that the block is compiled once whatever
            the depth. A ResNet cannot be stacked.
        placement: An `fnn.parallel.Placement`. Each array goes to its devices as soon as it is
            read.

    Returns:
        `(model, params, buffers)`. The model holds no arrays itself. `buffers` has a ResNet's
        BatchNorm statistics, and is empty for the other families.

    Raises:
        FileError: The checkpoint cannot be found, downloaded or read, or has no safetensors file.
        ArgumentError: fnn lacks the family, its head, or a setting in the config that changes the
            result; `head` or `key` is given without `classes`; or an option does not suit the
            family, such as float16 for T5.
        TreeError: The tensors do not fit the model that the config describes.
        MissingExtraError: `name` is not a folder, and `huggingface_hub` is not installed.

    >>> name = "distilbert/distilgpt2"
    >>> model, params, buffers = fnn.models.pretrained(name)  # doctest: +SKIP
    >>> model.apply(params, jnp.array([[464, 3290]])).shape  # doctest: +SKIP
    (1, 2, 50257)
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
