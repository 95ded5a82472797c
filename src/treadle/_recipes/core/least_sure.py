"""The files of `treadle predict --least-sure`: every sample's uncertainty, and the samples to label next."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from treadle._recipes.core.destinations import Destination, file_or_folder
from treadle._recipes.core.explainer import explainer_of
from treadle._recipes.core.job import Job
from treadle._recipes.core.recipe import Recipe
from treadle._recipes.core.writer import PredictionWriter, staged_rows
from treadle._recipes.image.recipe import ImageRecipe
from treadle._recipes.image.samples import SampleDataset
from treadle._run.text import csv_lines
from treadle._vision.drawing import as_picture
from treadle._vision.sheet import contact_sheet
from treadle.errors import SettingError

_NAME_IN_FOLDER = "least-sure"
_NUM_IN_SHEET = 48
_SHEET_COLUMNS = 6
_SHEET_SIDE = 288
"""Wide enough for a caption with two classes."""


class LeastSureWriter(PredictionWriter[Recipe]):
    """Streams each sample's uncertainty to a table, and then ranks the samples by that table.

    Args:
        job: the run's recipe, whose `Explainer` says what uncertainty and copies are.
        out: a CSV file, or a folder. Predictions in that folder stay.
        count: how many samples to list.
    """

    def __init__(self, job: Job, out: Path, count: int) -> None:
        super().__init__(job.recipe, out, [".csv"])
        self._job = job
        self._count = count
        self._explainer = explainer_of(job.recipe)
        if not self._explainer.UNCERTAINTY:
            raise SettingError(
                f"A {job.name.lower()} model does not say how sure it is, so there is no --least-sure. "
                "That is for classify, detect, segment, keypoints and timeseries."
            )
        destination, _ = file_or_folder(out, [".csv"])
        if destination.folder == out:
            self.main_file = f"{_NAME_IN_FOLDER}.csv"
            self.destination = Destination(out, self.main_file)
        stem = Path(self.main_file).stem
        self._all_file = f"{stem}-all.csv"
        self._sheet_file = f"{stem}-sheet.jpg"
        self.files = [self.main_file, self._all_file]
        if isinstance(job.recipe, ImageRecipe):
            self.files.append(self._sheet_file)

    def read(self, inputs: Sequence[str], staged: Path) -> None:
        self.inputs = inputs
        self.dataset, _ = self._job.unlabelled(inputs)
        self.forward = self._explainer.uncertainty_forward(self.dataset)

    def sources(self) -> Iterator[object]:
        yield self._count
        if isinstance(self.dataset, SampleDataset):
            for sample in self.dataset.samples:
                yield sample
                yield sample.image
        else:
            yield from super().sources()
            yield getattr(self.dataset, "fingerprint", None)

    def rows(self, part: range, predictions: Any) -> dict[str, bytes]:
        rows: list[Sequence[object]] = [self._header()] if part.start == 0 else []
        for index, prediction in zip(part, predictions, strict=True):
            uncertainty, predicted = self._explainer.uncertainty(prediction)
            rows.append([self._explainer.sample_name(self.dataset, index), float(f"{uncertainty:.6g}"), predicted])
        return {self._all_file: csv_lines(rows)}

    def finish(self, staged: Path, predictions: None) -> None:
        uncertainties = np.fromiter((uncertainty for uncertainty, _ in self._stored_rows(staged)), float)
        ranked = map(int, np.argsort(-uncertainties, kind="stable"))
        chosen = list(islice(self._explainer.without_copies(self.dataset, ranked), self._count))
        predicted = dict.fromkeys(chosen, "")
        for index, (_, text) in enumerate(self._stored_rows(staged)):
            if index in predicted:
                predicted[index] = text

        rows: list[Sequence[object]] = [["rank", *self._header()]]
        for rank, index in enumerate(chosen, 1):
            name = self._explainer.sample_name(self.dataset, index)
            rows.append([rank, name, float(uncertainties[index]), predicted[index]])
        self.write(staged / self.main_file, csv_lines(rows))
        if chosen and isinstance(self.recipe, ImageRecipe):
            drawn = chosen[:_NUM_IN_SHEET]
            images = (self.recipe.open_image(self.dataset.samples[index]) for index in drawn)
            thumbnails = [as_picture(image, _SHEET_SIDE) for image in images]
            captions = [f"{rank}. {predicted[index]}" for rank, index in enumerate(drawn, 1)]
            sheet = contact_sheet(thumbnails, captions, side=_SHEET_SIDE, columns=min(len(drawn), _SHEET_COLUMNS))
            self.write(staged / self._sheet_file, sheet)

        self.recipe.say(f"The uncertainty is {self._explainer.UNCERTAINTY}.")
        if not chosen:
            self.recipe.say("None is listed. They are all copies of samples that the run has labels for.")
        elif len(chosen) < min(self._count, len(self.dataset)):
            self.recipe.say(f"Only {len(chosen):,} are listed. The others are copies, or the run has their labels.")

    def summary(self) -> str:
        folder = self.destination.folder
        text = f"The least sure of {len(self.dataset):,} sample(s) are in {folder / self.main_file}"
        if (folder / self._sheet_file).exists():
            text += f", with pictures in {folder / self._sheet_file}"
        return text

    def _header(self) -> list[str]:
        return [self._explainer.SAMPLE_COLUMN, "uncertainty", "predicted"]

    def _stored_rows(self, staged: Path) -> Iterator[tuple[float, str]]:
        """Yield each sample's uncertainty and prediction. One that is no number counts as the least sure."""
        for _, uncertainty, predicted in staged_rows(staged / self._all_file):
            yield float(uncertainty or math.inf), predicted
