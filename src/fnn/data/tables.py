"""Reading named number columns from a CSV file."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fnn.core.errors import FileError
from fnn.core.files import PathLike

_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")
_HEADER_LINES = 50


def read_columns(path: PathLike, names: Sequence[str]) -> NDArray[np.float32]:
    """The columns called `names`, in that order, as `(rows, len(names))`.

    The header is the first line that has all the names, in any letter case. It also tells which of
    comma, semicolon, tab and bar is the delimiter. Other columns and empty rows are left out.
    """
    try:
        with Path(path).open(encoding="utf-8-sig", newline="") as file:
            lines = list(file)
        first, delimiter, header = _find_header(lines, names)
        columns = [header.index(name.casefold()) for name in names]
        reader = csv.reader(lines[first + 1 :], delimiter=delimiter, skipinitialspace=True)
        cells: dict[tuple[int, str], str] = {}
        for row in (row for row in reader if "".join(row).strip()):
            line = first + 1 + reader.line_num
            if len(row) <= max(columns) or "".join(row[len(header) :]).strip():
                raise ValueError(f"line {line} has {len(row)} cells, and the header {len(header)}")
            cells |= {(line, name): row[i].strip() for name, i in zip(names, columns, strict=True)}
        if not cells:
            raise ValueError("it has no rows below its header")
        return _numbers(cells, delimiter).reshape(-1, len(names))
    except UnicodeError:
        raise FileError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'") from None
    except (OSError, ValueError, csv.Error) as error:
        raise FileError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def _find_header(lines: list[str], names: Sequence[str]) -> tuple[int, str, list[str]]:
    closest = list(names)
    for number, line in enumerate(lines[:_HEADER_LINES]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            header = [cell.strip().casefold() for cell in cells]
            if missing := [name for name in names if name.casefold() not in header]:
                closest = min(closest, missing, key=len)
            elif twice := [name for name in names if header.count(name.casefold()) > 1]:
                raise ValueError(f"its header has the column {twice[0]} twice")
            else:
                return number, delimiter, header
    raise ValueError(f"its header lacks the columns {', '.join(closest)}")


def _numbers(cells: dict[tuple[int, str], str], delimiter: str) -> NDArray[np.float32]:
    # 1,234 can be either. A comma is decimal only if no number has a point, and one settles it.
    commas = [text for text in cells.values() if "," in text]
    settled = delimiter == ";" or not all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", t) for t in commas)
    decimal_comma = settled and not any("." in text for text in cells.values())
    values = []
    for (line, name), text in cells.items():
        where = f"line {line}, column {name}"
        if not _NUMBER.fullmatch(text):
            raise ValueError(f"{where}: expected a number, found {text!r}")
        if "," in text and not decimal_comma:
            raise ValueError(f"{where}: the comma in {text!r} may be decimal or mark thousands")
        values.append(float(text.replace(",", ".")))
        if abs(values[-1]) > float(np.finfo(np.float32).max):
            raise ValueError(f"{where}: {text} is too large for float32")
    return np.array(values, np.float32)
