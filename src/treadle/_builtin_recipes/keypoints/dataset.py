"""The data set of `keypoints`: a uint8 crop of each figure, with its points, and the augmentation."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from treadle.errors import DataError
from treadle.recipes.splits import digest
from treadle.vision import ImageCache, ImageDecoder, SampleDataset, warp
from treadle.vision.decoding import upright_size
from treadle.vision.poses import animal_boxes
from treadle.vision.warp import FILL_GREY

from . import joints
from .facts import KeypointsFacts
from .figure import Box, Figure, box_around
from .settings import KeypointsSettings

_BODY_SHARE_OF_BOX = 0.53
_LOWER_HALF_PROBABILITY = 0.3


class Truth(NamedTuple):
    """A figure's labels as the metrics need them, in the image's pixels."""

    points: Tensor
    """(joints, 2), with NaN for a joint that is not labelled."""
    box: Tensor
    """Left, top, width and height."""
    area: Tensor
    head: Tensor
    """The diagonal of the head's box, or NaN."""
    image: Tensor
    """Its `image_number`."""


class Crop(NamedTuple):
    """One sample, or a batch of them."""

    image: Tensor
    """uint8 of shape (height, width, bands)."""
    points: Tensor
    """(joints, 2) in the crop's pixels, with NaN for a joint that is not labelled."""
    view: Tensor
    """The 2x3 affine map from the crop's pixels to the image's."""
    truth: Truth


class Crops(SampleDataset[Figure]):
    """Figures, each cropped by its box to the size of the model's input.

    Args:
        samples: The figures.
        cache: Holds their decoded images.
        facts: Give the crops' size, the bands and the joints.
        settings: Give the margin around a box, and the augmentation.
        augment: Whether to zoom, shift, rotate, flip and recolour at random, and sometimes crop half of the body.
    """

    def __init__(
        self,
        samples: Sequence[Figure],
        cache: ImageCache,
        facts: KeypointsFacts,
        settings: KeypointsSettings,
        *,
        augment: bool,
    ) -> None:
        super().__init__(samples)
        self._cache = cache
        self._facts = facts
        self._settings = settings
        self._augment = augment
        width, height = facts["size"]
        self._crop_size = (width, height)
        self._mirror = facts["mirror"] if settings.flip else None
        self._image_sizes: dict[int, warp.Size] = {}

    def __getitem__(self, index: int) -> Crop:
        settings = self._settings
        image_size = self._image_size(index)
        centre, extent = self._region(self.box(index), image_size)
        degrees = 0.0
        flip = False
        if self._augment:
            rng = self.augmentation(index).rng
            if rng.random() < settings.half_body and (half := self._half_body_box(self.samples[index], rng)):
                centre, extent = self._region(half, image_size)
            extent = extent * settings.zoom ** rng.uniform(-1, 1)
            centre = centre + extent * settings.shift * rng.uniform(-1, 1, 2)
            if self._facts.get("has_animal_boxes"):
                degrees = (180 if settings.rotate == "auto" else settings.rotate) * rng.uniform(-1, 1)
                move, growth = _change_of_box(self.samples[index].points, self.box(index), degrees)
                centre = centre + move
                extent = extent * growth
            else:
                degrees = (25 if settings.rotate == "auto" else settings.rotate) * rng.triangular(-1, 0, 1)
            flip = bool(self._mirror) and rng.random() < 0.5
        view = warp.view(tuple(centre), tuple(extent), self._crop_size, degrees, flip)

        image = self.image(index)
        crop = warp.warp(image, warp.onto_resized(view, image_size, image.shape[1::-1]), self._crop_size, FILL_GREY)
        if self._augment and settings.colour:
            crop = warp.jitter_colour(crop, rng, settings.colour)

        truth = self.truth(index)
        if flip:
            truth = truth._replace(points=truth.points[self._mirror])
        points = warp.warp_points(truth.points.numpy(), view)
        return Crop(torch.from_numpy(crop), _floats(points), _floats(view), truth)

    def truth(self, index: int) -> Truth:
        figure = self.samples[index]
        box = self.box(index)
        area = figure.area or _BODY_SHARE_OF_BOX * box[2] * box[3]
        number = torch.tensor(image_number(figure))
        return Truth(_floats(figure.points), _floats(box), _floats(area), _floats(figure.head), number)

    def image(self, index: int) -> np.ndarray:
        """Return a figure's image, halved until it is less than twice as fine as the crop, which would skip pixels."""
        figure = self.samples[index]
        size = self._image_size(index)
        stated = figure.stated_size
        if stated is not None and stated != size:
            hint = " Was it labelled without its EXIF rotation?" if stated == size[::-1] else ""
            raise DataError(
                f"{figure.image} is {size[0]} x {size[1]}, but its labels say {stated[0]} x {stated[1]}.{hint}"
            )
        _, extent = self._region(self.box(index), size)
        pixels_per_crop_pixel = extent[0] / self._crop_size[0]
        halvings = max(0, math.floor(math.log2(pixels_per_crop_pixel / 0.9)))
        return self._cache.get(figure.image, ImageDecoder(self._facts, 0.5**halvings))

    def box(self, index: int) -> Box:
        """Return a figure's box, or the whole image if it has none."""
        return self.samples[index].box or (0, 0, *self._image_size(index))

    def _image_size(self, index: int) -> warp.Size:
        if index not in self._image_sizes:
            self._image_sizes[index] = upright_size(self.samples[index].image)
        return self._image_sizes[index]

    def _region(self, box: Box, image_size: warp.Size) -> tuple[np.ndarray, np.ndarray]:
        """Return the centre and the extent of the region to crop: the box with a margin, in the crop's shape."""
        box_size = np.array(box[2:], float)
        is_whole_image = (box_size >= np.subtract(image_size, 1)).all()
        margin = 1 if is_whole_image else self._settings.box_scale
        centre = box[:2] + box_size / 2
        extent = (box_size / self._crop_size).max() * margin * np.array(self._crop_size)
        return centre, extent

    def _half_body_box(self, figure: Figure, rng: np.random.Generator) -> Box | None:
        """Return a box around the upper or the lower half of the body, or `None` if too few joints are labelled."""
        is_lower = np.array(joints.lower_half(self._facts["joints"]))
        takes_lower = rng.random() < _LOWER_HALF_PROBABILITY
        is_in_half = figure.labelled & (is_lower == takes_lower)
        num_labelled = figure.labelled.sum()
        if num_labelled > 8 and 2 < is_in_half.sum() < num_labelled:
            return box_around(figure.points[is_in_half])
        return None


def _change_of_box(points: np.ndarray, box: Box, degrees: float) -> tuple[np.ndarray, float]:
    """Return how far an animal's box moves in the image, and the factor by which it grows, if the view is rotated.

    A detector would box the rotated animal anew, and an animal that lies diagonally has a smaller box.
    """
    if np.isnan(points).all():  # its joints are unknown to the run
        return np.zeros(2), 1
    angle = math.radians(degrees)
    rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    boxes = animal_boxes([points, points @ rotation], box_size=1)
    before, after = (boxes[:, :2] + boxes[:, 2:]) / 2 - 0.5
    side_before, side_after = (boxes[:, 2:] - boxes[:, :2]).max(1)
    return rotation @ after - before, 1 + (side_after - side_before) / max(box[2:])


def image_number(figure: Figure) -> int:
    """Return a number that stands for a figure's image in a tensor."""
    return int(digest(figure.source)[:12], 16)


def _floats(values: ArrayLike) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32))
