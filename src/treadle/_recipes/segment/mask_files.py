"""The pixels of a mask's file, whatever its format and depth."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from treadle._vision.decoding import (
    declared_no_data,
    declared_no_data_pixels,
    native,
    opened,
    read_bands,
    tiff_codes,
    upright,
    upright_size,
)
from treadle.errors import DataError

_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_LOSSY_IN_TIFF = (6, 7, 34892)
_GEO_KEYS = 34735
_PNG_GREY = 0
_PNG_COLOUR = 2


class MaskFile(NamedTuple):
    pixels: np.ndarray
    """Values of shape (height, width), or uint8 colours of shape (height, width, 4) whose last byte is 1 if clear."""
    palette: np.ndarray | None = None
    """The colours of the values, of shape (values, 3)."""
    bits: int = 8
    """Of a grey, if it has under 8."""
    is_lossy: bool = False
    missing: np.ndarray | None = None
    """Where the file says that it has no data."""
    no_data: float | None = None
    """The value by which it says so."""
    ignores_alpha: bool = False
    """Whether the file is clear everywhere, and `pixels` are the colours that lie beneath."""


def read_mask_file(path: Path, *, as_shown: bool) -> MaskFile:
    """A viewer shows greys of under 8 bits stretched to 255, and those of a TIFF whose 0 is white inverted."""
    upright_size(path)  # which refuses what is missing, too large or no image
    with path.open("rb") as stream:
        start = stream.read(26)
    if start.startswith(_TIFF_MARKS):
        return _tiff(path, as_shown=as_shown)
    shown = _by_pillow(path, flattened=as_shown)
    if as_shown:
        return shown
    if start.startswith(b"\x89PNG"):
        bits, kind = start[24:26]
        if kind == _PNG_GREY and bits < 8:
            return MaskFile(shown.pixels // (255 // (2**bits - 1)), bits=bits)
        if kind == _PNG_COLOUR and bits == 16:
            return MaskFile(_of_bands(read_bands(path), path))
    with opened(path) as file:
        if file.mode == "1":
            return MaskFile(shown.pixels // 255, bits=1)
        is_lossy = file.format in ("JPEG", "MPO") or (file.format == "WEBP" and _is_lossy_webp(path))
    return shown._replace(is_lossy=is_lossy)


def _tiff(path: Path, *, as_shown: bool) -> MaskFile:
    import tifffile

    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        palette = page.colormap if page.photometric == tifffile.PHOTOMETRIC.PALETTE else None
        has_alpha = page.samplesperpixel in (2, 4) and page.extrasamples in ((1,), (2,))
        if page.samplesperpixel == 4 and page.photometric == tifffile.PHOTOMETRIC.RGB and not page.extrasamples:
            has_alpha = True  # OpenCV does not say what its fourth band is
        is_layer = has_alpha and _GEO_KEYS not in page.tags  # a map's alpha hides no-data, a painting's the background
    if as_shown and (page.bitspersample < 32 or page.samplesperpixel > 1):
        mask = _by_pillow(path, flattened=True)
    elif (values := tiff_codes(path)) is not None and palette is not None:
        mask = MaskFile(values, palette.T >> 8 if palette.max() > 255 else palette.T)
    elif values is not None:
        mask = MaskFile(values, bits=min(page.bitspersample, 8))
    elif has_alpha and page.bitspersample == 8:
        mask = _by_pillow(path, flattened=False)
    else:
        mask = MaskFile(_of_bands(read_bands(path), path))
    return mask._replace(
        is_lossy=page.compression in _LOSSY_IN_TIFF and not as_shown,
        missing=None if is_layer else declared_no_data_pixels(path),
        no_data=declared_no_data(path),
    )


def _by_pillow(path: Path, *, flattened: bool) -> MaskFile:
    with opened(path) as file:
        image = upright(file)
        if len(image.getbands()) > 1:
            return MaskFile(_colours(image)) if flattened else _colours_and_clear(image)
        palette = np.resize(image.getpalette("RGB") or [0], (256, 3)) if image.mode == "P" else None
        return MaskFile(native(np.asarray(image.convert("L") if image.mode == "1" else image)), palette)


def _colours_and_clear(image: Image.Image) -> MaskFile:
    """Return a picture's colours, with its transparent pixels as one more."""
    pixels = np.array(image.convert("RGBA"))
    is_clear = pixels[..., 3] == 0
    pixels[..., 3] = 0
    if is_clear.all() and (pixels != pixels[0, 0]).any():  # some programs pad RGB with an alpha of 0
        return MaskFile(pixels, ignores_alpha=True)
    pixels[is_clear] = (0, 0, 0, 1)
    return MaskFile(pixels)


def _colours(image: Image.Image) -> np.ndarray:
    pixels = np.array(image.convert("RGBA"))
    if image.has_transparency_data and (is_clear := pixels[..., 3] == 0).any():  # painted on a clear layer
        pixels[is_clear] = 0
        if not pixels[..., :3].any():  # in black
            pixels[~is_clear] = 255
    pixels[..., 3] = 0
    return pixels


def _of_bands(bands: np.ndarray, path: Path) -> np.ndarray:
    """Colours, or the one value that all the bands repeat."""
    if bands.shape[2] == 3 and bands.dtype == np.uint16 and not (bands % 257).any():  # 8-bit colours, saved in 16
        bands = (bands // 257).astype(np.uint8)
    if bands.shape[2] == 3 and bands.dtype == np.uint8:
        return np.pad(bands, ((0, 0), (0, 0), (0, 1)))
    if np.array_equal(bands[..., 1:], bands[..., :-1], equal_nan=True):
        return bands[..., 0]
    raise DataError(
        f"{path} has {bands.shape[2]} bands of {bands.dtype} that differ. A mask needs one band of class values, or "
        "8-bit RGB. If each band is a class, save their argmax."
    )


def _is_lossy_webp(path: Path) -> bool:
    data = path.read_bytes()
    place = 12
    while data[place : place + 4] not in (b"VP8 ", b"VP8L", b""):  # the lossy chunk, the lossless one, or the end
        size = int.from_bytes(data[place + 4 : place + 8], "little")
        place += 8 + size + size % 2
    return data[place : place + 4] == b"VP8 "
