"""Confidence intervals of a `Collected` metric, by resampling its rows."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle import _nest
from treadle._scoring.intervals import resampling
from treadle._scoring.intervals.limits import limits_of_proportion
from treadle._scoring.intervals.resampling import MetricIntervals, Resampler
from treadle._scoring.intervals.sample_groups import SampleGroups
from treadle._watchdog import heartbeat
from treadle.errors import DataError
from treadle.metrics import Collected


def collected_metric_intervals(
    name: str, metric: Collected, scores: Mapping[str, float], groups: SampleGroups
) -> MetricIntervals | None:
    """Use the Bayesian bootstrap if the metric's `weighting` describes its scores, and else the ordinary one.

    It returns None if the outputs and targets have no rows that can be resampled.
    """
    try:
        rows = metric._join_batches()
        num_rows, select_rows = _row_selector(rows, num_samples=sum(size or 0 for size in metric._sizes))
        resampler = Resampler(_group_of_each_row(metric, num_rows, groups))
    except DataError:  # the fields share no rows, as for another library's metric that is given its batches one by one
        return None

    if weighting := metric.weighting():
        row_support, score_weighted_rows = weighting
        if intervals := _bayesian_bootstrap(name, scores, row_support, score_weighted_rows, resampler):
            return intervals

    scratch_metric = copy.copy(metric)

    def score_draws(copies: np.ndarray) -> Iterator[object]:
        for bucket_copies in copies:
            drawn_rows = np.repeat(np.arange(num_rows), bucket_copies[resampler.bucket_of_row])
            scratch_metric.reset()
            scratch_metric.merge({"batches": [tuple(select_rows(drawn_rows))]})
            yield resampling.score_unless_undefined(scratch_metric.compute)

    support = resampler.rows_to_groups.sum(1)[:, None]
    support_by_label = support
    target = rows[1]
    if isinstance(target, Tensor) and target.shape == (num_rows,) and (target == target.long()).all():
        labels, label_of_row = target.unique(return_inverse=True)
        support_by_label = resampler.rows_to_groups @ resampling.summing_matrix(label_of_row.numpy(), len(labels)).T
    copies = resampler.draw_copies(resampling.MIN_DRAWS)
    return resampling.ordinary_bootstrap(
        name, metric, scores, score_draws, copies, support=support, support_by_label=support_by_label
    )


def _row_selector(rows: tuple[Any, Any], num_samples: int) -> tuple[int, Callable[[np.ndarray], Any]]:
    """Return the number of rows in the joined (output, target), and a function that selects rows by index."""
    if num_samples and all(isinstance(leaf, Tensor) and num_samples in leaf.shape for leaf in _nest.leaves(rows)):

        def select_samples(indices: np.ndarray) -> Any:  # in whichever dimension they were joined
            index = torch.from_numpy(indices)
            return _nest.map_tensors(lambda tensor: tensor.index_select(tensor.shape.index(num_samples), index), rows)

        return num_samples, select_samples
    num_rows = _nest.num_samples(rows)
    _nest.take_samples(rows, slice(1), num_rows)  # raises now if rows cannot be selected
    return num_rows, lambda indices: _nest.take_samples(rows, indices, num_rows)


def _group_of_each_row(metric: Collected, num_rows: int, groups: SampleGroups) -> np.ndarray:
    """Packed rows, such as tokens, do not tell their samples, so then those of a micro-batch form one group."""
    sizes = groups.micro_batch_sizes
    if num_rows == sum(sizes):
        return groups.group_of_each_sample()
    rows_per_micro_batch = [_nest.num_samples(batch) for batch in metric._batches]
    if len(rows_per_micro_batch) != len(sizes) or sum(rows_per_micro_batch) != num_rows or not num_rows:
        raise DataError("The rows cannot be traced to their batches.")
    first_samples = np.cumsum([0, *sizes[:-1]])
    group_of_micro_batch = groups.group_of_each_sample(are_pooled=[True] * len(sizes))[first_samples]
    return np.repeat(group_of_micro_batch, rows_per_micro_batch)


def _bayesian_bootstrap(
    name: str,
    scores: Mapping[str, float],
    row_support: np.ndarray,
    score_weighted_rows: Callable[[np.ndarray], Any],
    resampler: Resampler,
) -> MetricIntervals | None:
    """Return the intervals by what `Collected.weighting` gave, or None if that does not reproduce the scores."""

    def class_scores_by_name(bucket_weights: np.ndarray) -> dict[str, np.ndarray]:
        """From (draws, buckets) to (draws, classes) for each score."""
        heartbeat("validation")
        result = score_weighted_rows(bucket_weights[:, resampler.bucket_of_row])
        if not isinstance(result, Mapping):
            return {name: result}
        return {f"{name}/{key}" if name else key: values for key, values in result.items()}

    num_rows, num_classes = row_support.shape[:2]
    group_support = resampler.rows_to_groups @ row_support.reshape(num_rows, -1)
    # A class rests on its scarcest type of row.
    effective_groups = resampling.effective_num_groups(group_support).reshape(num_classes, -1).min(1)

    equal_weights = np.ones((1, resampler.num_buckets))
    unweighted = {key: values[0] for key, values in class_scores_by_name(equal_weights).items() if key in scores}
    if not unweighted:
        return None
    for score_name, class_scores in unweighted.items():
        if not resampling.is_mean_of_classes(scores[score_name], class_scores[~np.isnan(class_scores)]):
            return None

    weights = resampler.draw_weights(row_support.size)
    chunk_size = 1 + resampling.MAX_NUMBERS_PER_CHUNK // num_rows
    chunks = [class_scores_by_name(weights[start : start + chunk_size]) for start in range(0, len(weights), chunk_size)]
    limits = {}
    for score_name, class_scores in unweighted.items():
        is_defined = ~np.isnan(class_scores)
        draws = np.concatenate([chunk[score_name] for chunk in chunks])[:, is_defined]
        limits[score_name] = limits_of_proportion(
            class_scores[is_defined], draws, effective_groups[is_defined], resampler.rng
        )
    return MetricIntervals(resampling.num_supporting_groups(group_support), limits)
