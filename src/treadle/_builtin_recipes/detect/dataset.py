"""The data sets of `detect`: augmented random crops to train on, and whole images to score and predict."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import treadle
from treadle.vision import ImageCache, ImageDecoder, SampleDataset, warp
from treadle.vision.decoding import upright_size
from treadle.vision.framing import scale_for
from treadle.vision.warp import FILL_GREY

from .facts import DetectFacts
from .scene import Bounds, Scene
from .settings import DetectSettings
from .tensors import AREA, DIFFICULT, KIND, true_boxes

_MIN_VISIBLE_SHARE = 0.25
"""Of an object that a crop cuts, a smaller part is neither an object nor background."""
_CROPS_PER_OBJECT = 4
"""An epoch has no more crops of an image than this many for each object, and for the image itself."""


class Item(NamedTuple):
    """One sample. In a batch, `boxes` and `truth` are `PerSample` lists, and so are whole images."""

    image: Tensor
    """uint8 of shape (height, width, bands), at the model's scale."""
    boxes: Tensor
    """The true boxes in the pixels of `image`."""
    bounds: Tensor
    """The left, top, right and bottom of `image` in the pixels of `truth`."""
    truth: Tensor
    """The true boxes that the metrics get: in the file's pixels for a whole image, and in its own for a crop."""


def collate_crops(items: Sequence[Item]) -> Item:
    batch = collate_wholes(items)
    return batch._replace(image=torch.stack(list(batch.image)))


def collate_wholes(items: Sequence[Item]) -> Item:
    images, boxes, bounds, truth = map(treadle.PerSample, zip(*items, strict=True))
    return Item(images, boxes, torch.stack(bounds), truth)  # type: ignore[arg-type]


class SceneReader:
    """Reads a scene's image through the cache, at the model's scale."""

    def __init__(self, cache: ImageCache, facts: DetectFacts, settings: DetectSettings) -> None:
        self._cache = cache
        self._facts = facts
        self._settings = settings
        self._sizes: dict[Path, warp.Size] = {}

    def size(self, scene: Scene) -> warp.Size:
        """Return the width and the height of a scene's file."""
        if scene.image not in self._sizes:
            self._sizes[scene.image] = upright_size(scene.image)
        return self._sizes[scene.image]

    def scale(self, scene: Scene) -> float:
        return scale_for(self.size(scene), self._facts, self._settings)

    def image(self, scene: Scene, scale: float) -> tuple[np.ndarray, Bounds]:
        """Return a scene's region of its image, resized, and where that lies in the file's pixels."""
        image = self._cache.get(scene.image, ImageDecoder(self._facts, scale))
        size = self.size(scene)
        if scene.region is None:
            return image, (0, 0, *size)
        factors = np.tile(np.divide(image.shape[1::-1], size), 2)
        left, top, right, bottom = corners = np.multiply(scene.region, factors).round().astype(int)
        return image[top:bottom, left:right], tuple(corners / factors)

    def truth(self, scene: Scene) -> Tensor:
        return true_boxes(scene.boxes, self._facts["classes"])


class Wholes(SampleDataset[Scene]):
    """Whole images at the model's scale."""

    def __init__(self, samples: Sequence[Scene], reader: SceneReader) -> None:
        super().__init__(samples)
        self.reader = reader

    def __getitem__(self, index: int) -> Item:
        scene = self.samples[index]
        image, bounds = self.reader.image(scene, self.reader.scale(scene))
        truth = self.reader.truth(scene)
        size = image.shape[1::-1]
        boxes = _in_view(truth, _view_of(bounds, size), size)
        return Item(torch.tensor(image), boxes, torch.tensor(bounds, dtype=torch.float32), truth.float())


class Crops(SampleDataset[Scene]):
    """Augmented crops. An epoch has about the area of each image, at least one crop of each, and at least a batch.

    Args:
        samples: The images with their boxes.
        reader: Reads them.
        size: The width and the height of a crop.
        settings: Give the augmentation.
    """

    def __init__(
        self, samples: Sequence[Scene], reader: SceneReader, size: warp.Size, settings: DetectSettings
    ) -> None:
        repeated = []
        for scene in samples:
            left, top, right, bottom = scene.region or (0, 0, *reader.size(scene))
            num_crops = round((right - left) * (bottom - top) * reader.scale(scene) ** 2 / math.prod(size))
            repeated += [scene] * min(max(num_crops, 1), _CROPS_PER_OBJECT * (len(scene.boxes) + 1))
        super().__init__(repeated * math.ceil(settings.batch_size / len(repeated)))
        self._reader = reader
        self._size = size
        self._settings = settings
        self._class_counts = Counter(box.label for scene in samples for box in scene.boxes)

    def __getitem__(self, index: int) -> Item:
        scene = self.samples[index]
        rng = self.augmentation(index).rng
        scale = self._reader.scale(scene)
        image, bounds = self._reader.image(scene, min(scale, 1.0))  # the warp enlarges, which spares the cache
        view = self._random_view(scene, bounds, scale, rng)

        origin, corner = np.reshape(bounds, (2, 2))
        view_of_region = view - np.outer(origin, (0, 0, 1))
        view_of_image = warp.onto_resized(view_of_region, tuple(corner - origin), image.shape[1::-1])
        crop = warp.warp(image, view_of_image, self._size, FILL_GREY)
        if self._settings.colour:
            crop = warp.jitter_colour(crop, rng, self._settings.colour)
        boxes = _in_view(self._reader.truth(scene), view, self._size)
        return Item(torch.from_numpy(crop), boxes, torch.tensor([0.0, 0.0, *self._size]), boxes)

    def _random_view(self, scene: Scene, bounds: Bounds, scale: float, rng: np.random.Generator) -> np.ndarray:
        """Draw a zoom, a position, a rotation and a flip. Return the affine map from the crop to the file's pixels."""
        settings = self._settings
        extent = np.divide(self._size, scale) * settings.zoom ** rng.uniform(-1, 1)
        turns_freely = scene.has_poses and settings.any_way_up is None and not settings.rotate
        num_turns = rng.integers(4) if settings.any_way_up or turns_freely else 0
        covered = extent[::-1] if num_turns % 2 else extent
        aim = rng.uniform(bounds[:2], bounds[2:])
        if scene.boxes and rng.random() < settings.focus:
            aim = self._rare_object_centre(scene, rng) + rng.uniform(-0.4, 0.4, 2) * covered
        # The crop stays within the image, or the image within a crop that is larger.
        near = bounds[:2] + covered / 2
        far = bounds[2:] - covered / 2
        x, y = np.clip(aim, np.minimum(near, far), np.maximum(near, far))
        degrees = 90 * num_turns + rng.uniform(-1, 1) * (45 if turns_freely else settings.rotate)
        return warp.view((x, y), tuple(extent), self._size, degrees, settings.flip and rng.random() < 0.5)

    def _rare_object_centre(self, scene: Scene, rng: np.random.Generator) -> np.ndarray:
        rarity = np.array([1 / self._class_counts[box.label] for box in scene.boxes])
        box = scene.boxes[rng.choice(len(rarity), p=rarity / rarity.sum())]
        return np.reshape(box.bounds, (2, 2)).mean(0)


def _view_of(bounds: Bounds, size: Sequence[int]) -> np.ndarray:
    """Return the view that shows these bounds at this width and height."""
    left, top, right, bottom = bounds
    return warp.view(((left + right) / 2, (top + bottom) / 2), (right - left, bottom - top), (size[0], size[1]))


def _in_view(truth: Tensor, view: np.ndarray, size: Sequence[int]) -> Tensor:
    """Return the true boxes that a crop shows, in its pixels and cut to it.

    A rotated box is that of the ellipse within it. The box of its corners would be too large for most objects.
    """
    rows = truth.numpy().copy()
    centres = warp.warp_points((rows[:, :2] + rows[:, 2:4]) / 2 - 0.5, view) + 0.5
    halves = np.sqrt(np.square((rows[:, 2:4] - rows[:, :2]) / 2) @ np.square(np.linalg.inv(view[:, :2])).T)
    rows[:, :2] = np.clip(centres - halves, 0, size)
    rows[:, 2:4] = np.clip(centres + halves, 0, size)
    rows[:, AREA] = np.prod(rows[:, 2:4] - rows[:, :2], 1)
    is_sliver = rows[:, AREA] < _MIN_VISIBLE_SHARE * np.minimum(4 * halves.prod(1), math.prod(size))
    rows[is_sliver, KIND] = DIFFICULT
    return torch.from_numpy(rows[rows[:, AREA] > 0]).float()
