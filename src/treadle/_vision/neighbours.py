"""Nearest-neighbour search by cosine distance, for finding near copies among vectors.

Two rows are near copies if they agree, and agree far better than either does with the rest of the set.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

Pair = tuple[int, int]

LONGEST_SHORT_BURST = 24
"""`mutual_neighbours` takes a row's further neighbours for the rest of the set, so it misses a larger set of copies."""
MAX_BURST_SHARE = 0.3
"""Look-alikes that make up more of the data than this are its scene, or a slow change, and no burst."""

_MIN_CHAIN_LENGTH = 51
_NEARER_THAN_REST = 0.25
"""Near copies are at most this share of the distance to the rest of the set apart."""
_MIN_DETAIL = 0.3
"""The share of a vector that must differ from the usual one. With less, unrelated samples agree by chance."""
_FULL_DETAIL = 0.55
_MIN_LENGTH = 40
_MAX_LENGTH = 160
"""Those shares are of a vector's length, held within these limits."""
_TIGHT_LIMIT = 0.05
"""Pairs within this distance are seldom parted by a random cut, so they can be sought in smaller parts."""
_PART_SIZE = 16384
_SMALL_PART_SIZE = 2048
_TREES = 4
_ROWS_AT_ONCE = 512


class NearCopies(NamedTuple):
    """Indices of samples."""

    pairs: list[Pair]
    """These connect the near copies. A long burst has only as many as that takes."""
    look_alikes: Sequence[Sequence[int]] = ()
    """Large sets in which copies may have been missed: a fixed camera's images, or a burst of a subject that moves."""
    possible_bursts: Sequence[Sequence[int]] = ()
    """Sets of shots that match as those of a burst do, but perhaps by chance."""
    scenes: Sequence[Sequence[int]] = ()
    """All the large sets of similar images."""


def near_copies(vectors: np.ndarray, max_distance: float) -> NearCopies:
    """Find the near copies among rows. The columns should be on one scale, and no two rows be equal."""
    offsets = offsets_from_usual(vectors)
    detail = detail_of(offsets)
    pairs = mutual_neighbours(offsets, max_distance * detail)
    look_alikes = []
    detailed = np.flatnonzero(detail)
    for rows in large_clusters(offsets[detailed], max_distance):
        first, *others = members = detailed[rows].tolist()
        directions = normalised(offsets[members])
        is_tight = (directions @ directions[0]).min() > 1 - max_distance
        if is_tight and len(members) <= MAX_BURST_SHARE * len(vectors):
            pairs += [(first, other) for other in others]
        else:
            look_alikes.append(members)
    return NearCopies(sorted(set(pairs)), look_alikes)


def offsets_from_usual(vectors: np.ndarray) -> np.ndarray:
    """Subtract what most rows share, such as a fixed camera's background. A handful of rows cannot tell that."""
    vectors = vectors.astype(np.float32)
    return vectors - median_row(vectors) if len(vectors) >= 12 else vectors


def median_row(vectors: np.ndarray) -> np.ndarray:
    """Return the median of about 2,000 rows at most."""
    return np.median(vectors[:: len(vectors) // 2000 + 1], axis=0)


def detail_of(vectors: np.ndarray) -> np.ndarray:
    """Return for each row a number from 0, for too few values to tell it by, to 1 for enough."""
    squared_lengths = np.maximum(np.square(vectors).sum(1), 1e-12)
    nonzero_count = np.abs(vectors).sum(1) ** 2 / squared_lengths  # exact if those values are equally large
    share = nonzero_count / np.clip(vectors.shape[1], _MIN_LENGTH, _MAX_LENGTH)
    return np.where(share < _MIN_DETAIL, 0, np.minimum(share / _FULL_DETAIL, 1) ** 2)


def mutual_neighbours(vectors: np.ndarray, max_distances: np.ndarray) -> list[Pair]:
    """Return the pairs of rows that are near copies of each other.

    Args:
        vectors: one row for each sample.
        max_distances: each row's limit. Rows with a limit of 0 take no part.
    """
    directions = normalised(vectors)
    part_size = _PART_SIZE if max_distances.max(initial=0) > _TIGHT_LIMIT else _SMALL_PART_SIZE
    pairs = set()
    for rows in _parts(directions, np.flatnonzero(max_distances), part_size):
        neighbours = set(_neighbours(directions[rows], max_distances[rows]))
        for one, other in neighbours:
            if rows[one] < rows[other] and (other, one) in neighbours:
                pairs.add((int(rows[one]), int(rows[other])))
    return sorted(pairs)


def nearest_rows(points: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's nearest others by Euclidean distance, and the distances, both of shape (rows, count)."""
    count = min(count, len(points) - 1)
    nearest = np.full((len(points), count), -1)
    squares = np.full((len(points), count), np.inf, np.float32)
    for rows in _parts(points, np.arange(len(points)), _SMALL_PART_SIZE // 2):
        part = points[rows]
        lengths = np.square(part).sum(1)
        between = lengths[:, None] + lengths - 2 * part @ part.T
        np.fill_diagonal(between, np.inf)
        columns = np.argpartition(between, count - 1, axis=1)[:, :count]
        is_known = (rows[columns][:, :, None] == nearest[rows][:, None]).any(2)
        new_squares = np.where(is_known, np.inf, np.take_along_axis(between, columns, 1))
        all_squares = np.hstack([squares[rows], new_squares])
        best = np.argsort(all_squares, axis=1, kind="stable")[:, :count]
        nearest[rows] = np.take_along_axis(np.hstack([nearest[rows], rows[columns]]), best, 1)
        squares[rows] = np.take_along_axis(all_squares, best, 1)
    return nearest, np.sqrt(np.maximum(squares, 0))


def large_clusters(vectors: np.ndarray, max_distance: float) -> list[np.ndarray]:
    """Return the sets of rows that steps of up to `max_distance` connect, if they are longer than a short burst."""
    directions = normalised(vectors)
    links = [np.zeros((2, 0), np.int64)]
    for rows in _parts(directions, np.arange(len(vectors)), _SMALL_PART_SIZE):
        part = directions[rows]
        is_linked = part @ part.T > 1 - max_distance
        labels = connected_components(coo_array(is_linked), directed=False)[1]
        first_of_label = np.unique(labels, return_index=True)[1]
        links.append(np.stack([rows, rows[first_of_label[labels]]]))
    labels = components(len(vectors), np.concatenate(links, axis=1))
    return [np.flatnonzero(labels == label) for label in np.flatnonzero(np.bincount(labels) > LONGEST_SHORT_BURST)]


def is_chain(size: int, count: int) -> bool:
    """Return whether so many linked samples, among `count`, are steps of a slow change, whose ends are no copies."""
    return size >= _MIN_CHAIN_LENGTH and size > MAX_BURST_SHARE * count


def components(count: int, ends: np.ndarray) -> np.ndarray:
    """Return the connected component of each of `count` rows. `ends`, of shape (2, links), has the linked rows."""
    graph = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def normalised(vectors: np.ndarray) -> np.ndarray:
    """Return the rows at a length of 1."""
    vectors = np.asarray(vectors, np.float32)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-6)


def _neighbours(directions: np.ndarray, max_distances: np.ndarray) -> Iterator[Pair]:
    """Yield each row with the rows that are within its limit, and far nearer to it than the rest."""
    rank_of_rest = min(len(directions) * 2 // 3, max(LONGEST_SHORT_BURST, len(directions) // 50))
    for start in range(0, len(directions), _ROWS_AT_ONCE):
        cosines = directions[start : start + _ROWS_AT_ONCE] @ directions.T
        limits = max_distances[start : start + _ROWS_AT_ONCE]
        np.fill_diagonal(cosines[:, start:], -1)
        rows = np.flatnonzero(1 - cosines.max(1) < limits)  # most have no neighbour, and need no sorting
        distances = np.maximum(1 - cosines[rows], 0)
        limits = limits[rows]
        if rank_of_rest > 1:
            to_rest = np.partition(distances, rank_of_rest - 1, axis=1)[:, rank_of_rest - 1]
            limits = np.minimum(limits, _NEARER_THAN_REST * to_rest - 1e-5)
        near_rows, columns = np.nonzero(distances < limits[:, None])
        yield from zip((start + rows[near_rows]).tolist(), columns.tolist(), strict=True)


def _parts(directions: np.ndarray, rows: np.ndarray, part_size: int) -> Iterator[np.ndarray]:
    """Yield sets of rows to compare in full. A large set is halved along random directions, several times over."""
    rng = np.random.default_rng(0)
    waiting = [rows] * (_TREES if len(rows) > part_size else 1)
    while waiting:
        rows = waiting.pop()
        if len(rows) > part_size:
            axis = np.asarray(rng.normal(size=directions.shape[1]), np.float32)
            order = np.argsort(directions[rows] @ axis, kind="stable")
            waiting += np.array_split(rows[order], 2)
        elif len(rows):
            yield rows
