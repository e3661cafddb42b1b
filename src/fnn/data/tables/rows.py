"""Rows that are no examples, and columns that only number the rows."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fnn.data.tables.cells import Cells

# Fewer rows than this can add up, or count up, by chance.
_LEAST_SUMMED, _LEAST_NUMBERED = 4, 20
_TOTAL = re.compile(
    r"((grand|sub) ?)?totals?|sum|summe|gesamt|average|mean|median|(min|max)(imum)?", re.IGNORECASE
)
_IDENTIFIER = re.compile(
    r"((.*[\W_])?(id|index|idx|key|serial|nr|no|num|number)|row ?_?(names?|id|num|number)?|obs|case"
    r"|#|unnamed: \d+)\.?",
    re.IGNORECASE,
)


def drop_totals(cells: Cells, features: Sequence[int], target: int) -> list[int]:
    """Delete the last records while they say that they are totals, or are the columns' sums."""
    dropped = []
    while len(cells.records) > _LEAST_SUMMED:
        last = cells.first("SELECT * EXCLUDE n FROM cells WHERE n = ?", int(cells.records[-1]))
        texts = [(text or "").strip() for text in last]
        if not (_says_total(cells, texts, target) or _adds_up(cells, texts, [*features, target])):
            break
        dropped += [*cells.drop("n = ?", int(cells.records[-1]))]
    return sorted(dropped)


def drop_headers(cells: Cells, columns: Sequence[int]) -> NDArray[Any]:
    """Delete the records that repeat the header, as where files were joined."""
    same = " AND ".join(f"c{i} = ?" for i in columns[-3:])
    return cells.drop(same, *(cells.header[i] for i in columns[-3:]))


def _says_total(cells: Cells, last: Sequence[str], target: int) -> bool:
    """A class may be called "average"."""
    index, text = next(((i, text) for i, text in enumerate(last) if text), (0, ""))
    if not _TOTAL.fullmatch(text.strip(" :")) or (index == target and "total" not in text.lower()):
        return False
    return bool(cells.first(f"SELECT count(*) FROM cells WHERE trim(c{index}) = ?", text)[0] == 1)


def _adds_up(cells: Cells, last: Sequence[str], columns: Sequence[int]) -> bool:
    """Most numbers must. A single one does by chance, unless other cells are empty."""
    filled = [x for x in cells.cast(columns) if np.isfinite(x[-1])]
    for i in (i for i in columns if re.fullmatch(r"[$£]?\d+(,\d{3})+(\.\d*)?|[$£][\d.]+", last[i])):
        bare = f"TRY_CAST(c{i}.replace(',', '').replace('$', '').replace('£', '') AS DOUBLE)"
        filled += cells.arrays(f"SELECT coalesce({bare}, 'nan') FROM cells")
    sums = sum(
        abs(x[-1]) > np.nanmax(abs(x[:-1]), initial=0) > 0
        and np.isclose(np.nansum(x[:-1]), x[-1], rtol=1e-4)
        for x in filled
    )
    return bool(2 * sums > len(filled) and (sums > 1 or not all(last)))


def is_named_as_id(name: str) -> bool:
    return bool(_IDENTIFIER.fullmatch(name) or re.search(r"[a-z](Id|ID)$", name))


def numbers_the_rows(name: str, values: NDArray[Any]) -> bool:
    """Whole numbers that all differ, and either count up from about 1 or are named as an id is."""
    is_named = is_named_as_id(name)
    count, low = len(values), values.min()
    is_dense = count >= _LEAST_NUMBERED and 0 <= low <= 4 and values.max() <= 2 * count
    if not (is_dense or (is_named and count > _LEAST_SUMMED)) or (values % 1).any():
        return False
    return len(np.unique(values)) >= (0.95 if is_named else 1) * count
