"""The ISPRS benchmarks of Potsdam and Vaihingen: their file names, classes and splits."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from treadle.recipes.files import name_within

from .pair import Pair

NOT_IN_THE_MEAN = ("clutter",)

_COLOURS = {"impervious": "#ffffff", "building": "#0000ff", "low vegetation": "#00ffff", "tree": "#00ff00"}
_COLOURS |= {"car": "#ffff00", "clutter": "#ff0000"}
_TRAINING_AREAS = {1, 3, 5, 7, 11, 13, 15, 17, 21, 23, 26, 28, 30, 32, 34, 37}
_TILE = re.compile(r"top_(?:potsdam_(\d+_\d+)|mosaic_09cm_(area\d+))(?:_(.*))?", re.IGNORECASE)
_PATCH = re.compile(r"([2-7]_\d\d?|area\d\d?)(?:_\d+){4}")
_IMAGE_BANDS = ("rgb", "irrg", "rgbir", "")
"""How the names of a tile's images end, the preferred first."""


@dataclass
class _TileFiles:
    images: dict[str, Path] = field(default_factory=dict)
    """By their bands."""
    full_masks: list[Path] = field(default_factory=list)
    eroded_masks: list[Path] = field(default_factory=list)


def legend(*, is_coloured: bool) -> tuple[dict[str, str], tuple[str, ...]]:
    """Return the classes by colour or value, and what is ignored: the eroded boundaries."""
    if is_coloured:
        return {colour: name for name, colour in _COLOURS.items()}, ("#000000",)
    return {str(value): name for value, name in enumerate(_COLOURS, 1)}, ("0",)


def tile_of(path: Path) -> str | None:
    """Return the name of a whole tile, or of the one that a patch was cut from: `2_10` or `area1`."""
    match = _TILE.fullmatch(path.stem) or _PATCH.fullmatch(path.stem)
    return match and (match[1] or match[2]).lower()


def whole_tiles(images: Sequence[Path], masks: Sequence[Path], root: Path) -> list[Pair]:
    """Return each tile once: RGB before infrared, and eroded masks for testing but full ones for training."""
    tiles: dict[str, _TileFiles] = defaultdict(_TileFiles)
    for path in [*images, *masks]:
        if match := _TILE.fullmatch(path.stem):
            files = tiles[(match[1] or match[2]).lower()]
            ending = (match[3] or "").lower()
            if "noboundary" in ending:
                files.eroded_masks.append(path)
            elif path in masks:
                files.full_masks.append(path)
            else:
                files.images.setdefault(ending, path)
    pairs = []
    for tile, files in tiles.items():
        image = next((files.images[bands] for bands in _IMAGE_BANDS if bands in files.images), None)
        if _benchmark_split(tile) == "test":
            tile_masks = files.eroded_masks or files.full_masks
        else:
            tile_masks = files.full_masks or files.eroded_masks
        if image and tile_masks:
            pairs.append(Pair(name_within(image, root), image, tile_masks[0]))
    return pairs


def with_tiles_and_splits(pairs: Sequence[Pair]) -> list[Pair]:
    """Return the pairs with their tiles as groups, and in the benchmark's splits unless the data has its own."""
    has_splits = any(pair.split for pair in pairs)
    updated = []
    for pair in pairs:
        if tile := tile_of(pair.image):
            updated.append(replace(pair, group=tile, split=pair.split if has_splits else _benchmark_split(tile)))
        else:
            updated.append(pair)
    return updated


def _benchmark_split(tile: str) -> str:
    number = int(re.findall(r"\d+", tile)[-1])
    is_for_training = number in _TRAINING_AREAS if tile.startswith("area") else number < 13
    return "train" if is_for_training else "test"
