"""The reader of image files: exact values, upright, and refused at once if they are too large."""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import numpy as np
from PIL import Image, ImageOps

from treadle._vision.files import formats
from treadle.errors import DataError

MAX_PIXELS = 500_000_000
"""Above 20,000 x 20,000, the largest tiles of aerial sets. An image of over four bands may have fewer in proportion."""

WHITE = 255
"""What a model is given where a pixel is clear or has no data."""

_ORIENTATION = 0x0112
_GDAL_NODATA = 42113
_TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB = 0, 1, 2
_PREMULTIPLIED = 1
_GREY_MODES = ("1", "L", "LA", "F", "I", "I;16", "I;16B", "I;16L")
_ROWS = 256
_GEO_KEYS = 34735
_NINES = (999.9, 999.99, 9999, 9999.9, 9999.99, 99999, 999999)
_CUSTOMARY_FILL_VALUES = (*_NINES, *(-value for value in _NINES), -99, -99.9, -99.99, -999, -32767, -32768)
_HUGE = 1e15
_MAX_FILL_VALUES = 4


@dataclass(frozen=True)
class Raster:
    """An upright image. Palettes and other colour spaces have become RGB, and under 8 bits span 0 to 255."""

    values: np.ndarray
    """(height, width, bands)"""
    alpha: np.ndarray | None = None
    """(height, width), of the same type."""
    no_data: float | None = None
    """The value that the file declares for it."""
    masked: np.ndarray | None = None
    """True where the file's own mask hides a pixel."""
    fill_values: tuple[float, ...] = ()
    """Values such as -999 that stand for no data, though the file does not declare them."""
    is_alpha_unused: bool = False
    """Whether `alpha` is only padding, so that every pixel counts as opaque."""

    def with_alpha_as_band(self) -> "Raster":
        return self if self.alpha is None else replace(self, values=np.dstack([self.values, self.alpha]), alpha=None)

    def with_band_as_alpha(self) -> "Raster":
        """Return the image with its last band as alpha.

        An alpha with one value says nothing: programs pad RGB with 0, and 16 bits with 255. But an image of one
        colour that is clear everywhere is a blank one.
        """
        values = self.values[..., :-1]
        alpha = self.values[..., -1]
        is_unused = alpha.min() == alpha.max()
        if is_unused and alpha[0, 0] == 0:
            is_unused = (values != values[0, 0]).any()
        return replace(self, values=values, alpha=alpha, is_alpha_unused=bool(is_unused))

    def with_fill_values(self) -> "Raster":
        """Return the image with its `fill_values`: the customary ones that lie apart from all its other values."""
        if self.values.dtype.kind not in "if":
            return self
        extremes = np.array([np.fmin.reduce(self.values, None), np.fmax.reduce(self.values, None)], np.float64)
        if not _looks_like_fill(extremes).any():
            return self
        sample = self.subsampled()
        distinct = np.union1d(sample.values[~sample.missing_values()], extremes[np.isfinite(extremes)])
        is_candidate = _looks_like_fill(distinct)
        candidates = distinct[is_candidate]
        others = distinct[~is_candidate]
        if len(candidates) > _MAX_FILL_VALUES:  # measurements in units that make them huge
            return self
        if len(others):
            margin = (others[-1] - others[0]) / 4
            candidates = candidates[(candidates < others[0] - margin) | (candidates > others[-1] + margin)]
        return replace(self, fill_values=tuple(candidates.tolist()))

    def subsampled(self) -> "Raster":
        """Return a regular grid of at most about 256 x 256 of its pixels."""
        height, width = self.values.shape[:2]
        step = slice(None, None, math.ceil(math.sqrt(height * width) / 256))
        return self.part(step, step)

    def part(self, *index: slice) -> "Raster":
        alpha, masked = (None if plane is None else plane[index] for plane in (self.alpha, self.masked))
        return replace(self, values=self.values[index], alpha=alpha, masked=masked)

    def missing_values(self) -> np.ndarray:
        """For each band of each pixel, whether it is the declared value or not finite."""
        values, declared = self.values, self.no_data
        if values.dtype.kind != "f":
            missing = np.zeros(values.shape, bool) if declared is None else values == declared
        else:
            missing = ~np.isfinite(values)
            if declared is not None:  # the header's text is often rounded, as in -3.40282e+38
                tolerance = 2e-6 if abs(declared) > 1e30 else 2e-7
                missing |= np.isclose(values, np.float64(declared), rtol=tolerance, atol=0)
        for fill_value in self.fill_values:
            missing |= values == fill_value
        return missing

    def missing_pixels(self) -> np.ndarray:
        """Those that are clear, masked or missing in every band."""
        missing = np.all(self.missing_values(), 2)
        if self.alpha is not None and not self.is_alpha_unused:
            missing |= self.alpha == 0
        return missing if self.masked is None else missing | self.masked

    def as_bytes(self, ranges: Any = None) -> np.ndarray:
        """uint8, with grey as three bands. `ranges` has each band's values that become 0 and 255."""
        is_complete = self.alpha is None and self.no_data is None and self.masked is None
        if self.values.dtype == np.uint8 and is_complete:
            pixels = self.values
        else:
            pixels = np.empty(self.values.shape, np.uint8)
            for top in range(0, len(pixels), _ROWS):  # in strips: a tile in floats is several times its size
                pixels[top : top + _ROWS] = self.part(slice(top, top + _ROWS))._levels(ranges).round()
        return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB) if pixels.shape[2] == 1 else pixels

    def _levels(self, ranges: Any) -> np.ndarray:
        levels = self.values.astype(np.result_type(self.values, np.float32))
        if self.values.dtype != np.uint8:
            of_its_type = [(0, 1 if self.values.dtype.kind == "f" else np.iinfo(self.values.dtype).max)]
            levels = _on_scale(levels, ranges or of_its_type)
            levels[self.missing_values()] = 0
        if self.alpha is not None and not self.is_alpha_unused:  # as a viewer shows it
            levels = WHITE + (levels - WHITE) * (self.alpha[..., None] / np.float32(np.iinfo(self.alpha.dtype).max))
        levels[self.missing_pixels()] = WHITE
        return levels


def _on_scale(values: np.ndarray, ranges: Any) -> np.ndarray:
    if all(len(knots) == 2 for knots in ranges):
        low, high = np.array(ranges, values.dtype).T
        return (values.clip(low, high) - low) / (high - low) * 255
    bands = [np.interp(values[..., band], knots, np.linspace(0, 255, len(knots))) for band, knots in enumerate(ranges)]
    return np.dstack(bands)


def _looks_like_fill(values: np.ndarray) -> np.ndarray:
    is_customary = np.isclose(values[:, None], _CUSTOMARY_FILL_VALUES, rtol=2e-7, atol=0).any(1)
    return is_customary | (np.abs(values) >= _HUGE)


@dataclass(frozen=True)
class Photo:
    """Decodes a file to RGB to look at, by the range of its type. A model's input comes from `Bands` instead."""

    side: int | None = None
    """The shorter side is shrunk to this."""

    def __call__(self, path: Path) -> np.ndarray:
        pixels = read_image(path, (self.side, self.side) if self.side else None).as_bytes()
        pixels = pixels if pixels.shape[2] == 3 else visible(pixels)
        return shrunk(pixels, with_shorter_side(pixels.shape[1::-1], self.side))


def read_image(path: Path, at_least: tuple[int, int] | None = None) -> Raster:
    """A JPEG decodes faster at a half, a quarter or an eighth, and may come so if that is `at_least` this size."""
    with naming(path):
        if is_tiff(path):
            with tiff_page(path) as page:
                return _tiff_raster(page, path).with_fill_values()
        with opened(path) as file:
            if (deep := _deep_colour(file, path)) is not None:
                return _with_picture_alpha(deep)
            full_size = file.size
            if at_least and file.format in ("JPEG", "MPO"):
                file.draft(None, at_least[::-1] if _orientation(file) in (5, 6, 7, 8) else at_least)
            if file.size == full_size and (pixels := plain_jpeg(file, path)) is not None:
                return Raster(pixels)
            return _pillow_raster(file).with_fill_values()


def read_bands(path: Path) -> np.ndarray:
    """An image's exact values, of shape (height, width, bands), without its alpha."""
    return read_image(path).values


def upright_size(path: Path) -> tuple[int, int]:
    """Width and height, from the header."""
    with naming(path):
        if is_tiff(path):
            with tiff_page(path) as page:
                size, turn = (page.imagewidth, page.imagelength), page.tags.valueof(_ORIENTATION, 1)
        else:
            with opened(path) as file:
                size, turn = file.size, _orientation(file)
    return (size[1], size[0]) if turn in (5, 6, 7, 8) else size


def is_stored_grey(path: Path) -> bool:
    """From the header."""
    with naming(path):
        if is_tiff(path):
            with tiff_page(path) as page:
                return page.photometric <= _MIN_IS_BLACK and page.samplesperpixel - _declares_alpha(page) == 1
        with opened(path) as file:
            return file.mode in _GREY_MODES


def tiff_codes(path: Path) -> np.ndarray | None:
    """The upright values of a TIFF with one band, as they are stored: 2 bits give 0 to 3. Nothing for other files."""
    with naming(path):
        if not is_tiff(path):
            return None
        with tiff_page(path) as page:
            return tiff_samples(page)[..., 0] if page.samplesperpixel == 1 else None


def declared_no_data(path: Path) -> float | None:
    """The value that a GeoTIFF's header says stands for no measurement. It may be NaN."""
    with naming(path):
        if not is_tiff(path):
            return None
        with tiff_page(path) as page:
            return _no_data_value(page)


def no_data_pixels(path: Path) -> np.ndarray | None:
    """Where an image is clear or has no data, as upright booleans of shape (height, width). Nothing if nowhere."""
    with naming(path):
        if is_tiff(path):
            with tiff_page(path) as page:
                is_unsigned = page.dtype.kind not in "if"
            if is_unsigned:  # it has no fill values
                return declared_no_data_pixels(path)
        else:
            with opened(path) as file:
                if not file.has_transparency_data and file.mode not in ("I", "F"):
                    return None
    missing = read_image(path).missing_pixels()
    return missing if missing.any() else None


def declared_no_data_pixels(path: Path) -> np.ndarray | None:
    """Where a TIFF's bands all hold NaN or the declared value, or its mask or its alpha hides the pixel."""
    with naming(path), tiff_page(path) as page:
        if _no_data_value(page) is None and page.dtype.kind != "f" and not _declares_alpha(page):
            missing = _masked(page)
        else:
            missing = _stored_raster(page).missing_pixels()
    return missing if missing is not None and missing.any() else None


def with_shorter_side(size: tuple[int, ...], side: int | None) -> tuple[int, int]:
    """The size, shrunk in proportion if its shorter side is over `side`."""
    scale = min(side / min(size), 1) if side else 1
    return round(size[0] * scale), round(size[1] * scale)


def shrunk(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """From a halving on, OpenCV's quick filter would skip pixels, so Pillow's is used."""
    height, width, count = pixels.shape
    if (width, height) == size:
        return pixels
    if count != 3:
        return np.dstack([_filtered(pixels[..., band], size) for band in range(count)])
    if width >= 2 * size[0] or height >= 2 * size[1]:
        return _filtered(pixels, size)
    return cv2.resize(pixels, size, interpolation=cv2.INTER_LINEAR)


def visible(image: np.ndarray) -> np.ndarray:
    """The first three bands, to look at."""
    return np.ascontiguousarray(image[..., [0, 1, 2 if image.shape[2] > 2 else 0]])


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """As `Image.open`, but with Treadle's limit on pixels. Pillow's is below a Sentinel-2 tile, and is a global."""
    with naming(path), path.open("rb") as stream, _identified(stream, path) as file:
        _check_size(path, *file.size)
        if file.format == "TIFF":
            with tiff_page(path) as page:  # which refuses a stack
                stored_size = page.imagewidth, page.imagelength
            if file.width * file.height > (Image.MAX_IMAGE_PIXELS or MAX_PIXELS):
                file.im = Image.new(file.mode, stored_size, None).im  # Pillow checks again if it has to allocate
        yield file


def upright(file: Image.Image) -> Image.Image:
    is_turned = file.format != "PNG" or "exif" in file.info  # as in `_orientation`
    file.load()
    if is_turned:
        ImageOps.exif_transpose(file, in_place=True)
    return file


def native(values: np.ndarray) -> np.ndarray:
    return values.astype(values.dtype.newbyteorder("="), copy=False)


def plain_jpeg(file: Image.Image, path: Path) -> np.ndarray | None:
    """Pillow's pixels in half its time. Nothing for a file that is turned, cut short or unusual in any other way."""
    from imagecodecs import jpeg8_decode

    if file.format != "JPEG" or file.mode != "RGB" or _orientation(file) != 1:
        return None
    data = path.read_bytes()
    with suppress(RuntimeError):
        return jpeg8_decode(data, outcolorspace="RGB") if data.endswith(b"\xff\xd9") else None
    return None


def is_tiff(path: Path) -> bool:
    with path.open("rb") as stream:
        return stream.read(4) in _TIFF_MARKS


@contextmanager
def tiff_page(path: Path) -> Iterator[Any]:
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


def tiff_samples(page: Any) -> np.ndarray:
    """A page's stored values, upright, of shape (height, width, bands)."""
    values = page.asarray(maxworkers=1).reshape(page.shaped)  # (planes, depth, height, width, samples)
    bands = np.moveaxis(values[:, 0], 0, -1).reshape(page.imagelength, page.imagewidth, -1)
    bands = bands.astype(np.uint8) if bands.dtype == bool else native(bands)
    return _turned(bands, page.parent.pages.first.tags.valueof(_ORIENTATION, 1))


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Any failure to read becomes a `DataError` that names the file."""
    try:
        yield
    except (DataError, MemoryError):  # too little memory is no fault of the file
        raise
    except Exception as error:  # each decoder fails in its own way
        raise DataError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def _identified(stream: BinaryIO, path: Path) -> Image.Image:
    start = stream.read(16)
    for name in formats():
        open_as, accepts = Image.OPEN[name]
        with suppress(SyntaxError, IndexError, TypeError, struct.error):  # how a plug-in says that it is another format
            verdict = accepts(start) if accepts else True
            if verdict and not isinstance(verdict, str):  # text says that its codec is not installed
                stream.seek(0)
                return open_as(stream, "")
    raise DataError(f"{path} is not an image that Pillow can read.")


def _orientation(file: Image.Image) -> int:
    """Asking a PNG for EXIF that it does not have up front would decode it."""
    return file.getexif().get(_ORIENTATION, 1) if file.format != "PNG" or "exif" in file.info else 1


def _turned(values: np.ndarray, turn: int) -> np.ndarray:
    values = values.swapaxes(0, 1) if turn in (5, 6, 7, 8) else values
    return np.ascontiguousarray(values[:: -1 if turn in (3, 4, 7, 8) else 1, :: -1 if turn in (2, 3, 6, 7) else 1])


def _filtered(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR))


def _pillow_raster(file: Image.Image) -> Raster:
    is_pgm = file.format == "PPM" and file.mode == "I"
    image = upright(file)
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image).astype(np.uint16) if is_pgm else native(np.asarray(image))
        return Raster(values[..., None], no_data=image.info.get("transparency"))
    mode = ("L" if image.mode in _GREY_MODES else "RGB") + "A" * image.has_transparency_data
    values = np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
    return _with_picture_alpha(values)


def _deep_colour(file: Any, path: Path) -> np.ndarray | None:
    """The values of a picture with several bands of over 8 bits, which Pillow would cut to 8."""
    if file.mode not in ("RGB", "RGBA", "LA") or file.format not in ("PNG", "PPM", "JPEG2000"):
        return None
    layout = file.tile[0][3]
    if file.format == "PNG" and ";16" not in layout:
        return None
    if file.format == "PPM" and (isinstance(layout, str) or layout[1] <= 255):
        return None
    turn = _orientation(file)
    file.load()  # which names the fault of a damaged file
    values: Any = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None or values.dtype == np.uint8:
        return None
    order = [0, 3] if layout == "LA;16B" else [2, 1, 0, 3][: values.shape[2]]  # OpenCV gives BGRA
    return _turned(values[..., order], turn)


def _with_picture_alpha(values: np.ndarray) -> Raster:
    """In a PNG and its like, the last of two or four bands is alpha unless it varies and is hardly ever opaque."""
    last = values[..., -1]
    is_alpha = values.shape[2] in (2, 4) and (_opaque_share(last) >= 0.1 or last.min() == last.max())
    return Raster(values).with_band_as_alpha() if is_alpha else Raster(values)


def _opaque_share(alpha: np.ndarray) -> float:
    """Of the pixels that are not clear. It tells true alpha from infrared, which is often saved as alpha."""
    shown = np.count_nonzero(alpha)
    return float(np.count_nonzero(alpha == np.iinfo(alpha.dtype).max) / shown) if shown else 1


def _tiff_raster(page: Any, path: Path) -> Raster:
    """Pillow reads only what is no plain grid of measurements: a palette, CMYK, YCbCr, a fax."""
    if page.dtype is None or page.dtype.kind == "c":
        raise DataError(f"{path} holds complex numbers, or others of no known type. Save it as real numbers.")
    if page.photometric not in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB) or page.bitspersample * page.samplesperpixel == 1:
        missing = declared_no_data_pixels(path)
        with opened(path) as file:
            return replace(_pillow_raster(file), masked=missing)
    raster = _stored_raster(page)
    if raster.alpha is not None and not raster.is_alpha_unused and _PREMULTIPLIED in page.extrasamples[-1:]:
        raster = replace(raster, values=_divided_by_alpha(raster.values, raster.alpha))
    if page.dtype.kind not in "ub" or (page.bitspersample >= 8 and page.photometric != _MIN_IS_WHITE):
        return raster
    top = 2**page.bitspersample - 1
    values = top - raster.values if page.photometric == _MIN_IS_WHITE else raster.values
    if page.bitspersample < 8:
        values = (values * (255 / top)).round().astype(np.uint8)
    return replace(raster, values=values, no_data=None, masked=raster.missing_pixels())


def _stored_raster(page: Any) -> Raster:
    raster = Raster(tiff_samples(page), no_data=_no_data_value(page), masked=_masked(page))
    last_band = raster.values[..., -1]
    is_alpha = _declares_alpha(page) and _opaque_share(last_band) >= 0.8
    if not is_alpha and page.photometric == _RGB and page.samplesperpixel == 4:
        is_alpha = bool((last_band == _full_scale(last_band.dtype)).all())
    if not is_alpha:
        return raster
    raster = raster.with_band_as_alpha()
    if _GEO_KEYS in page.tags and not last_band.any():  # a tile beyond the edge of its map
        return replace(raster, is_alpha_unused=False)
    return raster


def _full_scale(dtype: np.dtype) -> int:
    return 1 if dtype.kind == "f" else np.iinfo(dtype).max


def _divided_by_alpha(values: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    top = np.iinfo(alpha.dtype).max
    is_partly_clear = (alpha > 0) & (alpha < top)
    divided = values.copy()
    divided[is_partly_clear] = (values[is_partly_clear] / alpha[is_partly_clear, None] * top).round().clip(0, top)
    return divided


def _no_data_value(page: Any) -> float | None:
    text = page.tags.valueof(_GDAL_NODATA, "").strip()
    return float(text.replace(",", ".")) if text else None


def _masked(page: Any) -> np.ndarray | None:
    """What GDAL's internal mask hides, which is a further page."""
    for other in islice(page.parent.pages, 1, 9):
        if other.keyframe.is_mask and other.shape[:2] == (page.imagelength, page.imagewidth):
            return ~np.any(tiff_samples(other), 2)
    return None


def _declares_alpha(page: Any) -> bool:
    if page.dtype.kind != "u":
        return False
    if page.extrasamples:
        return page.extrasamples[-1] in (1, 2)
    return page.photometric == _RGB and page.samplesperpixel == 4  # OpenCV does not say what its fourth band is


def _is_stack(file: Any) -> bool:
    """A map's overviews and its mask of valid pixels are further pages too. ImageJ may index only the first."""
    first = file.pages.first
    others = (page for page in islice(file.pages, 1, 9) if not (page.keyframe.is_reduced or page.keyframe.is_mask))
    slices = max(first.imagedepth, (file.imagej_metadata or {}).get("images", 1))
    return slices > 1 or any(page.shape == first.shape for page in others)


def _check_size(path: Path, width: int, height: int, bands: int = 1) -> None:
    if width * height * max(bands / 4, 1) > MAX_PIXELS:
        size = f"{width:,} x {height:,}" + (f" x {bands}" if bands > 4 else "")
        raise DataError(f"{path}, at {size}, is over the limit of {MAX_PIXELS:,} pixels. Cut it into tiles.")
