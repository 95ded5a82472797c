"""Samples as a data set of uint8 images of one size."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import treadle
from treadle._recipes.classify.listing import Labelled
from treadle._recipes.classify.settings import ClassifySettings
from treadle._recipes.image.samples import Samples, photo_decoder
from treadle._vision import warp
from treadle._vision.bands import Bands, Squeezed
from treadle._vision.cache import Decoder, ImageCache
from treadle._vision.former import PillowPhoto

_LONG = 2
"""Images that are more times as long as they are wide get an input of their own shape."""
_STRIDE = 32


class Images(Samples[Labelled]):
    def __init__(
        self,
        samples: Sequence[Labelled],
        facts: Mapping[str, Any],
        cache: ImageCache,
        settings: ClassifySettings,
        *,
        augment: bool,
    ) -> None:
        super().__init__(samples)
        ids = {name: number for number, name in enumerate(facts.get("classes", ()))}
        self.labels = [ids.get(sample.label, -1) for sample in samples]
        self._cache, self._settings, self._augment = cache, settings, augment
        self._size = input_size(facts, settings)
        self._decode = _decoder(facts, settings)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self.image(index)
        pixels = self._augmented(image) if self._augment else warp.warp(image, self._plain_view(image), self._size)
        return torch.from_numpy(pixels), self.labels[index]  # (height, width, bands)

    def image(self, index: int) -> np.ndarray:
        image = self.samples[index].image
        return image if isinstance(image, np.ndarray) else self._cache.get(image, self._decode)

    def _plain_view(self, image: np.ndarray) -> np.ndarray:
        if self._settings.framing == "whole":
            return warp.whole_view(image, self._size)
        return warp.centre_view(image, self._settings.image_size, centre_area(self._settings))

    def _augmented(self, image: np.ndarray) -> np.ndarray:
        settings, rng = self._settings, treadle.rng()
        changes: dict[str, Any] = {"least_area": settings.crop, "degrees": settings.rotate, "flip": settings.flip}
        if settings.framing == "whole":
            view = warp.random_whole_view(image, self._size, rng, **changes)
        else:
            view = warp.random_view(image, settings.image_size, rng, **changes)
        pixels = warp.warp(image, view, self._size)
        return warp.jitter_colour(pixels, rng, settings.colour) if settings.colour else pixels


def choose_size(side: int, usual_aspect: float, aspect: float | None) -> list[int]:
    """A width and a height with about the pixels of a square of that `side`."""
    if aspect is None:
        aspect = 1 if 1 / _LONG <= usual_aspect <= _LONG else usual_aspect
    if aspect == 1 or side <= _STRIDE:
        return [side, side]
    stretch = math.sqrt(max(aspect, 1 / aspect))
    shorter = max(1, round(side / stretch / _STRIDE)) * _STRIDE
    longer = max(shorter, round(side * side / shorter / _STRIDE) * _STRIDE)
    return [longer, shorter] if aspect > 1 else [shorter, longer]


def input_size(facts: Mapping[str, Any], settings: ClassifySettings) -> warp.Size:
    width, height = facts.get("size", (settings.image_size, settings.image_size))
    return width, height


def decoded_size(facts: Mapping[str, Any], settings: ClassifySettings) -> warp.Size:
    """The most that is kept of a whole frame. Within twice the input's size, a warp skips no pixel."""
    width, height = input_size(facts, settings)
    return width * 3 // 2, height * 3 // 2


def _decoder(facts: Mapping[str, Any], settings: ClassifySettings) -> Decoder:
    if settings.framing == "centre":
        return photo_decoder(decoded_side(settings), facts)
    size = decoded_size(facts, settings)
    return Squeezed(Bands.stored(facts) if "value_type" in facts else PillowPhoto(max(size)), size)


def decoded_side(settings: ClassifySettings) -> int:
    """Enough for a small crop to stay sharp."""
    return settings.image_size * 3 // 2


def centre_area(settings: ClassifySettings) -> float:
    """A little more than the mean training crop's."""
    return (2 + settings.crop) / 3
