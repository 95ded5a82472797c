"""`detect` on a video: a row for each object in each frame, and a table of each frame's counts."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from treadle.recipes.outputs import csv_lines
from treadle.vision import SampleDataset
from treadle.vision.video import Frame, VideoPredictor

from .pictures import draw_boxes
from .scene import Scene
from .tensors import CLASS, CONFIDENCE

if TYPE_CHECKING:
    from .recipe import Detect


class DetectVideo(VideoPredictor["Detect"]):
    """A frame's prediction is its detections. Those under the confidence threshold are neither written nor drawn."""

    FILE = "counts.csv"

    def __init__(self, recipe: "Detect") -> None:
        super().__init__(recipe)
        self._threshold = recipe.confidence_threshold()

    def dataset(self, frames: Sequence[Path]) -> SampleDataset[Scene]:
        return self.recipe.make_dataset([Scene(str(frame), frame) for frame in frames], augment=False)

    def columns(self) -> Sequence[str]:
        return "class", "class_id", "confidence", "xmin", "ymin", "xmax", "ymax"

    def rows(self, prediction: Tensor) -> list[Sequence[object]]:
        classes = self.recipe.facts["classes"]
        class_ids = self.recipe.facts["class_ids"]
        return [
            (classes[int(label)], class_ids[int(label)], round(confidence, 4), *(round(edge, 2) for edge in bounds))
            for *bounds, label, confidence in self._confident(prediction).tolist()
        ]

    def file_start(self, num_frames: int, num_bytes: int) -> bytes:
        return csv_lines([("frame", "seconds", "total", *self.recipe.facts["classes"])])

    def file_entry(self, frame: Frame, prediction: Tensor) -> bytes:
        labels = self._confident(prediction)[:, CLASS].long()
        counts = labels.bincount(minlength=len(self.recipe.facts["classes"])).tolist()
        return csv_lines([(frame.index, round(frame.seconds, 6), len(labels), *counts)])

    def draw(self, picture: np.ndarray, scale: float, prediction: Tensor) -> np.ndarray:
        shown = self._confident(prediction)
        shown[:, :4] *= scale
        return draw_boxes(picture, shown, self.recipe.facts)

    def caption(self, prediction: Tensor) -> str:
        return f"{len(self._confident(prediction))} found"

    def _confident(self, detections: Tensor) -> Tensor:
        """Return a copy of those that reach the threshold."""
        return detections[detections[:, CONFIDENCE] >= self._threshold]
