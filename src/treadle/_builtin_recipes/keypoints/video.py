"""`keypoints` on a video: one pose in each frame, in a tidy table and in DeepLabCut's."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from treadle.recipes.outputs import csv_lines
from treadle.vision import drawing
from treadle.vision.video import Frame, VideoPredictor

from .dataset import Crops
from .figure import Box, Figure
from .outputs import deeplabcut_header
from .pictures import MIN_PEAK

if TYPE_CHECKING:
    from .recipe import Keypoints  # noqa: F401


class KeypointsVideo(VideoPredictor["Keypoints"]):
    """A prediction has the shape (joints, 3): x and y in the frame's pixels, and the peak."""

    FILE = "deeplabcut.csv"

    def dataset(self, frames: Sequence[Path]) -> Crops:
        return self._crops(frames, [None] * len(frames))

    def box_dataset(self, frames: Sequence[Path], boxes: Sequence[tuple[float, float, float, float]]) -> Crops:
        sized = [(left, top, max(right - left, 1), max(bottom - top, 1)) for left, top, right, bottom in boxes]
        return self._crops(frames, sized)

    def prepare(self, predict: Callable[[Crops], Tensor]) -> None:
        if self.recipe.facts["several_in_an_image"]:
            self.recipe.say(
                "This run learnt from images with several figures, and finds only one in each frame. "
                "`treadle track` gives the pose of each."
            )

    def columns(self) -> list[str]:
        return [f"{joint}_{value}" for joint in self.recipe.facts["joints"] for value in ("x", "y", "likelihood")]

    def rows(self, prediction: Tensor) -> list[list[float]]:
        pose = prediction.double().numpy().round(4)
        pose[:, 2] = pose[:, 2].clip(0, 1)
        return [pose.ravel().tolist()]

    def file_start(self, num_frames: int, num_bytes: int) -> bytes:
        return csv_lines(deeplabcut_header(self.recipe.facts["joints"]))

    def file_entry(self, frame: Frame, prediction: Tensor) -> bytes:
        return csv_lines([frame.index, *row] for row in self.rows(prediction))

    def draw(self, picture: np.ndarray, scale: float, prediction: Tensor) -> np.ndarray:
        pose = prediction.double().numpy()
        points = np.where(pose[:, 2:] >= MIN_PEAK, (pose[:, :2] + 0.5) * scale - 0.5, np.nan)
        drawing.draw_pose(picture, points, self.recipe.facts["limbs"], list(self.recipe.legend_colours().values()))
        return picture

    def _crops(self, frames: Sequence[Path], boxes: Sequence[Box | None]) -> Crops:
        no_points = np.full((len(self.recipe.facts["joints"]), 2), np.nan)
        figures = [Figure(str(frame), frame, no_points, box) for frame, box in zip(frames, boxes, strict=True)]
        return self.recipe.make_dataset(figures, augment=False)
