"""The area on the ground of a raster's pixels, in any coordinate system."""

import numpy as np

from treadle._vision.maps.places import Place, reprojected
from treadle._vision.raster import STRIP_ROWS

_SQUARE_METRES_IN_HECTARE = 10_000
_MAX_BLOCKS = 512
_BLOCKS_TO_PROBE = 4
_MAX_DISTORTION = 0.005
"""UTM and national grids are within this of the ground. Their own areas are used, as a GIS and a land register do."""


class PixelAreas:
    """The hectares of each pixel. In degrees or Web Mercator they vary, and are measured on the ellipsoid.

    Args:
        place: The raster's. It must have a coordinate system.
    """

    def __init__(self, place: Place) -> None:
        import pyproj

        crs = pyproj.CRS(place.crs)
        a, b, _, d, e, _ = place.transform
        on_map = abs(a * e - b * d) * crs.axis_info[0].unit_conversion_factor ** 2
        is_true = np.allclose(_ground_areas(place, _BLOCKS_TO_PROBE), on_map, rtol=_MAX_DISTORTION, atol=0)
        square_metres = np.array([[on_map]]) if is_true else _ground_areas(place, _MAX_BLOCKS)
        self._blocks = square_metres / _SQUARE_METRES_IN_HECTARE
        width, height = place.size
        self._block_of_row = ((np.arange(height) + 0.5) * (self._blocks.shape[0] / height)).astype(int)
        self._block_of_column = ((np.arange(width) + 0.5) * (self._blocks.shape[1] / width)).astype(int)

    @property
    def uniform(self) -> float | None:
        """The hectares of a pixel, if all have the same."""
        return self._blocks.item() if self._blocks.size == 1 else None

    def within(self, rows: slice, columns: slice) -> np.ndarray:
        """Return the hectares of each pixel in a window.

        Args:
            rows: The window's rows.
            columns: Its columns.
        """
        return self._blocks[np.ix_(self._block_of_row[rows], self._block_of_column[columns])]

    def by_class(self, classes: np.ndarray) -> np.ndarray:
        """Return the hectares of each value from 0 to 255.

        Args:
            classes: uint8 of the raster's height and width.
        """
        hectares = np.zeros(256)
        for top in range(0, len(classes), STRIP_ROWS):
            rows = slice(top, top + STRIP_ROWS)
            hectares += np.bincount(classes[rows].ravel(), self.within(rows, slice(None)).ravel(), minlength=256)
        return hectares


def _ground_areas(place: Place, max_blocks: int) -> np.ndarray:
    """Return the square metres of a pixel in each block of a grid over the raster. Beyond the globe they are 0."""
    import pyproj

    geodetic = pyproj.CRS(place.crs).geodetic_crs
    assert geodetic is not None and geodetic.ellipsoid is not None
    columns, rows = (np.linspace(0, length, min(length, max_blocks) + 1) for length in place.size)
    nodes = np.stack(np.meshgrid(columns, rows), -1)
    angles = reprojected(place.to_map(nodes.reshape(-1, 2)), place.crs, geodetic.to_wkt())
    longitude, latitude = angles.T * geodetic.axis_info[0].unit_conversion_factor
    major, minor = geodetic.ellipsoid.semi_major_metre, geodetic.ellipsoid.semi_minor_metre
    with np.errstate(invalid="ignore"):
        scale = 1 / np.hypot(major * np.cos(latitude), minor * np.sin(latitude))
        from_axis = major**2 * scale * np.cos(latitude)
        in_space = [from_axis * np.cos(longitude), from_axis * np.sin(longitude), minor**2 * scale * np.sin(latitude)]
    corners = np.stack(in_space, -1).reshape(len(rows), len(columns), 3)
    diagonals = corners[1:, 1:] - corners[:-1, :-1], corners[1:, :-1] - corners[:-1, 1:]
    return np.nan_to_num(np.linalg.norm(np.cross(*diagonals), axis=-1)) / 2 / (columns[1] * rows[1])
