"""Taking boxes from the JSON and XML files of COCO, CVAT, Label Studio, LabelMe and Pascal VOC."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Literal

from treadle.recipes.files import FileFinder, name_within
from treadle.vision.annotations import AnnotatedImage, Annotations, Shape, find_annotated, read_annotations
from treadle.vision.video import frame_path, is_video

from ..scene import LabelledBox
from .folder import DataFolder, LabelledImage, Labels

_FORMATS = ("COCO", "CVAT", "Label Studio", "LabelMe")


def read_exports(folder: DataFolder) -> list[Labels]:
    """Return the labels in each of those formats that the data has."""
    by_format = defaultdict(list)
    for path in folder.with_suffix(".json", ".xml"):
        for export in read_annotations(path):
            if isinstance(export, Annotations):
                by_format[export.format].append(export)
    exports = [export for exports in by_format.values() for export in exports]
    left_out = [f"{export.path}: {count:,} {kind}" for export in exports for kind, count in export.left_out.items()]
    folder.report("file(s) have entries without an area, which are left out", left_out)
    labels = [_labels(by_format[name], folder) for name in _FORMATS if name in by_format]
    return [*labels, _voc_labels(by_format["VOC"], folder)] if "VOC" in by_format else labels


def _labels(exports: Sequence[Annotations], folder: DataFolder) -> Labels:
    shapes = [shape for export in exports for image in export.images for shape in image.shapes]
    has_crowds = not all(shape.is_crowd for shape in shapes)  # some tools flag every mask so
    used = {shape.label for shape in shapes}  # Roboflow lists the project as a category
    labels = Labels(exports[0].format)
    for export in sorted(exports, key=lambda export: "train" not in name_within(export.path, folder.root)):
        labels.ids = {name: number for name, number in export.ids.items() if name in used} | labels.ids
    video_of = cache(partial(_video_file, videos=list(filter(is_video, folder.others))))
    for export, image, path, split in find_annotated(exports, folder.images, folder.root):
        has_own_file = path is not None and path.is_relative_to(export.path.parent)
        if image.frame is not None and not has_own_file and (video := video_of(export.path, image.video)):
            path = frame_path(video, image.frame)
        if path is None:
            labels.missing.append(f"{export.path}: {image.name[:200]}")
            continue
        boxes = [_box(shape, has_crowds=has_crowds) for shape in image.shapes]
        labelled = LabelledImage(path, export.path, boxes, image.size, split, video=image.video, image_id=image.id)
        if export.format == "LabelMe" and not path.is_relative_to(folder.root):  # it was unpacked from that file
            labelled.name = name_within(export.path.with_suffix(path.suffix), folder.root)
        labels.images.append(labelled)
    return labels


def _video_file(export: Path, name: str | None, videos: Sequence[Path]) -> Path | None:
    """Return the video that CVAT's labels are on: the one of that name, or else the only one near them."""
    nearby = [video for video in videos if video.is_relative_to(export.parent)]
    choices = (FileFinder(nearby).candidates(name or ""), FileFinder(videos).candidates(name or ""), nearby)
    return next((found[0] for found in choices if len(found) == 1), None)


def _box(shape: Shape, *, has_crowds: bool = False, first_pixel: int = 0) -> LabelledBox:
    has_own_box = shape.box is not None and (shape.box.area() > 0 or not shape.parts)
    left, top, right, bottom = shape.box.bounds() if shape.box and has_own_box else shape.bounds()
    if shape.box and has_own_box and (shape.box.right < shape.box.left or shape.box.bottom < shape.box.top):
        right, bottom = left, top
    kind: Literal["object", "crowd", "difficult"] = "difficult" if shape.is_difficult else "object"
    if shape.is_crowd and has_crowds:
        kind = "crowd"
    bounds = (left - first_pixel, top - first_pixel, right, bottom)
    return LabelledBox(shape.label or "", bounds, kind, shape.stated_area)


def _voc_labels(exports: Sequence[Annotations], folder: DataFolder) -> Labels:
    """A file is for the image that it is named after, since `<filename>` goes stale when files are renamed."""
    first_pixel = int(all(_may_count_from_one(export.images[0]) for export in exports))
    images_of = folder.namesakes(export.path for export in exports)
    renamed = [export for export in exports if not images_of[export.path]]
    taken = {image for images in images_of.values() for image in images}
    for export, _, path, _ in find_annotated(renamed, folder.images, folder.root):
        images_of[export.path] = [path] if path and path not in taken else []
    labels = Labels("VOC", missing=[str(path) for path, images in images_of.items() if not images])
    for export in exports:
        (image,) = export.images
        boxes = [_box(shape, first_pixel=first_pixel) for shape in image.shapes]
        paths = [path for path in images_of[export.path] if path.name == image.name] or images_of[export.path]
        labels.images += [LabelledImage(path, export.path, boxes, image.size) for path in paths]
    return labels


def _may_count_from_one(image: AnnotatedImage) -> bool:
    """Tools that write 0 or fractions mean the edges of pixels, and not VOC's pixels from 1."""
    return all(edge != 0 and edge.is_integer() for shape in image.shapes for edge in shape.bounds())
