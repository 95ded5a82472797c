"""Samples as a data set of uint8 squares, and the validation split."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

import treadle
from treadle._recipes.classify.listing import Sample
from treadle._recipes.classify.settings import ClassifySettings
from treadle._vision import warp
from treadle._vision.cache import ImageCache
from treadle.errors import DataError


class Images(Dataset):
    def __init__(
        self,
        samples: Sequence[Sample],
        classes: Sequence[str],
        cache: ImageCache,
        settings: ClassifySettings,
        *,
        augment: bool,
    ) -> None:
        ids = {name: number for number, name in enumerate(classes)}
        self.samples, self.labels = samples, [ids.get(sample.label, -1) for sample in samples]
        self.fingerprint = fingerprint(samples)
        self._cache, self._settings, self._augment = cache, settings, augment

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image, settings, size = self.image(index), self._settings, self._settings.image_size
        if self._augment:
            rng = treadle.rng()
            view = warp.random_view(
                image, size, rng, least_area=settings.crop, degrees=settings.rotate, flip=settings.flip
            )
            square = warp.warp(image, view, size)
            square = warp.jitter_colour(square, rng, settings.colour) if settings.colour else square
        else:  # a little wider than the mean training crop
            square = warp.warp(image, warp.centre_view(image, size, (2 + settings.crop) / 3), size)
        return torch.from_numpy(square), self.labels[index]  # (size, size, 3)

    def image(self, index: int) -> np.ndarray:
        image = self.samples[index].image
        return image if isinstance(image, np.ndarray) else self._cache[image]

    def sample_name(self, index: int) -> str:
        return self.samples[index].name


def fingerprint(samples: Iterable[Sample]) -> str:
    return _hash([(sample.name, sample.label) for sample in samples])


def with_validation(samples: Sequence[Sample], share: float, seed: int) -> list[Sample]:
    """Every sample in a split. Without a validation split, `share` of each class is held out, in whole groups."""
    samples = [replace(sample, split=sample.split or "train") for sample in samples]
    if any(sample.split == "val" for sample in samples):
        return samples
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for sample in samples:
        if sample.split == "train":
            groups[sample.group or sample.name][sample.label] += 1
    left = Counter(sample.label for sample in samples if sample.split == "train")
    wanted = {label: math.ceil(share * count - 1e-9) for label, count in left.items()}
    held = set()
    for group in sorted(groups, key=lambda name: _hash((seed, name))):
        counts = groups[group]
        if wanted[counts.most_common(1)[0][0]] > 0 and all(left[label] > count for label, count in counts.items()):
            held.add(group)
            left.subtract(counts)
            for label, count in counts.items():
                wanted[label] -= count
    if groups and not held:
        raise DataError("There are too few images, or groups, to hold any out for validation: a class needs two.")
    return [replace(s, split="val") if s.split == "train" and (s.group or s.name) in held else s for s in samples]


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]
