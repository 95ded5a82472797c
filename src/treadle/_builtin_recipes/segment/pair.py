"""A sample of `segment`: an image with its mask."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from treadle.vision import Sample


@dataclass(frozen=True)
class Pair(Sample):
    """An image with its mask, or a vertical strip of both."""

    mask: Path = field(compare=False)
    columns: tuple[float, float] = (0.0, 1.0)
    """Its left and right edges, as shares of the image's width: a lone tile is cut into its splits."""

    def fingerprint_fields(self) -> tuple[object, ...]:
        mask_bytes = None
        with suppress(OSError, ValueError):  # one that is missing is reported when it is opened
            mask_bytes = self.mask.stat().st_size
        return self.name, self.columns, mask_bytes

    def cut(self, pixels: np.ndarray) -> np.ndarray:
        """Return this sample's columns of the whole image or mask, at any scale."""
        left, right = (round(share * pixels.shape[1]) for share in self.columns)
        return pixels[:, min(left, right - 1) : right]
