"""Paths that stand for frames within an HDF5 file, such as `labels.pkg.slp/video0_000012`, and their pixels.

SLEAP's packages hold encoded pictures. Its other HDF5 videos are arrays of shape (frames, height, width, bands).
"""

import io
import re
from pathlib import Path
from urllib.parse import quote, unquote

import numpy as np
from PIL import Image

from treadle._vision.poses.hdf5 import member, open_hdf5, read_array, text
from treadle._vision.read_errors import as_data_errors, check_size

HDF5_SUFFIXES = (".slp", ".h5", ".hdf5")

_NAME = re.compile(r"(.+)_([0-9]{6,20})(_transposed)?")
_FIRST_FORMAT_WITH_RGB = 1.4


def stored_frame_path(file: Path, array: str, number: int, *, is_transposed: bool = False) -> Path:
    """Return the path of a frame, by its number in the video that it was taken from."""
    name = quote(array.removesuffix("/video"), safe="")
    return file / f"{name}_{number:06d}{'_transposed' if is_transposed else ''}"


def is_stored_frame(path: Path) -> bool:
    return path.parent.suffix.lower() in HDF5_SUFFIXES and bool(_NAME.fullmatch(path.name)) and not path.parent.is_dir()


def stored_frame_number(path: Path) -> int:
    return int(path.name.removesuffix("_transposed").rpartition("_")[2])


def stored_frame_size(path: Path) -> tuple[int, int]:
    """Return a frame's width and height, without decoding it."""
    return _open_frame(path)[0].size


def stored_frame_pixels(path: Path) -> np.ndarray:
    """Return a frame as RGB."""
    picture, is_bgr = _open_frame(path)
    with as_data_errors(path):
        pixels = np.asarray(picture.convert("RGB"))
    return np.ascontiguousarray(pixels[..., ::-1]) if is_bgr else pixels


def _open_frame(path: Path) -> tuple[Image.Image, bool]:
    """Return a frame, and whether its red and blue were swapped when it was encoded."""
    match = _NAME.fullmatch(path.name)
    assert match
    name = unquote(match[1])
    number = int(match[2])
    with open_hdf5(path.parent) as file:
        array = member(file, name)
        numbers = None
        if array is not None and not hasattr(array, "shape"):  # a group
            array = member(file, f"{name}/video")
            numbers = member(file, f"{name}/frame_numbers")
        if array is None:
            raise ValueError(f"it has no video called {name}")
        present = range(len(array)) if numbers is None else read_array(path.parent, numbers).tolist()
        if number not in present:
            raise ValueError(f"its {name} lacks frame {number}. Export the package with all labelled frames")
        values = read_array(path.parent, array, present.index(number))

        is_bgr = False
        if values.ndim == 1:
            picture: Image.Image = Image.open(io.BytesIO(values.tobytes()), formats=("PNG", "JPEG"))
            check_size(path, *picture.size)
            metadata = member(file, "metadata")
            is_old = metadata is not None and metadata.attrs["format_id"] < _FIRST_FORMAT_WITH_RGB
            is_bgr = text(array.attrs.get("channel_order", "BGR" if is_old else "RGB")) == "BGR"
        else:
            values = np.atleast_3d(values.T if match[3] else values)
            picture = Image.fromarray(values[..., 0] if values.shape[2] == 1 else values)
        if picture.mode.startswith(("I", "F")):
            raise ValueError(f"the frames of its {name} have over 8 bits. Save them as image files")
    return picture, is_bgr
