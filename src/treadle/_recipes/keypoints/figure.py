"""A labelled person or animal, and what a file of labels holds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treadle._formats.labels import label_key
from treadle._recipes.image.samples import Sample

Box = tuple[float, float, float, float]
"""Left, top, width and height."""
Locate = Callable[[str], Path]
"""From an image's name in a file of labels to where it is, or should be."""


@dataclass(frozen=True)
class Figure(Sample):
    points: np.ndarray = field(compare=False)
    """(joints, 2), in the upright image's pixels. NaN marks a joint that is not labelled."""
    box: Box | None = None
    """`None` for the whole image."""
    is_box_from_points: bool = False
    """Its file gave no box, and it shares its image with others."""
    visible: tuple[bool, ...] | None = None
    """Which joints its file flags as visible, in that file's order, if it has such flags."""
    file_joints: Sequence[str] | None = field(default=None, compare=False)
    """The joints of its category, as its file names and orders them."""
    individual: str | None = None
    """The columns that it has in a table of several animals."""
    area: float | None = None
    head: float = math.nan
    """The diagonal of the head's box."""
    stated_size: tuple[int, int] | None = None
    image_id: int | str | None = None
    category_id: int | str = 1
    score: float = 1.0
    """A detector's, for its box."""
    is_crowd: bool = False
    bystanders: tuple["Figure", ...] = field(default=(), compare=False)
    """The crowds and the unlabelled people in its image, on whom AP forgives a prediction."""

    @property
    def source(self) -> str:
        return self.name.rpartition(" #")[0] or self.name

    @property
    def labelled(self) -> np.ndarray:
        return np.isfinite(self.points[:, 0])

    def mark(self) -> tuple[Any, ...]:
        return self.name, np.nan_to_num(self.points, nan=-1e9).round(3).tolist(), self.box

    def in_file_order(self, found: np.ndarray, joints: Sequence[str]) -> np.ndarray:
        """The rows of `found`, one for each of a run's `joints`, as its file lists them. Zeros where there is none."""
        if self.file_joints is None or list(self.file_joints) == list(joints):
            return found
        places = {label_key(name): place for place, name in enumerate(joints)}
        rows = [places.get(label_key(name), -1) for name in self.file_joints]
        return np.vstack([found, np.zeros_like(found[0])])[rows] if max(rows) >= 0 else found


class Labels(NamedTuple):
    joints: Sequence[str]
    limbs: Sequence[tuple[int, int]]
    figures: list[Figure]
    """Each named as its file of labels names its image."""
    format: str
    category: Sequence[str] = ()
    """Its name, if it has one, and its id, if it is a COCO category."""
    left_out: Sequence[str] = ()
    """Points that are part of no figure, such as an arena's corners."""


def points_of(numbers: Any, joints: int, labelled: Any = True) -> np.ndarray:
    points = np.array(numbers, np.float64).reshape(joints, 2)
    return np.where((labelled & (np.abs(points) < 1e9).all(1))[:, None], points, np.nan)


def box_of(left: Any, top: Any, width: Any, height: Any) -> Box | None:
    """Nothing for a box without an area."""
    box = float(left), float(top), float(width), float(height)
    return box if box[2] > 0 and box[3] > 0 and all(abs(number) < 1e9 for number in box) else None


def box_around(points: np.ndarray) -> Box:
    low, high = np.nanmin(points, 0), np.nanmax(points, 0)
    size = np.maximum(high - low, 8) * 1.2
    (left, top), (width, height) = ((low + high - size) / 2).tolist(), size.tolist()
    return left, top, width, height
