"""Resizing images of any number of bands. A size is (width, height)."""

from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

OPENCV_MAX_BANDS = 4


def scaled_size(size: Sequence[int], scale: float) -> tuple[int, int]:
    """Return a size times `scale`, with at least one pixel each way."""
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def with_shorter_side(size: Sequence[int], side: int | None) -> tuple[int, int]:
    """Return a size, shrunk in proportion if its shorter side is over `side`."""
    scale = min(side / min(size), 1) if side else 1
    return round(size[0] * scale), round(size[1] * scale)


def resized(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return an image at another size: averaged over areas if that is narrower, and else interpolated.

    Args:
        image: Of shape (height, width, bands). It is returned as it is if it has the size.
        size: The new width and height.
    """
    if size == image.shape[1::-1]:
        return image
    method = cv2.INTER_AREA if size[0] < image.shape[1] else cv2.INTER_LINEAR
    parts = [
        cv2.resize(image[..., first : first + OPENCV_MAX_BANDS], size, interpolation=method)
        for first in range(0, image.shape[2], OPENCV_MAX_BANDS)
    ]
    return parts[0] if len(parts) == 1 else np.dstack(parts)


def shrunk(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return uint8 pixels of shape (height, width, bands) at a smaller size, by a bilinear filter."""
    height, width, num_bands = pixels.shape
    if (width, height) == size:
        return pixels
    if num_bands != 3:
        return np.dstack([_shrunk_by_pillow(pixels[..., band], size) for band in range(num_bands)])
    if width >= 2 * size[0] or height >= 2 * size[1]:  # from a halving on, OpenCV's quick filter would skip pixels
        return _shrunk_by_pillow(pixels, size)
    return cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)


def _shrunk_by_pillow(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR))
