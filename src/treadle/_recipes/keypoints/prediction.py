"""What to find keypoints in, and the files that the next tool reads."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from treadle._formats.labels import label_key
from treadle._recipes.image.samples import images_to_predict
from treadle._recipes.keypoints.coco_ap import result_entry
from treadle._recipes.keypoints.figure import Figure, box_of
from treadle._recipes.keypoints.json_labels import entry, is_detections, load_json
from treadle._recipes.keypoints.listing import READERS, read_labels
from treadle._recipes.keypoints.settings import KeypointsSettings
from treadle._run.files import to_json
from treadle._vision.files import Finder, images_under, name_within
from treadle.errors import DataError


def to_predict(inputs: Sequence[str], settings: KeypointsSettings, facts: Mapping[str, Any]) -> list[Figure]:
    """Whole images, or the boxes in a file of labels or of a detector's results."""
    blank = np.full((len(facts["joints"]), 2), np.nan)
    categories = facts.get("categories", [facts["category"]])
    figures = []
    for source in inputs:
        path = Path(source)
        if path.suffix.lower() in READERS and path.is_file():
            parts = read_labels(path, path.parent, None, settings)
            found = [figure for labels in parts for figure in labels.figures if not figure.is_crowd]
            if not (found := found or _detections(path, blank, categories)):
                raise DataError(f"{path} lists no boxes and no images.")
            figures += [replace(figure, points=blank) for figure in found]
        else:
            figures += [Figure(str(f), f, blank, category_id=categories[0]) for f in images_to_predict(source)]
    return figures


def image_ids(figures: Sequence[Figure]) -> dict[Path, int]:
    """For images without an id: the name if that is a number, as COCO's are, or else the place from 1."""
    images = list(dict.fromkeys(figure.image for figure in figures))
    numbers = [int(image.stem) for image in images if image.stem.isdecimal()]
    is_numbered = len(set(numbers)) == len(images)
    return dict(zip(images, numbers if is_numbered else range(1, len(images) + 1), strict=True))


def coco_result(figure: Figure, points: np.ndarray, joints: Sequence[str], ids: Mapping[Path, int]) -> str:
    image_id = ids[figure.image] if figure.image_id is None else figure.image_id
    details = {"category_id": figure.category_id, "file_name": figure.name}
    return to_json(result_entry(image_id, figure.in_file_order(points, joints), figure.score) | details)


def deeplabcut_header(joints: Sequence[str]) -> list[list[str]]:
    return [
        ["scorer", *["treadle"] * 3 * len(joints)],
        ["bodyparts", *(name for name in joints for _ in range(3))],
        ["coords", *["x", "y", "likelihood"] * len(joints)],
    ]


def deeplabcut_rows(frames: range, found: np.ndarray) -> list[list[float]]:
    """Each starts with its frame's number: the tools that read DeepLabCut's results take nothing else there."""
    found = np.concatenate([found[..., :2], found[..., 2:].clip(0, 1)], 2)
    return [[frame, *points.ravel().tolist()] for frame, points in zip(frames, found, strict=True)]


def _detections(path: Path, blank: np.ndarray, categories: Sequence[Any]) -> list[Figure]:
    """Boxes without keypoints. Each names its image, or has an `image_id` that is an image's name, in or below the
    file's folder. Of several categories the run's are taken."""
    content: Any = load_json(path) if path.suffix.lower() == ".json" else None
    names = {}
    learnt = {label_key(str(category)): category for category in categories}
    with entry(path, "its content"):
        if isinstance(content, dict) and {"images", "annotations"} <= content.keys():
            names, content = {image["id"]: image["file_name"] for image in content["images"]}, content["annotations"]
        if not is_detections(content):
            return []
        kinds = {own.get("category_id", categories[0]) for own in content}
    files = list(images_under(path.parent))
    finder, by_id, figures = Finder(files), defaultdict(list), []
    for file in files:
        by_id[file.stem.lstrip("0")].append(file)
    for number, own in enumerate(content, 1):
        with entry(path, f"box {number}"):
            name = own.get("file_name") or names.get(own["image_id"])
            found = finder.candidates(name) if name else by_id[str(own["image_id"]).lstrip("0")]
            if len(found) != 1:
                raise ValueError(
                    f"{len(found) or 'no'} images under {path.parent} are called {name or own['image_id']}"
                )
            key = label_key(str(own.get("category_id", categories[0])))
            if (len(kinds) == 1 or key in learnt) and (box := box_of(*own["bbox"])):
                category = learnt.get(key, categories[0])
                details = {"image_id": own["image_id"], "category_id": category, "score": float(own.get("score", 1))}
                figures.append(Figure(name_within(found[0], path.parent), found[0], blank, box, **details))
    return figures
