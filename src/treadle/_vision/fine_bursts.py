"""Telling bursts apart among shots that all look the same, as of equal balls under a fixed camera.

Fixed tolerances match any two such shots. But a burst holds some measure steady, such as its subject's exact place or
size, or the light, and a network can know it again by that. So the tolerances are estimated from the shots themselves.
"""

import numpy as np
from scipy.spatial import KDTree
from scipy.special import chdtri

from treadle._vision import neighbours

_LOWER_QUARTILE = 0.32
"""Of the absolute value of a standard normal variable."""
_MAX_STEADY_CHANGE = 0.5
"""A steady measure changes between related shots by at most this share of what it does between any two."""
_MISSED_BY_ORDER = 1e-5
_MISSED_BY_DISTANCE = 1e-3
"""The shares of a burst's pairs that may fall outside the tolerance. By order, each one would cut its burst in two."""
_MIN_SHARE_IN_ORDER = 0.8
"""The names are in the bursts' order if this share of the shots is linked to the one before or after."""
_MARGIN = 1.5
"""For the error in a tolerance that was estimated without the help of the order."""
_MIN_TIMES_CHANCE = 3
_MIN_CHANCE = 3
"""A smaller count of chance pairs is mostly luck."""
_NEAREST = 6
_PROBES = 128
_ROUNDS = 3
_TOLERANCE_SHARES = (1, 0.7, 0.5, 0.35)
"""Where bursts lie close together, a shot's nearest is often of another, and the tolerance comes out too wide."""


def fine_burst_pairs(measures: np.ndarray) -> np.ndarray:
    """Return the pairs of shots, of shape (pairs, 2), that agree far better than chance explains.

    Args:
        measures: A row for each shot, in the listing's order. Each column is in units of its own precision.
    """
    return np.concatenate([_pairs_by_order(measures), _pairs_by_distance(measures)])


def possible_bursts(measures: np.ndarray) -> np.ndarray:
    """Return a number for each shot, which is equal within a burst. Bursts that cannot be told apart share theirs."""
    pairs = _pairs_by_order(measures)
    if len(np.unique(pairs)) < _MIN_SHARE_IN_ORDER * len(measures):
        points = _steady_measures(measures, _change_between_nearest(measures))
        if not points.size:
            return np.zeros(len(measures), np.int64)
        pairs = _pairs_within(points, _MARGIN * _tolerance(points, _MISSED_BY_ORDER), neighbours.LONGEST_SHORT_BURST)
    return neighbours.components(len(measures), pairs.T)


def _pairs_by_order(measures: np.ndarray) -> np.ndarray:
    """Link each shot to the next, unless a measure jumps. Shots that are further apart show the rate of chance."""
    rows = np.arange(len(measures))
    pairs = np.column_stack([rows[:-1], rows[1:]])
    points = _steady_measures(measures, _usual_change(np.diff(measures, axis=0)))
    if not points.size:
        return pairs[:0]
    tolerance = _tolerance(points, _MISSED_BY_ORDER)
    lag = min(neighbours.LONGEST_SHORT_BURST + 1, len(points) // 2)
    is_linked = np.linalg.norm(np.diff(points, axis=0), axis=1) <= tolerance
    by_chance = np.linalg.norm(points - np.roll(points, lag, 0), axis=1) <= tolerance
    return pairs[is_linked] if is_linked.sum() > _MIN_TIMES_CHANCE * max(by_chance.sum(), _MIN_CHANCE) else pairs[:0]


def _pairs_by_distance(measures: np.ndarray) -> np.ndarray:
    """Link the shots that form small clumps. A large one may be a class, and is left alone."""
    points = _steady_measures(measures, _change_between_nearest(measures))
    if points.shape[1] > 1:
        # Shuffling each principal axis by itself keeps the spread and the correlations, and breaks up the clumps.
        axes = np.linalg.eigh(np.cov(points.T))[1]
        shuffled = np.random.default_rng(0).permuted(points @ axes, axis=0)
        for share in _TOLERANCE_SHARES:
            tolerance = share * _tolerance(points, _MISSED_BY_DISTANCE)
            num_close, by_chance = (len(_pairs_within(cloud, tolerance / 2)) for cloud in (points, shuffled))
            if num_close > _MIN_TIMES_CHANCE * max(by_chance, _MIN_CHANCE):
                pairs = _pairs_within(points, tolerance)
                clumps = neighbours.components(len(points), pairs.T)
                is_in_small_clump = np.bincount(clumps)[clumps] <= neighbours.LONGEST_SHORT_BURST
                if is_in_small_clump.mean() > 0.5:
                    return pairs[is_in_small_clump[pairs[:, 0]]]
    return np.zeros((0, 2), np.int64)


def _change_between_nearest(measures: np.ndarray) -> np.ndarray:
    """Return each measure's usual change between shots that are nearest in all the other measures."""
    columns = np.ascontiguousarray(measures.T)
    changes = _change_between_any(measures)
    for _ in range(_ROUNDS):
        differences = []
        for probe in range(0, len(measures), len(measures) // _PROBES + 1):
            gaps = columns - columns[:, probe, None]  # (measures, shots)
            squares = np.square(gaps / changes[:, None])
            distances = squares.sum(0) - squares
            distances[:, probe] = np.inf
            differences.append(gaps[np.arange(len(gaps)), distances.argmin(1)])
        changes = _usual_change(np.array(differences))
    return changes


def _steady_measures(measures: np.ndarray, changes: np.ndarray) -> np.ndarray:
    """Return the columns that bursts hold steady, in units of their usual `changes` within a burst."""
    is_steady = changes <= _MAX_STEADY_CHANGE * _change_between_any(measures)
    return measures[:, is_steady] / changes[is_steady]


def _change_between_any(measures: np.ndarray) -> np.ndarray:
    return np.maximum(np.sqrt(2) * measures.std(0), 1)


def _usual_change(differences: np.ndarray) -> np.ndarray:
    """Return each column's standard deviation, from its small values: half of the rows may span two bursts."""
    return np.maximum(np.quantile(np.abs(differences), 0.25, axis=0) / _LOWER_QUARTILE, 1)


def _tolerance(points: np.ndarray, missed_share: float) -> float:
    return float(np.sqrt(chdtri(points.shape[1], missed_share)))


def _pairs_within(points: np.ndarray, distance: float, num_nearest: int = _NEAREST) -> np.ndarray:
    """Return each point with those of its nearest few that are within the distance."""
    distances, nearest = KDTree(points).query(points, num_nearest + 1, distance_upper_bound=distance)
    rows, ranks = np.nonzero(np.isfinite(distances) & (nearest != np.arange(len(points))[:, None]))
    return np.unique(np.sort(np.column_stack([rows, nearest[rows, ranks]])), axis=0)
