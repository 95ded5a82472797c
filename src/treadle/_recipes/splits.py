"""Train, val and test: their names, holding out those that the data lacks, and finding them again to score."""

import math
import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from treadle._recipes.samples import Sample, Say, digest
from treadle.errors import DataError, SettingError

NAMES = ("train", "val", "test")
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")

T = TypeVar("T", bound=Sample)

_WITNESSES = 16


class Splitting(Protocol):
    @property
    def val_share(self) -> float: ...
    @property
    def test_share(self) -> float: ...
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
    shares = {"test": settings.test_share, "val": settings.val_share}
    return {name: share for name, share in shares.items() if share and name not in present}


def held_out(samples: Sequence[T], settings: Splitting, say: Say, *, by_group: bool = True, least: int = 1) -> list[T]:
    """Every sample in a split. Those that the data lacks are taken from the training samples, in whole groups: at
    least `least` for each."""
    dealt = [replace(sample, split=sample.split or "train") for sample in samples]
    shares = lacking({sample.split for sample in dealt}, settings)
    train = [sample for sample in dealt if sample.split == "train"]
    by_group = by_group and len({sample.group for sample in train}) > len(shares)
    key = {s.name: (by_group and s.group) or s.source for s in train}
    sizes = Counter(key.values())
    order = _shuffled(sizes, settings.seed)
    homes: dict[str, str] = {}
    for place, (split, share) in enumerate(shares.items()):
        wanted, taken = share * len(train), list[str]()
        spare = len(order) - (len(shares) - place)  # one stays for training, and one for each later split
        for group in order:  # one that overshoots by much is passed over
            if len(taken) < spare and wanted > sizes[group] / 2:
                taken.append(group)
                wanted -= sizes[group]
        homes |= dict.fromkeys(taken, split)
        rest = sorted((group for group in order if group not in homes), key=lambda group: abs(sizes[group] - least))
        taken += rest[: max(min(least, spare) - len(taken), 0)]
        if train and not taken:
            raise DataError(f"There are too few images to hold any out as the {split} split.")
        homes |= dict.fromkeys(taken, split)
        order = [group for group in order if group not in homes]
        if by_group and any(homes.get(sample.group or "") == split for sample in train):
            say(f"Held out whole as {split}: {', '.join(taken[:8])}{', ...' if taken[8:] else ''}.")
    return [replace(s, split=homes.get(key[s.name], "train")) if s.split == "train" else s for s in dealt]


def stratified(groups: Mapping[str, Sequence[Hashable]], share: float, seed: int) -> set[str]:
    """Whole groups that hold `share` of each class, and never all of one. `groups` has their members' classes."""
    left = Counter(label for own in groups.values() for label in own)
    wanted = Counter({label: math.ceil(share * count - 1e-9) for label, count in left.items()})
    held = set()
    for group in _shuffled(groups, seed):
        counts = Counter(groups[group])
        if wanted[counts.most_common(1)[0][0]] > 0 and all(left[label] > count for label, count in counts.items()):
            held.add(group)
            left.subtract(counts)
            wanted.subtract(counts)
    return held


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


def _shuffled(groups: Iterable[str], seed: int) -> list[str]:
    return sorted(groups, key=lambda name: digest((seed, name)))
