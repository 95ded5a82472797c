"""Listing the images to classify, with their labels and splits: from folders, a table, or the built-in digits."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from treadle.errors import DataError, SettingError
from treadle.recipes.files import exists, folders_of_images, images_under, is_image, list_folder, normalized_name
from treadle.recipes.splits import SPLIT_OF_WORD
from treadle.recipes.tables import HEADINGS, Spelling, label_key, tables_among, unify_spellings
from treadle.vision import Sample
from treadle.vision.tables import ImageTable, find_side_tables, tables_near

_HEADINGS = {
    "path": HEADINGS["image"],
    "label": ("label", "class", "classname", "category", "target", "labels", "species", "y"),
    "split": HEADINGS["split"],
    "group": ("group", "patient", "patientid", "subject", "subjectid", "identity", "video", "tile"),
}


@dataclass(frozen=True)
class LabelledImage(Sample):
    """An image with its class."""

    label: str

    @property
    def stratum(self) -> str:
        """The class, by which the splits are stratified."""
        return self.label

    def fingerprint_fields(self) -> tuple[str, ...]:
        """Return what goes into the data's fingerprint, so that a resume notices a changed label."""
        return self.name, self.label


def list_digits() -> list[LabelledImage]:
    """Return scikit-learn's 1,797 handwritten digits, from the UCI repository. A fifth of each class is for testing."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = (digits.images * 255 / 16).round().astype(np.uint8)[..., None].repeat(3, axis=-1)
    samples = []
    for label in range(10):
        for index_in_class, index in enumerate(np.flatnonzero(digits.target == label)):
            split = "test" if index_in_class % 5 == 4 else "train"
            samples.append(LabelledImage(f"digit {index}", images[index], str(label), split=split))
    return samples


def list_samples(
    data: Path,
    notes: list[str],
    *,
    known: Collection[str] = (),
    spelling: Spelling = "auto",
    group: str = "auto",
    basic_tables: bool = False,
) -> list[LabelledImage]:
    """Return the labelled images of a folder or a table.

    Args:
        data: The folder or the table.
        notes: Gets a line for the user on whatever was left out or merged.
        known: A stored run's classes, whose spelling is kept.
        spelling: The setting that says which spellings of a label are one.
        group: The setting that names the column of groups.
        basic_tables: Know only the commonest headings, take cells as written, and pass over tables beside the images.
    """
    if not exists(data):
        raise DataError(f"{data} does not exist. Give a folder with a folder per class, a CSV file, or 'digits'.")
    read = _from_table if data.is_file() else _from_folder
    samples = read(data, notes, spelling, group, basic_tables)
    names = unify_spellings(
        (sample.label for sample in samples), known, spelling=spelling, source=data, say=notes.append
    )
    return [replace(sample, label=names[sample.label]) for sample in samples]


def _from_folder(
    data: Path, notes: list[str], spelling: Spelling, group: str, basic_tables: bool, outer_tables: Sequence[Path] = ()
) -> list[LabelledImage]:
    """Read a folder per class, or else the one table in `data`. `outer_tables` lie in the folders above it."""
    contents = list_folder(data)
    folders = folders_of_images(contents)
    tables = tables_among(contents, basic=basic_tables)
    split_folders = [folder for folder in folders if label_key(folder.name) in SPLIT_OF_WORD]
    if not any(folders_of_images(list_folder(folder)) for folder in split_folders):
        split_folders = []  # a class may be called "train"
    if split_folders:
        samples = []
        for folder in split_folders:
            samples += _from_class_folders(folder, data, SPLIT_OF_WORD[label_key(folder.name)], notes)
        notes += [f"{folder} is left out: it is no split." for folder in folders if folder not in split_folders]
    else:
        samples = _from_class_folders(data, data, None, notes)
    labels = {sample.label for sample in samples}
    labels_are_split_names = len(labels) > 1 and all(label_key(label) in SPLIT_OF_WORD for label in labels)
    lacks_classes = len(labels) < 2 or labels_are_split_names
    if lacks_classes and len(tables) == 1:
        notes.clear()
        return _from_table(tables[0], notes, spelling, group, basic_tables)
    if lacks_classes and tables and not _have_subfolders(folders):
        raise DataError(f"{data} has no folder per class. Name the table to use, such as {tables[0]}.")
    if labels_are_split_names:
        raise DataError(f"{data} has the splits {', '.join(sorted(labels))}, but no folder per class within them.")
    if len(folders) == 1 and not split_folders and sum(path.is_dir() for path in list_folder(folders[0])) > 1:
        # An archive unpacks into one more folder.
        return _from_folder(folders[0], notes, spelling, group, basic_tables, [*outer_tables, *tables])
    if not samples:
        raise DataError(
            f"{data} holds no labelled images. Put them in a folder per class, or give a CSV of path and label."
        )
    if basic_tables:
        return samples
    samples = _with_side_tables(samples, [*outer_tables, *tables_near(data)], notes, group)
    if group.lower() not in ("auto", "none") and not any(sample.group for sample in samples):
        raise SettingError(f"group={group} names a column, but {data} is read as a folder per class. Give a table.")
    return samples


def _have_subfolders(folders: Sequence[Path]) -> bool:
    return any(path.is_dir() for folder in folders for path in list_folder(folder))


def _with_side_tables(
    samples: list[LabelledImage], tables: Sequence[Path], notes: list[str], group: str
) -> list[LabelledImage]:
    """Add the splits and groups of the tables beside the class folders. Raise if one may hold other labels."""
    labels = {sample.image: label_key(sample.label) for sample in samples}
    for table in find_side_tables(tables, samples):
        label_column = table.find_columns(_HEADINGS).get("label")
        group_column = table.group_column(group)
        explained = (group_column, *table.split_columns().indices)
        conflict = table.conflicting_column(labels, label_column, explained)
        if conflict is not None:
            raise DataError(
                f"{table.path} lists the images, and its column {table.heading(conflict)} does not match their "
                f"folders. If that column holds the classes, give {table.path} as the data, with the column called "
                f"label. {table.how_to_ignore()}"
            )
        samples = table.apply_to(samples, group)
        notes.append(f"The classes are the folders. Only splits and groups are taken from {table.path}.")
        if group_column is not None:
            notes.append(_describe_groups(table.heading(group_column), [sample.group for sample in samples]))
    return samples


def _from_class_folders(parent: Path, root: Path, split: str | None, notes: list[str]) -> list[LabelledImage]:
    """Return the images under each folder in `parent`, labelled with that folder's name."""
    contents = list_folder(parent)
    if loose_count := sum(not path.is_dir() and is_image(path) for path in contents):
        notes.append(f"{loose_count} image(s) directly in {parent} have no class, and are left out.")
    samples = []
    for folder in filter(Path.is_dir, contents):
        for path in images_under(folder):
            name = normalized_name(path.relative_to(root).as_posix())
            samples.append(LabelledImage(name, path, normalized_name(folder.name), split=split))
    return samples


def _from_table(
    path: Path, notes: list[str], spelling: Spelling, group: str, basic_tables: bool
) -> list[LabelledImage]:
    """Read a table with a row for each image. A repeated row counts once."""
    table = _below_header(ImageTable.read(path, basic=basic_tables))
    columns = table.columns
    split_columns = table.split_columns(taken=[columns["label"]])
    group_column = table.group_column(group)
    groups = table.groups(group_column)
    if group_column is not None and not basic_tables:
        notes.append(_describe_groups(table.header[group_column], groups))
    samples: list[LabelledImage] = []
    first_rows: dict[str, tuple[int, tuple[str | None, ...]]] = {}  # by image: its first line, and that line's content
    for row, row_group in zip(table.rows, groups, strict=True):
        location = f"{path}, line {row.line}"
        image = table.image_of(row, columns["path"])
        name = normalized_name(row.cell(columns["path"]).replace("\\", "/"))
        label = row.label(columns["label"], spelling)
        if not label:
            raise DataError(f"{location}: {name} has no label.")
        split = split_columns.split_of(row)
        content = (label if spelling == "exact" else label_key(label), split, row_group)
        first_line, first_content = first_rows.setdefault(name, (row.line, content))
        if first_content != content:
            raise DataError(f"{location}: {name} is also on line {first_line}, with another label, split or group.")
        if first_line == row.line:
            samples.append(LabelledImage(name, image, label, split=split, group=row_group))
    if not samples:
        raise DataError(f"{path} has no rows below its header.")
    return samples


def _describe_groups(heading: str, groups: Sequence[str | None]) -> str:
    without = f", and {groups.count(None):,} row(s) are in none" if None in groups else ""
    return (
        f"The column {heading} has {len({*groups} - {None}):,} group(s) of images to keep together{without}. "
        "group= names another column, or none."
    )


def _below_header(whole: ImageTable) -> ImageTable:
    """Return the table with its header and columns. Anything above the header is a title. Two columns need none."""
    for index, row in enumerate(whole.top_rows):
        columns = row.find_columns(_HEADINGS)
        file_columns = [column for column, cell in enumerate(row.cells) if whole.find_image(cell)]
        if not file_columns and {"path", "label"} <= columns.keys():
            table = whole.below(index)
            image_column = table.image_column()
            assert image_column is not None
            return replace(table, columns=columns | {"path": image_column})
        if not file_columns and columns.keys() & {"split", "group"}:  # a known header, with no label in it
            break
        other_columns = [column for column, cell in enumerate(row.cells) if cell and column not in file_columns]
        if len(file_columns) == len(other_columns) == 1 and index <= 1:  # no header, or one in unknown words
            table = replace(whole, rows=whole.rows[index:])
            replace(table, header=row.cells).refuse_long_rows()
            return replace(table, columns={"path": file_columns[0], "label": other_columns[0]})
    raise whole.no_header_error("path", "label")
