"""The files that `treadle predict` writes for `keypoints`: COCO results or a DeepLabCut table, and pictures."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from treadle.recipes.outputs import csv_lines, evenly_spaced_indices, to_json
from treadle.vision import ImageWriter
from treadle.vision.drawing import contact_sheet, shortened_name

from . import pictures
from .coco_ap import result_entry
from .figure import Figure

if TYPE_CHECKING:
    from .recipe import Keypoints

_NUM_PICTURED = 24


class KeypointWriter(ImageWriter["Keypoints"]):
    """Writes the format that the suffix of `out` names. By default that is DeepLabCut's if the labels were."""

    def __init__(self, recipe: "Keypoints", out: Path) -> None:
        suffixes = [".csv", ".json"] if recipe.facts["format"] == "deeplabcut" else [".json", ".csv"]
        super().__init__(recipe, out, suffixes)
        self._is_csv = self.main_file.lower().endswith(".csv")
        self._frames_file = f"{Path(self.main_file).stem}-frames.csv"
        self.files.append(self.sheet_file)
        if self._is_csv:
            self.files.append(self._frames_file)

    def rows(self, part: range, predictions: Tensor) -> dict[str, bytes]:
        poses = predictions.double().numpy().round(4)  # (figures, joints, 3): x, y and the peak
        return self._deeplabcut_rows(part, poses) if self._is_csv else self._coco_rows(part, poses)

    def samples_to_draw(self) -> list[int]:
        return evenly_spaced_indices(len(self.dataset), _NUM_PICTURED)

    def finish(self, staged: Path, predictions: Tensor) -> None:
        cells = []
        captions = []
        for index, points in zip(self.samples_to_draw(), predictions.double().numpy(), strict=True):
            cells.append(pictures.draw_prediction(self.dataset[index], points, self.recipe.facts))
            captions.append(shortened_name(self.dataset.sample_name(index), 26))
        sheet = contact_sheet(cells, captions, side=256, key=self.recipe.legend_colours())
        self.write(staged / self.sheet_file, sheet)

    def summary(self) -> str:
        folder = self.destination.folder
        text = f"{len(self.dataset):,} prediction(s) in {folder / self.main_file}"
        if self._is_csv:
            text += f", each frame's file in {folder / self._frames_file}"
        return f"{text}, with pictures in {folder / self.sheet_file}"

    def _deeplabcut_rows(self, part: range, predictions: np.ndarray) -> dict[str, bytes]:
        """Each row starts with its frame's number: the tools that read DeepLabCut's results take nothing else there."""
        likelihoods = predictions[..., 2:].clip(0, 1)
        poses = np.concatenate([predictions[..., :2], likelihoods], 2)
        results = csv_lines([index, *pose.ravel().tolist()] for index, pose in zip(part, poses, strict=True))
        frames = csv_lines((index, self.dataset.sample_name(index)) for index in part)
        if part.start == 0:
            results = csv_lines(deeplabcut_header(self.recipe.facts["joints"])) + results
            frames = csv_lines([("frame", "file")]) + frames
        return {self.main_file: results, self._frames_file: frames}

    def _coco_rows(self, part: range, predictions: np.ndarray) -> dict[str, bytes]:
        """Return this part of one JSON list, with a line for each figure."""
        lines = [
            self._coco_line(self.dataset.samples[index], points)
            for index, points in zip(part, predictions, strict=True)
        ]
        opening = "[\n" if part.start == 0 else ",\n"
        closing = "\n]\n" if part.stop == len(self.dataset) else ""
        return {self.main_file: (opening + ",\n".join(lines) + closing).encode()}

    def _coco_line(self, figure: Figure, points: np.ndarray) -> str:
        image_id = self._default_image_ids[figure.image] if figure.image_id is None else figure.image_id
        result = result_entry(image_id, figure.in_file_order(points, self.recipe.facts["joints"]), figure.score)
        return to_json(result | {"category_id": figure.category_id, "file_name": figure.name})

    @cached_property
    def _default_image_ids(self) -> dict[Path, int]:
        """The images' names if all are distinct numbers, as COCO's are, and otherwise their positions from 1."""
        images = list(dict.fromkeys(figure.image for figure in self.dataset.samples))
        numbers = [int(image.stem) for image in images if image.stem.isdecimal()]
        if len(set(numbers)) == len(images):
            return dict(zip(images, numbers, strict=True))
        return {image: position for position, image in enumerate(images, 1)}


def deeplabcut_header(joints: Sequence[str]) -> list[list[str]]:
    return [
        ["scorer", *["treadle"] * 3 * len(joints)],
        ["bodyparts", *(name for name in joints for _ in range(3))],
        ["coords", *["x", "y", "likelihood"] * len(joints)],
    ]
