"""Confidence intervals of a `Summed` metric, by resampling its sums."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from treadle._scoring.intervals import resampling
from treadle._scoring.intervals.limits import limits_of_proportion
from treadle._scoring.intervals.resampling import MetricIntervals, Resampler
from treadle._scoring.intervals.sample_groups import SampleGroups
from treadle._scoring.intervals.sample_sums import SampleSums, concatenate_sums
from treadle.metrics import Summed

_NUM_ORDINARY_DRAWS = 1000


def summed_metric_intervals(
    name: str, metric: Summed, scores: Mapping[str, float], micro_batch_sums: Sequence[SampleSums], groups: SampleGroups
) -> MetricIntervals:
    """Use the Bayesian bootstrap if the metric's `fractions` describe its score, and else the ordinary one."""
    resampler = Resampler(groups.group_of_each_sample([sums.is_pooled for sums in micro_batch_sums]))
    totals = {key: total.cpu() for key, total in metric.state_dict().items()}
    sums_by_sample = {
        key: concatenate_sums(micro_batch_sums, groups.micro_batch_sizes, key, total.numel())
        for key, total in totals.items()
    }
    sums_by_group = {key: resampler.rows_to_groups @ rows for key, rows in sums_by_sample.items()}

    if name in scores and (fractions := _fractions_by_group(metric, sums_by_group, totals, resampler.num_groups)):
        numerators, denominators = fractions
        if intervals := _bayesian_bootstrap(name, scores[name], numerators, denominators, resampler):
            return intervals

    sums_by_bucket = {key: resampler.groups_to_buckets @ rows for key, rows in sums_by_group.items()}

    def score_draws(copies: np.ndarray) -> Iterator[object]:
        for chunk in _chunks(len(copies), totals):
            chunk_copies = copies[chunk]
            drawn_sums = {
                key: _unflatten(chunk_copies @ rows, totals[key]).contiguous() for key, rows in sums_by_bucket.items()
            }
            for draw in range(len(chunk_copies)):
                drawn_totals = {key: sums[draw] for key, sums in drawn_sums.items()}
                yield resampling.score_unless_undefined(metric.score, drawn_totals)

    num_nonzero_sums = sum(np.diff(rows.indptr) for rows in sums_by_sample.values())  # of each sample
    support = (resampler.rows_to_groups @ (num_nonzero_sums > 0))[:, None]
    copies = resampler.draw_copies(_NUM_ORDINARY_DRAWS)
    return resampling.ordinary_bootstrap(
        name, metric, scores, score_draws, copies, support=support, support_by_label=support
    )


def _fractions_by_group(
    metric: Summed, sums_by_group: Mapping[str, sparse.csr_array], totals: Mapping[str, Tensor], num_groups: int
) -> tuple[sparse.csr_array, sparse.csr_array] | None:
    """Return the metric's numerators and denominators, each (groups, classes), or None if it defines none."""
    numerators = []
    denominators = []
    for chunk in _chunks(num_groups, totals):
        sums = {key: _unflatten(rows[chunk].toarray(), totals[key]) for key, rows in sums_by_group.items()}
        fractions = metric.fractions(sums, totals)
        if fractions is None:
            break
        chunk_numerators, chunk_denominators = fractions
        numerators.append(sparse.csr_array(chunk_numerators.double().numpy()))
        denominators.append(sparse.csr_array(chunk_denominators.double().numpy()))
    if not numerators:
        return None
    return sparse.vstack(numerators, "csr"), sparse.vstack(denominators, "csr")


def _bayesian_bootstrap(
    name: str, score: float, numerators: sparse.csr_array, denominators: sparse.csr_array, resampler: Resampler
) -> MetricIntervals | None:
    """Return the interval of a mean over classes of fractions, or None if the score is not that mean."""
    occurring_classes = np.flatnonzero(denominators.sum(0))
    numerators = numerators[:, occurring_classes]
    denominators = denominators[:, occurring_classes]
    class_scores = numerators.sum(0) / denominators.sum(0)
    if not resampling.is_mean_of_classes(score, class_scores):
        return None
    weights = resampler.draw_weights(len(occurring_classes))
    drawn_numerators = weights @ (resampler.groups_to_buckets @ numerators)
    drawn_denominators = weights @ (resampler.groups_to_buckets @ denominators)
    effective_groups = resampling.effective_num_groups(denominators)
    limits = limits_of_proportion(class_scores, drawn_numerators / drawn_denominators, effective_groups, resampler.rng)
    return MetricIntervals(resampling.num_supporting_groups(denominators), {name: limits})


def _chunks(num_rows: int, totals: Mapping[str, Tensor]) -> Iterator[slice]:
    """Split rows that each hold all the sums into chunks that fit in memory when they are dense."""
    chunk_size = 1 + resampling.MAX_NUMBERS_PER_CHUNK // sum(total.numel() for total in totals.values())
    for start in range(0, num_rows, chunk_size):
        yield slice(start, start + chunk_size)


def _unflatten(rows: np.ndarray, total: Tensor) -> Tensor:
    """Give each row the shape and the dtype of `total`."""
    return torch.from_numpy(rows).to(total.dtype).reshape(-1, *total.shape)
