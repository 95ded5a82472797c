"""Masks: the codes that are in them, and the classes that those stand for."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treadle._recipes.segment import codes
from treadle._recipes.segment.mask_files import read_mask_file
from treadle._recipes.segment.settings import SegmentSettings
from treadle._vision.decoding import no_data_pixels
from treadle.errors import DataError

IGNORED = 255
"""The class of what is unlabelled, or has no data."""
LOSSY = "was saved as JPEG, or in another lossy format, which changes a mask's values"


class Reading(NamedTuple):
    """How the settings have masks read."""

    as_shown: bool = False
    masks_no_data: bool = True
    images_no_data: bool = True

    @classmethod
    def of(cls, settings: SegmentSettings) -> "Reading":
        return cls(settings.mask_values == "shown", settings.no_data == "all", settings.no_data in ("all", "images"))


_USUAL = Reading()


class Mask(NamedTuple):
    """In runs of equal pixels, row after row: few enough to sort, even for a whole tile."""

    codes: np.ndarray
    """Each that occurs. Those of a palette mask are its indices."""
    runs: np.ndarray
    """For each run, its place in `codes`."""
    lengths: np.ndarray
    size: tuple[int, int]
    colours: np.ndarray | None
    """For a palette mask, the code of each index's colour."""
    bits: int
    is_lossy: bool
    no_data: float | None
    """The value that its file declares to be no data."""
    ignores_alpha: bool
    is_deep: bool
    """Whether its values have over 8 bits."""

    def pixels(self) -> np.ndarray:
        return np.bincount(self.runs, self.lengths).astype(np.int64)

    def painted(self, values: np.ndarray) -> np.ndarray:
        """A map of shape (height, width), from a value for each code."""
        return values[self.runs].repeat(self.lengths).reshape(self.size[::-1])


def read_mask(path: Path, reading: Reading = _USUAL, image: Path | None = None) -> Mask:
    """Where the mask or its `image` has no data, the code is `NO_DATA`."""
    file = read_mask_file(path, as_shown=reading.as_shown)
    height, width = file.pixels.shape[:2]
    is_coloured = file.pixels.ndim == 3
    values = (file.pixels.view(np.uint32) if is_coloured else file.pixels).ravel()
    gaps = [file.missing if reading.masks_no_data else None]
    if image is not None and reading.images_no_data:
        with suppress(DataError):  # an image that cannot be read, or has another size, is reported when it is opened
            gaps.append(no_data_pixels(image))
    missing = np.isnan(values) if values.dtype.kind == "f" else np.zeros(len(values), bool)
    for gap in gaps:
        if gap is not None and gap.shape == (height, width):
            missing |= gap.ravel()
    changes = values[1:] != values[:-1]
    if missing.any():
        changes = (changes & ~missing[1:]) | (missing[1:] != missing[:-1])
    starts = np.flatnonzero(np.append(True, changes))
    has_data = ~missing[starts]
    found, places = np.unique(values[starts[has_data]], return_inverse=True)
    runs = np.full(len(starts), len(found))
    runs[has_data] = places
    found = _colour_codes(found.view(np.uint8).reshape(-1, 4)) if is_coloured else _value_codes(found, path)
    colours = None if file.palette is None else _colour_codes(file.palette[found])
    if not has_data.all():
        found = np.append(found, codes.NO_DATA)
        colours = None if colours is None else np.append(colours, codes.NO_DATA)
    no_data = file.no_data if reading.masks_no_data else None
    lengths = np.diff(starts, append=len(values))
    is_deep = file.pixels.itemsize > 1
    return Mask(
        found, runs, lengths, (width, height), colours, file.bits, file.is_lossy, no_data, file.ignores_alpha, is_deep
    )


def stretched(found: np.ndarray, bits: int) -> np.ndarray:
    """The codes of a mask of under 8 bits, as 8-bit greys: its highest value becomes 255."""
    return np.where(found == codes.NO_DATA, found, found * (255 // (2**bits - 1)))


def flattened(mask_codes: np.ndarray) -> np.ndarray:
    """Return a mask's codes with clear as black. Black paint becomes white, if it is the only paint.

    Clear stays as it is beside black and another colour, since no colour is sure to be free.
    """
    present = set(mask_codes.tolist()) - {codes.NO_DATA}
    if codes.CLEAR not in present or present > {0, codes.CLEAR}:
        return mask_codes
    return replaced(replaced(mask_codes, 0, 255), codes.CLEAR, 0)


def is_black_and(white: int, mask_codes: np.ndarray) -> bool:
    """Return whether a mask holds nothing but 0 and `white`."""
    return set(mask_codes.tolist()) <= {0, white, codes.NO_DATA}


def replaced(mask_codes: np.ndarray, old: int, new: int) -> np.ndarray:
    return np.where(mask_codes == old, new, mask_codes)


@dataclass(frozen=True)
class Legend:
    """Which class each code stands for."""

    spans: tuple[tuple[int, int, int], ...]
    """A first code, a last code, and their class. Of two that overlap the later holds."""
    unknown: str
    is_coloured: bool
    palette: tuple[tuple[int, int], ...] | None
    """The training masks' indices with their colours' codes, or `None` where a palette's colours are the classes."""
    trusts_indices: bool = False
    """Even where a mask has the training palette's colours in another order."""
    stretches: bool = False
    """Whether the classes are 8-bit greys, such as 0 and 255, which a file of fewer bits holds as 0 and 1."""
    no_data: int | None = None
    """The code that the training masks declare to be no data."""

    @classmethod
    def stored(cls, facts: Mapping[str, Any]) -> "Legend":
        fields = facts["legend"]
        palette = None if fields["palette"] is None else tuple(map(tuple, fields["palette"]))
        spans = list(map(tuple, fields["spans"]))
        if "no_data" not in fields:  # an older run, in which the largest value also stood for every negative one
            spans += [(last, codes.LOWEST, number) for _, last, number in spans if last == codes.LARGEST_VALUE]
        return cls(**{**fields, "spans": tuple(spans), "palette": palette})

    def classes_in(self, mask: Mask, path: Path) -> np.ndarray:
        """As uint8 of shape (height, width)."""
        if mask.is_lossy and self.unknown == "refuse":
            raise DataError(f"{path} {LOSSY}. Export it again as PNG.")
        found = self.codes_in(self._in_training_codes(mask), mask.colours)
        classes = self.classes_of(found)
        if (stray := found[classes < 0]).size:
            shown = ", ".join(codes.written(code, as_colour=self.is_coloured) for code in stray[:6].tolist())
            raise DataError(f"{path} has {shown}{' and more' if stray[6:].size else ''}, which no class stands for.")
        return mask.painted(classes.astype(np.uint8))

    def _in_training_codes(self, mask: Mask) -> np.ndarray:
        """Return a mask's codes, with clear and white spelled as in the training masks."""
        mask_codes = mask.codes if self._lists(codes.CLEAR) else flattened(mask.codes)
        if self.stretches:
            mask_codes = stretched(mask_codes, mask.bits)
        if is_black_and(codes.LARGEST_VALUE, mask_codes) and not self._lists(codes.LARGEST_VALUE):
            return replaced(mask_codes, codes.LARGEST_VALUE, 255)
        if {first for first, _, class_index in self.spans if class_index != IGNORED} == {0, codes.LARGEST_VALUE}:
            white = 2**mask.bits - 1
            if is_black_and(white, mask_codes) and not mask.is_deep:
                return replaced(mask_codes, white, codes.LARGEST_VALUE)
        return mask_codes

    def _lists(self, code: int) -> bool:
        return any(first <= code <= last for first, last, _ in self.spans)

    def codes_in(self, found: np.ndarray, colours: np.ndarray | None) -> np.ndarray:
        if colours is None or self.palette is None or self.trusts_indices:
            return colours if self.palette is None and colours is not None else found
        indices = {colour: index for index, colour in self.palette}
        is_telling = len(indices) == len(self.palette)
        indices[codes.NO_DATA] = codes.NO_DATA
        if is_telling and indices.keys() >= set(colours.tolist()):  # it may have been reordered
            return np.array([indices[colour] for colour in colours.tolist()])
        return found

    def classes_of(self, found: np.ndarray) -> np.ndarray:
        """-1 for a code that is to be refused."""
        classes = np.full(len(found), IGNORED if self.unknown == "ignore" else -1)
        for first, last, own in self.spans:
            classes[(found >= first) & (found <= last)] = own
        classes[found == codes.NO_DATA] = IGNORED
        if self.unknown == "nearest" and (stray := np.flatnonzero((classes < 0) & (found != codes.CLEAR))).size:
            colours, least = _colours(found[stray]), np.full(len(stray), np.inf)
            for first, _, own in self.spans:
                distance = ((colours - codes.colour_of(first)) ** 2).sum(1)
                classes[stray[distance <= least]], least = own, np.minimum(distance, least)
        return classes

    def code_of(self, number: int) -> int:
        return next(first for first, _, own in self.spans if own == number)


def _value_codes(found: np.ndarray, path: Path) -> np.ndarray:
    if (odd := found[(found != found.round()) | (found > np.float64(codes.LARGEST_VALUE))]).size:
        raise DataError(f"{path} holds values such as {odd[-1]:g}. A mask needs whole numbers up to 65535.")
    return np.array([codes.value_code(int(max(value, -codes.LOWEST))) for value in found.tolist()], np.int64)


def _colour_codes(colours: np.ndarray) -> np.ndarray:
    red, green, blue = colours[:, :3].astype(np.int64).T
    colour_codes = np.where((red == green) & (green == blue), red, codes.COLOUR | red << 16 | green << 8 | blue)
    return np.where(colours[:, 3:].any(1), codes.CLEAR, colour_codes)


def _colours(found: np.ndarray) -> np.ndarray:
    return np.where(found[:, None] & codes.COLOUR, found[:, None] >> (16, 8, 0) & 255, found[:, None].clip(0, 255))
