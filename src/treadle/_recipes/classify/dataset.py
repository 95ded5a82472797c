"""Samples as a data set of uint8 squares, and the validation split."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

import treadle
from treadle._recipes.classify.listing import Labelled
from treadle._recipes.classify.settings import ClassifySettings
from treadle._recipes.samples import Samples, photo_decoder
from treadle._recipes.splits import stratified
from treadle._vision import warp
from treadle._vision.cache import ImageCache
from treadle.errors import DataError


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


def with_validation(samples: Sequence[Labelled], share: float, seed: int) -> list[Labelled]:
    """Every sample in a split. Without a validation split, `share` of each class is held out, in whole groups."""
    samples = [replace(sample, split=sample.split or "train") for sample in samples]
    if any(sample.split == "val" for sample in samples):
        return samples
    groups = defaultdict(list)
    for sample in samples:
        if sample.split == "train":
            groups[sample.group or sample.name].append(sample.label)
    held = stratified(groups, share, seed)
    if groups and not held:
        raise DataError("There are too few images, or groups, to hold any out for validation: a class needs two.")
    return [replace(s, split="val") if s.split == "train" and (s.group or s.name) in held else s for s in samples]
