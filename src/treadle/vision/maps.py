"""Rasters on a map: their places, their pixels' areas, and their regions as polygons. These need the extra `geo`."""

from treadle._vision.maps.areas import PixelAreas
from treadle._vision.maps.extra import has_geo
from treadle._vision.maps.places import Place, check_same_place, geotiff_of, may_have_place, read_place
from treadle._vision.maps.tracing import traced_geojson

__all__ = [
    "PixelAreas",
    "Place",
    "check_same_place",
    "geotiff_of",
    "has_geo",
    "may_have_place",
    "read_place",
    "traced_geojson",
]
