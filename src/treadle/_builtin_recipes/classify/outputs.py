"""The files that `treadle predict` writes for `classify`: a CSV of class probabilities, and a contact sheet."""

from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from treadle.recipes import PredictionWriter
from treadle.recipes.outputs import csv_lines, file_or_folder, sheet_name, write_atomically
from treadle.vision.drawing import contact_sheet, encode_picture, evenly_spaced_indices

if TYPE_CHECKING:
    from .recipe import Classify

_NUM_PRINTED = 10
_NUM_IN_SHEET = 48


class LabelWriter(PredictionWriter["Classify"]):
    """Writes each image's likeliest class and all its probabilities, and prints the first few."""

    def __init__(self, recipe: "Classify", out: Path) -> None:
        super().__init__(recipe, out)
        self.destination, self._table = file_or_folder(out, [".csv"])
        self._sheet = sheet_name(self._table)
        self.files = [self._table, self._sheet]
        self._classes = recipe.facts["classes"]

    def rows(self, part: range, predictions: Tensor) -> dict[str, bytes]:
        """Return the CSV lines of the samples in `part`. `predictions` are their probabilities, (samples, classes)."""
        rows: list[list[object]] = []
        if part.start == 0:
            rows.append(["file", "label", *(f"p_{name}" for name in self._classes)])
        for index, probabilities in zip(part, predictions, strict=True):
            rounded = [round(probability, 6) for probability in probabilities.tolist()]
            rows.append([self.dataset.sample_name(index), self._label(probabilities), *rounded])
        return {self._table: csv_lines(rows)}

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
        write_atomically(staged / self._sheet, encode_picture(contact_sheet(images, captions)))

        for index in self._printed_indices():
            name = self.dataset.sample_name(index)
            probabilities = probabilities_by_index[index]
            self.recipe.say(f"{name}  {self._label(probabilities)}  {probabilities.max():.1%}")

    def summary(self) -> str:
        folder = self.destination.folder
        return f"{len(self.dataset):,} prediction(s) in {folder / self._table}, with pictures in {folder / self._sheet}"

    def _printed_indices(self) -> range:
        return range(min(len(self.dataset), _NUM_PRINTED))

    def _sheet_indices(self) -> list[int]:
        return evenly_spaced_indices(len(self.dataset), _NUM_IN_SHEET)

    def _label(self, probabilities: Tensor) -> str:
        return self._classes[int(probabilities.argmax())]
