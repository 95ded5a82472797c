"""Pairs as data sets: random crops to train on, and whole images to score."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import treadle
from treadle._recipes.image.samples import Samples
from treadle._recipes.segment.masks import IGNORED, Legend, Reading, read_mask
from treadle._recipes.segment.pair import Pair
from treadle._recipes.segment.settings import SegmentSettings
from treadle._vision import warp
from treadle._vision.bands import Bands
from treadle._vision.cache import ImageCache
from treadle._vision.decoding import upright_size
from treadle.errors import DataError

_PROBES = 1024


@dataclass(frozen=True)
class _Classes:
    """Decodes a mask to uint8 classes of shape (height, width). Where its image has no data they are ignored."""

    legend: Legend
    reading: Reading
    image: Path
    image_stamp: tuple[int, ...] | None
    """The cache watches only the mask's file for changes."""

    def __call__(self, path: Path) -> np.ndarray:
        return self.legend.classes_in(read_mask(path, self.reading, self.image), path)


class Files:
    """An image at the model's scale, and its classes at their own."""

    def __init__(self, cache: ImageCache, facts: Mapping[str, Any], settings: SegmentSettings) -> None:
        self._cache, self._facts, self._max_side = cache, facts, settings.max_side or math.inf
        self._legend = Legend.stored(facts)
        self._reading = Reading.of(settings)
        self._sizes: dict[Path, tuple[int, int]] = {}

    def size(self, path: Path) -> tuple[int, int]:
        if path not in self._sizes:
            self._sizes[path] = upright_size(path)
        return self._sizes[path]

    def scale(self, path: Path) -> float:
        return min(self._facts["scale"], self._max_side / max(self.size(path)))

    def image(self, path: Path) -> np.ndarray:
        return self._cache.get(path, Bands.stored(self._facts, self.scale(path)))

    def classes(self, pair: Pair) -> np.ndarray:
        mask = self._cache.get(pair.mask, _Classes(self._legend, self._reading, pair.image, _stamp(pair.image)))
        width, height = self.size(pair.image)
        if mask.shape != (height, width):
            turned = " Was it drawn without the image's EXIF rotation?" if mask.shape == (width, height) else ""
            raise DataError(
                f"{pair.mask} is {mask.shape[1]} x {mask.shape[0]}, but its image {pair.image} is {width} x {height}."
                + turned
            )
        return pair.cut(mask)

    def both(self, pair: Pair) -> tuple[np.ndarray, np.ndarray]:
        return pair.cut(self.image(pair.image)), self.classes(pair)


class Wholes(Samples[Pair]):
    def __init__(self, samples: Sequence[Pair], files: Files) -> None:
        super().__init__(samples)
        self.files = files

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, classes = self.files.both(self.samples[index])
        return torch.tensor(image), torch.tensor(classes)  # (height, width, bands) and (its own height, width)


class Crops(Samples[Pair]):
    """An epoch takes crops of about half of each image's area, at least one of each, and at least a batch."""

    def __init__(
        self, samples: Sequence[Pair], files: Files, shares: Sequence[float], settings: SegmentSettings
    ) -> None:
        def crops(pair: Pair) -> int:
            area = (
                math.prod(files.size(pair.image)) * files.scale(pair.image) ** 2 * (pair.columns[1] - pair.columns[0])
            )
            return max(1, round(area / settings.image_size**2 / 2))

        repeated = [pair for pair in samples for _ in range(crops(pair))]
        super().__init__(repeated * math.ceil(settings.batch_size / len(repeated)))
        self._files, self._settings = files, settings
        self._rarity = np.full(256, 1e-9)
        self._rarity[: len(shares)] = 1 / np.maximum(shares, 1e-6)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        (image, classes), settings, rng = self._files.both(self.samples[index]), self._settings, treadle.rng()
        size, whole = (settings.image_size, settings.image_size), image.shape[1::-1]
        side = settings.image_size * settings.zoom ** rng.uniform(-1, 1)
        aim = self._rare_spot(classes, rng) if rng.random() < settings.focus else rng.random(2)
        far = np.subtract(whole, side / 2)
        low, high = np.minimum(side / 2, far), np.maximum(side / 2, far)  # the crop in the image, or it in the crop
        x, y = np.clip(aim * whole + rng.uniform(-0.3, 0.3, 2) * side, low, high)
        degrees = rng.uniform(-1, 1) * settings.rotate + (90 * rng.integers(4) if settings.any_way_up else 0)
        view = warp.view((x, y), (side, side), size, degrees, settings.flip and rng.random() < 0.5)
        crop = warp.warp(image, view, size)
        crop = warp.jitter_colour(crop, rng, settings.colour) if settings.colour else crop
        target = warp.warp_mask(classes, warp.onto_resized(view, whole, classes.shape[1::-1]), size, IGNORED)
        return torch.from_numpy(crop), torch.from_numpy(target)

    def _rare_spot(self, classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A place, in shares of the width and the height, at which every class is about as likely."""
        spots = rng.random((_PROBES, 2))
        x, y = (spots * classes.shape[::-1]).astype(int).T
        weights = self._rarity[classes[y, x]]
        return spots[rng.choice(_PROBES, p=weights / weights.sum())]


def _stamp(path: Path) -> tuple[int, ...] | None:
    with suppress(OSError, ValueError):  # one that is missing is reported when it is opened
        status = path.stat()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None
