"""Dates and times, as days since 1970."""

from collections.abc import Iterable

from fnn.data.tables.texts import Texts

_TIMES = "%H:%M", "%H:%M:%S", "%I:%M %p", "%I:%M:%S %p"
_NAMED = "%d {m} {y}", "%d-{m}-{y}", "{m} %d, {y}", "{m} %d {y}"
# The short year comes first, since %Y would take 24 for the year 24.
_YEARS = "%y", "%Y"
_PLAIN = [form.format(m=m, y=y) for form in _NAMED for m in ("%b", "%B") for y in _YEARS]
_PLAIN += ["%d.%m.%y", "%d.%m.%Y", "%b %Y", "%B %Y"]
_MAY_BE = r"regexp_matches(text, '^(\d{1,4}[-/.: ]\w|[A-Za-z]{3,9} \d)')"


def _parsed(dates: Iterable[str]) -> str:
    forms = [form for date in dates for form in (date, *(f"{date} {time}" for time in _TIMES))]
    return f"try_strptime(text, {forms})"


def days(day_first: bool) -> str:
    """An expression on a text, which is NULL unless that is a date or a time of day."""
    order = ("%d", "%m") if day_first else ("%m", "%d")
    moments = (
        r"if(regexp_matches(text, '^\d{4}[-/]\d\d?[-/]\d'), TRY_CAST(text AS TIMESTAMP), NULL)",
        r"if(regexp_full_match(text, '\d{4}-\d\d'), try_strptime(text, '%Y-%m'), NULL)",
        _parsed(mark.join([*order, year]) for mark in "/-" for year in _YEARS),
        _parsed(_PLAIN),
        f"'1970-01-01'::DATE + try_strptime(text, {[*_TIMES]})::TIME",
    )
    return f"if({_MAY_BE}, epoch(coalesce({', '.join(moments)})) / 86400, NULL)"


def share_of_dates(texts: Texts) -> float:
    present = texts.count()[0]
    if texts.count(_MAY_BE)[0] <= present / 2:
        return 0
    return texts.count(f"coalesce({days(True)}, {days(False)}) IS NOT NULL")[0] / present


def order_of(texts: Texts, assumed: bool | None) -> bool | None:
    """Whether the day comes first in 01/02/2024, or None if the column has no such date."""
    if not texts.count(r"regexp_matches(text, '^\d\d?[-/]\d\d?[-/]')")[0]:
        return assumed
    by_day, by_month = days(True), days(False)
    only_day, only_month = (
        texts.count(f"{a} IS NOT NULL AND {b} IS NULL")[0]
        for a, b in ((by_day, by_month), (by_month, by_day))
    )
    if only_day or only_month:
        return only_day > only_month
    if assumed is None and (place := texts.place(f"{by_day} != {by_month}")):
        raise ValueError(
            f"{place}, in which the day or the month may come first; say which (in a config, with "
            "data.day_first)"
        )
    return assumed
