"""What files of labels leave unsaid: how they mark a missing joint, and how they measure points and boxes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from treadle.errors import DataError
from treadle.recipes.tables import Coordinates
from treadle.vision.decoding import upright_size

from .figure import Figure, box_of
from .settings import KeypointsSettings

_LARGEST_SHARE = 1.5
"""A point may lie somewhat outside its image."""
_LEAST_BOXES = 5
_BOX_LAYOUTS = {"xyxy": "left, top, right and bottom", "cxcywh": "a centre, a width and a height"}


def apply_conventions(
    path: Path, figures: Sequence[Figure], joints: Sequence[str], settings: KeypointsSettings
) -> list[Figure]:
    """Return one file's figures with their points and boxes in pixels, and NaN for the joints that are missing."""
    figures = list(figures)
    if figures and settings.markers != "points":
        figures = _without_markers(path, figures, joints, refuse_doubtful=settings.markers == "auto")
    if figures and settings.coordinates != "pixels" and (settings.coordinates == "shares" or _are_normalised(figures)):
        _refuse_pixels(path, figures)
        figures = _in_pixels(figures)
    if settings.box_layout == "auto":
        _refuse_other_boxes(path, figures)
    elif settings.box_layout != "xywh":
        figures = [_with_box_from(path, figure, settings.box_layout) for figure in figures]
    return figures


def _without_markers(
    path: Path, figures: Sequence[Figure], joints: Sequence[str], *, refuse_doubtful: bool
) -> list[Figure]:
    """Make joints at 0, 0 and the like unlabelled.

    One that its file flags as visible may really be in the corner, as a page's own corner often is.
    """
    marked = Coordinates.is_marker(np.array([figure.points for figure in figures]))
    if refuse_doubtful:
        doubtful = np.zeros_like(marked)
        for index in np.flatnonzero(marked.any(1)).tolist():
            doubtful[index] = marked[index] & np.array(figures[index].visible or False)
        at_origin = doubtful & np.array([figure.points[:, 0] == 0 for figure in figures])
        if at_origin.sum() > 1:
            first, joint = np.argwhere(at_origin)[0]
            raise DataError(
                f"{path}: {at_origin.sum():,} joints are at 0, 0 but flagged as visible, such as {joints[joint]} in "
                f"{figures[first].name}. Pass markers=unlabelled if they are missing, or markers=points if they are "
                "really in the corner."
            )
        marked &= ~at_origin
    return [
        replace(figure, points=np.where(missing[:, None], np.nan, figure.points)) if missing.any() else figure
        for figure, missing in zip(figures, marked, strict=True)
    ]


def _are_normalised(figures: Sequence[Figure]) -> bool:
    """Return whether the points are shares of the image's size. No set of figures lies within the first pixel."""
    values = np.concatenate([figure.points[figure.labelled] for figure in figures])
    return bool(values.size and np.abs(values).max() <= _LARGEST_SHARE and (values % 1).any())


def _refuse_pixels(path: Path, figures: Sequence[Figure]) -> None:
    """Raise if the points are pixels after all. A run keeps `coordinates=shares` for other files too."""
    values = np.concatenate([figure.points[figure.labelled] for figure in figures])
    if values.size and np.median(values) > _LARGEST_SHARE:
        raise DataError(f"{path}: coordinates=shares, but most of its points are over 1. Pass coordinates=auto.")


def _in_pixels(figures: Sequence[Figure]) -> list[Figure]:
    """Scale normalised points, boxes and areas by their images' sizes."""
    size_of = cache(upright_size)
    scaled = []
    for figure in figures:
        try:
            size = np.array(figure.stated_size or size_of(figure.image))
        except DataError:  # it is named when the images are opened
            scaled.append(figure)
            continue
        box = figure.box
        if box and max(box) <= _LARGEST_SHARE:
            box = box_of(*(box * np.tile(size, 2)))
        area = figure.area
        if area and area <= 1:
            area *= float(size.prod())
        scaled.append(replace(figure, points=figure.points * size, box=box, area=area))
    return scaled


def _as_xywh(boxes: np.ndarray, box_layout: str) -> np.ndarray:
    """Convert boxes, (..., 4), from `xyxy` or `cxcywh` to left, top, width and height."""
    if box_layout == "xyxy":
        corner = boxes[..., :2]
        size = boxes[..., 2:] - corner
    else:
        size = boxes[..., 2:]
        corner = boxes[..., :2] - size / 2
    return np.concatenate([corner, size], -1)


def _with_box_from(path: Path, figure: Figure, box_layout: str) -> Figure:
    if figure.box is None or figure.image_id is None:  # only COCO's boxes are written in several ways
        return figure
    box = _as_xywh(np.array(figure.box), box_layout)
    if (box[2:] < 0).any():
        raise DataError(
            f"{path}: with box_layout={box_layout}, a box in {figure.name} ends before it begins. If this file has "
            "COCO's left, top, width and height, pass box_layout=xywh."
        )
    return replace(figure, box=box_of(*box))


def _refuse_other_boxes(path: Path, figures: Sequence[Figure]) -> None:
    """Refuse boxes that fit their points badly as COCO defines them, and well when read in another way."""
    boxed = [figure for figure in figures if figure.box and figure.image_id is not None and figure.labelled.any()]
    if len(boxed) < _LEAST_BOXES:
        return
    boxes = np.array([figure.box for figure in boxed])
    points = np.array([figure.points for figure in boxed])
    low = np.nanmin(points, 1)
    high = np.nanmax(points, 1)

    def off_centre(boxes: np.ndarray) -> float:
        distances = np.linalg.norm(boxes[:, :2] + boxes[:, 2:] / 2 - (low + high) / 2, axis=1)
        return float(np.median(distances / boxes[:, 2:].max(1)))

    for box_layout, meaning in _BOX_LAYOUTS.items():
        converted = _as_xywh(boxes, box_layout)
        if (converted[:, 2:] <= 0).any():
            continue
        margin = 0.1 * converted[:, 2:] + 1
        corner = converted[:, :2]
        holds_points = ((low >= corner - margin) & (high <= corner + converted[:, 2:] + margin)).all(1)
        starts_in_image = (corner >= -margin).all(1)
        if (holds_points & starts_in_image).mean() >= 0.9 and off_centre(boxes) > max(0.1, 2 * off_centre(converted)):
            raise DataError(
                f"{path}: its boxes fit their joints as {meaning}, but COCO's are left, top, width and height. "
                f"Pass box_layout={box_layout}, or box_layout=xywh to take them as COCO's."
            )
