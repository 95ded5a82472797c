"""Readers that take each file by its own type, and check neither its type nor its range against a set's.

`reader=pillow` chooses them, as does a stored run that records no value type. Such a run must predict on the pixels
that it was trained on, so these never change.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from treadle._vision import pillow_files, tiff_files
from treadle._vision.raster import STRIP_ROWS, Ranges, in_native_byte_order
from treadle._vision.read_errors import as_data_errors
from treadle._vision.resizing import with_shorter_side
from treadle._vision.video.frame_paths import frame_pixels, is_frame
from treadle.errors import DataError

_DEEP_COLOUR_PNGS = (b"\x10\x02", b"\x10\x06")
"""The bit depth and the colour type in the header of 16-bit RGB and RGBA."""


@dataclass(frozen=True)
class PillowPhotoDecoder:
    """Decodes a file to uint8 RGB as Pillow shows it, by the range of the file's own type.

    Args:
        side: The shorter side is shrunk to at most this.
        filtered: Always shrink with Pillow's filter, which is slower than OpenCV's.
    """

    side: int
    filtered: bool = False

    def __call__(self, path: Path) -> np.ndarray:
        with _open_photo(path) as file:
            full_size = file.size
            file.draft(None, (self.side, self.side))
            pixels = None
            if file.size == full_size and not self.filtered:
                pixels = pillow_files.decode_plain_jpeg(file, path)
            if pixels is None:
                image = _as_rgb(pillow_files.load_upright(file))
                size = with_shorter_side(image.size, self.side)
                if self.filtered or min(image.size) >= 2 * min(size):
                    return np.asarray(image.resize(size, Image.Resampling.BILINEAR))
                pixels = np.asarray(image)
        return cv2.resize(pixels, with_shorter_side(pixels.shape[1::-1], self.side))


def read_any_type(path: Path, num_bands: int, ranges: Ranges | None) -> np.ndarray:
    """Return uint8 of shape (height, width, `num_bands`). No-data is a value like any other.

    Deep values are stretched by `ranges`, which are linear, or without them by the range of their own type.
    """
    values = _read_values(path)
    is_grey = values.shape[2] == 1
    if (3 if is_grey else values.shape[2]) != num_bands:
        raise DataError(f"{path} has {values.shape[2]} band(s), and the training images have {num_bands}.")
    if values.dtype != np.uint8:
        values = _stretched(values, ranges) if ranges else _as_bytes(values)
    return values if values.shape[2] > 1 else values.repeat(3, 2)


def _open_photo(path: Path) -> AbstractContextManager[Image.Image]:
    return Image.fromarray(frame_pixels(path)) if is_frame(path) else pillow_files.open_picture(path)


def _read_values(path: Path) -> np.ndarray:
    if is_frame(path):
        return frame_pixels(path)
    with as_data_errors(path):
        if tiff_files.is_tiff(path) and (values := _read_plain_tiff(path)) is not None:
            return values
        with path.open("rb") as stream:
            depth_and_colour_type = stream.read(26)[24:]
        with pillow_files.open_picture(path) as file:
            if file.format == "PNG" and depth_and_colour_type in _DEEP_COLOUR_PNGS:
                file.load()  # which names the fault of a damaged file
                bgr = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
                if bgr is None:
                    raise ValueError("OpenCV cannot decode it")
                return np.ascontiguousarray(bgr[..., ::-1])
            image = pillow_files.load_upright(file)
            if pillow_files.is_deep_grey(image):
                return in_native_byte_order(np.asarray(image))[..., None]
            return np.asarray(_as_rgb(image))


def _read_plain_tiff(path: Path) -> np.ndarray | None:
    """Return a TIFF's bands, without an alpha of only 0 and 255. None if it is for Pillow to read."""
    with tiff_files.open_page(path) as page:
        if page.photometric not in (tiff_files.MIN_IS_BLACK, tiff_files.RGB) or page.bitspersample < 8:
            return None
        values = tiff_files.stored_values(page)
        declares_alpha = values.shape[2] in (2, 4) and page.extrasamples in tiff_files.ONE_ALPHA_BAND
    if declares_alpha and values.dtype == np.uint8 and np.isin(values[..., -1], (0, 255)).all():
        return np.ascontiguousarray(values[..., :-1])
    return values


def _stretched(values: np.ndarray, ranges: Ranges) -> np.ndarray:
    low, high = np.array(ranges, np.float32).T
    pixels = np.empty((*values.shape[:2], len(ranges)), np.uint8)
    for top in range(0, len(values), STRIP_ROWS):
        rows = slice(top, top + STRIP_ROWS)
        shares = (np.nan_to_num(values[rows]).clip(low, high) - low) / (high - low)
        pixels[rows] = (shares * 255).round()
    return pixels


def _as_bytes(values: np.ndarray) -> np.ndarray:
    """Return uint8, taking the values to reach to 65535, 1 or 255 as their type and their maximum suggest."""
    floats = np.nan_to_num(values.astype(np.float32))
    if values.dtype == np.uint16 or floats.max() > 255:
        floats = floats * (1 / 257)
    elif values.dtype.kind == "f" and floats.max() <= 1:
        floats = floats * 255
    return floats.round().clip(0, 255).astype(np.uint8)


def _as_rgb(image: Image.Image) -> Image.Image:
    if pillow_files.is_deep_grey(image):
        image = Image.fromarray(_as_bytes(in_native_byte_order(np.asarray(image))))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
