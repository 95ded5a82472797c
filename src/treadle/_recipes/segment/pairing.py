"""Telling images from masks by their names, and finding which belong together."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path

from treadle._recipes.core.splits import split_named_in
from treadle._vision.files import composed
from treadle.errors import DataError

_MASK_FOLDER = re.compile(
    r"(train|val|test)?(masks?|labels?|labell?ed|ann|anno|annots?|annotations?|gts?|truths?|groundtruths?|targets?|"
    r"seg|segs|segmaps?|segmentations?|segmentationclass|trimaps?|manual|gtfine|gtcoarse)"
)
_IMAGE_FOLDER = re.compile(r"(train|val|test)?(im|imgs?|images?|jpegimages|photos?|inputs?|frames?|rgb|top|raw)")
_MASK_WORDS = {"mask", "masks", "label", "labels", "gt", "gtfine", "seg", "segmentation", "annotation", "annot", "ann"}
_IMAGE_WORDS = {"image", "img", "rgb", "sat", "input"}
_FILLERS = {"dir", "ground", "class", "jpeg", "png"}

Key = tuple[str, ...]


def masks_among(files: Sequence[Path], root: Path) -> set[Path]:
    """Those in folders for masks. If all folders or none seem to be such, those that are named like masks."""
    folders = {path.parent for path in files}
    own = {folder for folder in folders if _holds_masks(folder.relative_to(root))}
    return {path for path in files if (path.parent in own if own and own != folders else _is_named_as_mask(path.stem))}


def _holds_masks(folder: Path) -> bool:
    """By the nearest folder that says. `mask_images` holds masks."""
    for words in map(_folder_words, reversed(folder.parts)):
        is_masks, is_images = (any(map(kind.fullmatch, words)) for kind in (_MASK_FOLDER, _IMAGE_FOLDER))
        if is_masks or is_images:
            return is_masks
    return False


def _is_named_as_mask(stem: str) -> bool:
    words = _words(stem)
    return bool(_MASK_WORDS & {*words[:1], *words[-2:]}) or stem.endswith("_L")


def place_of(folder: Path) -> frozenset[str]:
    """What a folder's path says besides "images" or "masks": `Tile 1/images` and `Tile 1/masks` are in one place."""
    found = set()
    for part in folder.parts:
        words = [w for w in _folder_words(part) if not (_MASK_FOLDER.fullmatch(w) or _IMAGE_FOLDER.fullmatch(w))]
        found |= {split_named_in(part) or " ".join(word for word in words if word not in _FILLERS)}
    return frozenset(found - {""})


def paired(images: Sequence[Path], masks: Sequence[Path], root: Path) -> dict[Path, Path]:
    """Each image's mask. If the masks that are left over would do as well, only the user can choose."""
    found = _paired(images, masks, root)
    used = set(found.values())
    rivals = _paired(list(found), [mask for mask in masks if mask not in used], root)
    if len(rivals) > max(len(found) / 2, 1):
        image = next(iter(rivals))
        raise _ambiguous("masks", [found[image], rivals[image]], image)
    return found


def _paired(images: Sequence[Path], masks: Sequence[Path], root: Path) -> dict[Path, Path]:
    """Names are compared ever more loosely, each time for the files that are left."""
    found: dict[Path, Path] = {}
    places = {folder: place_of(folder.relative_to(root)) for folder in {path.parent for path in [*images, *masks]}}
    complete = {places[path.parent] for path in images} & {places[path.parent] for path in masks}
    for naming in (_as_they_are, _without_roles, _without_shared_ends, _by_number):
        taken = set(found.values())
        if len(found) == len(images) or len(taken) == len(masks) or (found and naming is _by_number):
            break
        by_key: dict[Key, tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
        for side, paths in enumerate((images, masks)):
            for path, key in naming(paths).items():
                by_key[key][side].append(path)
        for own_images, own_masks in by_key.values():
            for image, mask in _closest(own_images, own_masks, places, complete):
                if image not in found and mask not in taken:
                    found[image] = mask
    return {image: found[image] for image in images if image in found}


def _closest(
    images: list[Path], masks: list[Path], places: Mapping[Path, frozenset[str]], complete: set[frozenset[str]]
) -> list[tuple[Path, Path]]:
    """Among files of one name: those in the same place, or else the only two there are, if their places allow it.
    A `complete` place has images and masks of its own, so it borrows none."""
    by_place: dict[frozenset[str], tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
    for side, paths in enumerate((images, masks)):
        for path in paths:
            by_place[places[path.parent]][side].append(path)
    groups = [group for group in by_place.values() if all(group)]
    if not groups and images and masks and 1 in (len({places[p.parent] for p in side}) for side in (images, masks)):
        one, other = places[images[0].parent], places[masks[0].parent]
        groups = [] if complete & {one, other} or _are_siblings(one, other) else [(images, masks)]
    for own_images, own_masks in groups:
        for kind, paths in (("images", own_images), ("masks", own_masks)):
            if len(paths) > 1:
                raise _ambiguous(kind, paths, own_masks[0] if kind == "images" else own_images[0])
    return [(own_images[0], own_masks[0]) for own_images, own_masks in groups]


def _ambiguous(kind: str, paths: Sequence[Path], partner: Path) -> DataError:
    return DataError(
        f"Both {paths[0]} and {paths[1]} could go with {partner}. Say which are the {kind}, with a pattern such as:\n"
        f"  {kind}='{_pattern(paths[0], paths[1])}'"
    )


def _are_siblings(one: frozenset[str], other: frozenset[str]) -> bool:
    """Two tiles, or two splits: each has a word that the other lacks, and these are of one kind."""
    kinds = [
        {"split" if split_named_in(word) else re.sub(r"\d+", "0", word) for word in words}
        for words in (one - other, other - one)
    ]
    return bool(kinds[0] & kinds[1])


def _pattern(path: Path, rival: Path) -> str:
    if path.parent != rival.parent:
        return f"*{next(part for part in reversed(path.parent.parts) if part not in rival.parts)}/*"
    return f"*{re.split(r'(?=[_. -])', path.stem)[-1] if path.stem != rival.stem else ''}{path.suffix}"


def _as_they_are(paths: Sequence[Path]) -> dict[Path, Key]:
    return {path: (composed(path.stem),) for path in paths}


def _without_roles(paths: Sequence[Path]) -> dict[Path, Key]:
    def key(path: Path) -> Key:
        words = _words(re.sub(r"_L$|\.(?i:jpe?g|png|tiff?)(?=$|_)", "", path.stem))
        return tuple(word for word in words if word not in _MASK_WORDS | _IMAGE_WORDS)

    return {path: key(path) for path in paths}


def _without_shared_ends(paths: Sequence[Path]) -> dict[Path, Key]:
    """`21_training` and `21_manual1`: whatever words end, or begin, all the names in a folder. Not numbers."""
    folders = defaultdict(list)
    for path in paths:
        folders[path.parent].append(path)
    keys: dict[Path, Key] = {}
    for own in folders.values():
        names = [tuple(re.split(r"[\W_]+", composed(path.stem).casefold())) for path in own]
        for end, rest in ((-1, slice(-1)), (0, slice(1, None))):
            while min(map(len, names)) > 1 and len({name[end] for name in names}) == 1 and names[0][end][:1].isalpha():
                if end == 0 and not {names[0][0]} & (_MASK_WORDS | _IMAGE_WORDS):
                    break
                names = [name[rest] for name in names]
        keys |= dict(zip(own, names, strict=True))
    return keys


def _by_number(paths: Sequence[Path]) -> dict[Path, Key]:
    """`t007` and `man_seg007`, or `case_7_0000` and `case_7`: the numbers that differ between the names."""
    numbers = {path: re.findall(r"[0-9]+", path.stem) for path in paths}
    if len(set(map(len, numbers.values()))) > 1:
        return {}
    is_telling = [len(set(column)) > 1 for column in zip(*numbers.values(), strict=True)]
    keys = {path: tuple(n.lstrip("0") for n in compress(own, is_telling)) for path, own in numbers.items()}
    return keys if any(is_telling) else {}


def _words(name: str) -> Key:
    return tuple(re.findall(r"[^\W\d_]+|\d+", composed(name).casefold()))


def _folder_words(name: str) -> Key:
    """`PedMasks` is two words."""
    return _words(re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name))
