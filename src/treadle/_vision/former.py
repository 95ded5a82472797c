"""The pixels of release 0.1.0, for the stored runs that were trained on them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from treadle._vision import decoding
from treadle.errors import DataError

_ROWS = 256


@dataclass(frozen=True)
class PillowPhoto:
    """Decodes to RGB as Pillow shows it, shrunk so that the shorter side is at most `side`."""

    side: int
    filtered: bool = False
    """Always shrink with Pillow's filter, which is slower."""

    def __call__(self, path: Path) -> np.ndarray:
        with decoding.opened(path) as file:
            full_size = file.size
            file.draft(None, (self.side, self.side))
            pixels = decoding.plain_jpeg(file, path) if file.size == full_size and not self.filtered else None
            if pixels is None:
                image = _as_rgb(decoding.upright(file))
                size = decoding.with_shorter_side(image.size, self.side)
                if self.filtered or min(image.size) >= 2 * min(size):
                    return np.asarray(image.resize(size, Image.Resampling.BILINEAR))
                pixels = np.asarray(image)
        return cv2.resize(pixels, decoding.with_shorter_side(pixels.shape[1::-1], self.side))


def former_bands(path: Path, count: int, ranges: Any) -> np.ndarray:
    """uint8 of shape (height, width, `count`). A file of any type is taken, and no-data is a value like any other."""
    values = _values(path)
    if (3 if values.shape[2] == 1 else values.shape[2]) != count:
        raise DataError(f"{path} has {values.shape[2]} band(s), and the training images have {count}.")
    if values.dtype != np.uint8:
        values = _stretched(values, ranges) if ranges else _as_bytes(values)
    return values if values.shape[2] > 1 else values.repeat(3, 2)


def _values(path: Path) -> np.ndarray:
    with decoding.naming(path):
        if decoding.is_tiff(path):
            with decoding.tiff_page(path) as page:
                if page.photometric in (1, 2) and page.bitspersample >= 8:
                    bands = decoding.tiff_samples(page)
                    is_declared = bands.shape[2] in (2, 4) and page.extrasamples in ((1,), (2,))
                    is_alpha = is_declared and bands.dtype == np.uint8 and np.isin(bands[..., -1], (0, 255)).all()
                    return np.ascontiguousarray(bands[..., :-1]) if is_alpha else bands
        with path.open("rb") as stream:
            depth_and_colour = stream.read(26)[24:]
        with decoding.opened(path) as file:
            if file.format == "PNG" and depth_and_colour in (b"\x10\x02", b"\x10\x06"):
                file.load()
                deep: Any = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
                return np.ascontiguousarray(deep[..., ::-1])
            image = decoding.upright(file)
            return decoding.native(np.asarray(image))[..., None] if _is_deep(image) else np.asarray(_as_rgb(image))


def _stretched(values: np.ndarray, ranges: Any) -> np.ndarray:
    low, high = np.array(ranges, np.float32).T
    out = np.empty((*values.shape[:2], len(ranges)), np.uint8)
    for top in range(0, len(values), _ROWS):
        shares = (np.nan_to_num(values[top : top + _ROWS]).clip(low, high) - low) / (high - low)
        out[top : top + _ROWS] = (shares * 255).round()
    return out


def _as_bytes(values: np.ndarray) -> np.ndarray:
    floats = np.nan_to_num(values.astype(np.float32))
    if values.dtype == np.uint16 or floats.max() > 255:
        floats = floats * (1 / 257)
    elif values.dtype.kind == "f" and floats.max() <= 1:
        floats = floats * 255
    return floats.round().clip(0, 255).astype(np.uint8)


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def _as_rgb(image: Image.Image) -> Image.Image:
    if _is_deep(image):
        image = Image.fromarray(_as_bytes(decoding.native(np.asarray(image))))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
