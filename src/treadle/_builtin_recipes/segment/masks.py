"""Masks as run-length encoded codes, and the legend that turns those codes into classes."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from treadle.errors import DataError
from treadle.vision.decoding import MaskFile, no_data_pixels

from . import codes
from .facts import SegmentFacts
from .settings import SegmentSettings

IGNORED = 255
"""The class of what is unlabelled, or has no data."""
LOSSY = "was saved as JPEG, or in another lossy format, which changes a mask's values"

_NO_CLASS = -1
_MAX_CODES_IN_MESSAGE = 6


class MaskOptions(NamedTuple):
    """How the settings have masks read."""

    as_shown: bool = False
    """Whether values are those that a viewer shows, and not those that the file stores."""
    heeds_mask_no_data: bool = True
    heeds_image_no_data: bool = True

    @classmethod
    def of(cls, settings: SegmentSettings) -> "MaskOptions":
        return cls(
            as_shown=settings.mask_values == "shown",
            heeds_mask_no_data=settings.no_data == "all",
            heeds_image_no_data=settings.no_data in ("all", "images"),
        )


_DEFAULT_READING = MaskOptions()


class Mask(NamedTuple):
    """A mask in runs of equal pixels, row after row. Runs are few enough to sort, even for a whole tile."""

    codes: np.ndarray
    """Each code that occurs. Those of a palette mask are its indices."""
    runs: np.ndarray
    """For each run, its index in `codes`."""
    run_lengths: np.ndarray
    size: tuple[int, int]
    """Width and height."""
    palette_colours: np.ndarray | None
    """For a palette mask, the code of each index's colour."""
    bits: int
    """The depth of a grey mask, if that is under 8."""
    is_deep: bool
    """Whether its values have over 8 bits."""
    is_lossy: bool
    no_data: float | None
    """The value that its file declares to be no data."""
    ignores_alpha: bool
    """Whether its file is clear everywhere, and `codes` are the colours that lie beneath."""

    def pixel_counts(self) -> np.ndarray:
        """Return how many pixels have each of `codes`."""
        return np.bincount(self.runs, self.run_lengths).astype(np.int64)

    def painted(self, values: np.ndarray) -> np.ndarray:
        """Return a map of shape (height, width), from a value for each of `codes`."""
        return values[self.runs].repeat(self.run_lengths).reshape(self.size[::-1])


def read_mask(path: Path, reading: MaskOptions = _DEFAULT_READING, image: Path | None = None) -> Mask:
    """Return the codes of a mask's file. Where the mask or its `image` has no data, the code is `NO_DATA`."""
    file = MaskFile.read(path, as_shown=reading.as_shown)
    height, width = file.pixels.shape[:2]
    is_coloured = file.pixels.ndim == 3
    values = (file.pixels.view(np.uint32) if is_coloured else file.pixels).ravel()
    missing = _missing_pixels(file, reading, image).ravel()

    starts = _run_starts(values, missing)
    has_data = ~missing[starts]
    distinct, indices = np.unique(values[starts[has_data]], return_inverse=True)
    runs = np.full(len(starts), len(distinct))  # the index at which `NO_DATA` is appended
    runs[has_data] = indices

    mask_codes = _colour_codes(distinct.view(np.uint8).reshape(-1, 4)) if is_coloured else _value_codes(distinct, path)
    palette_colours = None if file.palette is None else _colour_codes(file.palette[mask_codes])
    if not has_data.all():
        mask_codes = np.append(mask_codes, codes.NO_DATA)
        if palette_colours is not None:
            palette_colours = np.append(palette_colours, codes.NO_DATA)
    return Mask(
        codes=mask_codes,
        runs=runs,
        run_lengths=np.diff(starts, append=len(values)),
        size=(width, height),
        palette_colours=palette_colours,
        bits=file.bits,
        is_deep=file.pixels.itemsize > 1,
        is_lossy=file.is_lossy,
        no_data=file.no_data if reading.heeds_mask_no_data else None,
        ignores_alpha=file.ignores_alpha,
    )


def stretched(mask_codes: np.ndarray, bits: int) -> np.ndarray:
    """Return the codes of a mask of under 8 bits as 8-bit greys: its highest value becomes 255."""
    return np.where(mask_codes == codes.NO_DATA, mask_codes, mask_codes * (255 // (2**bits - 1)))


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
    """Which class each code stands for. A run stores it under these fields' names."""

    spans: tuple[tuple[int, int, int], ...]
    """A first code, a last code, and their class. Of two that overlap the later holds."""
    unknown: str
    """What becomes of a code in no span: `refuse`, `ignore` or `nearest`."""
    is_coloured: bool
    palette: tuple[tuple[int, int], ...] | None
    """The training masks' indices with their colours' codes, or `None` where a palette's colours are the classes."""
    trusts_indices: bool = False
    """Whether indices are the classes even where a mask has the training palette's colours in another order."""
    stretches: bool = False
    """Whether the classes are 8-bit greys, such as 0 and 255, which a file of fewer bits holds as 0 and 1."""
    no_data: int | None = None
    """The code that the training masks declare to be no data."""

    @classmethod
    def from_facts(cls, facts: SegmentFacts) -> "Legend":
        """Return the legend in a run's facts."""
        fields = facts["legend"]
        palette = None if fields["palette"] is None else tuple(map(tuple, fields["palette"]))
        spans = list(map(tuple, fields["spans"]))
        return cls(**{**fields, "spans": tuple(spans), "palette": palette})

    def classes_in(self, mask: Mask, path: Path) -> np.ndarray:
        """Return a mask's classes as uint8 of shape (height, width). Raise a `DataError` if a code has none."""
        if mask.is_lossy and self.unknown == "refuse":
            raise DataError(f"{path} {LOSSY}. Export it again as PNG.")
        mask_codes = self._by_training_palette(self._in_training_codes(mask), mask.palette_colours)
        classes = self.classes_of(mask_codes)
        if unknown_codes := mask_codes[classes == _NO_CLASS].tolist():
            shown = unknown_codes[:_MAX_CODES_IN_MESSAGE]
            listed = ", ".join(codes.format_code(code, as_colour=self.is_coloured) for code in shown)
            if len(unknown_codes) > len(shown):
                listed += " and more"
            raise DataError(f"{path} has {listed}, which no class stands for.")
        return mask.painted(classes.astype(np.uint8))

    def classes_of(self, mask_codes: np.ndarray) -> np.ndarray:
        """Return each code's class, or -1 for one that is to be refused."""
        classes = np.full(len(mask_codes), IGNORED if self.unknown == "ignore" else _NO_CLASS)
        for first, last, class_index in self.spans:
            classes[(mask_codes >= first) & (mask_codes <= last)] = class_index
        classes[mask_codes == codes.NO_DATA] = IGNORED
        if self.unknown == "nearest":
            is_unknown = (classes == _NO_CLASS) & (mask_codes != codes.CLEAR)
            if is_unknown.any():
                classes[is_unknown] = self._nearest_classes(mask_codes[is_unknown])
        return classes

    def code_of(self, class_index: int) -> int:
        """Return the code that a predicted mask has for a class."""
        return next(first for first, _, span_class in self.spans if span_class == class_index)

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

    def _by_training_palette(self, mask_codes: np.ndarray, palette_colours: np.ndarray | None) -> np.ndarray:
        """Return a palette mask's codes as the legend has them: its colours, or the training masks' indices."""
        if palette_colours is None:
            return mask_codes
        if self.palette is None:
            return palette_colours
        if self.trusts_indices:
            return mask_codes
        index_of = {colour: index for index, colour in self.palette}
        are_colours_distinct = len(index_of) == len(self.palette)
        index_of[codes.NO_DATA] = codes.NO_DATA
        if are_colours_distinct and index_of.keys() >= set(palette_colours.tolist()):  # it may have been reordered
            return np.array([index_of[colour] for colour in palette_colours.tolist()])
        return mask_codes

    def _nearest_classes(self, mask_codes: np.ndarray) -> np.ndarray:
        """Return the class whose colour is nearest to each code's."""
        colours = _colours_of(mask_codes)
        classes = np.full(len(mask_codes), _NO_CLASS)
        least_distance = np.full(len(mask_codes), np.inf)
        for first, _, class_index in self.spans:
            distance = ((colours - codes.colour_of(first)) ** 2).sum(1)
            classes[distance <= least_distance] = class_index
            least_distance = np.minimum(distance, least_distance)
        return classes

    def _lists(self, code: int) -> bool:
        return any(first <= code <= last for first, last, _ in self.spans)


def _missing_pixels(file: MaskFile, reading: MaskOptions, image: Path | None) -> np.ndarray:
    """Return where a mask or its image has no data, of shape (height, width)."""
    shape = file.pixels.shape[:2]
    missing = np.isnan(file.pixels) if file.pixels.dtype.kind == "f" else np.zeros(shape, bool)
    gaps = [file.missing] if reading.heeds_mask_no_data else []
    if image is not None and reading.heeds_image_no_data:
        with suppress(DataError):  # an image that cannot be read, or has another size, is reported when it is opened
            gaps.append(no_data_pixels(image))
    for gap in gaps:
        if gap is not None and gap.shape == shape:
            missing |= gap
    return missing


def _run_starts(values: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """Return the index at which each run starts. Missing pixels make one run, whatever their values."""
    changes = values[1:] != values[:-1]
    if missing.any():
        changes = (changes & ~missing[1:]) | (missing[1:] != missing[:-1])
    return np.flatnonzero(np.append(True, changes))


def _value_codes(values: np.ndarray, path: Path) -> np.ndarray:
    invalid = values[(values != values.round()) | (values > np.float64(codes.LARGEST_VALUE))]
    if invalid.size:
        raise DataError(f"{path} holds values such as {invalid[-1]:g}. A mask needs whole numbers up to 65535.")
    return np.array([codes.value_code(int(max(value, -codes.LOWEST))) for value in values.tolist()], np.int64)


def _colour_codes(colours: np.ndarray) -> np.ndarray:
    """Return `codes.colour_code` of each row. A fourth column marks what is clear."""
    red, green, blue = colours[:, :3].astype(np.int64).T
    colour_codes = np.where((red == green) & (green == blue), red, codes.COLOUR | red << 16 | green << 8 | blue)
    return np.where(colours[:, 3:].any(1), codes.CLEAR, colour_codes)


def _colours_of(mask_codes: np.ndarray) -> np.ndarray:
    """Return `codes.colour_of` each code, of shape (codes, 3)."""
    column = mask_codes[:, None]
    return np.where(column & codes.COLOUR, column >> (16, 8, 0) & 255, column.clip(0, 255))
