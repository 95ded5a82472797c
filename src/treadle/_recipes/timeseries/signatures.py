"""A few bytes for each subject, by which copies and near copies of its record are found, in any layout."""

import math
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, triu
from scipy.spatial import KDTree
from scipy.special import gammaln

from treadle._formats.labels import label_key
from treadle._recipes.timeseries.records import Records, Variable

_SAMPLED, _DIMENSIONS, _NEIGHBOURS, _MOST_HOLDERS = 12, 8, 32, 64
_BY_CHANCE = 1e-3
"""The chance that a subject is taken for a copy of another."""
_CLOSE_BY_CHANCE = 0.1
"""However many subjects there are, no more pairs than this are expected to be close by chance."""

SIGNATURE = np.dtype(
    [
        ("digest", "<u8"),  # equal for exact copies
        ("is_telling", "?"),  # whether another subject is unlikely to have the same record by chance
        ("readings", "<u4", _SAMPLED),  # the lowest hashes of a value with its time, filled up with 0
        ("runs", "<u4", _SAMPLED),  # likewise of three values in a row, at any time
        ("point", "<f2", _DIMENSIONS),  # a random projection of all values and times
        ("schedule", "<u4"),  # equal for records with the same variables at the same intervals
        ("changes", "u1"),  # how many of its values differ from the one before
    ]
)

Scales = Mapping[str, Mapping[str, Any]]


class _Readings(NamedTuple):
    """One variable's, by subject and time. The hashes include the variable's key."""

    subjects: np.ndarray
    times: np.ndarray
    elapsed: np.ndarray
    """Since the subject's first reading of it."""
    values: np.ndarray
    hashes: np.ndarray
    ordinals: np.ndarray


def learn_scales(records: Records) -> dict[str, dict[str, Any]]:
    """What signatures must share to be comparable."""
    scales = {}
    for key, variable in records.variables.items():
        if len(variable.values):
            is_static = variable.is_static(len(records.subjects))
            readings = _readings(key, variable, is_static)
            values = np.zeros(1) if variable.levels else readings.values
            middle = float(np.median(values))
            scales[key] = {
                "is_static": is_static,
                "middle": middle,
                "spread": float(np.abs(values - middle).mean()) or 1.0,
                "duration": float(readings.elapsed.mean()) or 1.0,
            }
    return scales


def signatures_of(records: Records, scales: Scales) -> np.ndarray:
    count = len(records.subjects)
    signatures = np.zeros(count, SIGNATURE)
    points = np.zeros((count, _DIMENSIONS))
    changes = np.zeros(count)
    for key, readings in _each_variable(records, scales):
        subjects, hashes = readings.subjects, readings.hashes
        np.add.at(signatures["digest"], subjects, _mixed(hashes, _bits(readings.elapsed)))
        signatures["readings"] = _lowest(signatures["readings"], subjects, _mixed(hashes, _bits(readings.times)))
        is_change = (readings.ordinals == 0) | (hashes != np.roll(hashes, 1))
        is_run = (readings.ordinals >= 2) & is_change & np.roll(is_change, 1)
        runs = _mixed(_mixed(np.roll(hashes, 2), np.roll(hashes, 1)), hashes)
        signatures["runs"] = _lowest(signatures["runs"], subjects[is_run], runs[is_run])
        changes += np.bincount(subjects, is_change, count)
        scale = scales[key]
        place = _mixed(np.full(len(hashes), zlib.crc32(key.encode()), np.uint64), readings.ordinals)
        np.add.at(signatures["schedule"], subjects, _mixed(place, _bits(readings.elapsed)).astype(np.uint32))
        if records.variables[key].levels:
            _project(points, subjects, _mixed(hashes, readings.ordinals), np.ones(len(hashes)))
        else:
            _project(points, subjects, place, np.arcsinh((readings.values - scale["middle"]) / scale["spread"]))
        _project(points, subjects, ~place, np.arcsinh(readings.elapsed / scale["duration"]) / 2)
    signatures["point"] = points.clip(-6e4, 6e4)
    signatures["changes"] = changes.clip(max=255)
    signatures["is_telling"] = _are_telling(records, scales, signatures["digest"])
    return signatures


def near_pairs(signatures: np.ndarray) -> list[tuple[int, int]]:
    """Among distinct records: those that share half their readings, and those whose values differ only slightly."""
    return [*_overlapping(signatures["readings"]), *_overlapping(signatures["runs"]), *_close(signatures)]


def _each_variable(records: Records, scales: Scales) -> Iterator[tuple[str, _Readings]]:
    for key, scale in scales.items():
        if key in records.variables and len(records.variables[key].values):
            yield key, _readings(key, records.variables[key], scale["is_static"])


def _readings(key: str, variable: Variable, is_static: bool) -> _Readings:
    """A repeated row counts once. A static value has no time, since it may stand in every row or in none."""
    times = np.zeros(len(variable.times)) if is_static else np.nan_to_num(variable.times)
    if variable.levels:
        codes = np.array([zlib.crc32(label_key(level).encode()) for level in variable.levels], np.uint64)
        codes = codes[variable.values.astype(int)]
    else:
        codes = _bits(variable.values)
    order = np.lexsort((codes, times, variable.subjects))
    is_new = np.ones(len(order), bool)
    is_new[1:] = np.any([np.diff(part[order]) != 0 for part in (variable.subjects, times, codes)], 0)
    order = order[is_new]
    subjects = variable.subjects[order]
    firsts = np.searchsorted(subjects, subjects)
    return _Readings(
        subjects=subjects,
        times=times[order],
        elapsed=(times[order] - times[order][firsts]).round(7),
        values=variable.values[order].astype(np.float64),
        hashes=_mixed(np.full(len(order), zlib.crc32(key.encode()), np.uint64), codes[order]),
        ordinals=np.arange(len(order)) - firsts,
    )


def _bits(numbers: np.ndarray) -> np.ndarray:
    return (numbers.astype(np.float32) + 0).view(np.uint32).astype(np.uint64)  # adding 0 turns -0 into 0


def _mixed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A hash of each pair, by SplitMix64's finaliser. Stored runs rely on its values."""
    mixed = (first + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) + second.astype(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed ^ (mixed >> np.uint64(31))


def _lowest(kept: np.ndarray, subjects: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Each subject's lowest different hashes, among those `kept` so far and these."""
    owners = np.concatenate([np.nonzero(kept)[0], subjects]).astype(np.uint64)
    short = np.concatenate([kept[kept > 0], (hashes >> np.uint64(32)).clip(min=1)])
    pairs = np.sort(owners << np.uint64(32) | short)
    pairs = pairs[np.diff(pairs, prepend=np.uint64(0)) > 0]
    owners = (pairs >> np.uint64(32)).astype(np.int64)
    ranks = np.arange(len(pairs)) - np.searchsorted(owners, owners)
    is_kept = ranks < _SAMPLED
    lowest = np.zeros_like(kept)
    lowest[owners[is_kept], ranks[is_kept]] = pairs[is_kept].astype(np.uint32)
    return lowest


def _project(points: np.ndarray, subjects: np.ndarray, hashes: np.ndarray, values: np.ndarray) -> None:
    """Add each value along the direction that the eight bytes of its hash give."""
    directions = hashes.astype("<u8").view(np.int8).reshape(-1, _DIMENSIONS)
    for axis in range(_DIMENSIONS):
        points[:, axis] += np.bincount(subjects, values * (directions[:, axis] + 0.5) / 128, len(points))


def _are_telling(records: Records, scales: Scales, digests: np.ndarray) -> np.ndarray:
    """Two subjects with one pulse of 70 each are no copies, nor are the many that never had an event."""
    _, firsts, kinds, counts = np.unique(digests, return_index=True, return_inverse=True, return_counts=True)
    is_first = np.zeros(len(digests), bool)
    is_first[firsts] = True
    surprise = np.zeros(len(digests))
    for _, readings in _each_variable(records, scales):
        is_counted = is_first[readings.subjects]
        hashes = _mixed(readings.hashes, _bits(readings.elapsed))[is_counted]
        _, places, holders = np.unique(hashes, return_inverse=True, return_counts=True)
        surprise += np.bincount(readings.subjects[is_counted], np.log(len(firsts) / holders[places]), len(digests))
    is_common = counts > max(10, len(digests) / 8)
    return ((surprise[firsts] > math.log(len(firsts)) + 3) & ~is_common)[kinds]


def _overlapping(hashes: np.ndarray) -> Iterator[tuple[int, int]]:
    """Pairs that share half of these hashes, and ones so rare that chance would hardly do it."""
    count = len(hashes)
    owners = np.nonzero(hashes)[0]
    _, places, holders = np.unique(hashes[hashes > 0], return_inverse=True, return_counts=True)
    is_rare = holders[places] <= _MOST_HOLDERS
    shape = (count, len(holders))
    has = csr_array((np.ones(is_rare.sum()), (owners[is_rare], places[is_rare])), shape=shape)
    shared = triu(has @ has.T, 1).tocoo()
    sizes = np.count_nonzero(hashes, axis=1)
    is_half = 2 * shared.data >= np.maximum(sizes[shared.row], sizes[shared.col]).clip(min=5)
    first, second, common = shared.row[is_half], shared.col[is_half], shared.data[is_half]
    if len(first):
        surprise = has[first].multiply(has[second]) @ np.log(count / holders)
        size = np.minimum(sizes[first], sizes[second])
        ways = gammaln(size + 1) - gammaln(common + 1) - gammaln(size - common + 1)
        is_copy = surprise - ways > math.log(count / _BY_CHANCE)
        yield from zip(first[is_copy].tolist(), second[is_copy].tolist(), strict=True)


def _close(signatures: np.ndarray) -> Iterator[tuple[int, int]]:
    """Pairs that are far closer than the distances to their other neighbours would let one expect.

    Around a point in D dimensions, the number of others within a distance grows as its D-th power.
    """
    count = min(_NEIGHBOURS, len(signatures) - 1)
    if count < 8:
        return
    points = signatures["point"].astype(np.float64)
    distances, neighbours = KDTree(points).query(points, count + 1, eps=0.5)
    shares = distances / distances[:, -1:].clip(min=1e-9)
    halfway = np.median(shares[:, count // 2]).clip(0.5, 0.5 ** (1 / _DIMENSIONS))
    dimensions = np.minimum(math.log(0.5) / math.log(halfway), signatures["changes"])[:, None]
    chance = min(_BY_CHANCE, _CLOSE_BY_CHANCE / len(signatures))
    _, schedules, holders = np.unique(signatures["schedule"], return_inverse=True, return_counts=True)
    # The share of the subjects that could have come as close. It is small if the two have the same rare schedule.
    rivals = np.where(schedules[neighbours] == schedules[:, None], holders[schedules, None] / len(signatures), 1)
    is_near = shares < np.where(rivals < 0.1, 0.4, 0.2)
    is_close = (rivals * count * shares**dimensions < chance) & is_near & (distances[:, -1:] > 0)
    for first, place in np.argwhere(is_close).tolist():
        if first != neighbours[first, place]:
            yield first, int(neighbours[first, place])
