"""Tables that have a column for each label, in which a 1, a yes or an x marks the images that have it."""

import re
import shlex
from collections.abc import Collection, Sequence

from treadle.errors import DataError, SettingError, did_you_mean
from treadle.recipes.outputs import brief_list
from treadle.recipes.tables import Row, Table, column_key, is_missing, label_key

_YES = {"1", "true", "t", "yes", "y", "x", "✓", "✔"}
_NO = {"0", "false", "f", "no", "n", "-"}
_MINUS_ONE = "-1"
_MIN_SHARE_OF_MARKS = 0.8
_NUMBERED_HEADING = re.compile(r"(label|tag|class)[0-9]+")
_FLAG_PREFIX = re.compile(r"(?i:is|has|was)([\W_]|[A-Z][a-z])")
_METADATA_HEADING = re.compile(
    r"(is|has|was)?(sex|gender|male|female|smoker|blur|blurry|blurred|occluded|truncated|difficult|(low|good|bad)?quality"
    r"|verified|reviewed|checked|approved|labell?ed|annotated|uncertain|duplicate|augmented|synthetic|flipped|rotated"
    r"|exclude|excluded|include|included|ignore|keep|use|usable|flag|flagged|holdout|heldout|k?fold|batch|source)"
)
_VEHICLES = {"car", "bus", "truck", "boat", "ship", "bicycle", "motorbike", "motorcycle", "aeroplane", "airplane"}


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


def require_only_labels(table: Table, columns: Sequence[int], *, is_multilabel: bool) -> None:
    """Raise a `DataError` if some of the columns that were found may describe the images, and be no labels.

    Args:
        table: The table.
        columns: The result of `find_mark_columns`.
        is_multilabel: Whether the user has said that there are several labels, so that only headings raise doubts.
    """
    classes = _exclusive_columns(table, columns)
    if len(classes) == len(columns):
        return
    doubtful = _with_metadata_headings(table, columns)
    reason = "may describe the images or their split, and be no label"
    if classes and not doubtful and not is_multilabel:
        doubtful = [column for column in columns if column not in classes]
        reason = "may be no label, since the other columns give each image exactly one class"
    if not doubtful:
        return

    def as_setting(chosen: Sequence[int]) -> str:
        return shlex.quote(f"label_columns={','.join(table.header[column] for column in chosen)}")

    others = [column for column in columns if column not in doubtful]
    choices = [as_setting(others), as_setting(columns)] if others else [as_setting(columns)]
    raise DataError(
        f"{table.path}: {brief_list(table.header[column] for column in doubtful)} {reason}. Name the columns of "
        f"labels, as in:\n  " + "\n  ".join(choices)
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


def _with_metadata_headings(table: Table, columns: Sequence[int]) -> list[int]:
    """Return the columns such as `sex`, an `is_dark` among plain names, and a `train` that may be the split."""
    keys = {column: column_key(table.header[column]) for column in columns}
    flags = [column for column in columns if _FLAG_PREFIX.match(table.header[column])]
    is_train_a_label = bool(table.split_columns(taken=columns).indices) or not _VEHICLES.isdisjoint(keys.values())
    doubtful = []
    for column, key in keys.items():
        is_odd_flag = column in flags and len(flags) < len(columns)
        if _METADATA_HEADING.fullmatch(key) or is_odd_flag or (key == "train" and not is_train_a_label):
            doubtful.append(column)
    return doubtful


def _exclusive_columns(table: Table, columns: Sequence[int]) -> Sequence[int]:
    """Return the longest run of two or more of the columns in which every row has exactly one mark, or none."""
    marked = [{index for index, value in enumerate(_values(table, column)) if value in _YES} for column in columns]
    runs = []
    for start in range(len(columns)):
        covered: set[int] = set()
        for last in range(start, len(columns)):
            if not covered.isdisjoint(marked[last]):
                break
            covered |= marked[last]
            if last > start and len(covered) == len(table.rows):
                runs.append(columns[start : last + 1])
    return max(runs, key=len, default=[])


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
