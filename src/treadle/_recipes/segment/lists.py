"""Pairs that a list file or a table names."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path, PurePosixPath

from treadle._recipes.samples import SPLITS, split_named_in
from treadle._recipes.segment.pair import Pair
from treadle._recipes.segment.pairing import place_of
from treadle._tables import column_key, read_rows, read_text
from treadle._vision.files import Finder, composed, locate, name_within
from treadle.errors import DataError

_HEADINGS = {
    "image": ("image", "imagepath", "img", "path", "file", "filename", "imagefile"),
    "mask": ("mask", "maskpath", "label", "labelpath", "annotation", "maskfile"),
    "split": ("split", "set", "subset", "partition"),
    "group": ("group", "patient", "patientid", "subject", "tile", "video"),
}


class PairFinder(Finder):
    def __init__(self, files: Sequence[Path], root: Path) -> None:
        super().__init__(files)
        self.files, self.root = files, root

    def find(self, name: str, place: str) -> Path:
        found = [exact] if (exact := locate(name, [self.root])) else self.candidates(name)
        if len(found) != 1:
            cause = f"could be {found[0]} or {found[1]}" if found else f"is nowhere under {self.root}"
            raise DataError(f"{place}: {name!r} {cause}.")
        return found[0]

    def pair(self, image: Path, mask: Path, split: str | None = None, group: str | None = None) -> Pair:
        folder = Path(name_within(image.parent, self.root))
        own = [part for part in folder.parts if place_of(Path(part)) and not split_named_in(part)]
        return Pair(name_within(image, self.root), image, mask, split=split, group=group or "/".join(own) or None)


def split_listed_in(path: Path) -> str | None:
    return SPLITS.get(re.sub(r"[_-]?(list|files|ids)$", "", path.stem.casefold()))


def from_lists(lists: dict[Path, str | None], pairs: Sequence[Pair], finder: PairFinder) -> list[Pair]:
    """A line is an image and its mask, or the name of an image whose mask is known."""
    known = defaultdict(list)
    for pair in pairs:
        parts = PurePosixPath(pair.name).parts
        for end in ("/".join(parts[start:]) for start in range(len(parts))):
            for name in {end, end.rpartition(".")[0]}:
                known[name].append(pair)
    found: dict[str, tuple[str, Pair]] = {}
    for path, split in lists.items():
        for number, line in enumerate(read_text(path).split("\n"), 1):
            place, line = f"{path}, line {number}", composed(line.strip()).replace("\\", "/")
            if not line or line.startswith("#"):
                continue
            own = known.get(line) or known.get(line.rpartition("/")[2], [])
            two = re.fullmatch(r'"?(.+?\.\w{3,4})"?[\s,;]+"?(.+\.\w{3,4})"?', line)
            if two:
                pair = finder.pair(finder.find(two[1], place), finder.find(two[2], place), split)
            elif len(own) == 1:
                pair = replace(own[0], split=split)
            elif not own and split == "test":  # a benchmark keeps its test masks to itself
                continue
            else:
                raise DataError(f"{place}: {line[:200]!r} names {'several images' if own else 'no image'} with a mask.")
            _add(found, pair, place)
    return [pair for _, pair in found.values()]


def _columns(cells: Sequence[str]) -> dict[str, int]:
    keys = [column_key(cell) for cell in cells]
    return {
        column: next(keys.index(name) for name in names if name in keys)
        for column, names in _HEADINGS.items()
        if any(name in keys for name in names)
    }


def is_table(path: Path) -> bool:
    try:
        rows = read_rows(path)[:21]
    except DataError:
        return False
    for row, below in pairwise(rows):
        if {"image", "mask"} <= (columns := _columns(row.cells)).keys():
            return bool(Path(below.cell(columns["mask"])).suffix[1:].isalpha())
    return False


def from_table(table: Path, finder: PairFinder) -> list[Pair]:
    rows = read_rows(table)
    header = next((n for n, row in enumerate(rows[:20]) if {"image", "mask"} <= _columns(row.cells).keys()), None)
    if header is None:
        first = ", ".join(rows[0].cells)[:200] if rows else "nothing"
        raise DataError(f"{table} needs columns called image and mask, and begins with: {first}")
    columns, found = _columns(rows[header].cells), dict[str, tuple[str, Pair]]()
    for row in (row for row in rows[header + 1 :] if row.cells != rows[header].cells):
        place = f"{table}, line {row.line}"
        image, mask, split, group = (row.cell(columns.get(key)) for key in _HEADINGS)
        if "split" in columns and split.casefold() not in SPLITS:
            raise DataError(f"{place}: the split is {split!r}, not train, val or test.")
        pair = finder.pair(finder.find(image, place), finder.find(mask, place), SPLITS.get(split.casefold()), group)
        _add(found, pair, place)
    return [pair for _, pair in found.values()]


def _add(found: dict[str, tuple[str, Pair]], pair: Pair, place: str) -> None:
    earlier_place, earlier = found.setdefault(pair.name, (place, pair))
    if (earlier, earlier.mask) != (pair, pair.mask):
        raise DataError(f"{place}: {pair.name} is also in {earlier_place}, with another mask, split or group.")
