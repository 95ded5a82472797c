"""The new images to predict masks for: finding them, naming their masks, and their data set."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from treadle.errors import DataError
from treadle.recipes.files import images_to_predict, name_within
from treadle.vision import ReportFiles, Sample, SampleDataset

from . import predicted_masks, windows
from .dataset import PairReader
from .pairing import masks_among, match_masks
from .settings import SegmentSettings


def to_predict(inputs: Sequence[str], report: ReportFiles) -> list[Sample]:
    """Return the images among the files and folders, each named as its mask will be.

    That is by its path within its folder, without the suffix unless two would clash.
    """
    names: dict[Path, Path] = {}
    for source in inputs:
        folder = Path(source) if Path(source).is_dir() else Path(source).parent
        for file in _without_masks(images_to_predict(source), folder, report):
            names.setdefault(file.absolute(), Path(name_within(file, folder)))
    if len({str(name).casefold() for name in names.values()}) < len(names):  # namesakes in different inputs
        common_folder = Path(os.path.commonpath([os.path.normpath(file) for file in names]))
        names = {file: Path(name_within(file, common_folder)) for file in names}
    stem_counts = Counter(_stem_key(name) for name in names.values())
    samples = []
    for file, name in names.items():
        mask_name = name.with_suffix("") if stem_counts[_stem_key(name)] == 1 else name
        samples.append(Sample(mask_name.as_posix(), file))
    return samples


def _without_masks(files: list[Path], folder: Path, report: ReportFiles) -> list[Path]:
    masks = masks_among(files, folder)
    with suppress(DataError):  # several kinds of mask
        masks = set(match_masks([file for file in files if file not in masks], sorted(masks), folder).values())
    report("file(s) are the masks of others, and are left out", [str(file) for file in files if file in masks])
    return [file for file in files if file not in masks]


def _stem_key(name: Path) -> str:
    return str(name.with_suffix("")).casefold()


class Unlabelled(SampleDataset[Sample]):
    """Images without masks. An item is an image at the model's scale, and its index."""

    def __init__(self, samples: Sequence[Sample], files: PairReader) -> None:
        super().__init__(samples)
        self.files = files

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return torch.tensor(self.files.image(self.samples[index].image)), index

    def classes(self, model: nn.Module, batch: Sequence[Tensor], settings: SegmentSettings) -> np.ndarray:
        """Return the classes of a batch's one image, at the size of its file, with 255 where that has no data."""
        images, indices = batch
        path = self.samples[int(indices)].image
        classes = windows.classes_of(model, images[0], settings).cpu().numpy()
        return predicted_masks.with_no_data(windows.resize_classes(classes, self.files.size(path)), path, settings)
