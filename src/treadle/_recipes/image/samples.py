"""What the image recipes' samples have in common."""

import hashlib
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from torch.utils.data import Dataset

from treadle._vision.bands import Bands, Reduced
from treadle._vision.cache import Decoder, try_each
from treadle._vision.decoding import upright_size
from treadle._vision.files import images_under
from treadle._vision.former import PillowPhoto
from treadle.errors import DataError

Say = Callable[[str], None]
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
    cluster: str | None = field(default=None, compare=False)
    """Shared by samples that are not independent: those of a group, and copies. The split fills it in."""

    @property
    def source(self) -> str:
        """The name of its image, which other samples may share."""
        return self.name

    @property
    def stratum(self) -> str | None:
        """Its class, if each split is to have its share of every class."""
        return None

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

    def sample_group(self, index: int) -> str:
        sample = self.samples[index]
        return sample.cluster or sample.source


def photo_decoder(side: int, facts: Mapping[str, Any]) -> Decoder:
    """Shrinks an image's shorter side to `side`.

    A run with `reader=pillow` has no facts on bands. Its fact `shrinking` says whether Pillow's filter is used.
    """
    if "value_type" in facts:
        return Reduced(Bands.stored(facts), side)
    return PillowPhoto(side, filtered=facts["shrinking"] == "filtered")


def usual_aspect(files: Sequence[Path]) -> float:
    """The median width over height of some of them."""
    sizes = [size for size in try_each(upright_size, files[:: len(files) // 500 + 1]) if isinstance(size, tuple)]
    return statistics.median([width / height for width, height in sizes] or [1])


def bands_in_words(facts: Mapping[str, Any]) -> str:
    """What follows the classes or identities that were found, unless the images are ordinary ones."""
    words = f", in {facts['bands']} bands" if facts.get("bands", 3) != 3 else ""
    if ranges := facts.get("ranges"):
        words += f", with values from {min(low for low, _ in ranges):.6g} to {max(high for _, high in ranges):.6g}"
    return words


def fingerprint(samples: Iterable[Sample]) -> str:
    return digest([sample.mark() for sample in samples])


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def images_to_predict(source: str) -> list[Path]:
    """Return the file, or the images in the folder."""
    path = Path(source)
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    if not path.is_dir():
        return [path]
    found = list(images_under(path))
    if not found:
        raise DataError(f"{path} holds no images.")
    return found
