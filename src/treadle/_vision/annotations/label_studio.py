"""Reading Label Studio's exports JSON and JSON-MIN. Its coordinates are percentages of the image's size."""

import re
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from treadle._vision.annotations.entries import JsonObject, entry_errors, is_true, stated_size, text_of
from treadle._vision.annotations.geometry import (
    Geometry,
    RunLengths,
    Size,
    box_around,
    checked_numbers,
    checked_points,
    counts_of,
    ellipse,
    polygons_through,
    turned,
)
from treadle._vision.annotations.shapes import AnnotatedImage, Annotations, Shape

_IMAGE_PATH = re.compile(r"\.(jpe?g|png|tiff?|bmp|webp|gif)($|\?)", re.IGNORECASE)
_CHANNELS = 4


def is_label_studio(tasks: list[object]) -> bool:
    return bool(tasks) and isinstance(tasks[0], dict) and (_is_full(tasks[0]) or "annotation_id" in tasks[0])


def read_label_studio(path: Path, tasks: list[JsonObject]) -> Annotations:
    """Return the tasks that somebody has finished. A model's predictions, drafts and skipped tasks are no labels."""
    annotations = Annotations(path, "Label Studio")
    images: dict[str, AnnotatedImage] = {}
    for number, task in enumerate(tasks, 1):
        with entry_errors(path, f"task {number}"):
            is_full = _is_full(task)
            regions = _regions_of_task(task) if is_full else _regions_of_row(task)
            if regions is not None:
                name = _image_name(task["data"] if is_full else task)
                images[name] = _image(name, regions, annotations)  # JSON-MIN has a row for each annotation
    annotations.images.extend(images.values())
    return annotations


def _is_full(task: JsonObject) -> bool:
    return "data" in task and ("annotations" in task or "completions" in task)


def _regions_of_task(task: JsonObject) -> list[JsonObject] | None:
    """Return the regions of the annotation that is marked as the ground truth, or else of the last.

    A region's outline and its label may be two results with one id.
    """
    submitted = task.get("annotations") or task.get("completions") or ()
    finished = [annotation for annotation in submitted if not is_true(annotation.get("was_cancelled"))]
    if not finished:
        return None
    truths = [annotation for annotation in finished if is_true(annotation.get("ground_truth"))]
    regions: dict[object, JsonObject] = {}
    for number, result in enumerate((truths or finished)[-1]["result"]):
        if "value" in result:  # relations have none
            sides = {key: result[key] for key in ("original_width", "original_height") if key in result}
            regions.setdefault(result.get("id") or number, {}).update(result["value"] | sides)
    return list(regions.values())


def _regions_of_row(row: JsonObject) -> list[JsonObject] | None:
    if row.get("annotation_id") is None or is_true(row.get("was_cancelled")):
        return None
    lists = [value for value in row.values() if isinstance(value, list)]
    return [item for items in lists for item in items if isinstance(item, dict)]


def _image_name(data: JsonObject) -> str:
    """Return the path in an address such as `/data/upload/3/a.jpg` or `/data/local-files/?d=a.jpg`."""
    addresses = [value.strip() for value in data.values() if isinstance(value, str)]
    address = data.get("image") or next(filter(_IMAGE_PATH.search, addresses), None)
    if not address:
        raise ValueError("its data names no image")
    path, _, query = address.strip().partition("?")
    return unquote(query.removeprefix("d=") if query.startswith("d=") else path)


def _image(name: str, regions: Iterable[JsonObject], annotations: Annotations) -> AnnotatedImage:
    shapes: list[Shape] = []
    image_size = None
    for region in regions:
        if not region.keys() & {"points", "rle", "x", "vertices", "imageDataURL"}:  # a choice or a text
            continue
        image_size = stated_size(region["original_width"], region["original_height"])
        if image_size is None:
            raise ValueError("a region does not state the size of its image")
        if parts := _parts(region, image_size):
            labels = [label for key, value in region.items() if key.endswith("labels") for label in value]
            shapes.append(Shape(text_of(labels[0]) if labels else None, parts, z_order=len(shapes)))
        else:
            annotations.left_out["points and lines"] += 1
    return AnnotatedImage(name, image_size, shapes)


def _parts(region: JsonObject, size: Size) -> tuple[Geometry, ...]:
    def pixels(x_key: str, y_key: str) -> np.ndarray:
        return checked_numbers([region[x_key], region[y_key]]) * size / 100

    degrees = float(checked_numbers(region.get("rotation") or 0))
    if "vertices" in region or "imageDataURL" in region:
        raise ValueError("Vector and Bitmask regions are not read. Export the project as COCO")
    if "rle" in region:
        return (_brush(region["rle"], size),)
    if "points" in region:
        return polygons_through(checked_points(region["points"]) * size / 100)
    if "radiusX" in region:  # x and y are its centre, though Label Studio's manual says its corner
        return (ellipse(pixels("x", "y"), pixels("radiusX", "radiusY"), degrees),)
    if "height" in region:  # it turns about its top left corner
        half = pixels("width", "height") / 2
        centre = pixels("x", "y") + turned(half, degrees)
        return (box_around(np.stack([centre - half, centre + half]), degrees),)
    return ()


class _Bits:
    """Reads whole numbers from bytes, the highest bit first."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._position = 0

    def read(self, num_bits: int) -> int:
        start = self._position
        self._position += num_bits
        if self._position > 8 * len(self._content):
            raise ValueError("the rle of a brush is cut short")
        number = int.from_bytes(self._content[start // 8 : (self._position + 7) // 8])
        return number >> (-self._position % 8) & (1 << num_bits) - 1


def _brush(packed: list[int], size: Size) -> RunLengths:
    """Return where a brush's RGBA picture is not clear.

    After a header come stretches of bytes. Each has a bit that says whether one value is repeated, two that choose the
    width of its length, that length, and the value or the values.
    """
    bits = _Bits(bytes(map(int, packed)))
    num_values = bits.read(32)
    if num_values != size[0] * size[1] * _CHANNELS or bits.read(5) + 1 != 8:
        raise ValueError(f"a brush is not a picture of {size[0]} x {size[1]} pixels")
    length_widths = [bits.read(4) + 1 for _ in range(4)]
    values = bytearray()
    repeats: list[int] = []
    num_read = 0
    while num_read < num_values:
        is_repeated = bits.read(1)
        length = bits.read(length_widths[bits.read(2)]) + 1
        if is_repeated:
            values.append(bits.read(8))
            repeats.append(length)
        else:
            values += bits.read(8 * length).to_bytes(length)
            repeats += [1] * length
        num_read += length
    num_alphas = np.diff(np.cumsum(repeats).clip(max=num_values) // _CHANNELS, prepend=0)
    has_alphas = num_alphas > 0
    return RunLengths(counts_of(np.frombuffer(values, np.uint8)[has_alphas] > 0, num_alphas[has_alphas]), size)
