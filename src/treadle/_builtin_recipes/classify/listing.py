"""Listing the images to classify, with their labels and splits: from folders, a table, or the built-in digits."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from treadle.errors import DataError, SettingError
from treadle.recipes.files import (
    exists,
    folders_of_images,
    images_under,
    is_image,
    list_folder,
    natural_order,
    normalized_name,
)
from treadle.recipes.splits import SPLIT_OF_WORD, split_named_in
from treadle.recipes.tables import Spelling, label_key, tables_among, unify_spellings
from treadle.vision import Sample
from treadle.vision.tables import find_side_tables, tables_near

from .label_settings import Separator
from .label_table import TABLE_HEADINGS, TableOptions, describe_groups, read_label_table


@dataclass(frozen=True)
class LabelledImage(Sample):
    """An image with its class, or with its labels."""

    label: str
    """Its class. Several labels are joined by semicolons."""
    labels: tuple[str, ...] | None = field(default=None, kw_only=True)
    """Its labels, if the data's images may have several or none."""
    rarest_label: str = field(default="", kw_only=True, compare=False)
    """The one of `labels` that the fewest images have."""

    @property
    def all_labels(self) -> tuple[str, ...]:
        return (self.label,) if self.labels is None else self.labels

    @property
    def stratum(self) -> str:
        """The class, or the rarest label, by which the splits are stratified."""
        return self.label if self.labels is None else self.rarest_label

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
    multilabel: bool | None = None,
    separator: Separator = "auto",
    columns: Sequence[str] | None = None,
) -> list[LabelledImage]:
    """Return the labelled images of a folder or a table.

    Args:
        data: The folder or the table.
        notes: Gets a line for the user on whatever was left out or merged.
        known: A stored run's classes, whose spelling is kept.
        spelling: The setting that says which spellings of a label are one.
        group: The setting that names the column of groups.
        basic_tables: Know only the commonest headings, take cells as written, and pass over tables beside the images.
        multilabel: Whether an image may have several labels, or none. By default the table tells.
        separator: The setting `label_separator`.
        columns: The setting `label_columns`.
    """
    options = TableOptions(spelling, group, basic_tables, multilabel, separator, columns, known)
    if not exists(data):
        raise DataError(f"{data} does not exist. Give a folder with a folder per class, a CSV file, or 'digits'.")
    read = _from_table if data.is_file() else _from_folder
    samples = read(data, notes, options)
    written = (label for sample in samples for label in sample.all_labels)
    names = unify_spellings(written, options.known, spelling=options.spelling, source=data, say=notes.append)
    if not options.multilabel and samples[0].labels is None:
        return [replace(sample, label=names[sample.label]) for sample in samples]
    return _with_label_sets(samples, names)


def _with_label_sets(samples: Sequence[LabelledImage], names: Mapping[str, str]) -> list[LabelledImage]:
    """Return the images with their labels in one spelling and one order, and with the rarest of them."""
    label_sets = [sorted({names[label] for label in sample.all_labels}, key=natural_order) for sample in samples]
    counts = Counter(label for labels in label_sets for label in labels)
    labelled = []
    for sample, labels in zip(samples, label_sets, strict=True):
        rarest = min(labels, key=counts.__getitem__, default="")
        labelled.append(replace(sample, label="; ".join(labels), labels=tuple(labels), rarest_label=rarest))
    return labelled


def _from_folder(
    data: Path, notes: list[str], options: TableOptions, outer_tables: Sequence[Path] = ()
) -> list[LabelledImage]:
    """Read a folder per class, or else the one table in `data`. `outer_tables` lie in the folders above it."""
    group = options.group
    contents = list_folder(data)
    folders = folders_of_images(contents)
    tables = tables_among(contents, basic=options.basic)
    split_folders = _split_folders(folders, basic=options.basic)
    if split_folders:
        samples = []
        for folder, split in split_folders.items():
            inner = folder / folder.name  # as an archive unpacks
            is_doubled = folders_of_images(list_folder(folder)) == [inner] and _have_subfolders([inner])
            samples += _from_class_folders(inner if is_doubled else folder, data, split, notes)
        notes += [f"{folder} is left out: it is no split." for folder in folders if folder not in split_folders]
    else:
        samples = _from_class_folders(data, data, None, notes)
    labels = {sample.label for sample in samples}
    labels_are_split_names = len(labels) > 1 and all(label_key(label) in SPLIT_OF_WORD for label in labels)
    lacks_classes = len(labels) < 2 or labels_are_split_names
    if lacks_classes and len(tables) == 1:
        notes.clear()
        return _from_table(tables[0], notes, options)
    if lacks_classes and tables and not _have_subfolders(folders):
        raise DataError(f"{data} has no folder per class. Name the table to use, such as {tables[0]}.")
    if labels_are_split_names:
        raise DataError(f"{data} has the splits {', '.join(sorted(labels))}, but no folder per class within them.")
    if len(folders) == 1 and not split_folders and sum(path.is_dir() for path in list_folder(folders[0])) > 1:
        # An archive unpacks into one more folder.
        return _from_folder(folders[0], notes, options, [*outer_tables, *tables])
    if not samples:
        raise DataError(
            f"{data} holds no labelled images. Put them in a folder per class, or give a CSV of path and label."
        )
    if options.columns and not options.known:
        raise SettingError(f"label_columns names columns, but {data} is read as a folder per class. Give a table.")
    if options.basic:
        return samples
    samples = _with_side_tables(samples, [*outer_tables, *tables_near(data)], notes, group)
    if group.lower() not in ("auto", "none") and not any(sample.group for sample in samples):
        raise SettingError(f"group={group} names a column, but {data} is read as a folder per class. Give a table.")
    return samples


def _split_folders(folders: Sequence[Path], *, basic: bool) -> dict[Path, str]:
    """Return the folders that are splits. A name such as `seg_test` counts if no other folder has that split."""
    splits = {folder: split for folder in folders if (split := SPLIT_OF_WORD.get(label_key(folder.name)))}
    named = {folder: split for folder in folders if (split := split_named_in(folder))}
    counts = Counter(named.values())
    if len(counts) > 1 and not basic:  # a lone `test_data` is all the data there is
        splits |= {folder: split for folder, split in named.items() if counts[split] == 1}
    if not any(folders_of_images(list_folder(folder)) for folder in splits):
        return {}  # a class may be called "train"
    return {folder: splits[folder] for folder in folders if folder in splits}


def _have_subfolders(folders: Sequence[Path]) -> bool:
    return any(path.is_dir() for folder in folders for path in list_folder(folder))


def _with_side_tables(
    samples: list[LabelledImage], tables: Sequence[Path], notes: list[str], group: str
) -> list[LabelledImage]:
    """Add the splits and groups of the tables beside the class folders. Raise if one may hold other labels."""
    labels = {sample.image: label_key(sample.label) for sample in samples}
    for table in find_side_tables(tables, samples):
        label_column = table.find_columns(TABLE_HEADINGS).get("label")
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
            notes.append(describe_groups(table.heading(group_column), [sample.group for sample in samples]))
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


def _from_table(path: Path, notes: list[str], options: TableOptions) -> list[LabelledImage]:
    images, is_multilabel = read_label_table(path, options, notes)
    samples = []
    for image in images:
        label = "" if is_multilabel else image.labels[0]
        labels = tuple(image.labels) if is_multilabel else None
        samples.append(
            LabelledImage(image.name, image.path, label, labels=labels, split=image.split, group=image.group)
        )
    return samples
