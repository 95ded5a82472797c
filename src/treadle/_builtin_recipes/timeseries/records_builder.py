"""Collecting variables and fields table by table, and joining them by the subject."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from treadle.errors import DataError, SettingError
from treadle.recipes.tables import column_key

from .cells import Cells
from .facts import ReadingRules, TimeseriesFacts
from .field_reader import FieldReader
from .layout import SPLIT_HEADINGS, TableLayout
from .parallel_series import ObservedRows, ParallelSeriesCheck
from .records import Records
from .settings import TimeseriesSettings
from .subject_fields import FieldCells
from .subject_index import SubjectIndex
from .time_zero import check_time_zero_is_known, starts_in_column
from .timeline import TIME_DECIMALS, Timeline
from .times import Times
from .units import VariableCells
from .variable_keys import VariableKeys
from .variable_selection import VariableSelection
from .variables import VariableReader

_ROW_COUNTERS = {"rownames", "index", "unnamed0", "row", "rowid"}


class RecordsBuilder:
    """Makes each column a variable or a subject's field, or leaves it out."""

    def __init__(
        self,
        settings: TimeseriesSettings,
        facts: TimeseriesFacts,
        rules: ReadingRules,
        labels: Sequence[str],
        group: str | None,
        timeline: Timeline,
        keys: VariableKeys,
        note_finding: Callable[[str], None],
    ) -> None:
        self._settings = settings
        self._is_new_run = "variables" not in facts
        self._rules = rules
        self._labels = labels
        self._group = group
        self._timeline = timeline
        self._key = keys
        self._note_finding = note_finding
        self._cutoff = timeline.convert_setting("cutoff")
        self._horizon = timeline.convert_setting("horizon")

        self._subjects = SubjectIndex(settings.spelling)
        self._selection = VariableSelection(settings, facts, keys)
        self._variables = VariableReader(settings, facts, keys)
        self._fields = FieldReader(settings, labels, group, timeline, self._variables)
        self._parallel_series = ParallelSeriesCheck(settings, note_finding, is_new_run=self._is_new_run)
        self._earliest_times: list[np.ndarray] = []  # for each table, of each subject that was known by then

    def add_table(self, layout: TableLayout, cells: Cells, times: Times | None) -> None:
        table = layout.table
        subjects = self._subjects.add_table(cells, layout.subject)
        row_times = self._convert_row_times(times, cells) if times else np.full(len(table), np.nan)
        earliest = np.full(len(self._subjects), np.inf)
        np.fmin.at(earliest, subjects, row_times)
        self._earliest_times.append(earliest)

        unit_columns = {} if self._settings.units == "text" else layout.unit_columns()
        other_columns = self._columns_without_role(layout, unit_columns)
        variable_columns = self._select_variables(layout, other_columns)
        long_rows = self._rows_by_variable(cells, layout.variable, subjects) if layout.variable else {}
        long_fields = [name for name in long_rows if self._fields.is_field(name)]
        long_variables = [name for name in long_rows if name not in long_fields and self._accept_long(name)]

        # This comes before the fields, since sessions explain why a subject has two labels.
        if times and self._rules["refuses_parallel_series"]:
            rows_by_variable = [long_rows[name] for name in long_variables] if layout.variable else None
            observed = ObservedRows(layout, cells, subjects, row_times, rows_by_variable, variable_columns)
            self._parallel_series.check(observed, other_columns, has_dates=times.kind == "dates")
        self._fields.add_columns(layout, cells, subjects)

        rows = np.arange(len(table), dtype=np.int32)
        for name in variable_columns:
            if not layout.time:
                _check_static(name, cells, subjects)
            column = VariableCells(cells, name, rows, *cells.numbers(name, np.float32), unit_columns.get(name))
            self._variables.add(name, subjects, row_times, column)
        if not layout.value:
            return
        values, is_text = cells.numbers(layout.value, np.float32)
        for name in long_fields:
            rows = long_rows[name]
            self._fields.add(name, FieldCells(cells, layout.value, rows, subjects[rows]), row_times[rows])
        for name in long_variables:
            rows = long_rows[name]
            column = VariableCells(
                cells, layout.value, rows, values[rows], is_text[rows], unit_columns.get(layout.value)
            )
            self._variables.add(name, subjects[rows], row_times[rows], column)

    def build(self, layouts: Sequence[TableLayout]) -> Records:
        """Return the records. Subjects and variables are sorted, so the order of rows and columns changes nothing."""
        if self._is_new_run:
            self._selection.check_named_variables(self._labels)
        numbers_by_name = self._subjects.sorted_numbers()
        names = list(numbers_by_name)
        numbers = list(numbers_by_name.values())
        sorted_index = np.argsort(numbers).astype(np.int32)  # by a subject's number
        variables = {
            key: variable._replace(subjects=sorted_index[variable.subjects])
            for key, variable in self._variables.variables().items()
        }
        fields = self._fields.texts(numbers)
        event_times = self._fields.event_times(numbers)

        settings = self._settings
        has_dates = self._timeline.has_dates
        starts = self._first_times(sorted_index)
        if start_column := settings.start_column():
            starts = starts_in_column(start_column, self._fields.start_times(numbers), starts, names, layouts)
        elif settings.start == "zero" and has_dates:
            raise SettingError(
                "start=zero is for times that are numbers. For dates name a column, or give start=first."
            )
        elif self._is_new_run and (self._cutoff is not None or self._fields.are_events_dated):
            check_time_zero_is_known(variables, layouts, settings, has_dates=has_dates)
        if start_column or has_dates or settings.start == "first":
            for key, variable in variables.items():
                variables[key] = variable._replace(
                    times=(variable.times - starts[variable.subjects]).round(TIME_DECIMALS)
                )
            if event_times is not None and self._fields.are_events_dated:
                event_times = (event_times - starts).round(TIME_DECIMALS)

        return Records(
            subjects=names,
            variables=variables,
            variable_key=self._key,
            fields=fields,
            label=self._labels,
            group=self._group,
            event_times=event_times,
            cutoff=self._cutoff,
            horizon=self._horizon,
            times=self._timeline.fact,
            columns={
                "subjects": list(dict.fromkeys(layout.subject for layout in layouts if layout.subject)),
                "times": [[layout.time, layout.clock] for layout in layouts if layout.time],
            },
            units=self._variables.units,
            unused_columns=list(dict.fromkeys(self._selection.unused_columns)),
            identifiers=list(dict.fromkeys(self._selection.identifiers)),
            by_file=any(not layout.subject for layout in layouts),
            is_long=any(layout.variable for layout in layouts),
        )

    def _columns_without_role(self, layout: TableLayout, unit_columns: Mapping[str, str]) -> list[str]:
        """Return the columns that are no subject, time, field or unit, nor a long table's variable or value."""
        table = layout.table
        if split_column := table.find(SPLIT_HEADINGS):
            self._selection.add_name(split_column)  # so that `exclude` may name it
        special = {layout.subject, layout.time, layout.clock, layout.variable, layout.value}
        special.update(self._fields.columns(table), unit_columns.values())
        return [name for name in table.header if name not in special and column_key(name) not in _ROW_COUNTERS]

    def _select_variables(self, layout: TableLayout, columns: Sequence[str]) -> list[str]:
        # Beside a label, a column is likely known only afterwards. Beside a value, it is a remark.
        are_remarks = bool(layout.variable or (not layout.time and layout.table.find(self._labels)))
        withheld = {*layout.subject_parts, *layout.late_columns}
        return [name for name in columns if self._selection.accept(name, only_if_named=are_remarks or name in withheld)]

    def _accept_long(self, name: str) -> bool:
        return bool(name) and self._selection.accept(name)

    def _rows_by_variable(self, cells: Cells, heading: str, subjects: np.ndarray) -> dict[str, np.ndarray]:
        """Return the rows of each variable that a long table's column `heading` names, by its first spelling."""
        codes, texts = cells.categories(heading)
        if self._is_new_run and _identifies_subjects(codes, len(texts), subjects):
            cause = f"is taken for a variable's name, but each subject has its own. Give exclude={heading!r}"
            raise cells.error(0, heading, cause)
        names = {self._key(text): text for text in reversed(texts)}
        for name in names.values():
            self._selection.add_name(name)
        numbers = {key: number for number, key in enumerate(names)}
        codes = np.array([numbers[self._key(text)] for text in texts], np.int32)[codes]
        ends = np.bincount(codes, minlength=len(names)).cumsum()
        return dict(zip(names.values(), np.split(np.argsort(codes, kind="stable"), ends), strict=False))

    def _first_times(self, sorted_index: np.ndarray) -> np.ndarray:
        """Return the time of each subject's first row in any table, or NaN if it has none."""
        first_times = np.full(len(sorted_index), np.inf)
        for times in self._earliest_times:
            np.fmin.at(first_times, sorted_index[: len(times)], times)
        first_times[np.isinf(first_times)] = np.nan
        return first_times

    def _convert_row_times(self, times: Times, cells: Cells) -> np.ndarray:
        """Return the times in the run's unit, with infinity in a row that has none."""
        values = self._timeline.convert(times)
        untimed = np.flatnonzero(np.isnan(values))
        if not untimed.size:
            return values
        location = cells.table.location(untimed[0])
        self._note_finding(f"{untimed.size:,} row(s) have no time, and are left out: {location}.")
        return np.nan_to_num(values, nan=np.inf)


def _identifies_subjects(codes: np.ndarray, num_texts: int, subjects: np.ndarray) -> bool:
    """Return whether each subject has just one of a column's texts, and few share one."""
    num_subjects = len(np.unique(subjects))
    if num_texts <= max(4, num_subjects / 4):
        return False
    return len(np.unique(subjects.astype(np.int64) * num_texts + codes)) == num_subjects


def _check_static(name: str, cells: Cells, subjects: np.ndarray) -> None:
    """Raise if a subject has several values in a table without times. Such rows would escape a cut-off."""
    codes, texts = cells.categories(name)
    is_filled = np.array([bool(text) for text in texts], bool)[codes]
    owners = np.unique(np.column_stack([subjects, codes])[is_filled], axis=0)[:, 0]
    repeated = owners[1:][owners[1:] == owners[:-1]]
    if repeated.size:
        location = cells.table.location(int((subjects == repeated[0]).argmax()))
        raise DataError(
            f"{location}: this subject has several values of {name}, but the table has no column that is known to "
            "hold times. Name it, with time=."
        )
