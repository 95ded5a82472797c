"""Tables that lie beside images which are listed in another way, such as by their folders.

Such a table may hold the true labels, the splits or the patients, so it is used or refused, and never ignored.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from treadle._formats.file_names import normalized_name
from treadle._formats.headings import names_group, names_individual
from treadle._formats.labels import is_missing, label_key
from treadle._formats.tables import Row, column_key, has_table_suffix, read_text, table_stem
from treadle._recipes.core.splits import SPLIT_OF_WORD, split_named_in
from treadle._recipes.image import label_tables
from treadle._recipes.image.samples import Sample
from treadle._recipes.image.split_columns import SplitColumns, find_split_columns
from treadle._vision.files import FileFinder, list_folder
from treadle.errors import DataError, SettingError

SampleT = TypeVar("SampleT", bound=Sample)

_PROBED_ROWS = 1000
_MOST_TABLES_IN_A_FOLDER = 20
"""More than this are a file for each image, such as its measurements."""
_SPLIT_LIST = re.compile(r"(?:list[_-])?([a-z]+?)[_-]?(?:list|files|ids|images|split|set)?\.(?:txt|lst)")
_METADATA_WORDS = "width height size bytes format channels license licence author photographer credit source url date"
_METADATA_HEADINGS = {*_METADATA_WORDS.split(), "note", "notes", "comment", "comments"}


class ImageIndex:
    """Finds images by the ends of their paths, with or without their suffixes."""

    def __init__(self, images: Collection[Path]) -> None:
        self.count = len(images)
        self._finder = FileFinder(images)
        self._suffixes_by_stem: dict[str, set[str]] = defaultdict(set)
        for image in images:
            self._suffixes_by_stem[normalized_name(image.stem).casefold()].add(image.suffix.casefold())

    def by_name(self, name: str) -> list[Path]:
        return self._finder.candidates(name) if "." in name else []

    def by_stem(self, name: str) -> list[Path]:
        stem = normalized_name(name).casefold().replace("\\", "/").rpartition("/")[2]
        suffixes = sorted(self._suffixes_by_stem.get(stem, ()))
        return [image for suffix in suffixes for image in self._finder.candidates(name + suffix)]

    def find(self, name: str) -> list[Path]:
        """Return every image that the name may stand for."""
        return self.by_name(name) or self.by_stem(name)


@dataclass(frozen=True)
class SideTable:
    """The rows of a table that name images of the data."""

    path: Path
    header: Sequence[str]
    """Empty if the table has none."""
    image_column: int
    rows: Sequence[Row]
    candidates: Sequence[Sequence[Path]]
    """For each row, the images that it may name."""

    def images(self) -> list[Path]:
        """Return each row's image. Raise if a row fits several."""
        for row, images in zip(self.rows, self.candidates, strict=True):
            if len(images) > 1:
                raise DataError(
                    f"{self.path}, line {row.line}: {row.cell(self.image_column)!r} could be {images[0]} or "
                    f"{images[1]}. Write its folder too. {self.how_to_ignore()}"
                )
        return [images[0] for images in self.candidates]

    def heading(self, column: int) -> str:
        """Return a column's heading for a message, or its number if it has none."""
        return self.header[column] if self.header and self.header[column] else str(column + 1)

    def split_columns(self, names: Collection[str] = tuple(SPLIT_OF_WORD)) -> SplitColumns:
        """Return the columns of splits. `names` are the words for those."""
        return find_split_columns(self.path, self.header, self.rows, [self.image_column], names)

    def agrees(self, column: int, values: Mapping[Path, Hashable]) -> bool:
        """Return whether a column sorts the images into the same sets as `values` does, under whatever names."""
        cells = [label_key(row.cell(column)) for row in self.rows]
        pairs = {(cell, values[image]) for cell, image in zip(cells, self.images(), strict=True) if cell}
        return len(pairs) == len({cell for cell, _ in pairs}) == len({value for _, value in pairs})

    def conflicting_column(
        self, labels: Mapping[Path, Hashable], label_column: int | None, explained: Collection[int | None] = ()
    ) -> int | None:
        """Return a column that may hold other labels than `labels`, if there is one.

        Args:
            labels: Each image's label, as its folder or name gives it.
            label_column: The column whose heading says that it holds labels, if any.
            explained: Columns that are known to hold something else.
        """
        if label_column is not None:
            return None if self.agrees(label_column, labels) else label_column
        width = len(self.header) or max(len(row.cells) for row in self.rows)
        columns = [column for column in range(width) if column not in explained and self._may_hold_labels(column)]
        if any(self.agrees(column, labels) for column in columns):
            return None
        return next(iter(columns), None)

    def how_to_ignore(self) -> str:
        return f"To go by the folders and file names alone, move {self.path.name} out of the data."

    def _may_hold_labels(self, column: int) -> bool:
        heading = self.heading(column)
        if column == self.image_column or names_group(heading) or column_key(heading) in _METADATA_HEADINGS:
            return False
        return label_tables.has_repeated_values(self.rows, column)


def tables_near(folder: Path) -> list[Path]:
    """Return the tables in a folder, and in the folders directly within it."""
    inside = list_folder(folder)
    tables = label_tables.tables_among(inside)
    for subfolder in filter(Path.is_dir, inside):
        if 0 < sum(map(has_table_suffix, subfolder.glob("*"))) <= _MOST_TABLES_IN_A_FOLDER:
            tables += label_tables.tables_among(list_folder(subfolder))
    return tables


def split_lists_near(folder: Path) -> list[Path]:
    """Return the lists such as `val.txt` in a folder and one folder down. Those of held-out splits come first."""
    lists = [path for pattern in ("*.[tTlL][xXsS][tT]", "*/*.[tTlL][xXsS][tT]") for path in folder.glob(pattern)]
    lists = [path for path in sorted(lists) if _split_listed_in(path) and path.is_file()]
    return [path for split in ("test", "val", "train") for path in lists if _split_listed_in(path) == split]


def find_side_tables(tables: Sequence[Path], samples: Iterable[Sample]) -> list[SideTable]:
    """Return those of the tables that have a column which names the samples' images."""
    if not tables:
        return []
    index = ImageIndex({sample.image: None for sample in samples})
    found = [_as_split_list(path, index) if _split_listed_in(path) else _as_side_table(path, index) for path in tables]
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
    has_group_column = any(group_column_of(table, group) is not None for table in of_images)
    for table in of_images:
        _refuse_crossing_groups(table, samples, group)
        samples = with_splits_and_groups(samples, table, group, named_splits=named_splits)
    used = {table.path for table in of_images}
    for path in tables:
        if path not in used and (of_groups := _as_table_of_groups(path, samples)):
            has_group_column |= group_column_of(of_groups, group) is not None
            samples = with_splits_and_groups(samples, of_groups, group, named_splits=named_splits)
    if group.lower() not in ("auto", "none") and not has_group_column:
        raise SettingError(f"group={group} is no column of a table that lists the images.")
    return samples


def with_splits_and_groups(
    samples: Sequence[SampleT], table: SideTable, group: str, *, named_splits: bool = True
) -> list[SampleT]:
    """Return the samples with the splits and groups that a table gives them.

    Args:
        samples: Those whose images the table lists.
        table: One of `find_side_tables`.
        group: The setting that names the column of groups.
        named_splits: Whether a name such as `val.csv` gives a split, if no column does.
    """
    splits = _splits_in_columns(table, samples)
    if not splits and named_splits:
        splits = _splits_in_name(table, samples)
    groups = _groups_by_image(table, samples, group)
    return [
        replace(sample, split=splits.get(sample.image, sample.split), group=groups.get(sample.image) or sample.group)
        for sample in samples
    ]


def group_column_of(table: SideTable, group: str) -> int | None:
    """Return the column that the setting `group` stands for. Another table may be the one that has it."""
    if group.lower() != "auto" and column_key(group) not in map(column_key, table.header):
        return None
    return label_tables.group_column(table.path, table.header, table.rows, group)


def _split_listed_in(path: Path) -> str | None:
    match = _SPLIT_LIST.fullmatch(path.name.casefold())
    return SPLIT_OF_WORD.get(match[1]) if match else None


def _splits_in_name(table: SideTable, samples: Sequence[Sample]) -> dict[Path, str | None]:
    """Return the split in a table's name for the images without one, if it lists only a part of the data."""
    known = {sample.image: sample.split for sample in samples}
    listed_split = _split_listed_in(table.path)
    split = listed_split or split_named_in(table_stem(table.path))
    if not split or len(table.rows) >= len(known):
        return {}
    for row, image in zip(table.rows, table.images(), strict=True):
        if listed_split in ("val", "test") and known[image] == "train":
            raise _two_splits(table, row, image, split, "train")
    return {image: split for image in table.images() if not known[image]}


def _splits_in_columns(table: SideTable, samples: Sequence[Sample]) -> dict[Path, str | None]:
    columns = table.split_columns()
    if not columns.indices:
        return {}
    known = {sample.image: sample.split for sample in samples}
    named = split_named_in(table_stem(table.path)) if len(table.rows) < len(known) else None
    splits: dict[Path, str | None] = {}
    for row, image in zip(table.rows, table.images(), strict=True):
        split = columns.split_of(table.path, row, known[image] or named)
        earlier = splits.setdefault(image, known[image] or split)
        if earlier != split:
            raise _two_splits(table, row, image, split, earlier)
    return splits


def _two_splits(table: SideTable, row: Row, image: Path, split: str | None, other_split: str | None) -> DataError:
    return DataError(
        f"{table.path}, line {row.line}: {image} is in the {split} split here, and elsewhere in {other_split}. "
        f"Make them agree. {table.how_to_ignore()}"
    )


def _refuse_crossing_groups(table: SideTable, samples: Sequence[Sample], group: str) -> None:
    """Raise if a column that nobody has chosen, such as `session`, would part groups that may be individuals."""
    column = group_column_of(table, group)
    if column is None or group.lower() != "auto":
        return
    heading = table.heading(column)
    if names_individual(heading) or column_key(heading).startswith("group"):
        return
    groups = _groups_by_image(table, samples, group)
    pairs = {(sample.group, groups[sample.image]) for sample in samples if sample.group and groups.get(sample.image)}
    if 1 < len(dict(pairs)) < len(pairs):
        raise DataError(
            f"{table.path}: the column {heading} cuts across the groups that the labels or folders give. Give "
            f"group={heading!r} to hold out by that column, or group=none to do without it."
        )


def _groups_by_image(table: SideTable, samples: Sequence[Sample], group: str) -> dict[Path, str | None]:
    """Return the table's groups, unless they would only divide the samples' own, as a patient's lesions do."""
    column = group_column_of(table, group)
    if column is None:
        return {}
    groups = dict(zip(table.images(), label_tables.groups_in(table.rows, column), strict=True))
    pairs = {(groups[sample.image], sample.group) for sample in samples if groups.get(sample.image)}
    present = {present_group for _, present_group in pairs}
    is_subdivision = None not in present and len(present) > 1 and len(pairs) == len(dict(pairs))
    return {} if is_subdivision and group.lower() == "auto" else groups


def _as_split_list(path: Path, index: ImageIndex) -> SideTable | None:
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
    return SideTable(path, [], 0, [row for row, _ in matches], [images for _, images in matches])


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
    if _split_listed_in(path):
        return _repeated_for_images(path, [], 0, _lines_of(path), images_by_group)
    rows = label_tables.read_unasked(path)
    for index, header in enumerate(rows[: label_tables.TITLE_ROWS]):
        for column, heading in enumerate(header.cells):
            if names_group(heading) or column_key(heading) == "folder":
                body = label_tables.rows_below(path, rows, index)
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
    matches = [(row, image) for row in rows for image in images_by_group.get(label_key(row.cell(column)), ())]
    return SideTable(path, header, column, [row for row, _ in matches], [[image] for _, image in matches])


def _as_side_table(table: Path, index: ImageIndex) -> SideTable | None:
    rows = label_tables.read_unasked(table)
    probed = rows[:: len(rows) // _PROBED_ROWS + 1]
    columns = {column for row in probed for column, cell in enumerate(row.cells) if index.find(cell)}
    headers = {column: _header_above(rows, column, index) for column in columns}
    for column in sorted(columns, key=lambda column: (not _has_image_heading(headers[column], column), column)):
        header = headers[column]
        body = rows if header is None else [row for row in rows if row.line > header.line and row.cells != header.cells]
        if _names_images([row.cell(column) for row in body], index, _has_image_heading(header, column)):
            if header:
                label_tables.rows_below(table, rows, rows.index(header))  # refuses rows that are too long
            matches = [
                (row, _likeliest(images, row, table)) for row in body if (images := index.find(row.cell(column)))
            ]
            cells = header.cells if header else []
            return SideTable(table, cells, column, [row for row, _ in matches], [images for _, images in matches])
    return None


def _header_above(rows: Sequence[Row], column: int, index: ImageIndex) -> Row | None:
    """Return the row with a usual heading of images in this column, or else the one above the first file's name."""
    previous = None
    for row in rows[: label_tables.TITLE_ROWS]:
        if _has_image_heading(row, column):
            return row
        if index.find(row.cell(column)) or label_tables.has_file_suffix(row.cell(column)):
            return previous
        previous = row
    return None


def _has_image_heading(header: Row | None, column: int) -> bool:
    return header is not None and column_key(header.cell(column)) in label_tables.IMAGE_HEADINGS


def _names_images(cells: Sequence[str], index: ImageIndex, has_image_heading: bool) -> bool:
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
