"""What a run remembers of its subjects, so that it knows them again in other files."""

import base64
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from treadle._formats.labels import label_key
from treadle._recipes.core.splits import NAMES, is_own_data, witnesses_among
from treadle._recipes.core.splitting import copy_sets
from treadle._recipes.image.samples import digest
from treadle._recipes.timeseries.records import Records, Variable
from treadle._recipes.timeseries.signatures import SIGNATURE, Scales, near_pairs, signatures_of
from treadle.errors import RunError

_ENTRY = np.dtype([("name", "<u8"), ("group", "<u8"), ("split", "u1"), ("signature", SIGNATURE)])
_MOST_SIGNATURES, _MOST_COMPARED = 50_000, 200


class Recognised(NamedTuple):
    """Each list has, for each subject of some data, a split of the run or `None`."""

    is_own_data: bool
    by_name: list[str | None]
    """All `None` in other data, whose subjects may have the same names by chance."""
    by_copy: list[str | None]
    by_exact_copy: list[str | None]
    by_group: list[str | None]


def manifest_facts(
    records: Records, places: np.ndarray, splits: Sequence[str | None], scales: Scales, signatures: np.ndarray
) -> dict[str, Any]:
    """`splits` are those of the subjects at `places`."""
    names = [records.subjects[place] for place in places]
    groups = records.groups()
    entries = np.zeros(len(places), _ENTRY)
    entries["name"] = _hashes(names)
    entries["group"] = _hashes([groups[place] for place in places])
    entries["split"] = [NAMES.index(split) if split else len(NAMES) for split in splits]
    entries["signature"] = signatures[places]
    for field in ("readings", "runs", "point", "schedule", "changes"):  # the run's record must stay small
        entries["signature"][field][_MOST_SIGNATURES:] = 0
    train = places[[split == "train" for split in splits]]
    return {
        "held_out": {name: split for name, split in zip(names, splits, strict=True) if split not in (None, "train")},
        "left_out": [name for name, split in zip(names, splits, strict=True) if split is None],
        "witnesses": _first_values(records, witnesses_among(train), scales),
        "manifest": {"scales": scales, "entries": base64.b64encode(zlib.compress(entries.tobytes())).decode()},
    }


def copies_among(signatures: np.ndarray, copies: str) -> list[int]:
    """The result of `copy_sets`. A record that tells too little is a copy of none."""
    digests = [
        value if is_telling else str(index)
        for index, (value, is_telling) in enumerate(signatures[["digest", "is_telling"]].tolist())
    ]

    def near(indices: Sequence[int]) -> list[tuple[int, int]]:
        telling = np.flatnonzero(signatures["is_telling"][indices])
        return [(telling[one], telling[other]) for one, other in near_pairs(signatures[indices][telling])]

    return copy_sets(digests, near, copies)


def recognise(records: Records, facts: Mapping[str, Any], copies: str) -> Recognised:
    """`facts` are those of a run. One without a manifest knows only the names that it held out."""
    nothing: list[str | None] = [None] * len(records.subjects)
    witnesses = {label_key(name): content for name, content in facts.get("witnesses", {}).items()}
    places = [place for place, name in enumerate(records.subjects) if label_key(name) in witnesses]
    found = _first_values(records, places, facts.get("manifest", {}).get("scales") or facts.get("variables", {}))
    is_own = is_own_data(witnesses, {label_key(name): content for name, content in found.items()})
    if "manifest" not in facts:
        held = [facts["held_out"].get(name, "train") for name in records.subjects]
        return Recognised(is_own, held if is_own else nothing, nothing, nothing, nothing)

    entries = _entries(facts["manifest"]["entries"])
    signatures = signatures_of(records, facts["manifest"]["scales"])
    names = _hashes(records.subjects)
    is_own = is_own or _namesakes_are_nearest(entries, names, signatures)
    by_name = _splits_by(entries["name"], entries["split"], names) if is_own else nothing
    if is_own:  # with spelling=exact, two subjects may share a hash
        by_name = [facts["held_out"].get(name, split) for name, split in zip(records.subjects, by_name, strict=True)]
    by_group = _splits_by(entries["group"], entries["split"], _hashes(records.groups()))
    if copies == "ignore":
        return Recognised(is_own, by_name, nothing, nothing, by_group)
    telling = entries[entries["signature"]["is_telling"]]
    by_exact_copy = _splits_by(telling["signature"]["digest"], telling["split"], signatures["digest"])
    signatures["is_telling"] |= [split is not None for split in by_exact_copy]
    signatures["is_telling"] |= len(signatures) < _MOST_COMPARED  # too few to tell what is rare
    sets = np.array(copies_among(np.concatenate([telling["signature"], signatures]), copies), np.uint64) + 1
    by_copy = _splits_by(sets[: len(telling)], telling["split"], sets[len(telling) :])
    return Recognised(is_own, by_name, by_copy, by_exact_copy, by_group)


def _hashes(names: Sequence[str | None]) -> np.ndarray:
    return np.array([int(digest(label_key(name)), 16) if name else 0 for name in names], np.uint64)


def _entries(text: str) -> np.ndarray:
    try:
        packed = zlib.decompressobj().decompress(base64.b64decode(text), _ENTRY.itemsize * len(text))
        return np.frombuffer(packed, _ENTRY)
    except (ValueError, TypeError, zlib.error):
        raise RunError("The list of subjects in the run's run.json is damaged.") from None


def _splits_by(known: np.ndarray, splits: np.ndarray, asked: np.ndarray) -> list[str | None]:
    """For each asked number but 0, the first of train, val and test that has it."""
    found: dict[int, str] = {}
    for number, name in reversed(list(enumerate(NAMES))):
        found |= dict.fromkeys(known[(splits == number) & (known > 0)].tolist(), name)
    return [found.get(number) for number in asked.tolist()]


def _namesakes_are_nearest(entries: np.ndarray, names: np.ndarray, signatures: np.ndarray) -> bool:
    """Whether most subjects are more like the run's subject of their name than like any other, as after rounding."""
    entries = entries[:_MOST_SIGNATURES]
    _, ours, theirs = np.intersect1d(entries["name"], names, return_indices=True)
    points = entries["signature"]["point"].astype(np.float32)
    matches = 0
    for our, their in zip(ours[:_MOST_COMPARED], theirs[:_MOST_COMPARED], strict=True):
        distances = np.linalg.norm(points - signatures["point"][their], axis=1)
        matches += distances[our] <= min(1.5 * distances.min(), np.median(distances) / 3)
    return bool(matches > min(len(ours), _MOST_COMPARED) / 2 and len(ours) > len(names) / 2)


def _first_values(records: Records, places: Any, keys: Mapping[str, Any]) -> dict[str, str]:
    """A digest of each subject's first values, which later visits do not change."""

    def texts(variable: Variable) -> list[str]:
        levels = variable.levels
        return sorted(levels[int(value)].casefold() if levels else str(value) for value in variable.values.tolist())

    digests = {}
    for place in places:
        known = [each.where(each.subjects == place) for key, each in records.variables.items() if key in keys]
        first = min((np.fmin.reduce(variable.times, initial=np.inf) for variable in known), default=0)
        digests[records.subjects[place]] = digest([texts(each.where(~(each.times > first))) for each in known])
    return digests
