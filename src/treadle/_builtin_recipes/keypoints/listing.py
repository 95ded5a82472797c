"""Finding the files of keypoint labels in a user's data, and joining them into one set."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from treadle.errors import DataError, SettingError
from treadle.recipes.files import FileFinder, files_under, folder_above, images_under, is_image, name_within
from treadle.recipes.splits import SPLIT_OF_WORD
from treadle.recipes.tables import Spelling, table_format, unify_spellings
from treadle.vision import ReportFiles
from treadle.vision.poses import pose_files, split_of_labels
from treadle.vision.tables import tables_near, with_side_tables

from . import categories
from .alphapose import read_alphapose
from .animals import read_animals, with_animal_boxes
from .conventions import apply_conventions
from .figure import Box, Figure, KeypointLabels, Locate, box_around, select_points
from .json_labels import read_json
from .settings import KeypointsSettings

_READERS: dict[str, Callable[[Path, Locate], list[KeypointLabels]]] = {
    ".json": read_json,
    ".h5": read_alphapose,
    ".hdf5": read_alphapose,
}

_DEEPLABCUT_TABLES = ("collecteddata", "machinelabels")
_GENERIC_FOLDERS = ("images", "image", "imgs", "img", "jpegimages", "data", "..")
_YEAR = re.compile(r"20\d\d$")


class _Part(NamedTuple):
    """The labels of one category in one file."""

    path: Path
    labels: KeypointLabels


def list_figures(
    data: Path,
    names: Sequence[str] | None,
    report: ReportFiles,
    settings: KeypointsSettings | None = None,
    known: Sequence[str] = (),
) -> KeypointLabels:
    """Return every labelled figure, with the joints of all the files.

    Args:
        data: A file of labels, or a folder that holds such files.
        names: The joints' names, for a format that has none.
        report: Is told of the images and points that are left out.
        settings: The recipe's settings; by default their defaults.
        known: A stored run's joints, whose spelling is kept.
    """
    settings = settings or KeypointsSettings()
    if not data.exists():
        raise DataError(f"{data} does not exist. Give a file of labels, or a folder that holds such files.")
    root = data if data.is_dir() else data.parent
    files = list(files_under(data)) if data.is_dir() else [data]
    label_files = [data] if data.is_file() else _label_files(files, settings, is_new_run=not known)
    parts = [_Part(path, labels) for path in label_files for labels in _read(path, root, names, settings)]
    if names and not any(part.labels.format.endswith("unnamed") for part in parts):
        raise SettingError(f"joints is for files whose joints have no names, and those of {data} have.")
    if not parts:
        if any(map(_is_sleap, label_files)):
            raise DataError(f"{data} has no animal that a person labelled. For a model's, give use_predictions=true.")
        raise DataError(f"{data} holds no keypoints as COCO or MPII JSON, DeepLabCut CSV, SLEAP or AlphaPose HDF5.")

    categories.refuse_unknown(data, [part.labels for part in parts], settings.category)
    parts = [part for part in parts if categories.is_chosen(part.labels, settings.category)]
    parts = _with_unified_spellings(parts, known, settings.spelling)
    if settings.category == "auto":
        categories.refuse_several_skeletons(data, [part.labels for part in parts])
    joints = list(dict.fromkeys(name for part in parts for name in part.labels.joints))

    splits = {part.path: split_of_labels(part.path, root) for part in parts}
    if data.is_file() or len(splits) == 1 or not settings.named_splits:  # `test.json` alone is all the data there is
        splits = dict.fromkeys(splits)
    figures = []
    for image, image_figures in _figures_by_image(parts, joints, splits).items():
        figures += _labelled_figures(name_within(image, root), image_figures)
    if not figures:
        raise DataError(f"{data} has no figure with a labelled joint.")

    report("image(s) have no labels, and are left out", _unlabelled_images(files, figures))
    left_out = dict.fromkeys(name for part in parts for name in part.labels.left_out)
    report("point(s) belong to no animal, and are left out", list(left_out))
    figures = _with_groups(figures, root, settings.spelling)
    if settings.tables == "full":
        tables = [table for table in _tables_beside(root) if table not in label_files]
        figures = with_side_tables(figures, tables, settings.group, named_splits=settings.named_splits)
    pairs = [pair for part in parts for pair in part.labels.mirror_pairs]
    return KeypointLabels(joints, _joined_limbs(parts, joints), figures, parts[0].labels.format, mirror_pairs=pairs)


def _label_files(files: Sequence[Path], settings: KeypointsSettings, *, is_new_run: bool) -> list[Path]:
    of_animals = set(pose_files(files, skip_bad=settings.skip_bad or not is_new_run, basic=settings.tables == "basic"))
    found = [path for path in files if path in of_animals or _may_hold_labels(path)]
    if settings.identity:  # it cannot apply to SLEAP's files, so those are not joined to others
        return [path for path in found if not _is_sleap(path)] or found
    return found


def _is_sleap(path: Path) -> bool:
    return path.suffix.lower() == ".slp"


def _tables_beside(root: Path) -> list[Path]:
    """Return the tables and lists that may give splits and groups. DeepLabCut's own tables give neither."""
    folder = _image_root(root)
    return [table for table in tables_near(folder) if not table.name.casefold().startswith(_DEEPLABCUT_TABLES)]


def _image_root(folder: Path) -> Path:
    """Return the folder above one called `annotations`, and any other itself."""
    return Path(os.path.normpath(folder / "..")) if folder.resolve().name.casefold().startswith("annot") else folder


def _joined_limbs(parts: Sequence[_Part], joints: Sequence[str]) -> list[tuple[int, int]]:
    """Return the limbs of all parts, each once, as indices into `joints`."""
    limbs = []
    for _, labels in parts:
        for start, end in labels.limbs:
            limbs.append((joints.index(labels.joints[start]), joints.index(labels.joints[end])))
    return list(dict.fromkeys(limbs))


def _figures_by_image(
    parts: Sequence[_Part], joints: Sequence[str], splits: Mapping[Path, str | None]
) -> dict[Path, list[Figure]]:
    """Return each image's figures, each once. Raise if one is labelled in two ways, or is in two splits."""
    by_image: dict[Path, dict[bytes, Figure]] = defaultdict(dict)
    label_files: dict[tuple[Path, Box | int | None], Path] = {}
    for path, labels in sorted(parts, key=lambda part: splits[part.path] is None):
        for figure in reorder_joints(labels.figures, labels.joints, joints):
            by_content = by_image[figure.image]
            content = figure.points.round(2).tobytes() + repr(figure.box).encode()
            if figure.labelled.any() and content not in by_content:
                identity = (figure.image, figure.individual or figure.box)
                earlier_file = label_files.get(identity)
                if earlier_file and (earlier_file != path or labels.format == "deeplabcut"):
                    raise DataError(
                        f"{path}: {figure.name} is labelled otherwise in {earlier_file} too. Keep one of the two."
                    )
                label_files[identity] = path
            first = by_content.setdefault(content, replace(figure, split=splits[path]))
            if splits[path] and first.split != splits[path] and first.labelled.any():
                raise DataError(f"{path}: a figure in {figure.name} is in the {first.split} split too.")
    return {image: list(by_content.values()) for image, by_content in by_image.items()}


def _unlabelled_images(files: Sequence[Path], figures: Sequence[Figure]) -> list[str]:
    """Return the images without a figure that lie beside labelled ones, or among DeepLabCut's frames."""
    labelled = {figure.image for figure in figures}
    folders = {image.parent for image in labelled}
    for path in files:
        if path.parent.parent.name == "labeled-data" and not path.parent.name.endswith("_labeled"):
            folders.add(path.parent)
    return [str(path) for path in files if path.parent in folders and path not in labelled and is_image(path)]


def has_label_suffix(path: Path) -> bool:
    """Return whether a file's name ends as that of a file of labels does."""
    return path.suffix.lower() in _READERS or _is_sleap(path) or table_format(path) is not None


def read_labels(
    path: Path, root: Path, names: Sequence[str] | None, settings: KeypointsSettings | None = None
) -> list[KeypointLabels]:
    """Return the labels of the chosen categories in one file. `names` are for joints that have none."""
    settings = settings or KeypointsSettings()
    label_sets = _read(path, root, names, settings)
    if any(labels.category for labels in label_sets):
        categories.refuse_unknown(path, label_sets, settings.category)
    return [labels for labels in label_sets if categories.is_chosen(labels, settings.category)]


def _read(path: Path, root: Path, names: Sequence[str] | None, settings: KeypointsSettings) -> list[KeypointLabels]:
    """Return a file's labels by category, with their points and boxes in pixels."""
    if not has_label_suffix(path):
        raise DataError(f"{path} is no file of labels: those end in .csv, .xlsx, .slp, {', '.join(_READERS)}.")
    image_root = _image_root(root) if root == path.parent else root
    if path.suffix.lower() in _READERS:
        finder = FileFinder(images_under(image_root))
        label_sets = _READERS[path.suffix.lower()](path, cache(partial(finder.locate, folders=_image_folders(path))))
    else:
        label_sets = read_animals(path, root if _is_sleap(path) else image_root, settings)
    for index, labels in enumerate(label_sets):
        figures = apply_conventions(path, _without_namesakes(labels.figures, path.parent), labels.joints, settings)
        are_animals = any(figure.individual for figure in figures)
        labels.figures[:] = with_animal_boxes(figures, settings.box_size) if are_animals else figures
        if names and labels.format.endswith("unnamed"):
            if len(names) != len(labels.joints):
                raise SettingError(f"joints has {len(names)} names, and {path} has {len(labels.joints)} joints.")
            label_sets[index] = labels._replace(joints=names, limbs=[])
    return label_sets


def _with_unified_spellings(parts: Sequence[_Part], known: Sequence[str], spelling: Spelling) -> list[_Part]:
    written_names = [name for part in parts for name in part.labels.joints]
    names = unify_spellings(written_names, known, spelling=spelling, what="joints")
    unified = []
    for path, labels in parts:
        joints = [names[name] for name in labels.joints]
        if len(set(joints)) < len(joints):
            raise DataError(f"{path}: two joints have one name, among {', '.join(labels.joints)}.")
        pairs = [(names[one], names[other]) for one, other in labels.mirror_pairs]
        unified.append(_Part(path, labels._replace(joints=joints, mirror_pairs=pairs)))
    return unified


def _with_groups(figures: Sequence[Figure], root: Path, spelling: Spelling) -> list[Figure]:
    """Give each figure its video as its group, or else its folder.

    A folder such as `set_a/images` is no group of the scored figures if the labels split it.
    """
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
        is_shared_folder = len(splits[folder]) > 1 and _names_no_source(parts[-1])
        return None if is_shared_folder and figure.split in ("val", "test") else folder

    return [replace(figure, group=group_of(figure)) for figure in figures]


@cache
def _names_no_source(folder: str) -> bool:
    """Return whether a folder has a name such as `images`, `train` or `val2014`. `test2` may be a video."""
    return folder.casefold() in _GENERIC_FOLDERS or _YEAR.sub("", folder.casefold()) in SPLIT_OF_WORD


def _with_box(figure: Figure) -> Figure:
    return figure if figure.box else replace(figure, box=box_around(figure.points), is_box_from_points=True)


def reorder_joints(figures: Sequence[Figure], joints: Sequence[str], wanted: Sequence[str]) -> list[Figure]:
    """Return figures that have `joints` with the `wanted` joints instead. One that they lack is unlabelled."""
    if list(joints) == list(wanted):
        return list(figures)
    indices = [joints.index(name) if name in joints else -1 for name in wanted]
    return [replace(figure, points=select_points(figure.points, indices)) for figure in figures]


def _without_namesakes(figures: Sequence[Figure], folder: Path) -> list[Figure]:
    """Where two names have led to one file, keep it for the name whose folder it is in. The other image is missing."""

    def named_folder(figure: Figure) -> str:
        return PurePosixPath(figure.name.replace("\\", "/")).parent.name

    claimed = {figure.image for figure in figures if named_folder(figure) == figure.image.parent.name}
    return [
        replace(figure, image=folder / figure.name)
        if figure.image in claimed and named_folder(figure) not in ("", figure.image.parent.name)
        else figure
        for figure in figures
    ]


def _labelled_figures(image_name: str, figures: Sequence[Figure]) -> list[Figure]:
    """Return the labelled figures of one image, named after it. Where there are several, each gets a box."""
    labelled = [figure for figure in figures if figure.labelled.any() and not figure.is_crowd]
    bystanders = tuple(figure for figure in figures if figure.box and (figure.is_crowd or not figure.labelled.any()))
    if len(labelled) > 1:
        labelled = list(map(_with_box, labelled))
    is_numbered = len(labelled) > 1 or " #" in image_name
    return [
        replace(figure, name=f"{image_name} #{number}" if is_numbered else image_name, bystanders=bystanders)
        for number, figure in enumerate(labelled, 1)
    ]


def _may_hold_labels(path: Path) -> bool:
    suffix = path.suffix.lower()
    name = path.name.casefold()
    if suffix == ".json":
        if name.endswith(".log.json") or "vis_data" in path.parts:  # mmpose's logs, which have an object on each line
            return False
        return not name.startswith(("instances_", "captions_")) or not any(path.parent.glob("*keypoints*.json"))
    return suffix in _READERS and not name.startswith(_DEEPLABCUT_TABLES) and "dlc" not in name[1:]


def _image_folders(path: Path) -> list[Path]:
    """Return where a file's images usually are: `annotations/person_keypoints_val2017.json` has them in `val2017`."""
    parents = [path.parent, folder_above(path.parent)]
    set_names = dict.fromkeys([path.stem.rpartition("_")[2], path.stem])
    subfolders = [*set_names, *(f"images/{name}" for name in set_names), "", "images"]
    return [parent / name for parent in parents for name in subfolders if (parent / name).is_dir()]
