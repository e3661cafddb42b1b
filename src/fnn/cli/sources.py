"""The examples that a config names."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fnn import data
from fnn.cli.ensemble import folds_of
from fnn.cli.preprocessing import Preprocessing
from fnn.cli.schema import Config, Data
from fnn.core.errors import ArgumentError, ShapeError
from fnn.data import folders
from fnn.data.dataset import Dataset, from_numbers, relabelled
from fnn.data.folders import Reader
from fnn.data.regression import HOUSING_FEATURES
from fnn.data.tables import examples, listed

_DIGITS = tuple("0123456789")
_CLOTHES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_MAX_HELD_BYTES = 2**30  # of images; more are streamed unless the config says otherwise

Arrays = tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Source:
    """Raw examples. With `folds`, each copy of an ensemble is validated on those it leaves out.

    `table` tells what was made of a table's columns and rows.
    """

    train: Dataset
    held_out: Arrays | None
    folds: NDArray[np.int32] | None = None
    table: examples.Examples | None = None

    @property
    def training(self) -> Arrays:
        return self.train.arrays if self.folds is None else (*self.train.arrays, self.folds)

    @property
    def validation(self) -> Arrays | None:
        return self.held_out if self.folds is None else self.training


def load(config: Config, reader: Reader, known: Preprocessing | None = None) -> Source:
    """`reader` is for images. A table is encoded as is `known`, or else as its rows suggest."""
    settings = config.data
    if settings.name not in ("table", "images", "arrays"):
        return Source(*_ready(settings))
    path, table = Path(str(settings.path)), None
    members, crossed = config.model.ensemble or 1, config.is_cross_validated
    share = 0 if crossed else 0.2 if settings.validation is None else settings.validation
    split = functools.partial(data.split, share=share, seed=settings.seed or 0)
    if settings.name == "images":
        training, validation = folders.splits_of(path)
        whole = _images(settings, training, reader)
        if validation and settings.validation != 0:
            held_out = _images(settings, validation, reader, whole.classes)
            if new := (held_out.classes or ())[len(whole.classes or ()) :]:
                raise ArgumentError(f"{validation} has classes that {training} lacks: {[*new]}")
            return Source(whole, held_out.arrays)
    elif settings.name == "arrays":
        whole = _arrays(settings, path)
    else:
        rows = (lambda count: split(np.arange(count))[0]) if share else slice
        table = _known_table(settings, path, known) if known else _table(settings, path, rows)
        whole = table.data
    if not share:
        folds = folds_of(whole.targets, members, settings.seed or 0) if crossed else None
        return Source(whole, None, folds, table)
    (x, y), rest = split(whole.arrays)
    return Source(dataclasses.replace(whole, inputs=x, targets=y), rest, None, table)


def load_test(
    config: Config, reader: Reader, known: Preprocessing, path: Path, encoding: str | None
) -> tuple[Dataset, list[str]]:
    """Other examples of the run's kind, and the rows left out. Any new classes come last."""
    settings = config.data
    if known.columns:
        target = {"housing": "MEDV", "line": "y"}.get(settings.name, settings.target)
        changes = {"target": target, "encoding": encoding or settings.encoding}
        table = _known_table(settings.model_copy(update=changes), path, known)
        return table.data, table.dropped
    if known.brightness is not None and path.is_dir():
        return _images(settings, path, reader, known.classes), []
    if settings.name != "arrays" or settings.target_path:
        raise ArgumentError(
            f"this run takes no test data like {path}. One on a table takes a table, one on images "
            "a folder with a subfolder for each class, and one on an .npz file another such file."
        )
    test = _arrays(settings.model_copy(update={"task": "regression"}), path)
    if test.inputs.shape[1:] != known.shape:
        raise ShapeError(f"expected examples of shape {known.shape}; got {test.inputs.shape[1:]}")
    if not known.classes:
        return test, []
    numbers, labels = np.unique(data.read_array(path, settings.target), return_inverse=True)
    return Dataset(
        test.inputs, *relabelled(labels.ravel(), [*map(str, numbers)], known.classes)
    ), []


def _ready(settings: Data) -> tuple[Dataset, Arrays]:
    if settings.name in ("housing", "line"):
        train, held_out = data.housing(settings.path) if settings.name == "housing" else data.line()
        columns = HOUSING_FEATURES if settings.name == "housing" else ("x",)
        return Dataset(*train, columns=columns), held_out
    if settings.name == "fashion-mnist":
        train, held_out = data.fashion_mnist(settings.path)
        return Dataset(*train, _CLOTHES), held_out
    train, held_out = data.mnist(settings.path) if settings.name == "mnist" else data.mnist_sample()
    return Dataset(*train, _DIGITS), held_out


def _table(settings: Data, path: Path, training: Callable[[int], Any]) -> examples.Examples:
    request = examples.Request(
        str(settings.target),
        None if settings.features is None else listed(settings.features),
        listed(settings.ignore),
        listed(settings.categories),
        settings.task,
        listed(settings.missing),
        settings.encoding,
        settings.decimal,
        settings.day_first,
    )
    return examples.learn(path, request, training=training, decisive=True)


def _known_table(settings: Data, path: Path, known: Preprocessing) -> examples.Examples:
    target = str(settings.target)
    return examples.read_known(path, target, known.table_encoder, known.classes, settings.encoding)


def _images(
    settings: Data, path: Path, reader: Reader, classes: Sequence[str] | None = None
) -> Dataset:
    files, labels, names = folders.labelled_images(path, classes)
    is_large = len(files) * math.prod(reader.shape) > _MAX_HELD_BYTES
    streams = is_large if settings.stream is None else settings.stream
    return Dataset(folders.images_of(files, reader, streams), labels, names)


def _arrays(settings: Data, path: Path) -> Dataset:
    inputs = data.read_array(path, settings.inputs)
    values = data.read_array(settings.target_path or path, settings.target)
    if len(inputs) != len(values) or not inputs.size or not values.size:
        raise ShapeError(
            f"expected a target for each example; got inputs of shape {inputs.shape} and targets "
            f"of shape {values.shape}"
        )
    if inputs.ndim == 1 or (inputs.ndim == 3 and inputs.dtype == np.uint8):
        inputs = inputs[..., None]
    return Dataset(inputs, *from_numbers(values, settings.task, "the target"))
