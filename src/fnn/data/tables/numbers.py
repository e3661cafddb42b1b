"""Numbers as people write them: with either decimal mark, thousands, currencies and percent."""

import warnings
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fnn.data.tables.texts import Texts

Mark: TypeAlias = Literal[".", ","]

_LARGEST = float(np.finfo(np.float32).max)
_NAMES = {".": "point", ",": "comma"}
_OTHER: dict[Mark, Mark] = {".": ",", ",": "."}
_UNIT = "regexp_extract(text, '[$€£¥₹%]')"
_SAY_SO = "say which mark is decimal (in a config, with data.decimal)"


def _fits(digits: str, mark: Mark) -> str:
    """Whether `digits` are a number with this decimal mark. India also groups in twos."""
    group = f"[{_OTHER[mark]} '']"
    whole = rf"\d+|[1-9]\d{{0,2}}({group}\d{{3}})+|[1-9]\d?({group}\d\d)+{group}\d{{3}}"
    return rf"coalesce(regexp_full_match({digits}, '({whole})([{mark}]\d*)?|[{mark}]\d+'), false)"


IS_NUMBER = f"({_fits('digits', '.')} OR {_fits('digits', ',')})"


def decimal_mark(columns: Sequence[Texts], assumed: Mark | None) -> Mark | None:
    """1,234 can be read in two ways. Any number of the table that cannot settles it.

    Without such a number, the mark is the `assumed` one, or the one that goes with the delimiter.
    It is None if no number has a mark.
    """
    point, comma = (_first(columns, mark, settling=True) for mark in _OTHER)
    if point and comma:
        raise ValueError(f"{_place(comma)}, with a decimal comma, but {_place(point)}")
    if point:
        return "."
    pointed, with_comma = (_first(columns, mark, settling=False) for mark in _OTHER)
    delimiter = columns[0].cells.delimiter if columns else None
    # Where numbers have a type, or commas separate cells, a point does not mark thousands.
    if pointed and (delimiter is None or (delimiter == "," and assumed != ",")):
        if comma:
            raise ValueError(f"{_place(comma)}, with a decimal comma, but {_place(pointed)}")
        return "."
    if comma or assumed:
        return "," if comma else assumed
    if pointed and (with_comma or delimiter == ";"):
        raise _ambiguity(pointed, ".")
    if not with_comma:
        return _doubtfully(columns, ".") if pointed else None
    if delimiter in (",", None) or any(_is_in_dollars(texts) for texts in columns):
        return "."
    if delimiter == ";":
        return _doubtfully(columns, ",")
    raise _ambiguity(with_comma, ",")


def values(texts: Texts, mark: Mark | None) -> NDArray[Any]:
    """Each cell in float64, with NaN for one that is missing."""
    mark = mark or "."
    if texts.is_plain and (mark == "." or not _first([texts], ".", settling=False)):
        found = texts.cast
    else:
        _check_units(texts)
        digits = f"replace(translate(digits, '{_OTHER[mark]} ''', ''), ',', '.')"
        sign = r"if(regexp_matches(signed, '^[^\d.,]*-'), -1, 1)"
        size = f"TRY_CAST({digits} || parts.exponent AS DOUBLE)"
        found = texts.each(f"{sign} * {size} / if(ends_with(signed, '%'), 100, 1)")
    if (large := abs(found) > _LARGEST).any():
        place = texts.place(f"id = {texts.ids[large.argmax()]}")
        raise ValueError(f"{place}, which is too large for float32")
    return found


def unit_of(texts: Texts) -> str | None:
    """The currency or the percent sign that most cells with one have."""
    if texts.is_plain:
        return None
    unit: str | None = texts.cells.first(
        f"SELECT mode({_UNIT}) FROM {texts.table} WHERE {_UNIT} != ''"
    )[0]
    return unit


def _check_units(texts: Texts) -> None:
    """A bare number goes with any currency, but 5 among percentages could be 5% or 500%."""
    usual = unit_of(texts)
    bare = "true" if usual != "%" else "NOT regexp_matches(digits, '[1-9]')"
    if usual and (place := texts.place(f"{_UNIT} != '{usual}' AND NOT ({_UNIT} = '' AND {bare})")):
        raise ValueError(f"{place}, while other cells are in {usual}")


def _first(columns: Sequence[Texts], mark: Mark, *, settling: bool) -> tuple[Texts, str] | None:
    """A column and a condition that finds a number in it.

    If `settling`, that number can only be read with `mark` as decimal. Otherwise it has `mark`, and
    can be read in both ways.
    """

    def condition(digits: str) -> str:
        own, other = _fits(digits, mark), _fits(digits, _OTHER[mark])
        if settling:
            return f"{own} AND NOT {other}"
        return f"{own} AND {other} AND contains({digits}, '{mark}')"

    for texts in columns:
        if not texts.is_plain:
            query = f"SELECT 1 FROM {texts.table} WHERE {condition('digits')}"
        elif mark == ".":
            cell = f"c{texts.index}"
            digits = rf"regexp_extract({cell}, '[\d.]+')"
            query = (
                f"SELECT 1 FROM cells WHERE if(contains({cell}, '.'), {condition(digits)}, false)"
            )
        else:
            continue
        if texts.cells.first(query):
            return texts, condition("digits")
    return None


def _place(found: tuple[Texts, str]) -> str | None:
    return found[0].place(found[1])


def _ambiguity(found: tuple[Texts, str], mark: Mark) -> ValueError:
    return ValueError(
        f"{_place(found)}, whose {_NAMES[mark]} may be decimal or mark thousands; {_SAY_SO}"
    )


def _is_in_dollars(texts: Texts) -> bool:
    return not texts.is_plain and bool(texts.count(r"regexp_matches(text, '[$£].*\d,')")[0])


def _doubtfully(columns: Sequence[Texts], mark: Mark) -> Mark:
    """906 beside 1.953, or 1,250 €, looks like thousands, although the delimiter says otherwise."""
    for texts in columns:
        marked = _first([texts], mark, settling=False)
        if marked and (unit_of(texts) or texts.count(r"regexp_full_match(digits, '\d\d+')")[0]):
            warnings.warn(
                f"{_place(marked)}, whose {_NAMES[mark]} is read as decimal. If it marks "
                f"thousands, {_SAY_SO}.",
                stacklevel=1,
            )
            break
    return mark
