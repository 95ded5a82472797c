"""Tables that lie beside images which are listed in another way, such as by their folders.

Such a table may hold the true labels, the splits or the patients, so it is used or refused, and never ignored.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from treadle._formats.file_names import normalized_name
from treadle._formats.headings import names_group
from treadle._formats.labels import is_missing, label_key
from treadle._formats.tables import Row, column_key, read_rows
from treadle._recipes.core.splits import split_named_in
from treadle._recipes.image import label_tables
from treadle._recipes.image.samples import Sample
from treadle._vision.files import FileFinder, list_folder
from treadle.errors import DataError

SampleT = TypeVar("SampleT", bound=Sample)

_PROBED_ROWS = 1000
_MOST_TABLES_IN_A_FOLDER = 20
"""More than this are a file for each image, such as its measurements."""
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
    tables = list(filter(label_tables.is_table_file, inside))
    for subfolder in filter(Path.is_dir, inside):
        if 0 < len(list(subfolder.glob("*.[cCtT][sS][vV]"))) <= _MOST_TABLES_IN_A_FOLDER:
            tables += filter(label_tables.is_table_file, list_folder(subfolder))
    return tables


def read_unasked(table: Path) -> list[Row]:
    """Return the rows of a table that the user has not named. One that cannot be read may hold labels, so it raises."""
    try:
        return read_rows(table)
    except DataError as error:
        raise DataError(f"{error} If the file says nothing about the images, move it out of the data.") from None


def find_side_tables(tables: Sequence[Path], samples: Iterable[Sample]) -> list[SideTable]:
    """Return those of the tables that have a column which names the samples' images."""
    if not tables:
        return []
    index = ImageIndex({sample.image: None for sample in samples})
    return [side_table for table in tables if (side_table := _as_side_table(table, index))]


def with_splits_and_groups(samples: Sequence[SampleT], table: SideTable, group: str) -> list[SampleT]:
    """Return the samples with the splits and groups that a table gives them. `group` is the setting."""
    splits = _splits_by_image(table, samples)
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


def _splits_by_image(table: SideTable, samples: Sequence[Sample]) -> dict[Path, str]:
    """Return the splits in a column of the table, or else that in its name if it lists only a part of the data."""
    column = label_tables.split_column(table.header, table.rows)
    known = {sample.image: sample.split for sample in samples}
    if column is None:
        named = split_named_in(table.path.stem)
        if not named or len(table.rows) >= len(known):
            return {}
        return {image: named for image in table.images() if not known[image]}
    splits: dict[Path, str] = {}
    for row, image in zip(table.rows, table.images(), strict=True):
        split = label_tables.split_in(table.path, row, column)
        earlier = splits.setdefault(image, known[image] or split)
        if earlier != split:
            raise DataError(
                f"{table.path}, line {row.line}: {image} is in the {split} split here, and elsewhere in {earlier}. "
                f"Make them agree. {table.how_to_ignore()}"
            )
    return splits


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


def _as_side_table(table: Path, index: ImageIndex) -> SideTable | None:
    rows = read_unasked(table)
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
    words = {*map(label_key, row.cells), label_key(table.stem)}
    shared = [len(words.intersection(map(label_key, image.parent.parts[-2:]))) for image in images]
    most = max(shared)
    return [image for image, count in zip(images, shared, strict=True) if count == most]
