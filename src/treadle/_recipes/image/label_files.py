"""Matching files of labels to their images, and finding the splits that names, folders and lists give them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from treadle._formats.file_names import normalized_name
from treadle._recipes.core.split_names import is_among_subjects, split_named_in
from treadle._recipes.core.splits import SPLIT_OF_WORD
from treadle._vision.annotations.image_finder import ImageFinder
from treadle._vision.annotations.shapes import AnnotatedImage, Annotations
from treadle._vision.files import name_within

_Key = TypeVar("_Key")


class FoundImage(NamedTuple):
    """An annotated image, with its file.

    Args:
        export: The annotations that have it.
        image: What they say of it.
        path: Its file, or None if that is not here.
        split: The split that the export's name or the image's subset gives, if any.
    """

    export: Annotations
    image: AnnotatedImage
    path: Path | None
    split: str | None


def find_annotated(exports: Sequence[Annotations], images: Sequence[Path], root: Path) -> Iterator[FoundImage]:
    """Yield `(export, image, path, split)` for each annotated image. `path` is None if its file is not here.

    Args:
        exports: The results of `read_annotations` for one data set.
        images: The image files that are here.
        root: The data's folder.
    """
    finder = ImageFinder(images, root)
    stems = {export.path: export.path.stem for export in exports if export.format not in ("LabelMe", "VOC")}
    file_splits = _named_splits(stems)
    subsets = _named_splits({image.subset: image.subset or "" for export in exports for image in export.images})
    for export in exports:
        for image in export.images:
            split = subsets.get(image.subset) or file_splits.get(export.path)
            is_likelier = partial(_is_in_split, root=root, split=split or split_named_in(export.path))
            yield FoundImage(export, image, finder.find(image.name, export, is_likelier), split)


def split_of_folders(files: Iterable[Path], root: Path) -> str | None:
    """Return the split that the nearest folder around the files is named after, if any is.

    Args:
        files: Such as an image and its labels. The first one's folders come first.
        root: The data's folder, whose own name does not count.
    """
    for file in files:
        folders = [root / folder for folder in Path(name_within(file, root)).parents[:-1]]
        named = [folder for folder in folders if split_named_in(folder)]
        if len(named) > 1 and is_among_subjects(named[0]):  # as the class in `val/train`
            del named[0]
        if named:
            return split_named_in(named[0])
    return None


def split_lists(files: Iterable[Path], voc_folder: str) -> dict[Path, str]:
    """Return the lists such as `train.txt` and `val_list.txt`, with their splits. `trainval.txt` yields to the first.

    Args:
        files: Those of the data.
        voc_folder: Pascal VOC has lists for several tasks. Those in the folder of this name, such as `Main`, are taken.
    """
    text_files = [path for path in files if path.suffix.lower() in (".txt", ".lst")]
    lists = {path: split for path in text_files if (split := _split_listed_in(path))}
    lists = {path: split for path, split in lists.items() if path.parent.name == voc_folder} or lists
    if any(split == "train" and "val" not in path.stem for path, split in lists.items()):
        return {path: split for path, split in lists.items() if not (split == "train" and "val" in path.stem)}
    return lists


def fits_pattern(relative_path: Path, pattern: str | None) -> bool:
    """Return whether a path fits a user's pattern, in any letter case.

    Args:
        relative_path: A file's path within the data.
        pattern: It may begin at any folder. A folder's name stands for all within it. No path fits None.
    """
    pattern = normalized_name(pattern or "").replace("\\", "/").removeprefix("./").strip("/").casefold()
    if not pattern:
        return False
    name = "/" + normalized_name(relative_path.as_posix()).casefold()
    return fnmatchcase(name, f"*/{pattern}") or fnmatchcase(name, f"*/{pattern}/*")


def _split_listed_in(path: Path) -> str | None:
    name = re.sub(r"[_-]?(list|files|ids)$", "", path.stem.casefold())
    return "train" if name in ("trainval", "train_val") else SPLIT_OF_WORD.get(name)


def _is_in_split(image: Path, root: Path, split: str | None) -> bool:
    return split_of_folders([image], root) == split


def _named_splits(names: Mapping[_Key, str]) -> dict[_Key, str | None]:
    """Return the split in each name, if they name several. A lone `test.json` is all the data there is."""
    splits = {key: split_named_in(name, names.values()) for key, name in names.items()}
    return splits if len(set(splits.values())) > 1 else {}
