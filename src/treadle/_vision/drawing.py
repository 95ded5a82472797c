"""Drawing labels on their images: colours and skeletons. A picture is uint8 RGB."""

import colorsys
from collections.abc import Sequence

import cv2
import numpy as np

from treadle._vision.decoding import first_three_bands
from treadle._vision.resizing import resized, scaled_size
from treadle._vision.sheet import Colour

_SUBPIXEL_BITS = 4  # OpenCV draws at sixteenths of a pixel
_GOLDEN_ANGLE = 0.381966  # in turns
_SATURATIONS_AND_VALUES = ((0.85, 1.0), (0.55, 0.95), (0.95, 0.7))
_BLACK = (0, 0, 0)
_WHITE = (255, 255, 255)


def distinct_colours(count: int) -> list[Colour]:
    """Return colours whose hues are each a golden angle from the last, so that neighbours differ most.

    Args:
        count: How many.
    """
    colours = []
    for index in range(count):
        saturation, value = _SATURATIONS_AND_VALUES[index // 5 % 3]
        red, green, blue = colorsys.hsv_to_rgb(index * _GOLDEN_ANGLE % 1, saturation, value)
        colours.append((round(red * 255), round(green * 255), round(blue * 255)))
    return colours


def as_picture(image: np.ndarray, side: int) -> np.ndarray:
    """Return a copy of an image as a picture to draw on.

    Args:
        image: uint8 of shape (height, width, bands).
        side: The picture's longer side.
    """
    size = scaled_size(image.shape[1::-1], side / max(image.shape[:2]))
    return first_three_bands(resized(image, size))


def draw_pose(
    picture: np.ndarray, points: np.ndarray, limbs: Sequence[Sequence[int]], colours: Sequence[Colour]
) -> None:
    """Draw a skeleton.

    Args:
        picture: It is drawn on in place.
        points: Of shape (joints, 2), in the picture's pixels. A joint with NaN is not drawn.
        limbs: The pairs of joints to connect.
        colours: One for each joint.
    """
    is_shown = np.isfinite(points).all(1)
    centres = (np.nan_to_num(points).clip(-1e5, 1e5) * 2**_SUBPIXEL_BITS).round().astype(int).tolist()
    radius = max(3, round(max(picture.shape[:2]) / 140))
    for start, end in limbs:
        if is_shown[start] and is_shown[end]:
            for colour, width in ((_BLACK, radius), (_WHITE, radius // 2)):
                cv2.line(picture, centres[start], centres[end], colour, width, cv2.LINE_AA, _SUBPIXEL_BITS)
    for joint in np.flatnonzero(is_shown).tolist():
        for colour, size in ((_BLACK, radius + 1), (colours[joint], radius)):
            cv2.circle(picture, centres[joint], size << _SUBPIXEL_BITS, colour, cv2.FILLED, cv2.LINE_AA, _SUBPIXEL_BITS)
