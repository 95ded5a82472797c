"""The new images to predict masks for."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from treadle._recipes.image.samples import Report, Sample, Samples, images_to_predict
from treadle._recipes.segment import predicted, windows
from treadle._recipes.segment.dataset import Files
from treadle._recipes.segment.pairing import masks_among, paired
from treadle._recipes.segment.settings import SegmentSettings
from treadle._vision.files import name_within
from treadle.errors import DataError


def to_predict(inputs: Sequence[str], report: Report) -> list[Sample]:
    """Each named as its mask will be: by its path within its folder, without the suffix unless two would clash."""
    found: dict[Path, Path] = {}
    for source in inputs:
        folder, files = Path(source) if Path(source).is_dir() else Path(source).parent, images_to_predict(source)
        masks = masks_among(files, folder)
        with suppress(DataError):  # several kinds of mask
            masks = set(paired([file for file in files if file not in masks], sorted(masks), folder).values())
        report("file(s) are the masks of others, and are left out", [str(file) for file in files if file in masks])
        for file in (file for file in files if file not in masks):
            found.setdefault(file.absolute(), Path(name_within(file, folder)))
    if len({str(name).casefold() for name in found.values()}) < len(found):
        shared = Path(os.path.commonpath([os.path.normpath(file) for file in found]))
        found = {file: Path(name_within(file, shared)) for file in found}
    stems = Counter(str(name.with_suffix("")).casefold() for name in found.values())
    return [
        Sample((name.with_suffix("") if stems[str(name.with_suffix("")).casefold()] == 1 else name).as_posix(), file)
        for file, name in found.items()
    ]


class Unlabelled(Samples[Sample]):
    def __init__(self, samples: Sequence[Sample], files: Files) -> None:
        super().__init__(samples)
        self.files = files

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return torch.tensor(self.files.image(self.samples[index].image)), index

    def classes(self, model: nn.Module, batch: Sequence[Tensor], settings: SegmentSettings) -> np.ndarray:
        """Of a batch's one image, at the size of its file, with 255 where that has no data."""
        image = self.samples[int(batch[1])].image
        classes = windows.classes_of(model, batch[0][0], settings).cpu().numpy()
        return predicted.with_no_data(windows.at_size(classes, self.files.size(image)), image, settings)
