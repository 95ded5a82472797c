"""Reading TIFF and GeoTIFF files with tifffile: any type and number of bands, alpha, masks and no-data."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from treadle._vision.orientation import ORIENTATION_TAG, UPRIGHT, turned_upright
from treadle._vision.raster import Raster, full_scale, in_native_byte_order, opaque_share
from treadle._vision.read_errors import as_data_errors, check_size
from treadle.errors import DataError

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffFrame, TiffPage

GDAL_NODATA_TAG = 42113
GEO_KEYS_TAG = 34735

# Photometric interpretations.
MIN_IS_WHITE = 0
MIN_IS_BLACK = 1
RGB = 2

# The meanings of an extra sample.
PREMULTIPLIED_ALPHA = 1
STRAIGHT_ALPHA = 2
ONE_ALPHA_BAND = ((PREMULTIPLIED_ALPHA,), (STRAIGHT_ALPHA,))

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MAX_FURTHER_PAGES = 8
_MIN_OPAQUE_SHARE = 0.8


def is_tiff(path: Path) -> bool:
    """Return whether a file starts as a TIFF does, whatever its name."""
    with path.open("rb") as stream:
        return stream.read(4) in _SIGNATURES


@contextmanager
def open_page(path: Path) -> Iterator["TiffPage"]:
    """Yield a TIFF's first page. Raise a `DataError` if the file is too large, or a stack of images."""
    import tifffile

    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        check_size(path, page.imagewidth, page.imagelength, page.samplesperpixel * page.imagedepth)
        if _is_stack(file):
            raise DataError(
                f"{path} is a stack of several images. Save each slice as a file of its own, or the channels as the "
                "bands of one page: tifffile.imwrite(path, pixels, photometric='minisblack', planarconfig='contig')."
            )
        yield page


def orientation_of(page: "TiffPage") -> int:
    return page.tags.valueof(ORIENTATION_TAG, UPRIGHT)


def no_data_value(page: "TiffPage") -> float | None:
    """Return the value that GDAL's tag declares to stand for no data, if there is one."""
    text = page.tags.valueof(GDAL_NODATA_TAG, "").strip()
    return float(text.replace(",", ".")) if text else None


def declares_alpha(page: "TiffPage") -> bool:
    """Return whether the header calls the last band alpha. It may still hold infrared."""
    if type_kind(page) != "u":
        return False
    if page.extrasamples:
        return page.extrasamples[-1] in (PREMULTIPLIED_ALPHA, STRAIGHT_ALPHA)
    return _is_rgb_and_one_more(page)  # OpenCV does not say what its fourth band is


def type_kind(page: "TiffPage") -> str:
    """Return NumPy's letter for the kind of the page's values, such as `u` or `f`."""
    if page.dtype is None:
        raise ValueError("its values are of no known type")
    return page.dtype.kind


def holds_measurements(page: "TiffPage") -> bool:
    """Return whether the page is a plain grid of values, and no palette, CMYK, YCbCr or fax."""
    return page.photometric in (MIN_IS_WHITE, MIN_IS_BLACK, RGB) and page.bitspersample * page.samplesperpixel != 1


def stored_values(page: "TiffPage | TiffFrame") -> np.ndarray:
    """Return a page's values as they are stored, upright, of shape (height, width, bands)."""
    header = _header_of(page)
    values = page.asarray(maxworkers=1).reshape(header.shaped)  # (planes, depth, height, width, samples)
    bands = np.moveaxis(values[:, 0], 0, -1).reshape(header.imagelength, header.imagewidth, -1)
    bands = bands.astype(np.uint8) if bands.dtype == bool else in_native_byte_order(bands)
    return turned_upright(bands, orientation_of(page.parent.pages.first))


def read_raster(page: "TiffPage") -> Raster:
    """Return the image of a page that `holds_measurements`, with 0 as black and at least 8 bits."""
    raster = _stored_raster(page)
    if raster.alpha is not None and not raster.is_alpha_unused and PREMULTIPLIED_ALPHA in page.extrasamples[-1:]:
        raster = replace(raster, values=_divided_by_alpha(raster.values, raster.alpha))
    is_inverted = page.photometric == MIN_IS_WHITE
    is_shallow = page.bitspersample < 8
    if type_kind(page) not in "ub" or not (is_inverted or is_shallow):
        return raster
    largest = 2**page.bitspersample - 1
    values = largest - raster.values if is_inverted else raster.values
    if is_shallow:
        values = (values * (255 / largest)).round().astype(np.uint8)
    return replace(raster, values=values, no_data=None, masked=raster.missing_pixels())


def read_single_band(path: Path) -> np.ndarray | None:
    """Return the upright values of a TIFF as they are stored, so 2 bits give 0 to 3. None if it has several bands."""
    with as_data_errors(path), open_page(path) as page:
        return stored_values(page)[..., 0] if page.samplesperpixel == 1 else None


def declared_no_data_pixels(path: Path) -> np.ndarray | None:
    """Return where a TIFF says that it has no data, as upright booleans of shape (height, width). None if nowhere.

    Those are the pixels whose bands all hold NaN or the declared value, and those that its mask or its alpha hides.
    """
    with as_data_errors(path), open_page(path) as page:
        if no_data_value(page) is None and type_kind(page) != "f" and not declares_alpha(page):
            missing = _masked_pixels(page)
        else:
            missing = _stored_raster(page).missing_pixels()
    return missing if missing is not None and missing.any() else None


def _stored_raster(page: "TiffPage") -> Raster:
    raster = Raster(stored_values(page), no_data=no_data_value(page), masked=_masked_pixels(page))
    last_band = raster.values[..., -1]
    if not _is_alpha(last_band, page):
        return raster
    raster = raster.with_band_as_alpha()
    if GEO_KEYS_TAG in page.tags and not last_band.any():  # a tile beyond the edge of its map
        return replace(raster, is_alpha_unused=False)
    return raster


def _is_alpha(last_band: np.ndarray, page: "TiffPage") -> bool:
    if declares_alpha(page) and opaque_share(last_band) >= _MIN_OPAQUE_SHARE:
        return True
    return _is_rgb_and_one_more(page) and bool((last_band == full_scale(last_band.dtype)).all())


def _is_rgb_and_one_more(page: "TiffPage") -> bool:
    return page.photometric == RGB and page.samplesperpixel == 4


def _divided_by_alpha(values: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Return the plain colours of premultiplied ones."""
    opaque = full_scale(alpha.dtype)
    is_translucent = (alpha > 0) & (alpha < opaque)
    divided = values.copy()
    divided[is_translucent] = (values[is_translucent] / alpha[is_translucent, None] * opaque).round().clip(0, opaque)
    return divided


def _masked_pixels(page: "TiffPage") -> np.ndarray | None:
    """Return what GDAL's internal mask hides, if the file has one. It is a further page."""
    for other in _further_pages(page.parent):
        if _header_of(other).is_mask and other.shape[:2] == (page.imagelength, page.imagewidth):
            return ~np.any(stored_values(other), 2)
    return None


def _is_stack(file: "TiffFile") -> bool:
    first = file.pages.first
    num_imagej_slices = (file.imagej_metadata or {}).get("images", 1)  # ImageJ may index only the first page
    if max(first.imagedepth, num_imagej_slices) > 1:
        return True
    for page in _further_pages(file):
        header = _header_of(page)
        is_overview_or_mask = header.is_reduced or header.is_mask
        if not is_overview_or_mask and page.shape == first.shape:
            return True
    return False


def _header_of(page: "TiffPage | TiffFrame") -> "TiffPage":
    """Return the page that holds this one's tags. tifffile lets like pages share them."""
    return cast("TiffPage", page.keyframe)


def _further_pages(file: "TiffFile") -> Iterator["TiffPage | TiffFrame"]:
    return islice(file.pages, 1, 1 + _MAX_FURTHER_PAGES)
