"""Pairs that a list file or a table names."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePosixPath

from treadle._formats.tables import find_columns, read_rows, read_text
from treadle._recipes.core.splits import SPLITS, split_named_in
from treadle._recipes.image import label_tables
from treadle._recipes.image.samples import Report
from treadle._recipes.segment.pair import Pair
from treadle._recipes.segment.pairing import place_of
from treadle._vision.files import Finder, composed, locate, name_within
from treadle.errors import DataError

_HEADINGS = {
    "image": ("image", "imagepath", "img", "path", "file", "filename", "imagefile"),
    "mask": ("mask", "maskpath", "label", "labelpath", "annotation", "maskfile"),
    "split": label_tables.SPLIT_HEADINGS,
    "group": ("group", "patient", "patientid", "subject", "tile", "video"),
}


class PairFinder(Finder):
    def __init__(self, files: Sequence[Path], root: Path) -> None:
        super().__init__(files)
        self.files, self.root = files, root

    def find(self, name: str, place: str) -> Path:
        found = [exact] if (exact := locate(name, [self.root])) else self.candidates(name)
        if len(found) > 1 or not name:
            raise DataError(
                f"{place}: " + (f"{name!r} could be {found[0]} or {found[1]}." if name else "a path is empty.")
            )
        return (
            found[0] if found else self.root / name.replace("\\", "/")
        )  # one that is missing is reported with the rest

    def pair(self, image: Path, mask: Path, split: str | None = None, group: str | None = None) -> Pair:
        """By default its folders give its split and its group."""
        folders = [Path(name_within(path.parent, self.root)).parts for path in (image, mask)]
        split = split or next(filter(None, map(split_named_in, [*reversed(folders[0]), *reversed(folders[1])])), None)
        own = [part for part in folders[0] if place_of(Path(part)) and not split_named_in(part)]
        return Pair(name_within(image, self.root), image, mask, split=split, group=group or "/".join(own) or None)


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


def is_table(path: Path) -> bool:
    try:
        body = label_tables.body_of(read_rows(path), _HEADINGS, "image", "mask")
    except DataError:
        return False
    return bool(body and body.rows and Path(body.rows[0].cell(body.columns["mask"])).suffix[1:].isalpha())


def from_tables(tables: Mapping[Path, str | None], finder: PairFinder, group: str | None) -> list[Pair]:
    """Each with the split that its name gives. `group` is the setting."""
    found: dict[str, tuple[str, Pair]] = {}
    for table, split in tables.items():
        for place, pair in _from_table(table, split, finder, group):
            _add(found, pair, place)
    return [pair for _, pair in found.values()]


def _from_table(table: Path, named: str | None, finder: PairFinder, heading: str | None) -> Iterator[tuple[str, Pair]]:
    rows = read_rows(table)
    if not (body := label_tables.body_of(rows, _HEADINGS, "image", "mask")):
        raise label_tables.lacks_columns(table, rows, "image", "mask")
    if heading is None:  # an older run's
        groups: list[str | None] = [row.cell(body.columns.get("group")) for row in body.rows]
    else:
        header = next(row.cells for row in rows if {"image", "mask"} <= find_columns(row.cells, _HEADINGS).keys())
        groups = label_tables.groups_in(body.rows, label_tables.group_column(table, header, body.rows, heading))
    for row, group in zip(body.rows, groups, strict=True):
        place, split = f"{table}, line {row.line}", label_tables.split_of(table, row, body.columns)
        image, mask = (row.cell(body.columns[key]) for key in ("image", "mask"))
        yield place, finder.pair(finder.find(image, place), finder.find(mask, place), split or named, group)


def _add(found: dict[str, tuple[str, Pair]], pair: Pair, place: str) -> None:
    earlier_place, earlier = found.setdefault(pair.name, (place, pair))
    if (earlier, earlier.mask) != (pair, pair.mask):
        raise DataError(f"{place}: {pair.name} is also in {earlier_place}, with another mask, split or group.")
