"""Telling what kind each column is, and learning its encoding from the training rows."""

import dataclasses
import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fnn.data.dataset import FEW
from fnn.data.tables import coding, dates, numbers, rows
from fnn.data.tables.encoder import CYCLES, Column, Kind
from fnn.data.tables.texts import Texts

MAX_CATEGORIES = 100
# Up to this share of words among numbers or dates are mistakes. More make the column one of text.
_STRAY_SHARE = 0.05


def kind_of(texts: Texts) -> Kind | None:
    """None stands for a column without any value."""
    if texts.is_plain:
        return "number"
    present, different = texts.count()
    if not present:
        return None
    strays, words = texts.count(f"NOT {numbers.IS_NUMBER}")
    if strays <= present / 2 and not (strays and rows.is_named_as_id(texts.name)):
        few = strays <= max(2, _STRAY_SHARE * present)
        # Such as many measurements and "unknown", but not 2, 3, 4 and "5 or more".
        measured = different > FEW or texts.count(r"regexp_matches(digits, '[.,]\d*[1-9]')")[0]
        if few or (measured and words <= 3):
            return "number"
    for yes, no in (coding.YES, coding.NO), (coding.TRUE, coding.FALSE):
        counts = [texts.count(f"lower(text) IN {side}")[0] for side in (yes, no)]
        if all(counts) and sum(counts) == present:
            return "boolean"
    return "date" if dates.share_of_dates(texts) >= 1 - _STRAY_SHARE else "category"


def is_free_text(texts: Texts) -> bool:
    """Or an identifier: either way, its values hardly repeat."""
    if texts.is_plain or kind_of(sample := texts.sample()) != "category":
        return False
    present, different = sample.count()
    return different == present or different > max(FEW, present / 2)


def categories_of(texts: Texts, training: NDArray[Any] | slice) -> tuple[str, ...]:
    """The most frequent. Of many, one that occurs once is no more than an identifier.

    Male and male are one category. Codes of one or two letters, such as Aa and aa, stay apart.
    """
    counts, spelt = np.bincount(texts.ids[training]), coding.CATEGORY
    texts.cells.database.register("counts", {"id": np.arange(len(counts)), "seen": counts})
    frequent, seen = texts.cells.arrays(
        f"SELECT first({spelt} ORDER BY seen DESC, id) AS category, sum(seen)::BIGINT AS total "
        f"FROM {texts.table} JOIN counts USING (id) WHERE text IS NOT NULL AND seen > 0 "
        f"GROUP BY if(length(text) > 2, lower({spelt}), {spelt}) "
        f"ORDER BY total DESC, category LIMIT {MAX_CATEGORIES}"
    )
    repeated = frequent[seen > 1]
    return tuple(sorted(repeated if len(frequent) > FEW and repeated.size else frequent))


def measured(column: Column, values: NDArray[Any]) -> Column:
    """`column` with what the codes of its training rows tell."""
    known = values[~np.isnan(values)]  # a copy, which the median may reorder
    column = dataclasses.replace(column, gaps=len(known) < len(values))
    if column.kind == "category":
        return column
    known = known if known.size else np.zeros(1)
    low, high = float(known.min()), float(known.max())
    column = dataclasses.replace(
        column, fill=float(np.median(known, overwrite_input=True)), span=(low, high)
    )
    if column.kind == "number" and 0 < high - low < max(-low, high) / 2**16:
        warnings.warn(
            f"the column {column.name!r} varies so little for its size that float32 loses most of "
            "it; subtract an offset, as from a timestamp",
            stacklevel=1,
        )
    if column.kind != "date":
        return column
    cycles: list[Any] = [name for name in ("year", "week") if high - low >= CYCLES[name]]
    cycles += ["day"] * bool((known % 1).any())
    return dataclasses.replace(column, cycles=tuple(cycles))
