"""Listing the images to segment, with their masks, splits and groups: from folders, list files or tables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from treadle.errors import DataError
from treadle.recipes.files import FileFinder, exists, files_under, images_under, is_image
from treadle.recipes.splits import split_named_in
from treadle.recipes.tables import table_format, tables_among
from treadle.vision import ReportFiles
from treadle.vision.annotations import ANNOTATION_SUFFIXES, fits_pattern, split_lists
from treadle.vision.tables import find_side_tables, tables_near

from . import isprs
from .drawn_listing import drawn_pairs
from .lists import PairFinder, Stems, from_lists, from_tables, is_table, refuse_other_masks
from .pair import Pair
from .pairing import masks_among, match_masks
from .settings import SegmentSettings

_FOLDERS_OF_SHAPES = ("annotations", "labels", "polygons")
_VOC_LISTS = "Segmentation"


def list_pairs(data: Path, settings: SegmentSettings, report: ReportFiles) -> list[Pair]:
    """Return the labelled images in a folder, a list or a table. `report` is told of the files left out."""
    if not exists(data):
        raise DataError(f"{data} does not exist. Give a folder with images and masks, or a file that lists them.")
    is_file_of_shapes = data.is_file() and data.suffix.lower() in ANNOTATION_SUFFIXES
    root = data if data.is_dir() else data.parent
    if is_file_of_shapes and not any(images_under(root)) and root.name.casefold() in _FOLDERS_OF_SHAPES:
        root = root.parent
    files = list(files_under(root))
    finder = PairFinder([path for path in files if is_image(path)], root)
    shape_files = [data] if is_file_of_shapes else _files_of_shapes(files, root, settings)
    pairs = []
    if not (is_file_of_shapes or settings.polygons):
        pairs = _with_masks(data, files, finder, settings, report, is_only_choice=not shape_files)
    if not pairs and shape_files:
        pairs = _with_shapes(data, files, shape_files, finder, settings, report)
    if not pairs and (is_file_of_shapes or settings.polygons):
        raise DataError(f"{shape_files[0]} holds no polygons in COCO, LabelMe, CVAT, Label Studio or a map's format.")
    if not pairs:
        raise DataError(
            f"{data} holds no images with masks or polygons. Put images and masks in the folders images and masks "
            "under the same names, or say which files are the masks, as in masks='*_truth.png'."
        )
    if not settings.named_splits:
        pairs = [replace(pair, split=None) for pair in pairs]
    return isprs.with_tiles_and_splits(pairs) if is_isprs(pairs, settings) else pairs


def is_isprs(pairs: Sequence[Pair], settings: SegmentSettings) -> bool:
    """Return whether the data is Potsdam or Vaihingen, by the setting `preset` or by the files' names."""
    if pairs[0].drawn:
        return False
    return settings.preset == "isprs" or (
        settings.preset == "auto" and all(isprs.tile_of(pair.image) for pair in pairs)
    )


def _files_of_shapes(files: Sequence[Path], root: Path, settings: SegmentSettings) -> list[Path]:
    """Return the files that may hold polygons. If the user names masks, there are none."""
    candidates = [path for path in files if path.suffix.lower() in ANNOTATION_SUFFIXES]
    if not settings.polygons:
        return [] if settings.masks else candidates
    chosen = [path for path in candidates if fits_pattern(path.relative_to(root), settings.polygons)]
    if not chosen:
        raise DataError(f"No {', '.join(ANNOTATION_SUFFIXES)} file in {root} fits polygons={settings.polygons!r}.")
    return chosen


def _with_masks(
    data: Path,
    files: Sequence[Path],
    finder: PairFinder,
    settings: SegmentSettings,
    report: ReportFiles,
    *,
    is_only_choice: bool,
) -> list[Pair]:
    """Return the images with masks. If there are none and polygons may follow, nothing is reported."""
    faults: list[tuple[str, Sequence[str]]] = []
    note = report if is_only_choice else lambda what, items: faults.append((what, items))
    pairs = _from_folder(files, finder, settings, note) if data.is_dir() else _from_file(data, finder, settings, note)
    for fault in faults if pairs else ():
        report(*fault)
    return pairs


def _with_shapes(
    data: Path,
    files: Sequence[Path],
    shape_files: Sequence[Path],
    finder: PairFinder,
    settings: SegmentSettings,
    report: ReportFiles,
) -> list[Pair]:
    """Return the images that have shapes, in the splits and groups of any lists and tables."""
    images, _ = _images_and_masks(finder, settings)
    drawn = drawn_pairs(shape_files, images, finder, settings, report)
    is_list = data.is_file() and data not in shape_files
    lists: Mapping[Path, str | None] = {data: None} if is_list else split_lists(files, _VOC_LISTS)
    if not drawn:
        return []
    if {pair.split for pair in drawn} >= set(lists.values()) and not is_list:
        return _with_side_tables(drawn, [], finder, settings)
    listed = {pair.name: pair for pair in from_lists(lists, lambda: drawn, finder, report) if pair.drawn}
    report("image(s) are in no list, and are left out", [str(pair.image) for pair in drawn if pair.name not in listed])
    return _with_side_tables(list(listed.values()), [], finder, settings)


def _from_file(file: Path, finder: PairFinder, settings: SegmentSettings, report: ReportFiles) -> list[Pair]:
    if table_format(file):
        return from_tables({file: None}, finder, _stems(finder, settings), settings)
    return from_lists({file: None}, lambda: _by_name(finder, settings, lambda *_: None), finder, report)


def _from_folder(
    files: Sequence[Path], finder: PairFinder, settings: SegmentSettings, report: ReportFiles
) -> list[Pair]:
    """Return the pairs in a folder. Tables of images and masks come first, then lists, then the files' names."""
    top_files = [path for path in files if path.parent == finder.root]
    tables = tables_among(top_files, basic=settings.tables == "basic")
    if tables:
        stems = _stems(finder, settings)
        tables = [table for table in tables if is_table(table, stems, settings)]
    if tables:
        splits = {
            table: split for table in tables if (split := split_named_in(table, [other.name for other in tables]))
        }
        pairs = from_tables(splits if len(splits) > 1 else dict.fromkeys(tables), finder, stems, settings)
        pairs = _deduplicate_and_report(pairs, finder, settings, report)
    else:
        pairs = _from_lists_or_names(split_lists(files, _VOC_LISTS), finder, settings, report)
    return _with_side_tables(pairs, tables, finder, settings)


def _with_side_tables(
    pairs: list[Pair], tables: Sequence[Path], finder: PairFinder, settings: SegmentSettings
) -> list[Pair]:
    """Return the pairs with the splits and groups of the tables beside them, other than the `tables` that list them."""
    if settings.tables == "basic":
        return pairs
    other_tables = [table for table in tables_near(finder.root, with_lists=False) if table not in tables]
    for side_table in find_side_tables(other_tables, pairs):
        refuse_other_masks(side_table, pairs)
        pairs = side_table.apply_to(pairs, settings.group)
    return pairs


def _from_lists_or_names(
    lists: Mapping[Path, str], finder: PairFinder, settings: SegmentSettings, report: ReportFiles
) -> list[Pair]:
    """Return the pairs that the lists name, unless the folders already give all of their splits."""
    pairs_by_name = _by_name(finder, settings, report)
    if {pair.split for pair in pairs_by_name} >= set(lists.values()):
        return pairs_by_name
    pairs = from_lists(lists, lambda: pairs_by_name, finder, report)
    pairs += [pair for pair in pairs_by_name if pair.split and pair.split not in lists.values()]
    return _deduplicate_and_report(pairs, finder, settings, report)


def _deduplicate_and_report(
    pairs: Sequence[Pair], finder: PairFinder, settings: SegmentSettings, report: ReportFiles
) -> list[Pair]:
    """Report the images that are in none of the pairs, and return one pair for each name: the first."""
    listed_files = {path for pair in pairs for path in (pair.image, pair.mask)}
    images, _ = _images_and_masks(finder, settings)
    report("image(s) are in no list, and are left out", [str(image) for image in images if image not in listed_files])
    return list({pair.name: pair for pair in reversed(pairs)}.values())[::-1]


def _stems(finder: PairFinder, settings: SegmentSettings) -> Stems:
    images, masks = _images_and_masks(finder, settings)
    return Stems(FileFinder(images), FileFinder(masks))


def _by_name(finder: PairFinder, settings: SegmentSettings, report: ReportFiles) -> list[Pair]:
    """Pair images and masks by the names of their files and folders."""
    images, masks = _images_and_masks(finder, settings)
    if settings.preset != "off" and (tiles := isprs.whole_tiles(images, masks, finder.root)):
        return tiles
    mask_of = match_masks(images, masks, finder.root)
    if mask_of:
        used_masks = set(mask_of.values())
        report("image(s) have no mask, and are left out", [str(image) for image in images if image not in mask_of])
        report("mask(s) have no image, and are left out", [str(mask) for mask in masks if mask not in used_masks])
    return [finder.pair(image, mask) for image, mask in mask_of.items()]


def _images_and_masks(finder: PairFinder, settings: SegmentSettings) -> tuple[list[Path], list[Path]]:
    """Tell the images from the masks: by the user's patterns, or else by their names."""
    chosen_images = {path for path in finder.files if fits_pattern(path.relative_to(finder.root), settings.images)}
    chosen_masks = {path for path in finder.files if fits_pattern(path.relative_to(finder.root), settings.masks)}
    likely_masks = masks_among(finder.files, finder.root) - chosen_images
    # Pascal VOC's masks of instances are used only on request.
    files = [path for path in finder.files if path in chosen_masks or "SegmentationObject" not in path.parts]
    masks = chosen_masks if settings.masks else likely_masks
    images = chosen_images if settings.images else set(files) - likely_masks
    return [path for path in files if path in images and path not in masks], [path for path in files if path in masks]
