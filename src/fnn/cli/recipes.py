"""The model, the objective, the optimizer and the placement that a config names."""

import math
import os
from collections.abc import Callable
from typing import Any

import optax

from fnn import losses, metrics, models, nn, optim, parallel
from fnn.cli import config as schema
from fnn.cli.inputs import Preprocessing
from fnn.core.errors import ArgumentError
from fnn.core.module import Module
from fnn.parallel import cluster
from fnn.train.objectives import Objective, supervised

_OPTIMIZERS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "sgd": optax.sgd,
    "momentum": lambda rate, momentum=0.9, **more: optax.sgd(rate, momentum, **more),
    "nesterov": lambda rate, momentum=0.9, **more: optax.sgd(rate, momentum, True, **more),
    "adagrad": optax.adagrad,
    "adam": optax.adam,
    "adamw": optax.adamw,
    "adam_v1": optim.adam_v1,
}


def model(config: schema.Model, inputs: Preprocessing) -> Module:
    if config.name == "lenet":
        if inputs.shape != (28, 28, 1):
            raise ArgumentError("model.name 'lenet' needs 28x28 images; for a table, use 'linear'")
        return models.LeNet()
    linear = nn.Linear(math.prod(inputs.shape), len(inputs.classes) if inputs.classes else 1)
    return linear if len(inputs.shape) == 1 else nn.Sequential(flatten=nn.Flatten(), fc=linear)


def objective(inputs: Preprocessing) -> Objective:
    """The objective on raw batches. Images so stay bytes in memory, a quarter of the size."""
    measures = supervised(losses.squared_error)
    if inputs.classes:
        measures = supervised(losses.cross_entropy, accuracy=metrics.accuracy)
    return lambda model, batch: measures(model, (inputs(batch[0]), batch[1]))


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
