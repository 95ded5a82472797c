"""What a set's masks hold."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from treadle._recipes.segment import codes
from treadle._recipes.segment.masks import IGNORED, Legend, read_mask
from treadle._recipes.segment.settings import SegmentSettings
from treadle._vision.cache import try_each
from treadle.errors import DataError

_KEPT = 1024


class _Contents(NamedTuple):
    """Of one mask: its commonest codes, with the pixels and the runs of each."""

    path: Path
    codes: np.ndarray
    colours: np.ndarray | None
    pixels: np.ndarray
    runs: np.ndarray

    @classmethod
    def of(cls, path: Path) -> "_Contents":
        mask = read_mask(path)
        pixels = mask.pixels()
        kept = np.argsort(-pixels, kind="stable")[:_KEPT]
        colours = None if mask.colours is None else mask.colours[kept]
        return cls(path, mask.codes[kept], colours, pixels[kept], np.bincount(mask.runs)[kept])


class Survey:
    def __init__(self, paths: Sequence[Path], settings: SegmentSettings) -> None:
        outcomes = try_each(_Contents.of, dict.fromkeys(paths))
        self._masks = [each for each in outcomes if not isinstance(each, DataError)]
        if not self._masks:
            raise outcomes[0]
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
        total = pixels.total()
        self.shares = {code: count / total for code, count in sorted(pixels.items())}
        self.is_coloured = any(code & codes.COLOUR for code in pixels)
        self.suffix = ".tif" if self._masks[0].path.suffix.lower() in (".tif", ".tiff") else ".png"

    def written(self, code: int) -> str:
        return codes.written(code, as_colour=self.is_coloured)

    def busiest(self) -> str:
        mask = max(self._masks, key=lambda mask: len(mask.codes))
        return f"{mask.path} has {len(mask.codes):,}{' or more' if len(mask.codes) == _KEPT else ''}"

    def is_blurred_binary(self) -> bool:
        """As after JPEG, or a smooth resize. No set of classes has values just above 0 and just below 255."""
        is_soft = any(0 < code < 24 for code in self.shares) and any(232 < code < 255 for code in self.shares)
        ends = sum(share for code, share in self.shares.items() if code <= 24 or 232 <= code <= 255)
        return is_soft and len(self.shares) > 8 and ends > 0.9 and not self.is_coloured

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
        is_packed = all(mask.codes.max() < len(mask.codes) for mask in self._masks if mask.colours is not None)
        if is_packed and len(colours) <= 3 * len(self._files) and not settings.classes:
            return True
        one, other = list(self._files[clashes[0]].values())[:2]
        raise DataError(
            f"The index {clashes[0]} has one colour in {one} and another in {other}. Say what holds the classes, with "
            "one of:\n  palette=indices\n  palette=colours"
        )
