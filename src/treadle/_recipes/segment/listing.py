"""Which images there are, with their masks, splits and groups: from folders, from list files or from a table."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from treadle._recipes.samples import Report, split_named_in
from treadle._recipes.segment import isprs
from treadle._recipes.segment.lists import PairFinder, from_lists, from_table, is_table, split_listed_in
from treadle._recipes.segment.pair import Pair
from treadle._recipes.segment.pairing import is_mask, paired
from treadle._recipes.segment.settings import SegmentSettings
from treadle._vision.files import files_under, is_image
from treadle.errors import DataError


def list_pairs(data: Path, settings: SegmentSettings, report: Report) -> list[Pair]:
    if not data.exists():
        raise DataError(f"{data} does not exist. Give a folder with images and masks, or a file that lists them.")
    root = data if data.is_dir() else data.parent
    files = list(files_under(root))
    finder = PairFinder([path for path in files if is_image(path)], root)
    if data.is_file():
        is_csv = data.suffix.lower() in (".csv", ".tsv")
        pairs = from_table(data, finder) if is_csv else from_lists({data: None}, [], finder)
    else:
        pairs = _from_folder(root, files, finder, settings, report)
    if not pairs:
        raise DataError(
            f"{data} holds no images with masks. Put them in the folders images and masks under the same names, or "
            "say which files are the masks, as in masks='*_truth.png'."
        )
    return isprs.placed(pairs) if is_isprs(pairs, settings) else pairs


def is_isprs(pairs: Sequence[Pair], settings: SegmentSettings) -> bool:
    return settings.preset == "isprs" or (settings.preset == "auto" and all(isprs.tile_of(p.image) for p in pairs))


def _from_folder(
    root: Path, files: Sequence[Path], finder: PairFinder, settings: SegmentSettings, report: Report
) -> list[Pair]:
    images, masks = _sorted_out(finder.files, root, settings)
    if settings.preset != "off" and (tiles := isprs.whole_tiles(images, masks, root)):
        return tiles
    found = paired(images, masks, root)
    pairs = [finder.pair(image, mask, _split_of(image, root) or _split_of(mask, root)) for image, mask in found.items()]
    lists = [path for path in files if path.suffix.lower() in (".txt", ".lst") and split_listed_in(path)]
    lists = [path for path in lists if path.parent.name == "Segmentation"] or lists  # VOC has lists for other tasks
    tables = [path for path in files if path.suffix.lower() == ".csv" and path.parent == root and is_table(path)]
    if len(tables) == 1:
        return from_table(tables[0], finder)
    if lists and not any(pair.split for pair in pairs):
        listed = from_lists({path: split_listed_in(path) for path in lists}, pairs, finder)
        names = {pair.name for pair in listed}
        report(
            "image(s) with masks are in no list, and are left out", [str(p.image) for p in pairs if p.name not in names]
        )
        return listed
    if pairs:
        used = set(found.values())
        report("image(s) have no mask, and are left out", [str(image) for image in images if image not in found])
        report("mask(s) have no image, and are left out", [str(mask) for mask in masks if mask not in used])
    return pairs


def _sorted_out(files: Sequence[Path], root: Path, settings: SegmentSettings) -> tuple[list[Path], list[Path]]:
    images, masks = [], []
    for path in files:
        relative = path.relative_to(root)
        if "SegmentationObject" in relative.parts and not settings.masks:  # VOC's instances
            continue
        is_named = _matches(relative, settings.images)
        if _matches(relative, settings.masks) or (not settings.masks and not is_named and is_mask(relative)):
            masks.append(path)
        elif is_named or not (settings.images or is_mask(relative)):
            images.append(path)
    return images, masks


def _matches(relative: Path, pattern: str | None) -> bool:
    """A pattern may begin at any folder, and a folder's name stands for all that is in it."""
    own = (pattern or "").replace("\\", "/").removeprefix("./").strip("/").casefold()
    name = relative.as_posix().casefold()
    return bool(own) and any(fnmatchcase(f"/{name}", form) for form in (f"*/{own}", f"*/{own}/*"))


def _split_of(path: Path, root: Path) -> str | None:
    return next(filter(None, map(split_named_in, reversed(path.relative_to(root).parent.parts))), None)
