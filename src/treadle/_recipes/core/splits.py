"""Train, val and test: their names, and which of them to hold out or to score."""

import re
from collections.abc import Collection, Hashable, Mapping
from typing import Any, Protocol, TypeVar

from treadle._recipes.image.samples import Sample
from treadle.errors import SettingError

NAMES = ("train", "val", "test")
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")

T = TypeVar("T", bound=Sample)

_WITNESSES = 16


class Splitting(Protocol):
    @property
    def val_share(self) -> float: ...
    @property
    def seed(self) -> int: ...


def split_named_in(name: str) -> str | None:
    """The split in a name such as `train2017`, `person_keypoints_val` or `testannot`."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    words = [re.sub(r"(annot|images|labels|masks|data|set)$", "", word) for word in words]
    named = [SPLITS[word] for word in words if word in SPLITS]
    return "train" if {*named} == {"train", "val"} else named[-1] if named else None


def lacking(present: Collection[str | None], settings: Splitting) -> dict[str, float]:
    """The splits that are to be held out, in that order, with their shares."""
    shares = {"test": getattr(settings, "test_share", 0.0), "val": settings.val_share}
    return {name: share for name, share in shares.items() if share and name not in present}


def witnesses_among(train: Any) -> Any:
    """A few of the training samples, by whose content a run knows its own data."""
    return train[:: len(train) // _WITNESSES + 1]


def is_own_data(witnesses: Mapping[str, Hashable], found: Mapping[str, Hashable]) -> bool:
    """Both give contents by name. Samples may have come and gone, and another set may have the same names."""
    return len(witnesses.items() & found.items()) > len(witnesses) / 2


def split_to_score(asked: str | None, splits: Collection[str | None], data: str) -> str | None:
    """By default the last of the data's `splits`. `None` stands for all of data that has none."""
    present = [name for name in reversed(NAMES) if name in splits]
    if not present and asked not in (None, "test"):
        raise SettingError(f"{data} is not the run's data and has no {asked} split. Leave --split out to score it all.")
    if present and asked not in (None, *present):
        raise SettingError(f"{data} has no {asked} split. It has {', '.join(present)}.")
    return (asked or present[0]) if present else None
