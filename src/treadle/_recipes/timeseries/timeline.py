"""One unit for the times of all tables, of the settings and of the run."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from treadle._recipes.timeseries.durations import NAMES, SECONDS, parse_duration
from treadle._recipes.timeseries.settings import TimeseriesSettings
from treadle._recipes.timeseries.times import Times
from treadle.errors import DataError, SettingError

DECIMALS = 9
"""To which computed times are rounded, so that a row at the cut-off is not hidden by a rounding error."""

_ASK_UNIT = "Give their unit, as in time_unit=h."


class Timeline:
    """`columns` hold the observations' times. `stored` is the `fact` of the run, if there is one."""

    def __init__(
        self, columns: Sequence[Times], settings: TimeseriesSettings, stored: Mapping[str, Any] | None
    ) -> None:
        columns = [times for times in columns if np.isfinite(times.values).any()] or columns
        self._settings = settings
        self._is_plain = settings.time_unit == "plain"
        self._first = columns[0]
        self._columns = columns
        self.is_dates = self._first.kind == "dates"
        for times in columns:
            self._require_alike(times)
        self._table_unit = next((times.unit for times in columns if times.unit), None)
        self.unit: str | None = stored["unit"] if stored else self._table_unit
        self.fact = stored or {"unit": self.unit, "kinds": sorted({times.kind for times in columns})}
        if not self._is_plain:
            self._require_units(stored)

    def converted(self, times: Times) -> np.ndarray:
        """In the run's unit. Numbers without a unit have that of the other tables."""
        unit = times.unit or self._table_unit
        if self._is_plain or not unit or not self.unit or unit == self.unit:
            return times.values
        values = times.values * SECONDS[unit] / SECONDS[self.unit]
        return values if times.kind == "dates" else values.round(DECIMALS)

    def starts(self, times: Times) -> np.ndarray:
        self._require_alike(times)
        return self.converted(times)

    def event_times(self, times: Times) -> np.ndarray:
        """They are dates, or else lengths of time since the start."""
        if times.kind == "dates":
            self._require_alike(times)
        elif not times.unit and self._first.kind in ("dates", "durations") and not self._is_plain:
            raise SettingError(f"{times.source} has plain numbers, and the times are {self._first.kind}. {_ASK_UNIT}")
        return self.converted(times)

    def length(self, setting: str) -> float | None:
        """The `cutoff` or the `horizon`, in the run's unit."""
        given = getattr(self._settings, setting)
        if isinstance(given, str):
            duration = parse_duration(given)
            if duration is None or self.unit is None:
                raise SettingError(
                    f"{setting}={given} has a unit, but {self._first.source} has plain numbers. {_ASK_UNIT}"
                )
            return round(duration.to(self.unit), DECIMALS)
        units = {times.unit for times in self._columns} - {None}
        is_doubtful = len(units) > 1 or {"dates", "durations"} & {*self.fact["kinds"]}
        if given and is_doubtful and not self._is_plain:
            times = " and ".join(sorted(NAMES[unit] for unit in units if unit)) if len(units) > 1 else self._first.kind
            start = ", and give start= too" if self.is_dates and not self._settings.start else ""
            raise SettingError(
                f"{setting}={given:g} has no unit, and the times are {times}. "
                f"Write {setting}={given:g}h for hours or {setting}={given:g}d for days{start}."
            )
        return given

    def _require_alike(self, times: Times) -> None:
        if not np.isfinite(times.values).any():
            return
        if (times.kind == "dates") != self.is_dates:
            raise DataError(f"{times.source} has {times.kind} as times, but {self._first.source} {self._first.kind}.")
        if times.is_local != self._first.is_local and not self._is_plain:
            local, zoned = (times, self._first) if times.is_local else (self._first, times)
            raise DataError(
                f"{local.source} has no time zone, and {zoned.source} has one. "
                "Give the zone of the first, as in time_zone=Europe/Paris or time_zone=UTC."
            )

    def _require_units(self, stored: Mapping[str, Any] | None) -> None:
        """Numbers without a unit may only stand beside other numbers."""
        kinds = {times.kind for times in self._columns} | {*(stored["kinds"] if stored else ())}
        if others := " and ".join(sorted(kinds - {"numbers"})):
            for times in (times for times in self._columns if not times.unit):
                raise SettingError(f"{times.source} has plain numbers, where other times are {others}. {_ASK_UNIT}")
            if self.unit is None:
                raise DataError(
                    f"{self._first.source} has {others}, but the run was trained on times in an unknown unit. "
                    "Give them as numbers in that unit."
                )


def are_staggered(subjects: np.ndarray, times: np.ndarray) -> bool:
    """Whether the subjects' series lie far apart for their lengths, as they do on a calendar."""
    within = spread_within(subjects, times)
    return bool(within and times.std() > 3 * within)


def spread_within(subjects: np.ndarray, times: np.ndarray) -> float:
    """The standard deviation of the times about their own subject's mean."""
    if not len(times):
        return 0.0
    means = np.bincount(subjects, times) / np.bincount(subjects).clip(min=1)
    return float((times - means[subjects]).round(DECIMALS).std())
