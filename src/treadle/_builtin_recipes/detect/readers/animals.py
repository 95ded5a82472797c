"""Taking boxes from SLEAP and DeepLabCut projects: one around each animal's points, as `keypoints` crops it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from treadle.errors import DataError
from treadle.recipes.files import name_within
from treadle.recipes.tables import Coordinates, Spelling, table_format, unify_spellings
from treadle.vision.decoding import upright_size
from treadle.vision.poses import Animal, Poses, animal_boxes, pose_files, read_poses, split_of_labels

from ..scene import LabelledBox
from .folder import DataFolder, LabelledImage, Labels

_CLASS = "animal"
_FORMATS = {"sleap": "SLEAP", "deeplabcut": "DeepLabCut"}


def read_animals(folder: DataFolder) -> list[Labels]:
    """Return the labels of each of those tools that the data has. Their tables are hidden from the other readers."""
    settings = folder.settings
    files = pose_files(folder.label_files, skip_bad=settings.skip_bad, basic=settings.tables == "basic")
    by_format: dict[str, Labels] = {}
    for path in files:
        poses = read_poses(path, folder.root, predictions=settings.use_predictions)
        split = split_of_labels(path, folder.root) if len(files) > 1 else None
        if images := _images(path, poses, split, folder):
            by_format.setdefault(poses.format, Labels(_FORMATS[poses.format])).images += images
    if not by_format and folder.data in files and not table_format(folder.data):
        raise DataError(
            f"{folder.data} has no animal that a person labelled. For a model's, give use_predictions=true."
        )
    folder.box_tables.update(files)
    folder.label_files = [path for path in folder.label_files if path not in folder.box_tables]

    images = [image for labels in by_format.values() for image in labels.images]
    if images and not any(folder.size_of(image.path) for image in images):
        upright_size(images[0].path)  # which names the cause
    spelling: Spelling = "exact" if settings.spelling == "exact" else "merge"
    videos = unify_spellings([image.group for image in images if image.group], spelling=spelling)
    for image in images:
        image.group = videos[image.group] if image.group else name_within(image.path.parent, folder.root)
    return list(by_format.values())


def _images(path: Path, poses: Poses, split: str | None, folder: DataFolder) -> list[LabelledImage]:
    """Return a file's frames. An animal that only a model has found there is neither a hit nor background."""
    labelled = [_placed_points(frame.animals) for frame in poses.frames]
    all_points = [points for animals in labelled for points in animals]
    all_bounds = iter(animal_boxes(all_points, folder.settings.box_size).tolist())
    images = []
    for frame, animals in zip(poses.frames, labelled, strict=True):
        boxes = [LabelledBox(_CLASS, tuple(next(all_bounds))) for _ in animals]
        if not boxes and not frame.is_empty:
            continue
        if unconfirmed := _placed_points(frame.unconfirmed):
            least_side = min(box.bounds[2] - box.bounds[0] for box in boxes)
            regions = animal_boxes(unconfirmed, least_side).tolist()
            boxes += [LabelledBox(_CLASS, tuple(bounds), "difficult") for bounds in regions]
        image = LabelledImage(frame.image, path, boxes, frame.size, split, frame.video, has_poses=True)
        image.frame_kind = "labelled" if boxes else "empty"
        images.append(image)
    return images


def _placed_points(animals: Sequence[Animal]) -> list[np.ndarray]:
    """Return the points of the animals that have any, without those at 0, 0 and the like, which mark a missing one."""
    unmarked = [np.where(Coordinates.is_marker(points)[:, None], np.nan, points) for points, _ in animals]
    return [points for points in unmarked if not np.isnan(points).all()]
