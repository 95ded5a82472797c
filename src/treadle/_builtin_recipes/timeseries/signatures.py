"""Finding duplicate and near-duplicate subjects, in any layout, by a signature of a few bytes for each.

A signature holds an exact hash, two MinHash sketches and a random projection. Runs store signatures, so neither their
fields nor their values may change.
"""

import math
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, triu
from scipy.spatial import KDTree
from scipy.special import gammaln

from treadle.recipes.tables import label_key

from .facts import Scales, VariableScale
from .records import Records, Variable

_SKETCH_SIZE = 12
_DIMENSIONS = 8
_NUM_NEIGHBOURS = 32
_MAX_SUBJECTS_PER_HASH = 64
_FALSE_MATCH_RATE = 1e-3
"""The chance that a subject is taken for a copy of another."""
_MAX_FALSE_PAIRS = 0.1
"""However many subjects there are, no more pairs than this are expected to be close by chance."""

SIGNATURE = np.dtype(
    [
        ("digest", "<u8"),  # equal for exact copies
        ("is_telling", "?"),  # whether another subject is unlikely to have the same record by chance
        ("readings", "<u4", _SKETCH_SIZE),  # the lowest hashes of a value with its time, filled up with 0
        ("runs", "<u4", _SKETCH_SIZE),  # likewise of three values in a row, at any time
        ("point", "<f2", _DIMENSIONS),  # a random projection of all values and times
        ("schedule", "<u4"),  # equal for records with the same variables at the same intervals
        ("changes", "u1"),  # how many of its values differ from the one before
    ]
)


class _Readings(NamedTuple):
    """One variable's distinct observations, sorted by subject and time."""

    subjects: np.ndarray
    times: np.ndarray
    elapsed: np.ndarray
    """The time since the subject's first reading of this variable."""
    values: np.ndarray
    hashes: np.ndarray
    """Of the variable's key and the value."""
    ordinals: np.ndarray
    """0 for a subject's first reading, 1 for its second, and so on."""


def learn_scales(records: Records) -> Scales:
    """Return the `Scales` of this data. Signatures are comparable only if they were made with the same."""
    scales: dict[str, VariableScale] = {}
    for key, variable in records.variables.items():
        if len(variable.values):
            is_static = variable.is_static(len(records.subjects))
            readings = _readings(key, variable, is_static)
            values = np.zeros(1) if variable.levels else readings.values
            median = float(np.median(values))
            scales[key] = {
                "is_static": is_static,
                "middle": median,
                "spread": float(np.abs(values - median).mean()) or 1.0,
                "duration": float(readings.elapsed.mean()) or 1.0,
            }
    return scales


def signatures_of(records: Records, scales: Scales) -> np.ndarray:
    """Return each subject's `SIGNATURE`, from the variables that `scales` has."""
    num_subjects = len(records.subjects)
    signatures = np.zeros(num_subjects, SIGNATURE)
    points = np.zeros((num_subjects, _DIMENSIONS))
    num_changes = np.zeros(num_subjects)
    for key, readings in _readings_by_variable(records, scales):
        subjects = readings.subjects
        hashes = readings.hashes
        elapsed_bits = _float_bits(readings.elapsed)
        np.add.at(signatures["digest"], subjects, _hash_pairs(hashes, elapsed_bits))
        timed_hashes = _hash_pairs(hashes, _float_bits(readings.times))
        signatures["readings"] = _update_sketches(signatures["readings"], subjects, timed_hashes)

        is_change = (readings.ordinals == 0) | (hashes != np.roll(hashes, 1))
        is_run = (readings.ordinals >= 2) & is_change & np.roll(is_change, 1)
        run_hashes = _hash_pairs(_hash_pairs(np.roll(hashes, 2), np.roll(hashes, 1)), hashes)
        signatures["runs"] = _update_sketches(signatures["runs"], subjects[is_run], run_hashes[is_run])
        num_changes += np.bincount(subjects, is_change, num_subjects)

        # A slot stands for the n-th reading of this variable, whatever its value.
        slots = _hash_pairs(_key_hashes(key, len(hashes)), readings.ordinals)
        np.add.at(signatures["schedule"], subjects, _hash_pairs(slots, elapsed_bits).astype(np.uint32))
        scale = scales[key]
        if records.variables[key].levels:
            _project(points, subjects, _hash_pairs(hashes, readings.ordinals), np.ones(len(hashes)))
        else:
            _project(points, subjects, slots, np.arcsinh((readings.values - scale["middle"]) / scale["spread"]))
        _project(points, subjects, ~slots, np.arcsinh(readings.elapsed / scale["duration"]) / 2)
    signatures["point"] = points.clip(-6e4, 6e4)  # the range of float16
    signatures["changes"] = num_changes.clip(max=255)
    signatures["is_telling"] = _are_distinctive(records, scales, signatures["digest"])
    return signatures


def near_pairs(signatures: np.ndarray) -> list[tuple[int, int]]:
    """Return the pairs of distinct records that share half their readings, or whose values differ only slightly."""
    return [
        *_overlapping_pairs(signatures["readings"]),
        *_overlapping_pairs(signatures["runs"]),
        *_close_pairs(signatures),
    ]


def _readings_by_variable(records: Records, scales: Scales) -> Iterator[tuple[str, _Readings]]:
    for key, scale in scales.items():
        if key in records.variables and len(records.variables[key].values):
            yield key, _readings(key, records.variables[key], scale["is_static"])


def _readings(key: str, variable: Variable, is_static: bool) -> _Readings:
    """Sort a variable's observations, and drop repeated rows."""
    # A static value has no time, since it may stand in every row or in none.
    times = np.zeros(len(variable.times)) if is_static else np.nan_to_num(variable.times)
    if variable.levels:
        level_codes = np.array([zlib.crc32(label_key(level).encode()) for level in variable.levels], np.uint64)
        codes = level_codes[variable.values.astype(int)]
    else:
        codes = _float_bits(variable.values)
    order = np.lexsort((codes, times, variable.subjects))
    is_new = np.ones(len(order), bool)
    is_new[1:] = np.any([np.diff(array[order]) != 0 for array in (variable.subjects, times, codes)], 0)
    order = order[is_new]
    subjects = variable.subjects[order]
    times = times[order]
    first_rows = np.searchsorted(subjects, subjects)
    return _Readings(
        subjects=subjects,
        times=times,
        elapsed=(times - times[first_rows]).round(7),
        values=variable.values[order].astype(np.float64),
        hashes=_hash_pairs(_key_hashes(key, len(order)), codes[order]),
        ordinals=np.arange(len(order)) - first_rows,
    )


def _key_hashes(key: str, length: int) -> np.ndarray:
    return np.full(length, zlib.crc32(key.encode()), np.uint64)


def _float_bits(numbers: np.ndarray) -> np.ndarray:
    return (numbers.astype(np.float32) + 0).view(np.uint32).astype(np.uint64)  # adding 0 turns -0 into 0


def _hash_pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return a hash of each pair, by SplitMix64's finaliser. Stored runs rely on its values."""
    mixed = (first + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + second.astype(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def _update_sketches(sketches: np.ndarray, subjects: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Return each subject's lowest distinct hashes, among those in its sketch so far and these."""
    owners = np.concatenate([np.nonzero(sketches)[0], subjects]).astype(np.uint64)
    short_hashes = np.concatenate([sketches[sketches > 0], (hashes >> np.uint64(32)).clip(min=1)])
    pairs = np.sort(owners << np.uint64(32) | short_hashes)
    pairs = pairs[np.diff(pairs, prepend=np.uint64(0)) > 0]
    owners = (pairs >> np.uint64(32)).astype(np.int64)
    ranks = np.arange(len(pairs)) - np.searchsorted(owners, owners)
    is_kept = ranks < _SKETCH_SIZE
    updated = np.zeros_like(sketches)
    updated[owners[is_kept], ranks[is_kept]] = pairs[is_kept].astype(np.uint32)
    return updated


def _project(points: np.ndarray, subjects: np.ndarray, hashes: np.ndarray, values: np.ndarray) -> None:
    """Add each value to its subject's point, along the direction that the eight bytes of its hash give."""
    directions = hashes.astype("<u8").view(np.int8).reshape(-1, _DIMENSIONS)
    for axis in range(_DIMENSIONS):
        points[:, axis] += np.bincount(subjects, values * (directions[:, axis] + 0.5) / 128, len(points))


def _are_distinctive(records: Records, scales: Scales, digests: np.ndarray) -> np.ndarray:
    """Return which subjects have a record that another is unlikely to have by chance.

    Two subjects with one pulse of 70 each are no copies, nor are the many that never had an event.
    """
    _, firsts, record_indices, counts = np.unique(digests, return_index=True, return_inverse=True, return_counts=True)
    is_first = np.zeros(len(digests), bool)
    is_first[firsts] = True
    surprisal = np.zeros(len(digests))
    for _, readings in _readings_by_variable(records, scales):
        is_counted = is_first[readings.subjects]
        hashes = _hash_pairs(readings.hashes, _float_bits(readings.elapsed))[is_counted]
        _, hash_indices, hash_counts = np.unique(hashes, return_inverse=True, return_counts=True)
        reading_surprisal = np.log(len(firsts) / hash_counts[hash_indices])
        surprisal += np.bincount(readings.subjects[is_counted], reading_surprisal, len(digests))
    is_common = counts > max(10, len(digests) / 8)
    return ((surprisal[firsts] > math.log(len(firsts)) + 3) & ~is_common)[record_indices]


def _overlapping_pairs(sketches: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the pairs that share half of their sketches, in hashes so rare that chance would hardly do it."""
    num_subjects = len(sketches)
    owners = np.nonzero(sketches)[0]
    _, hash_indices, hash_counts = np.unique(sketches[sketches > 0], return_inverse=True, return_counts=True)
    is_rare = hash_counts[hash_indices] <= _MAX_SUBJECTS_PER_HASH
    shape = (num_subjects, len(hash_counts))
    has_hash = csr_array((np.ones(is_rare.sum()), (owners[is_rare], hash_indices[is_rare])), shape=shape)
    overlaps = triu(has_hash @ has_hash.T, 1).tocoo()
    sizes = np.count_nonzero(sketches, axis=1)
    shares_half = 2 * overlaps.data >= np.maximum(sizes[overlaps.row], sizes[overlaps.col]).clip(min=5)
    if not shares_half.any():
        return
    first = overlaps.row[shares_half]
    second = overlaps.col[shares_half]
    num_shared = overlaps.data[shares_half]
    surprisal = has_hash[first].multiply(has_hash[second]) @ np.log(num_subjects / hash_counts)
    size = np.minimum(sizes[first], sizes[second])
    log_combinations = gammaln(size + 1) - gammaln(num_shared + 1) - gammaln(size - num_shared + 1)
    is_copy = surprisal - log_combinations > math.log(num_subjects / _FALSE_MATCH_RATE)
    yield from zip(first[is_copy].tolist(), second[is_copy].tolist(), strict=True)


def _close_pairs(signatures: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield the pairs that are far closer than the distances to their other neighbours would let one expect.

    Around a point in D dimensions, the number of others within a distance grows as its D-th power.
    """
    num_neighbours = min(_NUM_NEIGHBOURS, len(signatures) - 1)
    if num_neighbours < 8:
        return
    points = signatures["point"].astype(np.float64)
    distances, neighbours = KDTree(points).query(points, num_neighbours + 1, eps=0.5)
    relative_distances = distances / distances[:, -1:].clip(min=1e-9)
    median_distance = np.median(relative_distances[:, num_neighbours // 2]).clip(0.5, 0.5 ** (1 / _DIMENSIONS))
    dimensions = np.minimum(math.log(0.5) / math.log(median_distance), signatures["changes"])[:, None]
    max_chance = min(_FALSE_MATCH_RATE, _MAX_FALSE_PAIRS / len(signatures))

    # The share of the subjects that could have come as close. It is small if the two have the same rare schedule.
    _, schedules, schedule_counts = np.unique(signatures["schedule"], return_inverse=True, return_counts=True)
    has_same_schedule = schedules[neighbours] == schedules[:, None]
    candidate_share = np.where(has_same_schedule, schedule_counts[schedules, None] / len(signatures), 1)
    is_near = relative_distances < np.where(candidate_share < 0.1, 0.4, 0.2)
    is_unlikely = candidate_share * num_neighbours * relative_distances**dimensions < max_chance
    for subject, rank in np.argwhere(is_unlikely & is_near & (distances[:, -1:] > 0)).tolist():
        if subject != neighbours[subject, rank]:
            yield subject, int(neighbours[subject, rank])
