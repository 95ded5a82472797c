"""Tables that have a column for each label, in which a 1, a yes or an x marks the images that have it."""

import json
import re
import shlex
from collections.abc import Collection, Sequence

from treadle.errors import DataError, SettingError, did_you_mean
from treadle.recipes.tables import Row, Table, column_key, is_missing, label_key

_YES = {"1", "true", "t", "yes", "y", "x", "✓", "✔"}
_NO = {"0", "false", "f", "no", "n", "-"}
_MINUS_ONE = "-1"
_MIN_SHARE_OF_MARKS = 0.8
_NUMBERED_HEADING = re.compile(r"(label|tag|class)[0-9]+")
_PLAIN_HEADING = re.compile(r"\w[\w .-]*")


def named_columns(table: Table, names: Sequence[str]) -> list[int]:
    """Return the indices of the columns that the setting `label_columns` names."""
    keys = [column_key(heading) for heading in table.header]
    columns = []
    for name in names:
        if name in table.header:
            columns.append(table.header.index(name))
        elif column_key(name) in keys:
            columns.append(keys.index(column_key(name)))
        else:
            suggestion = did_you_mean(name, table.header)
            raise SettingError(f"label_columns names {name!r}, which is no column of {table.path}.{suggestion}")
    return columns


def numbered_columns(table: Table) -> list[int]:
    """Return the columns `label1`, `label2` and so on."""
    return [column for column, heading in enumerate(table.header) if _NUMBERED_HEADING.fullmatch(column_key(heading))]


def holds_marks(table: Table, column: int) -> bool:
    """Return whether most of what a column holds is a yes or a no."""
    filled = [value for value in _values(table, column) if value]
    num_marks = sum(value in _YES or value in _NO or value == _MINUS_ONE for value in filled)
    return num_marks >= _MIN_SHARE_OF_MARKS * len(filled)


def find_mark_columns(table: Table, image_column: int, known: Collection[str], group: str) -> list[int]:
    """Return the columns of marks that hold neither splits nor groups.

    One that marks every image is left out, unless it is a class of the stored run.
    """
    known_keys = set(map(label_key, known))
    keys = [column_key(heading) for heading in table.header]
    candidates = [column for column, key in enumerate(keys) if key and column != image_column]
    candidates = [column for column in candidates if holds_marks(table, column)]
    if len(candidates) < 2 or not any(any(_values(table, column)) for column in candidates):
        return []

    def share_marked(column: int) -> float:
        return sum(value in _YES for value in _values(table, column)) / max(len(table.rows), 1)

    # A column called train that marks few images, with no other split beside it, is about the vehicle.
    has_other_splits = not {"val", "valid", "validation", "test"}.isdisjoint(keys)
    vehicles = [column for column in candidates if keys[column] == "train" and share_marked(column) < 0.5]
    taken = {*table.split_columns(taken=() if has_other_splits else vehicles).indices, table.group_column(group)}
    columns = []
    for column in candidates:
        if column not in taken and (share_marked(column) < 1 or label_key(table.header[column]) in known_keys):
            columns.append(column)
    return columns if len(columns) > 1 else []


def require_one_mark_each(table: Table, columns: Sequence[int]) -> None:
    """Raise a `DataError` unless the columns give each image one class.

    Among several labels, nothing tells a label from a column such as `outdoors` that only describes the image.
    """
    rows = zip(*(_values(table, column) for column in columns), strict=True)
    if all(sum(value in _YES for value in row) == 1 for row in rows):
        return
    headings = [table.header[column] for column in columns]
    are_plain = all(map(_PLAIN_HEADING.fullmatch, headings))
    value = ",".join(headings) if are_plain else json.dumps(headings, ensure_ascii=False)
    raise DataError(
        f"{table.path} has {len(columns)} columns of 0 and 1, and any of them may be no label, but describe the images "
        f"or their split. Name the labels. If all of them are labels, give:\n  {shlex.quote(f'label_columns={value}')}"
    )


def marked_labels(table: Table, columns: Sequence[int]) -> list[list[str]]:
    """Return the headings of the columns that mark each row. Raise at a cell that is neither a yes nor a no."""
    headings = [table.header[column] for column in columns]
    if repeated := [heading for heading in headings if headings.count(heading) > 1]:
        raise DataError(f"{table.path} has two columns called {repeated[0]}. Rename or delete one.")
    values = {column: _values(table, column) for column in columns}
    is_filled_in = any(value in _NO for cells in values.values() for value in cells)
    labels: list[list[str]] = [[] for _ in table.rows]
    for column, cells in values.items():
        # A blank is a no only in a column without any other. So is -1, which beside 0 means "uncertain".
        has_written_no = any(value in _NO or value == _MINUS_ONE for value in cells)
        for row, value, row_labels in zip(table.rows, cells, labels, strict=True):
            if value in _YES:
                row_labels.append(table.header[column])
            elif not (value in _NO or (value == _MINUS_ONE and not is_filled_in) or (not value and not has_written_no)):
                raise _unclear_mark(table, row, column)
    return labels


def _values(table: Table, column: int) -> list[str]:
    """Return a column's cells in one spelling. An empty text stands for no value."""
    cells = [row.cell(column) for row in table.rows]
    values = {cell: "" if is_missing(cell) else label_key(cell) for cell in set(cells)}
    return [values[cell] for cell in cells]


def _unclear_mark(table: Table, row: Row, column: int) -> DataError:
    cell = repr(row.cell(column)[:40]) if row.cell(column) else "empty"
    return DataError(
        f"{table.path}, line {row.line}: {table.header[column]} is {cell}, which is neither 1 nor 0. Fill it in. If "
        "that column is no label, name those that are: label_columns=A,B."
    )
