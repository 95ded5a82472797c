"""Reading tables with a row for each box, such as those of DeepForest, TensorFlow, Open Images and makesense.ai."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from treadle.errors import DataError, SettingError
from treadle.recipes.tables import HEADINGS, Row, column_key, label_key, tables_among, tidy
from treadle.vision.annotations import AnnotatedImage, Annotations, find_annotated
from treadle.vision.tables import ImageTable

from ..scene import Bounds, LabelledBox
from .box_columns import BoxColumns, find_box_columns, in_pixels
from .folder import DataFolder, LabelledImage, Labels, Size

_HEADINGS = {
    "label": ("classname", "labelname", "categoryname", "label", "class", "category", "species", "name", "tag", "type"),
    "id": ("classid", "categoryid", "labelid", "cls"),
    "width": ("imagewidth", "imgwidth", "imgw", "width"),
    "height": ("imageheight", "imgheight", "imgh", "height"),
    "crowd": ("iscrowd", "isgroupof"),
    "difficult": ("difficult",),
    "confidence": ("confidence", "score", "conf"),
}
_WITHOUT_HEADER = ("image", "column 2", "column 3", "column 4", "column 5", "label")
"""The columns of keras-retinanet's tables, which have no header."""
_VIDEO_HEADINGS = ("video", "clip", "sequence", "recording")
_NUMBER = re.compile(r"-?[0-9]*[.,]?[0-9]*")
_TRUE = ("1", "true", "yes")


def read_tables(folder: DataFolder) -> list[Labels]:
    """Return the labels in the tables of boxes. One with confidences is a model's, unless the user has named it."""
    tables: dict[Path, tuple[ImageTable, BoxColumns]] = {}
    chosen = set(folder.label_files)
    predicted = []
    files = dict.fromkeys(path for path in (*folder.others, *folder.label_files) if path not in folder.box_tables)
    for path in tables_among(files, basic=folder.settings.tables == "basic"):
        if found := _box_table(path, folder):
            folder.box_tables.add(path)
            folder.box_headings.update(map(column_key, found[0].header))
            if path not in chosen:
                continue
            if _has_confidences(found[0]) and path != folder.data and not folder.settings.label_files:
                predicted.append(str(path))
            else:
                tables[path] = found
    folder.report("table(s) have confidences, and are left out as predictions (label_files=NAME takes one)", predicted)
    if not tables:
        return []

    labels = Labels("CSV")
    exports = [Annotations(path, "CSV", _named_images(table)) for path, (table, _) in tables.items()]
    images: dict[Path, dict[str, LabelledImage]] = defaultdict(dict)
    for export, image, image_path, split in find_annotated(exports, folder.images, folder.root):
        if image_path is None:
            labels.missing.append(f"{export.path}: {image.name[:200]}")
        else:
            images[export.path][image.name] = LabelledImage(image_path, export.path, split=split)
    for path, (table, box_columns) in tables.items():
        labels.images += _fill(images[path], table, box_columns, labels.ids, folder)
    return [labels]


def _box_table(path: Path, folder: DataFolder) -> tuple[ImageTable, BoxColumns] | None:
    """Return the table below its header, with the columns that it has. Return None if it holds no boxes."""
    whole = ImageTable.read(path, unasked=path != folder.data)
    for index, row in enumerate(whole.top_rows):
        box_columns = find_box_columns(row.cells)
        if box_columns and row.find_columns({"image": HEADINGS["image"]}):
            table = whole.below(index, has_gaps=True)
            break
    else:
        if not whole.rows or not all(map(_may_be_box, whole.top_rows)):
            return None
        table, box_columns = replace(whole, header=_WITHOUT_HEADER), BoxColumns(range(1, 5))
    table = replace(table, rows=list(map(_unescaped, table.rows)))
    image_column = table.image_column()
    assert image_column is not None
    free = ["" if index in (image_column, *box_columns.indices) else cell for index, cell in enumerate(table.header)]
    columns = Row(0, free).find_columns(_HEADINGS) | {"image": image_column}
    table.refuse_cut_end(max(*box_columns.indices, columns.get("label", 0)) + 1)
    return replace(table, columns=columns), box_columns


def _unescaped(row: Row) -> Row:
    """Drop the apostrophe that keeps a spreadsheet from taking a name such as `-a.jpg` for a formula."""
    return Row(row.line, [cell[1:] if cell.startswith(("'-", "'+", "'=", "'@")) else cell for cell in row.cells])


def _may_be_box(row: Row) -> bool:
    has_numbers = all(_NUMBER.fullmatch(cell) for cell in row.cells[1:5])
    return len(row.cells) == len(_WITHOUT_HEADER) and ImageTable.is_file_name(row.cells[0]) and has_numbers


def _has_confidences(table: ImageTable) -> bool:
    """Open Images gives every true box a confidence of 1."""
    return any(re.match(r"0?[.,][0-9]*[1-9]", row.cell(table.columns.get("confidence"))) for row in table.rows)


def _named_images(table: ImageTable) -> list[AnnotatedImage]:
    names = {row.cell(table.columns["image"]): row for row in table.rows}
    if "" in names:
        raise DataError(f"{table.path}, line {names[''].line}: it names no image. Fill that in, or delete the row.")
    return [AnnotatedImage(name, None) for name in names]


def _fill(
    named: Mapping[str, LabelledImage],
    table: ImageTable,
    box_columns: BoxColumns,
    ids: dict[str, int],
    folder: DataFolder,
) -> list[LabelledImage]:
    """Give the images their rows' boxes, splits and groups, and note the classes' numbers in `ids`."""
    columns = table.columns
    by_path = {image.path: image for image in named.values()}  # a file may be named in several ways
    table = replace(table, rows=[row for row in table.rows if row.cell(columns["image"]) in named])
    images = [by_path[named[row.cell(columns["image"])].path] for row in table.rows]
    stated_sizes = [_stated_size(row, columns) for row in table.rows]
    sizes = [folder.size_of(image.path) or (math.nan, math.nan) for image in images]
    corners = box_columns.corners(table, folder.settings)
    pixels = in_pixels(corners, np.reshape(sizes, (-1, 2)), table, folder.settings)
    split_columns = table.split_columns([*columns.values(), *box_columns.indices])
    splits: dict[Path, str | None] = {}
    for row, image, stated_size, bounds in zip(table.rows, images, stated_sizes, pixels.tolist(), strict=True):
        split = split_columns.split_of(row, image.split)
        if splits.setdefault(image.path, split) != split:
            raise DataError(f"{table.path}, line {row.line}: {image.path.name} is in another split further up.")
        if pixels is corners:  # shares hold at any size
            image.stated_size = stated_size
        if not math.isnan(bounds[0]):
            image.boxes.append(_box(row, tuple(bounds), columns, ids, folder))
    for image in by_path.values():
        image.split = splits[image.path]
    box_attributes = _columns_that_vary(table, images)
    if not columns.keys() & {"label", "id"}:
        _refuse_unknown_labels(table, box_attributes - {*columns.values(), *box_columns.indices})
        folder.add_finding(f"{table.path.name} has no column called label or class, so its boxes have no classes.")
    _note_groups(table, images, box_attributes | {*columns.values()}, folder.settings.group)
    return list(by_path.values())


def _box(row: Row, bounds: Bounds, columns: Mapping[str, int], ids: dict[str, int], folder: DataFolder) -> LabelledBox:
    number = label_key(row.label(columns.get("id")))
    label = tidy(row.label(columns.get("label"), folder.settings.spelling)) or number
    if label and re.fullmatch("[0-9]{1,9}", number):
        ids.setdefault(label, int(number))
    if label_key(row.cell(columns.get("crowd"))) in _TRUE:
        return LabelledBox(label, bounds, "crowd")
    is_difficult = label_key(row.cell(columns.get("difficult"))) in _TRUE
    return LabelledBox(label, bounds, "difficult" if is_difficult else "object")


def _stated_size(row: Row, columns: Mapping[str, int]) -> Size | None:
    width, height = (label_key(row.cell(columns.get(side))) for side in ("width", "height"))
    return (int(width), int(height)) if re.fullmatch("[1-9][0-9]{0,8} [1-9][0-9]{0,8}", f"{width} {height}") else None


def _columns_that_vary(table: ImageTable, images: Sequence[LabelledImage]) -> set[int]:
    """Return the columns that differ between the boxes of an image, such as each animal's id."""
    first_rows: dict[Path, Row] = {}
    pairs = [(first_rows.setdefault(image.path, row), row) for image, row in zip(images, table.rows, strict=True)]
    return {column for column in range(len(table.header)) if any(a.cell(column) != b.cell(column) for a, b in pairs)}


def _refuse_unknown_labels(table: ImageTable, columns: Collection[int]) -> None:
    for column in sorted(columns):
        has_words = not all(_NUMBER.fullmatch(row.cell(column)) for row in table.rows)
        if has_words and table.has_repeated_values(column):
            raise DataError(
                f"{table.path}: the column {table.header[column]!r} may hold the boxes' classes. If so, call it label. "
                "If not, add a column called label."
            )


def _note_groups(table: ImageTable, images: Sequence[LabelledImage], taken: Collection[int], setting: str) -> None:
    """Give the images their groups, from any column but those that are `taken`."""
    if setting.lower() != "auto" and column_key(setting) not in map(column_key, table.header):
        return  # a table beside this one may have it
    header = ["" if column in taken else heading for column, heading in enumerate(table.header)]
    if setting.lower() not in ("auto", "none") and column_key(setting) not in map(column_key, header):
        raise SettingError(f"group={setting} cannot be held out, since in {table.path} it is about single boxes.")
    image_rows = {image.path: row for image, row in zip(images, table.rows, strict=True)}
    column = replace(table, header=header, rows=list(image_rows.values())).group_column(setting)
    if column is None:
        return
    for image, group in zip(images, table.groups(column), strict=True):
        if column_key(header[column]).startswith(_VIDEO_HEADINGS):
            image.video = group
        else:
            image.group = group
