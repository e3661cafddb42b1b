"""From raw input to what the model sees, and from its output back. This is stored with the run."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from numpy.typing import NDArray

from fnn.cli.schema import Config
from fnn.core.errors import ArgumentError, suggestion
from fnn.data.dataset import Dataset
from fnn.data.rows import fingerprint
from fnn.data.tables import of_numbers
from fnn.data.tables.encoder import TableEncoder, is_quantity

# Statistics of larger data come from evenly spaced rows, of about so many numbers in all.
_SAMPLE = 2**22


class Preprocessing(pydantic.BaseModel, frozen=True):
    """Tables have `columns`, images have a `brightness`, and classifiers have `classes`."""

    version: int = pydantic.Field(default=2, le=2)
    shape: tuple[int, ...]
    dtype: Literal["float32", "int32"] = "float32"
    offset: tuple[float, ...]
    scale: tuple[float, ...]
    columns: tuple[str, ...] | None = None
    brightness: float | None = None
    classes: tuple[str, ...] | None = None
    target_offset: tuple[float, ...] = (0.0,)
    target_scale: tuple[float, ...] = (1.0,)
    fingerprint: str | None = None
    encoder: TableEncoder | None = None
    identifier: str | None = None
    clip: float | None = None
    class_weights: tuple[float, ...] | None = None
    validation: str | None = None

    @property
    def outputs(self) -> int:
        return len(self.classes or self.target_scale)

    @property
    def model_shape(self) -> tuple[int, ...]:
        return (len(self.encoder.features),) if self.encoder else self.shape

    @property
    def table_encoder(self) -> TableEncoder:
        """A table that has no `encoder` has a number in every cell."""
        return self.encoder or of_numbers(self.columns or ())

    def check_fits(self, train: Dataset) -> None:
        if (train.columns, train.classes) != (self.columns, self.classes):
            raise ArgumentError("the run's data has other columns or classes than it had")

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.dtype == "int32":
            return x
        x = self.encoder(x) if self.encoder else x
        x = (x - jnp.array(self.offset)) / jnp.array(self.scale)
        return x if self.clip is None else self.clip * jnp.tanh(x / self.clip)

    def restore(self, outputs: Any) -> Any:
        """A regression's outputs in the units of its targets."""
        if {*self.target_offset} == {0} and {*self.target_scale} == {1}:
            return outputs
        return outputs * jnp.array(self.target_scale) + jnp.array(self.target_offset)

    def example(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """A batch of one, for its shapes and types."""
        y = np.zeros(1, np.int32) if self.classes else np.zeros((1, self.outputs), np.float32)
        return np.zeros((1, *self.shape), self.dtype), y


def measure(config: Config, train: Dataset, **given: Any) -> Preprocessing:
    """Pixels go to [-1, 1], and other numbers get the training rows' mean 0 and deviation 1.

    Fields that are `given` stay as they are.
    """
    x, standardize = _sample(train.inputs), config.data.standardize
    fields: dict[str, Any] = {"offset": [0.0], "scale": [1.0]}
    fields["fingerprint"] = fingerprint(train.arrays)
    if x.ndim == 4 and x.dtype == np.uint8:
        fields["brightness"] = float(np.median(x))
        if standardize:
            fields |= {"offset": [127.5], "scale": [127.5]}
    elif standardize:
        encoder = given.get("encoder")
        offset, scale = _moments(_features(train.inputs, encoder) if encoder else x)
        scaled = is_quantity(encoder) if encoder else True
        fields["offset"], fields["scale"] = np.where(scaled, offset, 0), np.where(scaled, scale, 1)
        fields["clip"] = config.data.clip
    elif x.dtype.kind in "iu":
        fields["dtype"] = "int32"
    if not train.classes:
        own = config.data.name in ("table", "arrays") and not config.train.objective
        outputs = train.targets.shape[1]
        plain = [0.0] * outputs, [1.0] * outputs
        moments = _moments(_sample(train.targets)) if own and standardize else plain
        fields["target_offset"], fields["target_scale"] = moments
    fields |= {"class_weights": _class_weights(config, train), **given}
    return Preprocessing(shape=x.shape[1:], columns=train.columns, classes=train.classes, **fields)


def _class_weights(config: Config, train: Dataset) -> list[float] | None:
    if not (weights := config.train.class_weights):
        return None
    if not train.classes:
        raise ArgumentError("train.class_weights is for classes, and this target is a quantity")
    if isinstance(weights, str):
        counts = np.bincount(train.targets, minlength=len(train.classes))
        return [*map(float, counts.mean() / counts.clip(1))]
    for name in weights.keys() - {*train.classes}:
        raise ArgumentError(
            f"train.class_weights names {name!r}, which is none of {[*train.classes[:20]]}."
            + suggestion(name, train.classes)
        )
    return [weights.get(name, 1.0) for name in train.classes]


def _features(codes: NDArray[Any], encoder: TableEncoder) -> Any:
    return encoder(codes[:: -(-len(codes) * len(encoder.features) // _SAMPLE)])


def _sample(rows: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(rows[:: -(-rows.size // _SAMPLE)])


def _moments(x: NDArray[Any]) -> tuple[list[float], list[float]]:
    """The mean and deviation of each place on the last axis. A constant one keeps its scale."""
    x = x.reshape(-1, x.shape[-1])
    if not np.isfinite(x).all():
        raise ArgumentError(f"the inputs are not finite in column {np.isfinite(x).all(0).argmin()}")
    deviations = np.where(x.min(0) == x.max(0), 1, x.std(0, np.float64))
    return x.mean(0, np.float64).tolist(), deviations.tolist()
