"""Reading a table of images, each of which has one label, or several, or none."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from treadle.errors import DataError
from treadle.recipes.files import normalized_name
from treadle.recipes.outputs import brief_list
from treadle.recipes.tables import HEADINGS, Spelling, column_key, label_key
from treadle.vision.tables import ImageTable

from . import label_cells, label_columns
from .label_settings import Separator

TABLE_HEADINGS = {
    "path": HEADINGS["image"],
    "label": ("label", "class", "classname", "category", "target", "labels", "species", "y"),
    "split": HEADINGS["split"],
    "group": ("group", "patient", "patientid", "subject", "subjectid", "identity", "video", "tile"),
}

_HEADINGS_OF_LISTS = {"label": ("tags", "classes", "categories", "findinglabels", "findings", "attributeids", "tag")}
_NO_LABEL = {"none", "no label", "no labels", "-"}
_WORDS_OF_VERDICTS = ("rater", "annotator", "labeler", "labeller", "reader", "worker", "confidence", "present", "value")
"""Beside a column with such a heading, an image's rows may be opinions that differ, or say that a label is absent."""
_MIN_IMAGES_ON_SEVERAL_ROWS = 3
_MIN_SHARE_ON_SEVERAL_ROWS = 0.05


class TableOptions(NamedTuple):
    """The keyword arguments of `list_samples`, which describes them."""

    spelling: Spelling
    group: str
    basic: bool
    multilabel: bool | None
    separator: Separator
    columns: Sequence[str] | None
    known: Collection[str]


@dataclass
class TableImage:
    """An image, and what its rows say."""

    name: str
    path: Path
    split: str | None
    group: str | None
    labels_by_line: dict[int, list[str]] = field(default_factory=dict)

    @property
    def labels(self) -> list[str]:
        return [label for labels in self.labels_by_line.values() for label in labels]


def read_label_table(path: Path, options: TableOptions, notes: list[str]) -> tuple[list[TableImage], bool]:
    """Return the table's images, and whether they may have several labels. Otherwise each has exactly one.

    `notes` gets a line for the user on how the table was understood.
    """
    table, columns = _below_header(ImageTable.read(path, basic=options.basic), options)
    if not table.rows:
        raise DataError(f"{path} has no rows below its header.")
    row_labels, are_sets = _row_labels(table, columns, options, notes)
    images = _images(table, columns, row_labels, options, notes)

    is_multilabel = options.multilabel
    if is_multilabel is None:
        has_other_count = any(len(labels) > 1 or (are_sets and not labels) for labels in row_labels)
        is_multilabel = has_other_count or _has_a_row_for_each_label(table, images, options)
    if not is_multilabel:
        _require_one_label_each(path, images, options)
        return images, False

    no_label = _NO_LABEL - set(map(label_key, options.known))
    for image in images:
        for labels in image.labels_by_line.values():
            labels[:] = [label for label in labels if label_key(label) not in no_label]
    num_several = sum(len(set(image.labels)) > 1 for image in images)
    num_without = sum(not image.labels for image in images)
    notes.append(f"Of {len(images):,} images, {num_several:,} have several labels, and {num_without:,} have none.")
    return images, True


def describe_groups(heading: str, groups: Sequence[str | None]) -> str:
    without = f", and {groups.count(None):,} row(s) are in none" if None in groups else ""
    return (
        f"The column {heading} has {len({*groups} - {None}):,} group(s) of images to keep together{without}. "
        "group= names another column, or none."
    )


def _below_header(whole: ImageTable, options: TableOptions) -> tuple[ImageTable, list[int]]:
    """Return the table below its header, and its columns of labels. Anything above the header is a title.

    Two columns need no header.
    """
    for index, row in enumerate(whole.top_rows):
        columns = row.find_columns(TABLE_HEADINGS)
        file_columns = [column for column, cell in enumerate(row.cells) if whole.find_image(cell)]
        if not file_columns and "path" in columns:
            table = whole.below(index)
            image_column = table.image_column()
            assert image_column is not None
            table = replace(table, columns=columns | {"path": image_column})
            if found := _label_columns(table, options):
                return table, found
        if not file_columns and columns.keys() & {"split", "group"}:  # a known header, with no label in it
            break
        other_columns = [column for column, cell in enumerate(row.cells) if cell and column not in file_columns]
        if len(file_columns) == len(other_columns) == 1 and index <= 1 and not options.columns:
            table = replace(whole, rows=whole.rows[index:])  # it has no header, or one in unknown words
            replace(table, header=row.cells).refuse_long_rows()
            return replace(table, columns={"path": file_columns[0], "label": other_columns[0]}), other_columns
    error = whole.no_header_error("path", "label")
    raise DataError(
        f"{error}\nIn place of label it may have a column of 0 and 1 for each label, or label_columns=NAME."
    )


def _label_columns(table: ImageTable, options: TableOptions) -> list[int]:
    if options.columns:
        return label_columns.named_columns(table, options.columns)
    if "label" in table.columns:
        return [table.columns["label"]]
    if options.basic:
        return []
    if columns := table.find_columns(_HEADINGS_OF_LISTS):
        return [columns["label"]]
    numbered = label_columns.numbered_columns(table)
    if len(numbered) > 1 and not all(label_columns.holds_marks(table, column) for column in numbered):
        return numbered
    marks = label_columns.find_mark_columns(table, table.columns["path"], options.known, options.group)
    if marks and not options.known:
        label_columns.require_one_mark_each(table, marks)
    return marks


def _row_labels(
    table: ImageTable, columns: Sequence[int], options: TableOptions, notes: list[str]
) -> tuple[list[list[str]], bool]:
    """Return each row's labels, and whether they are written as sets, so that an empty one is no oversight."""
    if len(columns) > 1:
        headings = brief_list(table.header[column] for column in columns)
        notes.append(f"The labels are in the {len(columns)} columns {headings}. label_columns= names others.")
        if all(label_columns.holds_marks(table, column) for column in columns):
            return label_columns.marked_labels(table, columns), True
        return [
            list(filter(None, (row.label(column, options.spelling) for column in columns))) for row in table.rows
        ], False

    cells = [row.label(columns[0], options.spelling) for row in table.rows]
    separator: str | None = options.separator
    if separator == "auto" and not options.basic and label_cells.are_lists(cells):
        lists = [label_cells.list_items(cell) for cell in cells]
        _refuse_rows_of_marks(table, lists)
        return lists, True
    if separator == "auto":
        separator = _find_separator(table, columns[0], cells, options, notes)
    whole = set(map(label_key, options.known))
    parts = {cell: label_cells.split_cell(cell, None if label_key(cell) in whole else separator) for cell in set(cells)}
    lists = [list(parts[cell]) for cell in cells]
    _refuse_rows_of_marks(table, lists)
    return lists, False


def _find_separator(
    table: ImageTable, column: int, cells: Sequence[str], options: TableOptions, notes: list[str]
) -> str | None:
    if options.multilabel is False:
        return None
    heading = table.header[column] if table.header else ""
    is_users_word = bool(options.multilabel) and not options.known
    separator = label_cells.find_separator(cells, heading, options.known, is_multilabel=is_users_word)
    if separator:
        example = next(cell for cell in cells if len(label_cells.split_cell(cell, separator)) > 1)
        notes.append(f"A cell such as {example[:80]!r} is read as several labels. label_separator=none keeps it whole.")
    elif doubtful := label_cells.doubtful_cell(cells, options.known):
        notes.append(
            f"A cell such as {doubtful[:80]!r} is read as one label. If it lists several, give label_separator=."
        )
    return separator


def _refuse_rows_of_marks(table: ImageTable, lists: Sequence[Sequence[str]]) -> None:
    """In `[0, 1, 1]` the labels are the places, which have no names."""
    for row, labels in zip(table.rows, lists, strict=True):
        if len(labels) > 2 and set(map(label_key, labels)) <= {"0", "1"}:
            raise DataError(
                f"{table.path}, line {row.line}: one cell holds a row of 0 and 1. Give each label a column of its own, "
                "with its name as the heading."
            )


def _images(
    table: ImageTable, columns: Sequence[int], row_labels: Sequence[list[str]], options: TableOptions, notes: list[str]
) -> list[TableImage]:
    """Return each image once, with the labels of all its rows."""
    split_columns = table.split_columns(taken=columns)
    group_column = table.group_column(options.group)
    groups = table.groups(group_column)
    if group_column is not None and not options.basic:
        notes.append(describe_groups(table.header[group_column], groups))
    images: dict[str, TableImage] = {}
    for row, labels, group in zip(table.rows, row_labels, groups, strict=True):
        path = table.image_of(row, table.columns["path"])
        name = normalized_name(row.cell(table.columns["path"]).replace("\\", "/"))
        split = split_columns.split_of(row)
        image = images.setdefault(name, TableImage(name, path, split, group))
        if (image.split, image.group) != (split, group):
            first_line = next(iter(image.labels_by_line))
            raise DataError(
                f"{table.path}, line {row.line}: {name} is also on line {first_line}, with another split or group."
            )
        image.labels_by_line[row.line] = labels
    return list(images.values())


def _label_sets(image: TableImage, options: TableOptions) -> list[frozenset[str]]:
    """Return the labels of each of an image's rows, in a form in which they can be compared."""
    key = str if options.spelling == "exact" else label_key
    return [frozenset(map(key, labels)) for labels in image.labels_by_line.values()]


def _has_a_row_for_each_label(table: ImageTable, images: Sequence[TableImage], options: TableOptions) -> bool:
    """Return whether images are repeated to give them more labels, and not by a slip or for several opinions."""
    if any(word in column_key(heading) for heading in table.header for word in _WORDS_OF_VERDICTS):
        return False
    label_sets = [_label_sets(image, options) for image in images]
    num_differing = sum(len(set(rows)) > 1 for rows in label_sets)
    num_agreeing = sum(len(rows) > 1 and len(set(rows)) == 1 for rows in label_sets)
    num_labels = len({labels for rows in label_sets for labels in rows if labels})
    are_many = num_differing >= max(_MIN_IMAGES_ON_SEVERAL_ROWS, _MIN_SHARE_ON_SEVERAL_ROWS * len(images))
    return are_many and num_agreeing < num_differing / 2 and num_labels > 2  # two labels may be a yes and a no


def _require_one_label_each(path: Path, images: Sequence[TableImage], options: TableOptions) -> None:
    remedy = "" if options.known else " If an image may have several labels, or none, give multilabel=true."
    for image in images:
        lines = list(image.labels_by_line)
        label_sets = _label_sets(image, options)
        for line, labels in zip(lines, label_sets, strict=True):
            location = f"{path}, line {line}: {image.name}"
            if len(labels) != 1:
                raise DataError(f"{location} has {'several labels' if labels else 'no label'}.{remedy}")
            if labels != label_sets[0]:
                raise DataError(f"{location} is also on line {lines[0]}, with another label.{remedy}")
