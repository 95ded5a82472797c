"""The files that `treadle predict` writes for `handpose`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from treadle._recipes.core.destinations import folder_only
from treadle._recipes.core.previews import spread
from treadle._recipes.core.writer import PredictionWriter
from treadle._recipes.handpose import pictures
from treadle._recipes.handpose.network import joints_of
from treadle._run.files import write_file
from treadle._run.text import csv_lines
from treadle._vision.sheet import contact_sheet, encoded, tail

if TYPE_CHECKING:
    from treadle._recipes.handpose.recipe import Handpose

_TEXT, _TABLE, _SHEET = "predicted.txt", "predicted.csv", "predicted.jpg"
_IN_A_SHEET = 24


class JointWriter(PredictionWriter["Handpose"]):
    def __init__(self, recipe: "Handpose", out: Path) -> None:
        super().__init__(recipe, out)
        self.destination = folder_only(out)
        self.files = [_TEXT, _TABLE, _SHEET]

    def read(self, inputs: Sequence[str], staged: Path) -> None:
        super().read(inputs, staged)
        self.forward = joints_of

    def rows(self, part: range, answers: Tensor) -> dict[str, bytes]:
        joints = answers.double().round(decimals=3)
        lines = (" ".join(map(str, hand.flatten().tolist())) + "\n" for hand in joints[..., :3])
        header = ["predicted_for", *(f"{name}_{axis}" for name in self.recipe.facts["joints"] for axis in "uvdxyz")]
        rows = [
            [self.dataset.sample_name(place), *hand.flatten().tolist()]
            for place, hand in zip(part, joints[..., :6], strict=True)
        ]
        return {_TEXT: "".join(lines).encode(), _TABLE: csv_lines([header, *rows] if part.start == 0 else rows)}

    def pictured(self) -> list[int]:
        return spread(len(self.dataset), _IN_A_SHEET)

    def finish(self, staged: Path, answers: Tensor) -> None:
        frames = [self.dataset.samples[place] for place in self.pictured()]
        cells = self.recipe.posed(self.recipe.dataset(frames, augment=False), answers[..., 6:])
        captions = [tail(frame.name, 26) for frame in frames]
        write_file(
            staged / _SHEET, encoded(contact_sheet(cells, captions, side=pictures.SIDE, key=self.recipe.colours()))
        )

    def summary(self) -> str:
        folder = self.destination.folder
        return f"{len(self.dataset):,} prediction(s) in {folder / _TEXT} and .csv, with pictures in {folder / _SHEET}"
