"""Tracing the regions of a raster of classes, as GeoJSON polygons."""

import json
from collections.abc import Iterator, Mapping

import numpy as np

from treadle._vision.annotations.geometry import Polygon
from treadle._vision.maps.areas import PixelAreas
from treadle._vision.maps.places import LONGITUDE_LATITUDE, Place, reprojected

_DECIMALS = 9
"""Of a degree: a tenth of a millimetre."""


def traced_geojson(
    classes: np.ndarray, place: Place, areas: PixelAreas, properties: Mapping[int, Mapping[str, object]]
) -> Iterator[bytes]:
    """Yield the lines of a GeoJSON file in longitude and latitude, with a polygon for each region of one class.

    Outlines follow the pixels' edges, so that they burn to the same raster again.

    Args:
        classes: uint8 of shape (height, width).
        place: The raster's. It must have a coordinate system.
        areas: Those of its pixels, which give each polygon its property `hectares`.
        properties: For each class that is to be traced, those of its polygons.
    """
    from rasterio.features import shapes

    is_traced = np.isin(np.arange(256), list(properties))
    yield b'{"type": "FeatureCollection", "features": ['
    separator = "\n"
    for geometry, value in shapes(classes, is_traced[classes]):
        polygon = Polygon(tuple(np.array(ring) for ring in geometry["coordinates"]))
        rings = [reprojected(place.to_map(ring), place.crs, LONGITUDE_LATITUDE) for ring in polygon.rings]
        if not all(np.isfinite(ring).all() for ring in rings):  # beyond the globe
            continue
        coordinates = [_wound(ring, is_hole=index > 0).round(_DECIMALS).tolist() for index, ring in enumerate(rings)]
        feature = {
            "type": "Feature",
            "properties": {**properties[int(value)], "hectares": float(f"{_hectares(polygon, place, areas):.9g}")},
            "geometry": {"type": "Polygon", "coordinates": coordinates},
        }
        yield (separator + json.dumps(feature)).encode()
        separator = ",\n"
    yield b"\n]}\n"


def _hectares(polygon: Polygon, place: Place, areas: PixelAreas) -> float:
    if areas.uniform is not None:
        return polygon.area() * areas.uniform
    window, inside = polygon.patch(place.size)
    return float(areas.within(*window)[inside].sum())


def _wound(ring: np.ndarray, *, is_hole: bool) -> np.ndarray:
    """Return a ring as GeoJSON wants it: an outline anticlockwise, and a hole clockwise."""
    x, y = (ring - ring[0]).T
    is_clockwise = (x[:-1] * y[1:] - x[1:] * y[:-1]).sum() < 0
    return ring if is_clockwise == is_hole else ring[::-1]
