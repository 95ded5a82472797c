"""What the image recipes' samples have in common, and how they are dealt into splits."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from torch.utils.data import Dataset

from treadle._vision.decoding import Photo
from treadle._vision.files import images_under
from treadle.errors import DataError

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")

Report = Callable[[str, Sequence[str]], None]
"""Tells the user of a kind of fault, and of the files that have it."""


@dataclass(frozen=True)
class Sample:
    name: str
    """Its path within the data, which stays the same when the data moves."""
    image: Any = field(compare=False)
    _: KW_ONLY
    split: str | None = None
    group: str | None = None

    @property
    def source(self) -> str:
        """The name of its image, which other samples may share."""
        return self.name

    def mark(self) -> tuple[Any, ...]:
        """What must be the same at a resume."""
        return (self.name,)


T = TypeVar("T", bound=Sample)


class Samples(Dataset, Generic[T]):
    def __init__(self, samples: Sequence[T]) -> None:
        self.samples, self.fingerprint = samples, fingerprint(samples)

    def __len__(self) -> int:
        return len(self.samples)

    def sample_name(self, index: int) -> str:
        return self.samples[index].name


def photo_decoder(side: int, facts: Mapping[str, Any]) -> Photo:
    """A stored run that does not say how it shrinks images did so with Pillow's filter."""
    return Photo(side, filtered="shrinking" not in facts)


def fingerprint(samples: Iterable[Sample]) -> str:
    return digest([sample.mark() for sample in samples])


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def split_named_in(name: str) -> str | None:
    """The split in a name such as `train2017`, `person_keypoints_val` or `testannot`."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    words = [re.sub(r"(annot|images|labels|masks|data|set)$", "", word) for word in words]
    named = [SPLITS[word] for word in words if word in SPLITS]
    return "train" if {*named} == {"train", "val"} else named[-1] if named else None


class Splitting(Protocol):
    @property
    def val_share(self) -> float: ...
    @property
    def test_share(self) -> float: ...
    @property
    def seed(self) -> int: ...


def held_out(
    samples: Sequence[T], settings: Splitting, say: Callable[[str], None], *, by_group: bool = True, least: int = 1
) -> list[T]:
    """Every sample in a split. Those that the data lacks are taken from the training samples, in whole groups: at
    least `least` for each."""
    dealt = [replace(sample, split=sample.split or "train") for sample in samples]
    shares = {"test": settings.test_share, "val": settings.val_share}
    shares = {name: share for name, share in shares.items() if share and all(s.split != name for s in dealt)}
    train = [sample for sample in dealt if sample.split == "train"]
    by_group = by_group and len({sample.group for sample in train}) > len(shares)
    key = {s.name: (by_group and s.group) or s.source for s in train}
    sizes = Counter(key.values())
    order = sorted(sizes, key=lambda group: digest((settings.seed, group)))
    homes: dict[str, str] = {}
    for place, (split, share) in enumerate(shares.items()):
        wanted, taken = share * len(train), list[str]()
        spare = len(order) - (len(shares) - place)  # one stays for training, and one for each later split
        for group in order:  # one that overshoots by much is passed over
            if len(taken) < spare and wanted > sizes[group] / 2:
                taken.append(group)
                wanted -= sizes[group]
        rest = sorted((group for group in order if group not in taken), key=lambda group: abs(sizes[group] - least))
        taken += rest[: max(min(least, spare) - len(taken), 0)]
        if train and not taken:
            raise DataError(f"There are too few images to hold any out as the {split} split.")
        homes |= dict.fromkeys(taken, split)
        order = [group for group in order if group not in homes]
        if by_group and any(sample.group in taken for sample in train):
            say(f"Held out whole as {split}: {', '.join(taken[:8])}{', ...' if taken[8:] else ''}.")
    return [replace(s, split=homes.get(key[s.name], "train")) if s.split == "train" else s for s in dealt]


def images_to_predict(source: str, *own: Path) -> list[Path]:
    """A file, or a folder's images but for those in the places that the prediction itself writes to."""
    path, written = Path(source), [place.resolve() for place in own]
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    if not path.is_dir():
        return [path]
    found = [file for file in images_under(path) if not any(map(file.resolve().is_relative_to, written))]
    if not found:
        raise DataError(f"{path} holds no images.")
    return found
