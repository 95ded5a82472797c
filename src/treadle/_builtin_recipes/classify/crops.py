"""The square crops of `framing=centre`, as views for `treadle.vision.warp`."""

import math

import numpy as np

from treadle.vision.warp import view


def centre_view(image: np.ndarray, size: int, area: float) -> np.ndarray:
    """Return the view of an image's middle square: a centre crop.

    Args:
        image: Only its shape is used.
        size: The crop's side.
        area: The square's area, as a share of the largest square that fits.
    """
    height, width = image.shape[:2]
    side = min(height, width) * math.sqrt(area)
    return view((width / 2, height / 2), (side, side), (size, size))


def random_view(
    image: np.ndarray, size: int, rng: np.random.Generator, *, least_area: float, degrees: float, flip: bool
) -> np.ndarray:
    """Return the view of a nearly square box anywhere in an image: a random resized crop.

    Args:
        image: Only its shape is used.
        size: The crop's side.
        rng: The source of the random numbers.
        least_area: The box's least area, as a share of the largest square that fits.
        degrees: The greatest rotation, either way.
        flip: Whether half of the views are mirrored.
    """
    height, width = image.shape[:2]
    area_draw, aspect_draw, x_draw, y_draw, angle_draw, flip_draw = rng.random(6)
    side = min(height, width) * math.sqrt(least_area + (1 - least_area) * area_draw)
    aspect = (1 + (1 - least_area) / 4) ** (2 * aspect_draw - 1)
    box_width = min(side * aspect, width)
    box_height = min(side / aspect, height)
    centre = (box_width / 2 + x_draw * (width - box_width), box_height / 2 + y_draw * (height - box_height))
    return view(centre, (box_width, box_height), (size, size), degrees * (2 * angle_draw - 1), flip and flip_draw < 0.5)
