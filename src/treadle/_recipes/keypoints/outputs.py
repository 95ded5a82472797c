"""The files that `treadle predict` writes for `keypoints`."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from treadle._recipes.core.destinations import file_or_folder
from treadle._recipes.core.previews import spread
from treadle._recipes.core.writer import PredictionWriter, sheet_name
from treadle._recipes.keypoints import pictures, prediction
from treadle._run.files import write_file
from treadle._run.text import csv_lines
from treadle._vision.sheet import contact_sheet, encoded, tail

if TYPE_CHECKING:
    from treadle._recipes.keypoints.recipe import Keypoints

_IN_A_SHEET = 24


class KeypointWriter(PredictionWriter["Keypoints"]):
    def __init__(self, recipe: "Keypoints", out: Path) -> None:
        super().__init__(recipe, out)
        suffixes = [".csv", ".json"] if recipe.facts["format"] == "deeplabcut" else [".json", ".csv"]
        self.destination, self._table = file_or_folder(out, suffixes)
        self._is_csv = self._table.lower().endswith(".csv")
        self._sheet = sheet_name(self._table)
        self._frames = f"{Path(self._table).stem}-frames.csv"
        self.files = [self._table, self._sheet, *([self._frames] if self._is_csv else [])]

    def rows(self, part: range, answers: Tensor) -> dict[str, bytes]:
        found = answers.double().numpy().round(4)
        return self._deeplabcut_rows(part, found) if self._is_csv else self._coco_rows(part, found)

    def pictured(self) -> list[int]:
        return spread(len(self.dataset), _IN_A_SHEET)

    def finish(self, staged: Path, answers: Tensor) -> None:
        cells = [
            pictures.predicted(self.dataset[place], points, self.recipe.facts)
            for place, points in zip(self.pictured(), answers.double().numpy(), strict=True)
        ]
        captions = [tail(self.dataset.sample_name(place), 26) for place in self.pictured()]
        write_file(staged / self._sheet, encoded(contact_sheet(cells, captions, side=256, key=self.recipe.colours())))

    def summary(self) -> str:
        folder = self.destination.folder
        names = f", each frame's file in {folder / self._frames}" if self._is_csv else ""
        count = len(self.dataset)
        return f"{count:,} prediction(s) in {folder / self._table}{names}, with pictures in {folder / self._sheet}"

    def _deeplabcut_rows(self, part: range, found: np.ndarray) -> dict[str, bytes]:
        table = csv_lines(prediction.deeplabcut_rows(part, found))
        frames = csv_lines((place, self.dataset.sample_name(place)) for place in part)
        if part.start == 0:
            table = csv_lines(prediction.deeplabcut_header(self.recipe.facts["joints"])) + table
            frames = csv_lines([("frame", "file")]) + frames
        return {self._table: table, self._frames: frames}

    def _coco_rows(self, part: range, found: np.ndarray) -> dict[str, bytes]:
        entries = [
            prediction.coco_result(self.dataset.samples[place], points, self.recipe.facts["joints"], self._image_ids)
            for place, points in zip(part, found, strict=True)
        ]
        opening = "[\n" if part.start == 0 else ",\n"
        closing = "\n]\n" if part.stop == len(self.dataset) else ""
        return {self._table: (opening + ",\n".join(entries) + closing).encode()}

    @cached_property
    def _image_ids(self) -> dict[Path, int]:
        return prediction.image_ids(self.dataset.samples)
