"""The column that gives a table's rows their groups, such as patients or videos."""

from collections.abc import Sequence
from pathlib import Path

from treadle._formats.headings import GROUP_HEADINGS, INDIVIDUAL_HEADINGS
from treadle._formats.labels import is_unknown_identity, unify_spellings
from treadle._formats.tables import Row, column_key
from treadle.errors import DataError, SettingError

_MOST_ARMS = 5
"""A column called `group` with so few values, beside one of many patients, holds a study's arms, such as `control`."""


def find_group_column(table: Path, header: Sequence[str], rows: Sequence[Row], group: str) -> int | None:
    """Return the column that the setting `group` stands for: a heading, `none`, or `auto` for the likeliest."""
    keys = [column_key(cell) for cell in header]
    if group.lower() == "none":
        return None
    if group.lower() == "auto":
        column = _likeliest_group_column(keys, rows)
        if column is not None:
            _refuse_merged_cells(table, header[column], [row.cell(column) for row in rows])
        return column
    if column_key(group) not in keys:
        raise SettingError(
            f"group={group} is no column of {table}, which has: {', '.join(header)[:200] or 'no header'}"
        )
    return keys.index(column_key(group))


def _likeliest_group_column(keys: Sequence[str], rows: Sequence[Row]) -> int | None:
    """Return the first column with a heading of groups that has several values.

    A column called `group` yields to the next if it holds a study's arms, or if it would part that one's groups.
    """
    candidates = [keys.index(heading) for heading in GROUP_HEADINGS if heading in keys]
    counts = {column: len({*groups_in(rows, column)} - {None}) for column in candidates}
    varied = [column for column in candidates if counts[column] > 1]
    if len(varied) > 1 and keys[varied[0]].startswith("group"):
        first, second = varied[:2]
        holds_arms = counts[first] <= _MOST_ARMS and counts[second] > counts[first]
        pairs = {pair for pair in zip(groups_in(rows, first), groups_in(rows, second), strict=True) if all(pair)}
        parts_individuals = keys[second] in INDIVIDUAL_HEADINGS and len(pairs) > counts[second]
        if holds_arms or parts_individuals:
            return second
    return next(iter(varied or candidates), None)


def _refuse_merged_cells(table: Path, heading: str, cells: Sequence[str]) -> None:
    """A spreadsheet saves a merged cell's text in its first row alone. The other rows would be in no group."""
    names = [cell for cell in cells if cell]
    num_empty = len(cells) - len(names)
    if len(names) > 1 and cells[0] and len(set(names)) == len(names) and num_empty >= len(cells) / 3:
        raise DataError(
            f"{table}: {heading} is empty in {num_empty:,} of {len(cells):,} rows and never repeats, as when cells "
            f"were merged. Fill it in on every row. If those rows are in no group, give group={heading!r}."
        )


def groups_in(rows: Sequence[Row], column: int | None) -> list[str | None]:
    """Return each row's group. Spellings that may be one are merged, since to part a group would leak."""
    cells = [row.cell(column) for row in rows]
    names = unify_spellings(cells, spelling="merge")
    groups = {text: name for text, name in names.items() if not is_unknown_identity(text)}
    return [groups.get(cell) for cell in cells]
