"""A column of times, whichever way it is written: numbers, durations, dates or Unix times."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from treadle._recipes.timeseries.cells import Cells
from treadle._recipes.timeseries.dates import DateOrder, find_numeric_date, parse_datetime, possible_orders
from treadle._recipes.timeseries.durations import SECONDS, parse_duration, unit_in_heading
from treadle._recipes.timeseries.settings import TimeseriesSettings
from treadle.errors import DataError, SettingError

_CLOCK = re.compile(r"(?:(-?\d{1,9}) days?,? \+?)?(-?)(\d{1,9}):(\d\d)(?::(\d\d(?:[.,]\d+)?))?")
_HALF_DAY = re.compile(r"(\d\d?)(:\d\d(?::\d\d)?) ?([ap])\.?m\.?", re.IGNORECASE)
_UNIX_SECONDS = (1e8, 1e10)  # from 1973 to 2286
_SPREADSHEET_1970 = 25_569
_SPREADSHEET_DATES = (32_874, 51_136)  # from 1990 to 2040
_SPREADSHEET_EPOCHS_END = -23_741  # 1905. Spreadsheets put a bare time of day in 1899, 1900 or 1904.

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
    if unit is None and "date" in name.casefold() and 100_000 <= high < 32_000_000 and not np.nansum(values % 1):
        return _from_digits(cells, name, values, settings, source)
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
    """Return the times of a table with one column for the date or the day's number, and one for the time of day."""
    without_zone = settings.model_copy(update={"time_zone": None})
    time_of_day = read_times(cells, clock, without_zone)
    if time_of_day.kind == "dates" and not has_placeholder_date(time_of_day):
        return read_times(cells, clock, settings)
    days = read_times(cells, date, without_zone)
    if time_of_day.kind == "dates":
        if not (np.abs(time_of_day.values - days.values) > 1).any():  # all rows are really of one day
            return read_times(cells, clock, settings)
        time_of_day = Times((time_of_day.values % 1 * 24).round(8), "clock", "h", time_of_day.source)
    if days.kind == "numbers" and days.unit == "d" and time_of_day.unit == "h":
        return Times(days.values * 24 + np.nan_to_num(time_of_day.values), "durations", "h", days.source)
    if days.kind != "dates" or (time_of_day.kind == "numbers" and unit_in_heading(clock) != "h"):
        raise DataError(f"{cells.table} has both {date} and {clock}. Say which holds the times, with time=.")
    values = days.values + np.nan_to_num(time_of_day.values) / 24
    return _dates(values, np.isfinite(values) & days.is_local, cells, date, settings, days.source)


def has_placeholder_date(times: Times) -> bool:
    """Return whether these may be times of day that a program has put on one day, as in `1899-12-31 08:30:00`."""
    values = times.values[np.isfinite(times.values)]
    return bool(np.ptp(values) < 1 or values.max() < _SPREADSHEET_EPOCHS_END)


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
    codes, texts = cells.categories(name)
    present = {code: texts[code] for code in np.unique(codes[is_given]).tolist()}
    if _hours(next(iter(present.values()))) is None:
        return _from_date_texts(cells, name, codes, present, settings, source)
    hours = np.full(len(texts), np.nan)
    for code, text in present.items():
        if (parsed := _hours(text)) is None:
            raise cells.refusal(int((codes == code).argmax()), name, "is no number, date or HH:MM")
        hours[code] = parsed
    has_words = any(re.search("[a-z]", text) for text in present.values())
    return Times(hours[codes], "durations" if has_words else "clock", "h", source)


def _from_digits(cells: Cells, name: str, values: np.ndarray, settings: TimeseriesSettings, source: str) -> Times:
    """Read dates such as `04012024` and `240104`, which may have lost a leading zero."""
    numbers, codes = np.unique(values, return_inverse=True)
    width = 6 if np.nanmax(numbers) < 1_000_000 else 8
    texts = {}
    for code in np.flatnonzero(np.isfinite(numbers)).tolist():
        digits = f"{numbers[code]:0{width}.0f}"
        texts[code] = f"{digits[:2]}-{digits[2:4]}-{digits[4:]}"
    return _from_date_texts(cells, name, codes, texts, settings, source)


def _from_date_texts(
    cells: Cells, name: str, codes: np.ndarray, texts: Mapping[int, str], settings: TimeseriesSettings, source: str
) -> Times:
    """Parse each distinct date once. `codes` has each row's key in `texts`, which lacks those of missing cells."""
    order = settings.date_order or _infer_date_order(cells, name, codes, texts)
    days = np.full(codes.max() + 1, np.nan)
    is_local = np.zeros(len(days), bool)
    for code, text in texts.items():
        try:
            moment = parse_datetime(text, order)
        except (ValueError, OverflowError):
            cause = "is no number, date or HH:MM"
            if find_numeric_date(text):
                cause = f"is no date in the order {order}. Write all dates in one order, such as 2024-01-31"
            raise cells.refusal(int((codes == code).argmax()), name, cause) from None
        is_local[code] = moment.tzinfo is None
        days[code] = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / SECONDS["d"]
    return _dates(days[codes], is_local[codes], cells, name, settings, source)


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


def _infer_date_order(cells: Cells, name: str, codes: np.ndarray, texts: Mapping[int, str]) -> DateOrder:
    """Return the one order that the column's dates allow. Raise a `DataError` if they allow several."""
    dates = {code: numeric for code, text in texts.items() if (numeric := find_numeric_date(text))}
    orders = possible_orders(list(dates.values()))
    for code, numeric in dates.items():
        if len({numeric.read(order) for order in orders}) > 1:
            choices = " or ".join(f"date_order={order}" for order in orders)
            cause = f"does not tell the order of day, month and year. Give {choices}"
            raise cells.refusal(int((codes == code).argmax()), name, cause)
    return orders[0]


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
