"""What a run remembers of each of its images, so that it knows them again after they have moved or been saved anew.

It holds short digests, and grey thumbnails of 16 x 16 values.
"""

import hashlib
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

import numpy as np

from treadle._recipes.core.digests import digest, stamps_digest
from treadle._recipes.core.splits import has_most_probes, probe_samples_among
from treadle._recipes.core.splitting import Copies, SplitItem, find_copies
from treadle._recipes.core.splitting.record import (
    SPLIT_OF_CODE,
    decode_array,
    decode_compressed_array,
    encode_array,
    first_split,
    reading_record,
    split_code,
)
from treadle._recipes.image.facts import ManifestFacts
from treadle._recipes.image.footage import copies_mode
from treadle._recipes.image.samples import Sample, fingerprint
from treadle._vision.duplicates import APPEARANCE, agreement, appearance_of, near_copy_images
from treadle._vision.frame_sequences import Videos, find_videos
from treadle._vision.neighbours import NearCopies
from treadle._vision.video.frame_paths import file_of

T = TypeVar("T", bound=Sample)

_DIGESTS = [("name", "V6"), ("group", "V4"), ("labels", "V4"), ("file", "V6"), ("pixels", "V6")]
_ROW = np.dtype([("split", "u1"), *_DIGESTS, ("is_inherited", "?"), ("has_appearance", "?")])
_MAX_ROWS = 1_500_000
_MAX_APPEARANCES = 30_000
"""Of the run's own images, and again of inherited ones. Both limits keep `run.json` within its own."""
_MIN_AGREEMENT = 0.7
"""With less, a file is not the picture that the run knew by its name."""


class Content(NamedTuple):
    """Digests of a sample's labels, of its image file and of its decoded pixels; and how it looks."""

    labels: bytes
    file: bytes
    pixels: bytes
    appearance: np.ndarray


class Entry(NamedTuple):
    """One sample that a run remembers."""

    split: str | None
    """`None` for a sample that was left out."""
    name: bytes
    group: bytes
    labels: bytes
    file: bytes
    pixels: bytes
    is_inherited: bool
    """Whether it is a sample of the run that this one started from."""
    appearance: np.ndarray | None

    def has_image_of(self, content: Content) -> bool:
        """A file may be saved anew with the same pixels, and another Pillow may decode the same file otherwise."""
        return content.file == self.file or content.pixels == self.pixels

    def is_replaced_by(self, content: Content) -> bool:
        return content.labels != self.labels or not self.has_image_of(content)


class Match(NamedTuple):
    """What a run knows of an image."""

    split: str | None
    """The first of train, val and test that had it, or a copy of it."""
    is_namesake: bool = False
    """Whether it is the picture that the run had under the same name."""


def content_of(sample: Sample, pixels: np.ndarray, labels: bytes) -> Content:
    """Return the content of a sample, given its decoded pixels and all of its labels."""
    pixels_digest = _short_digest(np.ascontiguousarray(pixels).data, 6)
    file_digest = pixels_digest
    if isinstance(sample.image, Path):
        with suppress(OSError), sample.image.open("rb") as stream:
            file_digest = hashlib.file_digest(stream, "sha256").digest()[:6]
    return Content(_short_digest(labels, 4), file_digest, pixels_digest, appearance_of(pixels))


def name_key(sample: Sample) -> bytes:
    return _short_digest(ascii(sample.name).encode(), 6)


def group_key(sample: Sample) -> bytes:
    return _short_digest(ascii(sample.group).encode(), 4)


def file_stamps(samples: Sequence[Sample]) -> str:
    """Return a digest that changes when any of their files is written, replaced or removed."""
    values = (getattr(sample, field.name) for sample in samples for field in fields(sample))
    return stamps_digest(file_of(value) for value in values if isinstance(value, Path))


def manifest_facts(
    samples: Sequence[Sample],
    contents: Mapping[str, Content],
    data: str,
    earlier: "Manifest",
    *,
    is_branch: bool = False,
) -> ManifestFacts:
    """Return the facts that `Manifest` reads.

    Args:
        samples: each with its split, or `None` if it is left out.
        contents: by the samples' names.
        data: the path of the data.
        earlier: the manifest of the run that it starts from. What shaped those weights has shaped this run's too.
        is_branch: whether that run's test samples are remembered too, so that later branches keep them held out.
    """
    train = [sample for sample in samples if sample.split == "train"]
    facts: ManifestFacts = {
        "witnesses": {sample.name: _middle_checksum(sample) for sample in probe_samples_among(train)},
        "place": digest(str(Path(data).resolve())),
    }
    if len(samples) > _MAX_ROWS:
        return facts
    entries = []
    for sample in samples:
        labels, file, pixels, appearance = contents[sample.name]
        digests = name_key(sample), group_key(sample), labels, file, pixels
        kept_appearance = appearance if sample.split else None
        entries.append(Entry(sample.split, *digests, is_inherited=False, appearance=kept_appearance))
    present = {(entry.split, entry.pixels) for entry in entries}
    inherited = [
        entry._replace(is_inherited=True)
        for entry in earlier.known
        if (is_branch or entry.split != "test") and (entry.split, entry.pixels) not in present
    ]
    return facts | _encoded(_thinned(entries) + _thinned(inherited[: _MAX_ROWS - len(entries)]))


class Manifest:
    """The images of a stored run. If it has no `entries`, it goes by names and by the checksums of a few files."""

    def __init__(self, facts: Mapping[str, object]) -> None:
        self._facts = cast(ManifestFacts, facts)
        all_entries = _decoded(self._facts)
        self.entries = [entry for entry in all_entries if not entry.is_inherited]
        """The run's own samples, in their order."""
        self.known = [entry for entry in all_entries if entry.split]
        """Those that were used, by this run or by one that it started from."""
        self._by_name = {entry.name: entry for entry in self.entries}
        self._by_content: dict[bytes, list[Entry]] = defaultdict(list)
        for entry in self.known:
            for key in {entry.file, entry.pixels}:
                self._by_content[key].append(entry)
        self._pictured_train = [
            entry for entry in self.entries if entry.split == "train" and entry.appearance is not None
        ]

    @property
    def is_cut(self) -> bool:
        """Whether the splits are parts of one image."""
        return len(self._by_name) < len(self.entries)

    def entry_named(self, sample: Sample) -> Entry | None:
        return self._by_name.get(name_key(sample))

    def split_of_exact_copy(self, content: Content) -> str | None:
        """Return the first split that had the same file or the same pixels, under any name."""
        return _first_split(self._entries_with(content))

    def matches(
        self, samples: Sequence[Sample], contents: Mapping[str, Content], mode: str, *, by_name: bool
    ) -> list[Match]:
        """Recognise each sample, with the test of copies that made the split.

        Args:
            samples: those to recognise.
            contents: by the samples' names.
            mode: the setting `copies`.
            by_name: whether this is the run's own data, so that names count unless the pictures contradict them.
        """
        namesakes = [self.entry_named(sample) if by_name else None for sample in samples]
        copies = [self._entries_with(contents[sample.name]) for sample in samples]
        if copies_mode(samples, mode) == "near":
            unknown = []
            for index, (sample, namesake) in enumerate(zip(samples, namesakes, strict=True)):
                if not copies[index] and not (namesake and namesake.has_image_of(contents[sample.name])):
                    unknown.append(index)
            near = self._near_entries([contents[samples[index].name] for index in unknown])
            for index, entries in zip(unknown, near, strict=True):
                copies[index] = entries
        return [
            self._match(contents[sample.name], namesake, entries)
            for sample, namesake, entries in zip(samples, namesakes, copies, strict=True)
        ]

    def split_by_name(self, sample: Sample) -> str | None:
        """Return the split of a sample of the run's own data. A new one keeps the split that the data gives it."""
        if entry := self.entry_named(sample):
            return entry.split
        return self._facts.get("held_out", {}).get(sample.name, sample.split or "train")

    def probe_samples_in(self, listed: Sequence[T]) -> list[T]:
        """Return those whose contents `is_run_data` needs."""
        names = {entry.name for entry in probe_samples_among(self._pictured_train)}
        return [sample for sample in listed if name_key(sample) in names]

    def is_run_data(self, listed: Sequence[Sample], data: str, contents: Mapping[str, Content]) -> bool:
        """Return whether these names mean the run's samples.

        Samples may have come and gone, or been saved anew, and another set may have the same names. In doubt it is
        the run's data, so that no training sample is scored.
        """
        stored = self._facts.get("witnesses", {})
        checksums = {sample.name: _middle_checksum(sample) for sample in listed if sample.name in stored}
        if stored and has_most_probes(stored, checksums):
            return True
        if not self.entries:
            names = {sample.name for sample in listed}
            has_its_names = bool(stored) and names >= {*stored, *self._facts.get("held_out", ())}
            return has_its_names or fingerprint(listed) == self._facts.get("data")
        if checksums and self._facts.get("place") == digest(str(Path(data).resolve())):
            return True
        return self._look_as_they_did(
            [sample for sample in self.probe_samples_in(listed) if sample.name in contents], contents
        )

    def trained_groups(self, samples: Sequence[Sample]) -> set[str]:
        """Return the groups among these that the run was trained on, if its data had groups."""
        trained = {entry.group for entry in self.known if entry.split == "train"}
        if len(trained) < 2:
            return set()
        return {sample.group for sample in samples if sample.group and group_key(sample) in trained}

    def _look_as_they_did(self, probe_samples: Sequence[Sample], contents: Mapping[str, Content]) -> bool:
        """Return whether most of them show the picture that the run had under their name."""
        if not probe_samples:
            return False
        now = [contents[sample.name] for sample in probe_samples]
        then = [self._by_name[name_key(sample)] for sample in probe_samples]
        is_same = agreement(_appearances(now), _appearances(then), _appearances(self._pictured_train)) > _MIN_AGREEMENT
        is_same |= [entry.has_image_of(content) for entry, content in zip(then, now, strict=True)]
        return bool(is_same.mean() > 0.5)

    def _entries_with(self, content: Content) -> list[Entry]:
        return self._by_content.get(content.file) or self._by_content.get(content.pixels) or []

    def _match(self, content: Content, namesake: Entry | None, copies: Sequence[Entry]) -> Match:
        if namesake is None:
            return Match(_first_split(copies))
        is_other_picture = bool(copies) and not any(entry is namesake for entry in copies)
        if is_other_picture and not namesake.has_image_of(content):  # as after renumbering
            return Match(_first_split(copies))
        # It was told from its near copies, and from the earlier run's images, when this run began.
        exact = [entry for entry in self._entries_with(content) if not entry.is_inherited]
        is_trained = _first_split(exact) == "train"
        return Match("train" if is_trained else namesake.split, is_namesake=True)

    def _near_entries(self, contents: Sequence[Content]) -> list[list[Entry]]:
        """Return for each image the entries that are its near copies."""
        pictured = [entry for entry in self.known if entry.appearance is not None]
        if not contents or not pictured:
            return [[] for _ in contents]
        copies = image_copies([*pictured, *contents], "near")
        entries_of_set = defaultdict(list)
        for entry, first in zip(pictured, copies.firsts, strict=False):
            entries_of_set[first].append(entry)
        for known_index, new_index in copies.chain_links:
            if known_index < len(pictured) <= new_index:
                entries_of_set[new_index].append(pictured[known_index])
        return [entries_of_set[first] for first in copies.firsts[len(pictured) :]]


def image_copies(images: Sequence[Content | Entry], mode: str) -> Copies:
    """Sort images into sets of copies. `mode` is the setting `copies`."""

    def find_near(indices: Sequence[int]) -> NearCopies:
        return near_copy_images(_appearances([images[index] for index in indices]))

    return find_copies([image.pixels for image in images], find_near, mode)


def image_videos(items: Sequence[SplitItem], contents: Sequence[Content], copies: Copies) -> Videos:
    """Find the frames of videos among images, given their near copies. Exact copies are one frame."""
    first_with_pixels: dict[bytes, int] = {}
    firsts = [first_with_pixels.setdefault(content.pixels, index) for index, content in enumerate(contents)]
    rows = {index: row for row, index in enumerate(first_with_pixels.values())}
    frames, near_pairs = find_videos(
        _appearances(contents[index] for index in rows)["thumbnail"],
        [items[index].name for index in rows],
        [items[index].stratum for index in rows],
        [(rows[one], rows[other]) for one, other in copies.near_pairs],
        [[rows[index] for index in scene] for scene in copies.scenes],
    )
    return Videos(
        {index: frames[rows[first]] for index, first in enumerate(firsts) if rows[first] in frames}, near_pairs
    )


def _appearances(images: Iterable[Content | Entry]) -> np.ndarray:
    packed = b"".join(image.appearance.tobytes() for image in images if image.appearance is not None)
    return np.frombuffer(packed, APPEARANCE)


def _first_split(entries: Iterable[Entry]) -> str | None:
    return first_split(entry.split for entry in entries)


def _thinned(entries: Sequence[Entry]) -> list[Entry]:
    """Drop appearances, evenly, until they are within their limit."""
    pictured = [index for index, entry in enumerate(entries) if entry.appearance is not None]
    count = min(len(pictured), _MAX_APPEARANCES)
    kept = {pictured[number * len(pictured) // count] for number in range(count)}
    return [entry if index in kept else entry._replace(appearance=None) for index, entry in enumerate(entries)]


def _encoded(entries: Sequence[Entry]) -> ManifestFacts:
    rows = [(split_code(split), *middle, appearance is not None) for split, *middle, appearance in entries]
    return {
        "manifest": encode_array(np.array(rows, _ROW)),
        "appearances": encode_array(_appearances(entries), compress=True),
    }


def _decoded(facts: ManifestFacts) -> list[Entry]:
    with reading_record():
        rows = decode_array(facts.get("manifest", ""), _ROW).tolist()
        appearances = iter(decode_compressed_array(facts.get("appearances", ""), APPEARANCE, 2 * _MAX_APPEARANCES))
        return [
            Entry._make((SPLIT_OF_CODE[code], *middle, next(appearances) if has_appearance else None))
            for code, *middle, has_appearance in rows
        ]


def _short_digest(content: bytes | memoryview, length: int) -> bytes:
    return hashlib.sha256(content).digest()[:length]


def _middle_checksum(sample: Sample) -> int | None:
    """Return a checksum of a part of its file, which needs no decoding. Headers are often equal."""
    if not isinstance(sample.image, Path):
        return zlib.crc32(sample.image.tobytes())
    path = file_of(sample.image)
    with suppress(OSError), path.open("rb") as file:
        file.seek(path.stat().st_size // 2)
        return zlib.crc32(file.read(2**16))
    return None
