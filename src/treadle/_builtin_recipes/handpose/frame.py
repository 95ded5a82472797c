"""A depth frame with its camera and its labels, and the decoder of its file.

A point's u and v are its column and row in the frame, and d its depth. Its x, y and z are in mm from the camera.
"""

import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from treadle.errors import DataError
from treadle.vision import Sample
from treadle.vision.decoding import no_data_pixels, read_bands

_NYU_BACKGROUND = 2001
_MAX_SIDE = 8192
_NO_DEPTH_FROM = 32000
"""ICVL marks a pixel without depth by 32001, and many cameras by 65535."""
_MIN_DEPTH_MM = 20
"""No camera measures anything nearer, so smaller values are in metres."""


class Camera(NamedTuple):
    """The intrinsics of a pinhole camera, in pixels: the focal lengths and the principal point."""

    fx: float
    fy: float
    cx: float
    cy: float

    def to_xyz(self, uvd: np.ndarray) -> np.ndarray:
        depth = uvd[..., 2:]
        xy = (uvd[..., :2] - (self.cx, self.cy)) * depth / (self.fx, self.fy)
        return np.concatenate([xy, depth], -1)

    def to_uvd(self, xyz: np.ndarray) -> np.ndarray:
        depth = xyz[..., 2:]
        with np.errstate(divide="ignore", invalid="ignore"):
            uv = xyz[..., :2] * (self.fx, self.fy) / depth + (self.cx, self.cy)
        return np.concatenate([uv, depth], -1)


@dataclass(frozen=True)
class Frame(Sample):
    """One depth image of a hand, with its joints."""

    uvd: np.ndarray = field(compare=False)
    """(joints, 3): column, row and millimetres. NaN marks a joint that is not labelled."""
    camera: Camera
    cube: float = 280.0
    """The side in mm of the cube to crop around the hand."""
    visible: tuple[bool, ...] | None = None
    """Which joints the labels flag as visible, if they have such flags. The loss leaves out the others."""
    centre: tuple[float, ...] | None = None
    """The u, v and d of the hand's centre, if a file gives it."""
    is_y_up: bool = False
    """Whether its data set's files count y upwards, though its camera does not."""
    is_rotated_copy: bool = False
    """Such a copy of another frame is never used, but it has a line in a file of centres."""

    @property
    def labelled(self) -> np.ndarray:
        """Return which joints are labelled."""
        return self.uvd[:, 2] > 0

    def fingerprint_fields(self) -> tuple[object, ...]:
        return self.name, np.nan_to_num(self.uvd).round(2).tolist()


@dataclass(frozen=True)
class DepthDecoder:
    """Decodes a depth file to whole millimetres, as uint16 of shape (height, width). 0 is no depth."""

    unit: float | None = None
    """The millimetres in one step. By default 1, but floats that are too small for that are metres."""

    def __call__(self, path: Path) -> np.ndarray:
        values = _read_msra(path) if path.suffix.lower() == ".bin" else _read_image(path)
        unit = self.unit or (1000 if _is_in_metres(values) else 1)
        depth = values
        if unit != 1:  # once scaled, the marker for no depth could pass for a distance
            depth = np.where(values == 2**16 - 1, 0, values) * np.float64(unit)
        return np.where((depth > 0) & (depth < _NO_DEPTH_FROM), depth, 0).round().astype(np.uint16)


def _read_image(path: Path) -> np.ndarray:
    """Return the values of an image of 16 bits or floats, or of NYU's, whose green and blue are two bytes of one."""
    values = read_bands(path)
    if values.dtype != np.uint8 and (values.shape[2] == 1 or np.array_equal(values[..., 0], values[..., 1], True)):
        missing = no_data_pixels(path)
        return values[..., 0] if missing is None else np.where(missing, 0, values[..., 0])
    if values.dtype != np.uint8 or values.shape[2] != 3 or values[..., 0].any():
        raise DataError(f"{path} is no depth image: that has one band of 16 bits or floats, or NYU's green and blue.")
    depth = values[..., 1].astype(np.uint16) << 8 | values[..., 2]
    return np.where(depth == _NYU_BACKGROUND, 0, depth)


def _is_in_metres(values: np.ndarray) -> bool:
    """Return whether these are floats too small to be mm. The largest is left aside: it may stand for no depth."""
    if values.dtype.kind != "f":
        return False
    measured = values[(values > 0) & np.isfinite(values)]
    if measured.size and measured.min() < measured.max():
        measured = measured[measured < measured.max()]
    return bool(measured.size and np.median(measured) < _MIN_DEPTH_MM)


def _read_msra(path: Path) -> np.ndarray:
    """Return the depth in an MSRA file: six int32 for the frame's size and a box, then that box's float32 values."""
    try:
        content = path.read_bytes()
        width, height, left, top, right, bottom = struct.unpack_from("<6i", content)
        if not (0 <= left < right <= width <= _MAX_SIDE and 0 <= top < bottom <= height <= _MAX_SIDE):
            raise ValueError("its box is not within its image")
        depth = np.zeros((height, width), np.float32)
        depth[top:bottom, left:right] = np.frombuffer(content, "<f4", offset=24).reshape(bottom - top, right - left)
    except (OSError, ValueError, struct.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise DataError(f"{path} cannot be read as MSRA's depth: {cause}.") from None
    return depth
