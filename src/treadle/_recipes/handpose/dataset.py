"""Frames as a data set of crops."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import treadle
from treadle._recipes.handpose.cropping import Cube, HandCentre
from treadle._recipes.handpose.frame import Depth, Frame
from treadle._recipes.handpose.settings import HandposeSettings
from treadle._recipes.image.samples import Samples
from treadle._vision.cache import ImageCache
from treadle.errors import DataError


class Crop(NamedTuple):
    depth: Tensor
    joints: Tensor
    """In the crop's pixels and its scale of depth. NaN marks one that is not annotated, or not visible."""
    back: Tensor
    """From those to the frame's u, v and d."""
    camera: Tensor
    truth: Tensor
    """The annotated joints in x, y and z."""


class Crops(Samples[Frame]):
    def __init__(
        self, samples: Sequence[Frame], cache: ImageCache, settings: HandposeSettings, *, augment: bool
    ) -> None:
        super().__init__(samples)
        self._cache, self._settings, self._augment = cache, settings, augment

    def __getitem__(self, index: int) -> Crop:
        frame, settings, rng = self.samples[index], self._settings, treadle.rng() if self._augment else None
        centre, side, degrees = self.centre(index), frame.cube, 0.0
        if rng:
            centre = frame.camera.to_uvd(frame.camera.to_xyz(centre) + settings.shift_mm * rng.uniform(-1, 1, 3))
            side, degrees = side * (1 + settings.zoom_share * rng.uniform(-1, 1)), settings.rotate * rng.uniform(-1, 1)
        cube = Cube.around(centre, side, frame.camera, settings.image_size, degrees)
        depth, joints = cube.crop(self.depth(index), settings.image_size), cube.into(frame.uvd)
        if rng:
            depth[rng.random(depth.shape) < settings.drop * rng.random()] = 1
        if frame.visible:
            joints[~np.array(frame.visible)] = np.nan
        parts = depth, joints, cube.back(), frame.camera, frame.camera.to_xyz(frame.uvd)
        return Crop._make(torch.from_numpy(np.array(part, np.float32)) for part in parts)

    def depth(self, index: int) -> np.ndarray:
        return self._cache.get(self.samples[index].image, Depth(self._settings.depth_unit))

    def centre(self, index: int) -> np.ndarray:
        frame = self.samples[index]
        if self._settings.centre == "labels":
            return frame.camera.to_uvd(np.nanmean(frame.camera.to_xyz(frame.uvd), 0))
        if self._settings.centre != "depth" and frame.centre and frame.centre[2] > 0:
            return np.array(frame.centre)
        if self._settings.centre == "file":
            raise DataError(f"centre=file, but no file gives the centre of {frame.image}. Name one with centres=FILE.")
        return self._cache.get(frame.image, HandCentre(frame.camera, self._settings.depth_unit))
