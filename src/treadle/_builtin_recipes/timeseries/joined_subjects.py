"""Subjects that several columns name together. With `subject=patient+session`, each session is a subject."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from treadle.errors import DataError, SettingError
from treadle.recipes.tables import is_missing, unify_spellings

from .layout import TableLayout, list_headings
from .settings import TimeseriesSettings
from .subject_columns import subject_parts
from .table import Table

_SEPARATOR = "/"


def join_subject_columns(layouts: Sequence[TableLayout], settings: TimeseriesSettings) -> list[TableLayout] | None:
    """Add to each table a column of subjects such as `P7/2`. Return `None` unless `subject` names several columns.

    A table without times may lack the later columns. A patient's row then holds for each of that patient's sessions.
    """
    heading = settings.subject or ""
    parts = subject_parts(heading, [layout.table.header for layout in layouts])
    if len(parts) < 2:
        return None
    columns = [_columns_of_parts(layout, parts, heading) for layout in layouts]
    spellings = []
    for index, part in enumerate(parts):
        texts = []
        for layout, names in zip(layouts, columns, strict=True):
            if index < len(names):
                texts += _distinct_ids(layout.table, names[index])
        spellings.append(unify_spellings(texts, spelling=settings.spelling, what=f"values of {part}"))

    ids = [_joined_ids(layout.table, names, spellings) for layout, names in zip(layouts, columns, strict=True)]
    subjects: set[str] = set()
    for table_ids, names in zip(ids, columns, strict=True):
        if len(names) == len(parts):
            subjects.update(pc.unique(table_ids).to_pylist())

    joined = []
    for layout, names, table_ids in zip(layouts, columns, ids, strict=True):
        if len(names) < len(parts):
            table_ids = _repeat_for_subjects(layout.table, table_ids, sorted(subjects))
        layout.table.add_column(heading, table_ids)
        joined.append(layout._replace(subject=heading, subject_parts=names))
    return joined


def _columns_of_parts(layout: TableLayout, parts: Sequence[str], setting: str) -> list[str]:
    """Return the table's headings for the first few parts. Raise if it has times or a later part, and lacks one."""
    found = [layout.table.find([part]) for part in parts]
    names = [name for name in found if name]
    if len(names) < len(parts) and (layout.time or not names or found[: len(names)] != names):
        raise SettingError(
            f"subject={setting} names {parts[found.index(None)]}, which is no column of {layout.table}. "
            f"It has: {list_headings([layout])}."
        )
    return names


def _distinct_ids(table: Table, name: str) -> list[str]:
    texts = pc.unique(table.column(name)).to_pylist()
    for text in filter(is_missing, texts):
        row = pc.index(table.column(name), text).as_py()
        raise DataError(f"{table.location(row)}: the row names no {name}.")
    return texts


def _joined_ids(table: Table, names: Sequence[str], spellings: Sequence[Mapping[str, str]]) -> pa.Array:
    """Return each row's cells in these columns, each in its one spelling, as one text."""
    columns = []
    for name, spelling in zip(names, spellings, strict=False):
        codes = pc.index_in(table.column(name), pa.array(list(spelling), pa.string())).combine_chunks()
        columns.append(pa.array(list(spelling.values()), pa.string()).take(codes))
    return pc.binary_join_element_wise(*columns, _SEPARATOR)


def _repeat_for_subjects(table: Table, ids: pa.Array, subjects: Sequence[str]) -> pa.Array:
    """Repeat each row for all subjects whose names begin with its id. Return the subject of each new row."""
    subjects_by_id = defaultdict(list)
    for subject in subjects:
        pieces = subject.split(_SEPARATOR)
        for length in range(1, len(pieces)):
            subjects_by_id[_SEPARATOR.join(pieces[:length])].append(subject)
    subjects_by_row = [subjects_by_id.get(row_id, [row_id]) for row_id in ids.to_pylist()]
    table.repeat_rows(np.array([len(row_subjects) for row_subjects in subjects_by_row], int))
    return pa.array([subject for row_subjects in subjects_by_row for subject in row_subjects], pa.string())
