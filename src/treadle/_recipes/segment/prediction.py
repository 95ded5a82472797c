"""Masks for new images. Each is written as soon as it is made, by the process that made it."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from treadle._recipes.destinations import require_folder
from treadle._recipes.samples import Report, Sample, Samples, images_to_predict
from treadle._recipes.segment import windows
from treadle._recipes.segment.dataset import Files
from treadle._recipes.segment.masks import Legend
from treadle._recipes.segment.pairing import masks_among, paired
from treadle._recipes.segment.settings import SegmentSettings
from treadle._run.files import write_file, writing
from treadle._vision import drawing
from treadle._vision.files import PREDICTED, name_within
from treadle._vision.sheet import Colour, save_picture
from treadle.errors import DataError, SettingError

_OVERLAY_SIDE = 1600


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


def claim(out: Path) -> None:
    """Refuse to write among masks that somebody drew."""
    require_folder(out)
    for folder in (out / "masks", out / "overlays"):
        if any(folder.glob("*")) and not (folder / PREDICTED).exists():
            raise SettingError(f"{folder} holds files that Treadle did not predict. Name another --out.")
    for folder in (out / "masks", out / "overlays"):
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            (folder / PREDICTED).touch()


class Unlabelled(Samples[Sample]):
    def __init__(self, samples: Sequence[Sample], files: Files) -> None:
        super().__init__(samples)
        self.files = files

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return torch.tensor(self.files.image(self.samples[index].image)), index

    def classes(self, model: nn.Module, batch: Sequence[Tensor], settings: SegmentSettings) -> np.ndarray:
        """Of a batch's one image, at the size of its file."""
        classes = windows.classes_of(model, batch[0][0], settings).cpu().numpy()
        return windows.at_size(classes, self.files.size(self.samples[int(batch[1])].image))


class Writer:
    """The `forward` of a prediction. It gives each class's share of the image."""

    def __init__(
        self,
        images: Unlabelled,
        facts: Mapping[str, Any],
        colours: Sequence[Colour],
        settings: SegmentSettings,
        out: Path,
    ) -> None:
        self._images, self._facts, self._colours, self._settings, self._out = images, facts, colours, settings, out

    def __call__(self, model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
        image, sample, count = batch[0][0], self._images.samples[int(batch[1])], len(self._colours)
        classes = self._images.classes(model, batch, self._settings)
        suffix = ".tif" if self._facts["suffix"] == ".tif" else ".png"  # a stored one could be a path
        path = self._out / "masks" / f"{sample.name}{suffix}"
        write_file(path, Legend.stored(self._facts).encoded(classes, count, path.suffix, sample.image))
        picture = drawing.fitted(image.cpu().numpy(), min(max(image.shape[:2]), _OVERLAY_SIDE))
        overlay = Image.fromarray(drawing.overlay(picture, classes, self._colours))
        save_picture(overlay, self._out / "overlays" / f"{sample.name}.jpg")
        return torch.tensor(Image.fromarray(classes).histogram()[:count], dtype=torch.float64)[None] / classes.size
