"""The cells of a table as text, in DuckDB."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fnn.core.errors import suggestion
from fnn.data.dataset import folded

MAX_BYTES = 2**31
MAX_CELLS = 2**28
MAX_COLUMNS = 2**12

_GLANCE = 1000  # cells


@dataclasses.dataclass
class Cells:
    """The view `cells` of `database` has `n`, which numbers its records from 1, and `c0`, `c1`...

    It shows the table `stored`, whose first row stands for the header.

    `delimiter` is None unless the file is text. `number_rows` gives the row of each record, as a
    spreadsheet would show it.
    """

    database: Any
    header: list[str]
    delimiter: str | None
    number_rows: Callable[[], Sequence[int]]

    def __post_init__(self) -> None:
        self.database.execute("CREATE VIEW cells AS SELECT rowid AS n, * FROM stored WHERE n > 0")
        self.records: NDArray[Any] = self.arrays("SELECT n FROM cells")[0]
        self._casts: dict[int, NDArray[Any]] = {}

    @functools.cached_property
    def _rows(self) -> NDArray[Any]:
        return np.asarray(self.number_rows())

    def rows(self, records: Any) -> Any:
        return self._rows[records - 1]

    def first(self, query: str, *parameters: Any) -> Any:
        return self.database.execute(f"{query} LIMIT 1", parameters).fetchone()

    def arrays(self, query: str, *parameters: Any) -> list[NDArray[Any]]:
        return [*self.database.execute(query, parameters).fetchnumpy().values()]

    def cast(self, columns: Sequence[int]) -> list[NDArray[Any]]:
        """The cells that are numbers as programs write them, or NaN. Text columns are all NaN."""
        for i in {*columns} - self._casts.keys():
            self._casts[i] = np.full(len(self.records), np.nan)
            # A cast that fails is slow, and `Texts` finds whatever numbers this passes over.
            start = f"(SELECT c{i} FROM cells WHERE c{i} IS NOT NULL LIMIT {_GLANCE})"
            if self.first(f"SELECT 1 FROM {start} WHERE {as_number(i)} IS NOT NULL"):
                (self._casts[i],) = self.arrays(
                    f"SELECT coalesce({as_number(i)}, 'nan') FROM cells"
                )
        return [self._casts[i] for i in columns]

    def drop(self, condition: str, *parameters: Any) -> NDArray[Any]:
        """Delete the records for which `condition` holds, and return their numbers."""
        (dropped,) = self.arrays(f"SELECT n FROM cells WHERE {condition}", *parameters)
        if dropped.size:
            self.database.execute(
                f"DELETE FROM stored WHERE rowid IN (SELECT n FROM cells WHERE {condition})",
                parameters,
            )
            kept = ~np.isin(self.records, dropped)
            self.records = self.records[kept]
            self._casts = {i: values[kept] for i, values in self._casts.items()}
        return np.sort(dropped)

    def find(self, names: Sequence[str]) -> list[int]:
        """The position of each column. Letter case counts where two names differ in no more."""
        places: dict[str, list[int]] = {}
        for i, name in enumerate(self.header):
            places.setdefault(key_of(name), []).append(i)
        if missing := [name for name in names if key_of(name) not in places]:
            listed = ", ".join(f"{name!r:.40}" for name in self.header[:12])
            hint = suggestion(missing[0], [name[:80] for name in self.header])
            if "," in missing[0]:
                hint = ' Give several names as a list, ["a", "b"].'
            raise ValueError(
                f"its header lacks {', '.join(map(repr, missing[:20]))}."
                + (hint or f" It has {listed}{', ...' * (len(self.header) > 12)}.")
            )
        found = []
        for name in map(str.strip, names):
            alike = places[key_of(name)]
            if len(exact := [i for i in alike if self.header[i] == name] or alike) > 1:
                raise ValueError(f"its header has the column {name!r} twice")
            found += exact
        return found


def as_number(column: int) -> str:
    """DuckDB would read 1_000 as a number."""
    return f"if(contains(c{column}, '_'), NULL, TRY_CAST(c{column} AS DOUBLE))"


def key_of(name: str) -> str:
    """What two spellings of a column's name share. A spreadsheet may have wrapped it."""
    return re.sub(r"\s+", " ", folded(name)).strip()


def check_size(rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise ValueError(
            f"a table may have at most {MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells; "
            "use a .npy file for more"
        )


def check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise ValueError(f"a table may have at most {MAX_BYTES:,} bytes, once it is unpacked")
