"""The splits that the data gives its images: by lists such as `ImageSets/Main/val.txt`, or by folders."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from treadle.errors import DataError
from treadle.recipes.files import FileFinder, locate
from treadle.recipes.splits import SPLIT_NAMES
from treadle.recipes.tables import read_text
from treadle.vision.annotations import split_lists, split_of_folders

from .folder import DataFolder, LabelledImage
from .yolo import configured_splits


def with_splits(images: Sequence[LabelledImage], folder: DataFolder) -> list[LabelledImage]:
    """Give the images their splits. If lists give those, return only the images that are listed."""
    configured = configured_splits(folder)
    folder_splits = {path: split for path, split in configured.items() if path.is_dir()}
    has_training_folder = "train" in folder_splits.values() and folder.settings.named_splits
    strays = set()
    for image in images:
        around = next((folder_splits[parent] for parent in image.path.parents if parent in folder_splits), None)
        image.split = image.split or around or split_of_folders([image.path, image.source], folder.root)
        if has_training_folder and not around and image.split in (None, "train"):
            strays.add(image.path)
    kept = _listed(images, {path: split for path, split in configured.items() if path.is_file()}, folder)
    strays -= {image.path for image in kept if image.split in ("val", "test")}
    folder.report("image(s) are in no folder that the YAML file names, and are left out", sorted(map(str, strays)))
    return [image for image in kept if image.path not in strays]


def _listed(
    images: Sequence[LabelledImage], lists: Mapping[Path, str | None], folder: DataFolder
) -> list[LabelledImage]:
    """Return the images in the splits of the lists: the one that is the data, or the YAML file's, or any."""
    sources = {image.source for image in images}
    if folder.data.suffix.lower() in (".txt", ".lst") and folder.data.is_file():
        lists = {folder.data: None}
    elif not folder.settings.named_splits:
        return list(images)
    elif not lists:
        lists = split_lists([path for path in folder.others if path not in sources], "Main")
        if {image.split for image in images} >= set(lists.values()):
            return list(images)
    listed = _listed_splits(lists, images, folder)
    if not listed and folder.data not in lists:
        return list(images)

    def is_wanted(image: LabelledImage) -> bool:
        if image.path in listed or folder.data in lists:
            return image.path in listed
        return (image.split or "train") not in lists.values()

    folder.report(
        "image(s) are in no list, and are left out", [str(image.path) for image in images if not is_wanted(image)]
    )
    kept = list(filter(is_wanted, images))
    for image in kept:
        image.split = listed.get(image.path) or image.split
    return kept


def last_splits(members: Mapping[str | None, set[Path]], folder: DataFolder) -> dict[Path, str | None]:
    """Return each image's split. One that is in several stays in the last of train, val and test, as a copy does.

    A split that only repeats an earlier one is none.
    """
    splits: dict[Path, str | None] = dict.fromkeys(members.get(None, ()))
    seen: list[set[Path]] = []
    moved = []
    for split in SPLIT_NAMES:
        images = members.get(split, set())
        if images and images in seen:
            folder.add_finding(f"The {split} split only repeats another, so it is taken for none.")
            continue
        moved += [f"{image} ({splits[image]} and {split})" for image in sorted(images) if splits.get(image)]
        splits |= dict.fromkeys(images, split)
        seen.append(images)
    folder.report("image(s) are in two splits, and are kept only in the later", moved)
    return splits


def _listed_splits(
    lists: Mapping[Path, str | None], images: Sequence[LabelledImage], folder: DataFolder
) -> dict[Path, str | None]:
    finder = FileFinder(image.path for image in images)
    labelled = {image.path for image in images}
    members = defaultdict(set)
    unknown = []
    for path, split in lists.items():
        for number, line in enumerate(map(str.strip, read_text(path).split("\n")), 1):
            if not line or line.startswith("#"):
                continue
            exact = locate(line, [path.parent, folder.root])
            found = [exact] if exact in labelled else _named_by(line, finder, path)
            if len(found) > 1:
                raise DataError(f"{path}, line {number}: {line[:200]!r} could be {found[0]} or {found[1]}.")
            if found:
                members[split].add(found[0])
            else:
                unknown.append(f"{path}, line {number}: {line[:200]}")
    folder.report("line(s) name no labelled image, and are left out", unknown)
    return last_splits(members, folder)


def _named_by(line: str, finder: FileFinder, list_file: Path) -> list[Path]:
    """Return the images that a line may name. Of several, those nearest to the list count, as in `VOC2007`."""
    matches = (find(name) for name in (line, line.split()[0]) for find in (finder.candidates, finder.by_stem))
    found = next(filter(None, matches), [])
    for parent in list_file.parents if len(found) > 1 else ():
        if within := [image for image in found if image.is_relative_to(parent)]:
            return within
    return found
