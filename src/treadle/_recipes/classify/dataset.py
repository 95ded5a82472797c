"""Samples as a data set of uint8 squares."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import treadle
from treadle._recipes.classify.listing import Labelled
from treadle._recipes.classify.settings import ClassifySettings
from treadle._recipes.samples import Samples, photo_decoder
from treadle._vision import warp
from treadle._vision.cache import ImageCache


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
        self._decode = photo_decoder(decoded_side(settings), facts)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, settings, size = self.image(index), self._settings, self._settings.image_size
        if self._augment:
            rng = treadle.rng()
            view = warp.random_view(
                image, size, rng, least_area=settings.crop, degrees=settings.rotate, flip=settings.flip
            )
            square = warp.warp(image, view, (size, size))
            square = warp.jitter_colour(square, rng, settings.colour) if settings.colour else square
        else:
            square = warp.warp(image, warp.centre_view(image, size, centre_area(settings)), (size, size))
        return torch.from_numpy(square), self.labels[index]  # (size, size, 3)

    def image(self, index: int) -> np.ndarray:
        image = self.samples[index].image
        return image if isinstance(image, np.ndarray) else self._cache.get(image, self._decode)


def decoded_side(settings: ClassifySettings) -> int:
    """Enough for a small crop to stay sharp."""
    return settings.image_size * 3 // 2


def centre_area(settings: ClassifySettings) -> float:
    """A little more than the mean training crop's."""
    return (2 + settings.crop) / 3
