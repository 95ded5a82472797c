"""Augmentation as two matrices: one warp for crop, scale, rotation and flip, and one for colour."""

import math

import cv2
import numpy as np

cv2.setNumThreads(0)  # the loader's workers are the parallelism, and OpenCV's own pool does not survive a fork

_LUMA = np.array([0.299, 0.587, 0.114])


def view(
    centre: tuple[float, float], extent: tuple[float, float], size: int, degrees: float = 0, flip: bool = False
) -> np.ndarray:
    """The 2x3 matrix from a `size` square to a box of the image. Pixel `i` spans `i` to `i + 1`; pairs are x, y."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    linear = np.array([[cos, -sin], [sin, cos]]) * (extent[0] / size * (-1 if flip else 1), extent[1] / size)
    return np.column_stack([linear, np.subtract(centre, 0.5) - linear @ np.full(2, (size - 1) / 2)])


def centre_view(image: np.ndarray, size: int, area: float) -> np.ndarray:
    """The middle square, of `area` times the largest that fits."""
    height, width = image.shape[:2]
    side = min(height, width) * math.sqrt(area)
    return view((width / 2, height / 2), (side, side), size)


def random_view(
    image: np.ndarray, size: int, rng: np.random.Generator, *, least_area: float, degrees: float, flip: bool
) -> np.ndarray:
    """A box anywhere in the image, from `least_area` times the largest square that fits up to all of it."""
    height, width = image.shape[:2]
    area, stretch, x, y, turn, coin = rng.random(6)
    side = min(height, width) * math.sqrt(least_area + (1 - least_area) * area)
    aspect = (1 + (1 - least_area) / 4) ** (2 * stretch - 1)
    across, down = min(side * aspect, width), min(side / aspect, height)
    centre = (across / 2 + x * (width - across), down / 2 + y * (height - down))
    return view(centre, (across, down), size, degrees * (2 * turn - 1), flip and coin < 0.5)


def warp(image: np.ndarray, matrix: np.ndarray, size: int) -> np.ndarray:
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, matrix, (size, size), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def jitter_colour(image: np.ndarray, rng: np.random.Generator, strength: float) -> np.ndarray:
    """Scale brightness, contrast and saturation, each by up to `strength` either way."""
    brightness, contrast, saturation = rng.uniform(1 - strength, 1 + strength, 3)
    linear = brightness * contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA)
    grey = brightness * (1 - contrast) * (_LUMA @ cv2.mean(image)[:3])
    return cv2.transform(image, np.column_stack([linear, np.full(3, grey)]))
