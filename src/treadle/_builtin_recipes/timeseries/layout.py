"""The layout of a user's table: which columns hold subjects, times and labels."""

from collections.abc import Sequence
from typing import NamedTuple

from treadle.errors import SettingError
from treadle.recipes.tables import column_key

from .subject_columns import is_constant_per_subject
from .table import Table

# The usual headings of each role, the likeliest first.
LABEL_HEADINGS = ["inhospitaldeath", "label", "target", "outcome", "y", "class", "status", "death", "died", "event"]
LABEL_HEADINGS += ["hospitalexpireflag"]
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
    joined_through: str | None = None
    """The key by which its rows got their subjects, if its files name none."""
    late_columns: Sequence[str] = ()
    """Those that may be known only after the label. They are variables only if `inputs` names them."""

    def __str__(self) -> str:
        if self.clock:
            time = f"the time is {self.time} with {self.clock}"
        elif self.time:
            time = f"the time is {self.time}"
        else:
            time = "it has no times"
        through = f", by its {self.joined_through}" if self.joined_through else ""
        return f"In {self.table} the subject is {self.subject or 'the file'}{through}, and {time}."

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


def find_label_column(layouts: Sequence[TableLayout]) -> str:
    """Return the column with a label's usual heading, or else the only column of a table without times."""
    for layout in sorted(layouts, key=lambda layout: bool(layout.time)):
        if label := layout.table.find(LABEL_HEADINGS):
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
