"""What a run remembers of each of its images, so that it knows them again after they have moved or been saved anew.

It holds digests and coarse sketches, and no pixels.
"""

import base64
import hashlib
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from treadle._recipes.core.splits import NAMES, is_own_data, witnesses_among
from treadle._recipes.image.samples import Sample, digest, fingerprint
from treadle._vision.duplicates import SKETCH_LENGTH, Appearance, agreement, appearance_of, near_any
from treadle.errors import RunError

T = TypeVar("T", bound=Sample)

_ROW = np.dtype([("split", "u1"), ("name", "V6"), ("group", "V4"), ("labels", "V4"), ("file", "V6"), ("pixels", "V6")])
_SPLITS = (*NAMES, None)
_MOST_ROWS, _MOST_SKETCHES = 1_500_000, 30_000
"""These keep `run.json` within its limit."""


class Content(NamedTuple):
    """Digests of a sample's labels, of its image file and of its decoded pixels; and how it looks."""

    labels: bytes
    file: bytes
    pixels: bytes
    appearance: Appearance


class Entry(NamedTuple):
    split: str | None
    """`None` for a sample that was left out."""
    name: bytes
    group: bytes
    labels: bytes
    file: bytes
    pixels: bytes

    def is_replaced_by(self, content: Content) -> bool:
        """A file may be saved anew with the same pixels, and another Pillow may decode the same file otherwise."""
        return content.labels != self.labels or (content.file != self.file and content.pixels != self.pixels)


def content_of(sample: Sample, pixels: np.ndarray, labels: bytes) -> Content:
    file = pixels_digest = _short(np.ascontiguousarray(pixels).data, 6)
    if isinstance(sample.image, Path):
        with suppress(OSError), sample.image.open("rb") as stream:
            file = hashlib.file_digest(stream, "sha256").digest()[:6]
    return Content(_short(labels, 4), file, pixels_digest, appearance_of(pixels))


def name_key(sample: Sample) -> bytes:
    return _short(ascii(sample.name).encode(), 6)


def group_key(sample: Sample) -> bytes:
    return _short(ascii(sample.group).encode(), 4)


def file_stamps(samples: Sequence[Sample]) -> str:
    """A digest that changes when any of their files is written, replaced or removed."""
    stamps = []
    for sample in samples:
        for value in (getattr(sample, field.name) for field in fields(sample)):
            if isinstance(value, Path):
                with suppress(OSError, ValueError):
                    status = value.stat()
                    stamps.append((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return digest(stamps)


def manifest_facts(samples: Sequence[Sample], contents: Mapping[str, Content], data: str) -> dict[str, Any]:
    """The facts that `Manifest` reads. Each sample has its split, or `None` if it is left out."""
    train = [sample for sample in samples if sample.split == "train"]
    facts: dict[str, Any] = {
        "witnesses": {sample.name: _middle_checksum(sample) for sample in witnesses_among(train)},
        "place": digest(str(Path(data).resolve())),
    }
    if len(samples) <= _MOST_ROWS:
        rows = [(_SPLITS.index(s.split), name_key(s), group_key(s), *contents[s.name][:3]) for s in samples]
        sketches = [contents[sample.name].appearance.sketch for sample in train[:: _sketch_stride(len(train))]]
        facts["manifest"] = base64.b64encode(np.array(rows, _ROW).tobytes()).decode()
        facts["sketches"] = base64.b64encode(zlib.compress(np.array(sketches, np.int8).tobytes())).decode()
    return facts


class Manifest:
    """A stored run's. It has no `entries` if the run has no manifest, and then goes by names and a few checksums."""

    def __init__(self, facts: Mapping[str, Any]) -> None:
        self._facts = facts
        try:
            rows = np.frombuffer(base64.b64decode(facts.get("manifest", "")), _ROW).tolist()
            self.entries = [Entry(_SPLITS[split], *digests) for split, *digests in rows]
            train = [entry for entry in self.entries if entry.split == "train"]
            self._sketched = train[:: _sketch_stride(len(train))]
            packed = base64.b64decode(facts.get("sketches", ""))
            values = zlib.decompressobj().decompress(packed, _MOST_SKETCHES * SKETCH_LENGTH)
            self._sketches = np.frombuffer(values, np.int8).reshape(len(self._sketched), SKETCH_LENGTH)
        except (ValueError, TypeError, IndexError, zlib.error):
            raise RunError("The run's run.json is damaged: its manifest of samples cannot be read.") from None
        self._by_name = {entry.name: entry for entry in self.entries}
        self._by_content = {key: entry for entry in self.entries if entry.split for key in (entry.file, entry.pixels)}

    def entry_named(self, sample: Sample) -> Entry | None:
        return self._by_name.get(name_key(sample))

    def entry_with(self, content: Content) -> Entry | None:
        """That of a sample with the same file or the same pixels, under any name."""
        return self._by_content.get(content.file) or self._by_content.get(content.pixels)

    def split_by_name(self, sample: Sample) -> str | None:
        """For the run's own data. A sample that is new to it keeps the split that the data gives it."""
        if entry := self.entry_named(sample):
            return entry.split
        return self._facts.get("held_out", {}).get(sample.name, sample.split or "train")

    def witnesses_in(self, listed: Sequence[T]) -> list[T]:
        """Those whose contents `is_own_data` needs."""
        names = {entry.name for entry in witnesses_among(self._sketched)}
        return [sample for sample in listed if name_key(sample) in names]

    def is_own_data(self, listed: Sequence[Sample], data: str, contents: Mapping[str, Content]) -> bool:
        """Whether these names mean the run's samples. Samples may have come and gone, or been saved anew, and
        another set may have the same names. In doubt it is the run's, so that no training sample is scored."""
        known = self._facts.get("witnesses", {})
        checksums = {sample.name: _middle_checksum(sample) for sample in listed if sample.name in known}
        if known and is_own_data(known, checksums):
            return True
        if not self.entries:
            names = {sample.name for sample in listed}
            has_its_names = bool(known) and names >= {*known, *self._facts.get("held_out", ())}
            return has_its_names or fingerprint(listed) == self._facts.get("data")
        if checksums and self._facts.get("place") == digest(str(Path(data).resolve())):
            return True
        rows = {entry.name: row for row, entry in enumerate(self._sketched)}
        found = [(rows[name_key(s)], contents[s.name]) for s in self.witnesses_in(listed) if s.name in contents]
        same = sum(
            content.pixels == self._sketched[row].pixels
            or agreement(content.appearance.sketch, self._sketches[row], self._sketches) > 0.7
            for row, content in found
        )
        return same > len(found) / 2

    def near_training(self, contents: Sequence[Content]) -> np.ndarray:
        """Whether each is a near copy of a training image."""
        if not contents or not self._sketched:
            return np.zeros(len(contents), bool)
        return near_any(np.stack([content.appearance.sketch for content in contents]), self._sketches)

    def trained_groups(self, samples: Sequence[Sample]) -> set[str]:
        """The groups among these that the run was trained on, if its data had groups."""
        trained = {entry.group for entry in self.entries if entry.split == "train"}
        return {s.group for s in samples if s.group and group_key(s) in trained} if len(trained) > 1 else set()


def _sketch_stride(count: int) -> int:
    return max(count - 1, 0) // _MOST_SKETCHES + 1


def _short(content: bytes | memoryview, length: int) -> bytes:
    return hashlib.sha256(content).digest()[:length]


def _middle_checksum(sample: Sample) -> int | None:
    if not isinstance(sample.image, Path):
        return zlib.crc32(sample.image.tobytes())
    with suppress(OSError), sample.image.open("rb") as file:
        file.seek(sample.image.stat().st_size // 2)
        return zlib.crc32(file.read(2**16))
    return None
