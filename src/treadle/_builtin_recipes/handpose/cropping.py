"""Finding the hand in a depth frame, and cropping the cube around it that the model sees."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from treadle.errors import DataError
from treadle.vision import warp

from .frame import Camera, DepthDecoder

_MIN_HAND_AREA_MM2 = 1500
_HAND_DEPTH_MM = 110
_HAND_RADIUS_MM = 100
_SEARCH_STEP_MM = 10


@dataclass(frozen=True)
class HandCentre:
    """Decodes a depth file to the u, v and d of the nearest thing that is large enough to be a hand."""

    camera: Camera
    unit: float | None = None
    """As in `DepthDecoder`."""

    def __call__(self, path: Path) -> np.ndarray:
        depth = DepthDecoder(self.unit)(path)
        rows, columns = np.nonzero(depth)
        xyz = self.camera.to_xyz(np.column_stack([columns, rows, depth[rows, columns]]).astype(float))
        distances = xyz[:, 2]
        pixel_areas = distances**2 / abs(self.camera.fx * self.camera.fy)
        for max_distance in (np.unique(distances // _SEARCH_STEP_MM) + 1) * _SEARCH_STEP_MM:
            if pixel_areas[distances < max_distance].sum() < _MIN_HAND_AREA_MM2:
                continue
            _, blob_map = cv2.connectedComponents(((depth > 0) & (depth < max_distance)).view(np.uint8))
            blobs = blob_map[rows, columns]  # 0 for the pixels that are farther away
            blob_areas = np.bincount(blobs, pixel_areas * (blobs > 0))
            if blob_areas.max() >= _MIN_HAND_AREA_MM2:
                return self.camera.to_uvd(_refined_centre(xyz, xyz[blobs == blob_areas.argmax()]))
        raise DataError(f"{path} shows nothing as large as a hand. If its depth is not in mm, give depth_unit.")


def _refined_centre(xyz: np.ndarray, blob: np.ndarray) -> np.ndarray:
    """Return the centre of the whole hand, by mean shift over the points `xyz` from its nearest part, `blob`."""
    is_near = xyz[:, 2] < np.percentile(blob[:, 2], 5) + _HAND_DEPTH_MM
    centre = blob.mean(0)
    for _ in range(2):  # more would creep down the arm
        is_hand = is_near & (np.linalg.norm(xyz - centre, axis=1) < _HAND_RADIUS_MM)
        if is_hand.any():
            centre = xyz[is_hand].mean(0)
    return centre


class Cube(NamedTuple):
    """The part of space that a crop shows."""

    view: np.ndarray
    """The 2x3 affine map from the crop's pixels to the frame's."""
    centre_depth: float
    """In mm."""
    half_side: float
    """In mm."""

    @classmethod
    def around(cls, centre: np.ndarray, side: float, camera: Camera, size: int, degrees: float = 0) -> "Cube":
        """Return the cube around a point.

        Args:
            centre: Its u, v and d.
            side: In mm.
            camera: That of the frame.
            size: The crop's side in pixels.
            degrees: The crop's rotation in the plane of the image.
        """
        extent = side * np.abs((camera.fx, camera.fy)) / centre[2]
        view = warp.view(tuple(centre[:2] + 0.5), tuple(extent), (size, size), degrees)
        return cls(view, centre[2], side / 2)

    def crop(self, depth: np.ndarray, size: int) -> np.ndarray:
        """Return depth from -1 at the cube's front to 1 at its back. What is missing or outside is 1."""
        millimetres = warp.warp_mask(depth, self.view, (size, size), 0)
        scaled = (millimetres.astype(np.float32) - self.centre_depth) / self.half_side
        return np.where((millimetres > 0) & (np.abs(scaled) < 1), scaled, 1).astype(np.float32)

    def to_crop(self, uvd: np.ndarray) -> np.ndarray:
        """Return the frame's points, (joints, 3), in the crop's pixels and on its scale of depth."""
        scaled_depth = (uvd[:, 2] - self.centre_depth) / self.half_side
        return np.column_stack([warp.warp_points(uvd[:, :2], self.view), scaled_depth])

    def to_frame_matrix(self) -> np.ndarray:
        """Return the 3x4 affine map that undoes `to_crop`."""
        return np.vstack([np.insert(self.view, 2, 0, axis=1), (0, 0, self.half_side, self.centre_depth)])
