"""A column of times, whichever way it is written: numbers, durations, dates or Unix times."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from treadle._recipes.timeseries.cells import Cells
from treadle._recipes.timeseries.durations import SECONDS, parse_duration, unit_in_heading
from treadle._recipes.timeseries.settings import TimeseriesSettings
from treadle.errors import DataError, SettingError

_SLASHED = re.compile(r"(\d{1,2})[./-](\d{1,2})[./-](\d{4}|\d{2})(?!\d)")
_CLOCK = re.compile(r"(?:(-?\d{1,9}) days?,? \+?)?(-?)(\d{1,9}):(\d\d)(?::(\d\d(?:[.,]\d+)?))?")
_HALF_DAY = re.compile(r"(\d\d?)(:\d\d(?::\d\d)?) ?([ap])\.?m\.?", re.IGNORECASE)
_ZONE_HOURS = {"WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "AEST": 10, "AEDT": 11}
_ZONE_HOURS |= {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_ZONE_SECONDS = {name: hours * 3600 for name, hours in _ZONE_HOURS.items()}
_UNIX_SECONDS = (1e8, 1e10)  # from 1973 to 2286
_SPREADSHEET_1970 = 25_569
_SPREADSHEET_DATES = (32_874, 51_136)  # from 1990 to 2040

TimeKind = Literal["numbers", "clock", "durations", "dates"]
"""`clock` is `HH:MM`, also past 24 hours."""


class Times(NamedTuple):
    values: np.ndarray
    """NaN in a row that has none. Dates are days since 1970."""
    kind: TimeKind
    unit: str | None
    source: str
    """The table and the column, for messages."""
    is_local: bool = False
    """Whether they are dates whose time zone is unknown."""


def read_times(cells: Cells, name: str, settings: TimeseriesSettings, *, marked: bool = False) -> Times:
    """With `marked`, numbers that the setting `missing` names are no times."""
    source = f"{cells.table}, column {name}"
    values, is_text = cells.numbers(name, marked=marked)
    is_number = np.isfinite(values)
    if is_text.any() and is_number.any():
        rarer = is_text if is_text.sum() < is_number.sum() else is_number
        raise cells.refusal(int(rarer.argmax()), name, "is not a time of the same kind as the others")
    if is_text.any():
        return _from_text(cells, name, is_text, settings, source)
    if "hours" in cells.table.kinds(name):
        return Times(values, "durations", "h", source)
    low, high = np.fmin.reduce(values, initial=np.inf), np.fmax.reduce(values, initial=-np.inf)
    if "date" in name.casefold() and 10_000 < low <= high < 100_000:
        return _dates(values - _SPREADSHEET_1970, is_number, cells, name, settings, source)
    if "date" in name.casefold() and 18_000_000 < low <= high < 22_000_000:  # 20240105
        return _from_text(cells, name, is_number, settings, source)
    if settings.time_unit == "plain":
        return Times(values, "numbers", None, source)
    if _are_packed_dates(values[is_number]):
        return _from_text(cells, name, is_number, settings, source)
    unit = unit_of_numbers(name, settings)
    if unit is None and _SPREADSHEET_DATES[0] <= low <= high < _SPREADSHEET_DATES[1]:
        cause = "may be a spreadsheet's date. If so, put the word date in the heading. If not, give its time_unit="
        raise cells.refusal(int(is_number.argmax()), name, cause)
    for in_a_second in (1, 1e3, 1e6, 1e9):
        is_unix = (values >= _UNIX_SECONDS[0] * in_a_second) & (values < _UNIX_SECONDS[1] * in_a_second)
        if low <= high and is_unix[is_number].all():
            # Milliseconds since a device was started are as large as Unix seconds.
            scale = SECONDS["ms"] if unit == "ms" and in_a_second == 1 else 1 / in_a_second
            return Times(values * scale / SECONDS["d"], "dates", "d", source)
        if low <= 0 < high and (is_unix | ~(values > 0)).all() and values[is_unix].min() > high * 0.8:
            cause = "is among Unix times, but is none. If it marks a missing time, leave the cell empty"
            raise cells.refusal(int((values <= 0).argmax()), name, cause)
    return Times(values, "numbers", unit, source)


def unit_of_numbers(heading: str, settings: TimeseriesSettings) -> str | None:
    return None if settings.time_unit == "plain" else unit_in_heading(heading) or settings.time_unit


def read_date_and_clock(cells: Cells, date: str, clock: str, settings: TimeseriesSettings) -> Times:
    """The times of a table that has a column for each."""
    hours = read_times(cells, clock, settings)
    if hours.kind == "dates":  # it holds the date too
        return hours
    days = read_times(cells, date, settings.model_copy(update={"time_zone": None}))
    if days.kind != "dates" or hours.kind == "numbers":
        raise DataError(f"{cells.table} has both {date} and {clock}. Say which holds the times, with time=.")
    values = days.values + np.nan_to_num(hours.values) / 24
    return _dates(values, np.isfinite(values) & days.is_local, cells, date, settings, days.source)


def _are_packed_dates(values: np.ndarray) -> bool:
    """As 20240105, 202401050830 or 20240105083000, under any heading."""
    for below_day in (1, 10**4, 10**6):
        days = values // below_day
        if len(days) and days.min() > 19_000_000 and days.max() < 22_000_000 and not (values % 1).any():
            month, day = days // 100 % 100, days % 100
            return bool(((month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)).all())
    return False


def _from_text(cells: Cells, name: str, is_given: np.ndarray, settings: TimeseriesSettings, source: str) -> Times:
    for zone in (None, "UTC"):  # ISO 8601, all without a zone or all with one
        with suppress(pa.ArrowInvalid):
            column = pc.if_else(pa.array(is_given), cells.table.column(name), None)
            days = column.cast(pa.timestamp("ns", zone)).cast(pa.int64()).to_numpy() / 1e3 / 86_400e6
            return _dates(days, is_given & (zone is None), cells, name, settings, source)
    places, texts = cells.categories(name)
    given = np.unique(places[is_given]).tolist()
    is_dates = _hours(texts[given[0]]) is None
    day_first = is_dates and _is_day_first(cells, name, texts, places, settings.date_order)
    parsed, is_local = np.full(len(texts), np.nan), np.zeros(len(texts), bool)
    for place in given:
        with suppress(ValueError, OverflowError):
            if is_dates:
                moment = _moment(texts[place], day_first)
                is_local[place] = moment.tzinfo is None
                parsed[place] = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / SECONDS["d"]
            elif (hours := _hours(texts[place])) is not None:
                parsed[place] = hours
        if np.isnan(parsed[place]):
            raise cells.refusal(int((places == place).argmax()), name, "is no number, date or HH:MM")
    if is_dates:
        return _dates(parsed[places], is_local[places], cells, name, settings, source)
    has_words = any(re.search("[a-z]", texts[place]) for place in given)
    return Times(parsed[places], "durations" if has_words else "clock", "h", source)


def _dates(
    days: np.ndarray, is_local: np.ndarray, cells: Cells, name: str, settings: TimeseriesSettings, source: str
) -> Times:
    """`is_local` marks the rows that name no time zone."""
    if settings.time_zone:
        days = days.copy()
        days[is_local] -= _offsets(days[is_local], settings.time_zone)
        return Times(days, "dates", "d", source)
    if is_local.any() and (np.isfinite(days) & ~is_local).any() and settings.time_unit != "plain":
        cause = "has no time zone, and other rows have one. Give its zone, as in time_zone=Europe/Paris"
        raise cells.refusal(int(is_local.argmax()), name, cause)
    return Times(days, "dates", "d", source, bool(is_local.any()))


def _offsets(days: np.ndarray, name: str) -> np.ndarray:
    """How far the zone's clocks are ahead of UTC when they show these dates, in days."""
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

    try:
        zone = ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise SettingError(f"time_zone={name} is unknown. Give a name such as Europe/Paris or UTC.") from None
    hours, places = np.unique(np.floor(days * 24 + 1e-6).astype(np.int64), return_inverse=True)
    offsets = [zone.utcoffset(moment) for moment in hours.astype("datetime64[h]").tolist()]
    return np.array([offset.total_seconds() if offset else 0 for offset in offsets])[places] / SECONDS["d"]


def _is_day_first(cells: Cells, name: str, texts: Sequence[str], places: np.ndarray, date_order: str | None) -> bool:
    if date_order:
        return date_order == "dmy"
    parts = {n: (int(m[1]), int(m[2])) for n, text in enumerate(texts) if (m := _SLASHED.match(text))}
    if any(max(pair) > 12 for pair in parts.values()):
        return any(first > 12 for first, _ in parts.values())
    for place, (first, second) in parts.items():
        if first != second and "." not in texts[place][:3]:  # with dots the day always comes first
            cause = "has the day or the month first. Give date_order=dmy or date_order=mdy"
            raise cells.refusal(int((places == place).argmax()), name, cause)
    return True


def _hours(text: str) -> float | None:
    """Of `36:30`, `1 days 12:30:00`, `2:30 PM` or `90 min`."""
    if duration := parse_duration(text):
        return duration.to("h")
    if match := _HALF_DAY.fullmatch(text):
        text = f"{int(match[1]) % 12 + 12 * (match[3] in 'pP')}{match[2]}"
    if not (match := _CLOCK.fullmatch(text)):
        return None
    hours = int(match[3]) + int(match[4]) / 60 + float((match[5] or "0").replace(",", ".")) / 3600
    return 24 * int(match[1] or 0) + (-hours if match[2] else hours)


def _moment(text: str, day_first: bool) -> datetime:
    from dateutil import parser

    if match := _SLASHED.match(text):  # spelt out, since the parser would swap the two to make a date fit
        day, month = (match[1], match[2]) if day_first else (match[2], match[1])
        year = int(match[3]) if len(match[3]) == 4 else datetime.strptime(match[3], "%y").year
        text = f"{datetime(year, int(month), int(day)):%Y-%m-%d} {text[match.end() :].lstrip('T')}"
    text = re.sub(r"(UTC|GMT)(?=[+-]\d)", "", text)  # the parser reads UTC+2 as two hours behind
    with warnings.catch_warnings(action="ignore"):
        one, other = (parser.parse(text, default=datetime(year, 1, 1), tzinfos=_ZONE_SECONDS) for year in (1972, 1976))
    if one != other:  # it has no year
        raise ValueError(text)
    return one
