"""Listing the figures to predict: whole images, or the boxes in a file of labels or of a detector's results."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle.errors import DataError
from treadle.recipes.files import FileFinder, images_to_predict, images_under, name_within
from treadle.recipes.tables import label_key

from .facts import KeypointsFacts
from .figure import Figure, box_of
from .json_labels import is_detections, json_entry_errors, load_json
from .listing import has_label_suffix, read_labels
from .settings import KeypointsSettings


def list_figures_to_predict(inputs: Sequence[Path], settings: KeypointsSettings, facts: KeypointsFacts) -> list[Figure]:
    """Return the figures in these images, folders and files of boxes, with every joint unlabelled."""
    no_points = np.full((len(facts["joints"]), 2), np.nan)
    categories = facts["categories"]
    figures = []
    for path in inputs:
        if has_label_suffix(path) and path.is_file():
            in_file = _read_labelled_figures(path, settings) or _read_detections(path, no_points, categories)
            if not in_file:
                raise DataError(f"{path} lists no boxes and no images.")
            figures += [replace(figure, points=no_points) for figure in in_file]
        else:
            images = images_to_predict(str(path))
            figures += [Figure(str(image), image, no_points, category_id=categories[0]) for image in images]
    return figures


def _read_labelled_figures(path: Path, settings: KeypointsSettings) -> list[Figure]:
    by_category = read_labels(path, path.parent, None, settings)
    return [figure for labels in by_category for figure in labels.figures if not figure.is_crowd]


def _read_detections(path: Path, no_points: np.ndarray, categories: Sequence[int | str]) -> list[Figure]:
    """Return the figures in a JSON file of boxes without keypoints. Of several categories, the run's are taken.

    Each box names its image, or has an `image_id` that is an image's name, in or below the file's folder.
    """
    detections: Any = load_json(path) if path.suffix.lower() == ".json" else None
    names_by_id = {}
    with json_entry_errors(path, "its content"):
        if isinstance(detections, dict) and {"images", "annotations"} <= detections.keys():
            names_by_id = {image["id"]: image["file_name"] for image in detections["images"]}
            detections = detections["annotations"]
        if not is_detections(detections):
            return []
        has_one_category = len({detection.get("category_id", categories[0]) for detection in detections}) == 1

    files = list(images_under(path.parent))
    finder = FileFinder(files)
    files_by_id = defaultdict(list)
    for file in files:
        files_by_id[file.stem.lstrip("0")].append(file)
    run_categories = {label_key(str(category)): category for category in categories}

    figures = []
    for number, detection in enumerate(detections, 1):
        with json_entry_errors(path, f"box {number}"):
            name = detection.get("file_name") or names_by_id.get(detection["image_id"])
            matches = finder.candidates(name) if name else files_by_id[str(detection["image_id"]).lstrip("0")]
            if len(matches) != 1:
                called = name or detection["image_id"]
                raise ValueError(f"{len(matches) or 'no'} images under {path.parent} are called {called}")
            category_key = label_key(str(detection.get("category_id", categories[0])))
            is_wanted = has_one_category or category_key in run_categories
            if is_wanted and (box := box_of(*detection["bbox"])):
                figure = Figure(
                    name_within(matches[0], path.parent),
                    matches[0],
                    no_points,
                    box,
                    image_id=detection["image_id"],
                    category_id=run_categories.get(category_key, categories[0]),
                    score=float(detection.get("score", 1)),
                )
                figures.append(figure)
    return figures
