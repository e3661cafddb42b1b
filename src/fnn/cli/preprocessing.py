"""From raw input to what the model sees, and from its output back. This is stored with the run."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from numpy.typing import NDArray

from fnn.cli.schema import Config
from fnn.core.errors import ArgumentError
from fnn.data.dataset import Dataset
from fnn.data.rows import fingerprint

# Statistics of larger data come from evenly spaced rows, of about so many numbers in all.
_SAMPLE = 2**22


class Preprocessing(pydantic.BaseModel, frozen=True):
    """Tables have `columns`, images have a `brightness`, and classifiers have `classes`."""

    version: int = pydantic.Field(default=1, le=1)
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

    @property
    def outputs(self) -> int:
        return len(self.classes or self.target_scale)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x if self.dtype == "int32" else (x - jnp.array(self.offset)) / jnp.array(self.scale)

    def restore(self, outputs: Any) -> Any:
        """A regression's outputs in the units of its targets."""
        if {*self.target_offset} == {0} and {*self.target_scale} == {1}:
            return outputs
        return outputs * jnp.array(self.target_scale) + jnp.array(self.target_offset)

    def example(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """A batch of one, for its shapes and types."""
        y = np.zeros(1, np.int32) if self.classes else np.zeros((1, self.outputs), np.float32)
        return np.zeros((1, *self.shape), self.dtype), y


def measure(config: Config, train: Dataset) -> Preprocessing:
    """Pixels go to [-1, 1], and other numbers get the training rows' mean 0 and deviation 1."""
    x, standardize = _sample(train.inputs), config.data.standardize
    fields: dict[str, Any] = {"offset": [0.0], "scale": [1.0]}
    fields["fingerprint"] = fingerprint(train.arrays)
    if x.ndim == 4 and x.dtype == np.uint8:
        fields["brightness"] = float(np.median(x))
        if standardize:
            fields |= {"offset": [127.5], "scale": [127.5]}
    elif standardize:
        fields["offset"], fields["scale"] = _moments(x)
    elif x.dtype.kind in "iu":
        fields["dtype"] = "int32"
    if not train.classes:
        own = config.data.name in ("table", "arrays") and not config.train.objective
        outputs = train.targets.shape[1]
        plain = [0.0] * outputs, [1.0] * outputs
        moments = _moments(_sample(train.targets)) if own and standardize else plain
        fields["target_offset"], fields["target_scale"] = moments
    return Preprocessing(shape=x.shape[1:], columns=train.columns, classes=train.classes, **fields)


def _sample(rows: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(rows[:: -(-rows.size // _SAMPLE)])


def _moments(x: NDArray[Any]) -> tuple[list[float], list[float]]:
    """The mean and deviation of each place on the last axis. A constant one keeps its scale."""
    x = x.reshape(-1, x.shape[-1])
    if not np.isfinite(x).all():
        raise ArgumentError(f"the inputs are not finite in column {np.isfinite(x).all(0).argmin()}")
    deviations = np.where(x.min(0) == x.max(0), 1, x.std(0, np.float64))
    return x.mean(0, np.float64).tolist(), deviations.tolist()
