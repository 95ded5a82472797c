"""Reading an image file of any format: its exact values, its size and its no-data, all upright.

Every function raises a `DataError` that names a file which is missing, damaged or too large. Each also takes the path
of a video's frame.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np

from treadle._vision import pillow_files, tiff_files
from treadle._vision.orientation import oriented_size
from treadle._vision.raster import Raster
from treadle._vision.read_errors import as_data_errors
from treadle._vision.video.frame_paths import frame_pixels, frame_size, is_frame
from treadle.errors import DataError


def read_image(path: Path, at_least: tuple[int, int] | None = None) -> Raster:
    """Return an image's exact values, with its alpha and its no-data.

    Args:
        path: The file. Its content tells its format.
        at_least: The least width and height that will do. A JPEG decodes faster at a half, a quarter or an eighth.
    """
    if is_frame(path):
        return Raster(frame_pixels(path))
    with as_data_errors(path):
        if tiff_files.is_tiff(path):
            raster = _read_tiff(path)
        else:
            with pillow_files.open_picture(path) as file:
                raster = pillow_files.read_raster(file, path, at_least)
        return raster.with_fill_values()


def read_bands(path: Path) -> np.ndarray:
    """Return an image's exact values, of shape (height, width, bands), without its alpha.

    Args:
        path: The image's file.
    """
    return read_image(path).values


def upright_size(path: Path) -> tuple[int, int]:
    """Return the width and the height of the upright image, from the header.

    Args:
        path: The image's file.
    """
    if is_frame(path):
        return frame_size(path)
    with as_data_errors(path):
        if tiff_files.is_tiff(path):
            with tiff_files.open_page(path) as page:
                return oriented_size((page.imagewidth, page.imagelength), tiff_files.orientation_of(page))
        with pillow_files.open_picture(path) as file:
            return oriented_size(file.size, pillow_files.orientation_of(file))


def is_stored_grey(path: Path) -> bool:
    """Return whether the header says that an image has one grey band, with or without alpha."""
    if is_frame(path):
        return False
    with as_data_errors(path):
        if tiff_files.is_tiff(path):
            with tiff_files.open_page(path) as page:
                if page.photometric not in (tiff_files.MIN_IS_WHITE, tiff_files.MIN_IS_BLACK):
                    return False
                return page.samplesperpixel == (2 if tiff_files.declares_alpha(page) else 1)
        with pillow_files.open_picture(path) as file:
            return file.mode in pillow_files.GREY_MODES


def declared_no_data(path: Path) -> float | None:
    """Return the value that a GeoTIFF's header says stands for no data, which may be NaN. None if there is none.

    Args:
        path: An image's file, of any format.
    """
    with as_data_errors(path):
        if is_frame(path) or not tiff_files.is_tiff(path):
            return None
        with tiff_files.open_page(path) as page:
            return tiff_files.no_data_value(page)


def no_data_pixels(path: Path) -> np.ndarray | None:
    """Return where an image is transparent or has no data, as booleans of shape (height, width). None if nowhere.

    Args:
        path: The image's file. It is decoded only if its header leaves room for such pixels.
    """
    if is_frame(path):
        return None
    with as_data_errors(path):
        if tiff_files.is_tiff(path):
            with tiff_files.open_page(path) as page:
                may_have_fill_values = tiff_files.type_kind(page) in "if"
            if not may_have_fill_values:
                return tiff_files.declared_no_data_pixels(path)
        else:
            with pillow_files.open_picture(path) as file:
                if not file.has_transparency_data and file.mode not in ("I", "F"):
                    return None
    missing = read_image(path).missing_pixels()
    return missing if missing.any() else None


def first_three_bands(image: np.ndarray) -> np.ndarray:
    """Return three bands to look at: the first three, or the first, the second and the first again.

    Args:
        image: Of shape (height, width, bands), with at least two bands.
    """
    third_band = 2 if image.shape[2] > 2 else 0
    return np.ascontiguousarray(image[..., [0, 1, third_band]])


def _read_tiff(path: Path) -> Raster:
    with tiff_files.open_page(path) as page:
        if page.dtype is None or page.dtype.kind == "c":
            raise DataError(f"{path} holds complex numbers, or others of no known type. Save it as real numbers.")
        if tiff_files.holds_measurements(page):
            return tiff_files.read_raster(page)
    missing = tiff_files.declared_no_data_pixels(path)
    with pillow_files.open_picture(path) as file:
        return replace(pillow_files.read_raster(file, path), masked=missing)
