"""Refusing parallel series: sessions whose clock restarts, or a left and a right side, under one subject.

A subject's values of one variable at one time are averaged. That is right for true repeats, such as two lab results.
It is wrong where another column, or the file, tells several series apart.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from treadle.errors import DataError
from treadle.recipes.tables import column_key

from .cells import Cells
from .layout import TableLayout
from .settings import TimeseriesSettings
from .table import find_in, names_individual

_NUMBER_SUFFIX = r"(id|no|nr|num|number|index|idx)?"
_SESSION_HEADING = re.compile(
    rf"(session|visit|trial|(icu)?stay|admission|hadm|encounter|episode|recording|trip|flight){_NUMBER_SUFFIX}"
)
_REPLICATE_HEADING = re.compile(rf"(replicate|duplicate|aliquot){_NUMBER_SUFFIX}")

_MAX_ROWS_SEARCHED = 2_000_000
_MAX_ROWS_COMPARED = 200_000
_MIN_STANDARD_ERRORS = 4
_MIN_CONFLICT_SHARE = 0.1
_MIN_EQUAL_STARTS = 8


class ObservedRows(NamedTuple):
    """A table of observations."""

    layout: TableLayout
    cells: Cells
    subjects: np.ndarray
    times: np.ndarray
    """Infinite in a row that has none."""
    rows_by_variable: Sequence[np.ndarray] | None
    """In a long table, the rows of each variable that is used."""
    variable_columns: Sequence[str]


class _Series(NamedTuple):
    """Some of a table's rows. A series is one subject's rows, and in a long table those of one variable."""

    rows: np.ndarray
    series: np.ndarray
    """A number for each row's series."""
    moments: np.ndarray
    """A number that the rows of one series at one time share. Such rows collide."""

    def where(self, mask: np.ndarray) -> "_Series":
        return _Series(self.rows[mask], self.series[mask], self.moments[mask])

    def split_by(self, codes: np.ndarray) -> "_Series":
        """Return the rows with each series split by their codes."""
        return _Series(self.rows, _combine(self.series, codes), _combine(self.moments, codes))


class ParallelSeriesCheck:
    """Raises a `DataError` for a column that tells parallel series apart, unless `exclude` names it."""

    def __init__(self, settings: TimeseriesSettings, note_finding: Callable[[str], None], *, is_new_run: bool) -> None:
        self._excluded = settings.exclude
        self._note_finding = note_finding
        self._is_new_run = is_new_run

    def check(self, observed: ObservedRows, columns: Sequence[str], *, has_dates: bool) -> None:
        """Check a table. `columns` are those that may tell series apart."""
        if not has_dates:  # a calendar does not restart
            for name in columns:
                if _SESSION_HEADING.fullmatch(column_key(name)) and _clock_restarts(observed, name):
                    self._report(observed, name, f"its {observed.layout.time} starts anew with each {name}")

        has_files = bool(observed.layout.subject) and len(observed.layout.table.paths) > 1
        if not columns and not has_files:
            return
        series = _series_with_collisions(observed)
        if not len(series.rows):
            return
        # What varies with a column that may be averaged over is no reason to refuse, so those columns come first.
        for name in sorted(columns, key=lambda name: not self._may_average_over(name)):
            codes = _codes(observed.cells, name, series.rows)
            if _tells_series_apart(series, codes) and _values_conflict(observed, series, codes, name):
                self._report(observed, name, f"it has a series for each {name}, at the same times")
                series = series.split_by(codes)
        if has_files:
            codes = observed.layout.table.file_indices()[series.rows]
            if _tells_series_apart(series, codes) and _values_conflict(observed, series, codes, None):
                raise DataError(
                    f"In {observed.layout.table}, a subject has a series in each of several files, at the same times. "
                    "They would be averaged. If each file is a session, add a column session, and give "
                    f"subject={observed.layout.subject}+session. To average them, join the files into one."
                )

    def _may_average_over(self, name: str) -> bool:
        return bool(find_in(self._excluded, [name]) or _REPLICATE_HEADING.fullmatch(column_key(name)))

    def _report(self, observed: ObservedRows, name: str, cause: str) -> None:
        """Raise, or add a finding if the series may be merged. `cause` says what is so of a subject."""
        if self._may_average_over(name):
            self._note_finding(f"A subject's series of each {name} are merged, and values at one time are averaged.")
            return
        raise DataError(
            f"In {observed.layout.table}, a subject's rows are not one series: {cause}. They would be mixed, and "
            f"values at one time averaged. {self._remedy(observed.layout, name)}"
        )

    def _remedy(self, layout: TableLayout, name: str) -> str:
        own_id = f"give each {name} its own id in {layout.subject}" if layout.subject else f"give each {name} a file"
        if not self._is_new_run:  # its settings are fixed
            return f"To predict for each, {own_id}. To merge them all the same, remove the column {name}."
        if not layout.subject:
            separate = own_id
        elif names_individual(name) and not names_individual(layout.subject):
            separate = f"give subject={name + '+' + layout.subject!r}"
        else:
            separate = f"give subject={layout.subject + '+' + name!r}"
        return (
            f"To predict for each {name}, {separate}. If they follow each other, count {layout.time} on from the "
            f"first. If they are measures of different things, make each a variable. To merge them all the same, "
            f"give exclude={','.join([*self._excluded, name])!r}."
        )


def _clock_restarts(observed: ObservedRows, name: str) -> bool:
    """Return whether most of a subject's later sessions start before the one before has ended."""
    codes = _codes(observed.cells, name, None)
    is_known = (codes >= 0) & np.isfinite(observed.times)
    if not is_known.any():
        return False
    sessions = _combine(observed.subjects[is_known], codes[is_known])
    subjects = np.zeros(sessions.max() + 1, int)
    subjects[sessions] = observed.subjects[is_known]
    starts = np.full(len(subjects), np.inf)
    ends = np.full(len(subjects), -np.inf)
    np.minimum.at(starts, sessions, observed.times[is_known])
    np.maximum.at(ends, sessions, observed.times[is_known])

    order = np.lexsort((ends, starts, subjects))
    is_later = np.diff(subjects[order]) == 0
    earlier = order[:-1][is_later]
    later = order[1:][is_later]
    overlaps = starts[later] < ends[earlier]
    has_equal_start = starts[later] == starts[earlier]
    # Two visits may fall on one day, so a few equal starts alone tell nothing.
    is_evident = overlaps.any() or has_equal_start.sum() >= _MIN_EQUAL_STARTS
    return bool(is_evident and (overlaps | has_equal_start).mean() > 0.5)


def _series_with_collisions(observed: ObservedRows) -> _Series:
    """Return the series in which rows collide. Of a large table, only a sample of them."""
    is_used = np.isfinite(observed.times)
    variables = np.zeros(len(is_used), np.int32)
    if observed.rows_by_variable is not None:
        for number, rows in enumerate(observed.rows_by_variable, 1):
            variables[rows] = number
        is_used &= variables > 0
    rows = np.flatnonzero(is_used & _in_sample(observed.subjects, _MAX_ROWS_SEARCHED))
    numbers = _combine(observed.subjects[rows], variables[rows])
    times = np.unique(observed.times[rows], return_inverse=True)[1]
    series = _Series(rows, numbers, _combine(numbers, times))
    collides = np.bincount(series.moments)[series.moments] > 1
    series = series.where(np.isin(series.series, series.series[collides]))
    return series.where(_in_sample(np.unique(series.series, return_inverse=True)[1], _MAX_ROWS_COMPARED))


def _tells_series_apart(series: _Series, codes: np.ndarray) -> bool:
    """Return whether colliding rows have the same code far less often than any two rows of their series.

    That holds for a session or a side. It does not for a measurement or a remark, which is at least as alike at one
    time as across times, nor for the id of a sample, which never recurs.
    """
    series = series.where(codes >= 0)
    codes = codes[codes >= 0]
    by_code = series.split_by(codes)
    pairs = _count_pairs(series.series, series)
    pairs_with_one_code = _count_pairs(by_code.series, series)
    varies = pairs_with_one_code < pairs
    collisions = _count_pairs(series.moments, series)[varies]
    expected = (collisions * pairs_with_one_code[varies] / pairs[varies]).sum()
    actual = _count_pairs(by_code.moments, series)[varies].sum()
    if expected - actual <= _MIN_STANDARD_ERRORS * math.sqrt(expected):
        return False
    is_varying = varies[series.series]
    return not _numbers_repeats(series.where(is_varying), codes[is_varying])


def _numbers_repeats(series: _Series, codes: np.ndarray) -> bool:
    """Return whether the codes only mark occasional repeats: most times have one row, and always with one code."""
    sizes = np.bincount(series.moments)
    single_codes = codes[sizes[series.moments] == 1]
    return len(single_codes) > (sizes > 1).sum() and len(np.unique(single_codes)) == 1


def _values_conflict(observed: ObservedRows, series: _Series, codes: np.ndarray, name: str | None) -> bool:
    """Return whether rows that collide and differ in the column `name` often give some variable different values.

    They do not if each row fills other columns, or if a join or a second export has repeated the values.
    """
    by_code = series.split_by(codes).moments
    num_collisions = _count_pairs(series.moments, series).sum() - _count_pairs(by_code, series).sum()
    for values in _value_codes(observed, series.rows, name):
        is_filled = values >= 0
        filled = series.where(is_filled)
        num_conflicts = _count_differing_pairs(filled.moments, values[is_filled], filled)
        num_conflicts -= _count_differing_pairs(by_code[is_filled], values[is_filled], filled)
        if num_conflicts > _MIN_CONFLICT_SHARE * num_collisions:
            return True
    return False


def _value_codes(observed: ObservedRows, rows: np.ndarray, skipped: str | None) -> Iterator[np.ndarray]:
    for name in (observed.layout.value, *observed.variable_columns):
        if name and name != skipped:
            yield _codes(observed.cells, name, rows)


def _codes(cells: Cells, name: str, rows: np.ndarray | None) -> np.ndarray:
    """Return a number for each row's text in the column, or -1 if it is missing."""
    codes, texts = cells.categories(name, rows)
    return np.where(np.array([cells.is_missing(text) for text in texts], bool)[codes], -1, codes)


def _combine(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Number the distinct pairs of two arrays of codes, from 0. The second may hold -1."""
    pairs = first.astype(np.int64) * (int(second.max(initial=0)) + 2) + second
    return np.unique(pairs, return_inverse=True)[1]


def _count_pairs(keys: np.ndarray, series: _Series) -> np.ndarray:
    """Return for each series how many pairs of its rows have the same key. No two series may share a key."""
    return np.bincount(series.series, (np.bincount(keys)[keys] - 1) / 2)


def _count_differing_pairs(keys: np.ndarray, values: np.ndarray, series: _Series) -> float:
    """Return how many pairs of rows have the same key and different values."""
    return _count_pairs(keys, series).sum() - _count_pairs(_combine(keys, values), series).sum()


def _in_sample(numbers: np.ndarray, max_rows: int) -> np.ndarray:
    """Return a mask of about `max_rows` rows at most, which has all or none of the rows with one number."""
    return numbers % max(1, math.ceil(len(numbers) / max_rows)) == 0
