"""Pairs that a list file or a table names."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from treadle._formats.tables import column_key, read_rows, read_text
from treadle._recipes.core.splits import SPLITS, split_named_in
from treadle._recipes.image import label_tables, side_tables
from treadle._recipes.image.samples import Report
from treadle._recipes.segment.pair import Pair
from treadle._recipes.segment.pairing import place_of
from treadle._vision.files import Finder, composed, locate, name_within
from treadle.errors import DataError

_FORMER_HEADINGS = {
    "image": ("image", "imagepath", "img", "path", "file", "filename", "imagefile"),
    "mask": ("mask", "maskpath", "label", "labelpath", "annotation", "maskfile"),
    "split": label_tables.SPLIT_HEADINGS,
    "group": ("group", "patient", "patientid", "subject", "tile", "video"),
}
_MASK_WORDS = ("mask", "label", "labels", "annotation", "seg", "segmentation", "gt", "groundtruth", "truth", "target")
_MASK_HEADINGS = [word + suffix for word in _MASK_WORDS for suffix in ("", "path", "file", "filename", "name", "id")]
_HEADINGS = {"image": (*_FORMER_HEADINGS["image"], *label_tables.IMAGE_HEADINGS), "mask": _MASK_HEADINGS}


class PairFinder(Finder):
    def __init__(self, files: Sequence[Path], root: Path) -> None:
        super().__init__(files)
        self.files, self.root = files, root

    def find(self, name: str, location: str, stems: side_tables.ImageIndex | None = None) -> Path:
        """Return the file that a list names at `location`. With `stems`, the name may lack its suffix."""
        if not name:
            raise DataError(f"{location}: a path is empty. Fill it in, or delete the row.")
        if exact := locate(name, [self.root]):
            return exact
        candidates = self.candidates(name)
        if not candidates and stems:
            candidates = stems.by_stem(name)
        if len(candidates) > 1:
            raise DataError(f"{location}: {name!r} could be {candidates[0]} or {candidates[1]}.")
        if candidates:
            return candidates[0]
        return self.root / name.replace("\\", "/")  # a missing file is reported with the other faulty ones

    def pair(self, image: Path, mask: Path, split: str | None = None, group: str | None = None) -> Pair:
        """By default its folders give its split and its group."""
        folders = [Path(name_within(path.parent, self.root)).parts for path in (image, mask)]
        split = split or next(filter(None, map(split_named_in, [*reversed(folders[0]), *reversed(folders[1])])), None)
        own = [part for part in folders[0] if place_of(Path(part)) and not split_named_in(part)]
        return Pair(name_within(image, self.root), image, mask, split=split, group=group or "/".join(own) or None)


class Stems(NamedTuple):
    """The images and the masks apart, since a name without its suffix, such as `7`, fits one of each."""

    images: side_tables.ImageIndex
    masks: side_tables.ImageIndex


def split_listed_in(path: Path) -> str | None:
    name = re.sub(r"[_-]?(list|files|ids)$", "", path.stem.casefold())
    return "train" if name in ("trainval", "train_val") else SPLITS.get(name)


def from_lists(
    lists: Mapping[Path, str | None], by_name: Callable[[], Sequence[Pair]], finder: PairFinder, report: Report
) -> list[Pair]:
    """A line is an image and its mask, or begins with the name of an image that `by_name` has paired."""
    known, unknown = cache(lambda: _by_ends(by_name())), []
    found: dict[str, tuple[str, Pair]] = {}
    for path, split in lists.items():
        for number, line in enumerate(read_text(path).split("\n"), 1):
            place, line = f"{path}, line {number}", composed(line.strip()).replace("\\", "/")
            if not line or line.startswith("#"):
                continue
            if two := re.fullmatch(r'"?(.+?\.\w{3,4})"?[\s,;]+"?(.+\.\w{3,4})"?', line):
                _add(found, finder.pair(finder.find(two[1], place), finder.find(two[2], place), split), place)
                continue
            names = [line, line.rpartition("/")[2], line.split()[0]]
            own = next(filter(None, map(known().get, names)), [])
            if len(own) > 1:
                raise DataError(f"{place}: {line[:200]!r} could be {own[0].image} or {own[1].image}.")
            if own:
                _add(found, replace(own[0], split=split or own[0].split), place)
            else:
                unknown.append(f"{place}: {line[:200]}")
    report("line(s) name no image with a mask, and are left out", unknown)
    return [pair for _, pair in found.values()]


def _by_ends(pairs: Sequence[Pair]) -> dict[str, list[Pair]]:
    """By every end of their paths, with and without the suffix."""
    known = defaultdict(list)
    for pair in pairs:
        parts = PurePosixPath(pair.name).parts
        for end in ("/".join(parts[start:]) for start in range(len(parts))):
            for name in {end, end.rpartition(".")[0]}:
                known[name].append(pair)
    return known


def is_table(path: Path, stems: Stems, group: str | None) -> bool:
    """Return whether a file has a column of images and one of masks. `group` is the setting."""
    if group is None:
        return _was_table(path)
    body = label_tables.body_of(path, side_tables.read_unasked(path), _HEADINGS, "image", "mask")
    return body is not None and _mask_column(body, stems) is not None


def _was_table(path: Path) -> bool:
    """Runs from before the setting `group` knew fewer headings, and looked only at the first row."""
    try:
        body = label_tables.body_of(path, read_rows(path), _FORMER_HEADINGS, "image", "mask")
    except DataError:
        return False
    return bool(body and body.rows and Path(body.rows[0].cell(body.columns["mask"])).suffix[1:].isalpha())


def _mask_column(body: label_tables.Body, stems: Stems) -> int | None:
    """Return the column that names masks, if any. One called `label` may hold classes, such as 0 and 1."""
    keys = [column_key(cell) for cell in body.header]
    for column in [keys.index(heading) for heading in _MASK_HEADINGS if heading in keys]:
        names = [row.cell(column) for row in body.rows if row.cell(column)]
        if sum(map(label_tables.has_file_suffix, names)) > len(names) / 2:
            return column
        is_numbered_label = keys[column].startswith(("label", "target")) and all(map(str.isdecimal, names))
        if not is_numbered_label and sum(bool(stems.masks.by_stem(name)) for name in set(names)) > len(names) / 2:
            return column
    return None


def refuse_other_masks(table: side_tables.SideTable, pairs: Sequence[Pair]) -> None:
    """Raise if a table whose headings are unknown gives an image another mask than the file names do."""
    masks = {pair.image: composed(pair.mask.name) for pair in pairs}
    mask_names = set(masks.values())
    for row, images in zip(table.rows, table.candidates, strict=True):
        cells = [cell for column, cell in enumerate(row.cells) if column != table.image_column]
        named = mask_names & {composed(cell).replace("\\", "/").rpartition("/")[2] for cell in cells}
        if named and not any(masks[image] in named for image in images):
            raise DataError(
                f"{table.path}, line {row.line}: {images[0]} has the mask {min(named)} here, and {masks[images[0]]} by "
                f"its name. To use the table, call its columns image and mask. {table.how_to_ignore()}"
            )


def from_tables(tables: Mapping[Path, str | None], finder: PairFinder, stems: Stems, group: str | None) -> list[Pair]:
    """Each with the split that its name gives. `group` is the setting."""
    found: dict[str, tuple[str, Pair]] = {}
    for table, split in tables.items():
        for place, pair in _from_table(table, split, finder, stems, group):
            _add(found, pair, place)
    return [pair for _, pair in found.values()]


def _from_table(
    table: Path, table_split: str | None, finder: PairFinder, stems: Stems, group: str | None
) -> Iterator[tuple[str, Pair]]:
    """Yield each row's location, for messages, and its pair."""
    rows = read_rows(table)
    body = label_tables.body_of(table, rows, _FORMER_HEADINGS if group is None else _HEADINGS, "image", "mask")
    if body is None:
        raise label_tables.lacks_columns(table, rows, "image", "mask")
    if group is None:  # runs from before the setting knew fewer headings, and took their cells as written
        groups: list[str | None] = [row.cell(body.columns.get("group")) for row in body.rows]
        split_column = body.columns.get("split")
        mask_column = None
    else:
        groups = label_tables.groups_in(body.rows, label_tables.group_column(table, body.header, body.rows, group))
        split_column = label_tables.split_column(body.header, body.rows)
        mask_column = _mask_column(body, stems)
    if mask_column is None:
        mask_column = body.columns["mask"]
    for row, row_group in zip(body.rows, groups, strict=True):
        location = f"{table}, line {row.line}"
        split = label_tables.split_of(table, row, split_column) or table_split
        image = finder.find(row.cell(body.columns["image"]), location, stems.images)
        mask = finder.find(row.cell(mask_column), location, stems.masks)
        yield location, finder.pair(image, mask, split, row_group)


def _add(found: dict[str, tuple[str, Pair]], pair: Pair, place: str) -> None:
    earlier_place, earlier = found.setdefault(pair.name, (place, pair))
    if (earlier, earlier.mask) != (pair, pair.mask):
        raise DataError(f"{place}: {pair.name} is also in {earlier_place}, with another mask, split or group.")
