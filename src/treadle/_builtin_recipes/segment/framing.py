"""Whether `segment` resizes each image to one size, as a photo, or keeps one scale, as for tiles."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from treadle.recipes.outputs import evenly_spaced_indices
from treadle.vision.decoding import map_catching_data_errors
from treadle.vision.framing import FramingFacts, TrainingFiles
from treadle.vision.warp import Size

from .dataset import PairReader
from .masks import IGNORED
from .pair import Pair
from .settings import SegmentSettings

_MIN_MASKS = 6
_MAX_MASKS = 64
_MIN_SHARE_DIFFERENCE = 0.1
_MIN_STANDARD_ERRORS = 5


def learn_framing(
    train: Sequence[Pair], sizes: Mapping[Path, Size], reader: PairReader, scale: float, settings: SegmentSettings
) -> FramingFacts:
    """Return the facts on resizing, given a typical image's `scale`. Images are tiles unless something shows photos."""
    files = TrainingFiles(train, sizes)
    if long_side := settings.long_side:
        return files.facts("photos") | {"input_size": long_side, "scale": long_side / files.typical_side}
    if files.are_surveys:
        return files.facts("tiles")
    are_from_camera = files.have_camera_name and files.have_camera_aspect
    look_like_photos = are_from_camera or (not settings.any_way_up and _have_a_top_and_a_bottom(train, reader))
    if look_like_photos and not files.are_squares:  # squares may be a row of tiles along a coast
        return files.facts("photos") | {"input_size": files.typical_side * scale}
    return files.facts("photos or surveys" if look_like_photos or files.have_camera_aspect else "tiles")


def _have_a_top_and_a_bottom(train: Sequence[Pair], reader: PairReader) -> bool:
    """Return whether a class clearly keeps to one half of the masks, as sky does. In tiles it may lie anywhere."""

    def upper_less_lower_shares(pair: Pair) -> np.ndarray:
        classes = reader.classes(pair)
        upper, lower = (np.bincount(half.ravel(), minlength=256)[:IGNORED] for half in np.array_split(classes, 2))
        return upper / max(upper.sum(), 1) - lower / max(lower.sum(), 1)

    measured = [train[index] for index in evenly_spaced_indices(len(train), _MAX_MASKS)]
    results = map_catching_data_errors(upper_less_lower_shares, measured)
    differences = np.array([result for result in results if isinstance(result, np.ndarray)])  # (masks, classes)
    if len(differences) < _MIN_MASKS:
        return False
    errors = differences.std(0, ddof=1) / math.sqrt(len(differences))
    return bool((abs(differences.mean(0)) > np.maximum(_MIN_STANDARD_ERRORS * errors, _MIN_SHARE_DIFFERENCE)).any())
