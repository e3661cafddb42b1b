"""From the cells of columns of known kinds to their codes."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fnn.data.tables import dates, numbers
from fnn.data.tables.cells import Cells
from fnn.data.tables.encoder import OTHER, Column, TableEncoder
from fnn.data.tables.numbers import Mark
from fnn.data.tables.texts import Texts

YES, NO = ("yes", "y"), ("no", "n")
TRUE, FALSE = ("true", "t"), ("false", "f")
# A category, as it is compared. pandas writes the category 3 as 3.0 once any cell is missing.
CATEGORY = r"regexp_replace(text, '^(-?\d+)\.0+$', '\1')"

_BOOLEAN = f"CASE WHEN lower({CATEGORY}) IN {(*YES, *TRUE, '1')} THEN 1 "
_BOOLEAN += f"WHEN lower({CATEGORY}) IN {(*NO, *FALSE, '0')} THEN 0 END"
_FAR = 10  # times the span of the training values


def known_codes(
    cells: Cells, encoder: TableEncoder, target: Texts | None = None
) -> tuple[NDArray[Any], Mark | None]:
    """The codes of new rows, with warnings of what training never saw, and the decimal mark.

    A `target` of numbers is checked with them, and has its say in that mark.
    """
    indices = cells.find([column.name for column in encoder.columns])
    cells.cast(indices)
    pairs = [
        (Texts(cells, i, encoder.missing), c) for i, c in zip(indices, encoder.columns, strict=True)
    ]
    check_cells([*pairs, *([(target, Column(target.name))] if target else [])])
    quantities = [texts for texts, column in pairs if column.kind == "number"]
    assumed = encoder.decimal if cells.delimiter == encoder.delimiter else None
    mark = numbers.decimal_mark([*quantities, *filter(None, [target])], assumed)
    found = [values(texts, column, mark) for texts, column in pairs]
    for (texts, column), x in zip(pairs, found, strict=True):
        _report(texts, column, x)
    return stacked(found, encoder.columns), mark


def values(texts: Texts, column: Column, mark: Mark | None) -> NDArray[Any]:
    """The codes of one column, in float64."""
    match column.kind:
        case "number":
            return numbers.values(texts, mark)
        case "boolean":
            return texts.each(_BOOLEAN)
        case "date":
            dates.warn_of_short_years(texts, day_first := dates.order_of(texts, column.day_first))
            return texts.each(dates.days(day_first))
    # Letter case counts only where two categories differ in no more.
    exact = f"list_position($1, {CATEGORY})"
    lower = f"list_position(list_transform($1, lambda c: lower(c)), lower({CATEGORY}))"
    code = f"if(text IS NULL, NULL, coalesce({exact}, {lower}, {OTHER + 1}) - 1)"
    return texts.each(code, [*column.categories])


def stacked(found: Sequence[NDArray[Any]], columns: Sequence[Column]) -> NDArray[np.float32]:
    codes = np.empty((len(found), len(found[0])), np.float32)
    for row, x, column in zip(codes, found, columns, strict=True):
        filled = column.fill is not None and not column.gaps
        row[:] = np.where(np.isnan(x), column.fill or 0, x) if filled else x
    return np.ascontiguousarray(codes.T)


def check_cells(pairs: Sequence[tuple[Texts, Column]], advice: str = "") -> None:
    """Raise with the first wrong cell of every column that has one."""
    faults = [fault for pair in pairs if (fault := _fault(*pair))]
    if len(faults) > 1:
        raise ValueError("\n  ".join([f"{len(faults)} columns have wrong cells.{advice}", *faults]))
    if faults:
        raise ValueError(f"{faults[0]}.{advice}")


def _fault(texts: Texts, column: Column) -> str | None:
    if column.kind == "category":
        return None
    has_gaps = not texts.is_plain or np.isnan(texts.cast).any()
    if column.fill is None and has_gaps and (place := texts.place("text IS NULL")):
        return place if place.endswith("is empty") else f"{place}, which is not a number"
    if column.kind == "number" and texts.is_plain:
        return None
    if column.kind == "date":
        fits = f"{dates.days(dates.order_of(texts, column.day_first))} IS NOT NULL"
    else:
        fits = numbers.IS_NUMBER if column.kind == "number" else f"{_BOOLEAN} IS NOT NULL"
    if not (count := texts.count(f"NOT {fits}")[0]):
        return None
    more = f" (as in {count - 1:,} more rows)" * (count > 1)
    return f"{texts.place(f'text IS NOT NULL AND NOT {fits}')}, which is not a {column.kind}{more}"


def _report(texts: Texts, column: Column, x: NDArray[Any]) -> None:
    odd: dict[str, NDArray[Any]] = {}
    if column.kind == "category":
        odd["a category that was not learned, and counts as none of them"] = x == OTHER
    if not column.gaps:
        stand_in = "none of its categories" if column.kind == "category" else "its median"
        odd[f"missing, which no training cell was, and counts as {stand_in}"] = np.isnan(x)
    if column.span and (width := column.span[1] - column.span[0]):
        far = (x < column.span[0] - _FAR * width) | (x > column.span[1] + _FAR * width)
        odd["far beyond the values in training"] = far
    if column.span and column.kind == "number" and (unit := numbers.unit_of(texts)) != column.unit:
        # A workbook holds 12% as 0.12, and $5 as 5.
        outside = (x < column.span[0] / 2) | (x > column.span[1] * 2)
        what = f"training had {column.unit or 'plain numbers'} there"
        odd[what] = (
            np.isfinite(x) if unit and column.unit else outside & ("%" in (unit, column.unit))
        )
    for what, rows in odd.items():
        if count := rows.sum():
            place = texts.place(f"id = {texts.ids[rows.argmax()]}")
            warnings.warn(
                f"{place}: {what}" + f" ({count:,} such rows)" * int(count > 1), stacklevel=1
            )
