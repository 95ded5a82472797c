"""Drawing bootstrap replicates of the groups, and the ordinary bootstrap that serves any metric."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from treadle import _seeding
from treadle._scoring.accumulator import flatten_score
from treadle._scoring.intervals.limits import Limits, limits_of_any_score, limits_of_proportion
from treadle._watchdog import heartbeat
from treadle.metrics import Metric

MIN_GROUPS = 3
"""With fewer groups a score gets no interval."""
MIN_DRAWS = 400
MAX_DRAWS = 4000
MAX_NUMBERS_PER_CHUNK = 2**22
_MAX_BUCKETS = 499
"""More groups than this are assigned at random to so many buckets, which are drawn instead. It bounds the time."""

Matrix: TypeAlias = np.ndarray | sparse.csr_array
ScoreDraws = Callable[[np.ndarray], Iterator[object]]
"""From the numbers of copies, (draws, buckets), to what the metric computes for each draw."""


class MetricIntervals(NamedTuple):
    """The confidence intervals of one metric's scores."""

    num_groups: int
    """How many groups the scores rest on."""
    limits: dict[str, Limits]
    """By the score's name."""


class Resampler:
    """Makes the draws for one metric. All metrics get the same numbers, so no interval depends on the other metrics.

    Args:
        group_of_row: The group of each sample, or of each row of a `Collected` metric, from 0.
    """

    def __init__(self, group_of_row: np.ndarray) -> None:
        self.rng = np.random.default_rng(_seeding.derive_seeds((0, "bootstrap")))
        self.num_groups = group_of_row.max() + 1
        self.num_buckets = min(self.num_groups, _MAX_BUCKETS)
        bucket_of_group = self.rng.permutation(self.num_groups) % _MAX_BUCKETS
        self.bucket_of_row = bucket_of_group[group_of_row]
        self.rows_to_groups = summing_matrix(group_of_row, self.num_groups)
        self.groups_to_buckets = summing_matrix(bucket_of_group, self.num_buckets)

    def draw_weights(self, numbers_per_draw: int) -> np.ndarray:
        """Return the Bayesian bootstrap's weights, (draws, buckets). There are more draws where they cost little."""
        num_draws = min(max(MAX_NUMBERS_PER_CHUNK // numbers_per_draw, MIN_DRAWS), MAX_DRAWS)
        return self.rng.exponential(size=(num_draws, self.num_buckets))

    def draw_copies(self, num_draws: int) -> np.ndarray:
        """Return the ordinary bootstrap's number of copies of each bucket, (draws, buckets)."""
        return self.rng.multinomial(self.num_buckets, np.full(self.num_buckets, 1 / self.num_buckets), num_draws)


def summing_matrix(target_of_row: np.ndarray, num_targets: int) -> sparse.csr_array:
    """Return the matrix M, (targets, rows), for which `M @ values` adds each row of `values` to its target."""
    num_rows = len(target_of_row)
    return sparse.csr_array((np.ones(num_rows), (target_of_row, np.arange(num_rows))), shape=(num_targets, num_rows))


def effective_num_groups(support: Matrix) -> np.ndarray:
    """Return Kish's effective sample size for each column of (groups, columns): how many equal groups tell as much."""
    return support.sum(0) ** 2 / np.maximum((support * support).sum(0), 1e-300)


def num_supporting_groups(support: Matrix) -> int:
    """Return how many rows of (groups, columns) are not all zero."""
    return int(np.count_nonzero(support.sum(1)))


def is_mean_of_classes(score: float, class_scores: np.ndarray) -> bool:
    """A subclass may compute another score than its parent's `fractions` or `weighting` describes."""
    return bool(len(class_scores)) and math.isclose(score, class_scores.mean(), rel_tol=1e-5, abs_tol=1e-7)


def score_unless_undefined(compute: Callable[..., object], *args: object) -> object:
    """Return `compute(*args)`, or no scores if the metric is undefined for this draw."""
    try:
        return compute(*args)
    except (ValueError, ArithmeticError, LookupError):  # such as a draw with one class only
        return {}


def ordinary_bootstrap(
    name: str,
    metric: Metric,
    scores: Mapping[str, float],
    score_draws: ScoreDraws,
    copies: np.ndarray,
    *,
    support: np.ndarray,
    support_by_label: Matrix,
) -> MetricIntervals:
    """Return the intervals of a metric of which nothing is known but its direction.

    Args:
        name: The metric's name.
        metric: The metric.
        scores: Its scores on the whole pass, by name.
        score_draws: Computes the metric on copies of the buckets.
        copies: The draws, (draws, buckets).
        support: How much each group counts, (groups, 1).
        support_by_label: The same with a column for each label, where the labels are known.
    """

    def finite_scores(draws: np.ndarray) -> dict[str, np.ndarray]:
        rows = []
        for computed in score_draws(draws):
            heartbeat("validation")
            rows.append(flatten_score(name, computed))
        columns = {}
        for score_name in scores:
            column = np.array([row.get(score_name, math.nan) for row in rows], dtype=float)
            columns[score_name] = column[np.isfinite(column)]
        return columns

    num_groups = num_supporting_groups(support)
    if num_groups < MIN_GROUPS:
        return MetricIntervals(num_groups, {})
    num_draws, num_buckets = copies.shape
    rng = np.random.default_rng(0)
    jackknife_scores = None
    limits = {}
    for score_name, drawn in finite_scores(copies).items():
        score = scores[score_name]
        if len(drawn) <= num_draws / 2:  # it is undefined too often
            continue
        is_non_negative = min(drawn.min(), score) >= 0
        may_be_proportion = is_non_negative and max(drawn.max(), score) <= 1
        is_constant = np.ptp(drawn) <= 1e-9 * abs(score)
        if may_be_proportion and (is_constant or metric.higher_is_better):
            # A score that never varies does not show what it rests on, which may be the rarest label alone.
            effective_groups = effective_num_groups(support_by_label if is_constant else support).min(keepdims=True)
            limits[score_name] = limits_of_proportion(np.array([score]), drawn[:, None], effective_groups, rng)
        elif not is_constant:
            if jackknife_scores is None:
                jackknife_scores = finite_scores(1 - np.eye(num_buckets, dtype=int))
            lower_bound = 0 if is_non_negative else -math.inf
            upper_bound = 1 if may_be_proportion and metric.higher_is_better is None else math.inf
            limits[score_name] = limits_of_any_score(
                score, drawn, jackknife_scores[score_name], effective_num_groups(support)[0], (lower_bound, upper_bound)
            )
    return MetricIntervals(num_groups, limits)
