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


@dataclasses.dataclass
class Cells:
    """The table `cells` of `database` has `n`, which numbers its records from 1, and `c0`, `c1`...

    `delimiter` is None unless the file is text. `number_rows` gives the row of each record, as a
    spreadsheet would show it.
    """

    database: Any
    header: list[str]
    delimiter: str | None
    number_rows: Callable[[], Sequence[int]]

    def __post_init__(self) -> None:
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
        """Each cell that is a number as programs write them, and NaN for the others."""
        if new := [i for i in columns if i not in self._casts]:
            # DuckDB would read 1_000 as a number.
            casts = (f"if(contains(c{i}, '_'), NULL, TRY_CAST(c{i} AS DOUBLE))" for i in new)
            listed = ", ".join(f"coalesce({cast}, 'nan') AS n{i}" for i, cast in enumerate(casts))
            self._casts.update(zip(new, self.arrays(f"SELECT {listed} FROM cells"), strict=True))
        return [self._casts[i] for i in columns]

    def drop(self, condition: str, *parameters: Any) -> NDArray[Any]:
        """Delete the records for which `condition` holds, and return their numbers."""
        (dropped,) = self.arrays(f"DELETE FROM cells WHERE {condition} RETURNING n", *parameters)
        if dropped.size:
            kept = ~np.isin(self.records, dropped)
            self.records = self.records[kept]
            self._casts = {i: values[kept] for i, values in self._casts.items()}
        return np.sort(dropped)

    def find(self, names: Sequence[str]) -> list[int]:
        """The position of each column. Letter case counts only where two names differ in no more."""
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
