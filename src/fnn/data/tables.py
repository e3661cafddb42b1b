"""Reading a table's columns as numbers and labels."""

import re
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fnn.core.errors import ArgumentError, nearest
from fnn.data.cells import NUMBER, Cells, opened
from fnn.data.dataset import FEW, Dataset, Task, check_classes, check_task, folded, from_numbers
from fnn.files import PathLike

_NO_THOUSANDS = "save it with one decimal mark, and none for thousands"
_TEXT_FEATURE = ". If the column is no feature, ignore it (in a config, with data.ignore)"
_TEXT_TARGET = ". If the column names classes, set task to 'classification'"
_LARGEST = float(np.finfo(np.float32).max)


def read_table(
    path: PathLike,
    target: str,
    *,
    features: str | Sequence[str] | None = None,
    ignore: str | Sequence[str] = (),
    task: Task | None = None,
) -> Dataset:
    """A CSV, TSV or Parquet file with a header. Names match in any letter case.

    Args:
        target: The column to predict.
        features: The number columns to predict it from. By default, all the others.
        ignore: Columns to leave out, such as identifiers and text.
        task: By default, text and up to 20 different whole numbers are classes.

    >>> _ = (folder / "pets.csv").write_text("Weight;Kind\\n4,5;cat\\n30;dog\\n3;cat\\n")
    >>> table = fnn.data.read_table(folder / "pets.csv", "kind")
    >>> table.inputs.tolist(), table.targets.tolist(), table.classes
    ([[4.5], [30.0], [3.0]], [0, 1, 0], ('cat', 'dog'))
    """
    check_task(task)
    chosen, ignored = _listed(features or ()), _listed(ignore)
    with opened(path, [target, *chosen, *ignored]) as cells:
        [goal], left_out = _find(cells, [target]), _find(cells, ignored)
        if goal in (used := _find(cells, chosen)):
            raise ArgumentError(f"{target!r} is the target, and cannot be a feature too")
        if features is None:
            used = _find(cells, [name for name in _named(cells, path) if name])
        if not (used := [i for i in used if i not in (goal, *left_out)]):
            raise ValueError(f"it has no column of features beside {cells.header[goal]!r}")
        _drop_blank_rows(cells)
        name = f"the column {cells.header[goal]!r}"
        if _holds_labels(cells, goal, task):
            inputs = _numbers(cells, used)
            targets, classes = _labels(cells, goal, name)
        else:
            *inputs, values = _numbers(cells, [*used, goal], exact=goal)
            targets, classes = from_numbers(values, task, name)
        return Dataset(np.stack(inputs, 1), targets, classes, tuple(cells.header[i] for i in used))


def read_columns(path: PathLike, names: Sequence[str]) -> tuple[NDArray[np.float32], NDArray[Any]]:
    """The number columns called `names`, as `(rows, len(names))`, and each row's number."""
    with opened(path, names) as cells:
        used = _find(cells, names)
        _drop_blank_rows(cells)
        [lines] = cells.database.execute("SELECT line FROM cells").fetchnumpy().values()
        return np.stack(_numbers(cells, used), 1), lines


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _find(cells: Cells, names: Sequence[str]) -> list[int]:
    """The position of each column. Letter case counts only where two names differ in no more."""
    places: dict[str, list[int]] = {}
    for i, name in enumerate(cells.header):
        places.setdefault(folded(name), []).append(i)
    if missing := [name for name in names if folded(name.strip()) not in places]:
        raise ValueError(
            f"its header lacks {', '.join(map(repr, missing[:20]))}; the nearest that it has is "
            f"{nearest(missing[0], cells.header):.80}"
            + ('. Give several names as a list, ["a", "b"]' if "," in missing[0] else "")
        )
    found = []
    for name in map(str.strip, names):
        alike = places[folded(name)]
        if len(exact := [i for i in alike if cells.header[i] == name] or alike) > 1:
            raise ValueError(f"its header has the column {name!r} twice")
        found += exact
    return found


def _named(cells: Cells, path: PathLike) -> list[str]:
    """The header, with a warning for a column that has no name, as pandas' index has not."""
    for i, name in enumerate(cells.header):
        if not name and _first(cells, f"SELECT 1 FROM cells WHERE trim(c{i}) != ''"):
            warnings.warn(f"left out column {i + 1} of {path}, which has no name", stacklevel=3)
    return [name for name in cells.header if not name.startswith("__index_level_")]


def _drop_blank_rows(cells: Cells) -> None:
    if cells.delimiter:
        everything = ", ".join(f"c{i}" for i in range(len(cells.header)))
        cells.database.execute(f"DELETE FROM cells WHERE trim(concat({everything})) = ''")
    if not _first(cells, "SELECT 1 FROM cells"):
        raise ValueError("it has no rows below its header")


def _holds_labels(cells: Cells, column: int, task: Task | None) -> bool:
    """A column that is mostly numbers is a number column with mistakes, not a set of labels."""

    def share(pattern: str, rows: str = "cells") -> float:
        query = f"SELECT avg(regexp_full_match(c{column}, '{pattern}')::INT) FROM {rows}"
        return _first(cells, query)[0] or 0

    if task is not None:
        return task == "classification" and share(NUMBER) < 1
    if max(share(NUMBER), share(r"[^\pL]*\d[^\pL]*")) >= 0.5:  # such as $1,200 or 12 %
        return False
    distinct = f"(SELECT DISTINCT c{column} FROM cells)"
    many = _first(cells, f"SELECT count(*) FROM {distinct}")[0] > FEW
    return not many or share(r"[^\pL]*\d.*", distinct) < 0.5  # such as 12 kg, or numbers among NA


def _labels(cells: Cells, column: int, name: str) -> tuple[NDArray[Any], tuple[str, ...] | None]:
    if empty := _first(cells, f"SELECT line FROM cells WHERE trim(coalesce(c{column}, '')) = ''"):
        raise ValueError(f"row {empty[0]}, column {cells.header[column]!r} is empty")
    query = f"SELECT nfc_normalize(trim(c{column})) FROM cells"
    [texts] = cells.database.execute(query).fetchnumpy().values()
    positions = {text: i for i, text in enumerate(sorted({*texts}))}
    if len(positions) == len(texts) > FEW:
        raise ValueError(f"{name} has another text in every row, so it names no classes")
    labels = np.fromiter(map(positions.get, texts), np.int32, len(texts))
    return labels, check_classes([*positions], name)


def _numbers(cells: Cells, columns: Sequence[int], exact: int | None = None) -> list[NDArray[Any]]:
    """Each column in float32, or the `exact` one in float64."""
    comma = "." if _has_decimal_commas(cells, columns) else "?"
    point = "." if _has_decimal_points(cells, columns) else "?"
    # DuckDB would read 1_000 as a number. NaN and infinity are caught below.
    casts = (f"TRY_CAST(translate(c{i}, ',._', '{comma}{point}?') AS DOUBLE)" for i in columns)
    listed = ", ".join(f"coalesce({cast}, 'nan') AS n{i}" for i, cast in enumerate(casts))
    found = [*cells.database.execute(f"SELECT {listed} FROM cells").fetchnumpy().values()]
    for place, i in enumerate(columns):
        if (bad := ~(abs(found[place]) <= _LARGEST)).any():
            line, text = _first(cells, f"SELECT line, c{i} FROM cells OFFSET {bad.argmax()}")
            hint = ""
            if bad.mean() > 0.5 and not re.fullmatch(NUMBER, text or "", re.ASCII):
                hint = _TEXT_TARGET if i == exact else _TEXT_FEATURE
            raise ValueError(f"row {line}, column {cells.header[i]!r} {_fault(text or '')}{hint}")
        if i != exact and 0 < np.ptp(found[place]) < abs(found[place]).max() / 2**16:
            warnings.warn(
                f"the column {cells.header[i]!r} varies so little for its size that float32 loses "
                "most of it; subtract an offset, as from a timestamp",
                stacklevel=3,
            )
        found[place] = found[place] if i == exact else found[place].astype(np.float32)
    return found


def _has_decimal_commas(cells: Cells, columns: Sequence[int]) -> bool:
    """1,234 can be either. A comma is decimal only if no number has a point, and one settles it."""
    if _first(cells, rf"SELECT 1 FROM cells WHERE regexp_matches({_joined(columns)}, '\.\d')"):
        return False
    return cells.delimiter == ";" or _settles(cells, columns, ",")


def _has_decimal_points(cells: Cells, columns: Sequence[int]) -> bool:
    """Spreadsheets that separate cells by semicolons write a thousand as 1.000."""
    return cells.delimiter != ";" or _settles(cells, columns, ".")


def _settles(cells: Cells, columns: Sequence[int], mark: str) -> bool:
    """Whether some number has `mark` where it cannot separate thousands."""
    rest = rf"regexp_replace({_joined(columns)}, '\b[1-9]\d{{0,2}}([{mark}]\d{{3}})+\b', '', 'g')"
    return bool(_first(cells, f"SELECT 1 FROM cells WHERE contains({rest}, '{mark}')"))


def _joined(columns: Sequence[int]) -> str:
    return f"concat_ws(' ', {', '.join(f'c{i}' for i in columns)})"


def _fault(text: str) -> str:
    if not text.strip():
        return "is empty"
    if not re.fullmatch(NUMBER, text, re.ASCII):
        return f"has {text!r:.80}, which is not a number"
    if abs(float(text.replace(",", "."))) > _LARGEST:
        return f"has {text!r:.80}, which is too large for float32"
    mark = "comma" if "," in text else "point"
    if not re.fullmatch(r"\s*[+-]?[1-9]\d{0,2}[.,]\d{3}\s*", text):
        mark = "comma is decimal, while other cells have a point that"
    return f"has {text!r:.80}, whose {mark} may be decimal or mark thousands; {_NO_THOUSANDS}"


def _first(cells: Cells, query: str) -> Any:
    return cells.database.execute(f"{query} LIMIT 1").fetchone()
