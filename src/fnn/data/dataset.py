"""Examples that were read from a user's files, and what their targets mean."""

import dataclasses
import re
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fnn.checks.arguments import check_choice
from fnn.core.errors import ArgumentError
from fnn.core.paths import describe

if TYPE_CHECKING:
    from fnn.data.tables.encoder import TableEncoder

Split: TypeAlias = tuple[NDArray[Any], NDArray[Any]]
Task: TypeAlias = Literal["classification", "regression"]

# Whole numbers of up to so many values are taken for classes.
FEW = 20


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """The examples that `read_table` or `read_image_folder` read, and what their targets mean.

    It holds whole arrays, and is not indexed by example as a PyTorch `Dataset` is. Pass its
    `arrays` to `Batches` or `split`.

    Args:
        inputs: One row for each of the `N` examples, `(N, ...)`.
        targets: For classification, each example's index into `classes`, as int32 `(N,)`. For
            regression, float32 `(N, outputs)`.
        classes: The names of the classes, or None for regression.
        columns: For a table, the name of each column of `inputs`.
        encoder: For a table, the `TableEncoder` that makes the same inputs from other files.

    >>> data = fnn.data.Dataset(np.zeros((3, 2), "float32"), np.int32([0, 1, 0]), ("cat", "dog"))
    >>> data
    Dataset(float32[3,2], 2 classes)
    >>> len(fnn.data.Batches(data.arrays, 2))
    2
    """

    inputs: NDArray[Any]
    targets: NDArray[Any]
    classes: tuple[str, ...] | None = None
    columns: tuple[str, ...] | None = None
    encoder: "TableEncoder | None" = None

    @property
    def arrays(self) -> Split:
        """`(inputs, targets)`, for `Batches` or `split`."""
        return self.inputs, self.targets

    def __repr__(self) -> str:
        task = f"{len(self.classes)} classes" if self.classes else "regression"
        return f"Dataset({describe(self.inputs)}, {task})"


def folded(name: str) -> str:
    """What two spellings of one name share, whatever their letter case, width or accents' form."""
    return unicodedata.normalize("NFKC", name).casefold()


def check_task(task: Task | None) -> None:
    if task is not None:
        check_choice("task", task, ["classification", "regression"])


def from_numbers(
    values: NDArray[Any], task: Task | None, name: str, decisive: bool = False
) -> tuple[NDArray[Any], tuple[str, ...] | None]:
    """The targets and classes that numbers stand for. `name` says where they came from.

    Many whole numbers that repeat are a quantity if the reader is `decisive`, and else raise.
    """
    values = np.asarray(values).reshape(len(values), -1)
    if not np.isfinite(values).all():
        row = np.isfinite(values).all(1).argmin()
        raise ArgumentError(f"{name} is not finite in example {row + 1}")
    whole = values.shape[1] == 1 and bool((values % 1 == 0).all())
    if task == "classification" and not whole:
        raise ArgumentError(f"for classification, {name} must be one whole number for each example")
    if task == "regression" or not whole:
        return values.astype(np.float32), None
    distinct, labels = np.unique(values[:, 0], return_inverse=True)
    if task is None and 2 * len(distinct) > len(values):
        return values.astype(np.float32), None
    if task is None and len(distinct) > FEW:
        # Quantities are spread thinly. Values that keep coming back may be classes or counts.
        if decisive or 5 * len(distinct) > len(values):
            return values.astype(np.float32), None
        raise ArgumentError(
            f"{name} has {len(distinct)} different whole numbers, which may be classes or "
            "quantities; set task to 'classification' or 'regression'"
        )
    return labels.astype(np.int32), check_classes([str(int(v)) for v in distinct], name)


def relabelled(
    labels: NDArray[Any], names: Sequence[str], classes: Sequence[str]
) -> tuple[NDArray[np.int32], tuple[str, ...]]:
    """`labels`, which are positions in `names`, as positions in `classes` and then any new ones."""

    def key(name: str) -> str:
        """One format writes 1 where another has 1.0 or True."""
        spelt = re.sub(r"^(-?\d+)[.,]0*$", r"\1", folded(name))
        return {"true": "1", "false": "0"}.get(spelt, spelt)

    found = {key(name): i for i, name in enumerate(classes)}
    exact, extended = {name: i for i, name in enumerate(classes)}, [*classes]
    for name in names:
        if key(name) not in found:
            found[key(name)] = len(extended)
            extended.append(name)
    places = np.array([exact.get(name, found[key(name)]) for name in names], np.int32)
    return places[labels], tuple(extended)


def check_classes(classes: Sequence[str], name: str) -> tuple[str, ...]:
    if len(classes) < 2:
        raise ArgumentError(f"{name} must have at least two classes; it has {[*classes]}")
    seen: dict[str, str] = {}
    for label in classes:
        if (other := seen.setdefault(folded(label), label)) != label:
            raise ArgumentError(f"{name} has both {other!r} and {label!r}; spell them alike")
    return tuple(classes)
