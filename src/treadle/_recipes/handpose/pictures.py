"""Skeletons on depth crops, and the curve of successes."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np
from PIL import Image

from treadle._recipes.handpose.scores import LIMITS
from treadle._recipes.handpose.skeletons import bones
from treadle._vision import drawing
from treadle._vision.charts import Charts

SIDE = 224


def shaded(depth: np.ndarray) -> np.ndarray:
    """From -1, which is bright, to 1."""
    return np.where(depth < 1, 150 - 105 * depth, 20).astype(np.uint8)[..., None].repeat(3, 2)


def posed(depth: np.ndarray, joints: np.ndarray, names: Sequence[str]) -> np.ndarray:
    picture = cv2.resize(shaded(depth), (SIDE, SIDE), interpolation=cv2.INTER_NEAREST_EXACT)
    points = (joints[:, :2] + 0.5) * SIDE / len(depth) - 0.5
    drawing.draw_pose(picture, points, bones(names), drawing.distinct_colours(len(names)))
    return picture


def success_curve(scores: Mapping[str, float], prefix: str) -> Image.Image:
    charts = Charts(1)
    with charts.next("Success", "the worst joint's error, mm", "share of the frames") as axes:
        axes.plot(LIMITS, [scores[f"{prefix}success/{limit}mm"] for limit in LIMITS], ".-")
        axes.set(ylim=(-0.02, 1.02))
    return charts.picture()
