"""The files that `treadle predict` writes for `timeseries`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from treadle._recipes.core.destinations import file_or_folder
from treadle._recipes.core.writer import PredictionWriter, files_of
from treadle._run.text import csv_lines

if TYPE_CHECKING:
    from treadle._recipes.timeseries.recipe import Timeseries


class SubjectWriter(PredictionWriter["Timeseries"]):
    def __init__(self, recipe: "Timeseries", out: Path) -> None:
        super().__init__(recipe, out)
        self.destination, self._table = file_or_folder(out, [".csv"])
        self.files = [self._table]

    def read(self, inputs: Sequence[str], staged: Path) -> None:
        super().read(inputs, staged)
        self._inputs = inputs

    def sources(self) -> Iterator[Any]:
        yield from files_of(self._inputs)
        yield self.dataset.fingerprint

    def rows(self, part: range, answers: Tensor) -> dict[str, bytes]:
        classes = self.recipe.facts["classes"]
        columns = ["predicted", *(f"p_{name}" for name in classes)] if classes else self.recipe.facts["label"]
        rows: list[list[Any]] = [["predicted_for", *columns]] if part.start == 0 else []
        for place, answer in zip(part, answers, strict=True):
            label = [classes[int(answer.argmax())]] if classes else []
            numbers = [float(f"{number:.7g}") for number in answer.tolist()]
            rows.append([self.dataset.observations.subjects[place], *label, *numbers])
        return {self._table: csv_lines(rows)}

    def summary(self) -> str:
        return f"{len(self.dataset):,} prediction(s) in {self.destination.folder / self._table}"
