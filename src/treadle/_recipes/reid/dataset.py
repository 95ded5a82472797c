"""Sightings as a data set, and batches of a few images of each of several identities."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import treadle
from treadle._recipes.image.samples import Samples, photo_decoder
from treadle._recipes.reid.listing import Sighting
from treadle._recipes.reid.settings import ReidSettings
from treadle._vision import warp
from treadle._vision.cache import ImageCache

_GREY = 114


class Sightings(Samples[Sighting]):
    """An item is an image, and the numbers of its identity, its camera and its role."""

    def __init__(
        self,
        samples: Sequence[Sighting],
        cache: ImageCache,
        facts: Mapping[str, Any],
        settings: ReidSettings,
        *,
        augment: bool,
    ) -> None:
        super().__init__(samples)
        self._cache, self._settings, self._augment = cache, settings, augment
        self._size: warp.Size = tuple(facts["size"])
        identities = _numbered(facts["identities"] if augment else [own.group for own in samples])
        cameras = _numbered([own.camera for own in samples])
        rows = [  # an image without a camera is alone on one
            (identities[own.group], cameras[own.camera] if own.camera else -1 - place, own.role)
            for place, own in enumerate(samples)
        ]
        self._decode = photo_decoder(max(self._size), facts)
        self.tags = torch.tensor(rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, settings = self.image(index), self._settings
        whole = np.array(image.shape[1::-1], float)
        if not self._augment:
            view = warp.view(tuple(whole / 2), tuple(whole), self._size)
            return torch.from_numpy(warp.warp(image, view, self._size)), self.tags[index]
        rng = treadle.rng()
        centre = whole / 2 + whole / self._size * settings.shift * max(self._size) * rng.uniform(-1, 1, 2)
        degrees, flip = settings.rotate * rng.uniform(-1, 1), settings.flip and rng.random() < 0.5
        crop = warp.warp(image, warp.view(tuple(centre), tuple(whole), self._size, degrees, flip), self._size, _GREY)
        crop = warp.jitter_colour(crop, rng, settings.colour) if settings.colour else crop
        if rng.random() < settings.erase:
            stretch = math.exp(rng.uniform(-0.6, 0.6))
            sides = np.minimum(math.sqrt(rng.uniform(0.02, 0.4)) * np.array([stretch, 1 / stretch]), 1)
            corner = rng.random(2) * (1 - sides)
            (left, top), (right, bottom) = (np.array([corner, corner + sides]) * self._size).astype(int)
            crop[top:bottom, left:right] = _GREY
        return torch.from_numpy(crop), self.tags[index]

    def sample_group(self, index: int) -> str:
        """An identity's queries are not independent, in whichever way the data was split."""
        return self.samples[index].group or super().sample_group(index)

    def image(self, index: int) -> np.ndarray:
        return self._cache.get(self.samples[index].image, self._decode)


class IdentityBatches:
    """An epoch deals out each identity's images in groups of `each`, repeating some where too few are left."""

    def __init__(self, identities: Sequence[Hashable], batch_size: int, each: int) -> None:
        self._images = defaultdict(list)
        for index, identity in enumerate(identities):
            self._images[identity].append(index)
        self._each, self._across = each, min(batch_size // each, len(self._images))

    def __len__(self) -> int:
        return math.ceil(sum(math.ceil(len(own) / self._each) for own in self._images.values()) / self._across)

    def __iter__(self) -> Iterator[list[int]]:
        rng, images = treadle.rng(), list(self._images.values())
        piles = [self._groups(own, rng) for own in images]
        for _ in range(len(self)):  # those with more left are likelier, so that all run out together
            chances = np.array([len(pile) for pile in piles]) ** 2 + 1e-6
            chosen = rng.choice(len(piles), self._across, replace=False, p=chances / chances.sum())
            yield [index for n in chosen for index in (piles[n] or self._groups(images[n], rng)).pop()]

    def _groups(self, own: Sequence[int], rng: np.random.Generator) -> list[list[int]]:
        return np.resize(rng.permutation(own), (math.ceil(len(own) / self._each), self._each)).tolist()


def _numbered(names: Sequence[Any]) -> dict[Any, int]:
    return {name: number for number, name in enumerate(dict.fromkeys(names))}
