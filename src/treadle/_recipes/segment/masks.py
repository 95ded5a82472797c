"""Mask files: what is in them, and from their codes to classes and back."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from treadle._recipes.segment import codes
from treadle._vision.decoding import deep_band, native, opened, upright
from treadle.errors import DataError

IGNORED = 255
"""The class of what is unlabelled."""

_GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737)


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

    def pixels(self) -> np.ndarray:
        return np.bincount(self.runs, self.lengths).astype(np.int64)


def read_mask(path: Path) -> Mask:
    palette, is_coloured = None, False
    if (deep := deep_band(path)) is not None:
        values, size = deep.ravel(), deep.shape[::-1]
    else:
        with opened(path) as file:
            image = upright(file)
            values, size, is_coloured = _flat_values(image), image.size, len(image.getbands()) > 1
            palette = np.resize(image.getpalette("RGB") or [0], (256, 3)) if image.mode == "P" else None
    starts = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
    found, runs = np.unique(values[starts], return_inverse=True)
    if is_coloured:
        found = _colour_codes(found.view(np.uint8).reshape(-1, 4))
    elif (found != found.round()).any() or found.max() > codes.LARGEST_VALUE:
        raise DataError(f"{path} holds values such as {found[-1]:g}. A mask needs whole numbers up to 65535.")
    else:
        found = np.where(found < 0, codes.LARGEST_VALUE, found.clip(min=0).astype(np.int64))
    colours = None if palette is None else _colour_codes(palette[found])
    return Mask(found, runs, np.diff(starts, append=len(values)), size, colours)


@dataclass(frozen=True)
class Legend:
    """Decodes a mask to uint8 classes of shape (height, width)."""

    spans: tuple[tuple[int, int, int], ...]
    """A first code, a last code, and their class. Of two that overlap the later holds."""
    unknown: str
    is_coloured: bool
    palette: tuple[tuple[int, int], ...] | None
    """The training masks' indices with their colours' codes, or `None` where a palette's colours are the classes."""
    trusts_indices: bool = False
    """Even where a mask has the training palette's colours in another order."""

    @classmethod
    def stored(cls, facts: Mapping[str, Any]) -> "Legend":
        own = facts["legend"]
        palette = None if own["palette"] is None else tuple(map(tuple, own["palette"]))
        return cls(tuple(map(tuple, own["spans"])), own["unknown"], own["is_coloured"], palette, own["trusts_indices"])

    def __call__(self, path: Path) -> np.ndarray:
        mask = read_mask(path)
        found = self.codes_in(mask.codes, mask.colours)
        classes = self.classes_of(found)
        if (stray := found[classes < 0]).size:
            shown = ", ".join(codes.written(code, as_colour=self.is_coloured) for code in stray[:6].tolist())
            raise DataError(f"{path} has {shown}{' and more' if stray[6:].size else ''}, which no class stands for.")
        return classes.astype(np.uint8)[mask.runs].repeat(mask.lengths).reshape(mask.size[::-1])

    def codes_in(self, found: np.ndarray, colours: np.ndarray | None) -> np.ndarray:
        if colours is None or self.palette is None or self.trusts_indices:
            return colours if self.palette is None and colours is not None else found
        indices = {colour: index for index, colour in self.palette}
        if len(indices) == len(self.palette) and indices.keys() >= set(colours.tolist()):  # it may have been reordered
            return np.array([indices[colour] for colour in colours.tolist()])
        return found

    def classes_of(self, found: np.ndarray) -> np.ndarray:
        """-1 for a code that is to be refused."""
        classes = np.full(len(found), IGNORED if self.unknown == "ignore" else -1)
        for first, last, own in self.spans:
            classes[(found >= first) & (found <= last)] = own
        if self.unknown == "nearest" and (stray := np.flatnonzero(classes < 0)).size:
            colours, least = _colours(found[stray]), np.full(len(stray), np.inf)
            for first, _, own in self.spans:
                distance = ((colours - codes.colour_of(first)) ** 2).sum(1)
                classes[stray[distance <= least]], least = own, np.minimum(distance, least)
        return classes

    def code_of(self, number: int) -> int:
        return next(first for first, _, own in self.spans if own == number)

    def encoded(self, classes: np.ndarray, count: int, suffix: str, source: Path) -> bytes:
        """A file like the training masks. A TIFF keeps its place on the map, if its `source` has one."""
        own = [self.code_of(number) for number in range(count)]
        if self.is_coloured:
            image = Image.fromarray(np.array([codes.colour_of(code) for code in own], np.uint8)[classes])
        else:
            image = Image.fromarray(np.array(own, np.uint8 if max(own) < 256 else np.uint16)[classes])
        if self.palette and image.mode == "L":
            colours = dict(self.palette)
            image.putpalette([part for index in range(256) for part in codes.colour_of(colours.get(index, index))])
        options = {"compression": "tiff_lzw", "tiffinfo": _place_on_map(source)} if suffix == ".tif" else {}
        image.save(out := io.BytesIO(), "TIFF" if options else "PNG", **options)
        return out.getvalue()


def _flat_values(image: Image.Image) -> np.ndarray:
    if len(image.getbands()) == 1:
        return native(np.asarray(image.convert("L") if image.mode == "1" else image)).ravel()
    pixels = np.array(image.convert("RGBA"))
    if image.has_transparency_data and (is_clear := pixels[..., 3] == 0).any():  # painted on a clear layer
        pixels[is_clear] = 0
        if not pixels[..., :3].any():  # in black
            pixels[~is_clear] = 255
    pixels[..., 3] = 0
    return pixels.view(np.uint32).ravel()


def _colour_codes(colours: np.ndarray) -> np.ndarray:
    red, green, blue = colours[:, :3].astype(np.int64).T
    return np.where((red == green) & (green == blue), red, codes.COLOUR | red << 16 | green << 8 | blue)


def _colours(found: np.ndarray) -> np.ndarray:
    return np.where(found[:, None] & codes.COLOUR, found[:, None] >> (16, 8, 0) & 255, found[:, None].clip(0, 255))


def _place_on_map(source: Path) -> Any:
    import tifffile
    from PIL.TiffImagePlugin import ImageFileDirectory_v2

    kept = ImageFileDirectory_v2()
    try:
        with tifffile.TiffFile(source) as file:
            for tag in filter(None, map(file.pages.first.tags.get, _GEO_TAGS)):
                kept.tagtype[tag.code], kept[tag.code] = int(tag.dtype), tag.value
    except tifffile.TiffFileError:
        pass
    return kept
