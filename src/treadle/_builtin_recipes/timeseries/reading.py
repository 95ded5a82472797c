"""Reading a user's tables into `Records`: each column becomes a variable or a subject's field, or is left out."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from treadle.errors import DataError, SettingError, did_you_mean
from treadle.recipes.outputs import Say
from treadle.recipes.tables import column_key, names_individual, text_encoding, unify_spellings

from .cells import Cells
from .facts import TimeseriesFacts
from .identifiers import has_personal_heading
from .layout import SPLIT_HEADINGS, TableLayout, find_label_column, list_headings, load_tables, without_label_times
from .records import Records, Variable
from .settings import TimeseriesSettings
from .subject_columns import ID_HEADINGS, find_group_column
from .subject_fields import FieldCells, SubjectFields
from .subject_index import SubjectIndex
from .time_columns import review_time_column
from .timeline import TIME_DECIMALS, Timeline, are_staggered
from .times import Times, read_date_and_clock, read_times, unit_of_numbers
from .units import VariableCells
from .variable_keys import VariableKeys, assign_keys
from .variables import VariableReader

_ROW_COUNTERS = {"rownames", "index", "unnamed0", "row", "rowid"}
_PHYSIONET_HEADER = ["Time", "Parameter", "Value"]

# Keys of fields. No column's key has a space.
_START_TIME = "start time"
_EVENT_TIME = "event time"


def read_records(
    sources: Sequence[Path], settings: TimeseriesSettings, facts: TimeseriesFacts, say: Say, note_finding: Say
) -> Records:
    """Return all that the tables say of their subjects.

    Args:
        sources: CSV and Parquet files, and folders of them.
        settings: The recipe's settings.
        facts: Those of the run, by which other data is read as its training data was. Empty for a new run.
        say: Is told how the tables were understood.
        note_finding: Is told what may bear on the score.
    """
    is_new_run = "variables" not in facts
    with text_encoding(settings.encoding):
        layouts = load_tables(sources, settings, say, facts)
    labels = settings.label or facts.get("label") or [find_label_column(layouts)]
    layouts = without_label_times(layouts, labels)
    missing = _missing_markers(layouts, settings)
    parsers = [Cells(layout.table, missing, settings.decimal, has_units=settings.units != "text") for layout in layouts]

    keys = VariableKeys({})
    if is_new_run or "columns" in facts:  # a run without this fact keeps the reading that it was trained with
        layouts = [
            _with_reviewed_time(layout, cells, settings, facts) for layout, cells in zip(layouts, parsers, strict=True)
        ]
        keys = _variable_keys(layouts, parsers, settings, facts)
    if is_new_run:
        for layout in layouts:
            say(str(layout))

    all_times = [_read_row_times(layout, cells, settings) for layout, cells in zip(layouts, parsers, strict=True)]
    timeline = Timeline([times for times in all_times if times], settings, facts.get("times"))
    group = settings.group or facts.get("group")
    if is_new_run and not group:
        taken = [*labels, *settings.exclude, *settings.named_inputs(), *settings.categorical]
        group = find_group_column([(layout.table, layout.subject) for layout in layouts], taken)

    builder = _RecordsBuilder(settings, facts, labels, group, timeline, keys, note_finding)
    for layout, cells, times in zip(layouts, parsers, all_times, strict=True):
        builder.add_table(layout, cells, times)
    if is_new_run:
        builder.check_named_variables()
    return builder.build(layouts)


def _missing_markers(layouts: Sequence[TableLayout], settings: TimeseriesSettings) -> Sequence[str]:
    if settings.missing is not None:
        return settings.missing
    is_physionet = any(layout.table.header == _PHYSIONET_HEADER and not layout.subject for layout in layouts)
    return ["-1"] if is_physionet else []


def _with_reviewed_time(
    layout: TableLayout, cells: Cells, settings: TimeseriesSettings, facts: TimeseriesFacts
) -> TableLayout:
    if not layout.time or layout.clock or layout.table.find(settings.time or ()):
        return layout
    stored = facts.get("columns", {}).get("times", [])
    time, clock = review_time_column(layout.time, cells, layout.subject, settings, stored)
    return layout._replace(time=time, clock=clock)


def _variable_keys(
    layouts: Sequence[TableLayout], parsers: Sequence[Cells], settings: TimeseriesSettings, facts: TimeseriesFacts
) -> VariableKeys:
    headers = []
    long_names = []
    for layout, cells in zip(layouts, parsers, strict=True):
        special = (layout.subject, layout.time, layout.clock)
        headers.append([name for name in layout.table.header if name not in special])
        if layout.variable:
            long_names += cells.distinct_texts(layout.variable)
    stored = {key: encoding["name"] for key, encoding in facts.get("variables", {}).items()}
    return assign_keys(headers, long_names, stored, settings.spelling)


def _read_row_times(layout: TableLayout, cells: Cells, settings: TimeseriesSettings) -> Times | None:
    if not layout.time:
        return None
    if layout.clock:
        return read_date_and_clock(cells, layout.time, layout.clock, settings)
    return read_times(cells, layout.time, settings)


class _RecordsBuilder:
    """Collects variables and fields table by table, and then joins them by the subject."""

    def __init__(
        self,
        settings: TimeseriesSettings,
        facts: TimeseriesFacts,
        labels: Sequence[str],
        group: str | None,
        timeline: Timeline,
        keys: VariableKeys,
        note_finding: Say,
    ) -> None:
        self._settings = settings
        self._labels = labels
        self._group = group
        self._timeline = timeline
        self._key = keys
        self._note_finding = note_finding
        self._cutoff = timeline.convert_setting("cutoff")
        self._horizon = timeline.convert_setting("horizon")
        self._stored_keys = set(facts.get("variables", ()))
        self._input_keys = set(map(keys, settings.named_inputs()))

        self._subjects = SubjectIndex(settings.spelling)
        self._variables = VariableReader(settings, facts, keys)
        self._fields = SubjectFields()
        self._seen_names: dict[str, str] = {}  # of all that could be variables, by key
        self._unused_columns: list[str] = []
        self._identifiers: list[str] = []
        self._earliest_times: list[np.ndarray] = []  # for each table, of each subject that was known by then
        self._are_events_dated = False

    def add_table(self, layout: TableLayout, cells: Cells, times: Times | None) -> None:
        table = layout.table
        subjects = self._subjects.add_table(cells, layout.subject)
        rows = np.arange(len(table), dtype=np.int32)
        field_columns = self._add_field_columns(layout, cells, rows, subjects)
        row_times = self._convert_row_times(times, cells) if times else np.full(len(table), np.nan)
        earliest = np.full(len(self._subjects), np.inf)
        np.fmin.at(earliest, subjects, row_times)
        self._earliest_times.append(earliest)

        # Beside a label, a column is likely known only afterwards. Beside a value, it is a remark.
        only_if_named = layout.variable or (not layout.time and table.find(self._labels))
        unit_columns = {} if self._settings.units == "text" else layout.unit_columns()
        special = {layout.subject, layout.time, layout.clock, layout.variable, layout.value}
        special.update(field_columns, unit_columns.values())
        for name in table.header:
            if name in special or column_key(name) in _ROW_COUNTERS:
                continue
            self._seen_names[self._key(name)] = name
            if only_if_named and self._key(name) not in self._input_keys:
                self._unused_columns.append(name)
            elif self._accept_variable(name):
                if not layout.time:
                    _check_static(name, cells, subjects)
                column = VariableCells(cells, name, rows, *cells.numbers(name, np.float32), unit_columns.get(name))
                self._variables.add(name, subjects, row_times, column)
        if layout.variable and layout.value:
            values, is_text = cells.numbers(layout.value, np.float32)
            column = VariableCells(cells, layout.value, rows, values, is_text, unit_columns.get(layout.value))
            self._add_long_table(layout.variable, column, subjects, row_times)

    def check_named_variables(self) -> None:
        """Raise a `SettingError` if a setting names a variable that no table has."""
        settings = self._settings
        label_keys = set(map(self._key, self._labels))
        names_by_setting = {
            "inputs": [name for name in settings.named_inputs() if name != "time"],
            "exclude": settings.exclude,
            "categorical": settings.categorical,
            "units": [name for name in settings.named_units() if self._key(name) not in label_keys],
        }
        for setting, names in names_by_setting.items():
            for name in names:
                if self._key(name) not in self._seen_names:
                    suggestion = did_you_mean(name, self._seen_names.values())
                    raise SettingError(f"{setting} names {name!r}, which is no variable.{suggestion}")

    def build(self, layouts: Sequence[TableLayout]) -> Records:
        """Return the records. Subjects and variables are sorted, so the order of rows and columns changes nothing."""
        numbers_by_name = self._subjects.sorted_numbers()
        names = list(numbers_by_name)
        numbers = list(numbers_by_name.values())
        sorted_index = np.argsort(numbers).astype(np.int32)  # by a subject's number
        variables = {
            key: variable._replace(subjects=sorted_index[variable.subjects])
            for key, variable in self._variables.variables().items()
        }
        fields = self._fields.values(numbers)
        if groups := fields.get(column_key(self._group or "")):
            group_names = unify_spellings(filter(None, groups), spelling=self._settings.spelling, what="groups")
            groups[:] = [group and group_names[group] for group in groups]
        event_times = np.array(fields.pop(_EVENT_TIME), float) if _EVENT_TIME in fields else None

        first_times = self._first_times(sorted_index)
        if start_column := self._settings.start_column():
            starts = _starts_in_column(start_column, fields.pop(_START_TIME, None), first_times, names, layouts)
        else:
            self._check_time_zero_is_known(variables, layouts)
            starts = first_times
        if start_column or self._timeline.has_dates or self._settings.start == "first":
            for key, variable in variables.items():
                variables[key] = variable._replace(
                    times=(variable.times - starts[variable.subjects]).round(TIME_DECIMALS)
                )
            if event_times is not None and self._are_events_dated:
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
            times=dict(self._timeline.fact),
            columns={
                "subjects": list(dict.fromkeys(layout.subject for layout in layouts if layout.subject)),
                "times": [[layout.time, layout.clock] for layout in layouts if layout.time],
            },
            units=self._variables.units,
            unused_columns=self._unused_columns,
            identifiers=list(dict.fromkeys(self._identifiers)),
            by_file=any(not layout.subject for layout in layouts),
            is_long=any(layout.variable for layout in layouts),
        )

    def _first_times(self, sorted_index: np.ndarray) -> np.ndarray:
        """Return the time of each subject's first row in any table, or NaN if it has none."""
        first_times = np.full(len(sorted_index), np.inf)
        for times in self._earliest_times:
            np.fmin.at(first_times, sorted_index[: len(times)], times)
        first_times[np.isinf(first_times)] = np.nan
        return first_times

    def _check_time_zero_is_known(self, variables: Mapping[str, Variable], layouts: Sequence[TableLayout]) -> None:
        """Raise a `SettingError` if a cut-off or a horizon counts from a time zero that the times do not tell."""
        settings = self._settings
        has_dates = self._timeline.has_dates
        if settings.start == "zero" and has_dates:
            raise SettingError(
                "start=zero is for times that are numbers. For dates name a column, or give start=first."
            )
        needs_zero = self._cutoff is not None or self._are_events_dated
        is_decided = settings.start or self._stored_keys or settings.time_unit == "plain"
        if needs_zero and not is_decided and (has_dates or _lie_on_a_calendar(variables)):
            setting = "cutoff" if self._cutoff is not None else "horizon"
            times = "dates" if has_dates else "these times"
            or_zero = "" if has_dates else ", or start=zero to take the times as they are"
            raise SettingError(
                f"{setting} counts from each subject's time zero, which {times} do not tell. Name the column that "
                "holds it, such as the admission, as start=NAME; or give start=first to count from a subject's first "
                f"row{or_zero}. There are: {list_headings(layouts)}."
            )

    def _add_field_columns(
        self, layout: TableLayout, cells: Cells, rows: np.ndarray, subjects: np.ndarray
    ) -> list[str]:
        """Read the table's labels, groups, start times, event times and splits. Return those columns' headings."""
        table = layout.table
        names = [*self._labels, self._group, self._settings.event_time, self._settings.start_column()]
        headings = list(dict.fromkeys(heading for name in names if name and (heading := table.find([name]))))
        for heading in headings:
            self._add_field(heading, FieldCells(cells, heading, rows, subjects))
        split_column = table.find(SPLIT_HEADINGS)
        if split_column and split_column not in headings and not self._is_excluded(split_column):
            self._fields.add_splits(FieldCells(cells, split_column, rows, subjects))
            return [*headings, split_column]
        if any(layout.file_splits):
            for subject, file in np.unique(np.column_stack([subjects, table.file_indices()]), axis=0).tolist():
                if split := layout.file_splits[file]:
                    self._fields.set_split(subject, split, str(table.paths[file]))
        return headings

    def _add_field(self, name: str, source: FieldCells, long_times: np.ndarray | None = None) -> bool:
        """Read `name` if it is a label, the group, the event time or the start. Return whether it is.

        `long_times` are the times of the source's rows, if `name` is one of a long table's variables.
        """
        settings = self._settings
        cells, heading, rows, _ = source
        key = column_key(name)
        use_markers = bool(settings.missing)

        def is_named(role: str | None) -> bool:
            return role is not None and column_key(role) == key

        if any(map(is_named, self._labels)):
            values, is_text = cells.numbers(heading, use_markers=use_markers)
            column = VariableCells(cells, heading, rows, values[rows], is_text[rows])
            self._fields.add_labels(key, source, self._variables.read_label(name, column))
        elif is_named(self._group):
            self._fields.add_groups(key, source)
        if is_named(settings.event_time):
            if long_times is None:
                times = read_times(cells, heading, settings, use_markers=use_markers)
            else:
                values = cells.numbers(heading, use_markers=use_markers)[0]
                times = Times(values, "numbers", unit_of_numbers(name, settings), f"{cells.table}, variable {name}")
            self._are_events_dated = times.kind == "dates"
            self._fields.add_times(_EVENT_TIME, source, self._timeline.convert_event_times(times)[rows])
        if is_named(settings.start_column()):
            if long_times is None:
                starts = self._timeline.convert_starts(read_times(cells, heading, settings))
            else:
                starts = long_times
            self._fields.add_times(_START_TIME, source, starts)
        return any(map(is_named, [*self._labels, self._group, settings.event_time, settings.start_column()]))

    def _accept_variable(self, name: str) -> bool:
        """Return whether to read `name` as a variable. One that identifies subjects is listed as such."""
        key = self._key(name)
        if self._is_excluded(name):
            return False
        if self._stored_keys:
            return key in self._stored_keys
        if key in self._input_keys or self._settings.has_only_named_inputs():
            return key in self._input_keys
        is_id = column_key(name) in ID_HEADINGS
        is_category = key in map(self._key, self._settings.categorical)
        if has_personal_heading(name) or (names_individual(name) and not is_id and not is_category):
            self._identifiers.append(name)
            return False
        return not is_id

    def _is_excluded(self, name: str) -> bool:
        self._seen_names.setdefault(self._key(name), name)  # so that `exclude` may name the column of splits
        return self._key(name) in map(self._key, self._settings.exclude)

    def _convert_row_times(self, times: Times, cells: Cells) -> np.ndarray:
        """Return the times in the run's unit, with infinity in a row that has none."""
        values = self._timeline.convert(times)
        untimed = np.flatnonzero(np.isnan(values))
        if not untimed.size:
            return values
        location = cells.table.location(untimed[0])
        self._note_finding(f"{untimed.size:,} row(s) have no time, and are left out: {location}.")
        return np.nan_to_num(values, nan=np.inf)

    def _add_long_table(self, heading: str, column: VariableCells, subjects: np.ndarray, times: np.ndarray) -> None:
        """Split the `column` of values by the variables that the column `heading` names, and add each."""
        codes, texts = column.cells.categories(heading)
        if not self._stored_keys and _identifies_subjects(codes, len(texts), subjects):
            cause = f"is taken for a variable's name, but each subject has its own. Give exclude={heading!r}"
            raise column.cells.error(0, heading, cause)
        names = {self._key(text): text for text in reversed(texts)}  # each variable's first spelling
        self._seen_names |= names
        numbers = {key: number for number, key in enumerate(names)}
        codes = np.array([numbers[self._key(text)] for text in texts], np.int32)[codes]
        ends = np.bincount(codes, minlength=len(names)).cumsum()
        rows_by_variable = np.split(np.argsort(codes, kind="stable"), ends)
        for name, rows in zip(names.values(), rows_by_variable, strict=False):
            is_field = self._add_field(
                name, FieldCells(column.cells, column.heading, rows, subjects[rows]), times[rows]
            )
            if name and not is_field and self._accept_variable(name):
                selected = column._replace(rows=rows, values=column.values[rows], is_text=column.is_text[rows])
                self._variables.add(name, subjects[rows], times[rows], selected)


def _starts_in_column(
    column: str,
    values: Sequence[float | None] | None,
    first_times: np.ndarray,
    names: Sequence[str],
    layouts: Sequence[TableLayout],
) -> np.ndarray:
    """Return each subject's time zero, from the `values` of the column. Raise if a subject with rows has none."""
    if values is None:
        raise SettingError(f"start={column} names no column with times in it. There are: {list_headings(layouts)}.")
    starts = np.array(values, float)
    lacks_start = np.isnan(starts) & np.isfinite(first_times)
    if lacks_start.any():
        name = names[lacks_start.argmax()]
        raise DataError(f"The subject {name} has no {column}, from which its times are to count.")
    return starts


def _identifies_subjects(codes: np.ndarray, num_texts: int, subjects: np.ndarray) -> bool:
    """Return whether each subject has just one of a column's texts, and few share one."""
    num_subjects = len(np.unique(subjects))
    if num_texts <= max(4, num_subjects / 4):
        return False
    return len(np.unique(subjects.astype(np.int64) * num_texts + codes)) == num_subjects


def _lie_on_a_calendar(variables: Mapping[str, Variable]) -> bool:
    """Return whether the subjects' series are staggered, going by the variable that is observed most."""
    if not variables:
        return False
    fullest = max(variables.values(), key=lambda variable: np.isfinite(variable.times).sum())
    timed = fullest.where(np.isfinite(fullest.times))
    return are_staggered(timed.subjects, timed.times)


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
