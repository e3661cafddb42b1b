"""CSV and its kin: finding the header and the delimiter, and having DuckDB parse the rest."""

import collections
import csv
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fnn.data.tables.cells import Cells, check_size, key_of

TITLE_LINES = 50
_MAX_LINE = 2**20
_END = "<end of table>"
_BLANK = r"[\s,;|]*"


class Header(NamedTuple):
    """`likeness` ranks the candidates for a header. So many `lines` and `rows` are above it."""

    likeness: tuple[int, bool, int]
    delimiter: str
    cells: list[str]
    lines: int
    rows: int


def find_header(lines: Sequence[str], names: Sequence[str], delimiters: str) -> Header:
    """The first row with the most of `names`; then, as wide as the others, with the most words."""
    candidates = []
    for delimiter in delimiters:
        reader, rows, starts = _reader(lines, delimiter), [], [0]
        try:
            for row in reader:
                rows.append(row)
                starts.append(reader.line_num)
        except csv.Error:  # a cell beyond that module's limit, which is no header's
            pass
        widths = collections.Counter(len(row) for row in rows if row)
        usual = max(widths, key=lambda width: (widths[width], width), default=0)
        for i, row in enumerate(rows[:TITLE_LINES]):
            keys = {*map(key_of, row)}
            words = sum(
                key.islower() and not re.fullmatch(r"[-+\d.,]+e[-+]?\d+", key) for key in keys
            )
            likeness = sum(key_of(name) in keys for name in names), len(row) == usual > 1, words
            candidates.append(Header(likeness, delimiter, row, starts[i], i))
    if not (candidates := [header for header in candidates if header.cells]):
        raise ValueError("it is empty")
    return max(candidates, key=lambda header: header.likeness)


def head_of(file: Path) -> list[str]:
    with file.open(encoding="utf-8") as text:
        lines = [*itertools.islice(iter(lambda: text.readline(_MAX_LINE), ""), 2 * TITLE_LINES)]
    if any(len(line) == _MAX_LINE for line in lines):
        raise ValueError(f"a line may have at most {_MAX_LINE:,} characters")
    if not "".join(lines).strip():
        raise ValueError("it is empty")
    if "\0" in lines[0]:
        raise UnicodeError
    return lines


def parse(database: Any, file: Path, header: Header, lines: int) -> Cells:
    """`file` is a UTF-8 copy of so many `lines`, which may be added to."""
    delimiter, width = header.delimiter, len(header.cells)
    check_size(lines, width)
    with file.open("a", encoding="utf-8", newline="\n") as text:
        # DuckDB would let an open quote swallow the last rows without a word.
        text.write(f"\n{_END}{delimiter * (width - 1)}\n")
    database.execute(
        "CREATE TABLE stored AS FROM read_csv(?, "
        """header = false, quote = '"', escape = '"', comment = '', auto_detect = false, """
        "skip = ?, delim = ?, columns = ?, store_rejects = true, "
        "hive_partitioning = false)",
        [str(file), header.lines, delimiter, {f"c{i}": "VARCHAR" for i in range(width)}],
    )
    rejects = "SELECT line, error_type FROM reject_errors WHERE NOT regexp_full_match(csv_line, ?)"
    if bad := database.execute(f"{rejects} ORDER BY 1 LIMIT 1", [_BLANK]).fetchone():
        problem = {
            "TOO MANY COLUMNS": f"has more cells than the header's {width}",
            "MISSING COLUMNS": f"has fewer cells than the header's {width}",
            "UNQUOTED VALUE": "has a quote that is not closed",
        }.get(bad[1], "is too long or malformed")
        raise ValueError(f"row {bad[0] - header.lines + header.rows} {problem}")
    numbering = functools.partial(_row_numbers, file, header)
    last, end = database.execute(
        "SELECT max(rowid), arg_max_null(c0, rowid) FROM stored"
    ).fetchone()
    if end != _END:
        raise ValueError(
            f"row {[header.rows + 1, *numbering()][-1]} has a quote that is not closed"
        )
    database.execute("DELETE FROM stored WHERE rowid = ?", [last])
    cells = Cells(database, [name.strip() for name in header.cells], delimiter, numbering)
    everything = ", ".join(f"c{i}" for i in range(width))
    may_be_blank = "coalesce(ascii(c0), 32) IN (9, 10, 32, 44, 59, 124)"
    if cells.first(f"SELECT 1 FROM cells WHERE {may_be_blank}"):
        cells.drop(f"{may_be_blank} AND regexp_full_match(concat({everything}), ?)", _BLANK)
    return cells


def _row_numbers(file: Path, header: Header) -> list[int]:
    """DuckDB does not count the blank lines that it skips, and a spreadsheet does."""
    limit = csv.field_size_limit(2**31 - 1)
    try:
        with file.open(encoding="utf-8") as text:
            rows = _reader(itertools.islice(text, header.lines, None), header.delimiter)
            numbered = enumerate(rows, header.rows + 1)
            width = len(header.cells)
            return [n for n, row in numbered if len(row) >= width or any(map(_is_filled, row))][1:]
    finally:
        csv.field_size_limit(limit)


def _is_filled(cell: str) -> bool:
    return not re.fullmatch(_BLANK, cell)


def _reader(lines: Sequence[str] | Iterator[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
