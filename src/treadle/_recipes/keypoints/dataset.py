"""Figures as a data set of uint8 crops, each with its points and the way back into its image."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import treadle
from treadle._recipes.image.samples import Samples, digest
from treadle._recipes.keypoints import joints
from treadle._recipes.keypoints.figure import Box, Figure, box_around
from treadle._recipes.keypoints.settings import KeypointsSettings
from treadle._vision import warp
from treadle._vision.bands import Bands
from treadle._vision.cache import ImageCache
from treadle._vision.decoding import upright_size
from treadle.errors import DataError

GREY = 114
_BODY_SHARE_OF_BOX = 0.53


class Truth(NamedTuple):
    """What the metrics need, in the image's pixels."""

    points: Tensor
    box: Tensor
    area: Tensor
    head: Tensor
    image: Tensor
    """A number for its image."""


class Crop(NamedTuple):
    image: Tensor
    points: Tensor
    """In the crop's pixels, and NaN where unlabelled."""
    view: Tensor
    truth: Truth


class Crops(Samples[Figure]):
    def __init__(
        self,
        samples: Sequence[Figure],
        cache: ImageCache,
        facts: Mapping[str, Any],
        settings: KeypointsSettings,
        *,
        augment: bool,
    ) -> None:
        super().__init__(samples)
        self._cache, self._facts, self._settings, self._augment = cache, facts, settings, augment
        self._size: warp.Size = tuple(facts["size"])
        self._mirror = facts["mirror"] if settings.flip else None
        self._image_sizes: dict[int, warp.Size] = {}

    def __getitem__(self, index: int) -> Crop:
        figure, settings, whole = self.samples[index], self._settings, self._whole(index)
        (centre, extent), degrees, flip = self._framed(self.box(index), whole), 0.0, False
        if self._augment:
            rng = treadle.rng()
            if rng.random() < settings.half_body and (half := self._half(figure, rng)):
                centre, extent = self._framed(half, whole)
            extent = extent * settings.zoom ** rng.uniform(-1, 1)
            centre = centre + extent * settings.shift * rng.uniform(-1, 1, 2)
            degrees, flip = settings.rotate * rng.triangular(-1, 0, 1), bool(self._mirror) and rng.random() < 0.5
        view, image = warp.view(tuple(centre), tuple(extent), self._size, degrees, flip), self.image(index)
        crop = warp.warp(image, warp.onto_resized(view, whole, image.shape[1::-1]), self._size, GREY)
        crop = warp.jitter_colour(crop, rng, settings.colour) if self._augment and settings.colour else crop
        truth = self.truth(index)
        if flip:
            truth = truth._replace(points=truth.points[self._mirror])
        points = warp.warp_points(truth.points.numpy(), view)
        return Crop(torch.from_numpy(crop), _floats(points), _floats(view), truth)

    def truth(self, index: int) -> Truth:
        figure, box = self.samples[index], self.box(index)
        area = figure.area or _BODY_SHARE_OF_BOX * box[2] * box[3]
        number = torch.tensor(image_number(figure))
        return Truth(_floats(figure.points), _floats(box), _floats(area), _floats(figure.head), number)

    def image(self, index: int) -> np.ndarray:
        """Halved until it is less than twice as fine as the crop, which would otherwise skip pixels."""
        figure, whole = self.samples[index], self._whole(index)
        if figure.stated_size not in (None, whole):
            turned = " Was it labelled without its EXIF rotation?" if figure.stated_size == whole[::-1] else ""
            sizes = (" x ".join(map(str, size)) for size in (whole, figure.stated_size or whole))
            raise DataError("{} is {}, but its labels say {}.{}".format(figure.image, *sizes, turned))
        fineness = self._framed(self.box(index), whole)[1][0] / self._size[0]
        halvings = max(0, math.floor(math.log2(fineness / 0.9)))
        return self._cache.get(figure.image, Bands.stored(self._facts, 0.5**halvings))

    def box(self, index: int) -> Box:
        return self.samples[index].box or (0, 0, *self._whole(index))

    def _whole(self, index: int) -> warp.Size:
        if index not in self._image_sizes:
            self._image_sizes[index] = upright_size(self.samples[index].image)
        return self._image_sizes[index]

    def _framed(self, box: Box, whole: warp.Size) -> tuple[np.ndarray, np.ndarray]:
        """The centre and the extent of the box, widened, and in the crop's shape."""
        size = np.array(box[2:], float)
        margin = 1 if (size >= np.subtract(whole, 1)).all() else self._settings.box_scale
        return box[:2] + size / 2, (size / self._size).max() * margin * np.array(self._size)

    def _half(self, figure: Figure, rng: np.random.Generator) -> Box | None:
        is_lower = np.array(joints.lower_half(self._facts["joints"]))
        own = figure.labelled & (is_lower == (rng.random() < 0.3))
        return box_around(figure.points[own]) if 2 < own.sum() < figure.labelled.sum() > 8 else None


def image_number(figure: Figure) -> int:
    return int(digest(figure.source)[:12], 16)


def _floats(values: Any) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32))
