"""A predicted mask: where it has no data, its classes' shares, and its file."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from treadle._recipes.segment import codes
from treadle._recipes.segment.masks import IGNORED, Legend
from treadle._recipes.segment.settings import SegmentSettings
from treadle._vision.decoding import declared_no_data, no_data_pixels

_GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
_GDAL_NODATA = 42113


def with_no_data(classes: np.ndarray, image: Path, settings: SegmentSettings) -> np.ndarray:
    """The classes, which have the size of the image's file, with `IGNORED` where that has no data."""
    missing = None if settings.no_data == "off" else no_data_pixels(image)
    return classes if missing is None else np.where(missing, np.uint8(IGNORED), classes)


def class_shares(classes: np.ndarray, count: int) -> np.ndarray:
    """Each class's share of the pixels that have data. All are 0 if none has."""
    pixels = np.array(Image.fromarray(classes).histogram()[:count], np.float64)
    return pixels / max(pixels.sum(), 1)


def encoded(classes: np.ndarray, facts: Mapping[str, Any], suffix: str, image: Path) -> bytes:
    """A file like the training masks, which declares its no-data value. A TIFF keeps the image's place on the map."""
    legend = Legend.stored(facts)
    written = [legend.code_of(number) for number in range(len(facts["classes"]))]
    no_data = None
    if classes.max() == IGNORED or declared_no_data(image) is not None:
        no_data = _no_data_code(legend, written, is_signed=suffix == ".tif")
    table = [*written, *[written[0] if no_data is None else no_data] * (256 - len(written))]
    palette = None
    if legend.is_coloured:
        colour_table = np.array([codes.colour_of(code) for code in table], np.uint8)
        if codes.CLEAR in table:
            alpha = np.array([0 if code == codes.CLEAR else 255 for code in table], np.uint8)
            colour_table = np.column_stack([colour_table, alpha])
        pixels = colour_table[classes]
    else:
        values = np.array([codes.value_of(code) for code in table])
        kind = next(kind for kind in (np.uint8, np.uint16, np.int16, np.int32) if (values.astype(kind) == values).all())
        pixels = values.astype(kind)[classes]
        if legend.palette and kind is np.uint8:
            colours = dict(legend.palette)
            palette = np.array([codes.colour_of(colours.get(index, index)) for index in range(256)], np.uint8)
        elif facts.get("one_bit") and no_data is None and values.max() == 1:
            pixels = pixels.astype(bool)
    return _tiff(pixels, palette, no_data, image) if suffix == ".tif" else _png(pixels, palette, no_data)


def _no_data_code(legend: Legend, written: Sequence[int], *, is_signed: bool) -> int:
    """The training masks' own if they have one, else one that they ignore, else one that they do not use."""
    declared = [] if legend.no_data is None else [legend.no_data]
    ignored = [first for first, _, number in legend.spans if number == IGNORED]
    taken = set(written)
    if legend.is_coloured:  # GDAL compares each band with the value on its own, so no class may have that level
        taken = {level for code in written for level in codes.colour_of(code)}
    largest = 255 if legend.is_coloured else codes.LOWEST if is_signed else codes.LARGEST_VALUE
    choices = [*declared, *ignored, 255, 0, *range(127, 255), *range(1, 127)]
    free = [code for code in choices if code <= largest and code not in taken]
    return free[0] if free else next(code for code in choices if code <= largest and code not in written)


def _png(pixels: np.ndarray, palette: np.ndarray | None, no_data: int | None) -> bytes:
    """GDAL takes a PNG's transparent value for its no-data value."""
    picture = Image.fromarray(pixels)
    if palette is not None:
        picture.putpalette(palette.tobytes())
    if no_data is not None and picture.mode != "RGBA":
        picture.info["transparency"] = (no_data,) * 3 if pixels.ndim == 3 else no_data
    picture.save(out := io.BytesIO(), "PNG")
    return out.getvalue()


def _tiff(pixels: np.ndarray, palette: np.ndarray | None, no_data: int | None, image: Path) -> bytes:
    import tifffile

    tags = _place_on_map(image)
    if no_data is not None:
        tags.append((_GDAL_NODATA, "s", 0, str(codes.value_of(no_data))))
    tifffile.imwrite(
        out := io.BytesIO(),
        pixels,
        photometric="rgb" if pixels.ndim == 3 else "minisblack" if palette is None else "palette",
        colormap=None if palette is None else palette.T.astype(np.uint16) * 257,
        compression="zlib" if pixels.dtype == bool else "lzw",
        metadata=None,
        extratags=tags,
    )
    return out.getvalue()


def _place_on_map(image: Path) -> list[Any]:
    import tifffile

    try:
        with tifffile.TiffFile(image) as file:
            return [tag.astuple() for tag in map(file.pages.first.tags.get, _GEO_TAGS) if tag is not None]
    except tifffile.TiffFileError:
        return []
