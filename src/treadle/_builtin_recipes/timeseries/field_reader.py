"""Finding a subject's fields among the columns and a long table's variables: labels, group, split, start and event."""

from collections.abc import Sequence

import numpy as np

from treadle.recipes.tables import column_key, unify_spellings

from .cells import Cells
from .layout import SPLIT_HEADINGS, TableLayout
from .settings import TimeseriesSettings
from .subject_fields import FieldCells, SubjectFields
from .table import Table, find_in
from .timeline import Timeline
from .times import Times, read_times, unit_of_numbers
from .units import VariableCells
from .variables import VariableReader

# Keys of fields. No column's key has a space.
_START_TIME = "start time"
_EVENT_TIME = "event time"


class FieldReader:
    """Reads the fields of all tables. Its methods take subjects as the numbers that `SubjectIndex` gave them."""

    def __init__(
        self,
        settings: TimeseriesSettings,
        labels: Sequence[str],
        group: str | None,
        timeline: Timeline,
        variables: VariableReader,
    ) -> None:
        self._settings = settings
        self._labels = labels
        self._group = group
        self._timeline = timeline
        self._variables = variables
        self._names = [name for name in (*labels, group, settings.event_time, settings.start_column()) if name]
        self._fields = SubjectFields()
        self.are_events_dated = False

    def columns(self, table: Table) -> list[str]:
        """Return the headings of the table's fields."""
        headings = [*(table.find([name]) for name in self._names), self._split_column(table)]
        return list(dict.fromkeys(filter(None, headings)))

    def is_field(self, name: str) -> bool:
        """Return whether `name` is a label, the group, the event time or the start."""
        return column_key(name) in map(column_key, self._names)

    def add_columns(self, layout: TableLayout, cells: Cells, subjects: np.ndarray) -> None:
        """Read the table's `columns`, or for lack of a column of splits those that its files' paths name."""
        table = layout.table
        rows = np.arange(len(table), dtype=np.int32)
        split_column = self._split_column(table)
        for heading in self.columns(table):
            source = FieldCells(cells, heading, rows, subjects)
            if heading == split_column:
                self._fields.add_splits(source)
            else:
                self.add(heading, source)
        if not split_column and any(layout.file_splits):
            for subject, file in np.unique(np.column_stack([subjects, table.file_indices()]), axis=0).tolist():
                if split := layout.file_splits[file]:
                    self._fields.set_split(subject, split, str(table.paths[file]))

    def add(self, name: str, source: FieldCells, long_times: np.ndarray | None = None) -> None:
        """Read a label, the group, the event time or the start.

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
            self.are_events_dated = times.kind == "dates"
            self._fields.add_times(_EVENT_TIME, source, self._timeline.convert_event_times(times)[rows])
        if is_named(settings.start_column()):
            if long_times is None:
                starts = self._timeline.convert_starts(read_times(cells, heading, settings))
            else:
                starts = long_times
            self._fields.add_times(_START_TIME, source, starts)

    def texts(self, subjects: Sequence[int]) -> dict[str, list[str | None]]:
        """Return these subjects' labels, splits and groups, by the `column_key` of the headings."""
        fields = self._fields.texts(subjects)
        fields.pop(_START_TIME, None)
        fields.pop(_EVENT_TIME, None)
        if groups := fields.get(column_key(self._group or "")):
            names = unify_spellings(filter(None, groups), spelling=self._settings.spelling, what="groups")
            groups[:] = [group and names[group] for group in groups]
        return fields

    def start_times(self, subjects: Sequence[int]) -> np.ndarray | None:
        return self._fields.times(_START_TIME, subjects)

    def event_times(self, subjects: Sequence[int]) -> np.ndarray | None:
        return self._fields.times(_EVENT_TIME, subjects)

    def _split_column(self, table: Table) -> str | None:
        heading = table.find(SPLIT_HEADINGS)
        if not heading or self.is_field(heading) or find_in(self._settings.exclude, [heading]):
            return None
        return heading
