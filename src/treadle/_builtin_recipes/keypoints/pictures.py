"""The pictures of `keypoints`: skeletons and heatmaps drawn on their crops."""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image
from torch import Tensor

from treadle.vision import drawing, warp
from treadle.vision.drawing import Colour, contact_sheet, shortened_name

from .dataset import Crop, Crops
from .facts import KeypointsFacts

_CELL_SIDE = 256
MIN_PEAK = 0.05


def joint_colours(facts: KeypointsFacts) -> dict[str, Colour]:
    """Return each joint's colour, by its name."""
    return dict(zip(facts["joints"], drawing.distinct_colours(len(facts["joints"])), strict=True))


def draw_labels(crop: Crop, facts: KeypointsFacts) -> np.ndarray:
    return _draw_skeleton(crop, crop.points.numpy(), facts)


def draw_prediction(crop: Crop, predicted: np.ndarray, facts: KeypointsFacts) -> np.ndarray:
    """Draw points in the image's pixels with their peaks, (joints, 3). A joint with hardly a peak is left out."""
    points = warp.warp_points(predicted[:, :2], crop.view.numpy())
    return _draw_skeleton(crop, np.where(predicted[:, 2:] >= MIN_PEAK, points, np.nan), facts)


def draw_preview(dataset: Crops, outputs: Sequence[Tensor], facts: KeypointsFacts) -> dict[str, Image.Image]:
    """Return a sheet with a column for each figure: its labels, and the points and heatmaps of `Objective.predict`."""
    predictions, heatmaps = outputs
    colours = joint_colours(facts)
    crops = [dataset[index] for index in range(len(dataset))]
    cells = [draw_labels(crop, facts) for crop in crops]
    for crop, predicted in zip(crops, predictions.numpy(), strict=True):
        cells.append(draw_prediction(crop, predicted, facts))
    for crop, maps in zip(crops, heatmaps.numpy(), strict=True):
        cells.append(
            _overlay_heatmaps(drawing.as_picture(crop.image.numpy(), _CELL_SIDE), maps, list(colours.values()))
        )
    captions = [shortened_name(figure.name, 26) for figure in dataset.samples]
    captions += ["predicted"] * len(crops) + ["heatmaps"] * len(crops)
    return {"keypoints": contact_sheet(cells, captions, side=_CELL_SIDE, columns=len(crops), key=colours)}


def _draw_skeleton(crop: Crop, points: np.ndarray, facts: KeypointsFacts) -> np.ndarray:
    picture = drawing.as_picture(crop.image.numpy(), _CELL_SIDE)
    points_in_picture = (points + 0.5) * _CELL_SIDE / max(crop.image.shape[:2]) - 0.5
    drawing.draw_pose(picture, points_in_picture, facts["limbs"], drawing.distinct_colours(len(facts["joints"])))
    return picture


def _overlay_heatmaps(picture: np.ndarray, heatmaps: np.ndarray, colours: Sequence[Colour]) -> np.ndarray:
    """Return a dimmed picture under its heatmaps.

    Args:
        picture: It is not changed.
        heatmaps: Of shape (joints, height, width), at any size, with peaks of 1.
        colours: One for each joint.
    """
    brightness = heatmaps.clip(0, 1)[..., None] ** 0.7
    light = (brightness * np.array(colours)[:, None, None]).max(0).astype(np.uint8)
    return cv2.addWeighted(picture, 0.3, cv2.resize(light, picture.shape[1::-1]), 1, 0)
