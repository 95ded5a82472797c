"""Finding and decoding image files."""

import os
import re
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from treadle.errors import DataError

_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found"}
_NOT_PICTURES = {"EPS", "PDF", "HDF5", "BUFR", "GRIB", "MPEG", "WMF"}  # Pillow names them, but needs other programs
_PHONE_SUFFIXES = {".heic", ".heif"}  # photos, whether or not Pillow has a plug-in for them


def entries(folder: Path) -> list[Path]:
    """A folder's files and folders in natural order, without hidden ones and what systems and tools leave behind."""
    try:
        names = [path.name for path in folder.iterdir()]
    except OSError as error:
        raise DataError(f"Cannot read the folder {folder}: {error.strerror}.") from None
    kept = [name for name in names if not name.startswith(".") and name.casefold() not in _LITTER]
    return [folder / name for name in sorted(kept, key=natural_order)]


def natural_order(name: str) -> tuple[list[str | int], str]:
    """`2` before `10`."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]{1,18})", name))], name


def images_under(folder: Path, _above: tuple[str, ...] = ()) -> Iterator[Path]:
    """Every image in a folder and those within it. Links are followed, but not in a circle."""
    real = os.path.realpath(folder)
    for path in () if real in _above else entries(folder):
        if path.is_dir():
            yield from images_under(path, (*_above, real))
        elif is_image(path):
            yield path


def is_image(path: Path) -> bool:
    """A file named like an image counts even if it is broken, so that it is reported. Any other is looked into."""
    suffix = path.suffix.lower()
    if Image.registered_extensions().get(suffix) in _formats() or suffix in _PHONE_SUFFIXES:
        return True
    try:
        if path.is_file():
            with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_formats()):
                return True
    except Exception:  # each of Pillow's plug-ins refuses in its own way
        pass
    return False


def read_image(path: Path, side: int | None = None) -> np.ndarray:
    """An upright RGB image of shape (height, width, 3), shrunk so that its shorter side is at most `side`."""
    try:
        with Image.open(path, formats=_formats()) as file:
            if side:
                file.draft(None, (side, side))  # a JPEG decodes faster at a half, a quarter or an eighth
            file.load()
            image = _as_rgb(ImageOps.exif_transpose(file))
    except UnidentifiedImageError:
        raise DataError(f"{path} is not an image that Pillow can read.") from None
    except Exception as error:
        raise DataError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    if side and min(image.size) > side:
        scale = side / min(image.size)
        image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BILINEAR)
    return np.asarray(image)


@cache
def _formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in Image.ID if name not in _NOT_PICTURES)


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these at 255
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        is_deep = image.mode.startswith("I;16") or values.max() > 255
        scale = 1 / 257 if is_deep else 255 if image.mode == "F" and values.max() <= 1 else 1
        image = Image.fromarray((values * scale).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:  # as a viewer shows it: the colour under a clear pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
