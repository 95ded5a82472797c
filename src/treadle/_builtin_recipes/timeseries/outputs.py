"""The file that `treadle predict` writes for `timeseries`: a CSV with a row for each subject."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from treadle.recipes import PredictionWriter
from treadle.recipes.outputs import csv_lines

if TYPE_CHECKING:
    from .recipe import Timeseries


class SubjectWriter(PredictionWriter["Timeseries"]):
    """Writes each subject's predicted class and all its probabilities, or else its predicted numbers."""

    def __init__(self, recipe: "Timeseries", out: Path) -> None:
        super().__init__(recipe, out, [".csv"])

    def sources(self) -> Iterator[object]:
        yield from super().sources()
        yield self.dataset.fingerprint
        yield self.recipe.calibration

    def rows(self, part: range, predictions: Tensor) -> dict[str, bytes]:
        classes = self.recipe.facts["classes"]
        rows: list[Sequence[object]] = []
        if part.start == 0:
            rows.append(self._header())
        names = self.recipe.decision_rule().names(predictions) if classes else []
        for index, prediction in zip(part, predictions, strict=True):
            row = [self.dataset.observations.subjects[index]]
            if classes:
                row.append(names[index - part.start])
            row += [float(f"{value:.7g}") for value in prediction.tolist()]
            rows.append(row)
        return {self.main_file: csv_lines(rows)}

    def summary(self) -> str:
        lines = [f"{len(self.dataset):,} prediction(s) in {self.destination.folder / self.main_file}"]
        if self.recipe.facts["classes"]:
            rule = self.recipe.decision_rule()
            lines = [rule.description, *rule.caveats, *lines]
        return "\n".join(lines)

    def _header(self) -> list[str]:
        facts = self.recipe.facts
        if facts["classes"]:
            return ["predicted_for", "predicted", *(f"p_{name}" for name in facts["classes"])]
        return ["predicted_for", *facts["label"]]
