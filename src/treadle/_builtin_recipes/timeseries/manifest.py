"""What a run stores of its subjects, so that it recognises them, their copies and their groups in other files."""

import base64
import zlib
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple, cast

import numpy as np

from treadle.errors import RunError
from treadle.recipes.splits import SPLIT_NAMES, copy_sets, digest, facts_of_earlier_run
from treadle.recipes.tables import label_key

from .facts import Scales, SubjectManifest, TimeseriesFacts
from .records import Records, Variable
from .settings import TimeseriesSettings
from .signatures import SIGNATURE, near_pairs, signatures_of

_ENTRY = np.dtype([("name", "<u8"), ("group", "<u8"), ("split", "u1"), ("signature", SIGNATURE)])
"""One subject. Its name and group are hashes, and its split is an index into `SPLIT_NAMES`, or `_NO_SPLIT`."""
_NO_SPLIT = len(SPLIT_NAMES)
_MAX_PROBES = 16
"""How many training subjects a run keeps the first values of, to know its own data by."""

_MAX_FULL_SIGNATURES = 50_000
"""Further subjects are stored without the fields that find near copies, so that `run.json` stays small."""
_NEAR_COPY_FIELDS = ("readings", "runs", "point", "schedule", "changes")
_MAX_EARLIER_RUNS = 3
_MAX_NAMESAKES_COMPARED = 200
_MIN_SUBJECTS_FOR_RARITY = 200
"""Fewer subjects cannot tell which records are rare, so all of theirs count as telling."""


class RecognisedSubjects(NamedTuple):
    """What a run knows of some data. Each list has, for each subject of that data, a split of the run or `None`."""

    is_own_data: bool
    """Whether this is the data that the run was trained on, though subjects may have come and gone."""
    by_name: list[str | None]
    """All `None` in other data, whose subjects may have the same names by chance."""
    by_copy: list[str | None]
    """The split of a subject that it is an exact or a near copy of."""
    by_exact_copy: list[str | None]
    by_group: list[str | None]


def manifest_facts(
    records: Records, indices: np.ndarray, splits: Sequence[str | None], scales: Scales, signatures: np.ndarray
) -> TimeseriesFacts:
    """Return the facts that `recognise` reads.

    Args:
        records: All subjects' records.
        indices: Those of the labelled subjects.
        splits: Each labelled subject's split, or `None` if it is left out.
        scales: Those with which the signatures were made.
        signatures: All subjects' signatures.
    """
    names = [records.subjects[index] for index in indices]
    groups = records.groups()
    entries = np.zeros(len(indices), _ENTRY)
    entries["name"] = _hash_names(names)
    entries["group"] = _hash_names([groups[index] for index in indices])
    entries["split"] = [SPLIT_NAMES.index(split) if split else _NO_SPLIT for split in splits]
    entries["signature"] = signatures[indices]
    for field in _NEAR_COPY_FIELDS:
        entries["signature"][field][_MAX_FULL_SIGNATURES:] = 0

    held_out = {}
    left_out = []
    for name, split in zip(names, splits, strict=True):
        if split is None:
            left_out.append(name)
        elif split != "train":
            held_out[name] = split
    train = indices[[split == "train" for split in splits]]
    probes = train[:: len(train) // _MAX_PROBES + 1]
    return {
        "held_out": held_out,
        "left_out": left_out,
        "witnesses": _first_value_digests(records, probes, scales),
        "manifest": {"scales": scales, "entries": _encode_entries(entries), "unlisted_split": None},
    }


def copies_among(signatures: np.ndarray, copies: str) -> list[int]:
    """Return for each subject the index of the first that it is a copy of, or else its own.

    A record that tells too little is a copy of none. `copies` is the setting of that name.
    """
    digests = []
    for index, (record_digest, is_telling) in enumerate(signatures[["digest", "is_telling"]].tolist()):
        digests.append(record_digest if is_telling else str(index))

    def near_pairs_among(indices: Sequence[int]) -> list[tuple[int, int]]:
        telling = np.flatnonzero(signatures["is_telling"][indices])
        return [(telling[first], telling[second]) for first, second in near_pairs(signatures[indices][telling])]

    return copy_sets(digests, near_pairs_among, copies)


def recognise(records: Records, facts: TimeseriesFacts, copies: str) -> RecognisedSubjects:
    """Return which of these subjects a run knows, and from which of its splits.

    Args:
        records: The subjects to look up.
        facts: Those of this run, or of the one that gave its initial weights.
        copies: The setting of that name.
    """
    unknown: list[str | None] = [None] * len(records.subjects)
    manifest = facts["manifest"]
    entries = _decode_entries(manifest["entries"])
    signatures = signatures_of(records, manifest["scales"])
    name_hashes = _hash_names(records.subjects)
    is_same_data = _first_values_match(records, facts) or _namesakes_are_nearest(entries, name_hashes, signatures)
    by_name = unknown
    if is_same_data:
        by_hash = _look_up_splits(entries["name"], entries["split"], name_hashes)
        # With spelling=exact, two subjects may share a hash.
        by_name = [
            facts["held_out"].get(name, split or manifest["unlisted_split"])
            for name, split in zip(records.subjects, by_hash, strict=True)
        ]
    by_group = _look_up_splits(entries["group"], entries["split"], _hash_names(records.groups()))
    if copies == "ignore":
        return RecognisedSubjects(is_same_data, by_name, unknown, unknown, by_group)
    by_copy, by_exact_copy = _splits_of_copies(entries, signatures, copies)
    return RecognisedSubjects(is_same_data, by_name, by_copy, by_exact_copy, by_group)


def earlier_run_facts(settings: TimeseriesSettings) -> TimeseriesFacts | None:
    """Return the facts of the run that this one starts from, if that is a run on time series."""
    facts = facts_of_earlier_run(settings)
    return cast(TimeseriesFacts, facts) if {"variables", "clock"} <= facts.keys() else None


def inherited_manifests(earlier: TimeseriesFacts | None) -> list[SubjectManifest]:
    """Return the manifests of the run that this one starts from, and of the latest runs that it started from."""
    if earlier is None:
        return []
    return [earlier["manifest"], *earlier["earlier_manifests"]][:_MAX_EARLIER_RUNS]


def with_earlier_runs(
    recognised: RecognisedSubjects, records: Records, facts: TimeseriesFacts, copies: str
) -> RecognisedSubjects:
    """Also count as trained on the subjects that an earlier run of these weights was trained on."""
    if copies == "ignore":
        return recognised
    by_copy = list(recognised.by_copy)
    for manifest in facts["earlier_manifests"]:
        signatures = signatures_of(records, manifest["scales"])
        splits, _ = _splits_of_copies(_decode_entries(manifest["entries"]), signatures, copies)
        for index, split in enumerate(splits):
            if split == "train":
                by_copy[index] = split
    return recognised._replace(by_copy=by_copy)


def _first_values_match(records: Records, facts: TimeseriesFacts) -> bool:
    """Return whether most of the run's probe subjects are among the subjects, with the same first values."""
    stored = {label_key(name): value for name, value in facts["witnesses"].items()}
    indices = [index for index, name in enumerate(records.subjects) if label_key(name) in stored]
    digests = _first_value_digests(records, indices, facts["variables"])
    present = {label_key(name): value for name, value in digests.items()}
    return len(stored.items() & present.items()) > len(stored) / 2


def _splits_of_copies(
    entries: np.ndarray, signatures: np.ndarray, copies: str
) -> tuple[list[str | None], list[str | None]]:
    """Return the lists `by_copy` and `by_exact_copy`. More of the `signatures` may get marked as telling."""
    telling = entries[entries["signature"]["is_telling"]]
    by_exact_copy = _look_up_splits(telling["signature"]["digest"], telling["split"], signatures["digest"])
    signatures["is_telling"] |= [split is not None for split in by_exact_copy]
    signatures["is_telling"] |= len(signatures) < _MIN_SUBJECTS_FOR_RARITY
    all_signatures = np.concatenate([telling["signature"], signatures])
    copy_ids = np.array(copies_among(all_signatures, copies), np.uint64) + 1  # a key of 0 would match nothing
    by_copy = _look_up_splits(copy_ids[: len(telling)], telling["split"], copy_ids[len(telling) :])
    return by_copy, by_exact_copy


def _hash_names(names: Sequence[str | None]) -> np.ndarray:
    """Return a hash of each name that is the same for all its spellings, or 0 where there is no name."""
    return np.array([int(digest(label_key(name)), 16) if name else 0 for name in names], np.uint64)


def _encode_entries(entries: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(entries.tobytes())).decode()


def _decode_entries(text: str) -> np.ndarray:
    try:
        max_bytes = _ENTRY.itemsize * len(text)
        return np.frombuffer(zlib.decompressobj().decompress(base64.b64decode(text), max_bytes), _ENTRY)
    except (ValueError, TypeError, zlib.error):
        raise RunError("The list of subjects in the run's run.json is damaged.") from None


def _look_up_splits(stored_keys: np.ndarray, stored_splits: np.ndarray, keys: np.ndarray) -> list[str | None]:
    """Return for each key the first of train, val and test that has it. A key of 0 is in none."""
    split_by_key: dict[int, str] = {}
    for split_index, split in reversed(list(enumerate(SPLIT_NAMES))):  # so that the earlier split overwrites the later
        is_in_split = (stored_splits == split_index) & (stored_keys > 0)
        split_by_key |= dict.fromkeys(stored_keys[is_in_split].tolist(), split)
    return [split_by_key.get(key) for key in keys.tolist()]


def _namesakes_are_nearest(entries: np.ndarray, name_hashes: np.ndarray, signatures: np.ndarray) -> bool:
    """Return whether most subjects are more like the run's subject of their name than any other, as after rounding."""
    entries = entries[:_MAX_FULL_SIGNATURES]
    _, entry_indices, subject_indices = np.intersect1d(entries["name"], name_hashes, return_indices=True)
    num_namesakes = len(entry_indices)
    num_compared = min(num_namesakes, _MAX_NAMESAKES_COMPARED)
    points = entries["signature"]["point"].astype(np.float32)
    num_nearest = 0
    for entry, subject in zip(entry_indices[:num_compared], subject_indices[:num_compared], strict=True):
        distances = np.linalg.norm(points - signatures["point"][subject], axis=1)
        if distances[entry] <= min(1.5 * distances.min(), np.median(distances) / 3):
            num_nearest += 1
    return num_nearest > num_compared / 2 and num_namesakes > len(name_hashes) / 2


def _first_value_digests(records: Records, indices: Iterable[int], variable_keys: Container[str]) -> dict[str, str]:
    """Return by name a digest of these subjects' first values, which later visits do not change."""
    variables = [variable for key, variable in records.variables.items() if key in variable_keys]
    digests = {}
    for index in indices:
        observed = [variable.where(variable.subjects == index) for variable in variables]
        first_time = min((np.fmin.reduce(variable.times, initial=np.inf) for variable in observed), default=0)
        first_values = [variable.where(~(variable.times > first_time)) for variable in observed]  # static ones too
        digests[records.subjects[index]] = digest([_sorted_texts(variable) for variable in first_values])
    return digests


def _sorted_texts(variable: Variable) -> list[str]:
    values = variable.values.tolist()
    if variable.levels:
        return sorted(variable.levels[int(value)].casefold() for value in values)
    return sorted(str(value) for value in values)
