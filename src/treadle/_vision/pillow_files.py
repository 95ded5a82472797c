"""Reading picture files with Pillow: JPEG, PNG, WebP and the like, and TIFFs with a palette or in CMYK."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np
from PIL import Image, ImageFile, ImageOps

from treadle._vision import tiff_files
from treadle._vision.files import picture_formats
from treadle._vision.orientation import ORIENTATION_TAG, UPRIGHT, oriented_size, turned_upright
from treadle._vision.raster import Raster, in_native_byte_order, opaque_share
from treadle._vision.read_errors import MAX_PIXELS, as_data_errors, check_size
from treadle._vision.video.containers import is_video
from treadle.errors import DataError

GREY_MODES = ("1", "L", "LA", "F", "I", "I;16", "I;16B", "I;16L")
JPEG_FORMATS = ("JPEG", "MPO")

_JPEG_END = b"\xff\xd9"
_MIN_OPAQUE_SHARE = 0.1


@contextmanager
def open_picture(path: Path) -> Iterator[ImageFile.ImageFile]:
    """As `Image.open`, but with Treadle's limit on pixels. Pillow's is below a Sentinel-2 tile, and is a global."""
    with as_data_errors(path), path.open("rb") as stream, _open_by_content(stream, path) as file:
        check_size(path, *file.size)
        if file.format == "TIFF":
            with tiff_files.open_page(path) as page:  # which refuses a stack
                stored_size = (page.imagewidth, page.imagelength)
            if file.width * file.height > (Image.MAX_IMAGE_PIXELS or MAX_PIXELS):
                file.im = Image.new(file.mode, stored_size, None).im  # Pillow checks again if it has to allocate
        yield file


def orientation_of(file: Image.Image) -> int:
    """Return the EXIF orientation, without decoding the file."""
    return file.getexif().get(ORIENTATION_TAG, UPRIGHT) if _may_have_exif(file) else UPRIGHT


def load_upright(file: Image.Image) -> Image.Image:
    """Decode an open file, turn it upright in place, and return it."""
    may_be_turned = _may_have_exif(file)
    file.load()
    if may_be_turned:
        ImageOps.exif_transpose(file, in_place=True)
    return file


def is_deep_grey(image: Image.Image) -> bool:
    """Return whether an image has one band of over 8 bits."""
    return image.mode.startswith("I") or image.mode == "F"


def decode_plain_jpeg(file: Image.Image, path: Path) -> np.ndarray | None:
    """Return Pillow's pixels in half its time. None for a file that is turned, cut short or unusual in any way."""
    from imagecodecs import jpeg8_decode

    if file.format != "JPEG" or file.mode != "RGB" or orientation_of(file) != UPRIGHT:
        return None
    data = path.read_bytes()
    if data.endswith(_JPEG_END):
        with suppress(RuntimeError):
            return jpeg8_decode(data, outcolorspace="RGB")
    return None


def read_raster(file: ImageFile.ImageFile, path: Path, at_least: tuple[int, int] | None = None) -> Raster:
    """Return the image in an open file. A JPEG may come reduced, down to the size `at_least`."""
    deep_colour = _decode_deep_colour(file, path)
    if deep_colour is not None:
        return _with_alpha_detected(deep_colour)
    full_size = file.size
    if at_least and file.format in JPEG_FORMATS:
        file.draft(None, oriented_size(at_least, orientation_of(file)))
    if file.size == full_size and (pixels := decode_plain_jpeg(file, path)) is not None:
        return Raster(pixels)
    is_deep_pgm = file.format == "PPM" and file.mode == "I"
    image = load_upright(file)
    if is_deep_grey(image):
        values = np.asarray(image).astype(np.uint16) if is_deep_pgm else in_native_byte_order(np.asarray(image))
        return Raster(values[..., None], no_data=image.info.get("transparency"))
    mode = "L" if image.mode in GREY_MODES else "RGB"
    if image.has_transparency_data:
        mode += "A"
    if image.mode != mode:
        image = image.convert(mode)
    return _with_alpha_detected(np.atleast_3d(np.asarray(image)))


def _open_by_content(stream: BinaryIO, path: Path) -> ImageFile.ImageFile:
    header = stream.read(16)
    for name in picture_formats():
        open_as, accepts = Image.OPEN[name]
        with suppress(SyntaxError, IndexError, TypeError, struct.error):  # how a plug-in says that it is another format
            accepted = accepts(header) if accepts else True
            if accepted and not isinstance(accepted, str):  # text says that its codec is not installed
                stream.seek(0)
                return open_as(stream, "")
    if is_video(path):
        raise DataError(
            f"{path} is named like a video, and images are needed here. `treadle predict` takes videos apart from "
            "images, with any recipe that has a VideoPredictor."
        )
    raise DataError(f"{path} is not an image that Pillow can read.")


def _may_have_exif(file: Image.Image) -> bool:
    """A PNG's EXIF counts only if it comes up front, since asking for any other would decode the file."""
    return file.format != "PNG" or "exif" in file.info


def _decode_deep_colour(file: ImageFile.ImageFile, path: Path) -> np.ndarray | None:
    """Return the values of a picture with several bands of over 8 bits, which Pillow would cut to 8. Else None."""
    if file.mode not in ("RGB", "RGBA", "LA") or file.format not in ("PNG", "PPM", "JPEG2000"):
        return None
    decoder_args = file.tile[0][3]  # a PNG's raw mode, or a PPM's with its largest value
    if file.format == "PNG" and ";16" not in str(decoder_args):
        return None
    if file.format == "PPM" and (not isinstance(decoder_args, tuple) or decoder_args[1] <= 255):
        return None
    orientation = orientation_of(file)
    file.load()  # which names the fault of a damaged file
    bgra = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if bgra is None or bgra.dtype == np.uint8:
        return None
    band_order = [0, 3] if decoder_args == "LA;16B" else [2, 1, 0, 3][: bgra.shape[2]]
    return turned_upright(bgra[..., band_order], orientation)


def _with_alpha_detected(values: np.ndarray) -> Raster:
    """In a PNG and its like, the last of two or four bands is alpha unless it varies and is hardly ever opaque."""
    raster = Raster(values)
    if raster.num_bands not in (2, 4):
        return raster
    last_band = values[..., -1]
    is_alpha = opaque_share(last_band) >= _MIN_OPAQUE_SHARE or last_band.min() == last_band.max()
    return raster.with_band_as_alpha() if is_alpha else raster
