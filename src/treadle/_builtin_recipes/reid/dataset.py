"""The re-identification data set, with its augmentation: shifts, rotations, flips, colour jitter and random erasing."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from treadle.vision import ImageCache, ImageDecoder, SampleDataset, warp

from .facts import ReidFacts
from .settings import ReidSettings
from .sighting import Sighting

# The columns of `Sightings.tags`.
IDENTITY = 0
CAMERA = 1
ROLE = 2


class Sightings(SampleDataset[Sighting]):
    """An item is a uint8 image of shape (height, width, bands), and its tags: its identity, camera and role as numbers.

    Args:
        samples: The listed images.
        cache: Keeps the decoded images.
        facts: The run's facts.
        settings: The recipe's settings.
        augment: Whether this is the training split. Only then are identities numbered as the classifier's outputs.
    """

    def __init__(
        self,
        samples: Sequence[Sighting],
        cache: ImageCache,
        facts: ReidFacts,
        settings: ReidSettings,
        *,
        augment: bool,
    ) -> None:
        super().__init__(samples)
        self._cache = cache
        self._settings = settings
        self._augment = augment
        width, height = facts["size"]
        self._size: warp.Size = (width, height)
        self._decode = ImageDecoder.for_photos(facts, max(self._size))

        identity_ids = _assign_ids(facts["identities"] if augment else (sample.group for sample in samples))
        camera_ids = _assign_ids(sample.camera for sample in samples)
        rows = []
        for index, sample in enumerate(samples):
            camera = camera_ids[sample.camera] if sample.camera else -1 - index  # without a camera, it is alone on one
            rows.append((identity_ids[sample.group], camera, sample.role))
        self.tags = torch.tensor(rows)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image = self.image(index)
        if self._augment and not (augmentation := self.augmentation(index)).is_first_view:
            pixels = self._augmented(image, augmentation.rng)
        else:
            pixels = self._resized(image)
        return torch.from_numpy(pixels), self.tags[index]

    def sample_group(self, index: int) -> str:
        """Return the identity: its queries are not independent, in whichever way the data was split."""
        return self.samples[index].group or super().sample_group(index)

    def image(self, index: int) -> np.ndarray:
        """Return the decoded image, before it is resized to the input."""
        return self._cache.get(self.samples[index].image, self._decode)

    def _resized(self, image: np.ndarray) -> np.ndarray:
        extent = _width_and_height(image)
        view = warp.view(tuple(extent / 2), tuple(extent), self._size)
        return warp.warp(image, view, self._size)

    def _augmented(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        settings = self._settings
        extent = _width_and_height(image)
        max_shift = extent / self._size * settings.shift * max(self._size)  # in the decoded image's pixels
        centre = extent / 2 + max_shift * rng.uniform(-1, 1, 2)
        degrees = settings.rotate * rng.uniform(-1, 1)
        flip = settings.flip and rng.random() < 0.5
        view = warp.view(tuple(centre), tuple(extent), self._size, degrees, flip)
        pixels = warp.warp(image, view, self._size, warp.FILL_GREY)
        if settings.colour:
            pixels = warp.jitter_colour(pixels, rng, settings.colour)
        if rng.random() < settings.erase:
            self._erase_random_box(pixels, rng)
        return pixels

    def _erase_random_box(self, pixels: np.ndarray, rng: np.random.Generator) -> None:
        """Fill a box with grey, in place. Its area, sides and corner are drawn as shares of the image's."""
        stretch = math.exp(rng.uniform(-0.6, 0.6))
        area = rng.uniform(0.02, 0.4)
        sides = np.minimum(math.sqrt(area) * np.array([stretch, 1 / stretch]), 1)
        corner = rng.random(2) * (1 - sides)
        (left, top), (right, bottom) = (np.array([corner, corner + sides]) * self._size).astype(int)
        pixels[top:bottom, left:right] = warp.FILL_GREY


def _width_and_height(image: np.ndarray) -> np.ndarray:
    height, width = image.shape[:2]
    return np.array([width, height], float)


def _assign_ids(names: Iterable[str | None]) -> dict[str | None, int]:
    """Number the distinct names in the order of their first appearance."""
    return {name: index for index, name in enumerate(dict.fromkeys(names))}
