"""Reading COCO's JSON: boxes, polygons, and RLE as a list or a string."""

import math
import re
from pathlib import Path

import numpy as np

from treadle._vision.annotations.entries import (
    JsonObject,
    colour_of,
    entry_errors,
    image_name,
    is_true,
    stated_size,
    text_of,
    whole_number,
)
from treadle._vision.annotations.geometry import (
    Box,
    Geometry,
    RunLengths,
    checked_numbers,
    checked_points,
    polygons_through,
)
from treadle._vision.annotations.shapes import AnnotatedImage, Annotations, Shape

_MAX_BITS_IN_COUNT = 40
_VIDEO_KEYS = ("video_id", "vid_id", "seq_id", "sequence_id")


def is_coco(content: JsonObject) -> bool:
    """Return whether it lists images and objects. Captions have no categories."""
    return {"images", "annotations", "categories"} <= content.keys()


def read_coco(path: Path, content: JsonObject) -> Annotations:
    annotations = Annotations(path, "COCO")
    with entry_errors(path, "categories"):
        labels = _read_categories(content["categories"], annotations)
    images: dict[str | None, AnnotatedImage] = {}
    with entry_errors(path, "videos"):
        videos = {
            text_of(video["id"]): video.get("name") or video.get("file_name") for video in content.get("videos") or ()
        }
    with entry_errors(path, "images"):
        for number, entry in enumerate(content["images"], 1):
            with entry_errors(path, f"image {number}"):
                size = stated_size(entry.get("width"), entry.get("height"))
                image_id = entry["id"] if isinstance(entry["id"], int) else text_of(entry["id"])
                video = next(filter(None, (text_of(entry.get(key)) for key in _VIDEO_KEYS)), None)
                image = AnnotatedImage(
                    image_name(entry["file_name"]), size, id=image_id, video=text_of(videos.get(video)) or video
                )
                earlier = images.setdefault(text_of(entry["id"]), image)
                if earlier.name != image.name:
                    raise ValueError(f"its id, {entry['id']!r}, is that of {earlier.name} too")
    with entry_errors(path, "annotations"):
        for number, entry in enumerate(content["annotations"], 1):
            with entry_errors(path, f"annotation {number}"):
                for key, listed in (("image_id", images), ("category_id", labels)):
                    if text_of(entry[key]) not in listed:
                        raise ValueError(f"its {key}, {entry[key]!r}, is not listed in the file")
                image = images[text_of(entry["image_id"])]
                shape = _shape(entry, labels[text_of(entry["category_id"])], image)
                if shape.parts or shape.box:
                    image.shapes.append(shape)
                else:
                    annotations.left_out["annotations without an area"] += 1
    annotations.images.extend(images.values())
    return annotations


def _read_categories(categories: list[JsonObject], annotations: Annotations) -> dict[str | None, str]:
    """Note the categories' numbers and colours, and return their names by their ids."""
    labels: dict[str | None, str] = {}
    for category in categories:
        key = text_of(category["id"])
        label = text_of(category.get("name")) or str(key)
        if labels.setdefault(key, label) != label:
            raise ValueError(f"{labels[key]!r} and {label!r} both have the id {key}")
        if key and re.fullmatch("[0-9]{1,9}", key):
            annotations.ids[label] = int(key)  # the later holds: Roboflow lists a parent of the same name first
        if colour := colour_of(category.get("color")):
            annotations.colours[label] = colour
    return labels


def _shape(entry: JsonObject, label: str, image: AnnotatedImage) -> Shape:
    box = None
    if entry.get("bbox"):
        numbers = checked_numbers(entry["bbox"])
        if numbers.shape != (4,):
            raise ValueError("its bbox is not four numbers")
        left, top, width, height = numbers.tolist()
        box = Box(left, top, left + width, top + height)
    segmentation = entry.get("segmentation") or []
    is_crowd = is_true(entry.get("iscrowd"))
    parts: tuple[Geometry, ...]
    if isinstance(segmentation, dict):
        parts = (_run_lengths(segmentation, image),)
        is_from_cvat = "occluded" in (entry.get("attributes") or ())  # which calls every painted mask a crowd
        is_crowd = is_crowd and not is_from_cvat
    else:
        is_one_flat_list = bool(segmentation) and not isinstance(segmentation[0], list)
        outlines = [segmentation] if is_one_flat_list else segmentation
        parts = tuple(polygon for outline in outlines for polygon in polygons_through(checked_points(outline)))
    area = entry.get("area")
    stated_area = float(area) if isinstance(area, int | float) and 0 < area < math.inf else None
    return Shape(label, parts, box, is_crowd, is_difficult=is_true(entry.get("ignore")), stated_area=stated_area)


def _run_lengths(segmentation: JsonObject, image: AnnotatedImage) -> RunLengths:
    height, width = map(whole_number, segmentation["size"])
    if image.size not in (None, (width, height)):
        raise ValueError(f"its mask is {width} x {height}, which is not the size of {image.name}")
    counts = segmentation["counts"]
    if isinstance(counts, str):
        counts = _unpacked_counts(counts)
    return RunLengths(checked_numbers(counts).astype(np.int64).ravel(), (width, height), by_columns=True)


def _unpacked_counts(text: str) -> list[int]:
    """Return the counts in COCO's string. pycocotools reads past the end of a damaged one.

    A character holds five bits of a signed number, and a sixth that says whether more follow. From the fourth on, a
    number is the difference from the count two before it.
    """
    counts: list[int] = []
    number = shift = 0
    for character in text:
        bits = ord(character) - ord("0")
        if not 0 <= bits < 64 or shift > _MAX_BITS_IN_COUNT:
            raise ValueError("the counts of its mask are damaged")
        number |= (bits & 0b11111) << shift
        shift += 5
        if bits & 0b100000:
            continue
        if bits & 0b10000:
            number -= 1 << shift
        counts.append(number + counts[-2] if len(counts) > 2 else number)
        number = shift = 0
    return counts
