"""The base classes of the image recipes' samples and data sets, and helpers to list and fingerprint them."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, Self, TypeVar

import numpy as np
from torch.utils.data import Dataset

import treadle
from treadle._recipes.core.digests import digest
from treadle._vision.files import images_under
from treadle.errors import DataError

ReportFiles = Callable[[str, Sequence[str]], None]
"""The type of `ImageRecipe.report_files`, for the functions that are handed it."""


@dataclass(frozen=True)
class Sample:
    """One image as it is listed, before it is decoded. Each recipe's subclass adds its labels."""

    name: str
    """Its path within the data, which stays the same when the data moves."""
    image: Any = field(compare=False)
    """Usually the file's `Path`. Data that is already in memory has an array."""
    _: KW_ONLY
    split: str | None = None
    """`train`, `val` or `test`, or `None` if it has no split."""
    group: str | None = None
    """Such as a patient or a site. A group is held out whole."""
    cluster: str | None = field(default=None, compare=False)
    """Shared by samples that are not independent: those of a group, and copies. The split fills it in."""
    frame_kind: Literal["labelled", "empty"] | None = field(default=None, compare=False)
    """Set for a frame of the video `group`. If all have it, whole videos or stretches of time are held out."""

    @property
    def source(self) -> str:
        """The name of its image, which other samples may share."""
        return self.name

    @property
    def stratum(self) -> str | None:
        """Its class, if the splits are to be stratified: each gets its share of every class."""
        return None

    def fingerprint_fields(self) -> tuple[object, ...]:
        """Return what goes into the data's fingerprint, and so must be the same at a resume."""
        return (self.name,)


T = TypeVar("T", bound=Sample)


class Augmentation(NamedTuple):
    """What `SampleDataset.augmentation` returns."""

    rng: np.random.Generator
    """The source of every random number of this view."""
    is_first_view: bool
    """Whether it is the first of the sample's fixed views, which a data set may leave unaugmented."""


class SampleDataset(Dataset, Generic[T]):
    """A map-style data set over listed samples. A subclass defines `__getitem__`.

    Args:
        samples: the samples of one split, in the order of the data set's items.
    """

    def __init__(self, samples: Sequence[T]) -> None:
        self.samples = samples
        self.fingerprint = fingerprint(samples)
        self._num_views: int | None = None
        self._view_seeds: list[int] = []

    def __len__(self) -> int:
        return len(self.samples)

    def augmentation(self, index: int) -> Augmentation:
        """Return the randomness for an item. With the setting `views`, it is that of one of a few fixed views.

        Args:
            index: the sample's index.
        """
        if self._num_views is None:
            return Augmentation(treadle.rng(), is_first_view=False)
        view = int(treadle.rng().integers(self._num_views))
        return Augmentation(np.random.default_rng([self._view_seeds[index], view]), view == 0)

    def _fix_views(self, num_views: int, seed: int) -> None:
        """Give each sample a few fixed augmentations. They follow from its name, so they are the same in any split.

        Args:
            num_views: how many.
            seed: the run's seed.
        """
        self._num_views = num_views
        self._view_seeds = []
        repeats: Counter[str] = Counter()
        for sample in self.samples:
            self._view_seeds.append(int(digest([seed, sample.name, repeats[sample.name]]), 16))
            repeats[sample.name] += 1

    def _first_views(self, seed: int) -> Self:
        """Return a copy that gives only each sample's first view.

        Args:
            seed: the run's seed.
        """
        dataset = copy.copy(self)
        dataset._fix_views(1, seed)
        return dataset

    def sample_name(self, index: int) -> str:
        """Return what reports and predictions call the sample.

        Args:
            index: the sample's index.
        """
        return self.samples[index].name

    def sample_group(self, index: int) -> str:
        """Return a key that dependent samples share. Confidence intervals resample them together.

        Args:
            index: the sample's index.
        """
        sample = self.samples[index]
        return sample.cluster or sample.source


def fingerprint(samples: Iterable[Sample]) -> str:
    """Return a hash of the samples' names and labels, in their order."""
    return digest([sample.fingerprint_fields() for sample in samples])


def images_to_predict(source: str) -> list[Path]:
    """Return the file, or the images in the folder. Raise `DataError` if there are none.

    Args:
        source: One of the inputs of `treadle predict`.
    """
    path = Path(source)
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    if not path.is_dir():
        return [path]
    files = list(images_under(path))
    if not files:
        raise DataError(f"{path} holds no images.")
    return files
