"""Dates and times, as days since 1970."""

import warnings
from collections.abc import Iterable

from fnn.data.tables.texts import Texts

_TIMES = "%H:%M", "%H:%M:%S", "%I:%M %p", "%I:%M:%S %p"
_NAMED = "%d {m} {y}", "%d-{m}-{y}", "{m} %d, {y}", "{m} %d {y}"
# The short year comes first, since %Y would take 24 for the year 24.
_PLAIN = [form.format(m=m, y=y) for form in _NAMED for m in ("%b", "%B") for y in ("%y", "%Y")]
_PLAIN += ["%b %Y", "%B %Y"]
_MAY_BE = r"regexp_matches(text, '^(\d{1,4}[-/.: ]\w|[A-Za-z]{3,9} \d)')"
_YEAR_FIRST = r"regexp_matches(text, '^\d{4}[-/]\d\d?[-/]\d')"
_HAS_ORDER = r"regexp_matches(text, '^\d\d?[-/]\d\d?[-/]')"
_YEAR_1000, _YEAR_2040 = -354_285, 25_567  # in days


def _parsed(dates: Iterable[str]) -> str:
    forms = [form for date in dates for form in (date, *(f"{date} {time}" for time in _TIMES))]
    return f"try_strptime(text, {forms})"


def days(day_first: bool | None) -> str:
    """An expression on a text, which is NULL unless that is a date or a time of day.

    Between points, the day comes first unless told otherwise. 24-01-15 has too many readings.
    """
    dotted = ["%d.%m.%y", "%d.%m.%Y", "%m.%d.%y", "%m.%d.%Y"]
    first, second = ("%d", "%m") if day_first else ("%m", "%d")
    moments = (
        # The cast knows time zones and fractions of a second, but ignores AM and PM.
        f"if({_YEAR_FIRST} AND text NOT ILIKE '%m', TRY_CAST(text AS TIMESTAMP), NULL)",
        f"if({_YEAR_FIRST}, {_parsed(['%Y-%m-%d', '%Y/%m/%d'])}, NULL)",
        r"if(regexp_full_match(text, '\d{4}-\d\d'), try_strptime(text, '%Y-%m'), NULL)",
        _parsed([f"{first}/{second}/%y", f"{first}/{second}/%Y", f"{first}-{second}-%Y"]),
        _parsed([*(dotted[2:] + dotted[:2] if day_first is False else dotted[:2]), *_PLAIN]),
        f"'1970-01-01'::DATE + try_strptime(text, {[*_TIMES]})::TIME",
    )
    found = f"epoch(coalesce({', '.join(moments)})) / 86400"
    return f"if({_MAY_BE}, nullif(greatest({found}, {_YEAR_1000}), {_YEAR_1000}), NULL)"


def warn_of_short_years(texts: Texts, day_first: bool | None) -> None:
    """55 is read as 2055, which for a date of birth is wrong."""
    is_short = r"NOT regexp_matches(text, '\d{4}')"
    if place := texts.place(f"if({is_short}, {days(day_first)} >= {_YEAR_2040}, false)"):
        warnings.warn(f"{place}, which is read as after 2039; write years in full", stacklevel=1)


def share_of_dates(texts: Texts) -> float:
    present = texts.count()[0]
    if texts.count(_MAY_BE)[0] <= present / 2:
        return 0
    return texts.count(f"coalesce({days(True)}, {days(False)}) IS NOT NULL")[0] / present


def order_of(texts: Texts, assumed: bool | None) -> bool | None:
    """Whether the day comes first in 01/02/2024: as `assumed`, or else as most other dates show."""
    if assumed is not None or not texts.count(_HAS_ORDER)[0]:
        return assumed
    by_day, by_month = days(True), days(False)
    only_day, only_month = (
        texts.count(f"{_HAS_ORDER} AND {a} IS NOT NULL AND {b} IS NULL")[0]
        for a, b in ((by_day, by_month), (by_month, by_day))
    )
    if only_day or only_month:
        return only_day > only_month
    if place := texts.place(f"{_HAS_ORDER} AND {by_day} != {by_month}"):
        raise ValueError(
            f"{place}, in which the day or the month may come first; say which (in a config, with "
            "data.day_first)"
        )
    return assumed
