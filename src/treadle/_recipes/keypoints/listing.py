"""Finding the files of labels in a user's data, and joining them into one set."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import takewhile
from pathlib import Path, PurePosixPath

import numpy as np

from treadle._formats.labels import Spelling, unify_spellings
from treadle._recipes.core.splits import SPLITS, split_named_in
from treadle._recipes.image.samples import Report
from treadle._recipes.keypoints import categories
from treadle._recipes.keypoints.alphapose import read_alphapose
from treadle._recipes.keypoints.conventions import as_meant
from treadle._recipes.keypoints.deeplabcut import read_deeplabcut
from treadle._recipes.keypoints.figure import Box, Figure, Labels, Locate, box_around
from treadle._recipes.keypoints.json_labels import read_json
from treadle._recipes.keypoints.settings import KeypointsSettings
from treadle._vision.files import Finder, files_under, images_under, is_image, locate, name_within
from treadle.errors import DataError, SettingError

READERS: dict[str, Callable[[Path, Locate], list[Labels]]] = {
    ".json": read_json,
    ".csv": read_deeplabcut,
    ".h5": read_alphapose,
    ".hdf5": read_alphapose,
}

_IMAGE_STORES = ("images", "image", "imgs", "img", "jpegimages", "data", "..")
_YEAR = re.compile(r"20\d\d$")


def list_figures(
    data: Path,
    names: Sequence[str] | None,
    report: Report,
    settings: KeypointsSettings | None = None,
    known: Sequence[str] = (),
) -> Labels:
    """Every labelled figure, with the joints of all the files.

    `names` are for a format that has none. The joints are spelt as those `known` to a run are.
    """
    settings = settings or KeypointsSettings()
    if not data.exists():
        raise DataError(f"{data} does not exist. Give a file of labels, or a folder that holds such files.")
    root, files = (data, list(files_under(data))) if data.is_dir() else (data.parent, [data])
    parts = [
        (path, labels)
        for path in files
        if data.is_file() or _may_hold_labels(path)
        for labels in _read(path, root, names, settings)
    ]
    if names and not any(labels.format.endswith("unnamed") for _, labels in parts):
        raise SettingError(f"joints is for files whose joints have no names, and those of {data} have.")
    if not parts:
        raise DataError(f"{data} holds no keypoints as COCO or MPII JSON, DeepLabCut CSV or AlphaPose HDF5.")
    categories.refuse_unknown(data, [labels for _, labels in parts], settings.category)
    parts = [(path, labels) for path, labels in parts if categories.is_chosen(labels, settings.category)]
    parts = _spelt_alike(parts, known, settings.spelling)
    if settings.category == "auto":
        categories.refuse_several_skeletons(data, [labels for _, labels in parts])
    joints = list(dict.fromkeys(name for _, labels in parts for name in labels.joints))
    limbs = [tuple(joints.index(own.joints[end]) for end in limb) for _, own in parts for limb in own.limbs]
    splits = {path: _split_of(path, root) for path, _ in parts}
    if data.is_file() or len(splits) == 1 or not settings.named_splits:  # `test.json` alone is all the data there is
        splits = dict.fromkeys(splits)
    by_image: dict[Path, dict[bytes, Figure]] = defaultdict(dict)
    sources: dict[tuple[Path, Box | str | None], Path] = {}
    for path, labels in sorted(parts, key=lambda part: splits[part[0]] is None):
        for figure in reordered(labels.figures, labels.joints, joints):
            key, own = figure.points.round(2).tobytes() + repr(figure.box).encode(), by_image[figure.image]
            if figure.labelled.any() and key not in own:
                earlier = sources.get((figure.image, figure.individual or figure.box))
                if earlier and (earlier != path or labels.format == "deeplabcut"):
                    raise DataError(
                        f"{path}: {figure.name} is labelled otherwise in {earlier} too. Keep one of the two."
                    )
                sources[figure.image, figure.individual or figure.box] = path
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
    left_out = dict.fromkeys(name for _, labels in parts for name in labels.left_out)
    report("point(s) belong to no animal, and are left out", list(left_out))
    figures = _grouped(figures, root, settings.spelling)
    return Labels(joints, list(dict.fromkeys((one, other) for one, other in limbs)), figures, parts[0][1].format)


def read_labels(
    path: Path, root: Path, names: Sequence[str] | None, settings: KeypointsSettings | None = None
) -> list[Labels]:
    """The chosen categories of one file."""
    settings = settings or KeypointsSettings()
    found = _read(path, root, names, settings)
    if any(labels.category for labels in found):
        categories.refuse_unknown(path, found, settings.category)
    return [labels for labels in found if categories.is_chosen(labels, settings.category)]


def _read(path: Path, root: Path, names: Sequence[str] | None, settings: KeypointsSettings) -> list[Labels]:
    if path.suffix.lower() not in READERS:
        raise DataError(f"{path} is no file of labels: those end in {', '.join(READERS)}.")
    is_beside = root == path.parent and root.resolve().name.casefold().startswith("annot")
    finder = cache(lambda: Finder(images_under(Path(os.path.normpath(root / "..")) if is_beside else root)))
    located = cache(partial(_located, _image_folders(path), finder))
    if path.suffix.lower() == ".csv":
        found = read_deeplabcut(path, located, settings.identity)
    else:
        found = READERS[path.suffix.lower()](path, located)
    for place, labels in enumerate(found):
        figures = as_meant(path, _without_namesakes(labels.figures, path.parent), labels.joints, settings)
        labels.figures[:] = [
            _boxed(figure) if figure.individual else figure
            for figure in figures
            if figure.labelled.any() or not figure.individual
        ]
        if names and labels.format.endswith("unnamed"):
            if len(names) != len(labels.joints):
                raise SettingError(f"joints has {len(names)} names, and {path} has {len(labels.joints)} joints.")
            found[place] = labels._replace(joints=names, limbs=[])
    return found


def _spelt_alike(
    parts: Sequence[tuple[Path, Labels]], known: Sequence[str], spelling: Spelling
) -> list[tuple[Path, Labels]]:
    written = [name for _, labels in parts for name in labels.joints]
    names = unify_spellings(written, known, spelling=spelling, what="joints")
    for path, labels in parts:
        if len({names[name] for name in labels.joints}) < len(labels.joints):
            raise DataError(f"{path}: two joints have one name, among {', '.join(labels.joints)}.")
    return [(path, labels._replace(joints=[names[name] for name in labels.joints])) for path, labels in parts]


def _grouped(figures: Sequence[Figure], root: Path, spelling: Spelling) -> list[Figure]:
    """Each with its video, or else its folder. `set_a/images` says nothing of a source if the labels split it."""
    videos = [figure.group for figure in figures if figure.group]
    names = unify_spellings(videos, spelling="exact" if spelling == "exact" else "merge")
    folder_of = cache(lambda image: name_within(image, root).rpartition("/")[0])
    splits = defaultdict(set)
    for figure in figures:
        splits[folder_of(figure.image)].add(figure.split)

    def group_of(figure: Figure) -> str | None:
        if figure.group:
            return names[figure.group]
        folder = folder_of(figure.image)
        parts = PurePosixPath(folder).parts
        if all(map(_names_no_source, parts)):
            return None
        is_shared_store = len(splits[folder]) > 1 and _names_no_source(parts[-1])
        return None if is_shared_store and figure.split in ("val", "test") else folder

    return [replace(figure, group=group_of(figure)) for figure in figures]


@cache
def _names_no_source(folder: str) -> bool:
    """Such as `images`, `train` or `val2014`. `test2` may be a video."""
    return folder.casefold() in _IMAGE_STORES or _YEAR.sub("", folder.casefold()) in SPLITS


def _boxed(figure: Figure) -> Figure:
    return figure if figure.box else replace(figure, box=box_around(figure.points), is_box_from_points=True)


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
            _boxed(figure) if len(kept) > 1 else figure,
            name=f"{image} #{number}" if len(kept) > 1 or " #" in image else image,
            bystanders=others,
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
