"""Finding the files of labels in a user's data, and joining them into one set."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import takewhile
from pathlib import Path, PurePosixPath

import numpy as np

from treadle._recipes.keypoints.alphapose import read_alphapose
from treadle._recipes.keypoints.deeplabcut import read_deeplabcut
from treadle._recipes.keypoints.figure import Box, Figure, Labels, box_around
from treadle._recipes.keypoints.json_labels import read_json
from treadle._recipes.samples import Report
from treadle._recipes.splits import split_named_in
from treadle._vision.files import Finder, files_under, images_under, is_image, locate, name_within
from treadle.errors import DataError, SettingError

READERS = {".json": read_json, ".csv": read_deeplabcut, ".h5": read_alphapose, ".hdf5": read_alphapose}


def list_figures(data: Path, names: Sequence[str] | None, report: Report, *, named_splits: bool = True) -> Labels:
    """Every labelled figure, with the joints of all the files. `names` are for a format that has none."""
    if not data.exists():
        raise DataError(f"{data} does not exist. Give a file of labels, or a folder that holds such files.")
    root, files = (data, list(files_under(data))) if data.is_dir() else (data.parent, [data])
    parts = [
        (path, labels)
        for path in files
        if data.is_file() or _may_hold_labels(path)
        for labels in read_labels(path, root, names)
    ]
    if names and not any(labels.format.endswith("unnamed") for _, labels in parts):
        raise SettingError(f"joints is for files whose joints have no names, and those of {data} have.")
    if not parts:
        raise DataError(f"{data} holds no keypoints as COCO or MPII JSON, DeepLabCut CSV or AlphaPose HDF5.")
    joints = list(dict.fromkeys(name for _, labels in parts for name in labels.joints))
    limbs = [tuple(joints.index(own.joints[end]) for end in limb) for _, own in parts for limb in own.limbs]
    splits = {path: _split_of(path, root) for path, _ in parts}
    if data.is_file() or len(splits) == 1 or not named_splits:  # `test.json` alone is all the data there is
        splits = dict.fromkeys(splits)
    by_image: dict[Path, dict[bytes, Figure]] = defaultdict(dict)
    sources: dict[tuple[Path, Box | None], Path] = {}
    for path, labels in sorted(parts, key=lambda part: splits[part[0]] is None):
        for figure in reordered(labels.figures, labels.joints, joints):
            key, own = figure.points.round(2).tobytes() + repr(figure.box).encode(), by_image[figure.image]
            if figure.labelled.any() and key not in own:
                earlier = sources.get((figure.image, figure.box))
                if earlier and (earlier != path or labels.format == "deeplabcut"):
                    raise DataError(
                        f"{path}: {figure.name} is labelled otherwise in {earlier} too. Keep one of the two."
                    )
                sources[figure.image, figure.box] = path
            first = own.setdefault(key, replace(figure, split=splits[path]))
            if splits[path] and first.split != splits[path] and first.labelled.any():
                raise DataError(f"{path}: a figure in {figure.name} is in the {first.split} split too.")
    figures = [each for image, own in by_image.items() for each in _named(name_within(image, root), [*own.values()])]
    if not figures:
        raise DataError(f"{data} has no figure with a labelled joint.")
    labelled = {figure.image for figure in figures}
    folders = {image.parent for image in labelled}
    folders |= {
        path.parent
        for path in files
        if path.parent.parent.name == "labeled-data" and not path.parent.name.endswith("_labeled")
    }
    unlabelled = [str(path) for path in files if path.parent in folders and path not in labelled and is_image(path)]
    report("image(s) have no labels, and are left out", unlabelled)
    return Labels(joints, list(dict.fromkeys((one, other) for one, other in limbs)), figures, parts[0][1].format)


def read_labels(path: Path, root: Path, names: Sequence[str] | None) -> list[Labels]:
    if path.suffix.lower() not in READERS:
        raise DataError(f"{path} is no file of labels: those end in {', '.join(READERS)}.")
    is_beside = root == path.parent and root.resolve().name.casefold().startswith("annot")
    finder = cache(lambda: Finder(images_under(Path(os.path.normpath(root / "..")) if is_beside else root)))
    found = READERS[path.suffix.lower()](path, cache(partial(_located, _image_folders(path), finder)))
    for place, labels in enumerate(found):
        labels.figures[:] = _without_namesakes(labels.figures, path.parent)
        if names and labels.format.endswith("unnamed"):
            if len(names) != len(labels.joints):
                raise SettingError(f"joints has {len(names)} names, and {path} has {len(labels.joints)} joints.")
            found[place] = labels = labels._replace(joints=names, limbs=[])
        if len(set(labels.joints)) < len(labels.joints):
            raise DataError(f"{path}: two joints have one name, among {', '.join(labels.joints)}.")
    return found


def reordered(figures: Sequence[Figure], own: Sequence[str], wanted: Sequence[str]) -> list[Figure]:
    """With the `wanted` joints. One that they do not have is unlabelled."""
    if list(own) == list(wanted):
        return list(figures)
    places = [own.index(name) if name in own else -1 for name in wanted]
    return [replace(figure, points=np.vstack([figure.points, [np.nan] * 2])[places]) for figure in figures]


def _without_namesakes(figures: Sequence[Figure], folder: Path) -> list[Figure]:
    """Where two names have led to one file, it is that of the name whose folder it is in. The other is missing."""
    folders = [PurePosixPath(figure.name.replace("\\", "/")).parent.name for figure in figures]
    claimed = {figure.image for figure, own in zip(figures, folders, strict=True) if own == figure.image.parent.name}
    return [
        replace(figure, image=folder / figure.name)
        if figure.image in claimed and own not in ("", figure.image.parent.name)
        else figure
        for figure, own in zip(figures, folders, strict=True)
    ]


def _named(image: str, figures: Sequence[Figure]) -> list[Figure]:
    """The labelled figures of one image. Where there are several, each needs a box."""
    kept = [figure for figure in figures if figure.labelled.any() and not figure.is_crowd]
    others = tuple(figure for figure in figures if figure.box and (figure.is_crowd or not figure.labelled.any()))
    return [
        replace(
            figure,
            name=f"{image} #{number}" if len(kept) > 1 or " #" in image else image,
            box=figure.box or (box_around(figure.points) if len(kept) > 1 else None),
            bystanders=others,
            group=figure.group or image.rpartition("/")[0] or None,
        )
        for number, figure in enumerate(kept, 1)
    ]


def _may_hold_labels(path: Path) -> bool:
    suffix, name = path.suffix.lower(), path.name.casefold()
    if suffix == ".csv":  # a project's training-datasets hold copies, which may be out of date
        return name.startswith("collecteddata") and "training-datasets" not in path.parts
    if suffix == ".json":
        if name.endswith(".log.json") or "vis_data" in path.parts:  # mmpose's logs, which have an object on each line
            return False
        return not name.startswith(("instances_", "captions_")) or not any(path.parent.glob("*keypoints*.json"))
    return suffix in READERS and not name.startswith(("collecteddata", "machinelabels")) and "dlc" not in name[1:]


def _split_of(path: Path, root: Path) -> str | None:
    folders = takewhile(lambda name: name != "labeled-data", path.relative_to(root).parent.parts)  # then videos' names
    names = [*folders, *([] if path.suffix.lower() == ".csv" else [path.stem])]
    return next(filter(None, map(split_named_in, reversed(names))), None)


def _image_folders(path: Path) -> list[Path]:
    """Where such a file's images usually are: `annotations/person_keypoints_val2017.json` has them in `val2017`."""
    above = [path.parent, path.parent.parent if path.parent.name not in ("", "..") else path.parent / ".."]
    if path.suffix.lower() == ".csv":
        return [above[1].parent if above[1].name not in ("", "..") else above[1] / "..", *above]
    own = dict.fromkeys([path.stem.rpartition("_")[2], path.stem])
    inner = [*own, *(f"images/{name}" for name in own), "", "images"]
    return [folder / name for folder in above for name in inner if (folder / name).is_dir()]


def _located(folders: list[Path], finder: Callable[[], Finder], name: str) -> Path:
    if found := locate(name, folders):
        return found
    candidates = finder().candidates(name)
    return candidates[0] if len(candidates) == 1 else folders[0] / name.replace("\\", "/")
