"""Telling images from masks by their names, and finding which belong together."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from treadle._recipes.samples import split_named_in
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


def is_mask(relative: Path) -> bool:
    """By the nearest folder that says which it holds, or else by a word at either end of the file's name."""
    words = _words(relative.stem)
    if len(words) > 1 and (_MASK_WORDS & {words[0], words[-1], words[-2]} or relative.stem.endswith("_L")):
        return True
    for folder in reversed(relative.parent.parts):
        for word in reversed(_folder_words(folder)):
            if _MASK_FOLDER.fullmatch(word) or _IMAGE_FOLDER.fullmatch(word):
                return bool(_MASK_FOLDER.fullmatch(word))
    return words in (("mask",), ("label",))


def place_of(folder: Path) -> frozenset[str]:
    """What a folder's path says besides "images" or "masks": `Tile 1/images` and `Tile 1/masks` are in one place."""
    found = set()
    for part in folder.parts:
        words = [w for w in _folder_words(part) if not (_MASK_FOLDER.fullmatch(w) or _IMAGE_FOLDER.fullmatch(w))]
        found |= {split_named_in(part) or " ".join(word for word in words if word not in _FILLERS)}
    return frozenset(found - {""})


def paired(images: Sequence[Path], masks: Sequence[Path], root: Path) -> dict[Path, Path]:
    """Each image's mask. Names are compared ever more loosely, each time among the files that are left."""
    found: dict[Path, Path] = {}
    places = {folder: place_of(folder.relative_to(root)) for folder in {path.parent for path in [*images, *masks]}}
    namings: list[Callable[[Sequence[Path]], dict[Path, Key]]] = [_as_they_are, _without_roles, _without_shared_ends]
    for naming in namings:
        image_keys, mask_keys = naming(images), naming(masks)
        taken = set(found.values())
        by_key: dict[Key, tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
        for side, paths, keys in ((0, images, image_keys), (1, masks, mask_keys)):
            for path in paths:
                by_key[keys[path]][side].append(path)
        for own_images, own_masks in by_key.values():
            for image, mask in _closest(own_images, own_masks, places):
                if image not in found and mask not in taken:
                    found[image] = mask
    return {image: found[image] for image in images if image in found}


def _closest(images: list[Path], masks: list[Path], places: dict[Path, frozenset[str]]) -> list[tuple[Path, Path]]:
    """Among files of one name: those in the same place, or else the only two there are, if their places allow it."""
    by_place: dict[frozenset[str], tuple[list[Path], list[Path]]] = defaultdict(lambda: ([], []))
    for side, paths in enumerate((images, masks)):
        for path in paths:
            by_place[places[path.parent]][side].append(path)
    groups = [group for group in by_place.values() if all(group)]
    if not groups and images and masks and 1 in (len({places[p.parent] for p in side}) for side in (images, masks)):
        one, other = places[images[0].parent], places[masks[0].parent]
        is_apart = any(places[m.parent] == one for m in masks) or _are_siblings(one, other)
        groups = [] if is_apart else [(images, masks)]
    for own_images, own_masks in groups:
        for kind, paths in (("images", own_images), ("masks", own_masks)):
            if len(paths) > 1:
                partner = own_masks[0] if kind == "images" else own_images[0]
                raise DataError(
                    f"Both {paths[0]} and {paths[1]} could go with {partner}. Say which are the {kind}, with a "
                    f"pattern such as:\n  {kind}='{_pattern(paths[0], paths[1])}'"
                )
    return [(own_images[0], own_masks[0]) for own_images, own_masks in groups]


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


def _words(name: str) -> Key:
    return tuple(re.findall(r"[^\W\d_]+|\d+", composed(name).casefold()))


def _folder_words(name: str) -> Key:
    """`PedMasks` is two words."""
    return _words(re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name))
