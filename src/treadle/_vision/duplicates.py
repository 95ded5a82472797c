"""Finding the same picture twice, also after it was resized or saved anew."""

from collections.abc import Sequence

import cv2
import numpy as np

from treadle._vision.bands import resized, visible

_GRID, _TOLERANCE = 16, 3


def thumbnail(image: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(visible(resized(image, (_GRID, _GRID))), cv2.COLOR_RGB2GRAY).ravel()


def lookalikes(thumbnails: Sequence[np.ndarray], among: Sequence[np.ndarray]) -> dict[int, int]:
    """For each of `thumbnails` that has one, the place of one `among` the others that differs in no cell."""
    from scipy.spatial import KDTree

    if not thumbnails or not among:
        return {}
    distances, places = KDTree(np.array(among)).query(thumbnails, p=np.inf, distance_upper_bound=_TOLERANCE + 0.5)
    return {n: int(places[n]) for n, own in enumerate(thumbnails) if distances[n] < np.inf and np.ptp(own) > 8}
