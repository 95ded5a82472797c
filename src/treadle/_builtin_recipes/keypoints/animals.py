"""The figures in SLEAP's and DeepLabCut's labels."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from treadle.vision.poses import Animal, animal_boxes, read_poses

from .figure import Figure, KeypointLabels
from .settings import KeypointsSettings


def read_animals(path: Path, root: Path, settings: KeypointsSettings) -> list[KeypointLabels]:
    """Return a figure for each animal, or for each whole frame if its points are joined. None has a box yet."""
    poses = read_poses(path, root, predictions=settings.use_predictions, join=settings.identity)
    blank = [Animal(np.full((len(poses.joints), 2), np.nan))] if poses.is_joined else []
    figures = []
    for frame in poses.frames:
        for number, animal in enumerate(frame.animals or blank, 1):
            figure = Figure(frame.name, frame.image, animal.points, stated_size=frame.size, group=frame.video)
            figures.append(figure if poses.is_joined else replace(figure, individual=number, frame_kind="labelled"))
    if poses.format == "sleap" and not figures:
        return []
    labels = KeypointLabels(poses.joints, poses.limbs, figures, poses.format)
    return [labels._replace(left_out=poses.left_out, mirror_pairs=poses.mirror_pairs)]


def with_animal_boxes(figures: Sequence[Figure], box_size: float | None) -> list[Figure]:
    """Return one file's labelled animals, each in the box that `detect` learns for it."""
    labelled = [figure for figure in figures if figure.labelled.any()]
    boxes = animal_boxes([figure.points for figure in labelled], box_size).tolist()
    return [
        replace(figure, box=(left, top, right - left, bottom - top), is_box_from_points=True)
        for figure, (left, top, right, bottom) in zip(labelled, boxes, strict=True)
    ]
