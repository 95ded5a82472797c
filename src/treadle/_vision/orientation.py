"""EXIF and TIFF orientation: turning stored pixels upright."""

import numpy as np

ORIENTATION_TAG = 0x0112
UPRIGHT = 1

_TRANSPOSED = (5, 6, 7, 8)
_ROWS_REVERSED = (3, 4, 7, 8)
_COLUMNS_REVERSED = (2, 3, 6, 7)


def oriented_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    """Return the upright size for a stored one, or the stored size for an upright one."""
    return (size[1], size[0]) if orientation in _TRANSPOSED else size


def turned_upright(values: np.ndarray, orientation: int) -> np.ndarray:
    """Return stored values of shape (height, width, bands), upright and contiguous."""
    if orientation in _TRANSPOSED:
        values = values.swapaxes(0, 1)
    if orientation in _ROWS_REVERSED:
        values = values[::-1]
    if orientation in _COLUMNS_REVERSED:
        values = values[:, ::-1]
    return np.ascontiguousarray(values)
