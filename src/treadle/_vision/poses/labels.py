"""What a file of poses holds."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

Locate = Callable[[str], Path]
"""From the name of an image or a video in a file of labels to where it is, or should be."""

_MAX_COORDINATE = 1e9


class Animal(NamedTuple):
    """One animal in one frame. SLEAP calls it an instance.

    Args:
        points: float64 of shape (joints, 2), with the first pixel's centre at 0, 0. NaN marks a joint that is not
            labelled. At least one is labelled.
        track: The name of its SLEAP track or DeepLabCut individual, if it has one.
    """

    points: np.ndarray
    track: str | None = None


class PoseFrame(NamedTuple):
    """One frame with its animals.

    Args:
        name: What the file of labels calls it.
        image: A path that the image recipes can open, also for a frame within a video. It may not exist.
        video: The name of its video, if that is known.
        number: Its index in that video, from 0, if that is known.
        animals: The labelled animals.
        is_empty: Whether a person has marked it as having no animal. Without that mark, it may just be unlabelled.
        unconfirmed: Further animals, which a model has predicted and no person has confirmed.
        size: The width and the height that its points are for, if the file says.
    """

    name: str
    image: Path
    video: str | None
    number: int | None
    animals: Sequence[Animal]
    is_empty: bool = False
    unconfirmed: Sequence[Animal] = ()
    size: tuple[int, int] | None = None


class Poses(NamedTuple):
    """The labels in one file.

    Args:
        format: `sleap` or `deeplabcut`.
        joints: The names of each animal's points, in their order.
        limbs: The skeleton's edges, as indices into `joints`.
        frames: Those with labels. A DeepLabCut table gives one for each row, even if that is blank.
        mirror_pairs: The joints that the file says swap in a mirror.
        left_out: Points that belong to no animal, such as an arena's corners.
        is_joined: Whether all the points of a frame are given as one animal.
    """

    format: str
    joints: Sequence[str]
    limbs: Sequence[tuple[int, int]]
    frames: Sequence[PoseFrame]
    mirror_pairs: Sequence[tuple[str, str]] = ()
    left_out: Sequence[str] = ()
    is_joined: bool = False


def usable_points(points: np.ndarray) -> np.ndarray:
    """Return points of shape (..., 2), with NaN for those that lack a coordinate or are absurdly far away."""
    return np.where((np.abs(points) < _MAX_COORDINATE).all(-1, keepdims=True), points, np.nan)


def has_points(animal: Animal) -> bool:
    return not np.isnan(animal.points).all()
