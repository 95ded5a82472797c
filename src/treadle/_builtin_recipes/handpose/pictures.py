"""The pictures of `handpose`: skeletons drawn on depth crops, and the curve of the success rate."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
from PIL import Image
from torch import Tensor

from treadle.vision import drawing
from treadle.vision.drawing import Charts

from .dataset import Crops
from .scores import THRESHOLDS_MM
from .skeletons import bones

CELL_SIDE = 224


def shade_depth(depth: np.ndarray) -> np.ndarray:
    """Return a grey RGB picture of depth from -1, which is bright, to 1, which is the dark background."""
    return np.where(depth < 1, 150 - 105 * depth, 20).astype(np.uint8)[..., None].repeat(3, 2)


def draw_hand(depth: np.ndarray, joints: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """Return a picture of a depth crop with a skeleton, whose joints are in the crop's pixels."""
    picture = cv2.resize(shade_depth(depth), (CELL_SIDE, CELL_SIDE), interpolation=cv2.INTER_NEAREST_EXACT)
    points = (joints[:, :2] + 0.5) * CELL_SIDE / len(depth) - 0.5
    drawing.draw_pose(picture, points, bones(names), drawing.distinct_colours(len(names)))
    return picture


def draw_predictions(crops: Crops, predictions: Tensor, names: Sequence[str]) -> list[np.ndarray]:
    """Return a picture of each crop with its predicted joints."""
    return [draw_hand(crops[index].depth.numpy(), joints.numpy(), names) for index, joints in enumerate(predictions)]


def success_curve(scores: Mapping[str, float], prefix: str) -> Image.Image:
    """Plot the success rate over the thresholds, from the scores whose names start with `prefix`."""
    charts = Charts(1)
    with charts.next("Success", "the worst joint's error, mm", "share of the frames") as axes:
        axes.plot(THRESHOLDS_MM, [scores[f"{prefix}success/{threshold}mm"] for threshold in THRESHOLDS_MM], ".-")
        axes.set(ylim=(-0.02, 1.02))
    return charts.picture()
