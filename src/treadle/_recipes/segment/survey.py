"""What a set's masks hold."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from treadle._recipes.segment import codes
from treadle._recipes.segment.masks import (
    IGNORED,
    Legend,
    Mask,
    Reading,
    flattened,
    is_black_and,
    read_mask,
    replaced,
    stretched,
)
from treadle._recipes.segment.pair import Pair
from treadle._recipes.segment.settings import SegmentSettings
from treadle._vision.cache import try_each
from treadle.errors import DataError

_KEPT = 1024
_FEW = 8


class _Contents(NamedTuple):
    """Of one mask: its commonest codes, with the pixels and the runs of each."""

    path: Path
    codes: np.ndarray
    colours: np.ndarray | None
    pixels: np.ndarray
    runs: np.ndarray
    bits: int
    is_lossy: bool
    no_data: float | None
    area: int
    """Its pixels, with those that have no data."""
    missing: int
    grey_area: int
    """The pixels inside areas that are neither dark nor light, if it has many values."""
    ignores_alpha: bool

    @classmethod
    def of(cls, pair: Pair, reading: Reading) -> "_Contents":
        mask = read_mask(pair.mask, reading, pair.image)
        pixels = mask.pixels()
        kept = np.argsort(-pixels, kind="stable")[:_KEPT]
        kept = kept[mask.codes[kept] != codes.NO_DATA]
        colours = None if mask.colours is None else mask.colours[kept]
        runs = np.bincount(mask.runs)[kept]
        return cls(
            pair.mask,
            mask.codes[kept],
            colours,
            pixels[kept],
            runs,
            mask.bits,
            mask.is_lossy,
            mask.no_data,
            area=int(pixels.sum()),
            missing=int(pixels[mask.codes == codes.NO_DATA].sum()),
            grey_area=_grey_area(mask),
            ignores_alpha=mask.ignores_alpha,
        )


class Survey:
    def __init__(self, pairs: Sequence[Pair], settings: SegmentSettings) -> None:
        reading = Reading.of(settings)
        outcomes = try_each(lambda pair: _Contents.of(pair, reading), pairs)
        self._masks = [each for each in outcomes if not isinstance(each, DataError)]
        if not self._masks:
            raise outcomes[0]
        self._masks = _with_one_white(_with_clear_resolved(self._masks, settings), settings)
        self.stretches = self._hold_greys(settings)
        if self.stretches:
            self._masks = [mask._replace(codes=stretched(mask.codes, mask.bits)) for mask in self._masks]
        self.is_one_bit = all(mask.bits == 1 for mask in self._masks)
        self.lossy = next((mask.path for mask in self._masks if mask.is_lossy), None)
        self.no_data = self._declared_no_data()
        self._files: dict[int, dict[int, Path]] = defaultdict(dict)  # by a palette's index, and then by its colour
        for mask in self._masks:
            for index, colour in () if mask.colours is None else zip(mask.codes, mask.colours, strict=True):
                self._files[int(index)].setdefault(int(colour), mask.path)
        by_colour = self._palettes_hold_colours(settings)
        self.palette = None if by_colour else tuple(sorted((index, min(own)) for index, own in self._files.items()))
        pixels: Counter[int] = Counter()
        for mask in self._masks:
            for code, count in zip(self._codes(mask).tolist(), mask.pixels.tolist(), strict=True):
                pixels[code] += count
        self._total = pixels.total()
        self.no_data_share = sum(mask.missing for mask in self._masks) / sum(mask.area for mask in self._masks)
        self.shares = {code: count / self._total for code, count in sorted(pixels.items())}
        if len(self.shares) < 2 and self.no_data_share and not self.no_data:
            raise DataError(
                f"{self.no_data_share:.1%} of the pixels are transparent or have no data, and the others hold fewer "
                "than two classes. To train on all pixels, as for objects on a clear background, pass no_data=off."
            )
        self.is_coloured = any(code & codes.COLOUR for code in pixels)
        is_tiff = self._masks[0].path.suffix.lower() in (".tif", ".tiff") or any(map(codes.is_negative, pixels))
        self.suffix = ".tif" if is_tiff else ".png"

    def written(self, code: int) -> str:
        return codes.written(code, as_colour=self.is_coloured)

    def busiest(self) -> str:
        mask = max(self._masks, key=lambda mask: len(mask.codes))
        return f"{mask.path} has {len(mask.codes):,}{' or more' if len(mask.codes) == _KEPT else ''}"

    def is_blurred_binary(self) -> bool:
        """As after JPEG, or a smooth resize. No set of classes has values just above 0 and just below 255."""
        is_soft = any(0 < code < 24 for code in self.shares) and any(232 < code < 255 for code in self.shares)
        ends = sum(share for code, share in self.shares.items() if code <= 24 or 232 <= code <= 255)
        has_grey_class = sum(mask.grey_area for mask in self._masks) > 1e-4 * self._total
        is_blurred = is_soft and len(self.shares) > _FEW and ends > 0.9 and not has_grey_class
        return (is_blurred or (self.lossy is not None and self.shares.keys() == {0, 255})) and not self.is_coloured

    def white(self) -> int | None:
        """The value of the objects, if the masks are black and white."""
        if self.is_blurred_binary():
            return 255
        whites = (1,) if self.is_one_bit else (255, codes.LARGEST_VALUE)
        return next((value for value in whites if self.shares.keys() == {0, value}), None)

    def has_blends(self) -> bool:
        """As after a smooth resize: most codes lie only in specks along the edges of the others."""
        runs: Counter[int] = Counter()
        for mask in self._masks:
            runs.update(dict(zip(self._codes(mask).tolist(), mask.runs.tolist(), strict=True)))
        specks = [share for code, share in self.shares.items() if share * self._total < 2.5 * runs[code]]
        return len(specks) > max(2 * _FEW, len(self.shares) / 2) and sum(specks) < 0.25

    def mixes_1_and_255(self) -> bool:
        """Whether some masks are 0 and 1, and the others 0 and 255."""
        kinds = {frozenset(self._codes(mask).tolist()) for mask in self._masks}
        has_both = any(kind >= {1, 255} for kind in kinds)
        return self.shares.keys() == {0, 1, 255} and frozenset({0, 255}) in kinds and not has_both

    def thickness(self, legend: Legend, among: set[Path]) -> float:
        """How many pixels across the classes are: the harmonic mean of their mean runs, in which the thinnest rule."""
        pixels, runs = np.zeros(256), np.zeros(256)
        for mask in (mask for mask in self._masks if mask.path in among):
            classes = legend.classes_of(self._codes(mask)) % 256
            pixels, runs = pixels + np.bincount(classes, mask.pixels, 256), runs + np.bincount(classes, mask.runs, 256)
        present = np.flatnonzero(pixels[:IGNORED])
        return float(1 / (runs[present] / pixels[present]).mean()) if present.size else 1.0

    def _codes(self, mask: _Contents) -> np.ndarray:
        return mask.colours if self.palette is None and mask.colours is not None else mask.codes

    def _declared_no_data(self) -> dict[int, Path]:
        """Each code that a mask declares to be no data, with such a mask."""
        declared: dict[int, Path] = {}
        for mask in self._masks:
            if mask.no_data is not None and mask.no_data.is_integer() and abs(mask.no_data) <= codes.LARGEST_VALUE:
                declared.setdefault(codes.value_code(int(mask.no_data)), mask.path)
        return declared

    def _hold_greys(self, settings: SegmentSettings) -> bool:
        """An optimiser saves a mask of 0 and 255 in one bit. The other masks, or the classes, tell if it has."""
        named = settings.classes if isinstance(settings.classes, dict) else ()
        known = {code for key in named for code in codes.parse(key)}
        known |= {code for mask in self._masks if mask.bits == 8 for code in mask.codes.tolist()}
        return 1 not in known and any(code in (85, 170, 255) or code & codes.COLOUR for code in known)

    def _palettes_hold_colours(self, settings: SegmentSettings) -> bool:
        """Paint programs and optimisers give each file a palette of its own. Labelling tools keep the indices."""
        if settings.palette:
            return settings.palette == "colours"
        named = settings.classes if isinstance(settings.classes, dict) else ()
        if any(map(codes.is_colour, [*named, *(settings.ignore or ())])):
            return True
        colours = {colour for own in self._files.values() for colour in own}
        plain = {code for mask in self._masks if mask.colours is None for code in mask.codes.tolist()}
        if any(code & codes.COLOUR for code in plain) or (colours and colours <= plain):
            return True
        if named and colours and colours <= {codes.parse(key)[0] for key in named}:  # greys, named by their level
            return True
        clashes = [index for index, own in self._files.items() if len(own) > 1]
        if not clashes:
            return False
        is_packed = all(
            mask.codes.max(initial=-1) < len(mask.codes) for mask in self._masks if mask.colours is not None
        )
        if is_packed and len(colours) <= 3 * len(self._files) and not settings.classes:
            return True
        one, other = list(self._files[clashes[0]].values())[:2]
        raise DataError(
            f"The index {clashes[0]} has one colour in {one} and another in {other}. Say what holds the classes, with "
            "one of:\n  palette=indices\n  palette=colours"
        )


def _with_clear_resolved(masks: list[_Contents], settings: SegmentSettings) -> list[_Contents]:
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


def _with_one_white(masks: list[_Contents], settings: SegmentSettings) -> list[_Contents]:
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
    keys = list(settings.ignore or ())
    if isinstance(settings.classes, dict):
        keys += settings.classes
    return any(first <= code <= last for first, last in map(codes.parse, keys))


def _grey_area(mask: Mask) -> int:
    is_grey = (mask.codes > 48) & (mask.codes < 208)
    if len(mask.codes) <= _FEW or not is_grey.any():
        return 0
    return int(np.count_nonzero(cv2.erode(mask.painted(is_grey.astype(np.uint8)), np.ones((7, 7), np.uint8))))
