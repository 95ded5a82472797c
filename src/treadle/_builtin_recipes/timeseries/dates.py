"""Parsing dates that are written as text, with one order of day, month and year for a whole column."""

import re
import warnings
from collections.abc import Sequence
from datetime import date, datetime
from typing import Literal, NamedTuple

DateOrder = Literal["dmy", "mdy", "ymd"]

_MARK = r" ?[./-] ?"
_START = r"(?<![\d:])"
# Those with a long year come first, so that a time of day such as 08.30.00 is not taken for the date.
_NUMERIC_DATES = [
    re.compile(rf"{_START}(\d{{4}})({_MARK})(\d\d?){_MARK}(\d\d?)(?!\d)"),
    re.compile(rf"{_START}(\d\d?)({_MARK})(\d\d?)(?:{_MARK}|,? )(\d{{4}})(?!\d)"),
    re.compile(rf"{_START}(\d\d?)( )(\d\d?) (\d{{4}})(?!\d)"),
    re.compile(rf"{_START}(\d{{4}})( )(\d\d?) (\d\d?)(?![\d:])"),
    re.compile(rf"{_START}(\d\d?)({_MARK})(\d\d?){_MARK}(\d\d)(?!\d)"),
    re.compile(rf"{_START}(\d\d?)( )(\d\d?) (\d\d)(?![\d:])"),
]
_MONTH_NAME = re.compile("jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec", re.IGNORECASE)
_ONE_READING = re.compile(r"\d{4}|\d\d?[./-]\d{4}$")  # 20240105T0830, 2024-01 or 01/2024
_WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_WEEKDAY = re.compile(rf"\(?\b({'|'.join(_WEEKDAYS)})[a-z]*[.,)]*", re.IGNORECASE)
_FIRST_SHORT_YEAR = 1969  # as in strptime, 69 is 1969 and 68 is 2068

_ZONE_HOURS = {"WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "AEST": 10, "AEDT": 11}
_ZONE_HOURS |= {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_ZONE_SECONDS = {name: hours * 3600 for name, hours in _ZONE_HOURS.items()}


class NumericDate(NamedTuple):
    """A date of three numbers, such as `04/01/2024`, whose meaning may depend on the order."""

    numbers: tuple[str, str, str]
    separator: str
    rest: str
    """The text around it, such as a weekday and a time of day."""

    def read(self, order: DateOrder) -> date | None:
        """Return the date in this order, or `None` if there is no such day. A long first number is always the year."""
        if order == "ymd" or len(self.numbers[0]) == 4:
            year, month, day = self.numbers
        elif order == "dmy":
            day, month, year = self.numbers
        else:
            month, day, year = self.numbers
        try:
            return date(_full_year(year), int(month), int(day))
        except ValueError:
            return None


def find_numeric_date(text: str) -> NumericDate | None:
    """Return the date of three numbers that stands anywhere in the text, unless the text names a month."""
    if _MONTH_NAME.search(text):
        return None
    text = " ".join(text.split())
    for pattern in _NUMERIC_DATES:
        if match := pattern.search(text):
            after = text[match.end() :].lstrip("T.:")
            return NumericDate((match[1], match[3], match[4]), match[2].strip(), f"{text[: match.start()]} {after}")
    return None


def possible_orders(dates: Sequence[NumericDate]) -> list[DateOrder]:
    """Return the orders that a column's dates leave open, of which no two give the same days.

    If no order fits them all, return the one that fits most.
    """
    orders: list[DateOrder] = ["dmy", "mdy", "ymd"]
    readings = {order: [numeric.read(order) for numeric in dates] for order in orders}
    valid: dict[DateOrder, list[date]] = {}
    for order, days in readings.items():
        if all(days) and days not in valid.values():
            valid[order] = list(filter(None, days))
    if not valid:
        return [min(orders, key=lambda order: readings[order].count(None))]

    on_weekdays = {order: days for order, days in valid.items() if _match_weekdays(dates, days)}
    valid = on_weekdays or valid
    separators = {numeric.separator for numeric in dates if len(numeric.numbers[0]) < 4}
    if "ymd" in valid and len(valid) > 1 and separators <= {"/", "."}:
        # With these marks the year is usually last. Dates that lie closer together with the year first cast doubt.
        spans = {order: max(days) - min(days) for order, days in valid.items()}
        if spans.pop("ymd") >= min(spans.values()):
            del valid["ymd"]
    if "dmy" in valid and separators == {"."}:  # with dots the month never comes first
        valid.pop("mdy", None)
    return list(valid)


def parse_datetime(text: str, order: DateOrder) -> datetime:
    """Return the date with its time of day and its zone, if it has them. Raise `ValueError` if it is no date."""
    from dateutil import parser

    # The parser would choose an order for each text by itself, so it gets none that has several readings.
    if numeric := find_numeric_date(text):
        day = numeric.read(order)
        if day is None:
            raise ValueError(text)
        text = f"{day.isoformat()} {_WEEKDAY.sub('', numeric.rest)}"
    elif not (_MONTH_NAME.search(text) or _ONE_READING.match(text)):
        raise ValueError(text)
    text = re.sub(r"(UTC|GMT)(?=[+-]\d)", "", text)  # the parser reads UTC+2 as two hours behind
    with warnings.catch_warnings(action="ignore"):
        first, second = (
            parser.parse(text, default=datetime(year, 1, 1), tzinfos=_ZONE_SECONDS, yearfirst=order == "ymd")
            for year in (1972, 1976)
        )
    if first != second:  # it has no year
        raise ValueError(text)
    return first


def _full_year(digits: str) -> int:
    if len(digits) == 1:
        raise ValueError(digits)
    if len(digits) == 2:
        return _FIRST_SHORT_YEAR + (int(digits) - _FIRST_SHORT_YEAR) % 100
    return int(digits)


def _match_weekdays(dates: Sequence[NumericDate], days: Sequence[date]) -> bool:
    """Return whether each day falls on the weekday that its text names, if it names one."""
    for numeric, day in zip(dates, days, strict=True):
        weekday = _WEEKDAY.search(numeric.rest)
        if weekday and _WEEKDAYS[day.weekday()] != weekday[1].lower():
            return False
    return True
