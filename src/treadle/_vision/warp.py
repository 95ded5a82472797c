"""Augmentation as two matrices: one warp for crop, scale, rotation and flip, and one for colour.

A view is the 2x3 matrix from the pixels of a crop to those of its image, with pixel centres at whole numbers. The same
view moves the image, its mask and its points. Pairs are x, y.
"""

import math

import cv2
import numpy as np

Size = tuple[int, int]

_LUMA = np.array([0.299, 0.587, 0.114])
_WIDEST_VIEW = 1.1
_LONGEST = 16384  # OpenCV addresses pixels in 16 bits


def view(
    centre: tuple[float, float], extent: tuple[float, float], size: Size, degrees: float = 0, flip: bool = False
) -> np.ndarray:
    """The view of a box, in whose `centre` and `extent` pixel `i` spans `i` to `i + 1`."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    linear = np.array([[cos, -sin], [sin, cos]]) * (extent[0] / size[0] * (-1 if flip else 1), extent[1] / size[1])
    return np.column_stack([linear, np.subtract(centre, 0.5) - linear @ (np.subtract(size, 1) / 2)])


def centre_view(image: np.ndarray, size: int, area: float) -> np.ndarray:
    """The middle square, of `area` times the largest that fits."""
    height, width = image.shape[:2]
    side = min(height, width) * math.sqrt(area)
    return view((width / 2, height / 2), (side, side), (size, size))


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
    return view(centre, (across, down), (size, size), degrees * (2 * turn - 1), flip and coin < 0.5)


def whole_view(image: np.ndarray, size: Size) -> np.ndarray:
    height, width = image.shape[:2]
    return view((width / 2, height / 2), (width, height), size)


def random_whole_view(
    image: np.ndarray, size: Size, rng: np.random.Generator, *, least_area: float, degrees: float, flip: bool
) -> np.ndarray:
    """A box of about the image's own shape, from `least_area` times its area up to a little more than all of it.

    A box that is larger than the image holds all of it, so with a `least_area` of 1 nothing is cut off.
    """
    whole = np.array(image.shape[1::-1], float)
    across, down, x, y, turn, coin = rng.random(6)
    least = math.sqrt(least_area)
    extent = whole * (least + (_WIDEST_VIEW - least) * np.array([across, down]))
    centre = extent / 2 + (x, y) * (whole - extent)
    unturned = view(tuple(centre), tuple(extent), size)
    half = (size[0] / 2, size[1] / 2)  # turned among the view's own pixels, where a long image is already squeezed
    return unturned @ np.vstack([view(half, size, size, degrees * (2 * turn - 1), flip and coin < 0.5), (0, 0, 1)])


def onto_resized(matrix: np.ndarray, before: Size, after: Size) -> np.ndarray:
    """The same view, of a copy of the image that was resized."""
    scale = np.divide(after, before)[:, None]
    return matrix * scale + (scale - 1) / 2 * (0, 0, 1)


def warp(image: np.ndarray, matrix: np.ndarray, size: Size, fill: int | None = None) -> np.ndarray:
    """Beyond the image lies the grey `fill`, or else its edge repeats."""
    if image.shape[2] > 4:
        return np.dstack([warp(image[..., n : n + 4], matrix, size, fill) for n in range(0, image.shape[2], 4)])
    return _warp(image, matrix, size, cv2.INTER_LINEAR, fill).reshape(size[1], size[0], -1)


def warp_mask(mask: np.ndarray, matrix: np.ndarray, size: Size, fill: int) -> np.ndarray:
    return _warp(mask, matrix, size, cv2.INTER_NEAREST, fill)


def warp_points(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """From the image into the crop."""
    return (points - matrix[:, 2]) @ np.linalg.inv(matrix[:, :2]).T


def jitter_colour(image: np.ndarray, rng: np.random.Generator, strength: float) -> np.ndarray:
    """Scale brightness, contrast and saturation, each by up to `strength` either way. Only RGB has a saturation."""
    brightness, contrast, saturation = rng.uniform(1 - strength, 1 + strength, 3)
    if image.shape[2] != 3:
        levels = brightness * (contrast * np.arange(256) + (1 - contrast) * image.mean())
        return levels.round().clip(0, 255).astype(np.uint8)[image]
    linear = brightness * contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA)
    grey = brightness * (1 - contrast) * (_LUMA @ cv2.mean(image)[:3])
    return cv2.transform(image, np.column_stack([linear, np.full(3, grey)]))


def _warp(source: np.ndarray, matrix: np.ndarray, size: Size, method: int, fill: int | None) -> np.ndarray:
    if max(source.shape[:2]) > _LONGEST or not source.flags.c_contiguous:  # OpenCV would copy all of the latter
        corners = matrix @ np.array([[0, size[0]] * 2, [0, 0, size[1], size[1]], [1] * 4])
        last = np.subtract(source.shape[1::-1], 1)
        low, high = ((edge).astype(int).clip(0, last) for edge in (corners.min(1) - 2, corners.max(1) + 2))
        source, matrix = source[low[1] : high[1] + 1, low[0] : high[0] + 1], matrix - low[:, None] * (0, 0, 1)
    border = cv2.BORDER_REPLICATE if fill is None else cv2.BORDER_CONSTANT
    flags = method | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(source, matrix, size, flags=flags, borderMode=border, borderValue=[fill or 0] * 4)
