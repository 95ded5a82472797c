"""The files that `treadle predict` writes for `classify`."""

from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from treadle._recipes.core.destinations import file_or_folder
from treadle._recipes.core.previews import spread
from treadle._recipes.core.writer import PredictionWriter, sheet_name
from treadle._run.files import write_file
from treadle._run.text import csv_lines
from treadle._vision.sheet import contact_sheet, encoded

if TYPE_CHECKING:
    from treadle._recipes.classify.recipe import Classify

_PRINTED, _IN_A_SHEET = 10, 48


class LabelWriter(PredictionWriter["Classify"]):
    def __init__(self, recipe: "Classify", out: Path) -> None:
        super().__init__(recipe, out)
        self.destination, self._table = file_or_folder(out, [".csv"])
        self._sheet = sheet_name(self._table)
        self.files = [self._table, self._sheet]
        self._classes = recipe.facts["classes"]

    def rows(self, part: range, answers: Tensor) -> dict[str, bytes]:
        header = ["file", "label", *(f"p_{name}" for name in self._classes)]
        rows = (
            [self.dataset.sample_name(place), self._label(shares), *(round(share, 6) for share in shares.tolist())]
            for place, shares in zip(part, answers, strict=True)
        )
        return {self._table: csv_lines([header] if part.start == 0 else []) + csv_lines(rows)}

    def pictured(self) -> list[int]:
        return sorted({*self._printed(), *spread(len(self.dataset), _IN_A_SHEET)})

    def finish(self, staged: Path, answers: Tensor) -> None:
        shares = dict(zip(self.pictured(), answers, strict=True))
        shown = spread(len(self.dataset), _IN_A_SHEET)
        captions = [f"{shares[place].max():.0%} {self._label(shares[place])}" for place in shown]
        cells = [self.dataset.image(place) for place in shown]
        write_file(staged / self._sheet, encoded(contact_sheet(cells, captions)))
        for place in self._printed():
            self.recipe.say(
                f"{self.dataset.sample_name(place)}  {self._label(shares[place])}  {shares[place].max():.1%}"
            )

    def summary(self) -> str:
        folder = self.destination.folder
        return f"{len(self.dataset):,} prediction(s) in {folder / self._table}, with pictures in {folder / self._sheet}"

    def _printed(self) -> range:
        return range(min(len(self.dataset), _PRINTED))

    def _label(self, shares: Tensor) -> str:
        return self._classes[int(shares.argmax())]
