"""Reading a column of times, whichever way it is written: numbers, durations, dates or Unix times."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from treadle.errors import DataError, SettingError

from .cells import Cells
from .dates import DateOrder, find_numeric_date, parse_datetime, possible_orders
from .durations import SECONDS, parse_duration, time_unit_in_heading
from .settings import TimeseriesSettings

_CLOCK = re.compile(
    r"(?:(?P<days>-?\d{1,9}) days?,? \+?)?"
    r"(?P<minus>-?)(?P<hours>\d{1,9}):(?P<minutes>\d\d)(?::(?P<seconds>\d\d(?:[.,]\d+)?))?"
)
_AM_PM = re.compile(r"(?P<hours>\d\d?)(?P<rest>:\d\d(?::\d\d)?) ?(?P<half>[ap])\.?m\.?", re.IGNORECASE)
_UNIX_SECONDS = (1e8, 1e10)  # from 1973 to 2286
_SPREADSHEET_1970 = 25_569
_SPREADSHEET_DATES = (32_874, 51_136)  # from 1990 to 2040
_SPREADSHEET_EPOCHS_END = -23_741  # 1905. Spreadsheets put a bare time of day in 1899, 1900 or 1904.
_NOT_A_TIME = "is no number, date or HH:MM"

TimeKind = Literal["numbers", "clock", "durations", "dates"]
"""`clock` is `HH:MM`, also past 24 hours."""


class Times(NamedTuple):
    """The times of a table's rows."""

    values: np.ndarray
    """NaN in a row that has none. Dates are days since 1970."""
    kind: TimeKind
    unit: str | None
    source: str
    """The table and the column, for messages."""
    is_local: bool = False
    """Whether they are dates whose time zone is unknown."""


def read_times(cells: Cells, name: str, settings: TimeseriesSettings, *, use_markers: bool = False) -> Times:
    """Return a column's times. With `use_markers`, numbers that the setting `missing` names are no times."""
    return _TimeColumn(cells, name, settings).read(use_markers=use_markers)


def read_date_and_clock(cells: Cells, date: str, clock: str, settings: TimeseriesSettings) -> Times:
    """Return the times of a table with one column for the date or the day's number, and one for the time of day."""
    without_zone = settings.model_copy(update={"time_zone": None})
    time_of_day = read_times(cells, clock, without_zone)
    if time_of_day.kind == "dates" and not has_placeholder_date(time_of_day):  # it holds the date too
        return read_times(cells, clock, settings)
    days = read_times(cells, date, without_zone)
    if time_of_day.kind == "dates":
        if not (np.abs(time_of_day.values - days.values) > 1).any():  # all rows are really of one day
            return read_times(cells, clock, settings)
        time_of_day = Times((time_of_day.values % 1 * 24).round(8), "clock", "h", time_of_day.source)

    hours = np.nan_to_num(time_of_day.values)
    if days.kind == "numbers" and days.unit == "d" and time_of_day.unit == "h":
        return Times(days.values * 24 + hours, "durations", "h", days.source)
    if days.kind != "dates" or (time_of_day.kind == "numbers" and time_unit_in_heading(clock) != "h"):
        raise DataError(f"{cells.table} has both {date} and {clock}. Say which holds the times, with time=.")
    values = days.values + hours / 24
    return _TimeColumn(cells, date, settings).dates(values, np.isfinite(values) & days.is_local)


def has_placeholder_date(times: Times) -> bool:
    """Return whether these may be times of day that a program has put on one day, as in `1899-12-31 08:30:00`."""
    values = times.values[np.isfinite(times.values)]
    return bool(np.ptp(values) < 1 or values.max() < _SPREADSHEET_EPOCHS_END)


def unit_of_numbers(heading: str, settings: TimeseriesSettings) -> str | None:
    """Return the unit of times that are bare numbers: that in their heading, or else the setting's."""
    if settings.time_unit == "plain":
        return None
    return time_unit_in_heading(heading) or settings.time_unit


class _TimeColumn:
    """Works out how one column's times are written, and reads them."""

    def __init__(self, cells: Cells, name: str, settings: TimeseriesSettings) -> None:
        self._cells = cells
        self._name = name
        self._settings = settings
        self._source = f"{cells.table}, column {name}"

    def read(self, *, use_markers: bool) -> Times:
        values, is_text = self._cells.numbers(self._name, use_markers=use_markers)
        is_number = np.isfinite(values)
        if is_text.any() and is_number.any():
            is_rarer = is_text if is_text.sum() < is_number.sum() else is_number
            raise self._error(is_rarer, "is not a time of the same kind as the others")
        if is_text.any():
            return self._from_text(is_text)
        if "hours" in self._cells.table.declared_types(self._name):
            return Times(values, "durations", "h", self._source)
        return self._from_numbers(values, is_number)

    def dates(self, days: np.ndarray, is_local: np.ndarray) -> Times:
        """Return days since 1970 as times, in UTC if the zone is known. `is_local` marks the rows that name no zone."""
        if self._settings.time_zone:
            days = days.copy()
            days[is_local] -= _utc_offsets(days[is_local], self._settings.time_zone)
            return Times(days, "dates", "d", self._source)
        if is_local.any() and (np.isfinite(days) & ~is_local).any() and self._settings.time_unit != "plain":
            cause = "has no time zone, and other rows have one. Give its zone, as in time_zone=Europe/Paris"
            raise self._error(is_local, cause)
        return Times(days, "dates", "d", self._source, bool(is_local.any()))

    def _from_numbers(self, values: np.ndarray, is_number: np.ndarray) -> Times:
        low = np.fmin.reduce(values, initial=np.inf)
        high = np.fmax.reduce(values, initial=-np.inf)
        has_date_heading = "date" in self._name.casefold()
        if has_date_heading and 10_000 < low <= high < 100_000:  # a spreadsheet's count of days
            return self.dates(values - _SPREADSHEET_1970, is_number)
        if has_date_heading and 18_000_000 < low <= high < 22_000_000:  # 20240105
            return self._from_text(is_number)
        if self._settings.time_unit == "plain":
            return Times(values, "numbers", None, self._source)
        if _are_packed_dates(values[is_number]):
            return self._from_text(is_number)

        unit = unit_of_numbers(self._name, self._settings)
        if unit is None and has_date_heading and 100_000 <= high < 32_000_000 and not np.nansum(values % 1):
            return self._from_digits(values)
        if unit is None and _SPREADSHEET_DATES[0] <= low <= high < _SPREADSHEET_DATES[1]:
            cause = "may be a spreadsheet's date. If so, put the word date in the heading. If not, give its time_unit="
            raise self._error(is_number, cause)
        for ticks_per_second in (1, 1e3, 1e6, 1e9):
            is_unix = (values >= _UNIX_SECONDS[0] * ticks_per_second) & (values < _UNIX_SECONDS[1] * ticks_per_second)
            if low <= high and is_unix[is_number].all():
                # Milliseconds since a device was started are as large as Unix seconds.
                tick_seconds = SECONDS["ms"] if unit == "ms" and ticks_per_second == 1 else 1 / ticks_per_second
                return Times(values * tick_seconds / SECONDS["d"], "dates", "d", self._source)
            if low <= 0 < high and (is_unix | ~(values > 0)).all() and values[is_unix].min() > high * 0.8:
                cause = "is among Unix times, but is none. If it marks a missing time, leave the cell empty"
                raise self._error(values <= 0, cause)
        return Times(values, "numbers", unit, self._source)

    def _from_text(self, is_present: np.ndarray) -> Times:
        for zone in (None, "UTC"):  # the fast way for ISO 8601, all without a zone or all with one
            with suppress(pa.ArrowInvalid):
                column = pc.if_else(pa.array(is_present), self._cells.table.column(self._name), None)
                nanoseconds = column.cast(pa.timestamp("ns", zone)).cast(pa.int64()).to_numpy()
                return self.dates(nanoseconds / 1e3 / 86_400e6, is_present & (zone is None))

        codes, all_texts = self._cells.categories(self._name)
        texts = {code: all_texts[code] for code in np.unique(codes[is_present]).tolist()}
        if _parse_hours(next(iter(texts.values()))) is None:
            return self._from_date_texts(codes, texts)
        hours = np.full(len(all_texts), np.nan)
        for code, text in texts.items():
            if (parsed := _parse_hours(text)) is None:
                raise self._error(codes == code, _NOT_A_TIME)
            hours[code] = parsed
        has_words = any(re.search("[a-z]", text) for text in texts.values())
        return Times(hours[codes], "durations" if has_words else "clock", "h", self._source)

    def _from_digits(self, values: np.ndarray) -> Times:
        """Read dates such as `04012024` and `240104`, which may have lost a leading zero."""
        numbers, codes = np.unique(values, return_inverse=True)
        width = 6 if np.nanmax(numbers) < 1_000_000 else 8
        texts = {}
        for code in np.flatnonzero(np.isfinite(numbers)).tolist():
            digits = f"{numbers[code]:0{width}.0f}"
            texts[code] = f"{digits[:2]}-{digits[2:4]}-{digits[4:]}"
        return self._from_date_texts(codes, texts)

    def _from_date_texts(self, codes: np.ndarray, texts: Mapping[int, str]) -> Times:
        """Parse each distinct date once. `codes` has each row's key in `texts`, which lacks those of missing cells."""
        order = self._settings.date_order or self._infer_date_order(codes, texts)
        days = np.full(codes.max() + 1, np.nan)
        is_local = np.zeros(len(days), bool)
        for code, text in texts.items():
            try:
                moment = parse_datetime(text, order)
                days[code] = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / SECONDS["d"]
            except (ValueError, OverflowError):
                cause = _NOT_A_TIME
                if (numeric := find_numeric_date(text)) and not numeric.read(order):
                    cause = f"is no date in the order {order}. Write all dates in one order, such as 2024-01-31"
                raise self._error(codes == code, cause) from None
            is_local[code] = moment.tzinfo is None
        return self.dates(days[codes], is_local[codes])

    def _infer_date_order(self, codes: np.ndarray, texts: Mapping[int, str]) -> DateOrder:
        """Return the one order that the column's dates allow. Raise a `DataError` if they allow several."""
        dates = {code: numeric for code, text in texts.items() if (numeric := find_numeric_date(text))}
        orders = possible_orders(list(dates.values()))
        for code, numeric in dates.items():
            if len({numeric.read(order) for order in orders}) > 1:
                choices = " or ".join(f"date_order={order}" for order in orders)
                raise self._error(codes == code, f"does not tell the order of day, month and year. Give {choices}")
        return orders[0]

    def _error(self, is_wrong: np.ndarray, cause: str) -> DataError:
        """Return an error about the first row that the mask selects."""
        return self._cells.error(int(is_wrong.argmax()), self._name, cause)


def _are_packed_dates(values: np.ndarray) -> bool:
    """Return whether the numbers are dates such as 20240105, 202401050830 or 20240105083000."""
    for clock_factor in (1, 10**4, 10**6):
        dates = values // clock_factor
        if len(dates) and dates.min() > 19_000_000 and dates.max() < 22_000_000 and not (values % 1).any():
            month = dates // 100 % 100
            day = dates % 100
            return bool(((month >= 1) & (month <= 12) & (day >= 1) & (day <= 31)).all())
    return False


def _utc_offsets(days: np.ndarray, zone_name: str) -> np.ndarray:
    """Return how far the zone's clocks are ahead of UTC when they show these dates, in days."""
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

    try:
        zone = ZoneInfo(zone_name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise SettingError(f"time_zone={zone_name} is unknown. Give a name such as Europe/Paris or UTC.") from None
    hours, codes = np.unique(np.floor(days * 24 + 1e-6).astype(np.int64), return_inverse=True)
    offsets = [zone.utcoffset(moment) for moment in hours.astype("datetime64[h]").tolist()]
    return np.array([offset.total_seconds() if offset else 0 for offset in offsets])[codes] / SECONDS["d"]


def _parse_hours(text: str) -> float | None:
    """Return the hours in `36:30`, `1 days 12:30:00`, `2:30 PM` or `90 min`, and `None` for any other text."""
    if duration := parse_duration(text):
        return duration.to("h")
    if match := _AM_PM.fullmatch(text):
        offset = 12 if match["half"] in "pP" else 0
        text = f"{int(match['hours']) % 12 + offset}{match['rest']}"
    if not (match := _CLOCK.fullmatch(text)):
        return None
    seconds = float((match["seconds"] or "0").replace(",", "."))
    hours = int(match["hours"]) + int(match["minutes"]) / 60 + seconds / 3600
    return 24 * int(match["days"] or 0) + (-hours if match["minus"] else hours)
