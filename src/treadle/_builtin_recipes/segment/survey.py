"""A survey of a set's masks: which codes they hold, and whether they are binary, blurred, lossy or have palettes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from treadle.errors import DataError
from treadle.vision.decoding import map_catching_data_errors

from . import codes
from .mask_contents import (
    FEW_CODES,
    MAX_COUNTED_CODES,
    MaskContents,
    class_keys,
    hold_8_bit_greys,
    read_contents,
    with_clear_resolved,
    with_one_white,
)
from .masks import IGNORED, Legend, MaskOptions, stretched
from .pair import Pair
from .settings import SegmentSettings

_PaletteUses = dict[int, dict[int, Path]]
"""By a palette's index, and then by its colour's code, the first mask that gives the index that colour."""


class Survey:
    """Reads every mask of a set once, to learn what its classes may be.

    Attributes:
        shares: Each code's share of the pixels that have data, in the order of the codes.
        no_data_share: The share of all pixels that have no data.
        no_data: Each code that a mask declares to be no data, with such a mask.
        palette: As in `Legend`.
        stretches: As in `Legend`.
        is_coloured: Whether any code is a colour.
        is_one_bit: Whether every mask has one bit.
        lossy: A mask that was saved in a lossy format, if there is one.
        suffix: That of predicted masks.
    """

    def __init__(self, pairs: Sequence[Pair], settings: SegmentSettings) -> None:
        masks = with_one_white(with_clear_resolved(_read_masks(pairs, settings), settings), settings)
        self.stretches = hold_8_bit_greys(masks, settings)
        if self.stretches:
            masks = [mask._replace(codes=stretched(mask.codes, mask.bits)) for mask in masks]
        self._masks = masks
        self.is_one_bit = all(mask.bits == 1 for mask in masks)
        self.lossy_mask = next((mask.path for mask in masks if mask.is_lossy), None)
        self.no_data = _declared_no_data(masks)
        self.no_data_share = sum(mask.missing_area for mask in masks) / sum(mask.area for mask in masks)
        self.palette = _shared_palette(masks, settings)

        pixel_counts: Counter[int] = Counter()
        for mask in masks:
            for code, count in zip(self._codes_of(mask).tolist(), mask.pixel_counts.tolist(), strict=True):
                pixel_counts[code] += count
        self._num_pixels = pixel_counts.total()
        self.shares = {code: count / self._num_pixels for code, count in sorted(pixel_counts.items())}
        if len(self.shares) < 2 and self.no_data_share and not self.no_data:
            raise DataError(
                f"{self.no_data_share:.1%} of the pixels are transparent or have no data, and the others hold fewer "
                "than two classes. To train on all pixels, as for objects on a clear background, pass no_data=off."
            )
        self.is_coloured = any(code & codes.COLOUR for code in self.shares)
        is_tiff = masks[0].path.suffix.lower() in (".tif", ".tiff")
        self.suffix = ".tif" if is_tiff or any(map(codes.is_negative, self.shares)) else ".png"

    def format_code(self, code: int) -> str:
        """Return a code as the user would write it for these masks."""
        return codes.format_code(code, as_colour=self.is_coloured)

    def describe_mask_with_most_codes(self) -> str:
        """Return words that name the mask with the most codes, and their number."""
        mask = max(self._masks, key=lambda mask: len(mask.codes))
        or_more = " or more" if len(mask.codes) == MAX_COUNTED_CODES else ""
        return f"{mask.path} has {len(mask.codes):,}{or_more}"

    def is_blurred_binary(self) -> bool:
        """Return whether the masks are black and white with soft edges, as after JPEG or a smooth resize."""
        if self.is_coloured:
            return False
        if self.lossy_mask is not None and self.shares.keys() == {0, 255}:
            return True
        # No set of classes has values just above 0 and just below 255.
        is_soft = any(0 < code < 24 for code in self.shares) and any(232 < code < 255 for code in self.shares)
        dark_or_light_share = sum(share for code, share in self.shares.items() if code <= 24 or 232 <= code <= 255)
        has_grey_class = sum(mask.grey_area for mask in self._masks) > 1e-4 * self._num_pixels
        return is_soft and len(self.shares) > FEW_CODES and dark_or_light_share > 0.9 and not has_grey_class

    def object_value(self) -> int | None:
        """Return the value of the objects, if the masks are black and white."""
        if self.is_blurred_binary():
            return 255
        whites = (1,) if self.is_one_bit else (255, codes.LARGEST_VALUE)
        return next((value for value in whites if self.shares.keys() == {0, value}), None)

    def has_blends(self) -> bool:
        """Return whether most codes lie only in specks along the edges of the others, as after a smooth resize."""
        run_counts: Counter[int] = Counter()
        for mask in self._masks:
            run_counts.update(dict(zip(self._codes_of(mask).tolist(), mask.run_counts.tolist(), strict=True)))
        specks = [share for code, share in self.shares.items() if share * self._num_pixels < 2.5 * run_counts[code]]
        return len(specks) > max(2 * FEW_CODES, len(self.shares) / 2) and sum(specks) < 0.25

    def mixes_1_and_255(self) -> bool:
        """Return whether some masks are 0 and 1, and the others 0 and 255."""
        code_sets = {frozenset(self._codes_of(mask).tolist()) for mask in self._masks}
        some_mask_has_both = any(code_set >= {1, 255} for code_set in code_sets)
        return self.shares.keys() == {0, 1, 255} and frozenset({0, 255}) in code_sets and not some_mask_has_both

    def thickness(self, legend: Legend, among: set[Path]) -> float:
        """Return how many pixels across the classes are, in the masks `among`.

        It is the harmonic mean of their mean run lengths, in which the thinnest classes rule.
        """
        pixel_counts = np.zeros(256)
        run_counts = np.zeros(256)
        for mask in self._masks:
            if mask.path in among:
                classes = legend.classes_of(self._codes_of(mask)) % 256  # a code without a class counts as ignored
                pixel_counts += np.bincount(classes, mask.pixel_counts, minlength=256)
                run_counts += np.bincount(classes, mask.run_counts, minlength=256)
        return _harmonic_run_length(pixel_counts, run_counts)

    def _codes_of(self, mask: MaskContents) -> np.ndarray:
        """Return the codes that stand for classes, which may be the colours of a mask's palette."""
        if self.palette is None and mask.palette_colours is not None:
            return mask.palette_colours
        return mask.codes


def thickness_and_labelled_share(masks: Iterable[np.ndarray]) -> tuple[float, float]:
    """Return `Survey.thickness` for maps of classes, and the share of their pixels that are not ignored."""
    pixel_counts = np.zeros(256)
    run_counts = np.zeros(256)
    for classes in masks:
        pixels = classes.ravel()
        starts = np.flatnonzero(np.append(True, pixels[1:] != pixels[:-1]))
        pixel_counts += np.bincount(pixels[starts], np.diff(starts, append=len(pixels)), minlength=256)
        run_counts += np.bincount(pixels[starts], minlength=256)
    labelled_share = pixel_counts[:IGNORED].sum() / max(pixel_counts.sum(), 1)
    return _harmonic_run_length(pixel_counts, run_counts), float(labelled_share)


def _harmonic_run_length(pixel_counts: np.ndarray, run_counts: np.ndarray) -> float:
    present = np.flatnonzero(pixel_counts[:IGNORED])
    if not present.size:
        return 1.0
    return float(1 / (run_counts[present] / pixel_counts[present]).mean())


def _read_masks(pairs: Sequence[Pair], settings: SegmentSettings) -> list[MaskContents]:
    """Return the contents of the masks that can be read. The others are reported when every file is opened."""
    reading = MaskOptions.of(settings)
    results = map_catching_data_errors(lambda pair: read_contents(pair, reading), pairs)
    masks = [result for result in results if not isinstance(result, DataError)]
    if not masks:
        raise next(result for result in results if isinstance(result, DataError))
    return masks


def _declared_no_data(masks: Sequence[MaskContents]) -> dict[int, Path]:
    declared: dict[int, Path] = {}
    for mask in masks:
        if mask.no_data is not None and mask.no_data.is_integer() and abs(mask.no_data) <= codes.LARGEST_VALUE:
            declared.setdefault(codes.value_code(int(mask.no_data)), mask.path)
    return declared


def _shared_palette(masks: Sequence[MaskContents], settings: SegmentSettings) -> tuple[tuple[int, int], ...] | None:
    """Return the palettes' indices with their colours' codes, or None if the colours are the classes."""
    uses: _PaletteUses = defaultdict(dict)
    for mask in masks:
        if mask.palette_colours is not None:
            for index, colour in zip(mask.codes.tolist(), mask.palette_colours.tolist(), strict=True):
                uses[index].setdefault(colour, mask.path)
    if _are_classes_in_colours(masks, uses, settings):
        return None
    return tuple(sorted((index, min(colours)) for index, colours in uses.items()))


def _are_classes_in_colours(masks: Sequence[MaskContents], uses: _PaletteUses, settings: SegmentSettings) -> bool:
    """Return whether palettes hold the classes in their colours, and not in their indices.

    Paint programs and optimisers give each file a palette of its own. Labelling tools keep the indices.
    """
    if settings.palette:
        return settings.palette == "colours"
    keys = class_keys(settings)
    if any(map(codes.is_colour, [*keys, *(settings.ignore or ())])):
        return True
    colours = {colour for colours_of_index in uses.values() for colour in colours_of_index}
    codes_without_palette = {code for mask in masks if mask.palette_colours is None for code in mask.codes.tolist()}
    if any(code & codes.COLOUR for code in codes_without_palette) or (colours and colours <= codes_without_palette):
        return True
    if colours and colours <= {codes.parse(key)[0] for key in keys}:  # greys, named by their level
        return True
    clashing = [index for index, colours_of_index in uses.items() if len(colours_of_index) > 1]
    if not clashing:
        return False
    palette_masks = [mask for mask in masks if mask.palette_colours is not None]
    are_indices_packed = all(mask.codes.max(initial=-1) < len(mask.codes) for mask in palette_masks)
    if are_indices_packed and len(colours) <= 3 * len(uses) and not settings.classes:
        return True
    first_mask, second_mask = list(uses[clashing[0]].values())[:2]
    raise DataError(
        f"The index {clashing[0]} has one colour in {first_mask} and another in {second_mask}. Say what holds the "
        "classes, with one of:\n  palette=indices\n  palette=colours"
    )
