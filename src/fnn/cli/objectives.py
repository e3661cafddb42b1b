"""The objective that a config names."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fnn import losses, metrics, nn
from fnn.cli import schema
from fnn.cli.ensemble import Ensemble
from fnn.cli.preprocessing import Preprocessing
from fnn.cli.recipes import imported
from fnn.core.context import Context
from fnn.core.effects import is_training, next_key
from fnn.core.errors import ArgumentError
from fnn.core.module import Module
from fnn.core.weighted import Weighted
from fnn.train.step.objectives import Objective, supervised
from fnn.train.step.totals import Entries


def objective(config: schema.Config, preprocessing: Preprocessing) -> Objective:
    """The objective on raw batches. Images so stay bytes in memory, a quarter of the size."""
    measures: Objective = supervised(functools.partial(_squared_error, preprocessing))
    if config.train.objective:
        if not callable(measures := imported(config.train.objective)):
            raise ArgumentError(f"train.objective: {config.train.objective} is not a function")
    elif weights := preprocessing.class_weights:
        loss = functools.partial(
            losses.weighted_cross_entropy, class_weights=np.array(weights, "float32")
        )
        measures = supervised(loss, accuracy=metrics.accuracy)
    elif preprocessing.classes:
        measures = supervised(losses.cross_entropy, accuracy=metrics.accuracy)
    augment = _augmentation(config.data, preprocessing.shape)

    def on_raw(model: Module, batch: Any) -> Entries:
        x, y, *folds = batch
        if augment and is_training(model):
            x, _ = augment.run({}, Context(train=True, key=next_key(model)), x)
        x = preprocessing(x)
        if isinstance(model, Ensemble) and is_training(model):
            return _of_members(measures, model, x, y, *folds)
        if isinstance(model, Ensemble) and folds:
            return measures(functools.partial(model.held_out, folds=folds[0]), (x, y))
        return measures(model, (x, y))

    return on_raw


def _of_members(
    measures: Objective, model: Ensemble, x: jax.Array, y: jax.Array, folds: jax.Array | None = None
) -> Entries:
    """Each copy has its own loss, on the examples outside its fold."""
    targets = jnp.repeat(y[:, None], model.count, 1)
    counted = (
        jnp.ones(targets.shape[:2]) if folds is None else folds[:, None] != jnp.arange(model.count)
    )

    def masked(entry: Any) -> Weighted:
        weighted = entry if isinstance(entry, Weighted) else Weighted(entry, 1.0)
        return Weighted(weighted.values, weighted.weights * counted)

    return {name: masked(entry) for name, entry in measures(model.members, (x, targets)).items()}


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
