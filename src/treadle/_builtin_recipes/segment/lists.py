"""Reading the list files and tables that pair images with their masks."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from treadle.errors import DataError
from treadle.recipes.files import FileFinder, locate, name_within, normalized_name
from treadle.recipes.splits import split_named_in
from treadle.recipes.tables import HEADINGS, Table, column_key, read_text
from treadle.vision import ReportFiles
from treadle.vision.annotations import split_of_folders
from treadle.vision.tables import ImageTable, SideTable

from .pair import Pair
from .pairing import source_of
from .settings import SegmentSettings

_BASIC_HEADINGS = {
    "image": ("image", "imagepath", "img", "path", "file", "filename", "imagefile"),
    "mask": ("mask", "maskpath", "label", "labelpath", "annotation", "maskfile"),
    "split": HEADINGS["split"],
    "group": ("group", "patient", "patientid", "subject", "tile", "video"),
}
_MASK_WORDS = ("mask", "label", "labels", "annotation", "seg", "segmentation", "gt", "groundtruth", "truth", "target")
_MASK_HEADINGS = [word + suffix for word in _MASK_WORDS for suffix in ("", "path", "file", "filename", "name", "id")]
_HEADINGS = {"image": (*_BASIC_HEADINGS["image"], *HEADINGS["image"]), "mask": _MASK_HEADINGS}
_TWO_PATHS = re.compile(r'"?(.+?\.\w{3,4})"?[\s,;]+"?(.+\.\w{3,4})"?')

_Listed = dict[str, tuple[str, Pair]]
"""By its name, each pair with the file and line that first listed it."""


class PairFinder(FileFinder):
    """Finds the images and masks that lists name among the `files` under `root`."""

    def __init__(self, files: Sequence[Path], root: Path) -> None:
        super().__init__(files)
        self.files = files
        self.root = root

    def find(self, name: str, location: str, stems: FileFinder | None = None) -> Path:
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
        """Return the two files as a sample. By default their folders give its split and its group."""
        folders = [self.root / folder for folder in Path(name_within(image, self.root)).parents[:-1]]
        split = split or split_of_folders([image, mask], self.root)
        if not group:
            sources = [folder for folder in folders if source_of(folder, folder.parent) and not split_named_in(folder)]
            group = "/".join(folder.name for folder in reversed(sources))
        return Pair(name_within(image, self.root), image, mask, split=split, group=group or None)


class Stems(NamedTuple):
    """The images and the masks apart, since a name without its suffix, such as `7`, fits one of each."""

    images: FileFinder
    masks: FileFinder


def from_lists(
    lists: Mapping[Path, str | None], by_name: Callable[[], Sequence[Pair]], finder: PairFinder, report: ReportFiles
) -> list[Pair]:
    """Return the pairs in list files, each of which comes with its split.

    A line is an image and its mask, or begins with the name of an image that `by_name` has paired.
    """
    known_pairs = cache(lambda: _by_path_ends(by_name()))
    unknown_lines = []
    listed: _Listed = {}
    for path, split in lists.items():
        for number, text in enumerate(read_text(path).split("\n"), 1):
            location = f"{path}, line {number}"
            line = normalized_name(text.strip()).replace("\\", "/")
            if not line or line.startswith("#"):
                continue
            if match := _TWO_PATHS.fullmatch(line):
                image = finder.find(match[1], location)
                mask = finder.find(match[2], location)
                _add(listed, finder.pair(image, mask, split), location)
                continue
            names = [line, line.rpartition("/")[2], line.split()[0]]
            pairs = next(filter(None, map(known_pairs().get, names)), [])
            if len(pairs) > 1:
                raise DataError(f"{location}: {line[:200]!r} could be {pairs[0].image} or {pairs[1].image}.")
            if pairs:
                _add(listed, replace(pairs[0], split=split or pairs[0].split), location)
            else:
                unknown_lines.append(f"{location}: {line[:200]}")
    report("line(s) name no image with a mask, and are left out", unknown_lines)
    return [pair for _, pair in listed.values()]


def _by_path_ends(pairs: Sequence[Pair]) -> dict[str, list[Pair]]:
    """Return the pairs by every end of their paths, with and without the suffix."""
    pairs_by_end = defaultdict(list)
    for pair in pairs:
        parts = PurePosixPath(pair.name).parts
        for end in ("/".join(parts[start:]) for start in range(len(parts))):
            for name in {end, end.rpartition(".")[0]}:
                pairs_by_end[name].append(pair)
    return pairs_by_end


def is_table(path: Path, stems: Stems, settings: SegmentSettings) -> bool:
    """Return whether a file has a column of images and one of masks."""
    if settings.tables == "basic":
        return _is_basic_table(path)
    table = Table.read(path, unasked=True).find_header(_HEADINGS, "image", "mask")
    return table is not None and _mask_column(table, stems) is not None


def _is_basic_table(path: Path) -> bool:
    """Return whether a file has the commonest headings, and a file's name for the mask in its first row."""
    try:
        table = Table.read(path).find_header(_BASIC_HEADINGS, "image", "mask")
    except DataError:
        return False
    return bool(table and table.rows and Path(table.rows[0].cell(table.columns["mask"])).suffix[1:].isalpha())


def _mask_column(table: Table, stems: Stems) -> int | None:
    """Return the column that names masks, if any. One called `label` may hold classes, such as 0 and 1."""
    keys = [column_key(cell) for cell in table.header]
    for column in [keys.index(heading) for heading in _MASK_HEADINGS if heading in keys]:
        names = [row.cell(column) for row in table.rows if row.cell(column)]
        if sum(map(ImageTable.is_file_name, names)) > len(names) / 2:
            return column
        is_numbered_label = keys[column].startswith(("label", "target")) and all(map(str.isdecimal, names))
        if not is_numbered_label and sum(bool(stems.masks.by_stem(name)) for name in set(names)) > len(names) / 2:
            return column
    return None


def refuse_other_masks(table: SideTable, pairs: Sequence[Pair]) -> None:
    """Raise if a table whose headings are unknown gives an image another mask than the file names do."""
    masks = {pair.image: normalized_name(pair.mask.name) for pair in pairs}
    mask_names = set(masks.values())
    for row, images in zip(table.rows, table.candidates, strict=True):
        cells = [cell for column, cell in enumerate(row.cells) if column != table.image_column]
        named = mask_names & {normalized_name(cell).replace("\\", "/").rpartition("/")[2] for cell in cells}
        if named and not any(masks[image] in named for image in images):
            raise DataError(
                f"{table.path}, line {row.line}: {images[0]} has the mask {min(named)} here, and {masks[images[0]]} by "
                f"its name. To use the table, call its columns image and mask. {table.how_to_ignore()}"
            )


def from_tables(
    tables: Mapping[Path, str | None], finder: PairFinder, stems: Stems, settings: SegmentSettings
) -> list[Pair]:
    """Return the pairs in tables, each of which comes with the split in its name."""
    listed: _Listed = {}
    for path, split in tables.items():
        for location, pair in _from_table(path, split, finder, stems, settings):
            _add(listed, pair, location)
    return [pair for _, pair in listed.values()]


def _from_table(
    path: Path, table_split: str | None, finder: PairFinder, stems: Stems, settings: SegmentSettings
) -> Iterator[tuple[str, Pair]]:
    """Yield each row's location, for messages, and its pair."""
    is_basic = settings.tables == "basic"
    whole = Table.read(path, basic=is_basic)
    table = whole.find_header(_BASIC_HEADINGS if is_basic else _HEADINGS, "image", "mask")
    if table is None:
        raise whole.no_header_error("image", "mask")
    groups = table.groups(table.group_column(settings.group))
    split_columns = table.split_columns()
    mask_column = None if is_basic else _mask_column(table, stems)
    if mask_column is None:
        mask_column = table.columns["mask"]
    for row, row_group in zip(table.rows, groups, strict=True):
        location = f"{path}, line {row.line}"
        image = finder.find(row.cell(table.columns["image"]), location, stems.images)
        mask = finder.find(row.cell(mask_column), location, stems.masks)
        pair = finder.pair(image, mask, table_split, row_group)
        yield location, replace(pair, split=split_columns.split_of(row, pair.split))


def _add(listed: _Listed, pair: Pair, location: str) -> None:
    """Add a pair, unless it is listed already. Raise if it is listed in another way."""
    earlier_location, earlier = listed.setdefault(pair.name, (location, pair))
    if (earlier, earlier.mask) != (pair, pair.mask):
        raise DataError(f"{location}: {pair.name} is also in {earlier_location}, with another mask, split or group.")
