"""The ISPRS benchmarks of Potsdam and Vaihingen: their file names, classes and splits."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from treadle._recipes.segment.pair import Pair
from treadle._vision.files import name_within

NOT_IN_THE_MEAN = ("clutter",)

_COLOURS = {"impervious": "#ffffff", "building": "#0000ff", "low vegetation": "#00ffff", "tree": "#00ff00"}
_COLOURS |= {"car": "#ffff00", "clutter": "#ff0000"}
_TRAINING_AREAS = {1, 3, 5, 7, 11, 13, 15, 17, 21, 23, 26, 28, 30, 32, 34, 37}
_TILE = re.compile(r"top_(?:potsdam_(\d+_\d+)|mosaic_09cm_(area\d+))(?:_(.*))?", re.IGNORECASE)
_PATCH = re.compile(r"([2-7]_\d\d?|area\d\d?)(?:_\d+){4}")
_IMAGES = ("rgb", "irrg", "rgbir", "")


def legend(*, is_coloured: bool) -> tuple[dict[str, str], tuple[str, ...]]:
    """The classes, and what is ignored: the eroded boundaries."""
    if is_coloured:
        return {colour: name for name, colour in _COLOURS.items()}, ("#000000",)
    return {str(value): name for value, name in enumerate(_COLOURS, 1)}, ("0",)


def tile_of(path: Path) -> str | None:
    """`2_10` or `area1`, for a whole tile or a patch that was cut from it."""
    match = _TILE.fullmatch(path.stem) or _PATCH.fullmatch(path.stem)
    return match and (match[1] or match[2]).lower()


def whole_tiles(images: Sequence[Path], masks: Sequence[Path], root: Path) -> list[Pair]:
    """Each tile once: RGB before infrared, and eroded masks for testing but full ones for training."""
    found: dict[str, tuple[dict[str, Path], dict[bool, Path]]] = defaultdict(lambda: ({}, {}))
    for path in [*images, *masks]:
        if match := _TILE.fullmatch(path.stem):
            kinds, labels = found[(match[1] or match[2]).lower()]
            kind = (match[3] or "").lower()
            if path in masks or "noboundary" in kind:
                labels.setdefault("noboundary" in kind, path)
            else:
                kinds.setdefault(kind, path)
    pairs = []
    for tile, (kinds, labels) in found.items():
        image = next((kinds[kind] for kind in _IMAGES if kind in kinds), None)
        if image and labels:
            is_test = _split(tile) == "test"
            pairs.append(Pair(name_within(image, root), image, labels.get(is_test) or labels[not is_test]))
    return pairs


def placed(pairs: Sequence[Pair]) -> list[Pair]:
    """With their tiles as groups, and in the benchmark's splits unless the data has its own."""
    tiles = [tile_of(pair.image) for pair in pairs]
    has_own = any(pair.split for pair in pairs)
    return [
        replace(pair, group=tile, split=pair.split if has_own else _split(tile)) if tile else pair
        for pair, tile in zip(pairs, tiles, strict=True)
    ]


def _split(tile: str) -> str:
    number = int(re.findall(r"\d+", tile)[-1])
    return "train" if (number in _TRAINING_AREAS if tile.startswith("area") else number < 13) else "test"
