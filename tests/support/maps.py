"""Small rasters on a map, and layers of polygons over them."""

import json
from pathlib import Path

import numpy as np
import pyogrio.raw
import pyproj
import rasterio
import shapely
import shapely.geometry

UTM = "EPSG:32615"
GRID = rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)
PAINT = {"forest": (20, 140, 30), "water": (20, 40, 200), "field": (220, 200, 60)}


def write_raster(path, pixels, transform=GRID, crs=UTM, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    bands = np.atleast_3d(pixels).transpose(2, 0, 1)
    count, height, width = bands.shape
    with rasterio.open(path, "w", "GTiff", width, height, count, crs, transform, bands.dtype, **options) as file:
        file.write(bands)
    return Path(path)


def noise(seed=0, size=(64, 48)):
    return np.random.default_rng(seed).integers(1, 255, (*size[::-1], 3), np.uint8)


def write_layer(path, geometries, crs=UTM, declare=True, layer=None, **fields):
    """Write geometries that are given in the pixels of `GRID`, in any coordinate system and format."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    transformer = pyproj.Transformer.from_crs(UTM, crs, always_xy=True)
    placed = shapely.transform(
        geometries, lambda points: np.column_stack(transformer.transform(*(points * (10, -10) + (GRID.c, GRID.f)).T))
    )
    if path.suffix == ".geojson":
        rows = [{name: values[index] for name, values in fields.items()} for index in range(len(placed))]
        features = [
            {"type": "Feature", "properties": row, "geometry": shapely.geometry.mapping(geometry)}
            for row, geometry in zip(rows, placed, strict=True)
        ]
        member = {"crs": {"type": "name", "properties": {"name": crs}}} if declare else {}
        path.write_text(json.dumps({"type": "FeatureCollection", **member, "features": features}))
        return path
    columns = [np.array(values, object if isinstance(values[0], str) else None) for values in fields.values()]
    pyogrio.raw.write(
        path, shapely.to_wkb(placed), columns, list(fields), layer=layer, crs=crs, geometry_type="Unknown"
    )
    if not declare:
        path.with_suffix(".prj").unlink()
    return path


def samples_of_ground(columns=4):
    """Squares of 3 x 3 pixels, a row of them for each class, and their classes."""
    squares = [shapely.box(x, y, x + 3, y + 3) for y in (6, 22, 38) for x in range(3, 15 * columns, 15)]
    return squares, [name for name in PAINT for _ in range(columns)]


def land_cover(folder="data", **options):
    """Three bands of ground, each 16 rows high, with samples of each."""
    ground = np.repeat(list(PAINT.values()), 16, 0)[:, None].repeat(64, 1)
    pixels = np.random.default_rng(0).normal(ground, 8).clip(1, 255).astype(np.uint8)
    pixels[:2] = 0
    write_raster(f"{folder}/scene.tif", pixels, nodata=0)
    squares, names = samples_of_ground()
    write_layer(f"{folder}/samples.geojson", squares, **options, label=names, code=[10] * 4 + [20] * 4 + [30] * 4)
