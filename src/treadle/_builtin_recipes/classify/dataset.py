"""The classification data set with its augmentation, and the sizes at which images are decoded and fed to the model."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from treadle.vision import ImageCache, ImageDecoder, SampleDataset, warp

from .crops import centre_view, random_view
from .facts import ClassifyFacts
from .listing import LabelledImage
from .settings import ClassifySettings
from .targets import targets_of

_MAX_ASPECT_FOR_SQUARE = 2
"""If the longer side is over this many times the shorter, the input has the shape of the images and is no square."""
_BACKBONE_STRIDE = 32
"""The sides of an input that is no square are multiples of this."""


class Images(SampleDataset[LabelledImage]):
    """An item is a uint8 image of shape (height, width, bands), and its target: see `targets_of`.

    Args:
        samples: The listed images.
        facts: The run's facts.
        cache: Keeps the decoded images.
        settings: The recipe's settings.
        augment: Whether to crop, rotate, flip and recolour at random.
    """

    def __init__(
        self,
        samples: Sequence[LabelledImage],
        facts: ClassifyFacts,
        cache: ImageCache,
        settings: ClassifySettings,
        *,
        augment: bool,
    ) -> None:
        super().__init__(samples)
        self.labels = targets_of(samples, facts)
        self._cache = cache
        self._settings = settings
        self._augment = augment
        self._size = input_size(facts, settings)
        limit = decoded_side(settings) if settings.framing == "centre" else decoded_size(facts, settings)
        self._decode = ImageDecoder.for_photos(facts, limit)

    def __getitem__(self, index: int) -> tuple[Tensor, int | Tensor]:
        image = self.image(index)
        if self._augment and not (augmentation := self.augmentation(index)).is_first_view:
            pixels = self._augmented(image, augmentation.rng)
        else:
            pixels = self._resized(image)
        return torch.from_numpy(pixels), self.labels[index]

    def image(self, index: int) -> np.ndarray:
        """Return the decoded image, before it is cropped or resized to the input."""
        image = self.samples[index].image
        return image if isinstance(image, np.ndarray) else self._cache.get(image, self._decode)

    def _resized(self, image: np.ndarray) -> np.ndarray:
        settings = self._settings
        if settings.framing == "whole":
            view = warp.whole_view(image, self._size)
        else:
            view = centre_view(image, settings.image_size, centre_crop_area(settings))
        return warp.warp(image, view, self._size)

    def _augmented(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        settings = self._settings
        if settings.framing == "whole":
            view = warp.random_whole_view(
                image, self._size, rng, least_area=settings.crop, degrees=settings.rotate, flip=settings.flip
            )
        else:
            view = random_view(
                image, settings.image_size, rng, least_area=settings.crop, degrees=settings.rotate, flip=settings.flip
            )
        pixels = warp.warp(image, view, self._size)
        if settings.colour:
            pixels = warp.jitter_colour(pixels, rng, settings.colour)
        return pixels


def choose_input_size(side: int, data_aspect: float, aspect: float | None) -> list[int]:
    """Return a width and a height with about as many pixels as a square.

    Args:
        side: The side of that square.
        data_aspect: The training images' median width over height.
        aspect: The width over the height that the user asked for, if any.
    """
    if aspect is None:
        is_nearly_square = 1 / _MAX_ASPECT_FOR_SQUARE <= data_aspect <= _MAX_ASPECT_FOR_SQUARE
        aspect = 1 if is_nearly_square else data_aspect
    if aspect == 1 or side <= _BACKBONE_STRIDE:
        return [side, side]
    stretch = math.sqrt(max(aspect, 1 / aspect))
    shorter = max(1, round(side / stretch / _BACKBONE_STRIDE)) * _BACKBONE_STRIDE
    longer = max(shorter, round(side * side / shorter / _BACKBONE_STRIDE) * _BACKBONE_STRIDE)
    return [longer, shorter] if aspect > 1 else [shorter, longer]


def input_size(facts: ClassifyFacts, settings: ClassifySettings) -> warp.Size:
    """Return the width and the height of the model's input."""
    width, height = facts.get("size", (settings.image_size, settings.image_size))
    return width, height


def decoded_size(facts: ClassifyFacts, settings: ClassifySettings) -> warp.Size:
    """Return the largest size of a decoded image with `framing=whole`.

    It is 1.5 times the input's size. Beyond twice, the bilinear warp to the input would skip pixels.
    """
    width, height = input_size(facts, settings)
    return width * 3 // 2, height * 3 // 2


def decoded_side(settings: ClassifySettings) -> int:
    """Return the shorter side of a decoded image with `framing=centre`: enough for a small crop to stay sharp."""
    return settings.image_size * 3 // 2


def centre_crop_area(settings: ClassifySettings) -> float:
    """Return the evaluation crop's share of the largest square: a little more than the mean training crop's."""
    return (2 + settings.crop) / 3
