"""Reading tables."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fnn.checks.arguments import check_choice
from fnn.core.errors import ArgumentError, FileError
from fnn.data.dataset import Dataset, Task, check_task
from fnn.data.tables import coding, examples
from fnn.data.tables.cells import MAX_CELLS
from fnn.data.tables.encoder import Column, TableEncoder
from fnn.data.tables.files import opened
from fnn.files import PathLike

_ROWS_AT_ONCE = 4096  # which stay in the cache while they are encoded


def read_table(
    path: PathLike,
    target: str,
    *,
    features: str | Sequence[str] | None = None,
    ignore: str | Sequence[str] = (),
    task: Task | None = None,
    categories: str | Sequence[str] = (),
    missing: str | Sequence[str] = (),
    encoding: str | None = None,
    decimal: Literal[".", ","] | None = None,
    day_first: bool | None = None,
    like: Dataset | None = None,
) -> Dataset:
    """Read a CSV, TSV, Excel, JSON or Parquet table as numbers that a model can train on.

    A column of categories becomes one feature of 0 or 1 for each category. A date becomes a count
    of days, and its place in cycles such as the year and the week. A missing number becomes its
    column's median, and an extra feature marks where it was missing. Identifiers, free text, and
    rows without a target are left out, with a warning. Column names match in any letter case.

    Args:
        path: The table's file. A text file may be gzipped.
        target: The name of the column to predict.
        features: The columns to predict it from. By default, all the usable other columns.
        ignore: Columns to leave out.
        task: Whether the target holds classes or quantities. By default text is taken for classes,
            and so are up to 20 different whole numbers if they repeat.
        categories: Columns that hold categories although they look like numbers or identifiers.
            If it names the target, every text in that column is a class, even `NA`.
        missing: More words that mean no value, besides an empty cell, `NA`, `?` and the like.
        encoding: The encoding of a text file that is not UTF-8, such as `"cp1252"`.
        decimal: The decimal mark, for a file whose numbers do not show which one it uses.
        day_first: Whether 01/02/2024 is in February, for a column whose dates do not show it.
        like: A table that was read before, such as the training rows. This table then gets the same
            features, encoder and classes. It cannot be combined with `features`, `ignore`, `task`,
            `categories` or `missing`.

    Returns:
        A `Dataset`. Its `inputs` are float32, `(rows, features)`, are not standardized, and are
        named by its `columns`. Its `targets` are int32 indices into its `classes`, `(rows,)`, or
        for regression float32 `(rows, 1)`. Its `encoder` makes the same inputs from other files.

    Raises:
        FileError: The file cannot be read or is too large, a named column is absent, or the target
            has a class that `like` lacks. For a bad cell, the message gives its row and column.
        ArgumentError: The options contradict each other or the target, the target has fewer than
            two classes, or it could be classes or quantities and `task` is not given.

    >>> _ = (folder / "pets.csv").write_text("Weight;Kind\\n4,5;cat\\n30;dog\\n3;cat\\n")
    >>> table = fnn.data.read_table(folder / "pets.csv", "kind")
    >>> table.inputs.tolist(), table.targets.tolist(), table.classes
    ([[4.5], [30.0], [3.0]], [0, 1, 0], ('cat', 'dog'))
    """
    check_task(task)
    if decimal is not None:
        check_choice("decimal", decimal, ".,")
    if like is None:
        chosen = None if features is None else listed(features)
        lists = listed(ignore), listed(categories)
        request = examples.Request(
            target, chosen, *lists, task, listed(missing), encoding, decimal, day_first
        )
        read = examples.learn(path, request)
    elif like.encoder is None or features or ignore or task or categories or missing:
        raise ArgumentError("like= takes a table from read_table, and it alone chooses the columns")
    else:
        read = examples.read_known(path, target, like.encoder, like.classes, encoding)
        if new := (read.data.classes or ())[len(like.classes or ()) :]:
            raise FileError(f"{path} has classes that the other table lacks: {[*new[:20]]}")
    for note in [*(f"{name} ({why})" for name, why in read.left_out.items()), *read.dropped]:
        warnings.warn(f"{path}: left out {note}", stacklevel=2)
    if len(read.data.inputs) * len(names := read.encoder.features) > MAX_CELLS:
        raise FileError(
            f"{path} comes to more than {MAX_CELLS:,} numbers with its categories spelt out. Train "
            "on it with the command line, or on an encoder's codes."
        )
    inputs = np.empty((len(read.data.inputs), len(names)), np.float32)
    for start in range(0, len(inputs), _ROWS_AT_ONCE):
        part = slice(start, start + _ROWS_AT_ONCE)
        inputs[part] = read.encoder(read.data.inputs[part])
    return dataclasses.replace(read.data, inputs=inputs, columns=names, encoder=read.encoder)


def read_columns(path: PathLike, names: Sequence[str]) -> tuple[NDArray[np.float32], NDArray[Any]]:
    """The number columns called `names`, as `(rows, len(names))`, and each row's number."""
    with opened(path, names) as cells:
        return coding.known_codes(cells, of_numbers(names))[0], cells.rows(cells.records)


def of_numbers(names: Sequence[str]) -> TableEncoder:
    """The encoder of columns that hold numbers in every cell."""
    return TableEncoder(tuple(map(Column, names)))


def listed(names: str | Sequence[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())
