"""What the tables that list images have in common."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from treadle._formats.labels import Spelling, is_missing, is_unknown_identity, label_key, unify_spellings
from treadle._formats.tables import Row, column_key, find_columns
from treadle._recipes.core.splits import SPLITS
from treadle._vision.files import composed, locate
from treadle.errors import DataError, SettingError

SUFFIXES = (".csv", ".tsv")
SPLIT_HEADINGS = ("split", "set", "subset", "partition")
TITLE_ROWS = 20
"""How far down a header is looked for."""

_GROUP_WORDS = """group patient subject participant person individual identity animal mouse rat donor case study lesion
slide wsi specimen plant video clip sequence recording session scan series tile scene plot site location"""
GROUP_HEADINGS = tuple(
    word + suffix for word in _GROUP_WORDS.split() for suffix in ("", "id", "uid", "no", "nr", "number", "code", "name")
)
"""Columns whose rows belong together. A patient comes before a lesion, which is part of one."""

_MOST_ARMS = 5
"""A column called `group` with so few values, beside one of many patients, holds a study's arms, such as `control`."""

# With spelling=exact, these alone stand for no value.
_NOTHING = {"NA", "N/A", "n/a", "NaN", "nan", "NULL", "#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?"}


class Body(NamedTuple):
    rows: Sequence[Row]
    columns: dict[str, int]


def body_of(rows: Sequence[Row], headings: Mapping[str, Sequence[str]], *needed: str) -> Body | None:
    """What lies below the first row that has the `needed` columns."""
    for place, row in enumerate(rows[:TITLE_ROWS]):
        if set(needed) <= (columns := find_columns(row.cells, headings)).keys():
            return Body(below(rows, place), columns)
    return None


def below(rows: Sequence[Row], header: int) -> list[Row]:
    """Files that were joined repeat their header."""
    return [row for row in rows[header + 1 :] if row.cells != rows[header].cells]


def lacks_columns(table: Path, rows: Sequence[Row], *needed: str) -> DataError:
    first = ", ".join(rows[0].cells)[:200] if rows else "nothing"
    return DataError(f"{table} needs columns called {' and '.join(needed)}, and begins with: {first}")


def name_in(row: Row, column: int | None, spelling: Spelling = "auto") -> str:
    """A label or the like. It is empty also where R, pandas or a spreadsheet has written that there is none."""
    cell = row.cell(column)
    is_nothing = cell in _NOTHING if spelling == "exact" else is_missing(cell)
    return "" if is_nothing else composed(cell)


def split_of(table: Path, row: Row, columns: Mapping[str, int]) -> str | None:
    cell = row.cell(columns.get("split"))
    if "split" in columns and label_key(cell) not in SPLITS:
        raise DataError(f"{table}, line {row.line}: the split is {cell[:40]!r}, not train, val or test.")
    return SPLITS.get(label_key(cell))


def group_column(table: Path, header: Sequence[str], rows: Sequence[Row], group: str) -> int | None:
    """The column that the setting `group` stands for: a heading, `none`, or `auto` for the likeliest usual one."""
    keys = [column_key(cell) for cell in header]
    if group.lower() == "none":
        return None
    if group.lower() == "auto":
        return _likeliest_groups(keys, rows)
    if column_key(group) not in keys:
        raise SettingError(
            f"group={group} is no column of {table}, which has: {', '.join(header)[:200] or 'no header'}"
        )
    return keys.index(column_key(group))


def _likeliest_groups(keys: Sequence[str], rows: Sequence[Row]) -> int | None:
    usual = [keys.index(heading) for heading in GROUP_HEADINGS if heading in keys]
    counts = {column: len({*groups_in(rows, column)} - {None}) for column in usual}
    varied = [column for column in usual if counts[column] > 1]
    if len(varied) > 1 and keys[varied[0]].startswith("group") and counts[varied[0]] <= _MOST_ARMS < counts[varied[1]]:
        return varied[1]
    return next(iter(varied or usual), None)


def groups_in(rows: Sequence[Row], column: int | None) -> list[str | None]:
    """Each row's group. Spellings that may be one are one: to part a group would leak, and to join two does not."""
    cells = [row.cell(column) for row in rows]
    names = unify_spellings(cells, spelling="merge")
    groups = {text: name for text, name in names.items() if not is_unknown_identity(text)}
    return [groups.get(cell) for cell in cells]


def find_image(table: Path, name: str) -> Path | None:
    return locate(name, [table.parent, table.parent / "images", table.with_suffix("")])


def image_of(table: Path, row: Row, name: str) -> Path:
    if path := find_image(table, name):
        return path
    raise DataError(
        f"{table}, line {row.line}: there is no file {name[:200]!r}. Paths are taken from {table.parent.resolve()}."
    )
