"""The examples that a config names."""

from pathlib import Path

import numpy as np

from fnn import data
from fnn.cli.schema import Data
from fnn.core.errors import ShapeError
from fnn.data.dataset import Dataset, Split, from_numbers
from fnn.data.regression import HOUSING_FEATURES

_DIGITS = tuple("0123456789")
_CLOTHES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


def load(config: Data) -> tuple[Dataset, Split | None]:
    """The raw training examples, and those for validation."""
    if config.name in ("table", "images", "arrays"):
        whole = _own(config, Path(str(config.path)))
        if config.validation == 0:
            return whole, None
        train, held_out = data.split(whole.arrays, config.validation or 0.2, seed=config.seed or 0)
        return Dataset(*train, whole.classes, whole.columns), held_out
    if config.name in ("housing", "line"):
        train, held_out = data.housing(config.path) if config.name == "housing" else data.line()
        columns = HOUSING_FEATURES if config.name == "housing" else ("x",)
        return Dataset(*train, columns=columns), held_out
    if config.name == "fashion-mnist":
        train, held_out = data.fashion_mnist(config.path)
        return Dataset(*train, _CLOTHES), held_out
    train, held_out = data.mnist(config.path) if config.name == "mnist" else data.mnist_sample()
    return Dataset(*train, _DIGITS), held_out


def _own(config: Data, path: Path) -> Dataset:
    if config.name == "images":
        return data.read_image_folder(path, config.shape or (32, 32, 3))
    if config.name == "table":
        return data.read_table(
            path,
            str(config.target),
            features=config.features,
            ignore=config.ignore or (),
            task=config.task,
        )
    inputs = data.read_array(path, config.inputs)
    values = data.read_array(config.target_path or path, config.target)
    if len(inputs) != len(values) or not inputs.size or not values.size:
        raise ShapeError(
            f"expected a target for each example; got inputs of shape {inputs.shape} and targets "
            f"of shape {values.shape}"
        )
    if inputs.ndim == 1 or (inputs.ndim == 3 and inputs.dtype == np.uint8):
        inputs = inputs[..., None]
    return Dataset(inputs, *from_numbers(values, config.task, "the target"))
