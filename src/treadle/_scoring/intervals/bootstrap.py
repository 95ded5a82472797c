"""Bootstrap confidence intervals: how far a score could be off by the luck of the samples.

A metric that can weight its samples gets a Bayesian bootstrap, in which no draw loses a rare class. Any other gets the
ordinary bootstrap, and is scored on whole copies of the groups. `limits.py` turns the draws into an interval.
"""

import copy
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from treadle._data.batch import Batch, MicroBatch
from treadle._data.feeds import Feed
from treadle._distributed.world import World
from treadle._scoring.accumulator import Scores
from treadle._scoring.intervals import sample_sums
from treadle._scoring.intervals.collected_metrics import collected_metric_intervals
from treadle._scoring.intervals.resampling import MIN_GROUPS, MetricIntervals
from treadle._scoring.intervals.sample_groups import SampleGroups, SampleIndices
from treadle._scoring.intervals.sample_sums import SampleSums
from treadle._scoring.intervals.summed_metrics import summed_metric_intervals
from treadle._step.result import ForwardOutput
from treadle.errors import SettingError, did_you_mean
from treadle.metrics import Collected, Metric, Summed


class _MicroBatchRecord(NamedTuple):
    """What the bootstrap keeps of one micro-batch."""

    batch_number: int
    offset: int
    sample_indices: SampleIndices
    sums: dict[str, SampleSums]
    """By the name of each `Summed` metric."""


class Bootstrap:
    """Follows an evaluation pass, and then computes its confidence intervals.

    Args:
        metrics: The metrics that the pass updates, by name.
        score_names: The scores that get an interval. By default all that are numbers do.
    """

    def __init__(self, metrics: Mapping[str, Metric], score_names: Collection[str] | None) -> None:
        self._score_names = score_names
        self._metrics = _metrics_behind(score_names or metrics, metrics)
        self._scratch_metrics = {
            name: copy.deepcopy(metric) for name, metric in self._metrics.items() if isinstance(metric, Summed)
        }
        """Copies of the `Summed` metrics, which compute each sample's sums."""
        self._records: list[_MicroBatchRecord] = []

    def update(self, batch: Batch, micro_batch: MicroBatch, forward_output: ForwardOutput) -> None:
        """Record which samples a micro-batch has, and each one's sums. A `Collected` metric keeps its rows itself."""
        if forward_output.output is None:
            return
        pair = (forward_output.output, forward_output.target)
        sample_pairs = sample_sums.split_by_sample(pair, micro_batch.samples) if self._scratch_metrics else []
        is_first = not self._records
        sums = {}
        for name, metric in list(self._scratch_metrics.items()):
            batch_sums = sample_sums.sums_of(metric, pair)
            if is_first and _computes_a_matrix(metric):  # it gets no interval, and its sums may be vast
                del self._scratch_metrics[name]
            else:
                sums[name] = sample_sums.sums_by_sample(metric, sample_pairs, batch_sums, micro_batch.samples)
        sample_indices = SampleIndices.from_micro_batch(batch, micro_batch)
        self._records.append(_MicroBatchRecord(batch.number, micro_batch.offset, sample_indices, sums))

    def intervals(self, scores: Scores, world: World, feed: Feed) -> dict[str, float]:
        """Return `NAME_low`, `NAME_high` and `interval_groups`. `scores` are those of the pass's merged metrics."""
        records: list[_MicroBatchRecord] = []
        for rank_records in world.gather([] if feed.repeated_main_process else self._records):
            records += rank_records
        records.sort(key=lambda record: (record.batch_number, record.offset))
        groups = SampleGroups(getattr(feed.loader, "dataset", None), [record.sample_indices for record in records])

        entries: dict[str, float] = {}
        group_counts = []
        for name in self._metrics:
            intervals = self._metric_intervals(name, scores, records, groups)
            if intervals is None:
                continue
            group_counts.append(intervals.num_groups)
            if intervals.num_groups >= MIN_GROUPS:
                for score_name, (low, high) in intervals.limits.items():
                    entries[f"{score_name}_low"] = float(f"{low:.6g}")
                    entries[f"{score_name}_high"] = float(f"{high:.6g}")
        if group_counts:
            # Average precision rests on the positive samples' groups alone, which says nothing of related samples.
            entries["interval_groups"] = max(group_counts)
        return entries

    def _metric_intervals(
        self, name: str, all_scores: Scores, records: Sequence[_MicroBatchRecord], groups: SampleGroups
    ) -> MetricIntervals | None:
        """Return the intervals of one metric's scores, or None if it cannot have any."""
        scores = {}
        for score_name, value in all_scores.items():
            is_requested = not self._score_names or score_name in self._score_names
            may_be_of_metric = not name or _is_score_of(score_name, name)
            if is_requested and may_be_of_metric and isinstance(value, (int, float)) and math.isfinite(value):
                scores[score_name] = value
        if not scores:
            return None
        metric = self._metrics[name]
        if isinstance(metric, Summed) and all(name in record.sums for record in records):
            return summed_metric_intervals(name, metric, scores, [record.sums[name] for record in records], groups)
        if isinstance(metric, Collected):
            return collected_metric_intervals(name, metric, scores, groups)
        return None


def _metrics_behind(score_names: Iterable[str], metrics: Mapping[str, Metric]) -> dict[str, Metric]:
    """Return the metrics that may give these scores. The metric named "" may give a score of any name."""
    needed = {""}
    for score_name in score_names:
        matches = [name for name in metrics if _is_score_of(score_name, name)]
        if not matches and "" not in metrics:
            raise SettingError(
                f"There is no metric {score_name!r} to give an interval.{did_you_mean(score_name, metrics)}"
            )
        needed.update(matches)
    return {name: metric for name, metric in metrics.items() if name in needed}


def _is_score_of(score_name: str, metric_name: str) -> bool:
    """The metric `f1` gives the scores `f1` and `f1/daisy`."""
    return f"{score_name}/".startswith(f"{metric_name}/")


def _computes_a_matrix(metric: Summed) -> bool:
    with suppress(Exception):  # one batch may be too little to score
        return getattr(metric.compute(), "ndim", 0) > 1
    return False
