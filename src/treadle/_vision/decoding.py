"""From image files to arrays: upright, and refused at once if they are too large."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from treadle._vision.files import formats
from treadle.errors import DataError

MAX_PIXELS = 500_000_000
"""Above 20,000 x 20,000, the largest tiles of aerial sets. An image of over four bands may have fewer in proportion."""

Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own limit is below a Sentinel-2 tile
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
logging.getLogger("tifffile").setLevel(logging.CRITICAL)

_ORIENTATION = 0x0112
_GDAL_NODATA = 42113
_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TOO_LARGE = f"is over the limit of {MAX_PIXELS:,} pixels. Cut it into tiles."


@dataclass(frozen=True)
class Photo:
    """Decodes to RGB of shape (height, width, 3), shrunk so that the shorter side is at most `side`."""

    side: int | None = None
    filtered: bool = False
    """Always shrink with Pillow's filter, which is slower. Some stored runs were trained on its pixels."""

    def __call__(self, path: Path) -> np.ndarray:
        with opened(path) as file:
            full_size = file.size
            if self.side:
                file.draft(None, (self.side, self.side))  # a JPEG decodes faster at a half, a quarter or an eighth
            if file.size == full_size and not self.filtered and (pixels := _plain_jpeg(file, path)) is not None:
                return _resized(pixels, self._fitted(*full_size))
            image = _as_rgb(upright(file))
            size = self._fitted(*image.size)
            if self.filtered or min(image.size) >= 2 * min(size):  # from a halving on, OpenCV would skip pixels
                return np.asarray(image.resize(size, Image.Resampling.BILINEAR))
            return _resized(np.asarray(image), size)

    def _fitted(self, width: int, height: int) -> tuple[int, int]:
        scale = min(self.side / min(width, height), 1) if self.side else 1
        return round(width * scale), round(height * scale)


def read_bands(path: Path) -> np.ndarray:
    """An image's exact values, of shape (height, width, bands). That of an ordinary picture is RGB, or one grey."""
    with _naming(path):
        with path.open("rb") as stream:
            start = stream.read(26)
        if start.startswith(_TIFF_MARKS) and (bands := _tiff_bands(path)) is not None:
            return bands
        with opened(path) as file:
            if file.format == "PNG" and start[24:] in (b"\x10\x02", b"\x10\x06"):  # Pillow cuts 16-bit colour to 8
                file.load()
                deep: Any = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
                return np.ascontiguousarray(deep[..., ::-1])
            image = upright(file)
            is_grey = image.mode.startswith("I") or image.mode == "F"
            return native(np.asarray(image))[..., None] if is_grey else np.asarray(_as_rgb(image))


def upright_size(path: Path) -> tuple[int, int]:
    """Width and height, from the header."""
    with _naming(path):
        if _is_tiff(path):
            with _tiff_page(path) as page:
                size, turn = (page.imagewidth, page.imagelength), page.tags.valueof(_ORIENTATION, 1)
        else:
            with opened(path) as file:
                size = file.size  # asking a PNG for EXIF that it does not have up front would decode it
                turn = file.getexif().get(_ORIENTATION) if file.format != "PNG" or "exif" in file.info else 1
    return (size[1], size[0]) if turn in (5, 6, 7, 8) else size


def deep_band(path: Path) -> np.ndarray | None:
    """The values of a TIFF with one band of 32 bits or more, which Pillow misreads or cannot open. Else nothing."""
    with _naming(path):
        if not _is_tiff(path):
            return None
        with _tiff_page(path) as page:
            is_deep = page.samplesperpixel == 1 and page.bitspersample >= 32
        bands = _tiff_bands(path) if is_deep else None
    return None if bands is None else bands[..., 0]


def declared_no_data(path: Path) -> float | None:
    """The value that a GeoTIFF's header says stands for no measurement. It may be NaN."""
    with _naming(path):
        if not _is_tiff(path):
            return None
        with _tiff_page(path) as page:
            return _no_data_value(page)


def no_data_pixels(path: Path) -> np.ndarray | None:
    """Where a TIFF has no data, as upright booleans of shape (height, width). Nothing if it has data everywhere.

    Those are the pixels whose bands all hold NaN or the declared value, and those that its mask or its alpha hides.
    """
    with _naming(path):
        if not _is_tiff(path):
            return None
        with _tiff_page(path) as page:
            value = _no_data_value(page)
            missing = _masked(page)
            if value is not None or page.dtype.kind == "f" or _declares_alpha(page):
                bands = _samples(page)
                if _declares_alpha(page) and _is_alpha(bands[..., -1]):
                    missing = missing | (bands[..., -1] == 0)
                    bands = bands[..., :-1]
                missing = missing | _is_no_data(bands, value).all(2)
            return _turned(missing, page) if missing.any() else None


def tiff_codes(path: Path) -> np.ndarray | None:
    """The upright values of a TIFF with one band, as they are stored: 2 bits give 0 to 3. Nothing for other files."""
    with _naming(path):
        if not _is_tiff(path):
            return None
        with _tiff_page(path) as page:
            return _turned(_samples(page), page)[..., 0] if page.samplesperpixel == 1 else None


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    with _naming(path), Image.open(path, formats=formats()) as file:
        _check_size(path, *file.size)
        if file.format == "TIFF":
            with _tiff_page(path):  # which refuses a stack
                pass
        yield file


def upright(file: Image.Image) -> Image.Image:
    is_turned = file.format != "PNG" or "exif" in file.info  # as in `upright_size`
    file.load()
    if is_turned:
        ImageOps.exif_transpose(file, in_place=True)
    return file


def native(values: np.ndarray) -> np.ndarray:
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def as_bytes(values: np.ndarray) -> np.ndarray:
    """Deep values as uint8, by the range of their type."""
    is_deep = values.dtype == np.uint16
    is_real, values = values.dtype.kind == "f", np.nan_to_num(values.astype(np.float32))
    scale = 1 / 257 if is_deep or values.max() > 255 else 255 if is_real and values.max() <= 1 else 1
    return (values * scale).round().clip(0, 255).astype(np.uint8)


def _plain_jpeg(file: Image.Image, path: Path) -> np.ndarray | None:
    """Pillow's pixels in half its time. Nothing for a file that is turned, cut short or unusual in any other way."""
    from imagecodecs import jpeg8_decode

    if file.format != "JPEG" or file.mode != "RGB" or file.getexif().get(_ORIENTATION, 1) != 1:
        return None
    data = path.read_bytes()
    with suppress(RuntimeError):
        return jpeg8_decode(data, outcolorspace="RGB") if data.endswith(b"\xff\xd9") else None
    return None


def _resized(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return pixels if pixels.shape[1::-1] == size else cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these at 255
        image = Image.fromarray(as_bytes(native(np.asarray(image))))
    if image.has_transparency_data:  # as a viewer shows it: the colour under a clear pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _is_tiff(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(4) in _TIFF_MARKS


@contextmanager
def _tiff_page(path: Path) -> Iterator[Any]:
    import tifffile

    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        _check_size(path, page.imagewidth, page.imagelength, page.samplesperpixel * page.imagedepth)
        if _is_stack(file):
            raise DataError(
                f"{path} is a stack of several images. Save each slice as a file of its own, or the channels as the "
                "bands of one page: tifffile.imwrite(path, pixels, photometric='minisblack', planarconfig='contig')."
            )
        yield page


def _is_stack(file: Any) -> bool:
    """A map's overviews and its mask of valid pixels are further pages too. ImageJ may index only the first."""
    first = file.pages.first
    others = (page for page in islice(file.pages, 1, 9) if not (page.keyframe.is_reduced or page.keyframe.is_mask))
    slices = max(first.imagedepth, (file.imagej_metadata or {}).get("images", 1))
    return slices > 1 or any(page.shape == first.shape for page in others)


def _tiff_bands(path: Path) -> np.ndarray | None:
    """Nothing for a TIFF that is no plain grid of measurements: a palette, CMYK, a fax."""
    with _tiff_page(path) as page:
        if page.photometric not in (1, 2) or page.bitspersample < 8:
            return None
        values = page.asarray(maxworkers=1).reshape(page.shaped)  # (planes, depth, height, width, samples)
        bands = np.moveaxis(values[:, 0], 0, -1).reshape(page.imagelength, page.imagewidth, -1)
        turn = page.tags.valueof(_ORIENTATION, 1)
        may_be_alpha = bands.dtype == np.uint8 and bands.shape[2] in (2, 4) and page.extrasamples in ((1,), (2,))
    if may_be_alpha and ((bands[..., -1] == 255) | (bands[..., -1] == 0)).all():  # infrared is often called alpha too
        bands = bands[..., :-1]
    bands = bands.swapaxes(0, 1) if turn in (5, 6, 7, 8) else bands
    bands = bands[:: -1 if turn in (3, 4, 7, 8) else 1, :: -1 if turn in (2, 3, 6, 7) else 1]
    return np.ascontiguousarray(native(bands))


def _samples(page: Any) -> np.ndarray:
    values = page.asarray(maxworkers=1).reshape(page.shaped)  # (planes, depth, height, width, samples)
    bands = np.moveaxis(values[:, 0], 0, -1).reshape(page.imagelength, page.imagewidth, -1)
    return bands.astype(np.uint8) if bands.dtype == bool else native(bands)


def _turned(values: np.ndarray, page: Any) -> np.ndarray:
    turn = page.tags.valueof(_ORIENTATION, 1)
    values = values.swapaxes(0, 1) if turn in (5, 6, 7, 8) else values
    return np.ascontiguousarray(values[:: -1 if turn in (3, 4, 7, 8) else 1, :: -1 if turn in (2, 3, 6, 7) else 1])


def _no_data_value(page: Any) -> float | None:
    text = page.tags.valueof(_GDAL_NODATA, "").strip()
    return float(text) if text else None


def _is_no_data(values: np.ndarray, value: float | None) -> np.ndarray:
    if values.dtype.kind != "f":
        return np.zeros(values.shape, bool) if value is None else values == value
    missing = ~np.isfinite(values)
    if value is not None:  # the header's text is often rounded, as in -3.40282e+38
        missing |= np.isclose(values, np.float64(value), rtol=2e-6 if abs(value) > 1e30 else 2e-7, atol=0)
    return missing


def _masked(page: Any) -> np.ndarray:
    """What GDAL's internal mask hides, which is a further page. Without one, a single False."""
    for other in islice(page.parent.pages, 1, 9):
        if other.keyframe.is_mask and other.shape[:2] == (page.imagelength, page.imagewidth):
            return ~_samples(other).any(2)
    return np.zeros((), bool)


def _declares_alpha(page: Any) -> bool:
    return page.dtype.kind == "u" and bool(page.extrasamples) and page.extrasamples[-1] in (1, 2)


def _is_alpha(band: np.ndarray) -> bool:
    """Infrared is often called alpha too. True alpha is clear or opaque, but for its edges."""
    opaque = band == np.iinfo(band.dtype).max
    return bool(np.count_nonzero(opaque | (band == 0)) >= 0.9 * band.size and (opaque.any() or not band.any()))


def _check_size(path: Path, width: int, height: int, bands: int = 1) -> None:
    if width * height * max(bands / 4, 1) > MAX_PIXELS:
        raise DataError(f"{path}, at {width:,} x {height:,}{f' x {bands}' if bands > 4 else ''}, {_TOO_LARGE}")


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Image.DecompressionBombError:
        raise DataError(f"{path} {_TOO_LARGE}") from None
    except UnidentifiedImageError:
        raise DataError(f"{path} is not an image that Pillow can read.") from None
    except Exception as error:  # each decoder fails in its own way
        raise DataError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
