"""Image augmentation as two matrices: one affine warp for crop, scale, rotation and flip, and one for colour jitter.

A view is the 2x3 matrix from the pixels of a crop to those of its image, with pixel centres at whole numbers. The same
view moves the image, its mask and its points. Pairs are x, y. Images have the shape (height, width, bands).
"""

import math

import cv2
import numpy as np

from treadle._vision.resizing import OPENCV_MAX_BANDS

Size = tuple[int, int]
"""Width and height."""

FILL_GREY = 114
"""The usual `fill` of what lies beyond an image. It is close to the mean of photos."""

_LUMA = np.array([0.299, 0.587, 0.114])
_WIDEST_VIEW = 1.1
_MAX_SOURCE_SIDE = 16384  # OpenCV addresses pixels in 16 bits


def view(
    centre: tuple[float, float], extent: tuple[float, float], size: Size, degrees: float = 0, flip: bool = False
) -> np.ndarray:
    """Return the view of a box.

    Args:
        centre: The box's centre in the image, where pixel `i` spans `i` to `i + 1`.
        extent: The box's width and height in the image.
        size: The crop's size.
        degrees: The box's rotation.
        flip: Whether the crop is mirrored left to right.
    """
    cos = math.cos(math.radians(degrees))
    sin = math.sin(math.radians(degrees))
    x_step = extent[0] / size[0]
    y_step = extent[1] / size[1]
    linear = np.array([[cos, -sin], [sin, cos]]) * (-x_step if flip else x_step, y_step)
    offset = np.subtract(centre, 0.5) - linear @ (np.subtract(size, 1) / 2)
    return np.column_stack([linear, offset])


def whole_view(image: np.ndarray, size: Size) -> np.ndarray:
    """Return the view of a whole image.

    Args:
        image: Only its shape is used.
        size: The crop's size, to which the image is squeezed.
    """
    height, width = image.shape[:2]
    return view((width / 2, height / 2), (width, height), size)


def random_whole_view(
    image: np.ndarray, size: Size, rng: np.random.Generator, *, least_area: float, degrees: float, flip: bool
) -> np.ndarray:
    """Return the view of a random box of about the image's own shape, up to a little larger than the image.

    Args:
        image: Only its shape is used.
        size: The crop's size.
        rng: The source of the random numbers.
        least_area: The box's least area, as a share of the image's. A box that is larger than the image holds all of
            it, so with 1 nothing is cut off.
        degrees: The greatest rotation, either way.
        flip: Whether half of the views are mirrored.
    """
    image_size = np.array(image.shape[1::-1], float)
    width_draw, height_draw, x_draw, y_draw, angle_draw, flip_draw = rng.random(6)
    least_side = math.sqrt(least_area)
    extent = image_size * (least_side + (_WIDEST_VIEW - least_side) * np.array([width_draw, height_draw]))
    centre = extent / 2 + (x_draw, y_draw) * (image_size - extent)
    box = view(tuple(centre), tuple(extent), size)
    # It is rotated among the crop's own pixels, where a long image is already squeezed.
    rotation = view((size[0] / 2, size[1] / 2), size, size, degrees * (2 * angle_draw - 1), flip and flip_draw < 0.5)
    return box @ np.vstack([rotation, (0, 0, 1)])


def crop_size(longer: int, aspect: float, multiple: int) -> list[int]:
    """Return the width and the height of a crop of about a given shape.

    Args:
        longer: Its longer side.
        aspect: The width over the height.
        multiple: What the shorter side must be a multiple of.
    """
    multiples = max(1, round(longer * min(aspect, 1 / aspect) / multiple))
    shorter = min(longer, multiples * multiple)
    return [longer, shorter] if aspect > 1 else [shorter, longer]


def onto_resized(matrix: np.ndarray, before: Size, after: Size) -> np.ndarray:
    """Return the same view, of a copy of the image that was resized.

    Args:
        matrix: A view of the image.
        before: The image's size.
        after: The copy's size.
    """
    scale = np.divide(after, before)[:, None]
    return matrix * scale + (scale - 1) / 2 * (0, 0, 1)


def warp(image: np.ndarray, matrix: np.ndarray, size: Size, fill: int | None = None) -> np.ndarray:
    """Return the crop that a view shows, interpolated bilinearly.

    Args:
        image: It may have any number of bands.
        matrix: The view.
        size: The crop's size.
        fill: The grey that lies beyond the image. By default its edge repeats.
    """
    if image.shape[2] > OPENCV_MAX_BANDS:
        firsts = range(0, image.shape[2], OPENCV_MAX_BANDS)
        return np.dstack([warp(image[..., first : first + OPENCV_MAX_BANDS], matrix, size, fill) for first in firsts])
    return _warp_affine(image, matrix, size, cv2.INTER_LINEAR, fill).reshape(size[1], size[0], -1)


def warp_mask(mask: np.ndarray, matrix: np.ndarray, size: Size, fill: int) -> np.ndarray:
    """Return the crop of a mask that a view shows. Each pixel takes the nearest value, so none is blended.

    Args:
        mask: Of shape (height, width).
        matrix: The view.
        size: The crop's size.
        fill: The value that lies beyond the mask.
    """
    return _warp_affine(mask, matrix, size, cv2.INTER_NEAREST, fill)


def warp_points(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return points in the pixels of a crop.

    Args:
        points: Of shape (..., 2), in the pixels of the image.
        matrix: The crop's view.
    """
    return (points - matrix[:, 2]) @ np.linalg.inv(matrix[:, :2]).T


def jitter_colour(image: np.ndarray, rng: np.random.Generator, strength: float) -> np.ndarray:
    """Return an image with its brightness, contrast and saturation scaled at random.

    Args:
        image: uint8. Only one of three bands has a saturation.
        rng: The source of the random numbers.
        strength: Each factor lies within this of 1.
    """
    brightness, contrast, saturation = rng.uniform(1 - strength, 1 + strength, 3)
    if image.shape[2] != 3:
        levels = brightness * (contrast * np.arange(256) + (1 - contrast) * image.mean())
        return levels.round().clip(0, 255).astype(np.uint8)[image]
    linear = brightness * contrast * (saturation * np.eye(3) + (1 - saturation) * _LUMA)
    grey = brightness * (1 - contrast) * (_LUMA @ cv2.mean(image)[:3])
    return cv2.transform(image, np.column_stack([linear, np.full(3, grey)]))


def _warp_affine(source: np.ndarray, matrix: np.ndarray, size: Size, method: int, fill: int | None) -> np.ndarray:
    # OpenCV would copy all of a source that is not contiguous.
    if max(source.shape[:2]) > _MAX_SOURCE_SIDE or not source.flags.c_contiguous:
        source, matrix = _part_in_view(source, matrix, size)
    border = cv2.BORDER_REPLICATE if fill is None else cv2.BORDER_CONSTANT
    flags = method | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(source, matrix, size, flags=flags, borderMode=border, borderValue=[fill or 0] * 4)


def _part_in_view(source: np.ndarray, matrix: np.ndarray, size: Size) -> tuple[np.ndarray, np.ndarray]:
    """Return the rectangle of an image that a view reads, and the same view of that rectangle."""
    width, height = size
    corners = matrix @ np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])
    last_pixel = np.subtract(source.shape[1::-1], 1)
    low = (corners.min(1) - 2).astype(int).clip(0, last_pixel)
    high = (corners.max(1) + 2).astype(int).clip(0, last_pixel)
    return source[low[1] : high[1] + 1, low[0] : high[0] + 1], matrix - low[:, None] * (0, 0, 1)
