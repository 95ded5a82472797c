"""From the tables' columns to records."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from treadle._formats.headings import names_individual
from treadle._formats.labels import is_missing, is_unknown_identity, label_key, unify_spellings
from treadle._formats.tables import column_key, text_encoding
from treadle._recipes.image.samples import Say
from treadle._recipes.timeseries import layout
from treadle._recipes.timeseries.cells import Cells
from treadle._recipes.timeseries.identifiers import has_personal_heading
from treadle._recipes.timeseries.notes import Notes
from treadle._recipes.timeseries.records import Records, Variable
from treadle._recipes.timeseries.settings import TimeseriesSettings
from treadle._recipes.timeseries.subject_columns import ID_HEADINGS, find_group_column, is_constant_per_subject
from treadle._recipes.timeseries.time_columns import review_time_column
from treadle._recipes.timeseries.timeline import DECIMALS, Timeline, are_staggered
from treadle._recipes.timeseries.times import Times, read_date_and_clock, read_times, unit_of_numbers
from treadle._recipes.timeseries.variable_keys import VariableKeys, assign_keys
from treadle._recipes.timeseries.variables import Column, VariableReader
from treadle._vision.files import composed, natural_order
from treadle.errors import DataError, SettingError, nearest

_COUNTERS = {"rownames", "index", "unnamed0", "row", "rowid"}
_TOTALS = {"total", "totals", "grandtotal", "sum", "mean", "average"}
_START, _EVENT_TIME = "start time", "event time"  # no column's key has a space


def read_records(
    sources: Sequence[Path], settings: TimeseriesSettings, facts: Mapping[str, Any], say: Say, note_finding: Say
) -> Records:
    """`facts` are empty until a run has learned them."""
    with text_encoding(settings.encoding):
        parts = layout.read_parts(sources, settings, say, facts)
    label = settings.label or facts.get("label") or _usual_label(parts)
    parts = [_without_time_of_label(part, parts, label) for part in parts]
    is_physionet = any(part.table.header == ["Time", "Parameter", "Value"] and not part.subject for part in parts)
    missing = ("-1",) if settings.missing is None and is_physionet else settings.missing or ()
    cells = [Cells(part.table, missing, settings.decimal, has_units=settings.units != "text") for part in parts]
    is_new = "variables" not in facts
    keys = VariableKeys({})
    if is_new or "columns" in facts:  # a run without this fact keeps the reading that it was trained with
        parts = [_with_reviewed_time(part, each, settings, facts) for part, each in zip(parts, cells, strict=True)]
        keys = _variable_keys(parts, cells, settings, facts)
    for part in parts if is_new else ():
        say(str(part))
    times = [_times_of(part, each, settings) for part, each in zip(parts, cells, strict=True)]
    timeline = Timeline([each for each in times if each], settings, facts.get("times"))
    group = settings.group or (_group_column(parts, label, settings) if is_new else facts.get("group"))
    reader = _Reader(settings, facts, label, group, timeline, keys, note_finding)
    for part, part_cells, part_times in zip(parts, cells, times, strict=True):
        reader.add(part, part_cells, part_times)
    if is_new:
        reader.check_names()
    return reader.records(parts)


def _usual_label(parts: Sequence[layout.Part]) -> list[str]:
    found = [part.table.find(layout.LABEL) for part in sorted(parts, key=lambda part: bool(part.time))]
    for part in (part for part in parts if not part.time):
        others = [name for name in part.table.header if name not in (part.subject, part.table.find(layout.SPLIT))]
        found += others if len(others) == 1 else []
    if label := next(filter(None, found), None):
        return [label]
    raise SettingError(f"Say which column is to be predicted, as label=NAME. There are: {_headings(parts)}.")


def _headings(parts: Sequence[layout.Part]) -> str:
    return ", ".join(list(dict.fromkeys(name for part in parts for name in part.table.header))[:40])


def _without_time_of_label(part: layout.Part, parts: Sequence[layout.Part], label: Sequence[str]) -> layout.Part:
    """A table of labels may have a time of its own, as of discharge."""
    has_company = sum(bool(other.time) for other in parts) > 1
    if has_company and part.subject and part.time and not part.variable and part.table.find(label):
        return (
            part._replace(time=None, clock=None)
            if is_constant_per_subject(part.table, part.subject, part.time)
            else part
        )
    return part


def _with_reviewed_time(
    part: layout.Part, cells: Cells, settings: TimeseriesSettings, facts: Mapping[str, Any]
) -> layout.Part:
    if not part.time or part.clock or part.table.find(settings.time or ()):
        return part
    stored = facts.get("columns", {}).get("times", [])
    time, clock = review_time_column(part.time, cells, part.subject, settings, stored)
    return part._replace(time=time, clock=clock)


def _variable_keys(
    parts: Sequence[layout.Part], cells: Sequence[Cells], settings: TimeseriesSettings, facts: Mapping[str, Any]
) -> VariableKeys:
    headers = []
    long_names = []
    for part, part_cells in zip(parts, cells, strict=True):
        headers.append([name for name in part.table.header if name not in (part.subject, part.time, part.clock)])
        if part.variable:
            long_names += part_cells.distinct_texts(part.variable)
    stored = {key: entry["name"] for key, entry in facts.get("variables", {}).items()}
    return assign_keys(headers, long_names, stored, settings.spelling)


def _group_column(parts: Sequence[layout.Part], label: Sequence[str], settings: TimeseriesSettings) -> str | None:
    taken = [*label, *settings.exclude, *settings.named_inputs(), *settings.categorical]
    return find_group_column([(part.table, part.subject) for part in parts], taken)


def _times_of(part: layout.Part, cells: Cells, settings: TimeseriesSettings) -> Times | None:
    if part.time and part.clock:
        return read_date_and_clock(cells, part.time, part.clock, settings)
    return read_times(cells, part.time, settings) if part.time else None


class _Reader:
    def __init__(
        self,
        settings: TimeseriesSettings,
        facts: Mapping[str, Any],
        label: Sequence[str],
        group: str | None,
        timeline: Timeline,
        keys: VariableKeys,
        note_finding: Say,
    ) -> None:
        self._settings = settings
        self._stored = set(facts.get("variables", ()))
        self._label = label
        self._key = keys
        self._group = group
        self._timeline = timeline
        self._note_finding = note_finding
        self._cutoff = timeline.length("cutoff")
        self._horizon = timeline.length("horizon")
        self._named = set(map(self._key, settings.named_inputs()))
        self._variables = VariableReader(settings, facts, keys)
        self._notes = Notes()
        self._subjects: dict[str, int] = {}
        self._spellings: list[str] = []
        self._seen: dict[str, str] = {}
        self._passed_over: list[str] = []
        self._identifiers: list[str] = []
        self._first_rows: list[np.ndarray] = []  # for each table, the earliest time of each subject so far
        self._are_events_dated = False

    def add(self, part: layout.Part, cells: Cells, times: Times | None) -> None:
        table = part.table
        subjects = self._subjects_of(part, cells)
        rows = np.arange(len(table), dtype=np.int32)
        noted = self._add_notes(part, cells, rows, subjects)
        row_times = self._row_times(times, cells) if times else np.full(len(table), np.nan)
        first = np.full(len(self._subjects), np.inf)
        np.fmin.at(first, subjects, row_times)
        self._first_rows.append(first)
        # Beside a label, a column is likely known only afterwards. Beside a value, it is a remark.
        is_doubtful = part.variable or (not part.time and table.find(self._label))
        unit_columns = {} if self._settings.units == "text" else layout.unit_columns(part)
        special = {part.subject, part.time, part.clock, part.variable, part.value, *noted, *unit_columns.values()}
        for name in (name for name in table.header if name not in special and column_key(name) not in _COUNTERS):
            self._seen[self._key(name)] = name
            if is_doubtful and self._key(name) not in self._named:
                self._passed_over.append(name)
            elif self._is_wanted(name):
                if not part.time:
                    _require_static(name, cells, subjects)
                column = Column(cells, name, rows, *cells.numbers(name, np.float32), unit_columns.get(name))
                self._variables.add(name, subjects, row_times, column)
        if part.variable and part.value:
            column = Column(cells, part.value, rows, *cells.numbers(part.value, np.float32))
            self._add_long(
                part.variable, column._replace(unit_column=unit_columns.get(part.value)), subjects, row_times
            )

    def check_names(self) -> None:
        settings = self._settings
        units = settings.units if isinstance(settings.units, dict) else {}
        given = {
            "inputs": [name for name in settings.named_inputs() if name != "time"],
            "exclude": settings.exclude,
            "categorical": settings.categorical,
            "units": [name for name in units if self._key(name) not in map(self._key, self._label)],
        }
        for setting, names in given.items():
            for name in (name for name in names if self._key(name) not in self._seen):
                raise SettingError(
                    f"{setting} names {name!r}, which is no variable.{nearest(name, self._seen.values())}"
                )

    def records(self, parts: Sequence[layout.Part]) -> Records:
        """Subjects and variables are put in order, so that the order of rows and columns changes nothing."""
        spelt = unify_spellings(self._spellings, spelling=self._settings.spelling, what="subjects")
        numbered = {spelt[text]: self._subjects[self._subject_key(text)] for text in self._spellings}
        names = sorted(numbered, key=lambda name: (natural_order(name), name))
        numbers = [numbered[name] for name in names]
        places = np.argsort(numbers).astype(np.int32)
        variables = {
            key: variable._replace(subjects=places[variable.subjects])
            for key, variable in self._variables.variables().items()
        }
        notes = self._notes.by_key(numbers)
        if groups := notes.get(column_key(self._group or "")):
            spelt = unify_spellings(filter(None, groups), spelling=self._settings.spelling, what="groups")
            groups[:] = [group and spelt[group] for group in groups]
        event_times = np.array(notes.pop(_EVENT_TIME), float) if _EVENT_TIME in notes else None
        starts = self._starts(parts, names, places, notes.pop(_START, None), variables)
        if starts is not None:
            for key, variable in variables.items():
                variables[key] = variable._replace(times=(variable.times - starts[variable.subjects]).round(DECIMALS))
            if event_times is not None and self._are_events_dated:
                event_times = (event_times - starts).round(DECIMALS)
        return Records(
            subjects=names,
            variables=variables,
            notes=notes,
            label=self._label,
            group=self._group,
            event_times=event_times,
            cutoff=self._cutoff,
            horizon=self._horizon,
            times=dict(self._timeline.fact),
            units=self._variables.units,
            passed_over=self._passed_over,
            identifiers=list(dict.fromkeys(self._identifiers)),
            by_file=any(not part.subject for part in parts),
            is_long=any(part.variable for part in parts),
            variable_key=self._key,
            columns={
                "subjects": list(dict.fromkeys(part.subject for part in parts if part.subject)),
                "times": [[part.time, part.clock] for part in parts if part.time],
            },
        )

    def _starts(
        self,
        parts: Sequence[layout.Part],
        names: Sequence[str],
        places: np.ndarray,
        given: Sequence[float | None] | None,
        variables: Mapping[str, Variable],
    ) -> np.ndarray | None:
        """Each subject's time zero, or `None` if the times stay as they are."""
        settings = self._settings
        first = np.full(len(names), np.inf)
        for times in self._first_rows:
            np.fmin.at(first, places[: len(times)], times)
        first[np.isinf(first)] = np.nan
        if column := settings.start_column():
            if given is None:
                raise SettingError(f"start={column} names no column with times in it. There are: {_headings(parts)}.")
            starts = np.array(given, float)
            for place in np.flatnonzero(np.isnan(starts) & np.isfinite(first)).tolist():
                raise DataError(f"The subject {names[place]} has no {column}, from which its times are to count.")
            return starts
        is_dates = self._timeline.is_dates
        if settings.start == "zero" and is_dates:
            raise SettingError(
                "start=zero is for times that are numbers. For dates name a column, or give start=first."
            )
        needs_zero = self._cutoff is not None or self._are_events_dated
        is_asked = needs_zero and not (settings.start or self._stored or settings.time_unit == "plain")
        if is_asked and (is_dates or _lie_on_a_calendar(variables)):
            raise SettingError(
                f"{'cutoff' if self._cutoff is not None else 'horizon'} counts from each subject's time zero, which "
                f"{'dates' if is_dates else 'these times'} do not tell. Name the column that holds it, such as the "
                "admission, as start=NAME; or give start=first to count from a subject's first row"
                f"{'' if is_dates else ', or start=zero to take the times as they are'}. There are: {_headings(parts)}."
            )
        return first if is_dates or settings.start == "first" else None

    def _add_notes(self, part: layout.Part, cells: Cells, rows: np.ndarray, subjects: np.ndarray) -> list[str]:
        """Gives the columns that it has read."""
        table = part.table
        wanted = [*self._label, self._group, self._settings.event_time, self._settings.start_column()]
        noted = list(dict.fromkeys(found for name in wanted if name and (found := table.find([name]))))
        for name in noted:
            self._note(name, cells, name, rows, subjects)
        if (split := table.find(layout.SPLIT)) and split not in noted and not self._is_excluded(split):
            self._notes.add_splits(cells, split, rows, subjects)
            return [*noted, split]
        if any(part.splits):
            for subject, file in np.unique(np.column_stack([subjects, table.files()]), axis=0).tolist():
                if named := part.splits[file]:
                    self._notes.set_split(subject, named, str(table.paths[file]))
        return noted

    def _note(
        self, name: str, cells: Cells, column: str, rows: np.ndarray, subjects: np.ndarray, at: np.ndarray | None = None
    ) -> bool:
        """Whether `name` is one of those that are noted. `at` are the times of these rows of a long table."""
        settings = self._settings
        key = column_key(name)
        roles = [self._group, settings.event_time, settings.start_column()]
        is_group, is_event_time, is_start = (role is not None and key == column_key(role) for role in roles)
        is_label = key in map(column_key, self._label)
        if is_label:
            values, is_text = cells.numbers(column, marked=bool(settings.missing))
            measured = self._variables.label(name, Column(cells, column, rows, values[rows], is_text[rows]))
            self._notes.add_labels(key, cells, column, rows, subjects, measured)
        elif is_group:
            self._notes.add_groups(key, cells, column, rows, subjects)
        if is_event_time:
            if at is None:
                times = read_times(cells, column, settings, marked=bool(settings.missing))
            else:
                values = cells.numbers(column, marked=bool(settings.missing))[0]
                times = Times(values, "numbers", unit_of_numbers(name, settings), f"{cells.table}, variable {name}")
            self._are_events_dated = times.kind == "dates"
            self._notes.add_times(_EVENT_TIME, cells, column, rows, subjects, self._timeline.event_times(times)[rows])
        if is_start:
            starts = self._timeline.starts(read_times(cells, column, settings)) if at is None else at
            self._notes.add_times(_START, cells, column, rows, subjects, starts)
        return is_label or is_group or is_event_time or is_start

    def _is_wanted(self, name: str) -> bool:
        key = self._key(name)
        if self._is_excluded(name):
            return False
        if self._stored:
            return key in self._stored
        if key in self._named or self._settings.has_only_named_inputs():
            return key in self._named
        is_id = column_key(name) in ID_HEADINGS
        is_category = key in map(self._key, self._settings.categorical)
        if has_personal_heading(name) or (names_individual(name) and not is_id and not is_category):
            self._identifiers.append(name)
            return False
        return not is_id

    def _is_excluded(self, name: str) -> bool:
        self._seen.setdefault(self._key(name), name)
        return self._key(name) in map(self._key, self._settings.exclude)

    def _subject_key(self, text: str) -> str:
        return text if self._settings.spelling == "exact" else label_key(text)

    def _subjects_of(self, part: layout.Part, cells: Cells) -> np.ndarray:
        table = part.table
        is_exact = self._settings.spelling == "exact"
        places, names = (
            cells.categories(part.subject) if part.subject else (table.files(), [composed(p.stem) for p in table.paths])
        )
        for blank in np.flatnonzero(list(map(is_missing if is_exact else is_unknown_identity, names))):
            raise DataError(f"{table.place(int((places == blank).argmax()))}: the row names no subject.")
        if part.subject and len(places) and column_key(names[places[-1]]) in _TOTALS and places[-1] not in places[:-1]:
            raise DataError(f"{table.place(len(places) - 1)}: this row sums up the others. Remove it.")
        if is_exact:  # pandas writes a column of whole numbers as floats once it has a gap
            names = [re.sub(r"^(-?\d+)[.,]0+$", r"\1", name) for name in names]
        keys = list(map(self._subject_key, names))
        if not part.subject and (twice := [key for key, count in Counter(keys).items() if count > 1]):
            path = table.paths[keys.index(twice[0])]
            raise DataError(f"{path} is one of several files for the subject {path.stem}.")
        self._spellings += names
        return np.array([self._subjects.setdefault(key, len(self._subjects)) for key in keys], np.int32)[places]

    def _row_times(self, times: Times, cells: Cells) -> np.ndarray:
        """Infinite in a row that has none."""
        values = self._timeline.converted(times)
        untimed = np.flatnonzero(np.isnan(values))
        if not untimed.size:
            return values
        self._note_finding(f"{untimed.size:,} row(s) have no time, and are left out: {cells.table.place(untimed[0])}.")
        return np.nan_to_num(values, nan=np.inf)

    def _add_long(self, variable: str, column: Column, subjects: np.ndarray, times: np.ndarray) -> None:
        places, names = column.cells.categories(variable)
        if not self._stored and _names_subjects(places, len(names), subjects):
            cause = f"is taken for a variable's name, but each subject has its own. Give exclude={variable!r}"
            raise column.cells.refusal(0, variable, cause)
        spelt = {self._key(name): name for name in reversed(names)}
        numbers = {key: number for number, key in enumerate(spelt)}
        places = np.array([numbers[self._key(name)] for name in names], np.int32)[places]
        ends = np.bincount(places, minlength=len(spelt)).cumsum()
        self._seen |= spelt
        for name, rows in zip(spelt.values(), np.split(np.argsort(places, kind="stable"), ends), strict=False):
            is_noted = self._note(name, column.cells, column.heading, rows, subjects[rows], times[rows])
            if name and not is_noted and self._is_wanted(name):
                cells = column._replace(rows=rows, values=column.values[rows], is_text=column.is_text[rows])
                self._variables.add(name, subjects[rows], times[rows], cells)


def _names_subjects(places: np.ndarray, count: int, subjects: np.ndarray) -> bool:
    """Whether each subject has just one of a column's `count` texts, and few share one."""
    distinct = len(np.unique(subjects))
    return count > max(4, distinct / 4) and len(np.unique(subjects.astype(np.int64) * count + places)) == distinct


def _lie_on_a_calendar(variables: Mapping[str, Variable]) -> bool:
    fullest = sorted(variables.values(), key=lambda variable: -np.isfinite(variable.times).sum())[:1]
    timed = [variable.where(np.isfinite(variable.times)) for variable in fullest]
    return any(are_staggered(variable.subjects, variable.times) for variable in timed)


def _require_static(name: str, cells: Cells, subjects: np.ndarray) -> None:
    """Rows whose times were not recognised would slip past a cut-off."""
    places, texts = cells.categories(name)
    is_given = np.array([bool(text) for text in texts], bool)[places]
    holders = np.unique(np.column_stack([subjects, places])[is_given], axis=0)[:, 0]
    if (repeated := holders[1:][holders[1:] == holders[:-1]]).size:
        raise DataError(
            f"{cells.table.place(int((subjects == repeated[0]).argmax()))}: this subject has several values of {name}, "
            "but the table has no column that is known to hold times. Name it, with time=."
        )
