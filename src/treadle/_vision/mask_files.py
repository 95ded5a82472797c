"""Reading the pixels of a mask's file, whatever its format and depth."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from treadle._vision.decoding import declared_no_data, read_bands, upright_size
from treadle._vision.pillow_files import JPEG_FORMATS, load_upright, open_picture
from treadle._vision.raster import in_native_byte_order
from treadle._vision.tiff_files import (
    GEO_KEYS_TAG,
    ONE_ALPHA_BAND,
    RGB,
    declared_no_data_pixels,
    is_tiff,
    read_single_band,
)
from treadle.errors import DataError

if TYPE_CHECKING:
    from tifffile import TiffPage

_LOSSY_TIFF_COMPRESSIONS = (6, 7, 34892)  # kinds of JPEG
_PNG_GREY = 0
_PNG_COLOUR = 2
_WEBP_HEADER_BYTES = 12
_WEBP_LOSSY_CHUNK = b"VP8 "
_WEBP_LOSSLESS_CHUNK = b"VP8L"


class MaskFile(NamedTuple):
    """A mask's pixels, and what its file says about them. `MaskFile.read` makes one.

    Args:
        pixels: Values of shape (height, width), or uint8 colours of shape (height, width, 4) whose last byte is 1 if
            the pixel is clear.
        palette: The colours of the values, of shape (values, 3).
        bits: The depth of a grey mask, if that is under 8.
        is_lossy: Whether its compression may have changed the values.
        missing: Where the file says that it has no data.
        no_data: The value by which it says so.
        ignores_alpha: Whether the file is clear everywhere, and `pixels` are the colours that lie beneath.
    """

    pixels: np.ndarray
    palette: np.ndarray | None = None
    bits: int = 8
    is_lossy: bool = False
    missing: np.ndarray | None = None
    no_data: float | None = None
    ignores_alpha: bool = False

    @staticmethod
    def read(path: Path, *, as_shown: bool = False) -> "MaskFile":
        """Return a mask's values as they are stored.

        Args:
            path: The file. A `DataError` is raised if it is missing, too large or no image.
            as_shown: Return them as a viewer shows them instead: greys of under 8 bits stretched to 255, and those of
                a TIFF whose 0 is white inverted.
        """
        upright_size(path)  # which refuses such files
        read_format = _read_tiff if is_tiff(path) else _read_other_format
        return read_format(path, as_shown=as_shown)


def _read_other_format(path: Path, *, as_shown: bool) -> MaskFile:
    mask = _read_with_pillow(path, flatten=as_shown)
    if as_shown:
        return mask
    with path.open("rb") as stream:
        header = stream.read(26)
    if header.startswith(b"\x89PNG"):
        bits, colour_type = header[24:26]
        if colour_type == _PNG_GREY and bits < 8:
            return MaskFile(mask.pixels // (255 // (2**bits - 1)), bits=bits)
        if colour_type == _PNG_COLOUR and bits == 16:
            return _read_several_bands(path)
    with open_picture(path) as file:
        if file.mode == "1":
            return MaskFile(mask.pixels // 255, bits=1)
        is_lossy = file.format in JPEG_FORMATS or (file.format == "WEBP" and _is_lossy_webp(path))
    return mask._replace(is_lossy=is_lossy)


def _read_tiff(path: Path, *, as_shown: bool) -> MaskFile:
    import tifffile

    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        colour_map = page.colormap if page.photometric == tifffile.PHOTOMETRIC.PALETTE else None
        has_alpha = _has_alpha(page)
        # A map's alpha hides no-data, and a painted layer's hides the background.
        is_layer = has_alpha and GEO_KEYS_TAG not in page.tags
    if as_shown and (page.bitspersample < 32 or page.samplesperpixel > 1):
        mask = _read_with_pillow(path, flatten=True)
    elif (values := read_single_band(path)) is not None and colour_map is not None:
        mask = MaskFile(values, palette=colour_map.T >> 8 if colour_map.max() > 255 else colour_map.T)
    elif values is not None:
        mask = MaskFile(values, bits=min(page.bitspersample, 8))
    elif has_alpha and page.bitspersample == 8:
        mask = _read_with_pillow(path, flatten=False)
    else:
        mask = _read_several_bands(path)
    return mask._replace(
        is_lossy=page.compression in _LOSSY_TIFF_COMPRESSIONS and not as_shown,
        missing=None if is_layer else declared_no_data_pixels(path),
        no_data=declared_no_data(path),
    )


def _has_alpha(page: "TiffPage") -> bool:
    if not page.extrasamples:  # OpenCV does not say what its fourth band is
        return page.samplesperpixel == 4 and page.photometric == RGB
    return page.samplesperpixel in (2, 4) and page.extrasamples in ONE_ALPHA_BAND


def _read_with_pillow(path: Path, *, flatten: bool) -> MaskFile:
    with open_picture(path) as file:
        image = load_upright(file)
        if len(image.getbands()) > 1:
            return _flattened_colours(image) if flatten else _colours_and_clear(image)
        palette = np.resize(image.getpalette("RGB") or [0], (256, 3)) if image.mode == "P" else None
        if image.mode == "1":
            image = image.convert("L")
        return MaskFile(in_native_byte_order(np.asarray(image)), palette)


def _colours_and_clear(image: Image.Image) -> MaskFile:
    """Return a picture's colours, with its transparent pixels as one more."""
    pixels = np.array(image.convert("RGBA"))
    is_clear = pixels[..., 3] == 0
    pixels[..., 3] = 0
    if is_clear.all() and (pixels != pixels[0, 0]).any():  # some programs pad RGB with an alpha of 0
        return MaskFile(pixels, ignores_alpha=True)
    pixels[is_clear] = (0, 0, 0, 1)
    return MaskFile(pixels)


def _flattened_colours(image: Image.Image) -> MaskFile:
    """Return a picture's colours, with its transparent pixels as black. Paint that is all black becomes white."""
    pixels = np.array(image.convert("RGBA"))
    if image.has_transparency_data and (is_clear := pixels[..., 3] == 0).any():
        pixels[is_clear] = 0
        if not pixels[..., :3].any():
            pixels[~is_clear] = 255
    pixels[..., 3] = 0
    return MaskFile(pixels)


def _read_several_bands(path: Path) -> MaskFile:
    """Return a file's colours, or the one value that all its bands repeat."""
    bands = read_bands(path)
    num_bands = bands.shape[2]
    if num_bands == 3 and bands.dtype == np.uint16 and not (bands % 257).any():  # 8-bit colours, saved in 16
        bands = (bands // 257).astype(np.uint8)
    if num_bands == 3 and bands.dtype == np.uint8:
        return MaskFile(np.pad(bands, ((0, 0), (0, 0), (0, 1))))
    if np.array_equal(bands[..., 1:], bands[..., :-1], equal_nan=True):
        return MaskFile(bands[..., 0])
    raise DataError(
        f"{path} has {num_bands} bands of {bands.dtype} that differ. A mask needs one band of class values, or "
        "8-bit RGB. If each band is a class, save their argmax."
    )


def _is_lossy_webp(path: Path) -> bool:
    data = path.read_bytes()
    offset = _WEBP_HEADER_BYTES
    while (chunk_name := data[offset : offset + 4]) not in (_WEBP_LOSSY_CHUNK, _WEBP_LOSSLESS_CHUNK, b""):
        chunk_size = int.from_bytes(data[offset + 4 : offset + 8], "little")
        offset += 8 + chunk_size + chunk_size % 2
    return chunk_name == _WEBP_LOSSY_CHUNK
