"""What was learned of a table's columns, and from that the inputs of a model."""

import dataclasses
import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fnn.core.dtypes import namespace
from fnn.core.errors import FileError, ShapeError
from fnn.files import PathLike, local, write_text

Kind: TypeAlias = Literal["number", "boolean", "date", "category"]

OTHER = -1  # the code of a category that was not learned
CYCLES = {"year": 365.2425, "week": 7.0, "day": 1.0}


@dataclasses.dataclass(frozen=True)
class Column:
    """`fill` stands in for a missing cell, which is refused if there is none.

    With `gaps`, training cells were missing, and the model is told which are. `span` has the least
    and the greatest value in training.
    """

    name: str
    kind: Kind = "number"
    fill: float | None = None
    gaps: bool = False
    span: tuple[float, float] | None = None
    categories: tuple[str, ...] = ()
    cycles: tuple[Literal["year", "week", "day"], ...] = ()
    day_first: bool | None = None
    unit: str | None = None


class _Feature(NamedTuple):
    """One input of the model: a `way` to compute it from the code of a `column`."""

    name: str
    column: int
    way: Literal["value", "filled", "missing", "equals", "sin", "cos"]
    number: float = 0.0


@dataclasses.dataclass(frozen=True)
class TableEncoder:
    """The way in which a table's columns become a model's inputs, as `read_table` learned it.

    Use it to give new rows the same features as the training rows. It comes from `read_table` or
    `TableEncoder.load`; the constructor is not public.

    It works in two steps. First, `read` turns each cell of a file into one number, its code. A
    number stays as it is, a boolean becomes 0 or 1, a date the days since 1970, a category its
    index, and a missing cell NaN. Then calling the encoder turns the codes into `features`, by
    filling in what is missing and giving each category a column. That second step works in NumPy
    and under `jax.jit`.

    >>> _ = (folder / "pets.csv").write_text("kg,fur,age\\n4,short,2.5\\n,long,3\\n8,short,1\\n")
    >>> encoder = fnn.data.read_table(folder / "pets.csv", "age").encoder
    >>> encoder.features
    ('kg', 'kg is missing', 'fur=long', 'fur=short')
    >>> encoder(encoder.read(folder / "pets.csv"))[1]
    array([6., 1., 1., 0.], dtype=float32)
    """

    columns: tuple[Column, ...]
    missing: tuple[str, ...] = ()
    decimal: Literal[".", ","] | None = None
    delimiter: str | None = None

    @property
    def features(self) -> tuple[str, ...]:
        """The name of each feature, in the order in which calling the encoder returns them."""
        return tuple(feature.name for feature in _features(self.columns))

    def read(self, path: PathLike, *, encoding: str | None = None) -> NDArray[np.float32]:
        """Read the encoder's columns from a table, as codes. The table needs no target column.

        It warns of three things. A category that training did not have gets the code -1, and has no
        feature of its own. A missing number in a column that was complete in training becomes the
        training median. A value far beyond those of the training rows is kept as it is.

        Args:
            path: A file of any format that `read_table` takes.
            encoding: The encoding of a text file that is not UTF-8, such as `"cp1252"`.

        Returns:
            One code for each cell, `(rows, columns)`. Call the encoder on them to get the features.

        Raises:
            FileError: The file cannot be read, a column is absent, or a cell is not of its column's
                kind.
        """
        from fnn.data.tables import coding, files

        with files.opened(path, [column.name for column in self.columns], encoding) as cells:
            return coding.known_codes(cells, self)[0]

    def __call__(self, codes: Any) -> Any:
        """Turn codes into the features that the model takes.

        Args:
            codes: What `read` returned, or some of its rows, `(..., columns)`.

        Returns:
            The features, `(..., features)`. They are a JAX array if `codes` is one.

        Raises:
            ShapeError: The last axis of `codes` does not have one item for each column.
        """
        if np.shape(codes)[-1:] != (len(self.columns),):
            raise ShapeError(
                f"expected codes of {len(self.columns)} columns; got {np.shape(codes)}"
            )
        features = [*_features(self.columns)]
        if all(feature.way == "value" for feature in features):
            return codes
        xp = namespace(codes)
        # Features of one way are computed together, so that a wide table costs few operations.
        places = sorted(range(len(features)), key=lambda i: features[i].way)
        parts = []
        for way in sorted({feature.way for feature in features}):
            alike = [feature for feature in features if feature.way == way]
            x = xp.asarray(codes, "float32").take(np.array([f.column for f in alike]), -1)
            parts.append(
                _compute(xp, way, x, np.array([f.number for f in alike], "float32")).astype(
                    "float32"
                )
            )
        return xp.concatenate(parts, -1).take(np.argsort(places), -1)

    def save(self, path: PathLike) -> None:
        """Write the encoder as JSON, for `TableEncoder.load`.

        Args:
            path: The file to write. An existing one is replaced only once the new one is complete.

        Raises:
            FileError: The file cannot be written.
        """
        fields = {"version": 1, **dataclasses.asdict(self)}
        write_text(path, json.dumps(fields, indent=2, ensure_ascii=False) + "\n")

    @classmethod
    def load(cls, path: PathLike) -> "TableEncoder":
        """Read a saved encoder.

        Args:
            path: A file that `save` wrote, or the `preprocessing.json` in a run's folder.

        Returns:
            An encoder that is equal to the saved one.

        Raises:
            FileError: The file is absent, holds no encoder, or was written by a newer fnn.
        """
        import pydantic

        try:
            fields = json.loads(local(path).read_bytes())
            if fields["version"] > (2 if "encoder" in fields else 1):
                raise ValueError("a newer fnn wrote it")
            return pydantic.TypeAdapter(cls).validate_python(fields.get("encoder", fields))
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = str(error).partition("\n")[0]
            raise FileError(f"cannot read a table's encoder from {path}: {cause}") from error


def is_quantity(encoder: TableEncoder) -> list[bool]:
    """For each feature, whether it has a scale of its own. The others lie between -1 and 1."""
    return [feature.way in ("value", "filled") for feature in _features(encoder.columns)]


def _features(columns: Sequence[Column]) -> Iterator[_Feature]:
    for i, column in enumerate(columns):
        name = column.name
        if column.kind != "category":
            yield _Feature(name, i, "filled" if column.gaps else "value", column.fill or 0.0)
        if column.gaps:
            yield _Feature(f"{name} is missing", i, "missing")
        for code, category in enumerate(column.categories):
            yield _Feature(f"{name}={category}", i, "equals", code)
        for cycle in column.cycles:
            yield _Feature(f"sin({name} in its {cycle})", i, "sin", CYCLES[cycle])
            yield _Feature(f"cos({name} in its {cycle})", i, "cos", CYCLES[cycle])


def _compute(xp: Any, way: str, x: Any, numbers: NDArray[Any]) -> Any:
    match way:
        case "value":
            return x
        case "filled":
            return xp.where(xp.isnan(x), numbers, x)
        case "missing":
            return xp.isnan(x)
        case "equals":
            return x == numbers
    return xp.where(xp.isnan(x), 0, getattr(xp, way)(x % numbers * (2 * np.pi / numbers)))
