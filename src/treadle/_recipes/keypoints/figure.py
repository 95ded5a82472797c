"""A labelled person or animal, and what a file of labels holds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treadle._recipes.samples import Sample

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


class Labels(NamedTuple):
    joints: Sequence[str]
    limbs: Sequence[tuple[int, int]]
    figures: list[Figure]
    """Each named as its file of labels names its image."""
    format: str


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
