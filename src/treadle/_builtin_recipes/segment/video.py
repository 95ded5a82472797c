"""`segment` on a video: each class's share of each frame, and the masks in one archive."""

import tarfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from treadle.vision import Sample
from treadle.vision.framing import check_framing
from treadle.vision.video import Frame, VideoPredictor

from . import pictures, predicted_masks
from .dataset import PairReader
from .unlabelled import Unlabelled

if TYPE_CHECKING:
    from .recipe import Segment  # noqa: F401


class SegmentVideo(VideoPredictor["Segment"]):
    """A frame's prediction is its classes, of shape (height, width). An hour's masks would be 100,000 loose files."""

    FILE = "masks.tar"
    FILE_END = bytes(2 * tarfile.BLOCKSIZE)

    def dataset(self, frames: Sequence[Path]) -> Unlabelled:
        samples = [Sample(str(frame), frame) for frame in frames]
        check_framing(samples, self.recipe.facts, self.recipe.settings)
        return Unlabelled(samples, PairReader(self.recipe.cache, self.recipe.facts, self.recipe.settings))

    def columns(self) -> list[str]:
        return self.recipe.facts["classes"]

    def rows(self, prediction: Tensor) -> list[list[float]]:
        pixels = predicted_masks.pixel_counts(prediction.numpy(), len(self.columns()))
        return [(pixels / max(pixels.sum(), 1)).round(6).tolist()]

    def file_entry(self, frame: Frame, prediction: Tensor) -> bytes:
        suffix = ".tif" if self.recipe.facts["suffix"] == ".tif" else ".png"
        mask = predicted_masks.encode_mask(prediction.numpy(), self.recipe.facts, suffix)
        member = tarfile.TarInfo(f"{frame.index:06d}{suffix}")
        member.size = len(mask)
        return member.tobuf() + mask + bytes(-len(mask) % tarfile.BLOCKSIZE)

    def draw(self, picture: np.ndarray, scale: float, prediction: Tensor) -> np.ndarray:
        return pictures.overlay(picture, prediction.numpy(), list(self.recipe.legend_colours().values()))
