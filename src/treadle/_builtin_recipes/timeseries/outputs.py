"""The file that `treadle predict` writes for `timeseries`: a CSV with a row for each subject."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from treadle.recipes import PredictionWriter
from treadle.recipes.outputs import csv_lines, file_or_folder, files_of

if TYPE_CHECKING:
    from .recipe import Timeseries


class SubjectWriter(PredictionWriter["Timeseries"]):
    """Writes each subject's likeliest class and all its probabilities, or else its predicted numbers."""

    def __init__(self, recipe: "Timeseries", out: Path) -> None:
        super().__init__(recipe, out)
        self.destination, self._table = file_or_folder(out, [".csv"])
        self.files = [self._table]

    def read(self, inputs: Sequence[str], staged: Path) -> None:
        super().read(inputs, staged)
        self._inputs = inputs

    def sources(self) -> Iterator[object]:
        yield from files_of(self._inputs)
        yield self.dataset.fingerprint

    def rows(self, part: range, answers: Tensor) -> dict[str, bytes]:
        classes = self.recipe.facts["classes"]
        rows: list[Sequence[object]] = []
        if part.start == 0:
            rows.append(self._header())
        for index, prediction in zip(part, answers, strict=True):
            row = [self.dataset.observations.subjects[index]]
            if classes:
                row.append(classes[int(prediction.argmax())])
            row += [float(f"{value:.7g}") for value in prediction.tolist()]
            rows.append(row)
        return {self._table: csv_lines(rows)}

    def summary(self) -> str:
        return f"{len(self.dataset):,} prediction(s) in {self.destination.folder / self._table}"

    def _header(self) -> list[str]:
        facts = self.recipe.facts
        if facts["classes"]:
            return ["predicted_for", "predicted", *(f"p_{name}" for name in facts["classes"])]
        return ["predicted_for", *facts["label"]]
