"""A sample of `segment`: an image with its mask."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from treadle.vision import Sample

from .drawn_masks import DrawnMask


@dataclass(frozen=True)
class Pair(Sample):
    """An image with its mask, or a part of both."""

    mask: Path = field(compare=False)
    """The file of the mask, or of the shapes that are `drawn`."""
    columns: tuple[float, float] = (0.0, 1.0)
    """Its left and right edges, as shares of the image's width: a lone tile is cut into its splits."""
    rows: tuple[float, float] = (0.0, 1.0)
    """Its top and bottom edges, as shares of the image's height."""
    margins: tuple[int, int, int, int] | None = None
    """The pixels on its left, top, right and bottom whose shapes are scored in other samples."""
    aim: tuple[float, float] | None = None
    """A labelled point that its one crop must hold, as shares of the width and the height."""
    drawn: DrawnMask | None = field(default=None, compare=False, repr=False)

    def fingerprint_fields(self) -> tuple[object, ...]:
        if self.drawn:
            return self.name, self.columns, self.rows, self.aim, self.drawn.digest
        mask_bytes = None
        with suppress(OSError, ValueError):  # one that is missing is reported when it is opened
            mask_bytes = self.mask.stat().st_size
        return self.name, self.columns, mask_bytes

    def cut(self, pixels: np.ndarray) -> np.ndarray:
        """Return this sample's part of the whole image or mask, at any scale."""
        left, right = (round(share * pixels.shape[1]) for share in self.columns)
        top, bottom = (round(share * pixels.shape[0]) for share in self.rows)
        return pixels[min(top, bottom - 1) : bottom, min(left, right - 1) : right]
