"""The files that `treadle predict` writes for `segment`: masks, overlays, and a table of the classes' shares."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from PIL import Image
from torch import Tensor, nn

from treadle.recipes.outputs import csv_lines
from treadle.vision import ImageWriter, drawing

from . import pictures, predicted_masks

if TYPE_CHECKING:
    from .recipe import Segment

_MASKS = "masks"
_OVERLAYS = "overlays"
_SHARES = "shares.csv"
_OVERLAY_SIDE = 1600


class MaskWriter(ImageWriter["Segment"]):
    """A mask is written by the process that predicted it. Only the classes' shares go on to `rows`."""

    MAX_BATCHES_PER_PART = 16  # each is one image, which may be a tile that takes minutes

    def __init__(self, recipe: "Segment", out: Path) -> None:
        super().__init__(recipe, out)
        self.files = [_SHARES]
        self.claim_folder(_MASKS)
        self.claim_folder(_OVERLAYS)
        # The stored suffix is not used as it is: in an edited run it could be a path.
        self._suffix = ".tif" if recipe.facts["suffix"] == ".tif" else ".png"

    def read(self, inputs: Sequence[str], staged: Path) -> None:
        self.dataset = self.recipe.unlabelled(list(map(Path, inputs)))
        self.forward = self._write_mask
        self._staged = staged
        image_files = [name for sample in self.dataset.samples for name in self._files_of(sample.name)]
        self.files += image_files

    def rows(self, part: range, predictions: Tensor) -> dict[str, bytes]:
        shares = predictions.round(decimals=6).tolist()
        rows = [(str(self.dataset.samples[index].image), *row) for index, row in zip(part, shares, strict=True)]
        if part.start == 0:
            rows.insert(0, ("file", *self.recipe.facts["classes"]))
        return {_SHARES: csv_lines(rows)}

    def summary(self) -> str:
        folder = self.destination.folder
        return f"{len(self.dataset):,} mask(s) in {folder / _MASKS}, with pictures in {folder / _OVERLAYS}"

    def _files_of(self, name: str) -> tuple[str, str]:
        """Return the paths of a sample's mask and overlay within the output folder."""
        return f"{_MASKS}/{name}{self._suffix}", f"{_OVERLAYS}/{name}.jpg"

    def _write_mask(self, model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
        """Write one image's mask and overlay, and return each class's share of the pixels that have data."""
        images, index = batch
        image = images[0]
        sample = self.dataset.samples[int(index)]
        colours = list(self.recipe.legend_colours().values())
        mask_name, overlay_name = self._files_of(sample.name)
        classes = self.dataset.classes(model, batch, self.recipe.settings)
        mask = predicted_masks.encode_mask(classes, self.recipe.facts, self._suffix, sample.image)
        self.write(self._staged / mask_name, mask, durable=True)
        picture = drawing.as_picture(image.cpu().numpy(), min(max(image.shape[:2]), _OVERLAY_SIDE))
        overlay = Image.fromarray(pictures.overlay(picture, classes, colours))
        self.write(self._staged / overlay_name, overlay, durable=True)
        return torch.from_numpy(predicted_masks.class_shares(classes, len(colours)))[None]
