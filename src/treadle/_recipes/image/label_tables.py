"""Tables that list images with their labels: finding the header, the images, the splits and the groups."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from treadle._formats.file_names import normalized_name
from treadle._formats.headings import GROUP_HEADINGS, INDIVIDUAL_HEADINGS
from treadle._formats.labels import Spelling, is_missing, is_unknown_identity, label_key, unify_spellings
from treadle._formats.tables import Row, column_key, find_columns, refuse_long_rows
from treadle._recipes.core.splits import SPLIT_OF_WORD
from treadle._vision.files import locate
from treadle.errors import DataError, SettingError

SUFFIXES = (".csv", ".tsv")
SPLIT_HEADINGS = ("split", "set", "subset", "partition")
TITLE_ROWS = 20
"""How far down a header is looked for."""

IMAGE_HEADINGS = (
    *("path", "filepath", "imagepath", "file", "filename", "imagename", "image", "img", "photo", "imagefile"),
    *("imagefilename", "imgpath", "imgname", "imgfile", "fname", "imageid", "imgid", "photoid", "fileid", "name", "id"),
)
"""The headings of a column that names images, the likeliest first."""
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp")
"""Those that are tried for a name which has none."""
_PROBED_ROWS = 20

_MOST_ARMS = 5
"""A column called `group` with so few values, beside one of many patients, holds a study's arms, such as `control`."""

# With spelling=exact, these alone stand for no value.
_MISSING_IF_EXACT = {"NA", "N/A", "n/a", "NaN", "nan", "NULL", "#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?"}


class Body(NamedTuple):
    """A table's header, the rows below it, and the index of each known column."""

    header: Sequence[str]
    rows: Sequence[Row]
    columns: dict[str, int]


def is_table_file(path: Path) -> bool:
    """Return whether the path is a file with one of the `SUFFIXES` of a table."""
    return path.suffix.lower() in SUFFIXES and path.is_file()


def has_file_suffix(name: str) -> bool:
    """Return whether a name ends as a file's does: in a dot, a letter, and one to three more characters."""
    return bool(re.search(r".\.[^\W\d_]\w{1,3}$", name))


def body_of(table: Path, rows: Sequence[Row], headings: Mapping[str, Sequence[str]], *needed: str) -> Body | None:
    """Return what lies below the first row that has the `needed` columns, if there is one."""
    for index, row in enumerate(rows[:TITLE_ROWS]):
        columns = find_columns(row.cells, headings)
        if set(needed) <= columns.keys():
            return Body(row.cells, rows_below(table, rows, index), columns)
    return None


def rows_below(table: Path, rows: Sequence[Row], header_index: int, *, has_gaps: bool = False) -> list[Row]:
    """Return the rows below a header, without its repeats in files that were joined. Raise at one that is too long."""
    header = rows[header_index].cells
    body = [row for row in rows[header_index + 1 :] if row.cells != header]
    refuse_long_rows(table, body, len(header), has_gaps=has_gaps)
    return body


def lacks_columns(table: Path, rows: Sequence[Row], *needed: str) -> DataError:
    """Return the error for a table without the `needed` columns."""
    first = ", ".join(rows[0].cells)[:200] if rows else "nothing"
    return DataError(f"{table} needs columns called {' and '.join(needed)}, and begins with: {first}")


def name_in(row: Row, column: int | None, spelling: Spelling = "auto") -> str:
    """Return a label or id. It is empty also where R, pandas or a spreadsheet has written that there is none."""
    cell = row.cell(column)
    has_no_value = cell in _MISSING_IF_EXACT if spelling == "exact" else is_missing(cell)
    return "" if has_no_value else normalized_name(cell)


def has_repeated_values(rows: Sequence[Row], column: int) -> bool:
    """Return whether a column sorts the rows into several sets, as labels do and row numbers do not."""
    values = [label_key(row.cell(column)) for row in rows if not is_missing(row.cell(column))]
    return 1 < len(set(values)) < len(values) * 0.9


def split_column(
    header: Sequence[str], rows: Sequence[Row], taken: Collection[int] = (), names: Collection[str] = SPLIT_OF_WORD
) -> int | None:
    """Return the column of splits: by its heading, or else the one that mostly holds train, val and test.

    A heading such as `phase`, `stage` or `fold` does not tell, since it may as well hold something else.

    Args:
        header: The table's header.
        rows: The rows below it.
        taken: Columns that hold something else, such as labels, among which `train` may be a class.
        names: The words for splits.
    """
    if columns := find_columns(header, {"split": SPLIT_HEADINGS}):
        return columns["split"]
    for column in range(len(header)):
        if column in taken or not any(label_key(row.cell(column)) in names for row in _spread(rows)):
            continue
        values = [label_key(row.cell(column)) for row in rows]
        if len(set(values)) > 1 and sum(value in names for value in values) > len(values) / 2:
            return column
    return None


def split_in(table: Path, row: Row, column: int) -> str:
    """Return the split that a cell names. Raise if it names none."""
    cell = row.cell(column)
    if label_key(cell) not in SPLIT_OF_WORD:
        raise DataError(f"{table}, line {row.line}: the split is {cell[:40]!r}, not train, val or test.")
    return SPLIT_OF_WORD[label_key(cell)]


def split_of(table: Path, row: Row, column: int | None) -> str | None:
    """Return a row's split, or `None` if the table has no column of splits."""
    return None if column is None else split_in(table, row, column)


def group_column(table: Path, header: Sequence[str], rows: Sequence[Row], group: str) -> int | None:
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


def image_column(table: Path, header: Sequence[str], rows: Sequence[Row]) -> int | None:
    """Return the likeliest column of images. In `id,image_id` either may be the one, so the files on disk decide."""
    keys = [column_key(cell) for cell in header]
    columns = [keys.index(heading) for heading in IMAGE_HEADINGS if heading in keys]
    for find in (find_image, _images_with_stem):
        for column in columns:
            if any(find(table, row.cell(column)) for row in _spread(rows)):
                return column
    return next(iter(columns), None)


def find_image(table: Path, name: str) -> Path | None:
    """Return the file that a table calls `name`: beside it, in `images/`, or in a folder named after the table."""
    folders = [table.parent, table.parent / "images", table.with_suffix(""), table.with_name(f"{table.stem}_images")]
    return locate(name, folders)


def image_of(table: Path, row: Row, name: str) -> Path:
    """Return the image that a row names, with or without its suffix. Raise unless there is exactly one."""
    if path := find_image(table, name):
        return path
    images = _images_with_stem(table, name)
    if len(images) > 1:
        raise DataError(f"{table}, line {row.line}: {name!r} could be {images[0]} or {images[1]}. Write its suffix.")
    if not images:
        raise DataError(
            f"{table}, line {row.line}: there is no file {name[:200]!r}. Paths are taken from {table.parent.resolve()}."
        )
    return images[0]


def _images_with_stem(table: Path, stem: str) -> list[Path]:
    images = (
        find_image(table, stem + suffix) or find_image(table, stem + suffix.upper()) for suffix in _IMAGE_SUFFIXES
    )
    return [image for image in images if image]


def _spread(rows: Sequence[Row]) -> Sequence[Row]:
    """Return a few rows from all over a table."""
    return rows[:: len(rows) // _PROBED_ROWS + 1]
