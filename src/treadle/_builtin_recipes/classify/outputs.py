"""The files that `treadle predict` writes for `classify`: a CSV of class probabilities, and a contact sheet."""

from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from treadle.recipes.outputs import csv_lines, evenly_spaced_indices
from treadle.vision import ImageWriter
from treadle.vision.drawing import contact_sheet

if TYPE_CHECKING:
    from .recipe import Classify

_NUM_PRINTED = 10
_NUM_IN_SHEET = 48


class LabelWriter(ImageWriter["Classify"]):
    """Writes each image's likeliest class and all its probabilities, and prints the first few."""

    def __init__(self, recipe: "Classify", out: Path) -> None:
        super().__init__(recipe, out, [".csv"])
        self.files.append(self.sheet_file)
        self._classes = recipe.facts["classes"]

    def rows(self, part: range, predictions: Tensor) -> dict[str, bytes]:
        """Return the CSV lines of the samples in `part`. `predictions` are their probabilities, (samples, classes)."""
        rows: list[list[object]] = []
        if part.start == 0:
            rows.append(["file", "label", *(f"p_{name}" for name in self._classes)])
        for index, probabilities in zip(part, predictions, strict=True):
            rounded = [round(probability, 6) for probability in probabilities.tolist()]
            rows.append([self.dataset.sample_name(index), self._label(probabilities), *rounded])
        return {self.main_file: csv_lines(rows)}

    def samples_to_draw(self) -> list[int]:
        return sorted({*self._printed_indices(), *self._sheet_indices()})

    def finish(self, staged: Path, predictions: Tensor) -> None:
        """Write the contact sheet, and print the first few predictions."""
        probabilities_by_index = dict(zip(self.samples_to_draw(), predictions, strict=True))
        images = []
        captions = []
        for index in self._sheet_indices():
            probabilities = probabilities_by_index[index]
            images.append(self.dataset.image(index))
            captions.append(f"{probabilities.max():.0%} {self._label(probabilities)}")
        self.write(staged / self.sheet_file, contact_sheet(images, captions))

        for index in self._printed_indices():
            name = self.dataset.sample_name(index)
            probabilities = probabilities_by_index[index]
            self.recipe.say(f"{name}  {self._label(probabilities)}  {probabilities.max():.1%}")

    def summary(self) -> str:
        folder = self.destination.folder
        table = folder / self.main_file
        return f"{len(self.dataset):,} prediction(s) in {table}, with pictures in {folder / self.sheet_file}"

    def _printed_indices(self) -> range:
        return range(min(len(self.dataset), _NUM_PRINTED))

    def _sheet_indices(self) -> list[int]:
        return evenly_spaced_indices(len(self.dataset), _NUM_IN_SHEET)

    def _label(self, probabilities: Tensor) -> str:
        return self._classes[int(probabilities.argmax())]
