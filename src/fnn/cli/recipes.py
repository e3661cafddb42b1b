"""The model, the optimizer and the placement that a config names."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import optax

from fnn import optim, parallel
from fnn.cli import architectures, schema
from fnn.cli.backbone import body_of
from fnn.cli.ensemble import Ensemble
from fnn.cli.preprocessing import Preprocessing
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.module import Module, predict
from fnn.models import ResNet
from fnn.parallel import cluster

# The head's rate would wreck what a backbone has learned, and a transformer's most easily.
_RESNET_SCALE, _VIT_SCALE = 0.02, 0.002
_OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "sgd": optax.sgd,
    "momentum": lambda rate, momentum=0.9, **more: optax.sgd(rate, momentum, **more),
    "nesterov": lambda rate, momentum=0.9, **more: optax.sgd(rate, momentum, True, **more),
    "adagrad": optax.adagrad,
    "adam": optax.adam,
    "adamw": optax.adamw,
    "adam_v1": optim.adam_v1,
}


def model(config: schema.Config, preprocessing: Preprocessing) -> Module:
    """Any but a pretrained one."""
    name, args = str(config.model.name), config.model.args or {}
    if name in architectures.BY_NAME:
        build = functools.partial(
            architectures.BY_NAME[name], preprocessing.model_shape, preprocessing.outputs
        )
    elif isinstance(found := imported(name), type) and issubclass(found, Module):
        build = functools.partial(found)
    else:
        raise ArgumentError(f"model.name: {name} is not a subclass of fnn.Module")
    try:
        built: Module = build(**args)
    except TypeError as error:
        raise ArgumentError(f"cannot build {name} from model.args: {error}") from error
    if name not in architectures.BY_NAME and not config.train.objective:
        _check_outputs(built, preprocessing, name)
    if (members := config.model.ensemble or 1) > 1:
        return Ensemble(built, members, logits=bool(preprocessing.classes))
    return built


def optimizer_of(config: schema.Config, model: Module) -> optax.GradientTransformation:
    body = body_of(model) if config.model.pretrained else None
    usual = _RESNET_SCALE if isinstance(model, ResNet) else _VIT_SCALE
    scale = 0 if config.model.freeze_backbone else config.optimizer.backbone_rate_factor or usual
    return optimizer(config.optimizer, body, scale)


def optimizer(
    config: schema.Optimizer, body: str | None = None, scale: float = 1.0
) -> optax.GradientTransformation:
    """`body` selects pretrained parameters, whose steps are `scale` times as large."""
    renamed = {
        "initial_accumulator": "initial_accumulator_value",
        "slot_dtype": "mu_dtype" if "adam" in config.name else "accumulator_dtype",
    }
    given = config.model_dump(include={*schema.OPTIMIZER_KEYS[config.name]}, exclude_none=True)
    options: dict[str, Any] = {renamed.get(key, key): value for key, value in given.items()}
    decayed = None if config.decay_only is None else optim.mask(config.decay_only)
    before = [optax.clip_by_global_norm(config.clip_norm)] if config.clip_norm else []
    if config.weight_decay is not None and config.name == "adamw":
        options |= {"weight_decay": config.weight_decay, "mask": decayed}
    elif config.weight_decay:
        before.append(optax.add_decayed_weights(config.weight_decay, decayed))

    after = [optax.masked(optax.scale(scale), optim.mask(body))] if body and scale else []

    def build(learning_rate: Any) -> optax.GradientTransformation:
        return optax.chain(*before, _OPTIMIZERS[config.name](learning_rate, **options), *after)

    result = optax.inject_hyperparams(build)(learning_rate=_rate(config))
    if body and not scale:
        result = optim.freeze(result, body)
    if config.freeze is not None:
        result = optim.freeze(result, config.freeze)
    return result if config.ema_decay is None else optim.ema(result, config.ema_decay)


def placement(config: schema.Parallel) -> parallel.Placement | None:
    """This joins the cluster too, if the config or the environment names one."""
    clustered = config.scheduler or any(map(os.environ.get, cluster.VARIABLES))
    if clustered and config.placement == "one_device":
        raise ArgumentError("parallel.placement is 'one_device', but this is a run on a cluster")
    if clustered:
        parallel.initialize(scheduler=config.scheduler)
    if config.placement == "fully_sharded":
        return parallel.fully_sharded(config.devices)
    if config.placement == "data_parallel" or clustered:
        return parallel.data_parallel(config.devices)
    return parallel.one_device(config.devices) if config.devices else None


def _rate(config: schema.Optimizer) -> Any:
    peak, schedule = config.learning_rate, config.schedule
    if schedule is None:
        return peak
    steps, warmup = schedule.decay_steps or 1, schedule.warmup_steps or 0
    if schedule.name == "cosine":
        if (end := schedule.end or 0) > peak:
            raise ArgumentError(f"optimizer.schedule.end, {end}, is above the learning rate")
        decay = optax.cosine_decay_schedule(peak, steps, end / peak)
    else:
        options = schedule.model_dump(include={"end", "power", "cycle"})
        decay = optim.polynomial_decay(peak, decay_steps=steps, **options)
    if not warmup:
        return decay
    return optax.join_schedules([optax.linear_schedule(0, peak, warmup), decay], [warmup])


def imported(name: str) -> Any:
    """What `package.module:Name` stands for. The working folder is searched too."""
    module, attribute = name.split(":")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ArgumentError(f"cannot import {name}: {error}, here or installed") from error
    if not hasattr(found, attribute):
        raise ArgumentError(f"cannot import {name}: {found!r} has no {attribute!r}")
    return getattr(found, attribute)


def _check_outputs(model: Module, preprocessing: Preprocessing, name: str) -> None:
    def forward(key: jax.Array, x: jax.Array) -> Any:
        return predict(model, model.init(key), model.init_buffers(key), preprocessing(x))

    output = jax.eval_shape(forward, jax.random.key(0), preprocessing.example()[0])
    shape, count = getattr(output, "shape", None), preprocessing.outputs
    if shape != (1, count):
        raise ShapeError(
            f"for this data, {name} must return shape (batch, {count}); for a batch of 1 it "
            f"returns {shape or type(output).__name__}"
        )
