"""Counts of the codes in each mask of a set, made comparable across files of different depths and layers."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from treadle.errors import DataError

from . import codes
from .masks import Mask, MaskOptions, flattened, is_black_and, read_mask, replaced, stretched
from .pair import Pair
from .settings import SegmentSettings

MAX_COUNTED_CODES = 1024
FEW_CODES = 8
"""Blurred masks have more codes than this."""


class MaskContents(NamedTuple):
    """One mask's commonest codes, with the pixels and the runs of each. The other fields are those of `Mask`."""

    path: Path
    codes: np.ndarray
    palette_colours: np.ndarray | None
    pixel_counts: np.ndarray
    run_counts: np.ndarray
    bits: int
    is_lossy: bool
    no_data: float | None
    ignores_alpha: bool
    area: int
    """All its pixels, with those that have no data."""
    missing_area: int
    """The pixels that have no data."""
    grey_area: int
    """The pixels inside areas that are neither dark nor light, if it has many values."""


def read_contents(pair: Pair, reading: MaskOptions) -> MaskContents:
    mask = read_mask(pair.mask, reading, pair.image)
    pixel_counts = mask.pixel_counts()
    commonest = np.argsort(-pixel_counts, kind="stable")[:MAX_COUNTED_CODES]
    commonest = commonest[mask.codes[commonest] != codes.NO_DATA]
    return MaskContents(
        path=pair.mask,
        codes=mask.codes[commonest],
        palette_colours=None if mask.palette_colours is None else mask.palette_colours[commonest],
        pixel_counts=pixel_counts[commonest],
        run_counts=np.bincount(mask.runs)[commonest],
        bits=mask.bits,
        is_lossy=mask.is_lossy,
        no_data=mask.no_data,
        ignores_alpha=mask.ignores_alpha,
        area=int(pixel_counts.sum()),
        missing_area=int(pixel_counts[mask.codes == codes.NO_DATA].sum()),
        grey_area=_grey_area(mask),
    )


def class_keys(settings: SegmentSettings) -> list[str]:
    """Return the values, ranges and colours that the setting `classes` names. A plain list of names has none."""
    return list(settings.classes) if isinstance(settings.classes, dict) else []


def hold_8_bit_greys(masks: Sequence[MaskContents], settings: SegmentSettings) -> bool:
    """Return whether masks of under 8 bits stand for 8-bit greys.

    An optimiser saves a mask of 0 and 255 in one bit. The other masks, or the classes, tell if it has.
    """
    known = {code for key in class_keys(settings) for code in codes.parse(key)}
    known |= {code for mask in masks if mask.bits == 8 for code in mask.codes.tolist()}
    return 1 not in known and any(code in (85, 170, 255) or code & codes.COLOUR for code in known)


def with_clear_resolved(masks: list[MaskContents], settings: SegmentSettings) -> list[MaskContents]:
    """Return the masks with their transparent pixels as black, unless black is one paint among several."""
    layers = [mask for mask in masks if codes.CLEAR in mask.codes]
    all_clear = next((mask for mask in masks if mask.ignores_alpha), None)
    if all_clear and any(len(mask.codes) > 1 for mask in layers):
        raise DataError(
            f"{all_clear.path} is transparent everywhere, but has several colours beneath. If those are its labels, "
            "save it without alpha. If they were erased, replace it with a new, empty layer."
        )
    has_black_paint = any(0 in mask.codes for mask in layers)
    has_other_paint = any(set(mask.codes.tolist()) - {0, codes.CLEAR} for mask in layers)
    if (has_black_paint and has_other_paint) or _is_in_settings(codes.CLEAR, settings):
        return masks
    return [mask._replace(codes=flattened(mask.codes)) for mask in masks]


def with_one_white(masks: list[MaskContents], settings: SegmentSettings) -> list[MaskContents]:
    """Return the masks with 65535 as 255, if they are black and white in 16 bits and in fewer."""
    white = codes.LARGEST_VALUE
    deep = [mask for mask in masks if white in mask.codes]
    if not deep or _is_in_settings(white, settings) or not all(is_black_and(white, mask.codes) for mask in deep):
        return masks
    others = [mask for mask in masks if white not in mask.codes and mask.codes.any()]
    other_codes = {code for mask in others for code in stretched(mask.codes, mask.bits).tolist()} - {0}
    if other_codes == {1}:
        raise DataError(
            f"{deep[0].path} holds 0 and {white}, but {others[0].path} holds 0 and 1. Say what {white} is, with one "
            f"of:\n  classes='{{0: background, 1-{white}: object}}'\n  ignore={white}"
        )
    if other_codes != {255}:
        return masks
    return [mask._replace(codes=replaced(mask.codes, white, 255)) for mask in masks]


def _is_in_settings(code: int, settings: SegmentSettings) -> bool:
    """Return whether `classes` or `ignore` says what a code stands for."""
    keys = [*class_keys(settings), *(settings.ignore or ())]
    return any(first <= code <= last for first, last in map(codes.parse, keys))


def _grey_area(mask: Mask) -> int:
    is_grey = (mask.codes > 48) & (mask.codes < 208)
    if len(mask.codes) <= FEW_CODES or not is_grey.any():
        return 0
    interior = cv2.erode(mask.painted(is_grey.astype(np.uint8)), np.ones((7, 7), np.uint8))
    return int(np.count_nonzero(interior))
