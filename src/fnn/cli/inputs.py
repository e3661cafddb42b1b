"""From raw input to what the model sees. This is stored with the run."""

from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from numpy.typing import NDArray

from fnn import data
from fnn.cli.config import Data
from fnn.data.digits import Split
from fnn.data.regression import HOUSING_FEATURES
from fnn.data.tables import read_columns

_DIGITS = tuple("0123456789")
_CLOTHES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


class Preprocessing(pydantic.BaseModel, frozen=True):
    """Computes `(x - offset) / scale`. Tables have `columns`, and classifiers have `classes`."""

    version: int = pydantic.Field(default=1, le=1)
    shape: tuple[int, ...]
    offset: tuple[float, ...]
    scale: tuple[float, ...]
    columns: tuple[str, ...] | None = None
    classes: tuple[str, ...] | None = None

    def __call__(self, x: jax.Array) -> jax.Array:
        return (x - jnp.array(self.offset)) / jnp.array(self.scale)

    def read(
        self, paths: Sequence[Path], *, invert: bool
    ) -> tuple[list[dict[str, str | int]], NDArray[np.float32]]:
        """The examples in some files, and where each one came from."""
        if self.columns is None:
            height, width, channels = self.shape
            images = [data.read_image(p, (height, width, channels), invert=invert) for p in paths]
            return [{"file": str(path)} for path in paths], np.stack(images, dtype=np.float32)
        tables = [read_columns(path, self.columns) for path in paths]
        rows = zip(paths, map(len, tables), strict=True)
        origins = [(str(path), row + 1) for path, count in rows for row in range(count)]
        return [{"file": file, "row": row} for file, row in origins], np.concatenate(tables)


def load(config: Data) -> tuple[Split, Split]:
    """The raw training and validation examples."""
    match config.name:
        case "mnist-sample":
            return data.mnist_sample()
        case "mnist":
            return data.mnist(config.path)
        case "fashion-mnist":
            return data.fashion_mnist(config.path)
        case "housing":
            return data.housing(config.path)
        case "line":
            return data.line()


def fit_preprocessing(config: Data, train: Split) -> Preprocessing:
    """Pixels go to [-1, 1], and columns get the training rows' mean 0 and deviation 1."""
    x, columns, classes = train[0], None, None
    if x.ndim == 4:
        offset, scale = [127.5], [127.5]
        classes = _CLOTHES if config.name == "fashion-mnist" else _DIGITS
    else:
        offset = x.mean(0, np.float64).tolist()
        scale = [deviation or 1.0 for deviation in x.std(0, np.float64).tolist()]
        columns = HOUSING_FEATURES if config.name == "housing" else ("x",)
    if not config.standardize:
        offset, scale = [0.0], [1.0]
    return Preprocessing(
        shape=x.shape[1:], offset=(*offset,), scale=(*scale,), columns=columns, classes=classes
    )
