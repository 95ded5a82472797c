"""Listing the images of a data set with their boxes, splits and groups. The formats' readers are in `readers`."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from treadle.errors import DataError
from treadle.recipes.files import (
    exists,
    files_under,
    images_to_predict,
    images_under,
    is_image,
    name_within,
    natural_order,
)
from treadle.recipes.tables import column_key, label_key
from treadle.vision import ReportFiles
from treadle.vision.annotations import fits_pattern
from treadle.vision.tables import tables_near, with_side_tables

from .facts import DetectFacts
from .label_settings import BoxLabelSettings
from .readers.animals import read_animals
from .readers.boxes import fit_boxes
from .readers.classes import settle_classes
from .readers.exports import read_exports
from .readers.folder import DataFolder, LabelledImage, Labels
from .readers.groups import with_groups
from .readers.splits import last_splits, with_splits
from .readers.tables import read_tables
from .readers.yolo import YAML_SUFFIXES, configured_root, read_yolo
from .scene import Scene

_READERS = (read_animals, read_exports, read_tables, read_yolo)
"""Where two formats have the same boxes for an image, the earlier holds, since it says more."""
_NO_IMAGES = (".txt", ".xml", ".json")
_LISTS = (".txt", ".lst", *YAML_SUFFIXES)
_FOLDERS_OF_LABELS = ("annotations", "labels", "imagesets", "main")
_SAME_BOX_PIXELS = 2


class Listing(NamedTuple):
    """What `list_scenes` returns."""

    scenes: list[Scene]
    classes: list[str]
    class_ids: list[int]
    format: str
    """`YOLO`, `COCO`, `VOC`, `CSV`, `LabelMe`, `CVAT`, `Label Studio`, `SLEAP` or `DeepLabCut`."""


def list_scenes(
    data: Path,
    settings: BoxLabelSettings,
    report_files: ReportFiles,
    add_finding: Callable[[str], None],
    known: DetectFacts | None = None,
) -> Listing:
    """Return the labelled images, in the order of their names. Their boxes lie within them, and have an area.

    Args:
        data: A folder, a file of labels, a YAML file of Ultralytics', or a list of images.
        settings: The recipe's settings.
        report_files: Is told of the files and the boxes that are left out.
        add_finding: Is told what else the user should know.
        known: A stored run's facts. The labels are then mapped onto its classes.
    """
    folder = _data_folder(data, settings, report_files, add_finding)
    all_labels = [labels for read in _READERS for labels in read(folder)]
    _check_images(all_labels, folder)
    for labels in all_labels:
        fit_boxes(labels, folder)
    images, main = _merged(all_labels, folder)
    images += _background(images, main, folder)
    are_frames = all(image.frame_kind for image in images)
    if not are_frames:
        images = _without_unlabelled_test(with_splits(images, folder), folder)
        _refuse_unfinished(images, folder)
    if not images or not (known or any(image.boxes for image in images)):
        raise DataError(f"The {main.format} labels of {data} have no boxes that can be used.")
    classes = settle_classes(images, main, folder, known)

    scenes = sorted((_scene(image, folder) for image in images), key=lambda scene: natural_order(scene.name))
    scenes = _with_tables(scenes, folder)
    if not settings.named_splits:
        scenes = [replace(scene, split=None) for scene in scenes]
    videos = {image.path: image.video for image in images if image.video}
    if not are_frames:
        scenes = with_groups(scenes, videos, set(map(label_key, classes)), folder, may_refuse=known is None)
    return Listing(scenes, list(classes), list(classes.values()), main.format)


def scenes_to_predict(inputs: Sequence[Path], settings: BoxLabelSettings, report_files: ReportFiles) -> list[Scene]:
    """Return the images among the inputs, each once. A COCO file stands for its images, which keep their ids."""
    ids: dict[Path, int | str | None] = {}
    for source in inputs:
        if source.suffix.lower() == ".json" and source.is_file():
            folder = _data_folder(source, settings, report_files, lambda _: None)
            all_labels = read_exports(folder)
            _check_images(all_labels, folder)
            ids |= {image.path: image.image_id for labels in all_labels for image in labels.images}
        else:
            ids |= {path: ids.get(path) for path in images_to_predict(str(source))}
    return [Scene(str(path), path, image_id=image_id) for path, image_id in ids.items()]


def _data_folder(
    data: Path, settings: BoxLabelSettings, report: ReportFiles, add_finding: Callable[[str], None]
) -> DataFolder:
    if not exists(data):
        raise DataError(f"{data} does not exist. Give a folder with images and their labels, or a file of labels.")
    root = data if data.is_dir() else data.parent
    needs_images = data != root and data.suffix.lower() != ".slp"  # SLEAP's file finds its videos itself
    while needs_images and root.absolute().name.casefold() in _FOLDERS_OF_LABELS and not any(images_under(root)):
        root = root.parent if root.name else root.absolute().parent
    if data.is_file() and data.suffix.lower() in YAML_SUFFIXES:
        root = configured_root(data)
    images: list[Path] = []
    others: list[Path] = []
    for path in files_under(root):
        (images if path.suffix.lower() not in _NO_IMAGES and is_image(path) else others).append(path)
    label_files = others
    if data.is_file() and data.suffix.lower() not in _LISTS:
        label_files = [data]
    elif settings.label_files:
        label_files = [path for path in others if fits_pattern(path.relative_to(root), settings.label_files)]
        if not label_files:
            raise DataError(f"No file in {root} fits label_files={settings.label_files!r}.")
    return DataFolder(data, root, images, others, label_files, settings, report, add_finding)


def _check_images(all_labels: Sequence[Labels], folder: DataFolder) -> None:
    """Report the labelled images that are not here. Raise if none is."""
    missing = [name for labels in all_labels for name in labels.missing]
    if any(labels.images for labels in all_labels):
        folder.report("labelled image(s) are not here, and are left out", missing)
        return
    if missing:
        raise DataError(f"None of the labelled images is in {folder.root}. The first is that of {missing[0]}.")
    if all_labels:
        raise DataError(f"The {all_labels[0].format} files of {folder.data} hold no finished labels.")
    raise DataError(
        f"{folder.data} holds no images with boxes in YOLO, COCO, VOC, CSV, LabelMe, CVAT or Label Studio format. "
        f"Its folder has {len(folder.images):,} image(s). Give the folder that holds both the images and their labels."
    )


def _merged(all_labels: Sequence[Labels], folder: DataFolder) -> tuple[list[LabelledImage], Labels]:
    """Return each image once, and the format that gives most of them. Raise if two files disagree on an image."""
    images: dict[str | Path, LabelledImage] = {}
    members = defaultdict(set)
    counts: Counter[int] = Counter()
    for index, labels in enumerate(all_labels):
        for image in labels.images:
            first = images.setdefault(image.name or image.path, image)
            counts[index] += first is image
            members[image.split].add(image.path)
            if first is not image and not _have_same_boxes(first, image):
                raise _two_sources(first, image, folder)
    splits = last_splits(members, folder)
    for image in images.values():
        image.split = splits[image.path]
    return list(images.values()), all_labels[counts.most_common(1)[0][0] if counts else 0]


def _have_same_boxes(first: LabelledImage, second: LabelledImage) -> bool:
    if first.source.suffix == second.source.suffix:  # another format may have only the classes' numbers
        labels = [Counter(label_key(box.label) for box in image.boxes) for image in (first, second)]
        if labels[0] != labels[1]:
            return False
    edges = [np.sort(np.reshape([box.bounds for box in image.boxes], (-1, 4)), 0) for image in (first, second)]
    return len(first.boxes) == len(second.boxes) and np.allclose(edges[0], edges[1], atol=_SAME_BOX_PIXELS)


def _two_sources(first: LabelledImage, second: LabelledImage, folder: DataFolder) -> DataError:
    if first.source == second.source:
        return DataError(f"{first.source} has {first.path} twice, with different boxes. Remove one of the entries.")
    pattern = f"*{first.source.suffix}"
    if first.source.suffix == second.source.suffix:
        is_per_image = first.source.stem == first.path.stem
        pattern = name_within(first.source.parent if is_per_image else first.source, folder.root)
        pattern = re.sub(r"(?<![a-z])(train|valid|val|test)(?![a-z])", "*", pattern)
    return DataError(
        f"{first.source} and {second.source} have different boxes for {first.path}. Say which files to use, with a "
        f"pattern such as:\n  label_files='{pattern}'"
    )


def _background(images: Sequence[LabelledImage], main: Labels, folder: DataFolder) -> list[LabelledImage]:
    """Return the images that no file has labels for, if they are background.

    In YOLO they are, unless their folder has no labels at all, or their file was passed over, as a prediction is.
    """
    labelled = {image.path for image in images}
    rest = [path for path in folder.images if path not in labelled]
    choice = folder.settings.unlabelled
    if choice == "auto" and main.format == "YOLO":
        label_folders = {image.path.parent: image.source.parent for image in images}
        background = [
            path
            for path in rest
            if path.parent in label_folders and not (label_folders[path.parent] / f"{path.stem}.txt").exists()
        ]
        fault = "image(s) have no label file, and are background, as in YOLO (unlabelled=skip leaves them out)"
        folder.report(fault, list(map(str, background)))
    else:
        background = rest if choice == "background" else []
    taken = set(background)
    fault = "image(s) have no labels, and are left out (unlabelled=background if they show no objects)"
    folder.report(fault, [str(path) for path in rest if path not in taken])
    splits = defaultdict(set)
    for image in images:
        splits[image.path.parent].add(image.split)
    only_split = {parent: names.pop() for parent, names in splits.items() if len(names) == 1}
    return [LabelledImage(path, path, split=only_split.get(path.parent)) for path in background]


def _refuse_unfinished(images: Sequence[LabelledImage], folder: DataFolder) -> None:
    """If most images are background only for want of a file, nobody may have looked at them."""
    without_file = [image.path for image in images if image.source == image.path]
    if folder.settings.unlabelled == "auto" and len(without_file) > len(images) / 2:
        raise DataError(
            f"{len(without_file):,} of the {len(images):,} images have no label file, such as {without_file[0]}. Give "
            "unlabelled=skip if they are not labelled yet, or unlabelled=background if they show no objects."
        )


def _without_unlabelled_test(images: list[LabelledImage], folder: DataFolder) -> list[LabelledImage]:
    """Leave out a test split that has no box at all. Competitions list its images, and withhold their labels."""
    test = [image for image in images if image.split == "test"]
    if folder.settings.unlabelled == "background" or any(image.boxes for image in test):
        return images
    fault = "test image(s) are left out, since none of them has a box (unlabelled=background if they show no objects)"
    folder.report(fault, [str(image.path) for image in test])
    return [image for image in images if image.split != "test"]


def _scene(image: LabelledImage, folder: DataFolder) -> Scene:
    name = image.name or name_within(image.path, folder.root)
    scene = Scene(name, image.path, tuple(image.boxes), image_id=image.image_id, split=image.split, group=image.group)
    return replace(scene, frame_kind=image.frame_kind, has_poses=image.has_poses)


def _with_tables(scenes: list[Scene], folder: DataFolder) -> list[Scene]:
    """Return the scenes with the splits and groups of the tables beside them that hold no boxes."""
    settings = folder.settings
    if settings.tables == "basic":
        return scenes
    tables = [path for path in tables_near(folder.root, with_lists=False) if path not in folder.box_tables]
    group = "none" if column_key(settings.group) in folder.box_headings else settings.group
    return with_side_tables(scenes, tables, group, named_splits=settings.named_splits)
