"""Listing the images whose labels are polygons or other shapes, in the files of a labelling tool or of a map."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from treadle.errors import DataError
from treadle.vision import ReportFiles
from treadle.vision.annotations import (
    AnnotatedImage,
    Annotations,
    Box,
    MapLayer,
    Shape,
    find_annotated,
    read_annotations,
)

from .drawn_masks import DrawnMask, ShapeSource, back_to_front
from .lists import PairFinder
from .map_listing import map_pairs
from .pair import Pair
from .settings import SegmentSettings


def drawn_pairs(
    files: Sequence[Path], images: Sequence[Path], finder: PairFinder, settings: SegmentSettings, report: ReportFiles
) -> list[Pair]:
    """Return the `images` that are labelled in any of the `files`. Files of other kinds are passed over."""
    contents = [content for path in files for content in read_annotations(path)]
    exports = [content for content in contents if isinstance(content, Annotations)]
    layers = [content for content in contents if isinstance(content, MapLayer)]
    exports = _without_detection_labels(exports, is_all=not layers, report=report)
    if exports and layers:
        raise _two_sources(exports[0].path, layers[0].path, "labels")
    left_out = [f"{content.path}: {count:,} {kind}" for content in contents for kind, count in content.left_out.items()]
    report("file(s) have entries without an area, which are left out", left_out)
    if layers:
        return map_pairs(layers, images, finder, settings, report)
    return _export_pairs(exports, images, finder, settings, report) if exports else []


def _without_detection_labels(
    exports: Sequence[Annotations], *, is_all: bool, report: ReportFiles
) -> list[Annotations]:
    """Leave out the files whose objects have only bounding boxes. Raise if no labels are left."""

    def has_only_boxes(export: Annotations) -> bool:
        shapes = [shape for image in export.images for shape in image.shapes]
        return export.format == "VOC" or (bool(shapes) and not any(shape.parts for shape in shapes))

    of_boxes = [str(export.path) for export in exports if has_only_boxes(export)]
    if is_all and of_boxes and len(of_boxes) == len(exports):
        raise DataError(f"{of_boxes[0]} has only bounding boxes. Segmenting needs polygons or masks: export those.")
    report("file(s) have only bounding boxes, and are left out", of_boxes)
    return [export for export in exports if str(export.path) not in of_boxes]


def _export_pairs(
    exports: Sequence[Annotations],
    images: Sequence[Path],
    finder: PairFinder,
    settings: SegmentSettings,
    report: ReportFiles,
) -> list[Pair]:
    source = _source_of(exports)
    crowd_labels = _labels_of_crowds_alone(exports)
    unwanted = set(finder.files) - set(images) if settings.images else set()
    pairs: dict[Path, Pair] = {}
    missing = []
    for export, image, path, split in find_annotated(exports, finder.files, finder.root):
        if path is None:
            missing.append(f"{export.path}: {image.name[:200]}")
        elif path in pairs:
            raise _two_sources(pairs[path].mask, export.path, f"labels for {path}")
        elif path not in unwanted:
            pair = _pair(path, export, split, finder)
            pairs[path] = replace(pair, drawn=_drawn_mask(image, source, crowd_labels))
    if not pairs and missing:
        raise DataError(f"None of the labelled images is in {finder.root}. The first is named in {missing[0]}.")
    if not pairs:
        raise DataError(f"{exports[0].path} holds no finished labels. A model's predictions are none.")
    report("labelled image(s) are not here, and are left out", missing)
    report("image(s) have no labels, and are left out", [str(path) for path in images if path not in pairs])
    return list(pairs.values())


def _pair(image: Path, export: Annotations, split: str | None, finder: PairFinder) -> Pair:
    is_embedded = export.format == "LabelMe" and not image.is_relative_to(finder.root)
    if not is_embedded:
        return finder.pair(image, export.path, split)
    stand_in = export.path.with_suffix(image.suffix)
    return replace(finder.pair(stand_in, export.path), image=image)


def _source_of(exports: Sequence[Annotations]) -> ShapeSource:
    formats = " and ".join(dict.fromkeys(export.format for export in exports))
    description = f"{exports[0].path.name} ({formats})" if len(exports) == 1 else f"{len(exports):,} {formats} files"
    ids = {label: number for export in reversed(exports) for label, number in export.ids.items()}
    colours = {label: colour for export in reversed(exports) for label, colour in export.colours.items()}
    source = ShapeSource(description, True, f"in {formats} every object is usually drawn", ids, colours)
    kinds: Counter[str] = Counter()
    for shape in (shape for export in exports for image in export.images for shape in image.shapes):
        if shape.label is None or not shape.parts:
            kinds["have no class or no outline, so what they cover is unlabelled"] += 1
        elif isinstance(shape.parts[0], Box):
            kinds["are rectangles, and are filled"] += 1
    source.findings += [f"{count:,} shape(s) {what}." for what, count in kinds.items()]
    return source


def _labels_of_crowds_alone(exports: Sequence[Annotations]) -> set[str | None]:
    """Return the classes whose shapes are all crowds. Some tools flag every RLE so."""
    kinds = {(shape.label, shape.is_crowd) for export in exports for image in export.images for shape in image.shapes}
    return {label for label, _ in kinds if (label, False) not in kinds}


def _drawn_mask(image: AnnotatedImage, source: ShapeSource, crowd_labels: set[str | None]) -> DrawnMask:
    """Return an image's shapes. A crowd, and an object with only a box, are neither their class nor background."""
    shapes = []
    for shape in image.shapes:
        if shape.box and not shape.parts:
            shapes.append(Shape(None, (shape.box,)))
        elif shape.is_crowd and shape.label not in crowd_labels:
            shapes.append(Shape(None, shape.parts))
        else:
            shapes.append(shape)
    return DrawnMask(source, back_to_front(shapes), image.size)


def _two_sources(first: Path, second: Path, what: str) -> DataError:
    if first == second:
        return DataError(f"{first} has {what} twice. Remove one of the entries.")
    return DataError(
        f"Both {first} and {second} have {what}. Say which to use, with a pattern such as:\n  polygons='{first.name}'"
    )
