"""Finding the tables and lists beside the images, and recognising those that name them or their groups."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from treadle._formats.headings import IMAGE_HEADINGS, names_group
from treadle._formats.labels import is_missing, label_key
from treadle._formats.tables import Row, column_key, read_text, table_format, table_stem
from treadle._recipes.image.image_table import ImageTable
from treadle._recipes.image.samples import Sample
from treadle._recipes.image.side_tables import SampleT, SideTable, refuse_crossing_groups, split_listed_in
from treadle._recipes.tables.table import Table, tables_among
from treadle._vision.files import FileFinder, list_folder
from treadle.errors import SettingError

_PROBED_ROWS = 1000
_MOST_TABLES_IN_A_FOLDER = 20
"""More than this are a file for each image, such as its measurements."""


class _ImageIndex(FileFinder):
    """Finds images by the ends of their paths, with or without their suffixes."""

    def __init__(self, images: Collection[Path]) -> None:
        super().__init__(images)
        self.count = len(images)

    def by_name(self, name: str) -> list[Path]:
        return self.candidates(name) if "." in name else []

    def find(self, name: str) -> list[Path]:
        """Return every image that the name may stand for."""
        return self.by_name(name) or self.by_stem(name)


def tables_near(folder: Path, *, with_lists: bool = True) -> list[Path]:
    """Return the tables in a folder, and in the folders directly within it.

    Args:
        folder: The data's folder.
        with_lists: Whether to add the lists of splits, such as `val.txt`.
    """
    inside = list_folder(folder)
    tables = tables_among(inside)
    for subfolder in filter(Path.is_dir, inside):
        if 0 < sum(bool(table_format(path)) for path in subfolder.glob("*")) <= _MOST_TABLES_IN_A_FOLDER:
            tables += tables_among(list_folder(subfolder))
    return tables + _split_lists_near(folder) if with_lists else tables


def find_side_tables(tables: Sequence[Path], samples: Iterable[Sample]) -> list[SideTable]:
    """Return those of the tables that have a column which names the samples' images.

    Args:
        tables: Files, such as those of `tables_near`.
        samples: The listed images.
    """
    if not tables:
        return []
    index = _ImageIndex({sample.image: None for sample in samples})
    found = [_as_split_list(path, index) if split_listed_in(path) else _as_side_table(path, index) for path in tables]
    return [table for table in found if table]


def with_side_tables(
    samples: Sequence[SampleT], tables: Sequence[Path], group: str, *, named_splits: bool = True
) -> list[SampleT]:
    """Return the samples with the splits and groups of all the tables, whose rows may name images or their groups.

    Args:
        samples: With the splits and groups that their labels and folders give them.
        tables: Tables and lists of splits. Those that are about something else change nothing.
        group: The setting that names the column of groups.
        named_splits: Whether a name such as `val.txt` gives a split.
    """
    samples = list(samples)
    of_images = find_side_tables(tables, samples)
    has_group_column = any(table.group_column(group) is not None for table in of_images)
    for table in of_images:
        refuse_crossing_groups(table, samples, group)
        samples = table.apply_to(samples, group, named_splits=named_splits)
    used = {table.path for table in of_images}
    for path in tables:
        if path not in used and (of_groups := _as_table_of_groups(path, samples)):
            has_group_column |= of_groups.group_column(group) is not None
            samples = of_groups.apply_to(samples, group, named_splits=named_splits)
    if group.lower() not in ("auto", "none") and not has_group_column:
        raise SettingError(f"group={group} is no column of a table that lists the images.")
    return samples


def _split_lists_near(folder: Path) -> list[Path]:
    """Return the lists such as `val.txt` in a folder and one folder down. Those of held-out splits come first."""
    lists = [path for pattern in ("*.[tTlL][xXsS][tT]", "*/*.[tTlL][xXsS][tT]") for path in folder.glob(pattern)]
    lists = [path for path in sorted(lists) if split_listed_in(path) and path.is_file()]
    return [path for split in ("test", "val", "train") for path in lists if split_listed_in(path) == split]


def _as_split_list(path: Path, index: _ImageIndex) -> SideTable | None:
    """Read a list whose lines begin with an image's name, which may have spaces."""
    lines = _lines_of(path)
    matches = []
    for row in lines:
        line = row.cell(0)
        for name in (line, line.rsplit(maxsplit=1)[0], re.split(r"[\s,;]", line)[0]):
            if images := index.find(name):
                named_row = Row(row.line, [name])
                matches.append((named_row, _likeliest(images, named_row, path)))
                break
    if len(matches) <= min(len(lines), index.count) / 2:
        return None
    return _side_table(path, [], 0, matches)


def _lines_of(path: Path) -> list[Row]:
    lines = enumerate(map(str.strip, read_text(path).split("\n")), 1)
    return [Row(number, [line]) for number, line in lines if line and not line.startswith("#")]


def _as_table_of_groups(path: Path, samples: Sequence[Sample]) -> SideTable | None:
    """Read a table with a row for each video or subject, or a list of those. Each row is repeated for its images."""
    images_by_group: dict[str, dict[Path, None]] = defaultdict(dict)
    for sample in samples:
        if sample.group:
            for name in (sample.group, sample.group.rpartition("/")[2]):
                images_by_group[label_key(name)][sample.image] = None
    if not images_by_group:
        return None
    if split_listed_in(path):
        return _repeated_for_images(path, [], 0, _lines_of(path), images_by_group)
    whole = Table.read(path, unasked=True)
    for index, header in enumerate(whole.top_rows):
        for column, heading in enumerate(header.cells):
            if names_group(heading) or column_key(heading) == "folder":
                body = whole.below(index).rows
                if table := _repeated_for_images(path, header.cells, column, body, images_by_group):
                    return table
    return None


def _repeated_for_images(
    path: Path, header: Sequence[str], column: int, rows: Sequence[Row], images_by_group: Mapping[str, Iterable[Path]]
) -> SideTable | None:
    """Return a table with a row for each image, if the column names groups, and each of them once."""
    keys = [key for row in rows if (key := label_key(row.cell(column))) in images_by_group]
    if not keys or len(set(keys)) < len(keys):
        return None
    matches = [(row, [image]) for row in rows for image in images_by_group.get(label_key(row.cell(column)), ())]
    return _side_table(path, header, column, matches)


def _as_side_table(table: Path, index: _ImageIndex) -> SideTable | None:
    whole = Table.read(table, unasked=True)
    rows = whole.rows
    probed = rows[:: len(rows) // _PROBED_ROWS + 1]
    columns = {column for row in probed for column, cell in enumerate(row.cells) if index.find(cell)}
    headers = {column: _header_above(whole.top_rows, column, index) for column in columns}
    for column in sorted(columns, key=lambda column: (not _has_image_heading(headers[column], column), column)):
        header = headers[column]
        body = rows if header is None else [row for row in rows if row.line > header.line and row.cells != header.cells]
        if _names_images([row.cell(column) for row in body], index, _has_image_heading(header, column)):
            if header:
                whole.below(rows.index(header))  # refuses rows that are too long
            matches = [
                (row, _likeliest(images, row, table)) for row in body if (images := index.find(row.cell(column)))
            ]
            cells = header.cells if header else []
            return _side_table(table, cells, column, matches)
    return None


def _side_table(
    path: Path, header: Sequence[str], column: int, matches: Sequence[tuple[Row, Sequence[Path]]]
) -> SideTable:
    rows = [row for row, _ in matches]
    return SideTable(path, rows, header, image_column=column, candidates=[images for _, images in matches])


def _header_above(rows: Sequence[Row], column: int, index: _ImageIndex) -> Row | None:
    """Return the row with a usual heading of images in this column, or else the one above the first file's name."""
    previous = None
    for row in rows:
        if _has_image_heading(row, column):
            return row
        if index.find(row.cell(column)) or ImageTable.is_file_name(row.cell(column)):
            return previous
        previous = row
    return None


def _has_image_heading(header: Row | None, column: int) -> bool:
    return header is not None and column_key(header.cell(column)) in IMAGE_HEADINGS


def _names_images(cells: Sequence[str], index: _ImageIndex, has_image_heading: bool) -> bool:
    """Return whether a column lists images. Any column of numbers fits `0.png`, `1.png`, so those need a heading."""
    names = {cell for cell in cells if not is_missing(cell)}
    matched = {name for name in names if index.by_name(name)}
    if has_image_heading or not all(name.isdecimal() for name in names):
        stems = {name for name in names - matched if index.by_stem(name)}
        if len(stems) > index.count / 2 or (has_image_heading and not all(stem.isdecimal() for stem in stems)):
            matched |= stems
    return len(matched) > max(1, min(len(names), index.count) / 2)


def _likeliest(images: Sequence[Path], row: Row, table: Path) -> Sequence[Path]:
    """Return those of several namesakes that are under the table's folder, and in folders that the row names."""
    if len(images) == 1:
        return images
    images = [image for image in images if image.is_relative_to(table.parent)] or images
    words = {*map(label_key, row.cells), label_key(table_stem(table))}
    shared = [len(words.intersection(map(label_key, image.parent.parts[-2:]))) for image in images]
    most = max(shared)
    return [image for image, count in zip(images, shared, strict=True) if count == most]
