"""A labelled person or animal, and what a file of labels holds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from treadle.recipes.tables import label_key
from treadle.vision import Sample

Box = tuple[float, float, float, float]
"""Left, top, width and height."""
Locate = Callable[[str], Path]
"""From an image's name in a file of labels to where it is, or should be."""


@dataclass(frozen=True)
class Figure(Sample):
    """One person or animal in an image, with its keypoints. COCO calls it an annotation."""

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
    individual: int | None = None
    """Its place among its frame's animals, from 1, if it is one of a SLEAP or DeepLabCut project's."""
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
        """Return which joints are labelled."""
        return np.isfinite(self.points[:, 0])

    def fingerprint_fields(self) -> tuple[object, ...]:
        return self.name, np.nan_to_num(self.points, nan=-1e9).round(3).tolist(), self.box

    def in_file_order(self, predicted: np.ndarray, joints: Sequence[str]) -> np.ndarray:
        """Reorder rows for a run's `joints` as this figure's file lists them. Zeros for a joint that the run lacks."""
        if self.file_joints is None or list(self.file_joints) == list(joints):
            return predicted
        index_of = {label_key(name): index for index, name in enumerate(joints)}
        rows = [index_of.get(label_key(name), -1) for name in self.file_joints]
        return np.vstack([predicted, np.zeros_like(predicted[0])])[rows] if max(rows) >= 0 else predicted


class KeypointLabels(NamedTuple):
    """The figures of one category, with their joints' names and the limbs between those."""

    joints: Sequence[str]
    limbs: Sequence[tuple[int, int]]
    figures: list[Figure]
    """Each named as its file of labels names its image."""
    format: str
    category: Sequence[str] = ()
    """Its name, if it has one, and its id, if it is a COCO category."""
    left_out: Sequence[str] = ()
    """Points that are part of no figure, such as an arena's corners."""
    mirror_pairs: Sequence[tuple[str, str]] = ()
    """The joints that the file says swap in a mirror."""


def points_of(numbers: ArrayLike, joints: int, labelled: np.ndarray | bool = True) -> np.ndarray:
    """Return points of shape (joints, 2), with NaN for those that are not `labelled` or are absurdly far away."""
    points = np.array(numbers, np.float64).reshape(joints, 2)
    is_usable = np.logical_and(labelled, (np.abs(points) < 1e9).all(1))
    return np.where(is_usable[:, None], points, np.nan)


def select_points(points: np.ndarray, indices: Sequence[int]) -> np.ndarray:
    """Return the points at these indices. The index -1 gives an unlabelled one."""
    return np.vstack([points, [np.nan, np.nan]])[list(indices)]


def box_of(left: float, top: float, width: float, height: float) -> Box | None:
    """Return a box, or `None` if it has no area or is absurdly large."""
    box = float(left), float(top), float(width), float(height)
    return box if box[2] > 0 and box[3] > 0 and all(abs(number) < 1e9 for number in box) else None


def box_around(points: np.ndarray) -> Box:
    """Return a box around the labelled points, a fifth larger than they span."""
    low = np.nanmin(points, 0)
    high = np.nanmax(points, 0)
    size = np.maximum(high - low, 8) * 1.2
    left, top = ((low + high - size) / 2).tolist()
    width, height = size.tolist()
    return left, top, width, height
