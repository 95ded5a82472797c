"""Telling whether a file's or folder's name stands for a split, as `train2017` does and `train station` does not."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from treadle._recipes.core.splits import SPLIT_OF_WORD

_DATA_WORD = re.compile(
    r"[a-z]|(annot|annotation|ann|anno|image|img|photo|picture|frame|video|label|mask|gt|ground|truth|groundtruth|seg|"
    r"segmentation|keypoint|box|bbox|boxe|instance|input|target|rgb|depth|data|dataset|set|subset|split|fold|part|"
    r"batch|sample|file|list|id|dir|folder|metadata|all|full|final|new|old|raw|extra|public|private|and|coco|voc|yolo|"
    r"jpg|jpeg|png|tif|json|xml|txt|csv|tsv|parquet|gz|pkg|slp)s?"
)
"""Words that say what kind of file or which part of the data something is, and not what it shows."""
_TAKES_ANY_NAME = ContextVar("takes_any_name", default=False)


class _Name(NamedTuple):
    split: str | None
    subject: tuple[str, ...]
    """Its words that name neither a split nor a kind of file."""
    has_split_as_suffix: bool


@contextmanager
def reading_split_names(rule: str) -> Iterator[None]:
    """Follow the setting `split_names` within this context."""
    token = _TAKES_ANY_NAME.set(rule == "any")
    try:
        yield
    finally:
        _TAKES_ANY_NAME.reset(token)


def split_named_in(name: str | Path, beside: Collection[str] = ()) -> str | None:
    """Return the split that a name stands for, or `None`.

    `train2017`, `Test Set` and `testannot` always stand for one. With other words, as in `test tube` or `cars_test`,
    the names beside it decide: it is a split if they include a plain one, such as `val`, or a counterpart, such as
    `cars_train` or `cars`. Where they do not tell, only a suffix counts, as in `person_keypoints_val`.
    With the setting `split_names=any`, every name that has such a word stands for a split.

    Args:
        name: The name of a file or a folder. Or its path, whose folder then has the names beside it.
        beside: The names beside one that is in no folder, such as a workbook's sheet.
    """
    text = name if isinstance(name, str) else name.name
    if not _parsed(text).split:
        return None
    if isinstance(name, Path) and name.is_file():
        text = name.stem
    own = _parsed(text)
    if not own.split or not own.subject or _TAKES_ANY_NAME.get():
        return own.split
    listed = _names_beside(name) if isinstance(name, Path) else None
    are_splits = _are_splits(listed or frozenset({text, *beside}))
    return own.split if are_splits or (are_splits is None and own.has_split_as_suffix) else None


def is_among_subjects(folder: Path) -> bool:
    """Return whether a folder is called `train`, and the others beside it are no splits, such as `car` and `bus`."""
    if folder.name.casefold() != "train" or _TAKES_ANY_NAME.get():
        return False
    return _are_splits((_names_beside(folder) or frozenset()) - {folder.name}) is False


def may_name_scored_split(name: str) -> bool:
    """Return whether a name may stand for val or test as well as for a subject."""
    split, subject, _ = _parsed(name)
    return split in ("val", "test") and bool(subject)


@lru_cache(maxsize=4096)
def _parsed(name: str) -> _Name:
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    stems = [re.sub(r"(annot|images|labels|masks|data|set)$", "", word) for word in words]
    telling = [
        stem if stem in SPLIT_OF_WORD else word
        for word, stem in zip(words, stems, strict=True)
        if not _DATA_WORD.fullmatch(word)
    ]
    named = [SPLIT_OF_WORD[word] for word in telling if word in SPLIT_OF_WORD]
    subject = tuple(word for word in telling if word not in SPLIT_OF_WORD)
    if not named:
        return _Name(None, subject, has_split_as_suffix=False)
    split = "train" if set(named) == {"train", "val"} else named[-1]
    return _Name(split, subject, has_split_as_suffix=telling[-1] in SPLIT_OF_WORD and " " not in name)


@lru_cache(maxsize=64)
def _are_splits(names: frozenset[str]) -> bool | None:
    """Return whether these names are of splits, or of subjects such as classes. `None` if they do not tell."""
    splits_of_subject = defaultdict(set)
    for split, subject, _ in map(_parsed, names):
        splits_of_subject[subject].add(split)
    plain = splits_of_subject.pop((), set()) - {None}
    if plain or any(len(splits) > 1 for splits in splits_of_subject.values()):
        return True
    return False if any(None in splits for splits in splits_of_subject.values()) else None


def _names_beside(path: Path) -> frozenset[str] | None:
    with suppress(OSError):
        return _names_in(path.parent.absolute(), None if path.is_dir() else path.suffix, path.parent.stat().st_mtime_ns)
    return None


@lru_cache(maxsize=64)
def _names_in(folder: Path, suffix: str | None, _modified: int) -> frozenset[str]:
    """Return the folders, or the files with a suffix. Each image asks for them, so they are kept until a change."""
    paths = (path for path in folder.iterdir() if not path.name.startswith((".", "__")))
    if suffix is None:
        return frozenset(path.name for path in paths if path.is_dir())
    return frozenset(path.stem for path in paths if path.suffix == suffix)
