"""Reading polygons that lie on a map, from GeoJSON, shapefiles and GeoPackages, and laying them on a raster."""

import warnings
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from treadle._vision.annotations.entries import JsonObject, check_length, entry_errors, text_of
from treadle._vision.annotations.geometry import Bounds, Polygon, checked_numbers
from treadle._vision.maps.extra import require_geo
from treadle._vision.maps.places import LONGITUDE_LATITUDE, Place, reprojected
from treadle._vision.read_errors import as_data_errors
from treadle.errors import DataError

if TYPE_CHECKING:
    from shapely import STRtree

MAX_FEATURES = 2_000_000

_SIGNATURES = {".shp": b"\0\0\x27\x0a", ".gpkg": b"SQLite format 3\0"}
"""GDAL goes by content, and other formats of its own can name further files and addresses."""
_SHAPEFILE_HEADER_BYTES = 100


@dataclass(eq=False)
class MapLayer:
    """Polygons on a map, with their attributes. `on_raster` gives them in an image's pixels.

    Args:
        path: The file.
        name: The file's stem, or the layer's name in a GeoPackage that has several.
        crs: Its coordinate reference system, or None if it declares none and its numbers cannot be degrees.
        polygons: Shapely's, with x or the longitude first. Each part of a multipolygon is one.
        features: For each polygon, the index of the feature that it is a part of.
        fields: By each attribute's name, its value for every feature as text, or None where it is empty.
        left_out: How many features of each kind have no area.
    """

    path: Path
    name: str
    crs: str | None
    polygons: np.ndarray
    features: np.ndarray
    fields: dict[str, list[str | None]]
    left_out: Counter[str]
    _trees: dict[str | None, "STRtree"] = field(default_factory=dict, init=False, repr=False)

    def on_raster(self, place: Place) -> dict[int, Polygon]:
        """Return the polygons that reach a raster, in its pixels, by their index in `polygons`.

        Args:
            place: The raster's. If it or the layer has no coordinate system, it is taken to have the other's.
        """
        import shapely

        width, height = place.size
        centres = np.array([(0.5, 0.5), (width - 0.5, 0.5), (width - 0.5, height - 0.5), (0.5, height - 0.5)])
        tree = self._tree(place.crs)
        polygons = {}
        for index in np.sort(tree.query(shapely.Polygon(place.to_map(centres)), "intersects")).tolist():
            rings = shapely.get_rings(tree.geometries[index])
            polygons[index] = Polygon(tuple(place.to_pixels(shapely.get_coordinates(ring)) for ring in rings))
        return polygons

    def extent(self, crs: str | None) -> Bounds | None:
        """Return the least x and y of the polygons and their greatest, or None if there are none.

        Args:
            crs: The coordinate system to give them in.
        """
        import shapely

        tree = self._tree(crs)
        return tuple(shapely.total_bounds(tree.geometries).tolist()) if len(tree) else None

    def _tree(self, crs: str | None) -> "STRtree":
        import shapely

        if crs not in self._trees:
            with as_data_errors(self.path):
                polygons = shapely.transform(self.polygons, lambda points: reprojected(points, self.crs, crs))
            is_beyond_projection = ~np.isfinite(shapely.bounds(polygons)).all(1)
            polygons[is_beyond_projection] = None
            self._trees[crs] = shapely.STRtree(polygons)
        return self._trees[crs]


def read_geojson(path: Path, content: object) -> MapLayer:
    """Return a GeoJSON file's layer. GDAL is not given the file, since it would fetch a `crs` that is a link."""
    require_geo(f"Reading {path}")
    import shapely.geometry

    if not isinstance(content, dict) or content.get("type") not in ("Feature", "FeatureCollection"):
        raise DataError(f"{path} is no GeoJSON Feature or FeatureCollection.")
    with entry_errors(path, "the collection"):
        features = [content] if content["type"] == "Feature" else list(content["features"])
    _check_count(path, len(features))
    geometries = np.full(len(features), None)
    rows: list[JsonObject] = []
    for index, feature in enumerate(features):
        with entry_errors(path, f"feature {index + 1}"), np.errstate(invalid="ignore"):
            rows.append(dict(feature.get("properties") or {}))
            if feature["geometry"]:
                try:
                    geometries[index] = shapely.geometry.shape(feature["geometry"])
                except shapely.errors.ShapelyError as error:
                    raise ValueError(error) from None
    names = list(dict.fromkeys(name for row in rows for name in row))
    if len(names) * len(rows) > 100 * MAX_FEATURES:
        raise DataError(f"{path} has {len(names):,} properties, too many for {len(rows):,} features. Remove some.")
    fields = {name: [text_of(row.get(name)) for row in rows] for name in names}
    with entry_errors(path, "crs"):
        crs = _declared_crs(content.get("crs"))
    return _layer(path, path.stem, crs, geometries, fields)


def read_gis_file(path: Path) -> list[MapLayer]:
    """Return the layers of a shapefile or a GeoPackage that have geometries."""
    require_geo(f"Reading {path}")
    import pyogrio
    import shapely

    layers = []
    with as_data_errors(path), warnings.catch_warnings(action="ignore"):  # of heights and of rings' winding
        _check_files(path)
        names = [name for name, geometry_type in pyogrio.list_layers(path.absolute()) if geometry_type]
        for name in names:
            about, _, wkb, columns = pyogrio.raw.read(
                path.absolute(), layer=name, force_2d=True, max_features=MAX_FEATURES + 1, datetime_as_string=True
            )
            _check_count(path, len(wkb))
            fields = {
                key: list(map(text_of, column.tolist())) for key, column in zip(about["fields"], columns, strict=True)
            }
            geometries = shapely.from_wkb(wkb, on_invalid="fix")
            layers.append(_layer(path, name if len(names) > 1 else path.stem, about["crs"], geometries, fields))
    return layers


def _check_files(path: Path) -> None:
    """Raise unless the file is what its name says, and a shapefile is whole. GDAL reads half of one in silence."""
    suffix = path.suffix.lower()
    with path.open("rb") as stream:
        header = stream.read(_SHAPEFILE_HEADER_BYTES)
    if not header.startswith(_SIGNATURES[suffix]):
        raise ValueError(f"it is no {suffix} file")
    if suffix != ".shp":
        return
    if path.stat().st_size < 2 * int.from_bytes(header[24:28]):
        raise ValueError("it is cut short")
    for needed in (".shx", ".dbf"):
        companions = [path.with_suffix(needed), path.with_suffix(needed.upper())]
        companion = next(filter(Path.exists, companions), None)
        if companion is None:
            raise DataError(f"{path} lacks its {companions[0].name}. A shapefile is several files: copy them all.")
        check_length(companion)


def _check_count(path: Path, num_features: int) -> None:
    if num_features > MAX_FEATURES:
        raise DataError(f"{path} has over {MAX_FEATURES:,} features. Clip it to the area of the images.")


def _declared_crs(member: JsonObject | None) -> str | None:
    """Return what the member `crs` of older GeoJSON names."""
    import pyproj

    if not member:
        return None
    properties = member["properties"]
    name = f"EPSG:{text_of(properties['code'])}" if "code" in properties else str(properties["name"]).strip()
    try:
        pyproj.CRS(name)
    except pyproj.exceptions.CRSError:
        raise ValueError(f"{name!r} is no known coordinate system") from None
    return name


def _layer(
    path: Path, name: str, crs: str | None, geometries: np.ndarray, fields: dict[str, list[str | None]]
) -> MapLayer:
    import shapely

    parts, features = shapely.get_parts(geometries, return_index=True)
    parts, owners = shapely.get_parts(parts, return_index=True)  # a collection may hold multipolygons
    is_polygon = (shapely.get_type_id(parts) == shapely.GeometryType.POLYGON) & ~shapely.is_empty(parts)
    polygons = parts[is_polygon]
    features = features[owners][is_polygon]
    with entry_errors(path, "its polygons"):
        points = checked_numbers(shapely.get_coordinates(polygons))
    if crs is None and (np.abs(points) <= (180, 90)).all():
        crs = LONGITUDE_LATITUDE
    left_out = +Counter({"points, lines and empty features": len(geometries) - len(np.unique(features))})
    return MapLayer(path, name, crs, polygons, features, fields, left_out)
