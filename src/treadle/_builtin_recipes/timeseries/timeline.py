"""Converting the times of all tables, of the settings and of the run to one unit."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from treadle.errors import DataError, SettingError

from .durations import SECONDS, UNIT_NAMES, parse_duration
from .facts import TimeAxis
from .settings import TimeseriesSettings
from .times import Times

TIME_DECIMALS = 9
"""Computed times are rounded to these, so that a row at the cut-off is not hidden by a rounding error."""

_ASK_FOR_UNIT = "Give their unit, as in time_unit=h."


class Timeline:
    """The run's unit of time. It refuses times that cannot be put on one axis.

    Args:
        columns: The observations' times in each table.
        settings: The recipe's settings.
        stored: The `fact` that the run has stored, if there is one.
    """

    def __init__(self, columns: Sequence[Times], settings: TimeseriesSettings, stored: TimeAxis | None) -> None:
        columns = [times for times in columns if np.isfinite(times.values).any()] or columns
        self._settings = settings
        self._ignores_units = settings.time_unit == "plain"
        self._first = columns[0]
        self._columns = columns
        self.has_dates = self._first.kind == "dates"
        for times in columns:
            self._check_comparable(times)
        self._table_unit = next((times.unit for times in columns if times.unit), None)
        self.unit: str | None = stored["unit"] if stored else self._table_unit
        self.fact: TimeAxis = stored or {"unit": self.unit, "kinds": sorted({times.kind for times in columns})}
        if not self._ignores_units:
            self._check_units(stored["kinds"] if stored else ())

    def convert(self, times: Times) -> np.ndarray:
        """Return the times in the run's unit. Numbers without a unit have that of the other tables."""
        unit = times.unit or self._table_unit
        if self._ignores_units or not unit or not self.unit or unit == self.unit:
            return times.values
        values = times.values * SECONDS[unit] / SECONDS[self.unit]
        return values if times.kind == "dates" else values.round(TIME_DECIMALS)

    def convert_starts(self, times: Times) -> np.ndarray:
        """Convert the subjects' start times, which must be dates if the observations' times are."""
        self._check_comparable(times)
        return self.convert(times)

    def convert_event_times(self, times: Times) -> np.ndarray:
        """Convert the times of events, which are dates or else durations since the start."""
        if times.kind == "dates":
            self._check_comparable(times)
        elif not times.unit and self._first.kind in ("dates", "durations") and not self._ignores_units:
            raise SettingError(
                f"{times.source} has plain numbers, and the times are {self._first.kind}. {_ASK_FOR_UNIT}"
            )
        return self.convert(times)

    def convert_setting(self, setting: Literal["cutoff", "horizon"]) -> float | None:
        """Return the setting in the run's unit. Raise a `SettingError` if its unit or the times' is unclear."""
        value = getattr(self._settings, setting)
        if isinstance(value, str):
            duration = parse_duration(value)
            if duration is None or self.unit is None:
                raise SettingError(
                    f"{setting}={value} has a unit, but {self._first.source} has plain numbers. {_ASK_FOR_UNIT}"
                )
            return round(duration.to(self.unit), TIME_DECIMALS)
        units = {times.unit for times in self._columns if times.unit}
        needs_unit = len(units) > 1 or {"dates", "durations"} & set(self.fact["kinds"])
        if value and needs_unit and not self._ignores_units:
            times = " and ".join(sorted(UNIT_NAMES[unit] for unit in units)) if len(units) > 1 else self._first.kind
            start = ", and give start= too" if self.has_dates and not self._settings.start else ""
            raise SettingError(
                f"{setting}={value:g} has no unit, and the times are {times}. "
                f"Write {setting}={value:g}h for hours or {setting}={value:g}d for days{start}."
            )
        return value

    def _check_comparable(self, times: Times) -> None:
        """Raise if only one of these and the first table's times are dates, or only one has a time zone."""
        if not np.isfinite(times.values).any():
            return
        if (times.kind == "dates") != self.has_dates:
            raise DataError(f"{times.source} has {times.kind} as times, but {self._first.source} {self._first.kind}.")
        if times.is_local != self._first.is_local and not self._ignores_units:
            local, zoned = (times, self._first) if times.is_local else (self._first, times)
            raise DataError(
                f"{local.source} has no time zone, and {zoned.source} has one. "
                "Give the zone of the first, as in time_zone=Europe/Paris or time_zone=UTC."
            )

    def _check_units(self, stored_kinds: Sequence[str]) -> None:
        """Raise if numbers without a unit meet times that are no numbers, here or in the run's training data."""
        kinds = {*stored_kinds, *(times.kind for times in self._columns)}
        others = " and ".join(sorted(kinds - {"numbers"}))
        if not others:
            return
        for times in self._columns:
            if not times.unit:
                raise SettingError(f"{times.source} has plain numbers, where other times are {others}. {_ASK_FOR_UNIT}")
        if self.unit is None:
            raise DataError(
                f"{self._first.source} has {others}, but the run was trained on times in an unknown unit. "
                "Give them as numbers in that unit."
            )


def are_staggered(subjects: np.ndarray, times: np.ndarray) -> bool:
    """Return whether the subjects' series lie far apart for their lengths, as they do on a calendar."""
    within = std_within_subjects(subjects, times)
    return bool(within and times.std() > 3 * within)


def std_within_subjects(subjects: np.ndarray, times: np.ndarray) -> float:
    """Return the standard deviation of the times about their own subject's mean."""
    if not len(times):
        return 0.0
    means = np.bincount(subjects, times) / np.bincount(subjects).clip(min=1)
    return float((times - means[subjects]).round(TIME_DECIMALS).std())
