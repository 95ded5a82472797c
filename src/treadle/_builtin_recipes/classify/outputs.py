"""The files that `treadle predict` writes for `classify`: a CSV of class probabilities, and a contact sheet."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from treadle.recipes import DecisionRule
from treadle.recipes.outputs import csv_lines, evenly_spaced_indices
from treadle.vision import ImageWriter
from treadle.vision.drawing import contact_sheet

if TYPE_CHECKING:
    from .recipe import Classify

NO_LABEL = "(no label)"
_NUM_PRINTED = 10
_NUM_IN_SHEET = 48


class LabelWriter(ImageWriter["Classify"]):
    """Writes each image's predicted class or labels, and all its probabilities, and prints the first few."""

    def __init__(self, recipe: "Classify", out: Path) -> None:
        super().__init__(recipe, out, [".csv"])
        self.files.append(self.sheet_file)

    def sources(self) -> Iterator[object]:
        yield from super().sources()
        yield self.recipe.calibration

    def rows(self, part: range, predictions: Tensor) -> dict[str, bytes]:
        """Return the CSV lines of the samples in `part`. `predictions` are their probabilities, (samples, classes)."""
        rule = self.recipe.decision_rule()
        rows: list[list[object]] = []
        if part.start == 0:
            rows.append(["file", "label", *(f"p_{name}" for name in rule.task.classes)])
        for index, label, probabilities in zip(part, rule.names(predictions), predictions, strict=True):
            rounded = [round(probability, 6) for probability in probabilities.tolist()]
            rows.append([self.dataset.sample_name(index), label, *rounded])
        return {self.main_file: csv_lines(rows)}

    def samples_to_draw(self) -> list[int]:
        return sorted({*self._printed_indices(), *self._sheet_indices()})

    def finish(self, staged: Path, predictions: Tensor) -> None:
        """Write the contact sheet, and print the first few predictions."""
        rule = self.recipe.decision_rule()
        row_of_index = {index: row for row, index in enumerate(self.samples_to_draw())}
        images = [self.dataset.image(index) for index in self._sheet_indices()]
        captions = captions_of(rule, predictions[[row_of_index[index] for index in self._sheet_indices()]])
        self.write(staged / self.sheet_file, contact_sheet(images, captions))

        found = _found(rule, predictions)
        for index in self._printed_indices():
            labels = "; ".join(f"{name}  {probability:.1%}" for name, probability in found[row_of_index[index]].items())
            self.recipe.say(f"{self.dataset.sample_name(index)}  {labels or NO_LABEL}")

    def summary(self) -> str:
        folder = self.destination.folder
        table = folder / self.main_file
        rule = self.recipe.decision_rule()
        place = f"{len(self.dataset):,} prediction(s) in {table}, with pictures in {folder / self.sheet_file}"
        return "\n".join([*([] if rule.is_argmax else [rule.description]), *rule.caveats, place])

    def _printed_indices(self) -> range:
        return range(min(len(self.dataset), _NUM_PRINTED))

    def _sheet_indices(self) -> list[int]:
        return evenly_spaced_indices(len(self.dataset), _NUM_IN_SHEET)


def captions_of(rule: DecisionRule, probabilities: Tensor, truths: Sequence[str] | None = None) -> list[str]:
    """Return a caption such as `93% cat` for each image. With `truths`, a wrong one ends in `, but is dog`."""
    captions = []
    for index, found in enumerate(_found(rule, probabilities)):
        caption = "; ".join(f"{probability:.0%} {name}" for name, probability in found.items()) or NO_LABEL
        if truths and truths[index] != "; ".join(found):
            caption += f", but is {truths[index] or NO_LABEL}"
        captions.append(caption)
    return captions


def _found(rule: DecisionRule, probabilities: Tensor) -> list[dict[str, float]]:
    """Return each image's predicted classes, with their probabilities."""
    classes = rule.task.classes
    rows = zip(rule.labels(probabilities), probabilities.tolist(), strict=True)
    return [{name: row[classes.index(name)] for name in labels} for labels, row in rows]
