"""Cutting the only training image into strips, one for each split that the data lacks."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from treadle.errors import DataError
from treadle.vision.warp import Size

from .scene import LabelledBox, Scene


def cut_into_strips(scene: Scene, size: Size, shares: Mapping[str, float]) -> list[Scene]:
    """Return a scene for train, and one for each split in `shares`, which is a strip with that share of the objects."""
    width, height = size
    centres = np.sort([_centre_x(box) for box in scene.boxes if box.kind == "object"])
    strips = []
    right = width
    for split, share in shares.items():
        centres = centres[centres < right]
        count = max(1, round(share * len(centres)))
        left = round(centres[-count - 1 : len(centres) - count + 1].mean()) if len(centres) > count else 0
        if not centres.size or not centres[0] < left < right:
            raise DataError(f"{scene.image} is the only image to train on, and has too few objects to hold some out.")
        strips.append(_strip(scene, split, (left, 0, right, height)))
        right = left
    return [_strip(scene, "train", (0, 0, right, height)), *strips]


def _strip(scene: Scene, split: str, region: tuple[int, int, int, int]) -> Scene:
    """An object on the edge is cut there. It counts in the strip that has its centre, and is ignored in the other."""
    first, _, last, _ = region
    boxes = []
    for box in scene.boxes:
        left, top, right, bottom = box.bounds
        if left < last and right > first:
            kind = box.kind if first <= _centre_x(box) < last or box.kind == "crowd" else "difficult"
            boxes.append(box._replace(bounds=(max(left, first), top, min(right, last), bottom), kind=kind))
    return replace(scene, split=split, region=region, boxes=tuple(boxes))


def _centre_x(box: LabelledBox) -> float:
    return (box.bounds[0] + box.bounds[2]) / 2
