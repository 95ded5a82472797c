"""The layout of a user's tables: which files belong together, and which columns hold subjects, times and labels."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from treadle.errors import DataError, SettingError
from treadle.recipes.tables import column_key

from .facts import ReadingRules, TimeseriesFacts
from .files import find_table_files, partition_columns
from .settings import TimeseriesSettings
from .subject_columns import (
    ID_HEADINGS,
    is_constant_per_subject,
    subject_headings,
    subject_instead_of_row_id,
    subject_parts,
)
from .table import Table, find_in, header_of
from .time_columns import TIME_HEADINGS, find_time_columns
from .variable_keys import cautious_key

# The usual headings of each role, the likeliest first.
_VARIABLE_HEADINGS = ["variable", "parameter", "feature", "measure", "measurement", "itemid", "item", "sensor"]
_VARIABLE_HEADINGS += ["test", "name"]
_VALUE_HEADINGS = ["value", "valuenum", "result", "reading"]
_LABEL_HEADINGS = ["inhospitaldeath", "label", "target", "outcome", "y", "class", "status", "death", "died", "event"]
_UNIT_HEADINGS = ["unit", "units", "uom", "valueuom"]
SPLIT_HEADINGS = ["split", "partition", "subset"]


class TableLayout(NamedTuple):
    """A table with the headings of its special columns."""

    table: Table
    subject: str | None
    """`None` if each file is a subject."""
    time: str | None
    """`None` if each row describes a subject, and is no observation."""
    clock: str | None
    """The time of day, where `time` is only the date or the number of the day."""
    variable: str | None
    """In a long table, the column of the variables' names. `value` is that of their values."""
    value: str | None
    file_splits: list[str | None]
    """The split that each file's path names."""
    subject_parts: Sequence[str] = ()
    """The columns that were joined into `subject`, if the setting names several."""

    def __str__(self) -> str:
        if self.clock:
            time = f"the time is {self.time} with {self.clock}"
        elif self.time:
            time = f"the time is {self.time}"
        else:
            time = "it has no times"
        return f"In {self.table} the subject is {self.subject or 'the file'}, and {time}."

    def unit_columns(self) -> dict[str, str]:
        """Map a column to the one that gives its unit: `weight` to `weight_unit`, or the values to `unit`."""
        headings = {column_key(name): name for name in self.table.header}
        units = {}
        for key, name in headings.items():
            for suffix in _UNIT_HEADINGS:
                if key + suffix in headings:
                    units[name] = headings[key + suffix]
        if self.value and (unit := self.table.find(_UNIT_HEADINGS)) and unit != self.subject:
            units.setdefault(self.value, unit)
        return units


class _FileGroup(NamedTuple):
    """Files with the same columns, which make one table."""

    header: list[str]
    partitions: dict[Path, dict[str, str]]
    """For each file, the columns that its folders' names hold."""


def load_tables(
    sources: Sequence[Path],
    settings: TimeseriesSettings,
    say: Callable[[str], None],
    facts: TimeseriesFacts,
    rules: ReadingRules,
) -> list[TableLayout]:
    """Load the tables that have subjects, and find their special columns by the headings.

    Args:
        sources: Files and folders. The file that the setting `labels` names is added.
        settings: The recipe's settings.
        say: Is told of the files that are not used.
        facts: Those of the run, and empty for a new one.
        rules: Those by which the run reads.
    """
    if settings.labels:
        if not Path(settings.labels).exists():
            raise DataError(f"labels={settings.labels} does not exist. It names a file; a column is given as label=.")
        sources = [*sources, Path(settings.labels)]
    splits = find_table_files(sources, say, finds_packed=rules["finds_packed_tables"])
    groups = _group_by_header(list(splits))
    is_new_run = "by_file" not in facts
    if settings.subject:
        headings = subject_parts(settings.subject, [group.header for group in groups])[:1]
    else:
        stored = None if is_new_run else facts["columns"]["subjects"]
        headings = subject_headings([group.header for group in groups], stored)

    num_similar_files = Counter(_header_key(group.header) for group in groups for _ in group.partitions)
    layouts = []
    for header, partitions in groups:
        paths = list(partitions)
        time, clock = find_time_columns(paths[0], header, settings)
        variable, value = _long_columns(header, settings) if time else (None, None)
        # In a long table, `unit` is that of the value.
        subject = find_in(header, [heading for heading in headings if not (variable and heading == "unit")])
        files_are_subjects = num_similar_files[_header_key(header)] > 1 if is_new_run else facts["by_file"]
        if subject or (time and files_are_subjects):
            table = Table(paths, header, partitions)
            layouts.append(TableLayout(table, subject, time, clock, variable, value, [splits[path] for path in paths]))
        elif len(groups) > 1 and header[:1] != ["predicted_for"]:
            say(f"{paths[0]} is passed over: it has no column for the subject.")

    if not any(layout.time and len(layout.table) for layout in layouts):
        raise _no_series_error(sources[0], groups)
    return _without_row_ids(layouts, headings) if is_new_run else layouts


def find_label_column(layouts: Sequence[TableLayout]) -> str:
    """Return the column with a label's usual heading, or else the only column of a table without times."""
    for layout in sorted(layouts, key=lambda layout: bool(layout.time)):
        if label := layout.table.find(_LABEL_HEADINGS):
            return label
    for layout in layouts:
        special = (layout.subject, layout.table.find(SPLIT_HEADINGS))
        others = [name for name in layout.table.header if name not in special]
        if not layout.time and len(others) == 1 and others[0]:
            return others[0]
    raise SettingError(f"Say which column is to be predicted, as label=NAME. There are: {list_headings(layouts)}.")


def without_label_times(layouts: Sequence[TableLayout], labels: Sequence[str]) -> list[TableLayout]:
    """Return the layouts without the time of a table of labels, such as the discharge, which is no observation's."""
    if sum(bool(layout.time) for layout in layouts) < 2:
        return list(layouts)

    def is_label_table(layout: TableLayout) -> bool:
        if not layout.subject or not layout.time or layout.variable or not layout.table.find(labels):
            return False
        return is_constant_per_subject(layout.table, layout.subject, layout.time)

    return [layout._replace(time=None, clock=None) if is_label_table(layout) else layout for layout in layouts]


def list_headings(layouts: Sequence[TableLayout]) -> str:
    """Return the tables' headings, for a message."""
    headings = dict.fromkeys(name for layout in layouts for name in layout.table.header)
    return ", ".join(list(headings)[:40])


def _group_by_header(paths: Sequence[Path]) -> list[_FileGroup]:
    groups: dict[tuple[str, ...], _FileGroup] = {}
    for path in paths:
        header = header_of(path)
        partition = {name: text for name, text in partition_columns(path).items() if not find_in(header, [name])}
        header += partition
        key = tuple(sorted(map(_heading_key, header)))
        groups.setdefault(key, _FileGroup(header, {})).partitions[path] = partition
    return list(groups.values())


def _heading_key(name: str) -> str:
    """Return what the headings of two files share if they are surely one column."""
    key = column_key(name)
    is_special = key in (*TIME_HEADINGS, *ID_HEADINGS) and key != "t"
    return key if is_special else cautious_key(name)


def _header_key(header: Sequence[str]) -> frozenset[str]:
    return frozenset(map(column_key, header))


def _long_columns(header: Sequence[str], settings: TimeseriesSettings) -> tuple[str, str] | tuple[None, None]:
    """Return the columns of the variables and of the values, if the table has both."""
    if settings.variable:
        variable = find_in(header, [settings.variable])
    else:
        included = [name for name in header if not find_in(settings.exclude, [name])]
        variable = find_in(included, _VARIABLE_HEADINGS)
    value = find_in(header, [settings.value] if settings.value else _VALUE_HEADINGS)
    return (variable, value) if variable and value else (None, None)


def _without_row_ids(layouts: list[TableLayout], headings: Sequence[str]) -> list[TableLayout]:
    """Return the layouts with the individuals as their subjects, if one table's `id` only numbers its rows."""
    for layout in layouts:
        if layout.time and layout.subject:
            subject = subject_instead_of_row_id(layout.table, layout.subject, headings)
            if subject != layout.subject:
                return [_with_subject(other, subject) for other in layouts]
    return layouts


def _with_subject(layout: TableLayout, subject: str) -> TableLayout:
    heading = layout.table.find([subject])
    return layout._replace(subject=heading) if layout.subject and heading else layout


def _no_series_error(source: Path, groups: Sequence[_FileGroup]) -> DataError:
    message = f"{source} holds no rows with a subject and a time. Name those columns, as in subject=animal time=age."
    for header, partitions in groups[:3]:
        message += f" {next(iter(partitions))} has: {', '.join(header[:12]) or 'none'}."
    return DataError(message)
