"""A depth frame with its camera and its labels."""

import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treadle._recipes.image.samples import Sample
from treadle._vision.decoding import no_data_pixels, read_bands
from treadle.errors import DataError

_NYU_BACKGROUND, _LARGEST_SIDE = 2001, 8192
_NO_DEPTH_FROM = 32000
"""ICVL has 32001 for none, and many cameras 65535."""
_NEAREST_MM = 20


class Camera(NamedTuple):
    fx: float
    fy: float
    cx: float
    cy: float

    def to_xyz(self, uvd: np.ndarray) -> np.ndarray:
        return np.concatenate([(uvd[..., :2] - self[2:]) * uvd[..., 2:] / self[:2], uvd[..., 2:]], -1)

    def to_uvd(self, xyz: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.concatenate([xyz[..., :2] * self[:2] / xyz[..., 2:] + self[2:], xyz[..., 2:]], -1)


@dataclass(frozen=True)
class Frame(Sample):
    uvd: np.ndarray = field(compare=False)
    """(joints, 3): column, row and millimetres. NaN marks a joint that is not annotated."""
    camera: Camera
    cube: float = 280.0
    visible: tuple[bool, ...] | None = None
    centre: tuple[float, ...] | None = None
    """As a file gives it, in u, v and d."""
    is_y_up: bool = False
    """Its set's files count y upwards, though its camera does not."""
    is_rotated_copy: bool = False
    """It is never used, but has its line in a file of centres."""

    @property
    def labelled(self) -> np.ndarray:
        return self.uvd[:, 2] > 0

    def mark(self) -> tuple[Any, ...]:
        return self.name, np.nan_to_num(self.uvd).round(2).tolist()


@dataclass(frozen=True)
class Depth:
    """Decodes to whole millimetres, as uint16 of shape (height, width). 0 is no depth."""

    unit: float | None = None
    """The millimetres in one step. By default 1, but floats that are too small for that are metres."""

    def __call__(self, path: Path) -> np.ndarray:
        values = _msra(path) if path.suffix.lower() == ".bin" else _stored(path)
        unit = self.unit or (1000 if _is_in_metres(values) else 1)
        depth = values if unit == 1 else np.where(values == 2**16 - 1, 0, values) * np.float64(unit)
        return np.where((depth > 0) & (depth < _NO_DEPTH_FROM), depth, 0).round().astype(np.uint16)


def _stored(path: Path) -> np.ndarray:
    values = read_bands(path)
    if values.dtype != np.uint8 and (values.shape[2] == 1 or np.array_equal(values[..., 0], values[..., 1], True)):
        missing = no_data_pixels(path)
        return values[..., 0] if missing is None else np.where(missing, 0, values[..., 0])
    if values.dtype != np.uint8 or values.shape[2] != 3 or values[..., 0].any():
        raise DataError(f"{path} is no depth image: that has one band of 16 bits or floats, or NYU's green and blue.")
    depth = values[..., 1].astype(np.uint16) << 8 | values[..., 2]
    return np.where(depth == _NYU_BACKGROUND, 0, depth)


def _is_in_metres(values: np.ndarray) -> bool:
    """The farthest value is left aside: it may stand for no depth."""
    if values.dtype.kind != "f":
        return False
    measured = values[(values > 0) & np.isfinite(values)]
    if measured.size and measured.min() < measured.max():
        measured = measured[measured < measured.max()]
    return bool(measured.size and np.median(measured) < _NEAREST_MM)


def _msra(path: Path) -> np.ndarray:
    try:
        content = path.read_bytes()
        width, height, left, top, right, bottom = struct.unpack_from("<6i", content)
        if not (0 <= left < right <= width <= _LARGEST_SIDE and 0 <= top < bottom <= height <= _LARGEST_SIDE):
            raise ValueError("its box is not within its image")
        depth = np.zeros((height, width), np.float32)
        depth[top:bottom, left:right] = np.frombuffer(content, "<f4", offset=24).reshape(bottom - top, right - left)
    except (OSError, ValueError, struct.error) as error:
        raise DataError(
            f"{path} cannot be read as MSRA's depth: {getattr(error, 'strerror', None) or error}."
        ) from None
    return depth
