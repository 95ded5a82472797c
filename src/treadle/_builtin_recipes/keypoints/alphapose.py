"""Reading keypoint labels from AlphaPose's HDF5 files."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from treadle.errors import DataError
from treadle.recipes.tables import check_unpacked

from .figure import Figure, KeypointLabels, Locate, box_of, points_of
from .json_labels import unnamed_labels

if TYPE_CHECKING:
    import h5py

_KEYS = ("imgname", "bndbox", "part")
_MOST_BYTES = 2**31


def read_alphapose(path: Path, locate: Locate) -> list[KeypointLabels]:
    """Return a file's labels, or nothing for another HDF5 file, such as DeepLabCut's copy of its table."""
    import h5py

    try:
        with h5py.File(path, "r", locking=False) as file:  # many shared file systems have no locks
            if "part" not in file:
                return []
            if missing := [key for key in _KEYS if not isinstance(file.get(key, getlink=True), h5py.HardLink)]:
                raise ValueError(f"it has no {missing[0]}")
            if any(file[key].external or file[key].is_virtual or file[key].nbytes > _MOST_BYTES for key in _KEYS):
                raise ValueError("its arrays lie in other files, or are over 2 GB")
            check_unpacked(path, sum(_unpacked_size(file[key]) for key in _KEYS))
            names, corners, parts = (file[key][()] for key in _KEYS)
        if parts.ndim != 3 or parts.shape[2] < 2 or corners.size != 4 * len(parts) or len(names) != len(parts):
            shapes = f"{names.shape}, {corners.shape} and {parts.shape}"
            raise ValueError(
                f"imgname, bndbox and part have the shapes {shapes}, not (N, ...), (N, 1, 4) and (N, J, 2)"
            )
        labels = unnamed_labels(parts.shape[1], "alphapose")
        boxes = corners.reshape(-1, 4).tolist()
        for encoded_name, (left, top, right, bottom), part in zip(names, boxes, parts, strict=True):
            name = _decode_name(encoded_name)
            points = points_of(part[:, :2], len(part), part[:, 0] > 0)
            labels.figures.append(Figure(name, locate(name), points, box_of(left, top, right - left, bottom - top)))
    except DataError:
        raise
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
        raise DataError(f"{path} cannot be read as AlphaPose's labels: {error}.") from None
    return [labels]


def _unpacked_size(array: "h5py.Dataset") -> int:
    """Return an array's bytes once read. Numbers become float64, and even an oversized chunk is unpacked whole."""
    return max(array.size, math.prod(array.chunks or ())) * max(array.dtype.itemsize, 8)


def _decode_name(name: bytes | np.ndarray) -> str:
    """Return a file's name from a string, or from character codes that are padded with zeros."""
    if isinstance(name, bytes):
        return name.decode(errors="replace")
    codes = [code for code in np.ravel(name).astype(int).tolist() if code]
    try:
        return bytes(codes).decode().strip()
    except ValueError:  # not UTF-8, but code points
        return "".join(map(chr, codes)).strip()
