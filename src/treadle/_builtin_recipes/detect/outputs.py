"""The files that `treadle predict` writes for `detect`: tables of boxes and counts, pictures, and labels to correct."""

import csv
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from treadle.recipes.outputs import csv_lines, evenly_spaced_indices
from treadle.vision import ImageWriter
from treadle.vision.decoding import upright_size
from treadle.vision.drawing import as_picture, contact_sheet, shortened_name

from .pictures import draw_boxes
from .scene import Scene
from .tensors import CLASS, CONFIDENCE
from .writers.export import Detection, Export, Files, PredictedImage
from .writers.json_files import coco_files, label_studio_files, labelme_files
from .writers.text_files import csv_files, yolo_files
from .writers.xml_files import cvat_files, voc_files

if TYPE_CHECKING:
    from .recipe import Detect

_WRITERS: dict[str, Callable[[Export], Files]] = {
    "yolo": yolo_files,
    "coco": coco_files,
    "voc": voc_files,
    "csv": csv_files,
    "labelme": labelme_files,
    "cvat": cvat_files,
    "labelstudio": label_studio_files,
}
_NUM_PICTURED = 12
_PICTURE_SIDE = 480


class DetectionWriter(ImageWriter["Detect"]):
    """The two tables grow part by part. The labels are made from them at the end, so a resume needs nothing else."""

    def __init__(self, recipe: "Detect", out: Path) -> None:
        super().__init__(recipe, out, [".csv"])
        own_format = recipe.facts["format"].replace(" ", "").lower()
        self._format = recipe.settings.write_format or (own_format if own_format in _WRITERS else "coco")
        self._counts_file = f"{Path(self.main_file).stem}-counts.csv"
        self._labels_folder = f"{Path(self.main_file).stem}-{self._format}"
        self.files += [self._counts_file, self.sheet_file]
        self.claim_folder(self._labels_folder)

    def sources(self) -> Iterator[object]:
        yield from super().sources()
        yield self.recipe.confidence_threshold()

    def rows(self, part: range, predictions: Sequence[Tensor]) -> dict[str, bytes]:
        classes = self.recipe.facts["classes"]
        class_ids = self.recipe.facts["class_ids"]
        boxes: list[Sequence[object]] = []
        counts: list[Sequence[object]] = []
        if part.start == 0:
            boxes.append(("file", "class", "class_id", "confidence", "xmin", "ymin", "xmax", "ymax"))
            counts.append(("file", "total", *classes))
        for index, detections in zip(part, map(self._confident, predictions), strict=True):
            file = str(self.dataset.samples[index].image)
            for *bounds, label, confidence in detections.tolist():
                edges = [round(edge, 2) for edge in bounds]
                boxes.append((file, classes[int(label)], class_ids[int(label)], round(confidence, 4), *edges))
            counts.append(
                (file, len(detections), *detections[:, CLASS].long().bincount(minlength=len(classes)).tolist())
            )
        return {self.main_file: csv_lines(boxes), self._counts_file: csv_lines(counts)}

    def samples_to_draw(self) -> list[int]:
        return evenly_spaced_indices(len(self.dataset), _NUM_PICTURED)

    def finish(self, staged: Path, predictions: Sequence[Tensor]) -> None:
        export = Export(partial(self._images, staged), self.recipe.facts, self.destination.folder / self._labels_folder)
        for name, pieces in _WRITERS[self._format](export):
            with self.open(staged / self._labels_folder / name) as file:
                file.writelines(pieces)
        scenes = [self.dataset.samples[index] for index in self.samples_to_draw()]
        cells = [self._picture(scene, detections) for scene, detections in zip(scenes, predictions, strict=True)]
        captions = [shortened_name(scene.name, 50) for scene in scenes]
        sheet = contact_sheet(cells, captions, side=_PICTURE_SIDE, key=self.recipe.legend_colours())
        self.write(staged / self.sheet_file, sheet)
        super().finish(staged, predictions)

    def summary(self) -> str:
        folder = self.destination.folder
        return (
            f"Boxes with a confidence of {self.recipe.confidence_threshold():.2f} or more for {len(self.dataset):,} "
            f"image(s) in {folder / self.main_file}, with counts in {folder / self._counts_file}, pictures in "
            f"{folder / self.sheet_file} and labels to correct in {folder / self._labels_folder}"
        )

    def _confident(self, detections: Tensor) -> Tensor:
        return detections[detections[:, CONFIDENCE] >= self.recipe.confidence_threshold()]

    def _picture(self, scene: Scene, detections: Tensor) -> np.ndarray:
        picture = as_picture(self.recipe.open_image(scene), _PICTURE_SIDE)
        shown = self._confident(detections).clone()
        shown[:, :4] *= _PICTURE_SIDE / max(upright_size(scene.image))
        return draw_boxes(picture, shown, self.recipe.facts)

    def _images(self, staged: Path) -> Iterator[PredictedImage]:
        """Yield each image with its rows of the main table. The table of counts says how many those are."""
        scenes = self.dataset.samples
        classes = dict(zip(self.recipe.facts["class_ids"], self.recipe.facts["classes"], strict=True))
        names = _names_within_common_folder(scenes)
        boxes = _rows_of(staged / self.main_file)
        counts = _rows_of(staged / self._counts_file)
        for scene, name, stem, image_id, count in zip(scenes, names, _stems(names), _ids(scenes), counts, strict=True):
            detections = [
                Detection(
                    classes[int(number)], int(number), float(confidence), (float(x0), float(y0), float(x1), float(y1))
                )
                for _, _, number, confidence, x0, y0, x1, y1 in islice(boxes, int(count[1]))
            ]
            yield PredictedImage(scene.image, name, stem, image_id, upright_size(scene.image), detections)


def _rows_of(table: Path) -> Iterator[list[str]]:
    with table.open(encoding="utf-8", errors="surrogateescape", newline="\n") as file:
        lines = (line.replace("\r", " ") for line in file)  # in a file's name, Python 3.11 does not quote one
        yield from islice(csv.reader(lines), 1, None)


def _names_within_common_folder(scenes: Sequence[Scene]) -> list[str]:
    paths = [Path(os.path.normpath(scene.image.absolute())) for scene in scenes]
    folder = os.path.commonpath(list({path.parent for path in paths}))
    return [path.relative_to(folder).as_posix() for path in paths]


def _stems(names: Sequence[str]) -> list[str]:
    """Return the names without their suffixes. Those of `a.jpg` and `a.png` stay, and so does that of `classes.jpg`."""
    stems = [name.removesuffix(Path(name).suffix) for name in names]
    counts = Counter(stem.casefold() for stem in ("classes", *stems))
    return [stem if counts[stem.casefold()] == 1 else name for stem, name in zip(stems, names, strict=True)]


def _ids(scenes: Sequence[Scene]) -> Sequence[int | str]:
    """Return the images' own ids, or else their names if those are numbers, or else their positions from 1."""
    own_ids = [scene.image_id for scene in scenes if scene.image_id is not None]
    numbers = [int(scene.image.stem) for scene in scenes if scene.image.stem.isdecimal()]
    if len(set(own_ids)) == len(scenes):
        return own_ids
    return numbers if len(set(numbers)) == len(scenes) else range(1, len(scenes) + 1)
