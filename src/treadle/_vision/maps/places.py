"""Where a raster lies on the map, as rasterio reads it from the file's header or from the files beside it."""

import threading
import warnings
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from treadle._vision import tiff_files
from treadle._vision.maps.extra import INSTALL_GEO, has_geo, require_geo
from treadle._vision.read_errors import as_data_errors
from treadle._vision.video.frame_paths import is_frame
from treadle.errors import DataError

if TYPE_CHECKING:
    from pyproj import Transformer

LONGITUDE_LATITUDE = "EPSG:4326"

_GRID_TAGS = (33550, 33922, 34264)
"""A GeoTIFF's pixel scale, tie points and transformation."""
_DRIVERS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".jp2": "JP2OpenJPEG"}
"""GDAL is told the format, since others of its own can name further files and addresses."""
_MAX_OFFSET_PIXELS = 0.75
"""Programs differ by half a pixel on whether a coordinate is a corner or a centre."""
_WARNINGS_LOCK = threading.Lock()


@dataclass(frozen=True)
class Place:
    """A raster's place on the map. `read_place` makes one.

    Args:
        size: Its width and height in pixels.
        transform: The six numbers of rasterio's affine map from a column and a row to x and y.
        crs: Its coordinate reference system as WKT, or None if it declares none that is on Earth.
    """

    size: tuple[int, int]
    transform: tuple[float, ...]
    crs: str | None

    def to_map(self, pixels: np.ndarray) -> np.ndarray:
        """Return the x and y on the map of points in the raster.

        Args:
            pixels: Columns and rows, of shape (points, 2). The top left corner is (0, 0).
        """
        a, b, c, d, e, f = self.transform
        columns, rows = pixels.T
        return np.column_stack([a * columns + b * rows + c, d * columns + e * rows + f])

    def to_pixels(self, points: np.ndarray) -> np.ndarray:
        """Return the columns and rows of points on the map.

        Args:
            points: x and y in its coordinate system, of shape (points, 2).
        """
        a, b, c, d, e, f = self.transform
        x, y = (points - (c, f)).T
        return np.column_stack([e * x - b * y, a * y - d * x]) / (a * e - b * d)

    def corners(self) -> np.ndarray:
        """Return its four corners in pixels, clockwise from the top left."""
        return np.array([(0, 0), (1, 0), (1, 1), (0, 1)], np.float64) * self.size

    def corners_on(self, other: "Place") -> np.ndarray:
        """Return its four corners in the pixels of another raster.

        Args:
            other: That raster's place.
        """
        with np.errstate(invalid="ignore"):  # a point beyond a projection's reach is infinite
            return other.to_pixels(reprojected(self.to_map(self.corners()), self.crs, other.crs))


def may_have_place(path: Path) -> bool:
    """Return whether an image is a GeoTIFF, or has a world file or the like. This needs no extra.

    Args:
        path: The image's file.
    """
    if is_frame(path):
        return False
    suffix = path.suffix
    world_suffixes = [f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld"] if suffix else []
    beside = [f"{path.name}.aux.xml", *(path.stem + world_suffix for world_suffix in world_suffixes)]
    with as_data_errors(path):
        has_header = suffix.lower() == ".jp2" or bool(_grid_numbers(path))
        return has_header or any(path.with_name(name).exists() for name in beside)


def read_place(path: Path) -> Place | None:
    """Return where an image lies on the map, or None if it does not say.

    Args:
        path: A GeoTIFF or JPEG 2000 file, or a TIFF, PNG or JPEG with a world file or an `.aux.xml`.
    """
    if not may_have_place(path):
        return None
    require_geo(f"Finding {path} on the map")
    import rasterio

    with as_data_errors(path):
        driver = "GTiff" if tiff_files.is_tiff(path) else _DRIVERS.get(path.suffix.lower())
        if driver is None:
            return None
        with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore"):  # that it has no place
            raster = rasterio.open(path.absolute(), driver=driver)
        with raster:
            transform = tuple(raster.transform)[:6]
            if raster.transform.is_identity or raster.transform.is_degenerate or not np.isfinite(transform).all():
                return None
            crs = raster.crs.to_wkt() if raster.crs else None
            return Place((raster.width, raster.height), transform, crs if crs and _is_on_earth(crs) else None)


def check_same_place(image: Path, mask: Path) -> None:
    """Raise a `DataError` if both files say where they lie on the map, and they differ.

    Args:
        image: The image's file.
        mask: Its mask's, of the same size.
    """
    if not (may_have_place(mask) and may_have_place(image)):
        return
    remedy = "or pass check_place=false if their pixels do match."
    if not has_geo():
        grids = _grid_numbers(image), _grid_numbers(mask)
        if all(grids) and not (len(grids[0]) == len(grids[1]) and np.allclose(*grids, rtol=1e-9, atol=0)):
            raise DataError(
                f"{mask} states another place on the map than its image {image}. To measure how far apart they are, "
                f"{INSTALL_GEO}; {remedy}"
            )
        return
    image_place, mask_place = read_place(image), read_place(mask)
    if image_place is None or mask_place is None:
        return
    with as_data_errors(mask):
        offset = np.abs(mask_place.corners_on(image_place) - image_place.corners()).max()
    if not offset <= _MAX_OFFSET_PIXELS:
        distance = f", by up to {offset:,.1f} pixels" if np.isfinite(offset) else ""
        raise DataError(
            f"{mask} lies elsewhere on the map than its image {image}{distance}. Warp it onto the image's grid, as "
            f"`rio warp --like` does, {remedy}"
        )


def reprojected(points: np.ndarray, source: str | None, target: str | None) -> np.ndarray:
    """Return points of shape (points, 2) in another coordinate system. Without both systems they stay as they are."""
    if source is None or target is None or source == target:
        return points
    return np.column_stack(_transformer(source, target).transform(*points.T))


def geotiff_of(place: Place) -> bytes:
    """Return a GeoTIFF of one pixel, whose tags put any TIFF at this place.

    Args:
        place: As `read_place` gave it.
    """
    import rasterio

    profile = {"width": 1, "height": 1, "count": 1, "dtype": "uint8", "crs": place.crs}
    with rasterio.MemoryFile() as file:
        file.open(driver="GTiff", transform=rasterio.Affine(*place.transform), **profile).close()
        return file.read()


@lru_cache(maxsize=64)
def _transformer(source: str, target: str) -> "Transformer":
    import pyproj

    return pyproj.Transformer.from_crs(source, target, always_xy=True)


@lru_cache(maxsize=64)
def _is_on_earth(crs: str) -> bool:
    """Return whether a coordinate system has longitudes and latitudes. A local grid, as of a drone survey, has none."""
    import pyproj

    try:
        _transformer(crs, LONGITUDE_LATITUDE)
    except pyproj.exceptions.ProjError:
        return False
    return True


def _grid_numbers(path: Path) -> list[float]:
    """Return the numbers by which a GeoTIFF places its pixels. Any other file has none."""
    if not tiff_files.is_tiff(path):
        return []
    with tiff_files.open_page(path) as page:
        return [number for tag in _GRID_TAGS for number in np.ravel(page.tags.valueof(tag, ())).tolist()]
