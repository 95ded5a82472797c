"""A predicted mask: where it has no data, its classes' sizes, and its PNG or GeoTIFF file."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from treadle.vision.decoding import declared_no_data, no_data_pixels
from treadle.vision.maps import Place, geotiff_of

from . import codes, map_outputs
from .facts import SegmentFacts
from .masks import IGNORED, Legend
from .settings import SegmentSettings

_GEO_TAGS = (33550, 33922, 34264, 34735, 34736, 34737, 50844)
_GDAL_METADATA_TAG = 42112
_GDAL_NO_DATA_TAG = 42113
_VALUE_TYPES = (np.uint8, np.uint16, np.int16, np.int32)

_Tag = tuple[int | str, int | str, int | None, object, bool]


def with_no_data(classes: np.ndarray, image: Path, settings: SegmentSettings) -> np.ndarray:
    """Return the classes, which have the size of the image's file, with `IGNORED` where that has no data."""
    missing = None if settings.no_data == "off" else no_data_pixels(image)
    return classes if missing is None else np.where(missing, np.uint8(IGNORED), classes)


def pixel_counts(classes: np.ndarray, num_classes: int) -> np.ndarray:
    """Return how many pixels each class has, as floats."""
    return np.array(Image.fromarray(classes).histogram()[:num_classes], np.float64)


def encode_mask(
    classes: np.ndarray, facts: SegmentFacts, suffix: str, image: Path | None = None, place: Place | None = None
) -> bytes:
    """Return the bytes of a file like the training masks, which declares its no-data value.

    A TIFF names its classes. It keeps the georeferencing tags of `image`, or else gets those of its `place`.
    """
    legend = Legend.from_facts(facts)
    class_codes = [legend.code_of(class_index) for class_index in range(len(facts["classes"]))]
    no_data = None
    if classes.max() == IGNORED or (image and declared_no_data(image) is not None):
        no_data = _no_data_code(legend, class_codes, is_signed=suffix == ".tif")
    filler = class_codes[0] if no_data is None else no_data
    code_table = class_codes + [filler] * (256 - len(class_codes))

    palette = None
    if legend.is_coloured:
        pixel_table = _colour_table(code_table)
    else:
        pixel_table = _value_table(code_table)
        if legend.palette and pixel_table.dtype == np.uint8:
            colours = dict(legend.palette)
            palette = _colour_table([colours.get(index, index) for index in range(256)])
        elif facts["one_bit"] and no_data is None and pixel_table.max() == 1:
            pixel_table = pixel_table.astype(bool)
    pixels = pixel_table[classes]
    if suffix != ".tif":
        return _png_bytes(pixels, palette, no_data)
    tags = _georeferencing_tags(image) if image else []
    if place and not tags:  # it is from a world file, or from JPEG 2000
        tags = _georeferencing_tags(io.BytesIO(geotiff_of(place)))
    tags.append((_GDAL_METADATA_TAG, "s", 0, map_outputs.gdal_metadata(facts), False))
    return _tiff_bytes(pixels, palette, no_data, tags)


def _colour_table(code_table: Sequence[int]) -> np.ndarray:
    """Return each code's RGB, or its RGBA if one of them is clear."""
    colours = np.array([codes.colour_of(code) for code in code_table], np.uint8)
    if codes.CLEAR not in code_table:
        return colours
    alpha = np.array([0 if code == codes.CLEAR else 255 for code in code_table], np.uint8)
    return np.column_stack([colours, alpha])


def _value_table(code_table: Sequence[int]) -> np.ndarray:
    """Return each code's value, in the narrowest type that holds them all."""
    values = np.array([codes.value_of(code) for code in code_table])
    dtype = next(dtype for dtype in _VALUE_TYPES if (values.astype(dtype) == values).all())
    return values.astype(dtype)


def _no_data_code(legend: Legend, class_codes: Sequence[int], *, is_signed: bool) -> int:
    """Return the training masks' own if they have one, else one that they ignore, else one that they do not use."""
    if legend.is_coloured:  # GDAL compares each band with the value on its own, so no class may have that level
        taken = {level for code in class_codes for level in codes.colour_of(code)}
        largest = 255
    else:
        taken = set(class_codes)
        largest = codes.LOWEST if is_signed else codes.LARGEST_VALUE
    declared = [] if legend.no_data is None else [legend.no_data]
    ignored = [first for first, _, class_index in legend.spans if class_index == IGNORED]
    choices = [code for code in (*declared, *ignored, 255, 0, *range(127, 255), *range(1, 127)) if code <= largest]
    free = [code for code in choices if code not in taken]
    return free[0] if free else next(code for code in choices if code not in class_codes)


def _png_bytes(pixels: np.ndarray, palette: np.ndarray | None, no_data: int | None) -> bytes:
    picture = Image.fromarray(pixels)
    if palette is not None:
        picture.putpalette(palette.tobytes())
    if no_data is not None and picture.mode != "RGBA":  # GDAL takes a PNG's transparent value for its no-data value
        picture.info["transparency"] = (no_data,) * 3 if pixels.ndim == 3 else no_data
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    return buffer.getvalue()


def _tiff_bytes(pixels: np.ndarray, palette: np.ndarray | None, no_data: int | None, tags: list[_Tag]) -> bytes:
    import tifffile

    if no_data is not None:
        tags.append((_GDAL_NO_DATA_TAG, "s", 0, str(codes.value_of(no_data)), False))
    if pixels.ndim == 3:
        photometric = "rgb"
    elif palette is not None:
        photometric = "palette"
    else:
        photometric = "minisblack"
    buffer = io.BytesIO()
    tifffile.imwrite(
        buffer,
        pixels,
        photometric=photometric,
        colormap=None if palette is None else palette.T.astype(np.uint16) * 257,
        compression="zlib" if pixels.dtype == bool else "lzw",
        metadata=None,
        extratags=tags,
    )
    return buffer.getvalue()


def _georeferencing_tags(image: Path | io.BytesIO) -> list[_Tag]:
    """Return the tags that place a GeoTIFF on the map, as tifffile's `extratags`. Any other file has none."""
    import tifffile

    try:
        with tifffile.TiffFile(image) as file:
            return [tag.astuple() for tag in map(file.pages.first.tags.get, _GEO_TAGS) if tag is not None]
    except tifffile.TiffFileError:
        return []
