"""Which column of a table holds the times, and whether a second one holds the time of day."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from treadle.errors import DataError
from treadle.recipes.tables import column_key

from .cells import Cells
from .durations import heading_words
from .settings import TimeseriesSettings
from .table import find_in
from .times import has_placeholder_date, read_times

_WHOLE_TIME_HEADINGS = ["time", "timestamp", "datetime", "charttime", "date", "visitdate", "t"]
_UNIT_HEADINGS = ["day", "days", "hour", "hours", "minute", "minutes", "week"]
_COUNT_HEADINGS = ["month", "year", "cycle", "visit", "step"]
TIME_HEADINGS = [*_WHOLE_TIME_HEADINGS, *_UNIT_HEADINGS, *_COUNT_HEADINGS]
"""The likeliest first."""


class TimeColumns(NamedTuple):
    time: str | None
    clock: str | None = None
    """The time of day, where `time` is only the date or the number of the day."""


def find_time_columns(path: Path, header: Sequence[str], settings: TimeseriesSettings) -> TimeColumns:
    """Return the columns that the settings name, or else those with the likeliest headings."""
    if named := find_in(header, settings.time or ()):
        return TimeColumns(named)
    header = _without_start(header, settings)
    year = find_in(header, ["year"])
    month = find_in(header, ["month"])
    if year and month and not find_in(header, _WHOLE_TIME_HEADINGS):
        raise _in_pieces(path, year, month)
    date = find_in(header, ["date"])
    clock = find_in(header, ["time"])
    if date and clock:
        return TimeColumns(date, clock)
    return TimeColumns(find_in(header, TIME_HEADINGS))


def review_time_column(
    time: str, cells: Cells, subject: str | None, settings: TimeseriesSettings, stored: Sequence[Sequence[str | None]]
) -> TimeColumns:
    """Return the right columns for a table in which the likeliest, `time`, may be a temperature or part of the time.

    `stored` are the columns that the run chose in its training data. They hold for any table that has them.
    """
    header = _without_start(cells.table.header, settings)
    for columns in sorted(stored, key=lambda columns: columns[1] is None):
        matches = [find_in(header, [name]) for name in columns if name]
        if all(matches) and (columns[1] or column_key(time) == "t" or matches == [time]):
            return TimeColumns(*matches)

    path = cells.table.paths[0]
    if column_key(time) == "t":
        time = _instead_of_t(path, time, header, settings)
    if column_key(time) == "time":
        day = find_in(header, ["day", "days", "week"])
        if day and _is_time_of_day(cells, time, day, subject, settings):
            return TimeColumns(day, time)
    elif column_key(time) in ("date", "visitdate", "day", "days", "hour") and (hour := find_in(header, ["hour"])):
        if minute := find_in(header, ["minute"]):
            raise _in_pieces(path, hour, minute)
        if hour != time and _lie_within_a_day(read_times(cells, hour, settings).values):
            return TimeColumns(time, hour)
    return TimeColumns(time)


def _instead_of_t(path: Path, t: str, header: Sequence[str], settings: TimeseriesSettings) -> str:
    """Return the column of times of a table that has a `t` or `T`, which may as well be a temperature."""
    others = [name for name in header if name != t]
    other = find_in(others, TIME_HEADINGS)
    if other and column_key(other) == "t":
        return min(t, other, key=str.isupper)
    if t.isupper():
        if find_in(others, _UNIT_HEADINGS):
            return find_time_columns(path, others, settings).time or t
        other = other or next((name for name in others if {"time", "date"} & set(heading_words(name))), None)
    if other:
        raise DataError(f"{path} has both {t} and {other}. Say which holds the times, with time=.")
    return t


def _is_time_of_day(cells: Cells, time: str, day: str, subject: str | None, settings: TimeseriesSettings) -> bool:
    """Return whether `time` is a time of day, and not the whole time. Raise a `DataError` if it is neither."""
    times = read_times(cells, time, settings)
    if times.kind == "dates":
        is_clock = has_placeholder_date(times)
        if not is_clock:
            return False
    else:
        is_clock = times.kind == "clock" and _lie_within_a_day(times.values)
    if is_clock and column_key(day) != "week":
        return True

    subjects = cells.categories(subject)[0] if subject else cells.table.file_indices()
    days = cells.numbers(day)[0]
    order = np.lexsort((times.values, days, subjects))
    is_later_day = (np.diff(subjects[order]) == 0) & (np.diff(days[order]) > 0)
    if (np.diff(times.values[order])[is_later_day] <= 0).any():
        raise DataError(
            f"{cells.table} has both {day} and {time}, and {time} starts anew with each {day}. Join them in one "
            "column, or say which holds the times, with time=."
        )
    return False


def _lie_within_a_day(hours: np.ndarray) -> bool:
    return bool(np.isfinite(hours).any() and not ((hours < 0) | (hours > 24)).any())


def _without_start(header: Sequence[str], settings: TimeseriesSettings) -> list[str]:
    return [name for name in header if not find_in([settings.start_column() or ""], [name])]


def _in_pieces(path: Path, first: str, second: str) -> DataError:
    return DataError(f"{path} has its time in pieces, {first} and {second}. Join them in one column, or give time=.")
