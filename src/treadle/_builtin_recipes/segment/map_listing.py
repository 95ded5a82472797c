"""Listing the rasters that a map's polygons lie on, each with its polygons in its own pixels."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from treadle.errors import DataError
from treadle.recipes.splits import split_named_in
from treadle.recipes.tables import column_key
from treadle.vision import ReportFiles
from treadle.vision.annotations import MapLayer, Polygon, Shape, layer_classes, split_of_folders
from treadle.vision.decoding import map_catching_data_errors, read_bands
from treadle.vision.maps import Place, read_place

from .drawn_masks import DrawnMask, ShapeSource, back_to_front, burn
from .lists import PairFinder
from .pair import Pair
from .pairing import match_masks
from .settings import SegmentSettings

_OBJECTS = re.compile(
    r"(background|building|house|shed|garage|roof|rooftop|footprint|road|car|truck|vehicle|ship|boat|plane|aircraft"
    r"|pool|swimmingpool|tank|solarpanel|panel|tent|greenhouse)e?s?"
)
"""Classes that cannot cover all of the ground, and whose objects people draw one and all."""
_MAX_VALUES_IN_MASK = 32

_Labels = Mapping[MapLayer, Sequence[str | None]]
"""For each layer, the class of each of its polygons."""


def map_pairs(
    layers: Sequence[MapLayer],
    images: Sequence[Path],
    finder: PairFinder,
    settings: SegmentSettings,
    report: ReportFiles,
) -> list[Pair]:
    """Return the images that the layers label. Raise if there is none."""
    places = _without_masks(_places_of(images, layers[0].path, settings, report), report)
    own_layers = _own_layers(places, layers, finder.root)
    labels, source = _label_polygons(layers, settings, report, are_per_image=bool(own_layers))
    layers = list(labels)
    splits = _polygon_splits(layers, finder.root) if settings.named_splits else {}

    pairs = []
    keys: dict[Shape, tuple[MapLayer, int]] = {}
    for image, place in places.items():
        its_layers = [layer for layer in own_layers.get(image, ()) if layer in labels] if own_layers else layers
        its_keys = {
            Shape(labels[layer][index], (polygon,)): (layer, index)
            for layer in its_layers
            for index, polygon in layer.on_raster(place).items()
        }
        if its_keys or (own_layers and its_layers) or any(_is_within(place, layer) for layer in its_layers):
            keys |= its_keys
            its_splits = {shape: split for shape, key in its_keys.items() if (split := splits.get(key))}
            drawn = DrawnMask(source, back_to_front(its_keys), splits=its_splits)
            path = next(iter(its_keys.values()))[0].path if its_keys else its_layers[0].path
            pairs.append(replace(finder.pair(image, path), drawn=drawn))
    if not keys:
        raise _nowhere_error(layers, places)
    listed = {pair.image for pair in pairs}
    report("image(s) lie beyond the polygons, and are left out", [str(path) for path in places if path not in listed])
    if num_beyond := sum(len(layer.polygons) for layer in layers) - len(set(keys.values())):
        source.findings.append(f"{num_beyond:,} polygon(s) lie on none of the images.")
    return _with_neighbours(_in_polygons_splits(pairs), places, keys) if len(pairs) > 1 else pairs


def refuse_mask_as_image(pair: Pair) -> None:
    """Raise if an image is only its polygons burnt, as when the true image is in a format that is not read."""
    if not (pair.drawn and pair.drawn.source.is_on_map and pair.drawn.shapes and _holds_classes(pair.image)):
        return
    values = read_bands(pair.image)
    shapes = pair.drawn.shapes
    is_inside = burn(np.zeros(values.shape[:2], np.uint8), shapes, [1] * len(shapes), pair.mask) == 1
    outside = values[~is_inside]
    if values.shape[2] == 1 and outside.size and (outside == outside[0]).mean() > 0.99:
        raise DataError(
            f"{pair.image} is a mask of the polygons in {pair.mask}, and no image. Put the image beside them, as a "
            "GeoTIFF."
        )


def _places_of(
    images: Sequence[Path], layer_file: Path, settings: SegmentSettings, report: ReportFiles
) -> dict[Path, Place]:
    results = dict(zip(images, map_catching_data_errors(read_place, images), strict=True))
    places = {image: place for image, place in results.items() if isinstance(place, Place)}
    errors = [error for error in results.values() if isinstance(error, DataError)]
    if errors and not settings.skip_bad:
        raise DataError(f"{errors[0]}\nMend or remove that file, or pass skip_bad=true to go on without it.")
    if not places:
        raise DataError(
            f"{layer_file} has polygons on a map, but no image beside it says where it lies. Give GeoTIFFs, or images "
            "with world files."
        )
    report("file(s) cannot be read, and are left out", list(map(str, errors)))
    unplaced = [str(image) for image, place in results.items() if place is None]
    report("image(s) have no place on the map, and are left out", unplaced)
    return places


def _without_masks(places: Mapping[Path, Place], report: ReportFiles) -> dict[Path, Place]:
    """Leave out the rasters of classes that lie on an image's grid, such as the polygons burnt by another program."""
    by_grid = defaultdict(list)
    for image, place in places.items():
        by_grid[place.size, place.transform].append(image)
    masks: set[Path] = set()
    for images in by_grid.values():
        if len(images) > 1:
            its_masks = list(filter(_holds_classes, images))
            masks.update(its_masks if len(its_masks) < len(images) else ())
    report("raster(s) hold classes and are no images, and are left out", sorted(map(str, masks)))
    return {image: places[image] for image in places if image not in masks}


def _holds_classes(path: Path) -> bool:
    with suppress(DataError):  # which is reported when it is opened as an image
        bands = read_bands(path)
        is_grey_or_palette = bands.shape[2] == 1 or (bands.shape[2] == 3 and bands.dtype == np.uint8)
        return is_grey_or_palette and len(np.unique(bands[::3, ::3, 0])) <= _MAX_VALUES_IN_MASK
    return False


def _own_layers(places: Mapping[Path, Place], layers: Sequence[MapLayer], root: Path) -> dict[Path, list[MapLayer]]:
    """Return each image's layers, if there is a file for each image. An image without one is then not labelled."""
    by_file = defaultdict(list)
    for layer in layers:
        by_file[layer.path].append(layer)
    matches = {}
    with suppress(DataError):  # several would do, so the names do not tell
        matches = match_masks(list(places), list(by_file), root)
    own = {image: by_file[path] for image, path in matches.items()}
    is_per_image = len(own) > len(by_file) / 2 and len(by_file) > 1
    if is_per_image and all(_lies_mostly_on(places[image], layer) for image in own for layer in own[image]):
        return own
    return {}


def _lies_mostly_on(place: Place, layer: MapLayer) -> bool:
    return len(layer.on_raster(place)) >= 0.8 * len(layer.polygons)


def _is_within(place: Place, layer: MapLayer) -> bool:
    """Return whether a raster's centre is within the area that a layer spans."""
    extent = layer.extent(place.crs)
    x, y = place.to_map(place.corners()).mean(0)
    return extent is not None and extent[0] <= x <= extent[2] and extent[1] <= y <= extent[3]


def _label_polygons(
    layers: Sequence[MapLayer], settings: SegmentSettings, report: ReportFiles, *, are_per_image: bool
) -> tuple[_Labels, ShapeSource]:
    """Return the class of each polygon: from an attribute, or else from its layer's name."""
    classes = layer_classes(layers, settings.class_field)
    labels: dict[MapLayer, Sequence[str | None]] = {}
    layer_names = {layer: _class_in_name(layer.name) for layer in layers}
    are_named = not are_per_image and len(set(layer_names.values())) > 1 and settings.class_field.lower() != "none"
    for layer in layers:
        if layer in classes.labels:
            labels[layer] = [classes.labels[layer][feature] for feature in layer.features.tolist()]
        elif not classes.attribute or not len(layer.polygons):
            labels[layer] = [layer_names[layer] if are_named else _only_class(layer)] * len(layer.polygons)
    unclassed = [f"{layer.path}: {layer.name}" for layer in layers if layer not in labels]
    report(f"layer(s) lack the attribute {classes.attribute}, and are left out", unclassed)

    names = {label for column in labels.values() for label in column if label}
    is_exhaustive = len(names) == 1 or all(_OBJECTS.fullmatch(column_key(name)) for name in names)
    reason = "they seem to be samples of several kinds of ground"
    if is_exhaustive:
        reason = "they are of one class" if len(names) == 1 else "their classes are objects"
    description = next(iter(labels)).path.name if len(labels) == 1 else f"{len(labels):,} layers"
    if classes.attribute:
        description += f", by the attribute {classes.attribute}"
    source = ShapeSource(description, is_exhaustive, reason, classes.ids, classes.colours, is_on_map=True)
    source.is_unnamed = not classes.attribute and not are_named
    source.findings += [classes.conflict] if classes.conflict else []
    if num_empty := sum(label is None for column in labels.values() for label in column):
        source.findings.append(f"{num_empty:,} polygon(s) have no class, so what they cover is unlabelled.")
    return labels, source


def _class_in_name(name: str) -> str:
    """Return `water` for `water_train` and `water2`. In `class2` the number is the class."""
    words = [word for word in re.findall(r"[^\W\d_]+|\d+", name) if not split_named_in(word)]
    is_numbered = "class" in map(str.casefold, words)
    return " ".join(word for word in words if is_numbered or not word.isdecimal()) or "object"


def _only_class(layer: MapLayer) -> str:
    """Return the name of a layer's one class. OpenStreetMap's buildings have the attribute `building`."""
    return "building" if any(layer.fields.get("building", ())) else "object"


def _polygon_splits(layers: Sequence[MapLayer], root: Path) -> dict[tuple[MapLayer, int], str | None]:
    """Return the split of each polygon, if the attribute `split` or the files' names give several."""
    splits = {}
    for layer in layers:
        named = split_named_in(layer.name, [other.name for other in layers]) or split_of_folders([layer.path], root)
        column = next((values for key, values in layer.fields.items() if column_key(key) in ("split", "subset")), None)
        for index, feature in enumerate(layer.features.tolist()):
            cell = column[feature] if column else None
            splits[layer, index] = split_named_in(cell) if cell else named
    return splits if len(set(splits.values())) > 1 else {}


def _in_polygons_splits(pairs: Sequence[Pair]) -> list[Pair]:
    """Return each of several images in the split of its polygons. Raise if those differ."""
    assigned = []
    for pair in pairs:
        assert pair.drawn
        splits = sorted(set(pair.drawn.splits.values()))
        if len(splits) > 1:
            raise DataError(
                f"{pair.image} has polygons of {' and '.join(splits)}, but of several images each is held out whole. "
                "Merge the images into one, or pass named_splits=false."
            )
        assigned.append(replace(pair, split=splits[0] if splits else pair.split))
    return assigned


def _with_neighbours(
    pairs: Sequence[Pair], places: Mapping[Path, Place], keys: Mapping[Shape, tuple[MapLayer, int]]
) -> list[Pair]:
    """Note what ground and which polygons each image shares with others. Those of the same ground are a group."""
    names_by_polygon = defaultdict(list)
    for pair in pairs:
        assert pair.drawn
        for shape in pair.drawn.shapes:
            names_by_polygon[keys[shape]].append(pair.name)
    corners = np.array([places[pair.image].corners_on(places[pairs[0].image]) for pair in pairs])
    lows, highs = corners.min(1), corners.max(1)
    noted = []
    for index, pair in enumerate(pairs):
        assert pair.drawn
        overlap = np.minimum(highs, highs[index]) - np.maximum(lows, lows[index])
        others = [pairs[other] for other in np.flatnonzero((overlap > 0.5).all(1)).tolist() if other != index]
        outlines = {other.name: places[other.image].corners_on(places[pair.image]) for other in others}
        is_same_ground = (overlap > 0.9 * np.maximum(highs - lows, highs[index] - lows[index])).all(1)
        if is_same_ground.all() and len({other.split for other in pairs}) == 1:
            raise DataError(
                f"{pairs[0].image} and {pairs[1].image} show the same ground, so neither can be held out. Stack them "
                f"as the bands of one file, as `rio stack` does, or choose one with images='{pairs[0].image.name}'."
            )
        group = pairs[is_same_ground.argmax()].name if is_same_ground.sum() > 1 else None
        sharing = {shape: names_by_polygon[keys[shape]] for shape in pair.drawn.shapes}
        drawn = replace(
            pair.drawn,
            shared_ground={name: Shape(None, (Polygon((ring,)),)) for name, ring in outlines.items()},
            shared_shapes={shape: names for shape, names in sharing.items() if len(names) > 1},
        )
        noted.append(replace(pair, drawn=drawn, group=pair.group or group))
    return noted


def _nowhere_error(layers: Sequence[MapLayer], places: Mapping[Path, Place]) -> DataError:
    layer = next((layer for layer in layers if len(layer.polygons)), None)
    if layer is None:
        return DataError(f"{layers[0].path} holds no polygons. Give points and lines a width first, with a buffer.")
    image, place = next(iter(places.items()))
    corners = place.to_map(place.corners())
    spans = "x from {0:.8g} to {2:.8g} and y from {1:.8g} to {3:.8g}"
    extent = layer.extent(place.crs)
    return DataError(
        f"No polygon of {layer.path} lies on an image. {image} has {spans.format(*corners.min(0), *corners.max(0))}, "
        f"and the polygons there have {spans.format(*extent) if extent else 'no place'}. Check that both declare "
        "their coordinate system (a shapefile in its .prj), and that the longitude comes first."
    )
