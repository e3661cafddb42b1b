"""A table's examples: the codes of its features, and its targets."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fnn.core.errors import ArgumentError
from fnn.data.dataset import Dataset, Task, from_numbers, relabelled
from fnn.data.tables import coding, dates, learning, numbers, rows, targets
from fnn.data.tables.cells import Cells
from fnn.data.tables.encoder import Column, TableEncoder
from fnn.data.tables.files import opened
from fnn.data.tables.numbers import Mark
from fnn.data.tables.texts import Texts
from fnn.files import PathLike

ROW_NUMBER, FREE_TEXT = "a row number or identifier", "an identifier or free text"
_ADVICE = (
    " Correct such cells, or say what they are: a config has data.missing for words that mean no "
    "value, data.categories and data.ignore for columns, and data.task for a target of classes."
)


@dataclasses.dataclass(frozen=True)
class Request:
    """The options of `read_table`."""

    target: str
    features: Sequence[str] | None = None
    ignore: Sequence[str] = ()
    categories: Sequence[str] = ()
    task: Task | None = None
    missing: Sequence[str] = ()
    encoding: str | None = None
    decimal: Mark | None = None
    day_first: bool | None = None


@dataclasses.dataclass(frozen=True)
class Examples:
    """The inputs of `data` are codes. `left_out` says why, by column, and `dropped` of rows."""

    data: Dataset
    encoder: TableEncoder
    left_out: dict[str, str]
    dropped: list[str]


def learn(
    path: PathLike,
    request: Request,
    *,
    training: Callable[[int], Any] = slice,
    decisive: bool = False,
) -> Examples:
    """`training` picks, from so many rows, those to learn from.

    A reader that is `decisive` tells the user what it did. So it takes a doubtful target for a
    quantity, and leaves out a row number even from a table of nothing but numbers.
    """
    named = [request.target, *(request.features or ()), *request.ignore, *request.categories]
    with opened(path, named, request.encoding) as cells:
        [goal], left_out = cells.find([request.target]), dict[str, str]()
        used = _chosen(cells, request, goal, left_out)
        is_literal = goal in cells.find(request.categories)
        labels = targets.NO_LABEL if is_literal else None
        dropped = _drop_rows(cells, used, goal, request.missing, labels)
        own, target = training(len(cells.records)), Texts(cells, goal, request.missing)
        pairs = []
        for texts in (Texts(cells, i, request.missing) for i in used):
            column = _column(texts, request, own)
            if isinstance(column, Column):
                pairs.append((texts, column))
            else:
                left_out[texts.name] = column
        has_labels = is_literal or targets.holds_labels(target, request.task)
        every = pairs if has_labels else [*pairs, (target, Column(target.name))]
        coding.check_cells(every, _ADVICE)
        mark = numbers.decimal_mark([t for t, c in every if c.kind == "number"], request.decimal)
        found = {column: coding.values(texts, column, mark) for texts, column in pairs}
        if request.features is None:
            is_plain = not decisive and len(pairs) == len(used)
            _leave_out_row_numbers(found, left_out, is_plain)
        if not found:
            reasons = "".join(f"; {name!r} is {why}" for name, why in left_out.items())
            raise ValueError(f"it has no column of features beside {target.name!r}{reasons}")
        name = f"the column {target.name!r}"
        y: tuple[NDArray[Any], tuple[str, ...] | None]
        if has_labels:
            y = targets.labels_of(target, name)
        else:
            y = from_numbers(numbers.values(target, mark), request.task, name, decisive)
    columns = tuple(learning.measured(column, x[own]) for column, x in found.items())
    encoder = TableEncoder(columns, tuple(request.missing), mark, cells.delimiter)
    codes = coding.stacked([*found.values()], columns)
    return Examples(
        Dataset(codes, y[0], y[1], tuple(c.name for c in columns)), encoder, left_out, dropped
    )


def read_known(
    path: PathLike,
    target: str,
    encoder: TableEncoder,
    classes: Sequence[str] | None,
    encoding: str | None,
) -> Examples:
    """More rows of a table that was learned. Any new classes come after the known ones."""
    names = tuple(column.name for column in encoder.columns)
    with opened(path, [target, *names], encoding) as cells:
        [goal] = cells.find([target])
        dropped = _drop_rows(cells, cells.find(names), goal, encoder.missing, classes)
        texts = Texts(cells, goal, encoder.missing)
        codes, mark = coding.known_codes(cells, encoder, None if classes else texts)
        if classes is None:
            data = Dataset(
                codes, numbers.values(texts, mark).astype(np.float32)[:, None], None, names
            )
        else:
            labels, found = relabelled(texts.ids, targets.spellings(texts), classes)
            data = Dataset(codes, labels, found, names)
    return Examples(data, encoder, {}, dropped)


def identifier_of(table: Examples) -> str | None:
    """The column that most likely says which row is which."""
    names = [name for name, why in table.left_out.items() if why in (ROW_NUMBER, FREE_TEXT)]
    return min(
        names,
        key=lambda name: (not rows.is_named_as_id(name), table.left_out[name] != ROW_NUMBER),
        default=None,
    )


def _chosen(cells: Cells, request: Request, goal: int, left_out: dict[str, str]) -> list[int]:
    ignored, used = cells.find(request.ignore), cells.find(request.features or ())
    if goal in used:
        raise ArgumentError(f"{request.target!r} is the target, and cannot be a feature too")
    if request.features is None:
        for i, name in enumerate(cells.header):
            if not name and cells.first(f"SELECT 1 FROM cells WHERE trim(c{i}) != ''"):
                left_out[f"column {i + 1}"] = "a column that has no name"  # such as pandas' index
        used = cells.find([n for n in cells.header if n and not n.startswith("__index_level_")])
    return [i for i in dict.fromkeys(used) if i not in (goal, *ignored)]


def _drop_rows(
    cells: Cells, used: Sequence[int], goal: int, missing: Sequence[str], classes: Any
) -> list[str]:
    """Totals come last, once any footnote below them has gone."""
    name = cells.header[goal]
    dropped: dict[str, Any] = {
        "the header again": rows.drop_headers(cells, [*used, goal]),
        f"no {name!r}, but an empty cell, NA or the like": targets.drop_unlabelled(
            cells, goal, missing, classes
        ),
        "totals": rows.drop_totals(cells, used, goal),
    }
    notes = []
    for what, records in dropped.items():
        if len(records) == 1:
            notes.append(f"row {cells.rows(records[0])}, which has {what}")
        elif len(records):
            notes.append(f"{len(records):,} rows that have {what}")
    if not cells.records.size:
        raise ValueError(f"none of its rows has a value for {cells.header[goal]!r}")
    return notes


def _column(texts: Texts, request: Request, training: NDArray[Any] | slice) -> Column | str:
    """The column as far as it is known before its values are, or why it is left out."""
    is_category = bool(request.categories) and texts.index in texts.cells.find(request.categories)
    if not (is_category or request.features) and learning.is_free_text(texts):
        return FREE_TEXT
    if (kind := learning.kind_of(texts)) is None:
        return "empty"
    if kind == "category" or is_category:
        return Column(texts.name, "category", categories=learning.categories_of(texts, training))
    day_first = dates.order_of(texts, request.day_first) if kind == "date" else None
    unit = numbers.unit_of(texts) if kind == "number" else None
    return Column(texts.name, kind, fill=0, day_first=day_first, unit=unit)


def _leave_out_row_numbers(
    found: dict[Column, NDArray[Any]], left_out: dict[str, str], may_keep: bool
) -> None:
    """A table of complete numbers keeps all its columns if it may, and so does one of no others."""
    numbering = [
        c for c, x in found.items() if c.kind == "number" and rows.numbers_the_rows(c.name, x)
    ]
    if len(numbering) == len(found):
        return
    if may_keep and all(c.kind == "number" and not np.isnan(x).any() for c, x in found.items()):
        for column in numbering:
            warnings.warn(
                f"the column {column.name!r} looks like {ROW_NUMBER}, from which a model learns "
                f"only the order of the rows. Pass ignore={column.name!r}, or name it in features.",
                stacklevel=4,
            )
        return
    for column in numbering:
        left_out[column.name] = ROW_NUMBER
        del found[column]
