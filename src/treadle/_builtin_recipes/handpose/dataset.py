"""The data set of `handpose`: a depth crop around each frame's hand, with its joints, and the augmentation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import treadle
from treadle.errors import DataError
from treadle.vision import ImageCache, SampleDataset

from .cropping import Cube, HandCentre
from .frame import DepthDecoder, Frame
from .settings import HandposeSettings


class Crop(NamedTuple):
    """One sample, or a batch of them."""

    depth: Tensor
    """(size, size), from -1 at the cube's front to 1 at its back."""
    joints: Tensor
    """(joints, 3) in the crop's pixels and on its scale of depth. NaN marks one that is not labelled or not visible."""
    back: Tensor
    """The 3x4 affine map from those back to the frame's u, v and d."""
    camera: Tensor
    """fx, fy, cx and cy."""
    truth: Tensor
    """The labelled joints' x, y and z in mm, for the metrics."""


class Crops(SampleDataset[Frame]):
    """Frames, each cropped to a cube around its hand.

    Args:
        samples: The frames.
        cache: Holds their decoded depth, and the centres that were found in it.
        settings: Give the crops' size, the source of their centres, and the augmentation.
        augment: Whether to shift, zoom and rotate the cube, and drop pixels, at random.
    """

    def __init__(
        self, samples: Sequence[Frame], cache: ImageCache, settings: HandposeSettings, *, augment: bool
    ) -> None:
        super().__init__(samples)
        self._cache = cache
        self._settings = settings
        self._augment = augment

    def __getitem__(self, index: int) -> Crop:
        frame = self.samples[index]
        settings = self._settings
        centre = self.centre(index)
        side = frame.cube
        degrees = 0.0
        if self._augment:
            rng = treadle.rng()
            centre = frame.camera.to_uvd(frame.camera.to_xyz(centre) + settings.shift_mm * rng.uniform(-1, 1, 3))
            side = side * (1 + settings.zoom_share * rng.uniform(-1, 1))
            degrees = settings.rotate * rng.uniform(-1, 1)
        cube = Cube.around(centre, side, frame.camera, settings.image_size, degrees)

        depth = cube.crop(self.depth(index), settings.image_size)
        if self._augment:
            is_dropped = rng.random(depth.shape) < settings.drop * rng.random()
            depth[is_dropped] = 1

        joints = cube.to_crop(frame.uvd)
        if frame.visible:
            joints[~np.array(frame.visible)] = np.nan
        fields = depth, joints, cube.to_frame_matrix(), frame.camera, frame.camera.to_xyz(frame.uvd)
        return Crop._make(torch.from_numpy(np.array(field, np.float32)) for field in fields)

    def depth(self, index: int) -> np.ndarray:
        """Return a whole frame's depth in mm."""
        return self._cache.get(self.samples[index].image, DepthDecoder(self._settings.depth_unit))

    def centre(self, index: int) -> np.ndarray:
        """Return the u, v and d of a crop's centre: from the labels, a file or the depth, by the setting `centre`."""
        frame = self.samples[index]
        source = self._settings.centre
        if source == "labels":
            return frame.camera.to_uvd(np.nanmean(frame.camera.to_xyz(frame.uvd), 0))
        if source != "depth" and frame.centre and frame.centre[2] > 0:
            return np.array(frame.centre)
        if source == "file":
            raise DataError(f"centre=file, but no file gives the centre of {frame.image}. Name one with centres=FILE.")
        return self._cache.get(frame.image, HandCentre(frame.camera, self._settings.depth_unit))
