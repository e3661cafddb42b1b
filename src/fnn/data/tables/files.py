"""Opening a table of any format as cells."""

import codecs
import contextlib
import csv
import glob
import gzip
import io
import itertools
import re
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from fnn.core.errors import Error, FileError
from fnn.data.tables import delimited
from fnn.data.tables.cells import Cells, check_bytes, check_size, key_of
from fnn.files import PathLike, local

SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".json", ".jsonl", ".ndjson", ".gz")

_JSON = {".json", ".jsonl", ".ndjson"}
_GZIP, _ZIP, _PARQUET, _OLD_OFFICE = b"\x1f\x8b", b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0"
_GARBLED = "^ï»¿|Ã[\xa0-\xbf]"  # UTF-8's mark and its accents, read as a Western code page
_RESAVE = "save it as .xlsx or as 'CSV UTF-8'"


@contextlib.contextmanager
def opened(path: PathLike, names: Sequence[str], encoding: str | None = None) -> Iterator[Cells]:
    """`names` tell the header from a title above it. A ValueError inside names the file."""
    import duckdb

    file = local(path)
    try:
        with file.open("rb") as raw, tempfile.TemporaryDirectory() as scratch:
            check_bytes(file.stat().st_size)
            settings: dict[str, Any] = {"autoload_known_extensions": False}
            with duckdb.connect(config=settings | {"temp_directory": scratch}) as database:
                database.execute("SET enable_progress_bar = false")
                cells = _read(database, file, raw, Path(scratch, "table"), names, encoding)
                cells.find(names)
                if not cells.records.size:
                    raise ValueError("it has no rows below its header")
                yield cells
    except Error:
        raise
    except UnicodeError:
        raise FileError(
            f"{path} is not {encoding or 'UTF-8'} text. Save it as 'CSV UTF-8', or name its "
            "encoding, such as cp1252 or utf-16 (in a config, with data.encoding)."
        ) from None
    except (OSError, ValueError, EOFError, zlib.error, duckdb.Error) as error:
        cause = getattr(error, "strerror", None) or str(error)
        cause = cause.partition("\n")[0] if isinstance(error, duckdb.Error) else cause
        raise FileError(f"cannot read {path}: {cause}") from error


def _read(
    database: Any, file: Path, raw: Any, copy: Path, names: Sequence[str], encoding: str | None
) -> Cells:
    start = raw.peek(4)[:4]
    if start == _OLD_OFFICE:
        raise ValueError(f"it is an old or a locked workbook; {_RESAVE}")
    if start == _PARQUET:
        return _parquet(database, file)
    if start == _ZIP:
        return _workbook(database, raw, copy, names)
    lines = _decode(gzip.GzipFile(fileobj=raw) if start.startswith(_GZIP) else raw, encoding, copy)
    if {*Path(file.name.lower()).suffixes[-2:]} & _JSON:
        return _records(database, copy)
    header = delimited.find_header(delimited.head_of(copy), names, ",;\t|")
    return delimited.parse(database, copy, header, lines)


def _decode(source: Any, encoding: str | None, copy: Path) -> int:
    """Write the text as DuckDB takes it, in UTF-8 with one kind of line end. Count its lines."""
    try:
        text = io.TextIOWrapper(source, encoding or "utf-8")
    except LookupError:
        raise ValueError(f"{encoding!r} is no encoding that Python knows") from None
    lines = 0
    with text, copy.open("w", encoding="utf-8", newline="\n") as out:
        while part := text.read(2**17):
            out.write(part if out.tell() else part.removeprefix("\ufeff"))
            if codecs.lookup(text.encoding).name in ("cp1252", "iso8859-1") and re.search(
                _GARBLED, part
            ):
                raise ValueError(
                    f"it looks like UTF-8, not {encoding}; name that encoding (--encoding utf-8)"
                )
            lines += part.count("\n")
            check_bytes(out.tell())
    return lines


def _parquet(database: Any, file: Path) -> Cells:
    table = database.read_parquet(glob.escape(str(file.absolute())), hive_partitioning=False)
    check_size(len(table), len(table.columns))
    return _typed(database, table)


def _records(database: Any, file: Path) -> Cells:
    """Every value is read as text, so that a column of mixed types is judged as in a CSV."""
    options = {"records": "true", "hive_partitioning": False}
    keys = database.read_json(
        str(file),
        sample_size=-1,
        maximum_depth=1,
        map_inference_threshold=-1,
        field_appearance_threshold=0.0,
        **options,
    ).columns
    check_size(0, len(keys))
    table = database.read_json(str(file), columns=dict.fromkeys(keys, "VARCHAR"), **options)
    check_size(count := len(table), len(keys))
    if count == 1 and all(str(value).startswith(("{", "[")) for value in table.fetchall()[0]):
        raise ValueError('it is no list of records, such as [{"x": 1, "y": 2}, ...]')
    return _typed(database, table)


def _typed(database: Any, table: Any) -> Cells:
    texts = [
        f"#{i + 1}{'::INT' if kind == 'BOOLEAN' else ''}::VARCHAR AS c{i}"
        for i, kind in enumerate(table.types)
    ]
    table.select(", ".join(texts)).create_view("given")
    database.execute("CREATE TABLE stored AS FROM given LIMIT 0; INSERT INTO stored DEFAULT VALUES")
    (count,) = database.execute("INSERT INTO stored FROM given").fetchone()
    return Cells(
        database, [name.strip() for name in table.columns], None, lambda: range(1, count + 1)
    )


def _workbook(database: Any, raw: BinaryIO, copy: Path, names: Sequence[str]) -> Cells:
    """The first visible sheet that has the most of `names`."""
    import openpyxl

    try:
        with zipfile.ZipFile(raw) as archive:
            check_bytes(sum(member.file_size for member in archive.infolist()))
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions that it skips
            book = openpyxl.load_workbook(raw, read_only=True, data_only=True)
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            found = [_names_in(sheet, names) for sheet in sheets]
            sheet = sheets[found.index(max(found))]
            lines = _write_sheet(sheet, copy)
    except (zipfile.BadZipFile, KeyError, SyntaxError, TypeError, IndexError, OSError):
        raise ValueError(f"it is an archive or a damaged workbook; {_RESAVE}") from None
    if found.count(len(names)) > 1:
        message = f"several sheets have these columns, and only {sheet.title!r} is read"
        warnings.warn(message, stacklevel=1)
    header = delimited.find_header(delimited.head_of(copy), names, ",")
    cells = delimited.parse(database, copy, header, lines)
    cells.delimiter = None
    return cells


def _names_in(sheet: Any, names: Sequence[str]) -> int:
    sheet.reset_dimensions()  # which some programs state wrongly
    rows = itertools.islice(sheet.iter_rows(values_only=True), delimited.TITLE_LINES)
    keys = ({key_of(str(value)) for value in row} for row in rows)
    return max((sum(key_of(name) in row for name in names) for row in keys), default=0)


def _write_sheet(sheet: Any, copy: Path) -> int:
    """As CSV, with all rows as wide as the widest."""
    rows, width = [], 0
    for row in sheet.iter_rows(values_only=True):
        filled = max((i + 1 for i, value in enumerate(row) if value is not None), default=0)
        rows.append(row[:filled])
        check_size(len(rows), width := max(width, filled))
    with copy.open("w", encoding="utf-8", newline="") as out:
        csv.writer(out, lineterminator="\n").writerows(
            [*row, *[None] * (width - len(row))] for row in rows
        )
    return len(rows)
