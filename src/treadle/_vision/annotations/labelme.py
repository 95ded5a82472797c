"""Reading LabelMe's JSON, which is a file for each image."""

import base64
import io
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from treadle._formats.tables import read_text
from treadle._vision.annotations.entries import JsonObject, entry_errors, image_name, parse_json, stated_size, text_of
from treadle._vision.annotations.geometry import (
    Geometry,
    RunLengths,
    box_around,
    checked_points,
    counts_of,
    ellipse,
    polygons_through,
)
from treadle._vision.annotations.shapes import AnnotatedImage, Annotations, Shape

_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_MAX_MASK_PIXELS = 2**26


def is_labelme(content: JsonObject) -> bool:
    return {"shapes", "imagePath"} <= content.keys()


def read_labelme(path: Path, content: JsonObject) -> Annotations:
    """Return the file's one image. Pieces with one label and one `group_id` are one shape."""
    annotations = Annotations(path, "LabelMe")
    shapes: dict[object, Shape] = {}
    with entry_errors(path, "the image"):
        size = stated_size(content.get("imageWidth"), content.get("imageHeight"))
        name = image_name(content["imagePath"] or path.stem)
        entries = list(content["shapes"])
    for number, entry in enumerate(entries, 1):
        with entry_errors(path, f"shape {number}"):
            kind = entry.get("shape_type") or "polygon"
            parts = () if kind in _WITHOUT_AREA else _parts(kind, entry)
            if not parts:
                annotations.left_out["points and lines"] += 1
                continue
            label = text_of(entry["label"])
            group = text_of(entry.get("group_id"))
            key = number if group is None else (label, group)
            earlier = shapes.get(key, Shape(label, (), z_order=number))
            shapes[key] = replace(earlier, parts=earlier.parts + parts)
    annotations.images.append(AnnotatedImage(name, size, list(shapes.values())))
    return annotations


def embedded_image(path: Path) -> bytes | None:
    """Return the image file that LabelMe has put inside its JSON, if it has.

    Args:
        path: LabelMe's file.
    """
    content = parse_json(read_text(path), path)
    if not isinstance(content, dict) or not content.get("imageData"):
        return None
    with entry_errors(path, "imageData"):
        return base64.b64decode(content["imageData"])


def _parts(kind: str, entry: JsonObject) -> tuple[Geometry, ...]:
    points = checked_points(entry["points"])
    if kind in ("polygon", "oriented_rectangle", "rotation"):  # the last is X-AnyLabeling's turned box
        return polygons_through(points)
    if kind not in ("rectangle", "circle", "mask"):
        raise ValueError(f"its shape_type, {kind!r}, is unknown")
    if len(points) != 2 and (kind, len(points)) != ("rectangle", 4):
        raise ValueError(f"a {kind} has 2 points, and this has {len(points)}")
    if kind == "rectangle":
        return (box_around(points),)
    if kind == "circle":
        centre, rim = points
        return (ellipse(centre, np.hypot(*(rim - centre))),)
    return (_mask(entry["mask"], points),)


def _mask(encoded: str, corners: np.ndarray) -> RunLengths:
    """Return a mask that is stored as a PNG of its bounding box."""
    try:
        with Image.open(io.BytesIO(base64.b64decode(encoded)), formats=["PNG"]) as picture:
            if picture.width * picture.height > _MAX_MASK_PIXELS:
                raise ValueError(f"its mask has over {_MAX_MASK_PIXELS:,} pixels")
            pixels = np.asarray(picture.convert("L")).ravel() > 0
            size = picture.size
    except (OSError, SyntaxError, Image.DecompressionBombError):
        raise ValueError("its mask is no PNG that can be read") from None
    starts = np.flatnonzero(np.append(True, pixels[1:] != pixels[:-1]))
    left, top = corners.min(0).astype(int).tolist()
    return RunLengths(counts_of(pixels[starts], np.diff(starts, append=len(pixels))), size, (left, top))
