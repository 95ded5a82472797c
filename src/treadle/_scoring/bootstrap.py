"""How far a score could be off by the luck of the samples: 95% intervals, from drawing their groups again and again.

A metric that can weight its samples gets a Bayesian bootstrap, in which no draw loses a rare class. Any other is
scored on whole copies of the groups. `limits` turns the draws into an interval.
"""

import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from treadle import _nest, _seeding
from treadle._data.batch import Batch, MicroBatch
from treadle._data.feeds import Feed
from treadle._distributed.world import World
from treadle._scoring import interval_limits, sample_sums
from treadle._scoring.accumulator import flat
from treadle._scoring.interval_limits import Limits
from treadle._scoring.sample_groups import Origin, SampleGroups
from treadle._scoring.sample_sums import SampleSums
from treadle._step.objective import ForwardOutput
from treadle._watchdog import beat
from treadle.errors import DataError, SettingError, nearest
from treadle.metrics import Collected, Metric, Summed

_FEWEST_GROUPS = 3
_LOTS = 499
"""More groups than this are dealt at random into so many lots, which are drawn in their place. It bounds the time."""
_FEWEST_DRAWS, _DRAWS_OF_SUMS, _MOST_DRAWS = 400, 1000, 4000
_NUMBERS_AT_ONCE = 2**22


class _Part(NamedTuple):
    place: tuple[int, int]
    origin: Origin
    sums: dict[str, SampleSums]


class _Found(NamedTuple):
    groups: int
    limits: dict[str, Limits]


class Bootstrap:
    def __init__(self, metrics: Mapping[str, Metric], wanted: Collection[str] | None) -> None:
        """`metrics` are those of the pass. `wanted` names scores; by default all that are numbers."""
        self._wanted = wanted
        owners = {
            asked: [name for name in metrics if f"{asked}/".startswith(f"{name}/")] for asked in wanted or metrics
        }
        if (unknown := [asked for asked, names in owners.items() if not names]) and "" not in metrics:
            raise SettingError(f"There is no metric {unknown[0]!r} to give an interval.{nearest(unknown[0], metrics)}")
        self._metrics = {
            name: metric
            for name, metric in metrics.items()
            if not name or any(name in names for names in owners.values())
        }
        self._summed = {
            name: copy.deepcopy(metric) for name, metric in self._metrics.items() if isinstance(metric, Summed)
        }
        self._parts: list[_Part] = []

    def take(self, batch: Batch, part: MicroBatch, outcome: ForwardOutput) -> None:
        if outcome.output is None:
            return
        pair = (outcome.output, outcome.target)
        pairs = sample_sums.pairs_by_sample(pair, part.samples) if self._summed else []
        sums = {}
        for name, metric in list(self._summed.items()):
            whole = sample_sums.sums_of(metric, pair)
            if not self._parts and _gives_a_matrix(metric):  # it gets no interval, and its sums may be vast
                del self._summed[name]
            else:
                sums[name] = sample_sums.sums_by_sample(metric, pairs, whole, part.samples)
        self._parts.append(_Part((batch.number, part.offset), Origin.of(batch, part), sums))

    def intervals(self, scores: Mapping[str, Any], world: World, feed: Feed) -> dict[str, float]:
        """`NAME_low`, `NAME_high` and `interval_groups`. `scores` are those of the pass's merged metrics."""
        by_rank = world.gather([] if feed.was_a_copy else self._parts)
        parts = sorted((part for of_rank in by_rank for part in of_rank), key=lambda part: part.place)
        groups = SampleGroups(getattr(feed.loader, "dataset", None), [part.origin for part in parts])
        numbers = {
            key: value
            for key, value in scores.items()
            if isinstance(value, (int, float)) and math.isfinite(value) and (not self._wanted or key in self._wanted)
        }
        found: list[_Found | None] = []
        for name, metric in self._metrics.items():
            asked = {key: value for key, value in numbers.items() if not name or f"{key}/".startswith(f"{name}/")}
            if asked and isinstance(metric, Summed) and all(name in part.sums for part in parts):
                found.append(_of_sums(name, metric, asked, [part.sums[name] for part in parts], groups))
            elif asked and isinstance(metric, Collected):
                found.append(_of_rows(name, metric, asked, groups))
        intervals = {
            f"{key}_{side}": float(f"{limit:.6g}")
            for each in found
            if each and each.groups >= _FEWEST_GROUPS
            for key, pair in each.limits.items()
            for side, limit in zip(("low", "high"), pair, strict=True)
        }
        counts = [each.groups for each in found if each]
        return intervals | ({"interval_groups": min(counts)} if counts else {})


def _gives_a_matrix(metric: Summed) -> bool:
    with suppress(Exception):  # one batch may be too little to score
        return getattr(metric.compute(), "ndim", 0) > 1
    return False


class _Lots:
    """Draws for one metric. Every metric gets the same numbers, so its interval does not depend on the others."""

    def __init__(self, group_of_row: np.ndarray) -> None:
        self.rng = np.random.default_rng(_seeding.derive((0, "bootstrap")))
        groups = group_of_row.max() + 1
        lot_of_group = self.rng.permutation(groups) % _LOTS
        self.count = min(groups, _LOTS)
        self.of_row = lot_of_group[group_of_row]
        self.rows_to_groups = _adder(group_of_row, groups)
        self.groups_to_lots = _adder(lot_of_group, self.count)

    def weights(self, numbers_in_a_draw: int) -> np.ndarray:
        """The Bayesian bootstrap's, (draws, lots). There are more draws where they cost little."""
        draws = min(max(_NUMBERS_AT_ONCE // numbers_in_a_draw, _FEWEST_DRAWS), _MOST_DRAWS)
        return self.rng.exponential(size=(draws, self.count))

    def copies(self, draws: int) -> np.ndarray:
        """The ordinary bootstrap's, (draws, lots)."""
        return self.rng.multinomial(self.count, np.full(self.count, 1 / self.count), draws)


def _adder(targets: np.ndarray, count: int) -> sparse.csr_array:
    """The matrix that adds each row of another to its target."""
    return sparse.csr_array((np.ones(len(targets)), (targets, np.arange(len(targets)))), shape=(count, len(targets)))


def _effective_groups(support: Any) -> np.ndarray:
    """Kish's number for each column of (groups, columns): that of equal groups which would tell as much."""
    return support.sum(0) ** 2 / np.maximum((support * support).sum(0), 1e-300)


def _bearing_groups(support: Any) -> int:
    return int(np.count_nonzero(support.sum(1)))


def _is_mean_of(score: float, class_scores: np.ndarray) -> bool:
    """A subclass may compute another score than its parent's hook describes."""
    return bool(len(class_scores)) and math.isclose(score, class_scores.mean(), rel_tol=1e-5, abs_tol=1e-7)


def _of_sums(
    name: str, metric: Summed, scores: Mapping[str, float], parts: Sequence[SampleSums], groups: SampleGroups
) -> _Found:
    lots = _Lots(groups.numbers([part.is_whole for part in parts]))
    totals = {key: total.cpu() for key, total in metric.state_dict().items()}
    by_sample = {key: sample_sums.joined(parts, groups.sizes, key, total.numel()) for key, total in totals.items()}
    by_group = {key: lots.rows_to_groups @ rows for key, rows in by_sample.items()}
    at_once = 1 + _NUMBERS_AT_ONCE // sum(total.numel() for total in totals.values())

    def as_sums(rows: np.ndarray, key: str) -> Tensor:
        return torch.from_numpy(rows).to(totals[key].dtype).reshape(-1, *totals[key].shape)

    fractions = []
    for start in range(0, lots.rows_to_groups.shape[0], at_once):
        sums = {key: as_sums(rows[start : start + at_once].toarray(), key) for key, rows in by_group.items()}
        if name not in scores or (pair := metric.fractions(sums, totals)) is None:
            break
        fractions.append([sparse.csr_array(side.double().numpy()) for side in pair])
    if fractions:
        hits, wholes = (sparse.vstack(side, "csr") for side in zip(*fractions, strict=True))
        if found := _of_fractions(name, scores[name], hits, wholes, lots):
            return found

    by_lot = {key: lots.groups_to_lots @ rows for key, rows in by_group.items()}

    def score_copies(copies: np.ndarray) -> Iterator[Any]:
        for start in range(0, len(copies), at_once):
            some = copies[start : start + at_once]
            drawn = {key: as_sums(some @ rows, key).contiguous() for key, rows in by_lot.items()}
            for number in range(len(some)):
                yield _unless_undefined(metric.score, {key: values[number] for key, values in drawn.items()})

    has_sums = sum(np.diff(rows.indptr) for rows in by_sample.values()) > 0
    support = (lots.rows_to_groups @ has_sums)[:, None]
    return _of_copies(name, metric, scores, score_copies, lots.copies(_DRAWS_OF_SUMS), support, support)


def _of_fractions(name: str, score: float, hits: Any, wholes: Any, lots: _Lots) -> _Found | None:
    """`hits` and `wholes` are sparse, (groups, classes)."""
    occurring = np.flatnonzero(wholes.sum(0))
    hits, wholes = hits[:, occurring], wholes[:, occurring]
    class_scores = hits.sum(0) / wholes.sum(0)
    if not _is_mean_of(score, class_scores):
        return None
    weights = lots.weights(len(occurring))
    draws = (weights @ (lots.groups_to_lots @ hits)) / (weights @ (lots.groups_to_lots @ wholes))
    found = interval_limits.of_shares(class_scores, draws, _effective_groups(wholes), lots.rng)
    return _Found(_bearing_groups(wholes), {name: found})


def _of_rows(name: str, metric: Collected, scores: Mapping[str, float], groups: SampleGroups) -> _Found | None:
    try:
        rows = metric._joined()
        count, take = _row_taker(rows, sum(size or 0 for size in metric._sizes))
        lots = _Lots(_group_of_each_row(metric, count, groups))
    except DataError:  # the fields share no rows, as for another library's metric that is given its batches one by one
        return None
    if (weighting := metric.weighting()) and (found := _of_weighted(name, scores, *weighting, lots)):
        return found
    resampled = copy.copy(metric)

    def score_copies(copies: np.ndarray) -> Iterator[Any]:
        for of_lots in copies:
            resampled.reset()
            resampled.merge({"batches": [tuple(take(np.repeat(np.arange(count), of_lots[lots.of_row])))]})
            yield _unless_undefined(resampled.compute)

    support = lots.rows_to_groups.sum(1)[:, None]
    by_label = support
    labels = rows[1]
    if isinstance(labels, Tensor) and labels.shape == (count,) and (labels == labels.long()).all():
        kinds, places = labels.unique(return_inverse=True)
        by_label = lots.rows_to_groups @ _adder(places.numpy(), len(kinds)).T
    return _of_copies(name, metric, scores, score_copies, lots.copies(_FEWEST_DRAWS), support, by_label)


def _row_taker(rows: Any, samples: int) -> tuple[int, Callable[[np.ndarray], Any]]:
    """How many rows there are, and a function that takes some."""
    if samples and all(isinstance(leaf, Tensor) and samples in leaf.shape for leaf in _nest.leaves(rows)):

        def take(draw: np.ndarray) -> Any:  # in whichever dimension they were joined
            chosen = torch.from_numpy(draw)
            return _nest.map_tensors(lambda tensor: tensor.index_select(tensor.shape.index(samples), chosen), rows)

        return samples, take
    count = _nest.num_samples(rows)
    _nest.take(rows, slice(1), count)
    return count, lambda draw: _nest.take(rows, draw, count)


def _group_of_each_row(metric: Collected, count: int, groups: SampleGroups) -> np.ndarray:
    """Packed rows, such as tokens, do not tell their samples, so those of a micro-batch stay together."""
    if count == sum(groups.sizes):
        return groups.numbers()
    lengths = [_nest.num_samples(batch) for batch in metric._batches]
    if len(lengths) != len(groups.sizes) or sum(lengths) != count or not count:
        raise DataError("The rows cannot be traced to their batches.")
    starts = np.cumsum([0, *groups.sizes[:-1]])
    return np.repeat(groups.numbers([True] * len(lengths))[starts], lengths)


def _of_weighted(
    name: str, scores: Mapping[str, float], support: np.ndarray, weighted: Callable[[np.ndarray], Any], lots: _Lots
) -> _Found | None:
    def by_key(weights: np.ndarray) -> dict[str, np.ndarray]:
        beat("validation")
        result = weighted(weights[:, lots.of_row])
        if not isinstance(result, Mapping):
            return {name: result}
        return {f"{name}/{key}" if name else key: values for key, values in result.items()}

    by_group = lots.rows_to_groups @ support.reshape(len(support), -1)
    groups = _effective_groups(by_group).reshape(support.shape[1], -1).min(1)
    plain = {key: values[0] for key, values in by_key(np.ones((1, lots.count))).items() if key in scores}
    if not plain or not all(_is_mean_of(scores[key], values[~np.isnan(values)]) for key, values in plain.items()):
        return None
    weights = lots.weights(support.size)
    at_once = 1 + _NUMBERS_AT_ONCE // len(support)
    drawn = [by_key(weights[start : start + at_once]) for start in range(0, len(weights), at_once)]
    found = {}
    for key, class_scores in plain.items():
        defined = ~np.isnan(class_scores)
        draws = np.concatenate([some[key] for some in drawn])[:, defined]
        found[key] = interval_limits.of_shares(class_scores[defined], draws, groups[defined], lots.rng)
    return _Found(_bearing_groups(by_group), found)


def _of_copies(
    name: str,
    metric: Metric,
    scores: Mapping[str, float],
    score_copies: Callable[[np.ndarray], Iterator[Any]],
    copies: np.ndarray,
    support: np.ndarray,
    by_label: Any,
) -> _Found:
    """For a metric of which nothing is known but its direction. `by_label` is `support` with a column per label."""

    def finite_scores(copies: np.ndarray) -> dict[str, np.ndarray]:
        rows = []
        for score in score_copies(copies):
            beat("validation")
            rows.append(flat(name, score))
        columns = {key: np.array([row.get(key, math.nan) for row in rows], dtype=float) for key in scores}
        return {key: column[np.isfinite(column)] for key, column in columns.items()}

    found = _Found(_bearing_groups(support), {})
    if found.groups < _FEWEST_GROUPS:
        return found
    rng = np.random.default_rng(0)
    left_out = None
    for key, draws in finite_scores(copies).items():
        score = scores[key]
        if len(draws) <= len(copies) / 2:
            continue
        is_positive = min(draws.min(), score) >= 0
        may_be_a_share = is_positive and max(draws.max(), score) <= 1
        is_constant = np.ptp(draws) <= 1e-9 * abs(score)
        if may_be_a_share and (is_constant or metric.higher_is_better):
            # A score that never varies does not show what it rests on, which may be the rarest label alone.
            groups = _effective_groups(by_label if is_constant else support).min(keepdims=True)
            found.limits[key] = interval_limits.of_shares(np.array([score]), draws[:, None], groups, rng)
        elif not is_constant:
            left_out = left_out or finite_scores(1 - np.eye(copies.shape[1], dtype=int))
            is_capped = may_be_a_share and metric.higher_is_better is None
            bounds = (0 if is_positive else -math.inf, 1 if is_capped else math.inf)
            found.limits[key] = interval_limits.of_any_score(
                score, draws, left_out[key], _effective_groups(support)[0], bounds
            )
    return found


def _unless_undefined(score: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return score(*arguments)
    except (ValueError, ArithmeticError, LookupError):  # such as a draw with one class only
        return {}
