"""Finding the hand, and the cube around it that the model sees."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from treadle._recipes.handpose.frame import Camera, Depth
from treadle._vision import warp
from treadle.errors import DataError

_LEAST_AREA, _HAND_DEPTH, _HAND_RADIUS = 1500, 110, 100  # in mm


@dataclass(frozen=True)
class HandCentre:
    """Decodes to the u, v and d of the nearest thing that is large enough to be a hand."""

    camera: Camera
    unit: float | None = None

    def __call__(self, path: Path) -> np.ndarray:
        depth = Depth(self.unit)(path)
        rows, columns = np.nonzero(depth)
        xyz = self.camera.to_xyz(np.column_stack([columns, rows, depth[rows, columns]]).astype(float))
        areas = xyz[:, 2] ** 2 / abs(self.camera.fx * self.camera.fy)
        for reach in np.unique(xyz[:, 2] // 10) * 10 + 10:
            if areas[xyz[:, 2] < reach].sum() < _LEAST_AREA:
                continue
            blobs = cv2.connectedComponents(((depth > 0) & (depth < reach)).view(np.uint8))[1][rows, columns]
            sizes = np.bincount(blobs, areas * (blobs > 0))
            if sizes.max() >= _LEAST_AREA:
                seed = xyz[blobs == sizes.argmax()]
                is_near, centre = xyz[:, 2] < np.percentile(seed[:, 2], 5) + _HAND_DEPTH, seed.mean(0)
                for _ in range(2):  # more would creep down the arm
                    is_within = is_near & (np.linalg.norm(xyz - centre, axis=1) < _HAND_RADIUS)
                    centre = xyz[is_within].mean(0) if is_within.any() else centre
                return self.camera.to_uvd(centre)
        raise DataError(f"{path} shows nothing as large as a hand. If its depth is not in mm, give depth_unit.")


class Cube(NamedTuple):
    view: np.ndarray
    depth: float
    """That of its centre."""
    half: float
    """Half its side."""

    @classmethod
    def around(cls, centre: np.ndarray, side: float, camera: Camera, size: int, degrees: float = 0) -> "Cube":
        extent = side * np.abs(camera[:2]) / centre[2]
        return cls(warp.view(tuple(centre[:2] + 0.5), tuple(extent), (size, size), degrees), centre[2], side / 2)

    def crop(self, depth: np.ndarray, size: int) -> np.ndarray:
        """From -1 at its front to 1 at its back. What is missing or outside is 1."""
        own = warp.warp_mask(depth, self.view, (size, size), 0)
        scaled = (own.astype(np.float32) - self.depth) / self.half
        return np.where((own > 0) & (np.abs(scaled) < 1), scaled, 1).astype(np.float32)

    def into(self, uvd: np.ndarray) -> np.ndarray:
        return np.column_stack([warp.warp_points(uvd[:, :2], self.view), (uvd[:, 2] - self.depth) / self.half])

    def back(self) -> np.ndarray:
        """The 3x4 matrix that undoes `into`."""
        return np.vstack([np.insert(self.view, 2, 0, axis=1), (0, 0, self.half, self.depth)])
