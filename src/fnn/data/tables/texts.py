"""The different texts of one column. Whatever is asked of a cell is worked out once for each."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fnn.data.tables.cells import Cells

# In lower case. "None" may be a category, but then a missing cell is one too.
MISSING = (
    *("", "?", "-", "--", ".", "\\n"),
    *("na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none"),
)
_SAMPLE = 20_000
_CURRENCY = "[$€£¥₹]"
_SIGNED = rf"[+-]?\s*(?:{_CURRENCY}\s*[+-]?)?([\d.,][\d.,' ]*?)([eE][+-]?\d+)?\s*(?:{_CURRENCY}|%)?"


def spellings_of(missing: Sequence[str]) -> list[str]:
    """The user's words for a missing cell, in lower case. Among fractions, -999 is -999.0."""
    words = [word.strip().lower() for word in missing]
    zeros = [mark + "0" * count for mark in ".," for count in range(1, 7)]
    return [*words, *(word + end for word in words if word[-1:].isdigit() for end in zeros)]


class Texts:
    """`table` has a row for each text, with these columns.

    `id` numbers them, `count` counts their cells, and `first` is the record of the first. `text` is
    the `trimmed` cell, or NULL if that is missing. `digits` are those of what looks like a number,
    and in `signed`, an accountant's (5) is -5 and $- is $0.
    """

    def __init__(self, cells: Cells, index: int, missing: Sequence[str], step: int = 1) -> None:
        self._step = step
        self.cells, self.index, self.name = cells, index, cells.header[index]
        self._missing = [*MISSING, *spellings_of(missing)]
        self._own_missing = missing

    def sample(self) -> "Texts":
        """Of a long column, evenly spaced cells. Only `count` takes them for the whole."""
        step = len(self.cells.records) // _SAMPLE | 1
        return self if step == 1 else Texts(self.cells, self.index, self._own_missing, step)

    @property
    def cast(self) -> NDArray[Any]:
        return self.cells.cast([self.index])[0]

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether each cell is missing, or a number as programs write it. It needs no `table`."""
        if self._own_missing or np.isinf(self.cast).any() or np.isnan(self.cast).all():
            return False
        if not (gaps := np.isnan(self.cast).sum()):
            return True
        cell = f"coalesce(c{self.index}, '')"
        is_missing = f"if(strlen({cell}) < 9, list_contains(?, lower(trim({cell}))), false)"
        (missing,) = self.cells.first(
            f"SELECT count(*) FROM cells WHERE {is_missing}", self._missing
        )
        return bool(gaps == missing)

    @functools.cached_property
    def table(self) -> str:
        name, column = f"texts{self.index}_{self._step}", f"coalesce(c{self.index}, '')"
        self.cells.database.execute(
            f"""CREATE TABLE {name} AS
            SELECT row_number() OVER (ORDER BY first) - 1 AS id, raw, trimmed, count, first,
                if(list_contains($1, lower(trimmed)), NULL, trimmed) AS text,
                regexp_extract(signed, $2, ['digits', 'exponent']) AS parts,
                if(text IS NULL, NULL, nullif(parts['digits'], '')) AS digits, signed
            FROM (
                SELECT raw, count, first, nfc_normalize(trim(raw)) AS trimmed,
                    trimmed.replace('−', '-').replace('’', '''')
                        .replace('\u00a0', ' ').replace('\u202f', ' ') AS plain,
                    plain.regexp_replace('^({_CURRENCY}?)\\s*\\((.*)\\)$', '-\\1\\2')
                        .regexp_replace('^({_CURRENCY})\\s*-$', '\\10') AS signed
                FROM (SELECT {column} AS raw, count(*) AS count, min(n) AS first FROM cells
                    WHERE n % {self._step} = 0 GROUP BY 1)
            ) ORDER BY id""",
            [self._missing, f"^{_SIGNED}$"],
        )
        return name

    @functools.cached_property
    def ids(self) -> NDArray[Any]:
        """For each record, that of its text."""
        joined = f"cells JOIN {self.table} ON coalesce(c{self.index}, '') = raw"
        records, ids = self.cells.arrays(f"SELECT n, id::INT FROM {joined}")
        ordered = np.empty_like(ids)
        ordered[np.searchsorted(self.cells.records, records)] = ids
        return ordered

    def each(self, number: str, *parameters: Any) -> NDArray[Any]:
        """For each record, the value of an expression on its text, with NaN for NULL."""
        query = f"SELECT coalesce(({number})::DOUBLE, 'nan') FROM {self.table} ORDER BY id"
        values: NDArray[Any] = self.cells.arrays(query, *parameters)[0][self.ids]
        return values

    def count(self, condition: str = "true") -> tuple[int, int]:
        """The cells that are not missing and meet `condition`, and their different texts."""
        rows = f"{self.table} WHERE text IS NOT NULL AND ({condition})"
        cells, texts = self.cells.first(f"SELECT coalesce(sum(count), 0), count(*) FROM {rows}")
        return cells, texts

    def place(self, condition: str) -> str | None:
        """Where the first cell is that meets `condition`, and what it has, for a message."""
        found = self.cells.first(
            f"SELECT first, raw FROM {self.table} WHERE {condition} ORDER BY id"
        )
        if found is None:
            return None
        content = f"has {found[1]!r:.80}" if found[1].strip() else "is empty"
        return f"row {self.cells.rows(found[0])}, column {self.name!r} {content}"
