"""The cells of a CSV, TSV or Parquet file, as text in a DuckDB table."""

import contextlib
import dataclasses
import glob
import itertools
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fnn.core.errors import Error, FileError
from fnn.files import PathLike, local

MAX_BYTES = 2**31
MAX_CELLS = 2**28
MAX_COLUMNS = 2**12

NUMBER = r"\s*[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?\s*"

_TITLE_LINES = 50
_MAX_LINE = 2**20
_SEPARATOR = "[,;\t|]"
_END = "<end of table>"
_BLANK = re.compile(r"[\s,;|]*")
_DIALECT = """header = false, quote = '"', escape = '"', comment = '', skip = 0"""


@dataclasses.dataclass(frozen=True)
class Cells:
    """The table `cells` of `database` has `line`, a spreadsheet's row number, and `c0`, `c1`..."""

    database: Any
    header: list[str]
    delimiter: str | None


@contextlib.contextmanager
def opened(path: PathLike, names: Sequence[str]) -> Iterator[Cells]:
    """`names` tell the header from a title above it. A ValueError inside names the file."""
    import duckdb

    file = local(path)
    try:
        with file.open("rb") as raw, tempfile.TemporaryDirectory() as scratch:
            if file.stat().st_size > MAX_BYTES:
                raise ValueError(f"a table may have at most {MAX_BYTES:,} bytes")
            settings: dict[str, Any] = {
                "autoload_known_extensions": False,
                "temp_directory": scratch,
            }
            with duckdb.connect(config=settings) as database:
                database.execute("SET enable_progress_bar = false")
                if (start := raw.read(4)) == b"PK\x03\x04":
                    raise ValueError("it is a workbook or an archive; save it as 'CSV UTF-8'")
                elif start == b"PAR1":
                    yield _parquet(database, file)
                else:
                    yield _text(database, file, names, Path(scratch, "table.csv"))
    except Error:
        raise
    except UnicodeError:
        raise FileError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'") from None
    except (OSError, ValueError, duckdb.Error) as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise FileError(f"cannot read {path}: {cause}") from error


def _parquet(database: Any, file: Path) -> Cells:
    table = database.read_parquet(glob.escape(str(file.absolute())), hive_partitioning=False)
    _check_size(len(table), len(table.columns))
    texts = [
        f"#{i + 1}{'::INT' if kind == 'BOOLEAN' else ''}::VARCHAR AS c{i}"
        for i, kind in enumerate(table.types)
    ]
    table.select(f"row_number() OVER () AS line, {', '.join(texts)}").create("cells")
    return Cells(database, [name.strip() for name in table.columns], None)


def _text(database: Any, file: Path, names: Sequence[str], copy: Path) -> Cells:
    """DuckDB works out the dialect from the header alone, where no bad row can mislead it."""
    with file.open(encoding="utf-8-sig") as source:
        head = list(itertools.islice(iter(lambda: source.readline(_MAX_LINE), ""), _TITLE_LINES))
        if not "".join(head).strip():
            raise ValueError("it is empty")
        if any(len(line) == _MAX_LINE for line in head):
            raise ValueError(f"a line may have at most {_MAX_LINE:,} characters")
        if "\0" in head[0]:
            raise UnicodeError
        above = max(range(len(head)), key=lambda i: _likeness(head[i], names))
        _check_size(0, len(re.findall(_SEPARATOR, head[above])))
        copy.write_text(head[above], encoding="utf-8")
        sniffed = f"SELECT Delimiter, len(Columns) FROM sniff_csv(?, {_DIALECT})"
        delimiter, width = database.execute(sniffed, [str(copy)]).fetchone()
        # A blank line becomes a row of empty cells, so that the rows keep their numbers.
        blank = delimiter * (width - 1) + "\n"
        with copy.open("w", encoding="utf-8", newline="\n") as out:
            for count, line in enumerate(itertools.chain(head[above:], source)):
                out.write(blank if _BLANK.fullmatch(line) else line.removesuffix("\n") + "\n")
                _check_size(count, width)
            out.write(_END + blank)  # an open quote would swallow the last rows without a word
    database.execute(
        f"CREATE TABLE cells AS SELECT row_number() OVER () + {above} AS line, * FROM read_csv(?, "
        f"{_DIALECT}, auto_detect = false, delim = ?, columns = ?, store_rejects = true, "
        "parallel = false, hive_partitioning = false)",
        [str(copy), delimiter, {f"c{i}": "VARCHAR" for i in range(width)}],
    )
    if bad := database.execute("SELECT line, error_type FROM reject_errors ORDER BY 1").fetchone():
        problem = {
            "TOO MANY COLUMNS": f"has more cells than the header's {width}",
            "MISSING COLUMNS": f"has fewer cells than the header's {width}",
            "UNQUOTED VALUE": "has a quote that is not closed",
        }.get(bad[1], "is too long or malformed")
        raise ValueError(f"row {bad[0] + above} {problem}")
    last, text = database.execute("SELECT max(line), arg_max_null(c0, line) FROM cells").fetchone()
    if text != _END:
        raise ValueError(f"row {(last or above) + 1} has a quote that is not closed")
    header = database.execute(
        f"SELECT * EXCLUDE line FROM cells WHERE line = {above + 1}"
    ).fetchone()
    database.execute(f"DELETE FROM cells WHERE line IN ({above + 1}, {last})")
    return Cells(database, [(name or "").strip() for name in header], delimiter)


def _likeness(line: str, names: Sequence[str]) -> tuple[int, int]:
    """How much `line` is like a header: the names in it, and then its cells that have words."""

    def cells(text: str) -> list[str]:
        return [cell.strip().strip('"').strip() for cell in re.split(_SEPARATOR, text.casefold())]

    found = {*cells(line)}
    return sum({*cells(name)} <= found for name in names), sum(map(_is_word, found))


def _is_word(cell: str) -> bool:
    return cell.islower() and not re.fullmatch(NUMBER, cell)


def _check_size(rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise ValueError(
            f"a table may have at most {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells; "
            "use a .npy file for more"
        )
