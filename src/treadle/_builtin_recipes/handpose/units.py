"""Bringing joints to millimetres, and refusing those that do not fit their depth images."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from treadle.errors import DataError

from .frame import DepthDecoder, Frame

_MILLIMETRES = {"mm": 1.0, "cm": 10.0, "m": 1000.0}
_DEPTH_UNITS = np.array([0.001, 0.01, 0.03125, 0.05, 0.1, 0.125, 0.2, 0.25, 0.5, 2, 10, 1000])
"""Those that cameras and their programs use, in mm."""
_FRAMES_COMPARED = 12
_WITHIN_MM = 60
_WITHIN_FACTOR = 1.5


class _Misreading(NamedTuple):
    """A way in which a file may mean other axes than it seems to."""

    corrected: Callable[[Frame], np.ndarray]
    """The frame's u, v and d, if it were so."""
    advice: str


def _y_up(frame: Frame) -> np.ndarray:
    return frame.camera.to_uvd(frame.camera.to_xyz(frame.uvd) * (1, -1, 1))


def _x_left(frame: Frame) -> np.ndarray:
    return frame.camera.to_uvd(frame.camera.to_xyz(frame.uvd) * (-1, 1, 1))


_MISREADINGS = (
    _Misreading(
        lambda frame: frame.camera.to_xyz(frame.uvd),
        "x and y are pixels. Call those columns u and v, and the depth d",
    ),
    _Misreading(_y_up, "they are upside down. For x, y and z with y up, give a negative fy: camera=fx,-fy,cx,cy"),
    _Misreading(_x_left, "they are mirrored. For x, y and z with x to the left, give camera=-fx,fy,cx,cy"),
    _Misreading(lambda frame: frame.uvd[:, [1, 0, 2]], "rows and columns are swapped. u is the column, and v the row"),
)


def millimetres_per_unit(distances: np.ndarray, unit: str) -> float:
    """Return the factor to millimetres for the setting `joint_unit`.

    For `auto`, the joints' `distances` from the camera tell: a hand is seen from 7 cm to 7 m.
    """
    if unit != "auto":
        return _MILLIMETRES[unit]
    distances = np.abs(distances[np.abs(distances) > 0])
    median = np.median(distances) if distances.size else np.inf
    if median < 7:
        return _MILLIMETRES["m"]
    if median < 70:
        return _MILLIMETRES["cm"]
    return _MILLIMETRES["mm"]


def refuse_misfits(frames: Sequence[Frame], decode: DepthDecoder) -> None:
    """Refuse joints in another unit than the depth, and those that lie on the hand only when read in another way."""
    pairs = []
    for frame in frames[:: len(frames) // _FRAMES_COMPARED + 1]:
        try:
            depth = decode(frame.image)
        except DataError:  # it is named when the images are opened
            continue
        if depth.any():
            pairs.append((frame, depth))
    if not pairs:
        return
    if not any(_has_depth_near(frame, depth) for frame, depth in pairs):
        raise DataError(_describe_other_unit(pairs, decode))
    fit = np.mean([_share_on_surface(frame.uvd, depth) for frame, depth in pairs])
    if fit >= 0.5:
        return
    for corrected, advice in _MISREADINGS:
        if np.mean([_share_on_surface(corrected(frame), depth) for frame, depth in pairs]) > max(0.7, 2 * fit):
            raise DataError(
                f"The joints of frames such as {pairs[0][0].image} lie on the hand only if {advice}. To take them as "
                "they are, pass check_joints=false."
            )


def _has_depth_near(frame: Frame, depth: np.ndarray) -> bool:
    distance = np.nanmedian(frame.uvd[:, 2])
    return bool(((depth > distance / _WITHIN_FACTOR) & (depth < distance * _WITHIN_FACTOR)).any())


def _depth_at(uvd: np.ndarray, depth: np.ndarray) -> np.ndarray:
    """Return the depth under each joint: NaN for one outside the image, or where there is no depth."""
    pixels = uvd[:, :2].round()
    is_inside = np.all((pixels >= 0) & (pixels < depth.shape[::-1]), axis=1)
    columns, rows = np.where(is_inside[:, None], pixels, 0).astype(int).T
    return np.where(is_inside & (depth[rows, columns] > 0), depth[rows, columns], np.nan)


def _share_on_surface(uvd: np.ndarray, depth: np.ndarray) -> float:
    """Return the share of the joints that lie near the surface which the depth image shows."""
    uvd = uvd[uvd[:, 2] > 0]
    return float((np.abs(_depth_at(uvd, depth) - uvd[:, 2]) < _WITHIN_MM).mean()) if len(uvd) else 0.0


def _describe_other_unit(pairs: Sequence[tuple[Frame, np.ndarray]], decode: DepthDecoder) -> str:
    frame, depth = pairs[0]
    ratios = np.concatenate([frame.uvd[:, 2] / _depth_at(frame.uvd, depth) for frame, depth in pairs])
    example = ""
    if (ratios > 0).any():
        measured = np.median(ratios[ratios > 0]) * (decode.unit or 1)
        errors = np.abs(np.log(_DEPTH_UNITS / measured))
        example = f" ({_DEPTH_UNITS[errors.argmin()]:g} would fit)" if errors.min() < 0.1 else ""
    return (
        f"The joints of {frame.image} are {np.nanmedian(frame.uvd[:, 2]):,.0f} mm from the camera, but its depth is "
        f"from {depth[depth > 0].min():,} to {depth.max():,} mm. Give the millimetres in one step of depth as "
        f"depth_unit{example}, or joint_unit=mm, cm or m. To take them as they are, pass check_joints=false."
    )
