"""Telling images from masks by their names, and finding which belong together."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path

from treadle.errors import DataError
from treadle.recipes.files import normalized_name
from treadle.recipes.splits import split_named_in

_MASK_FOLDER = re.compile(
    r"(train|val|test)?(masks?|labels?|labell?ed|ann|anno|annots?|annotations?|gts?|truths?|groundtruths?|targets?|"
    r"seg|segs|segmaps?|segmentations?|segmentationclass|trimaps?|manual|gtfine|gtcoarse)"
)
_IMAGE_FOLDER = re.compile(r"(train|val|test)?(im|imgs?|images?|jpegimages|photos?|inputs?|frames?|rgb|top|raw)")
_MASK_WORDS = {"mask", "masks", "label", "labels", "gt", "gtfine", "seg", "segmentation", "annotation", "annot", "ann"}
_IMAGE_WORDS = {"image", "img", "rgb", "sat", "input"}
_FILLERS = {"dir", "ground", "class", "jpeg", "png"}

_Key = tuple[str, ...]
"""What the names of an image and of its mask have in common."""
_Source = frozenset[str]
"""What a folder's path says besides "images" or "masks", such as its tile or its split."""


@dataclass
class _Files:
    """Images and masks that may belong together."""

    images: list[Path] = field(default_factory=list)
    masks: list[Path] = field(default_factory=list)


def masks_among(files: Sequence[Path], root: Path) -> set[Path]:
    """Return the files in folders for masks. If all folders or none seem to be such, those named like masks."""
    folders = {path.parent for path in files}
    mask_folders = {folder for folder in folders if _holds_masks(folder.relative_to(root))}
    if mask_folders and mask_folders != folders:
        return {path for path in files if path.parent in mask_folders}
    return {path for path in files if _is_named_as_mask(path.stem)}


def _holds_masks(folder: Path) -> bool:
    """Return whether the nearest folder that tells is one for masks. `mask_images` holds masks."""
    for words in map(_folder_words, reversed(folder.parts)):
        if any(map(_MASK_FOLDER.fullmatch, words)):
            return True
        if any(map(_IMAGE_FOLDER.fullmatch, words)):
            return False
    return False


def _is_named_as_mask(stem: str) -> bool:
    words = _words(stem)
    return bool(_MASK_WORDS & {*words[:1], *words[-2:]}) or stem.endswith("_L")


def source_of(folder: Path, root: Path) -> _Source:
    """Return what a path says besides "images" or "masks". `Tile 1/images` and `Tile 1/masks` have one source."""
    source = set()
    for path in [folder, *folder.parents][: len(folder.relative_to(root).parts)]:
        words = [word for word in _folder_words(path.name) if not _is_generic(word)]
        source.add(split_named_in(path) or " ".join(words))
    return frozenset(source - {""})


def _is_generic(word: str) -> bool:
    return bool(word in _FILLERS or _MASK_FOLDER.fullmatch(word) or _IMAGE_FOLDER.fullmatch(word))


def match_masks(images: Sequence[Path], masks: Sequence[Path], root: Path) -> dict[Path, Path]:
    """Return each image's mask. Raise if the masks that are left over would do as well: only the user can choose."""
    mask_of = _match_names(images, masks, root)
    used_masks = set(mask_of.values())
    alternatives = _match_names(list(mask_of), [mask for mask in masks if mask not in used_masks], root)
    if len(alternatives) > max(len(mask_of) / 2, 1):
        image = next(iter(alternatives))
        raise _ambiguous("masks", [mask_of[image], alternatives[image]], image)
    return mask_of


def _match_names(images: Sequence[Path], masks: Sequence[Path], root: Path) -> dict[Path, Path]:
    """Return each image's mask. Names are compared ever more loosely, each time for the files that are left."""
    folders = {path.parent for path in [*images, *masks]}
    sources = {folder: source_of(folder, root) for folder in folders}
    complete_sources = {sources[image.parent] for image in images} & {sources[mask.parent] for mask in masks}
    mask_of: dict[Path, Path] = {}
    for keys_of in (_whole_stems, _stems_without_roles, _stems_without_shared_ends, _varying_numbers):
        used_masks = set(mask_of.values())
        if len(mask_of) == len(images) or len(used_masks) == len(masks) or (mask_of and keys_of is _varying_numbers):
            break
        by_key: dict[_Key, _Files] = defaultdict(_Files)
        for image, key in keys_of(images).items():
            by_key[key].images.append(image)
        for mask, key in keys_of(masks).items():
            by_key[key].masks.append(mask)
        for namesakes in by_key.values():
            for image, mask in _match_sources(namesakes, sources, complete_sources):
                if image not in mask_of and mask not in used_masks:
                    mask_of[image] = mask
    return {image: mask_of[image] for image in images if image in mask_of}


def _match_sources(
    namesakes: _Files, sources: Mapping[Path, _Source], complete_sources: set[_Source]
) -> list[tuple[Path, Path]]:
    """Pair files of one name: those of one source, or else the only two there are, if their sources allow it."""
    by_source: dict[_Source, _Files] = defaultdict(_Files)
    for image in namesakes.images:
        by_source[sources[image.parent]].images.append(image)
    for mask in namesakes.masks:
        by_source[sources[mask.parent]].masks.append(mask)
    matches = [files for files in by_source.values() if files.images and files.masks]
    if not matches and _may_pair_across_sources(namesakes, sources, complete_sources):
        matches = [namesakes]
    for files in matches:
        if len(files.images) > 1:
            raise _ambiguous("images", files.images, files.masks[0])
        if len(files.masks) > 1:
            raise _ambiguous("masks", files.masks, files.images[0])
    return [(files.images[0], files.masks[0]) for files in matches]


def _may_pair_across_sources(files: _Files, sources: Mapping[Path, _Source], complete_sources: set[_Source]) -> bool:
    """Return whether images may take masks from elsewhere. A complete source has both, so it borrows none."""
    image_sources = [sources[image.parent] for image in files.images]
    mask_sources = [sources[mask.parent] for mask in files.masks]
    if not image_sources or not mask_sources or min(len(set(image_sources)), len(set(mask_sources))) > 1:
        return False
    if complete_sources & {image_sources[0], mask_sources[0]}:
        return False
    return not _are_siblings(image_sources[0], mask_sources[0])


def _ambiguous(setting: str, paths: Sequence[Path], partner: Path) -> DataError:
    return DataError(
        f"Both {paths[0]} and {paths[1]} could go with {partner}. Say which are the {setting}, "
        f"with a pattern such as:\n  {setting}='{_pattern_for(paths[0], paths[1])}'"
    )


def _are_siblings(first: _Source, second: _Source) -> bool:
    """Return whether these are two tiles or two splits: each has a word that the other lacks, and those are alike."""

    def shapes(words: _Source) -> set[str]:
        return {"split" if split_named_in(word) else re.sub(r"\d+", "0", word) for word in words}

    return bool(shapes(first - second) & shapes(second - first))


def _pattern_for(path: Path, other: Path) -> str:
    """Return a pattern that fits `path`, and not `other`."""
    if path.parent != other.parent:
        folder = next(name for name in reversed(path.parent.parts) if name not in other.parts)
        return f"*{folder}/*"
    last_word = re.split(r"(?=[_. -])", path.stem)[-1] if path.stem != other.stem else ""
    return f"*{last_word}{path.suffix}"


def _whole_stems(paths: Sequence[Path]) -> dict[Path, _Key]:
    return {path: (normalized_name(path.stem),) for path in paths}


def _stems_without_roles(paths: Sequence[Path]) -> dict[Path, _Key]:
    """Return keys that match `a_image` with `a_mask`, `a_L` or `a.jpg_gt`."""
    role_words = _MASK_WORDS | _IMAGE_WORDS
    keys = {}
    for path in paths:
        words = _words(re.sub(r"_L$|\.(?i:jpe?g|png|tiff?)(?=$|_)", "", path.stem))
        keys[path] = tuple(word for word in words if word not in role_words)
    return keys


def _stems_without_shared_ends(paths: Sequence[Path]) -> dict[Path, _Key]:
    """Return keys that match `21_training` with `21_manual1`.

    Words that end all the names in a folder are dropped, and so are those such as `mask` that begin them all.
    """
    by_folder = defaultdict(list)
    for path in paths:
        by_folder[path.parent].append(path)
    keys: dict[Path, _Key] = {}
    for siblings in by_folder.values():
        names = [tuple(re.split(r"[\W_]+", normalized_name(path.stem).casefold())) for path in siblings]
        while _shared_word(names, -1)[:1].isalpha():
            names = [name[:-1] for name in names]
        while _shared_word(names, 0) in _MASK_WORDS | _IMAGE_WORDS:
            names = [name[1:] for name in names]
        keys |= dict(zip(siblings, names, strict=True))
    return keys


def _shared_word(names: Sequence[_Key], index: int) -> str:
    """Return the word that all names have at this index, if each has another word too."""
    is_shared = min(map(len, names)) > 1 and len({name[index] for name in names}) == 1
    return names[0][index] if is_shared else ""


def _varying_numbers(paths: Sequence[Path]) -> dict[Path, _Key]:
    """Return the numbers that differ between names, to match `t007` with `man_seg007`, or `a_7_0000` with `a_7`."""
    numbers = {path: re.findall(r"[0-9]+", path.stem) for path in paths}
    if len(set(map(len, numbers.values()))) > 1:
        return {}
    is_varying = [len(set(column)) > 1 for column in zip(*numbers.values(), strict=True)]
    if not any(is_varying):
        return {}
    return {path: tuple(number.lstrip("0") for number in compress(numbers[path], is_varying)) for path in paths}


def _words(name: str) -> _Key:
    return tuple(re.findall(r"[^\W\d_]+|\d+", normalized_name(name).casefold()))


def _folder_words(name: str) -> _Key:
    """Return the words in a folder's name. `PedMasks` has two."""
    return _words(re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name))
