"""The box around an animal's points, which `detect` learns to find and `keypoints` crops by."""

from collections.abc import Sequence

import numpy as np

from treadle.errors import SettingError

_MARGIN = 0.1
_LEAST_SHARE_OF_TYPICAL = 0.25


def animal_boxes(points: Sequence[np.ndarray], box_size: float | None = None) -> np.ndarray:
    """Return a box around each animal's labelled points, as (animals, 4): left, top, right and bottom.

    The margin on every side is a tenth of the points' longer span, so points in a line get a box too.
    In a box, pixel `i` spans `i` to `i + 1`.

    Args:
        points: For each animal, an array of shape (joints, 2) with at least one point that is not NaN.
        box_size: The least width and height, in pixels. By default it is a quarter of these animals' median length.
            If each of them is a single point, a `SettingError` asks for it.
    """
    if not len(points):
        return np.zeros((0, 4))
    low = np.nanmin(points, 1)
    high = np.nanmax(points, 1)
    lengths = (high - low).max(1, keepdims=True)
    if box_size is None:
        if not lengths.any():
            raise SettingError(
                "Each animal is labelled with a single point, which does not tell its size. Give box_size, an "
                "animal's length in pixels, as in box_size=80. Give detect and keypoints the same."
            )
        box_size = _LEAST_SHARE_OF_TYPICAL * float(np.median(lengths[lengths > 0]))
    sizes = np.maximum(high - low + 2 * _MARGIN * lengths, box_size)
    centres = (low + high) / 2 + 0.5
    return np.hstack([centres - sizes / 2, centres + sizes / 2])
