"""The files that `treadle predict` writes for `segment`: masks, overlays, shares, and on a map areas and polygons."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from treadle.recipes.outputs import csv_lines
from treadle.vision import ImageWriter, drawing
from treadle.vision.decoding import map_catching_data_errors
from treadle.vision.maps import PixelAreas, Place, has_geo, may_have_place, read_place, traced_geojson

from . import map_outputs, pictures, predicted_masks

if TYPE_CHECKING:
    from .recipe import Segment

_MASKS = "masks"
_OVERLAYS = "overlays"
_SHARES = "shares.csv"
_POLYGONS = "polygons"
_AREAS = "areas.csv"
_OVERLAY_SIDE = 1600


class MaskWriter(ImageWriter["Segment"]):
    """A mask is written by the process that predicted it. Only the classes' sizes go on to `rows`."""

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
        self._places = self._find_places()
        if self._places:
            self.files.append(_AREAS)
            self.files += [self._aux_file_of(name) for name in self._places]
        if self._places and self.recipe.settings.trace:
            self.claim_folder(_POLYGONS)
            self.files += [self._polygon_file_of(name) for name in self._places]

    def rows(self, part: range, predictions: Tensor) -> dict[str, bytes]:
        shares = predictions[:, 0].round(decimals=6).tolist()
        rows = [(str(self.dataset.samples[index].image), *row) for index, row in zip(part, shares, strict=True)]
        if part.start == 0:
            rows.insert(0, ("file", *self.recipe.facts["classes"]))
        if not self._places:
            return {_SHARES: csv_lines(rows)}
        return {_SHARES: csv_lines(rows), _AREAS: csv_lines(self._area_rows(part, predictions))}

    def summary(self) -> str:
        folder = self.destination.folder
        text = f"{len(self.dataset):,} mask(s) in {folder / _MASKS}, with pictures in {folder / _OVERLAYS}"
        if self._places and self.recipe.settings.trace:
            text += f", polygons in {folder / _POLYGONS}"
        return f"{text} and hectares in {folder / _AREAS}" if self._places else text

    def _find_places(self) -> dict[str, Place]:
        """Return the places of the images that lie on a map in a known coordinate system, by their names."""
        images = [sample.image for sample in self.dataset.samples]
        if not has_geo():
            if any(map(may_have_place, images)):
                self.recipe.say("To get areas and polygons for images on a map: pip install 'treadle[geo]'")
            return {}
        results = map_catching_data_errors(read_place, images)
        errors = [str(result) for result in results if isinstance(result, Exception)]
        self.recipe.report_files("image(s) get no areas or polygons", errors)
        named = zip(self.dataset.samples, results, strict=True)
        return {sample.name: place for sample, place in named if isinstance(place, Place) and place.crs}

    def _area_rows(self, part: range, predictions: Tensor) -> list[tuple[object, ...]]:
        facts = self.recipe.facts
        rows: list[tuple[object, ...]] = [("file", "class", "value", "pixels", "hectares")] if part.start == 0 else []
        for index, (_, pixels, hectares) in zip(part, predictions.tolist(), strict=True):
            sample = self.dataset.samples[index]
            if sample.name in self._places:
                cells = zip(facts["classes"], map_outputs.class_values(facts), pixels, hectares, strict=True)
                rows += [
                    (str(sample.image), name, value, int(count), float(f"{area:.9g}"))
                    for name, value, count, area in cells
                ]
        return rows

    def _aux_file_of(self, name: str) -> str:
        return f"{_MASKS}/{name}{self._suffix}.aux.xml"

    def _polygon_file_of(self, name: str) -> str:
        return f"{_POLYGONS}/{name}.geojson"

    def _files_of(self, name: str) -> tuple[str, str]:
        """Return the paths of a sample's mask and overlay within the output folder."""
        return f"{_MASKS}/{name}{self._suffix}", f"{_OVERLAYS}/{name}.jpg"

    def _write_mask(self, model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
        """Write one image's files. Return each class's share, pixels and hectares, of shape (1, 3, classes)."""
        images, index = batch
        image = images[0]
        sample = self.dataset.samples[int(index)]
        colours = list(self.recipe.legend_colours().values())
        mask_name, overlay_name = self._files_of(sample.name)
        classes = self.dataset.classes(model, batch, self.recipe.settings)
        place = self._places.get(sample.name)
        mask = predicted_masks.encode_mask(classes, self.recipe.facts, self._suffix, sample.image, place)
        self.write(self._staged / mask_name, mask, durable=True)
        picture = drawing.as_picture(image.cpu().numpy(), min(max(image.shape[:2]), _OVERLAY_SIDE))
        overlay = Image.fromarray(pictures.overlay(picture, classes, colours))
        self.write(self._staged / overlay_name, overlay, durable=True)
        pixels = predicted_masks.pixel_counts(classes, len(colours))
        hectares = self._write_map_files(sample.name, classes, place) if place else np.zeros(len(colours))
        return torch.from_numpy(np.stack([pixels / max(pixels.sum(), 1), pixels, hectares]))[None]

    def _write_map_files(self, name: str, classes: np.ndarray, place: Place) -> np.ndarray:
        """Write the file beside a mask and its polygons, and return each class's hectares."""
        facts = self.recipe.facts
        aux_xml = map_outputs.aux_xml(facts, None if self._suffix == ".tif" else place)
        self.write(self._staged / self._aux_file_of(name), aux_xml, durable=True)
        areas = PixelAreas(place)
        if self.recipe.settings.trace:
            properties = map_outputs.polygon_properties(facts, self.recipe.legend_colours())
            with self.open(self._staged / self._polygon_file_of(name)) as file:
                file.writelines(traced_geojson(classes, place, areas, properties))
        return areas.by_class(classes)[: len(facts["classes"])]
