"""Which images there are, with their labels and splits: from folders, from a table, or the built-in digits."""

import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from treadle._tables import Row, column_key, read_rows
from treadle._vision.files import entries, images_under, is_image
from treadle.errors import DataError

_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
_TABLES = (".csv", ".tsv")
_HEADINGS = {
    "path": ("path", "filepath", "imagepath", "file", "filename", "imagename", "image", "img", "photo", "name", "id"),
    "label": ("label", "class", "classname", "category", "target", "labels", "species", "y"),
    "split": ("split", "set", "subset", "partition"),
    "group": ("group", "patient", "patientid", "subject", "subjectid", "identity", "video", "tile"),
}


@dataclass(frozen=True)
class Sample:
    name: str
    """Its path within the data, which stays the same when the data moves."""
    image: Path | np.ndarray = field(compare=False)
    label: str
    split: str | None = None
    group: str | None = None


def list_digits() -> list[Sample]:
    """Scikit-learn's 1,797 handwritten digits, from the UCI repository. Every fifth of each class is for testing."""
    from sklearn.datasets import load_digits

    digits, samples = load_digits(), []
    images = (digits.images * 255 / 16).round().astype(np.uint8)[..., None].repeat(3, axis=-1)
    for label in range(10):
        for place, index in enumerate(np.flatnonzero(digits.target == label)):
            samples.append(Sample(f"digit {index}", images[index], str(label), "test" if place % 5 == 4 else "train"))
    return samples


def list_samples(data: Path, notes: list[str]) -> list[Sample]:
    """`notes` is told of what was left out."""
    if not data.exists():
        raise DataError(f"{data} does not exist. Give a folder with a folder per class, a CSV file, or 'digits'.")
    if data.is_file():
        return _from_table(data)
    inside = entries(data)
    folders = [path for path in inside if path.is_dir()]
    tables = [path for path in inside if path.suffix.lower() in _TABLES and path.is_file()]
    splits = [folder for folder in folders if folder.name.casefold() in _SPLITS]
    if not any(path.is_dir() for folder in splits for path in entries(folder)):
        splits = []  # a class may be called "train"
    if splits:
        samples = [s for folder in splits for s in _from_folders(folder, data, _SPLITS[folder.name.casefold()], notes)]
        notes += [
            f"{other} is left out: it is no split."
            for other in folders
            if other not in splits and any(images_under(other))
        ]
    else:
        samples = _from_folders(data, data, None, notes)
    if len({sample.label for sample in samples}) < 2 and len(tables) == 1:
        notes.clear()
        return _from_table(tables[0])
    if len(folders) == 1 and not splits and sum(path.is_dir() for path in entries(folders[0])) > 1:
        return list_samples(folders[0], notes)  # as an archive unpacks: everything inside one more folder
    if not samples:
        raise DataError(
            f"{data} holds no labelled images. Put them in a folder per class, or give a CSV of path and label."
        )
    return samples


def _from_folders(folder: Path, root: Path, split: str | None, notes: list[str]) -> list[Sample]:
    inside = entries(folder)
    if loose := sum(not path.is_dir() and is_image(path) for path in inside):
        notes.append(f"{loose} image(s) directly in {folder} have no class, and are left out.")
    return [
        Sample(_composed(path.relative_to(root).as_posix()), path, _composed(own.name), split)
        for own in inside
        if own.is_dir()
        for path in images_under(own)
    ]


def _from_table(table: Path) -> list[Sample]:
    rows, columns = _find_columns(table, read_rows(table))
    samples: dict[str, tuple[int, Sample]] = {}
    spellings: dict[str, tuple[int, str]] = {}
    for row in rows:
        place = f"{table}, line {row.line}"
        name, label, split, group = (row.cell(columns.get(key)) for key in _HEADINGS)
        name, label = name.replace("\\", "/"), _composed(label)
        path = _locate(table, name)
        if path is None:
            raise DataError(f"{place}: there is no file {name!r}. Paths are taken from {table.parent.resolve()}.")
        if not label:
            raise DataError(f"{place}: {name} has no label.")
        if "split" in columns and split.casefold() not in _SPLITS:
            raise DataError(f"{place}: the split is {split!r}, not train, val or test.")
        line, spelt = spellings.setdefault(label.casefold(), (row.line, label))
        if spelt != label and len(label) > 1:  # single letters may well be classes of their own
            raise DataError(f"{place}: the label {label!r} is {spelt!r} on line {line}. Spell it one way.")
        sample = Sample(_composed(name), path, label, _SPLITS.get(split.casefold()), group or None)
        line, earlier = samples.setdefault(sample.name, (row.line, sample))
        if earlier != sample:
            raise DataError(f"{place}: {name} is also on line {line}, with another label, split or group.")
    if not samples:
        raise DataError(f"{table} has no rows below its header.")
    return [sample for _, sample in samples.values()]


def _find_columns(table: Path, rows: Sequence[Row]) -> tuple[Sequence[Row], dict[str, int]]:
    """The rows of data, and the place of each known column. Anything above the header is a title."""
    for number, row in enumerate(rows[:20]):
        keys = [column_key(cell) for cell in row.cells]
        columns = {
            column: next(keys.index(name) for name in names if name in keys)
            for column, names in _HEADINGS.items()
            if any(name in keys for name in names)
        }
        files = [place for place, cell in enumerate(row.cells) if _locate(table, cell.replace("\\", "/"))]
        if not files and {"path", "label"} <= columns.keys():
            return [below for below in rows[number + 1 :] if below.cells != row.cells], columns
        if columns.keys() & {"split", "group"} and not files:  # a header that we know, with no label in it
            break
        filled = [place for place, cell in enumerate(row.cells) if cell]
        if len(files) == 1 and len(filled) == 2 and number <= 1:  # no header, or one in words that we do not know
            return rows[number:], {"path": files[0], "label": sum(filled) - files[0]}
    first = ", ".join(rows[0].cells)[:200] if rows else "nothing"
    raise DataError(f"{table} needs columns called path and label, and begins with: {first}")


def _locate(table: Path, name: str) -> Path | None:
    for spelling in dict.fromkeys([name, _composed(name), unicodedata.normalize("NFD", name)]):
        for folder in (table.parent, table.parent / "images", table.with_suffix("")):
            try:
                if (folder / spelling).is_file():
                    return folder / spelling
            except OSError:  # too long for a name
                return None
    return None


def _composed(name: str) -> str:
    """macOS spells an accented letter in two characters, and other systems in one."""
    if any("\udc80" <= letter <= "\udcff" for letter in name):  # not UTF-8: unpacked from an old archive
        name = os.fsencode(name).decode("cp1252", errors="replace")
    return unicodedata.normalize("NFC", name)
