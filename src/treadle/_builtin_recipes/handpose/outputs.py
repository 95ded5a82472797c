"""The files that `treadle predict` writes for `handpose`: the joints as text and as a table, and pictures."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from treadle.recipes.outputs import csv_lines, evenly_spaced_indices
from treadle.vision import ImageWriter
from treadle.vision.drawing import contact_sheet, shortened_name

from . import pictures
from .objective import IN_CROP, UVD, UVD_AND_XYZ, predict_joints

if TYPE_CHECKING:
    from .recipe import Handpose

_TEXT = "predicted.txt"
_TABLE = "predicted.csv"
_SHEET = "predicted.jpg"
_NUM_PICTURED = 24


class JointWriter(ImageWriter["Handpose"]):
    """Writes a line for each frame: u, v and d in the text file, and also x, y and z in the table."""

    def __init__(self, recipe: "Handpose", out: Path) -> None:
        super().__init__(recipe, out)
        self.files = [_TEXT, _TABLE, _SHEET]

    def read(self, inputs: Sequence[str], staged: Path) -> None:
        super().read(inputs, staged)
        self.forward = predict_joints

    def rows(self, part: range, predictions: Tensor) -> dict[str, bytes]:
        hands = predictions.double().round(decimals=3)
        lines = []
        rows = []
        if part.start == 0:
            columns = [f"{name}_{axis}" for name in self.recipe.facts["joints"] for axis in "uvdxyz"]
            rows.append(["predicted_for", *columns])
        for index, hand in zip(part, hands, strict=True):
            lines.append(" ".join(map(str, hand[:, UVD].flatten().tolist())) + "\n")
            rows.append([self.dataset.sample_name(index), *hand[:, UVD_AND_XYZ].flatten().tolist()])
        return {_TEXT: "".join(lines).encode(), _TABLE: csv_lines(rows)}

    def samples_to_draw(self) -> list[int]:
        return evenly_spaced_indices(len(self.dataset), _NUM_PICTURED)

    def finish(self, staged: Path, predictions: Tensor) -> None:
        frames = [self.dataset.samples[index] for index in self.samples_to_draw()]
        crops = self.recipe.make_dataset(frames, augment=False)
        cells = pictures.draw_predictions(crops, predictions[..., IN_CROP], self.recipe.facts["joints"])
        captions = [shortened_name(frame.name, 26) for frame in frames]
        sheet = contact_sheet(cells, captions, side=pictures.CELL_SIDE, key=self.recipe.legend_colours())
        self.write(staged / _SHEET, sheet)

    def summary(self) -> str:
        folder = self.destination.folder
        return f"{len(self.dataset):,} prediction(s) in {folder / _TEXT} and .csv, with pictures in {folder / _SHEET}"
