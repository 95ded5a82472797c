"""Tables that lie beside images which are listed in another way, such as by their folders.

Such a table may hold the true labels, the splits or the patients, so it is used or refused, and never ignored.
"""

import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from treadle._formats.headings import names_group, names_individual
from treadle._formats.labels import label_key
from treadle._formats.tables import Row, column_key
from treadle._recipes.core.split_names import split_named_in
from treadle._recipes.core.splits import SPLIT_OF_WORD
from treadle._recipes.image.samples import Sample
from treadle._recipes.tables.split_columns import SplitColumns
from treadle._recipes.tables.table import Table
from treadle.errors import DataError

SampleT = TypeVar("SampleT", bound=Sample)

_SPLIT_LIST = re.compile(r"(?:list[_-])?([a-z]+?)[_-]?(?:list|files|ids|images|split|set)?\.(?:txt|lst)")
_METADATA_WORDS = "width height size bytes format channels license licence author photographer credit source url date"
_METADATA_HEADINGS = {*_METADATA_WORDS.split(), "note", "notes", "comment", "comments"}


@dataclass(frozen=True, kw_only=True)
class SideTable(Table):
    """A `Table` that lies beside the data, with only those rows that name its images. `find_side_tables` makes them.

    Args:
        image_column: The column that names the images.
        candidates: For each row, the images that it may name.
    """

    image_column: int
    candidates: Sequence[Sequence[Path]]

    def apply_to(self, samples: Sequence[SampleT], group: str, *, named_splits: bool = True) -> list[SampleT]:
        """Return the samples with the splits and groups that the table gives them.

        Args:
            samples: Those whose images the table lists.
            group: The setting that names the column of groups.
            named_splits: Whether a name such as `val.csv` gives a split, if no column does.
        """
        splits = _splits_in_columns(self, samples)
        if not splits and named_splits:
            splits = _splits_in_name(self, samples)
        groups = _groups_by_image(self, samples, group)
        return [
            replace(
                sample, split=splits.get(sample.image, sample.split), group=groups.get(sample.image) or sample.group
            )
            for sample in samples
        ]

    def split_columns(self, taken: Collection[int] = (), names: Collection[str] = tuple(SPLIT_OF_WORD)) -> SplitColumns:
        return super().split_columns([self.image_column, *taken], names)

    def group_column(self, group: str = "auto") -> int | None:
        if group.lower() != "auto" and column_key(group) not in map(column_key, self.header):
            return None  # another table may be the one that has it
        return super().group_column(group)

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
        """Return a column's heading for a message, or its number if it has none.

        Args:
            column: Its index.
        """
        return self.header[column] if self.header and self.header[column] else str(column + 1)

    def agrees(self, column: int, values: Mapping[Path, Hashable]) -> bool:
        """Return whether a column sorts the images into the same sets as `values` does, under whatever names.

        Args:
            column: Its index.
            values: A value for each image, such as its label.
        """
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
        """Return a sentence for an error, on how to do without the table."""
        return f"To go by the folders and file names alone, move {self.path.name} out of the data."

    def _may_hold_labels(self, column: int) -> bool:
        heading = self.heading(column)
        if column == self.image_column or names_group(heading) or column_key(heading) in _METADATA_HEADINGS:
            return False
        return self.has_repeated_values(column)


def split_listed_in(path: Path) -> str | None:
    """Return the split of a list such as `val.txt`, or `None` for any other file."""
    match = _SPLIT_LIST.fullmatch(path.name.casefold())
    return SPLIT_OF_WORD.get(match[1]) if match else None


def _splits_in_name(table: SideTable, samples: Sequence[Sample]) -> dict[Path, str | None]:
    """Return the split in a table's name for the images without one, if it lists only a part of the data."""
    known = {sample.image: sample.split for sample in samples}
    listed_split = split_listed_in(table.path)
    split = listed_split or split_named_in(table.path)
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
    named = split_named_in(table.path) if len(table.rows) < len(known) else None
    splits: dict[Path, str | None] = {}
    for row, image in zip(table.rows, table.images(), strict=True):
        split = columns.split_of(row, known[image] or named)
        earlier = splits.setdefault(image, known[image] or split)
        if earlier != split:
            raise _two_splits(table, row, image, split, earlier)
    return splits


def _two_splits(table: SideTable, row: Row, image: Path, split: str | None, other_split: str | None) -> DataError:
    return DataError(
        f"{table.path}, line {row.line}: {image} is in the {split} split here, and elsewhere in {other_split}. "
        f"Make them agree. {table.how_to_ignore()}"
    )


def _groups_by_image(table: SideTable, samples: Sequence[Sample], group: str) -> dict[Path, str | None]:
    """Return the table's groups, unless they would only divide the samples' own, as a patient's lesions do."""
    column = table.group_column(group)
    if column is None:
        return {}
    groups = dict(zip(table.images(), table.groups(column), strict=True))
    pairs = {(groups[sample.image], sample.group) for sample in samples if groups.get(sample.image)}
    present = {present_group for _, present_group in pairs}
    is_subdivision = None not in present and len(present) > 1 and len(pairs) == len(dict(pairs))
    return {} if is_subdivision and group.lower() == "auto" else groups


def refuse_crossing_groups(table: SideTable, samples: Sequence[Sample], group: str) -> None:
    """Raise if a column that nobody has chosen, such as `session`, would part groups that may be individuals."""
    column = table.group_column(group)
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
