"""`HeatMapWriter`, which writes the files of `treadle explain` for images."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import ClassVar, TypeVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from treadle._recipes.core.destinations import Destination
from treadle._recipes.core.previews import evenly_spaced_indices
from treadle._recipes.core.writer import staged_rows
from treadle._recipes.image.recipe import ImageRecipe
from treadle._recipes.image.writer import ImageWriter
from treadle._run.text import csv_lines
from treadle._vision.bands import ImageDecoder
from treadle._vision.drawing import as_picture
from treadle._vision.occlusion import HEAT_COLOURS, Region, blank_image, cell_effects, draw_heat_map, grid_shape
from treadle._vision.sheet import contact_sheet, shortened_name

R = TypeVar("R", bound=ImageRecipe)

_PICTURES = "heat-maps"
_TABLE = "heat-maps.csv"
_CELLS = "heat-map-cells.csv"
_SHEET = "heat-maps.jpg"

_DEFAULT_GRID = 7
_MIN_PICTURE_SIDE = 256
_MAX_PICTURE_SIDE = 1600
_MAX_STEM_CHARACTERS = 48
_NUM_IN_SHEET = 18
_SHEET_SIDE = 224


class HeatMapWriter(ImageWriter[R]):
    """Draws over each image which of its parts raise a score. A subclass says what the score is.

    An item of the data set must begin with its image, and the recipe's `prediction_forward` must need nothing else.

    Args:
        recipe: the run's recipe.
        out: the folder to write to.
        grid: about how many cells go along an image's side, or `None` for the default.
    """

    MAX_BATCHES_PER_PART = 1  # each image takes about a hundred forward passes
    COLUMNS: ClassVar[Sequence[str]]
    """The headings of what `describe` returns."""
    FAINT_TOTAL: ClassVar[float]
    """A change of the score that is too small to be drawn in full colours, if the whole image shares it."""

    def __init__(self, recipe: R, out: Path, grid: int | None) -> None:
        super().__init__(recipe, out)
        self.destination = Destination(out, _PICTURES)
        self.files = [_TABLE, _CELLS, _SHEET]
        self.claim_folder(_PICTURES)
        self._grid = grid or _DEFAULT_GRID

    # Hooks

    @abstractmethod
    def scores(self, predictions: Tensor, original: Tensor) -> Tensor:
        """Return the scores that may be explained, (copies, scores), for some altered copies of an image.

        Args:
            predictions: those for the copies.
            original: that for the image itself.
        """

    def explained_score(self, original: Tensor) -> int:
        """Return which of the scores an image's heat map shows.

        Args:
            original: the prediction for the image. For an ensemble it is the members' mean, as the effects are.
        """
        return 0

    @abstractmethod
    def describe(self, original: Tensor, blank: Tensor) -> Sequence[object]:
        """Return an image's cells in the table, under `COLUMNS`.

        Args:
            original: the prediction for the image.
            blank: that for an image of its median colour.
        """

    def caption(self, cells: Sequence[str]) -> str:
        """Return the caption of an image's heat map in the contact sheet.

        Args:
            cells: what `describe` gave for the image, as text.
        """
        return ""

    def seen_region(self, picture: np.ndarray) -> Region:
        """Return the left, top, right and bottom of what the model sees, as shares of the width and the height.

        Args:
            picture: the whole image. Only its shape is used.
        """
        return 0, 0, 1, 1

    # `PredictionWriter`

    def read(self, inputs: Sequence[str], staged: Path) -> None:
        super().read(inputs, staged)
        self._predict = self.forward
        self.forward = self._explain_batch
        self._staged = staged
        self.files += map(self._picture_file, range(len(self.dataset)))

    def sources(self) -> Iterator[object]:
        yield self._grid
        yield from super().sources()

    def rows(self, part: range, predictions: Sequence[Tensor]) -> dict[str, bytes]:
        table: list[Sequence[object]] = []
        cells: list[Sequence[object]] = []
        if part.start == 0:
            table.append(["file", *self.COLUMNS, "heat_map"])
            cells.append(["file", "left", "top", "right", "bottom", "effect"])
        for index, all_effects, original, blank in zip(part, *predictions, strict=True):
            name = self.dataset.sample_name(index)
            effects = all_effects[..., self.explained_score(original)].numpy()
            picture = self._picture(index)
            region = self.seen_region(picture)
            heat_map = Image.fromarray(draw_heat_map(picture, effects, region, self.FAINT_TOTAL))
            self.write(self._staged / self._picture_file(index), heat_map, durable=True)
            table.append([name, *self.describe(original, blank), self._picture_file(index)])
            cells += [[name, *cell] for cell in _cell_rows(effects, region)]
        return {_TABLE: csv_lines(table), _CELLS: csv_lines(cells)}

    def finish(self, staged: Path, predictions: None) -> None:
        drawn = evenly_spaced_indices(len(self.dataset), _NUM_IN_SHEET)
        pictures = []
        captions = []
        for index, (_, *cells, _) in enumerate(staged_rows(staged / _TABLE)):
            if index in drawn:
                with Image.open(staged / self._picture_file(index), formats=["JPEG"]) as heat_map:
                    pair = (self._picture(index), np.asarray(heat_map))
                pictures += [as_picture(picture, _SHEET_SIDE) for picture in pair]
                captions += [shortened_name(self.dataset.sample_name(index), 28), self.caption(cells)]
        sheet = contact_sheet(pictures, captions, side=_SHEET_SIDE, columns=min(len(pictures), 6), key=HEAT_COLOURS)
        self.write(staged / _SHEET, sheet)
        super().finish(staged, predictions)

    def summary(self) -> str:
        folder = self.destination.folder
        return f"{len(self.dataset):,} heat map(s) in {folder / _PICTURES}, with a contact sheet in {folder / _SHEET}"

    def _explain_batch(self, model: nn.Module, batch: Sequence[Tensor]) -> tuple[Tensor, ...]:
        results = [self._explain_image(model, image) for image in batch[0]]
        return tuple(torch.stack(field) for field in zip(*results, strict=True))

    def _explain_image(self, model: nn.Module, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the cells' effects, the prediction for the image, and that for a blank one."""
        original, blank = self._predict(model, [torch.stack([image, blank_image(image)])])

        def scores(images: Tensor) -> Tensor:
            return self.scores(self._predict(model, [images]), original)

        settings = self.recipe.settings
        shape = grid_shape(image.shape[0], image.shape[1], self._grid)
        effects = cell_effects(image, scores, shape, settings.micro_batch or settings.batch_size)
        return effects.float(), original, blank

    def _picture(self, index: int) -> np.ndarray:
        """Return the whole image in its own proportions, at its own size unless that is tiny or huge."""
        image = self.dataset.samples[index].image
        if isinstance(image, Path):
            image = ImageDecoder.for_photos(self.recipe.facts, _MAX_PICTURE_SIDE)(image)
        return as_picture(image, int(np.clip(max(image.shape[:2]), _MIN_PICTURE_SIDE, _MAX_PICTURE_SIDE)))

    def _picture_file(self, index: int) -> str:
        """Return a name that begins with the image's row in the table, since images in two folders may share theirs."""
        number = str(index + 1).zfill(len(str(len(self.dataset))))
        return f"{_PICTURES}/{number}-{Path(self.dataset.sample_name(index)).stem[:_MAX_STEM_CHARACTERS]}.jpg"


def _cell_rows(effects: np.ndarray, region: Region) -> Iterator[list[float]]:
    """Yield each cell's left, top, right and bottom, as shares of the whole image, and its effect."""
    left, top, right, bottom = region
    num_rows, num_columns = effects.shape
    xs = np.linspace(left, right, num_columns + 1).round(4).tolist()
    ys = np.linspace(top, bottom, num_rows + 1).round(4).tolist()
    for row, column in product(range(num_rows), range(num_columns)):
        yield [xs[column], ys[row], xs[column + 1], ys[row + 1], float(f"{effects[row, column]:.4g}")]
