"""The model, the objective, the optimizer and the placement that a config names."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fnn import losses, metrics, nn, optim, parallel
from fnn.cli import architectures, schema
from fnn.cli.preprocessing import Preprocessing
from fnn.core.context import Context
from fnn.core.effects import is_training, next_key
from fnn.core.errors import ArgumentError, ShapeError
from fnn.core.module import Module, predict
from fnn.parallel import cluster
from fnn.train.step.objectives import Objective, supervised
from fnn.train.step.totals import Entries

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
    name, args = config.model.name, config.model.args or {}
    if name in architectures.BY_NAME:
        build = functools.partial(
            architectures.BY_NAME[name], preprocessing.shape, preprocessing.outputs
        )
    elif isinstance(found := _imported(name), type) and issubclass(found, Module):
        build = functools.partial(found)
    else:
        raise ArgumentError(f"model.name: {name} is not a subclass of fnn.Module")
    try:
        built: Module = build(**args)
    except TypeError as error:
        raise ArgumentError(f"cannot build {name} from model.args: {error}") from error
    if name not in architectures.BY_NAME and not config.train.objective:
        _check_outputs(built, preprocessing, name)
    return built


def objective(config: schema.Config, preprocessing: Preprocessing) -> Objective:
    """The objective on raw batches. Images so stay bytes in memory, a quarter of the size."""
    measures: Objective = supervised(functools.partial(_squared_error, preprocessing))
    if config.train.objective:
        if not callable(measures := _imported(config.train.objective)):
            raise ArgumentError(f"train.objective: {config.train.objective} is not a function")
    elif preprocessing.classes:
        measures = supervised(losses.cross_entropy, accuracy=metrics.accuracy)
    augment = _augmentation(config.data, preprocessing.shape)

    def on_raw(model: Module, batch: Any) -> Entries:
        x, y = batch
        if augment and is_training(model):
            x, _ = augment.run({}, Context(train=True, key=next_key(model)), x)
        return measures(model, (preprocessing(x), y))

    return on_raw


def optimizer(config: schema.Optimizer) -> optax.GradientTransformation:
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

    def build(learning_rate: Any) -> optax.GradientTransformation:
        return optax.chain(*before, _OPTIMIZERS[config.name](learning_rate, **options))

    rate: Any = config.learning_rate
    if config.schedule:
        rate = optim.polynomial_decay(rate, **config.schedule.model_dump(exclude={"name"}))
    result = optax.inject_hyperparams(build)(learning_rate=rate)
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


def _squared_error(preprocessing: Preprocessing, outputs: jax.Array, y: jax.Array) -> jax.Array:
    """In the targets' units, with the gradient of standardized ones, which any rate suits."""
    offset, scale = jnp.array(preprocessing.target_offset), jnp.array(preprocessing.target_scale)
    errors = losses.squared_error(outputs, (y - offset) / scale)
    held = jax.lax.stop_gradient(errors)
    return held * scale**2 + (errors - held)


def _augmentation(config: schema.Data, shape: tuple[int, ...]) -> Module | None:
    if not (config.crop or config.flip):
        return None
    if len(shape) != 3:
        raise ArgumentError(f"data.crop and data.flip are for images; the data has shape {shape}")
    return nn.Sequential(
        crop=nn.RandomCrop((shape[0], shape[1]), padding=config.crop),
        flip=nn.RandomFlip() if config.flip else nn.Identity(),
    )


def _imported(name: str) -> Any:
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
