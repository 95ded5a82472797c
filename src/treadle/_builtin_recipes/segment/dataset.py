"""The data sets of `segment`: augmented random crops to train on, and whole images to score."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from treadle.errors import DataError
from treadle.vision import ImageCache, ImageDecoder, SampleDataset, warp
from treadle.vision.decoding import upright_size
from treadle.vision.framing import scale_for

from .drawn_reading import drawn_classes
from .facts import SegmentFacts
from .masks import IGNORED, Legend, MaskOptions, read_mask
from .pair import Pair
from .settings import SegmentSettings

_NUM_CANDIDATE_POINTS = 1024


@dataclass(frozen=True)
class _MaskDecoder:
    """Decodes a mask to uint8 classes of shape (height, width). Pixels where its image has no data are ignored."""

    legend: Legend
    reading: MaskOptions
    image: Path
    image_stamp: tuple[int, ...] | None
    """Makes a changed image a miss in the cache, which watches only the mask's file."""

    def __call__(self, path: Path) -> np.ndarray:
        return self.legend.classes_in(read_mask(path, self.reading, self.image), path)


class PairReader:
    """Reads through the cache: images at the model's scale, and masks at the size of their files."""

    def __init__(self, cache: ImageCache, facts: SegmentFacts, settings: SegmentSettings) -> None:
        self._cache = cache
        self._facts = facts
        self._settings = settings
        self._max_side = settings.max_side or math.inf
        self._legend = Legend.from_facts(facts)
        self._reading = MaskOptions.of(settings)
        self._sizes: dict[Path, tuple[int, int]] = {}

    def size(self, path: Path) -> tuple[int, int]:
        """Return an image's width and height before it is resized."""
        if path not in self._sizes:
            self._sizes[path] = upright_size(path)
        return self._sizes[path]

    def scale(self, path: Path) -> float:
        """Return the factor by which an image is resized: the run's, or less if `max_side` asks for that."""
        size = self.size(path)
        return min(scale_for(size, self._facts, self._settings), self._max_side / max(size))

    def image(self, path: Path) -> np.ndarray:
        """Return a resized image as uint8 of shape (height, width, bands)."""
        return self._cache.get(path, ImageDecoder(self._facts, self.scale(path)))

    def classes(self, pair: Pair) -> np.ndarray:
        """Return each pixel's class as uint8 of shape (height, width). Raise if mask and image differ in size."""
        if pair.drawn:
            return drawn_classes(pair, self._cache, self._facts, self._settings)
        decoder = _MaskDecoder(self._legend, self._reading, pair.image, _file_stamp(pair.image))
        mask = self._cache.get(pair.mask, decoder)
        width, height = self.size(pair.image)
        if mask.shape != (height, width):
            hint = " Was it drawn without the image's EXIF rotation?" if mask.shape == (width, height) else ""
            raise DataError(
                f"{pair.mask} is {mask.shape[1]} x {mask.shape[0]}, "
                f"but its image {pair.image} is {width} x {height}.{hint}"
            )
        return pair.cut(mask)

    def image_and_classes(self, pair: Pair) -> tuple[np.ndarray, np.ndarray]:
        return pair.cut(self.image(pair.image)), self.classes(pair)


class Wholes(SampleDataset[Pair]):
    """Whole images at the model's scale, each with its classes at the size of the mask's file."""

    def __init__(self, samples: Sequence[Pair], files: PairReader) -> None:
        super().__init__(samples)
        self.files = files

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, classes = self.files.image_and_classes(self.samples[index])
        return torch.tensor(image), torch.tensor(classes)


class Crops(SampleDataset[Pair]):
    """Augmented square crops. An epoch has about half of each image's area, at least a crop of each, and a batch.

    Args:
        samples: The images with their masks.
        files: Reads them.
        class_shares: Each class's share of the pixels, by which crops are aimed at rare classes.
        settings: Give the crops' size and the augmentation.
    """

    def __init__(
        self, samples: Sequence[Pair], files: PairReader, class_shares: Sequence[float], settings: SegmentSettings
    ) -> None:
        repeated = []
        for pair in samples:
            left, right = pair.columns
            area = math.prod(files.size(pair.image)) * files.scale(pair.image) ** 2 * (right - left)
            num_crops = 1 if pair.aim else max(1, round(area / settings.image_size**2 / 2))
            repeated += [pair] * num_crops
        super().__init__(repeated * math.ceil(settings.batch_size / len(repeated)))
        self._files = files
        self._settings = settings
        self._rarity = np.full(256, 1e-9)  # by class index; ignored pixels keep a weight of nearly 0
        self._rarity[: len(class_shares)] = 1 / np.maximum(class_shares, 1e-6)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, classes = self._files.image_and_classes(self.samples[index])
        rng = self.augmentation(index).rng
        image_size = image.shape[1::-1]
        crop_size = (self._settings.image_size, self._settings.image_size)
        view = self._random_view(classes, image_size, crop_size, rng, self.samples[index].aim)
        crop = warp.warp(image, view, crop_size)
        if self._settings.colour:
            crop = warp.jitter_colour(crop, rng, self._settings.colour)
        mask_view = warp.onto_resized(view, image_size, classes.shape[1::-1])
        target = warp.warp_mask(classes, mask_view, crop_size, IGNORED)
        return torch.from_numpy(crop), torch.from_numpy(target)

    def _random_view(
        self,
        classes: np.ndarray,
        image_size: warp.Size,
        crop_size: warp.Size,
        rng: np.random.Generator,
        label: tuple[float, float] | None,
    ) -> np.ndarray:
        """Draw a zoom, a position, a rotation and a flip. Return the affine map from the crop to the image."""
        settings = self._settings
        side = settings.image_size * settings.zoom ** rng.uniform(-1, 1)
        aim = self._class_balanced_point(classes, rng) if rng.random() < settings.focus else rng.random(2)
        centre = np.multiply(label or aim, image_size) + rng.uniform(-0.3, 0.3, 2) * side
        # The crop stays within the image, or the image within a crop that is larger.
        near = side / 2
        far = np.subtract(image_size, near)
        x, y = np.clip(centre, np.minimum(near, far), np.maximum(near, far))
        degrees = rng.uniform(-1, 1) * settings.rotate
        degrees += 90 * rng.integers(4) if settings.any_way_up else 0
        flip = settings.flip and rng.random() < 0.5
        return warp.view((x, y), (side, side), crop_size, degrees, flip)

    def _class_balanced_point(self, classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Draw a point, in shares of the width and the height, at which every class is about equally likely."""
        candidates = rng.random((_NUM_CANDIDATE_POINTS, 2))
        x, y = (candidates * classes.shape[::-1]).astype(int).T
        weights = self._rarity[classes[y, x]]
        return candidates[rng.choice(_NUM_CANDIDATE_POINTS, p=weights / weights.sum())]


def _file_stamp(path: Path) -> tuple[int, ...] | None:
    with suppress(OSError, ValueError):  # a missing file is reported when it is opened
        status = path.stat()
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None
