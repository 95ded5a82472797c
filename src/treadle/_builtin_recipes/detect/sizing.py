"""Choosing the scale at which the detector sees images, from the sizes of the labelled objects."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from treadle.vision.framing import TrainingFiles, scale_for
from treadle.vision.networks import MapNetwork
from treadle.vision.warp import Size

from .facts import DetectFacts
from .scene import Scene
from .settings import DetectSettings

_UNIT = MapNetwork.SIZE_MULTIPLE
_OBJECT_SIZE = 24
_ANIMAL_SIZE = 64
"""Animals with poses need more pixels. They touch each other, and their boxes are mostly air around legs and wings."""
_MIN_LONG_SIDE = 320
_MAX_LONG_SIDE = 1280
"""Images that need more pixels are taken for surveys, in which a larger image shows more and not finer objects."""
_MAX_ENLARGEMENT = 2.0
_SMALL_PERCENTILE = 25
_LARGE_PERCENTILE = 98
_MIN_OBJECTS_OF_CLASS = 10
_MAX_OVERLAP = 512
_MIN_IMAGES_FOR_SLOPE = 8
_MIN_SIZE_RATIO_FOR_SLOPE = 1.5


def learn_sizes(scenes: Sequence[Scene], sizes: Mapping[Path, Size], settings: DetectSettings) -> DetectFacts:
    """Return the facts on the scale, the crops and the tiles. `sizes` has the width and height of each scene's file.

    A photo is resized to one longer side, so a sharper copy of it gives the same result. A survey keeps its scale.
    """
    has_animals = any(scene.has_poses for scene in scenes)
    object_size = settings.object_size or (_ANIMAL_SIZE if has_animals else _OBJECT_SIZE)
    files = TrainingFiles(scenes, sizes, are_frames=has_animals)
    typical_side = files.typical_side
    needed_side = object_size / _small_object(scenes, {path: 1 / max(sizes[path]) for path in sizes})
    long_side = min(max(needed_side, min(_MIN_LONG_SIDE, typical_side)), _MAX_ENLARGEMENT * typical_side)
    facts: DetectFacts = {"input_size": settings.long_side or max(round(long_side / _UNIT), 1) * _UNIT}
    facts["scale"] = facts["input_size"] / typical_side
    shows_survey = files.are_surveys or (not has_animals and _objects_keep_their_size(scenes, sizes))
    is_survey = shows_survey or long_side > _MAX_LONG_SIDE
    if settings.scale or (is_survey and not settings.long_side):
        needed_scale = object_size / _small_object(scenes, dict.fromkeys(sizes, 1.0))
        scale = min(max(needed_scale, min(_MIN_LONG_SIDE / typical_side, 1)), _MAX_ENLARGEMENT)
        facts = {"input_size": 0, "scale": settings.scale or float(f"{scale:.2g}")}
        facts |= files.facts("photos or surveys" if files.have_camera_aspect and not shows_survey else "surveys")
    else:
        facts |= files.facts("photos")

    scales = {path: scale_for(size, facts, settings) for path, size in sizes.items()}
    typical_size = np.median([np.multiply(size, scales[path]) for path, size in sizes.items()], axis=0)
    facts["tile"] = [min(settings.image_size, max(math.ceil(side / _UNIT), 2) * _UNIT) for side in typical_size]
    long_sides = [max(sides) for by_class in _object_sides(scenes, scales).values() for sides in by_class]
    facts["largest_object"] = min(round(np.percentile(long_sides, _LARGE_PERCENTILE)), _MAX_OVERLAP)
    return facts


def _objects_keep_their_size(scenes: Sequence[Scene], sizes: Mapping[Path, Size]) -> bool:
    """Return whether the objects clearly do not grow with their images. In logs, photos have the slope 1, surveys 0."""
    points = []
    for scene in scenes:
        if bounds := [box.bounds for box in scene.boxes if box.kind == "object"]:
            object_side = np.median(np.diff(np.reshape(bounds, (-1, 2, 2)), axis=1).max(2))
            points.append((max(sizes[scene.image]), object_side))
    image_sides, object_sides = np.log(points).T
    if len(points) < _MIN_IMAGES_FOR_SLOPE or np.ptp(image_sides) < math.log(_MIN_SIZE_RATIO_FOR_SLOPE):
        return False
    (slope, _), covariance = np.polyfit(image_sides, object_sides, 1, cov=True)
    return bool(abs(slope) + 3 * math.sqrt(covariance[0, 0]) < 0.5)


def _small_object(scenes: Sequence[Scene], scales: Mapping[Path, float]) -> float:
    """Return the size of a small object of the class with the smallest ones. A size is the root of an area."""
    by_class = [np.sqrt(np.prod(sides, 1)) for sides in _object_sides(scenes, scales).values()]
    common = [sizes for sizes in by_class if len(sizes) >= _MIN_OBJECTS_OF_CLASS] or [np.concatenate(by_class)]
    return min(float(np.percentile(sizes, _SMALL_PERCENTILE)) for sizes in common)


def _object_sides(scenes: Sequence[Scene], scales: Mapping[Path, float]) -> dict[str, list[tuple[float, float]]]:
    """Return the objects' widths and heights by their class, after each image is resized."""
    sides = defaultdict(list)
    for scene in scenes:
        scale = scales[scene.image]
        for box in scene.boxes:
            if box.kind == "object":
                left, top, right, bottom = box.bounds
                sides[box.label].append(((right - left) * scale, (bottom - top) * scale))
    return sides
