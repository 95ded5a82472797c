"""Tables that list images with their labels: finding the header, the images and the groups."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from treadle._formats.file_names import normalized_name
from treadle._formats.headings import GROUP_HEADINGS, INDIVIDUAL_HEADINGS
from treadle._formats.labels import Spelling, is_missing, is_unknown_identity, label_key, unify_spellings
from treadle._formats.tables import (
    TEXT_SUFFIXES,
    Row,
    column_key,
    find_columns,
    has_table_suffix,
    read_rows,
    refuse_long_rows,
    spread_rows,
    table_stem,
)
from treadle._vision.files import locate
from treadle.errors import DataError, SettingError

TITLE_ROWS = 20
"""How far down a header is looked for."""

IMAGE_HEADINGS = (
    *("path", "filepath", "imagepath", "file", "filename", "imagename", "image", "img", "photo", "imagefile"),
    *("imagefilename", "imgpath", "imgname", "imgfile", "fname", "imageid", "imgid", "photoid", "fileid", "name", "id"),
)
"""The headings of a column that names images, the likeliest first."""
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp", ".webp")
"""Those that are tried for a name which has none."""

_MOST_ARMS = 5
"""A column called `group` with so few values, beside one of many patients, holds a study's arms, such as `control`."""

# With spelling=exact, these alone stand for no value.
_MISSING_IF_EXACT = {"NA", "N/A", "n/a", "NaN", "nan", "NULL", "#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?"}


class Body(NamedTuple):
    """A table's header, the rows below it, and the index of each known column."""

    header: Sequence[str]
    rows: Sequence[Row]
    columns: dict[str, int]


def tables_among(paths: Iterable[Path], *, basic: bool = False) -> list[Path]:
    """Return the files that are tables. A workbook or a packed table is left out if its CSV copy lies beside it.

    Args:
        paths: Files and folders.
        basic: Take only plain text, as the setting `tables=basic` does.
    """
    tables = [path for path in paths if has_table_suffix(path) and path.is_file()]
    texts = [table for table in tables if table.suffix.lower() in TEXT_SUFFIXES]
    if basic:
        return texts
    text_named = {(text.parent, text.stem): text for text in texts}

    def is_copy(table: Path) -> bool:
        text = text_named.get((table.parent, table_stem(table)), table)
        return text != table and _content_of(text) == _content_of(table)

    return [table for table in tables if table.suffix.lower() in TEXT_SUFFIXES or not is_copy(table)]


def read_unasked(table: Path) -> list[Row]:
    """Return the rows of a table that the user has not named. One that cannot be read may hold labels, so it raises."""
    try:
        return read_rows(table)
    except DataError as error:
        raise DataError(f"{error} If the file says nothing about the images, move it out of the data.") from None


def _content_of(table: Path) -> list[dict[int, str]]:
    rows = read_unasked(table)
    return [{column: label_key(cell) for column, cell in enumerate(row.cells) if cell} for row in rows]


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
            if any(find(table, row.cell(column)) for row in spread_rows(rows)):
                return column
    return next(iter(columns), None)


def find_image(table: Path, name: str) -> Path | None:
    """Return the file that a table calls `name`: beside it, in `images/`, or in a folder named after the table."""
    stem = table_stem(table)
    return locate(name, [table.parent / folder for folder in ("", "images", stem, f"{stem}_images")])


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
