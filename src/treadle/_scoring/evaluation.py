"""The validation loop and the prediction loop: passes over a data set that leave the model as it is."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from treadle import _nest, _seeding
from treadle._data.batch import Batch, MicroBatch
from treadle._data.feeds import Feed
from treadle._data.map_style import MapStyleFeed
from treadle._scoring.accumulator import MetricAccumulator, MetricStates, Scores
from treadle._scoring.default_forward import DefaultForward
from treadle._scoring.hardest_samples import HardestSamples
from treadle._scoring.output_probe import probe_output
from treadle._scoring.prediction_seeds import PredictionSeeds
from treadle._step.batch_losses import BatchLosses
from treadle._step.strategy import Strategy
from treadle._watchdog import heartbeat
from treadle.errors import DataError


class _Evaluated(NamedTuple):
    """What evaluating one micro-batch gave."""

    batch_number: int
    batch_indices: Sequence[Any]
    losses: BatchLosses
    metric_states: MetricStates
    """Empty with one process, whose metrics have the micro-batch in them already."""


class _Predicted(NamedTuple):
    """What predicting one micro-batch gave."""

    batch_number: int
    sample_indices: list[Any]
    num_samples: int | None
    output: Any


_Record = TypeVar("_Record", _Evaluated, _Predicted)


class Evaluator:
    """Evaluates or predicts a data set.

    Each batch is run whole by one process, and the results are merged in the batches' order. So the number of
    processes changes no bit.

    Args:
        strategy: Runs the objective on one process or several.
        metrics: The user's metrics by name. They are copied, and never updated.
        seed: The seed for whatever is random in an evaluation.
        micro_batch: The most samples in one forward pass, or None for whole batches.
        scores_training: Whether the metrics are computed for the training batches too.
    """

    def __init__(
        self,
        strategy: Strategy,
        metrics: Mapping[str, object],
        seed: int,
        micro_batch: int | None,
        *,
        scores_training: bool = True,
    ) -> None:
        self.scores_training = scores_training
        self.seed = seed
        self.micro_batch = micro_batch
        self.prediction_seeds = PredictionSeeds()
        self._strategy = strategy
        self._objective = strategy.objective
        self._world = strategy.world
        self._metrics = metrics

    def with_metrics(self, metrics: Mapping[str, object]) -> "Evaluator":
        """Return an evaluator of the same model, with other metrics."""
        return Evaluator(self._strategy, metrics, self.seed, self.micro_batch, scores_training=self.scores_training)

    def new_accumulator(self, feed: Feed | None = None, *, training: bool = False) -> MetricAccumulator:
        """Return an accumulator with empty copies of the metrics.

        `feed` supplies one more batch, of another size, if the metrics' rows can be joined in several ways.
        """
        objective = self._objective
        forward = objective if training else objective.score

        def output_and_target(data: Any, num_samples: int) -> tuple[Any, Any]:
            forward_output = forward(data, num_samples)
            return forward_output.output, forward_output.target

        probe = partial(probe_output, self._strategy, output_and_target, feed=feed)
        metrics = self._metrics if self.scores_training or not training else {}
        is_sum = objective.is_sum and (training or objective.val_function is None)
        return MetricAccumulator(metrics, objective.device, is_sum=is_sum, probe=probe)

    def evaluate(
        self, feed: Feed, hardest: HardestSamples | None = None, intervals: bool | Collection[str] = False
    ) -> Scores:
        """Return the losses and metrics over one pass.

        Args:
            feed: The data to evaluate.
            hardest: If given, it receives each sample's loss.
            intervals: Whether to add confidence intervals, or the names of the scores that get one.
        """
        accumulator = self.new_accumulator(feed)
        bootstrap = None
        if intervals:
            from treadle._scoring.intervals.bootstrap import Bootstrap  # SciPy would slow every start

            bootstrap = Bootstrap(accumulator.metrics, None if intervals is True else intervals)

        records = []
        with self._evaluation_pass(feed, self.seed) as micro_batches:
            for batch, micro_batch in micro_batches:
                forward_output = self._objective.score(micro_batch.data, micro_batch.samples)
                losses = accumulator.add_micro_batch(micro_batch, forward_output)
                if bootstrap:
                    bootstrap.update(batch, micro_batch, forward_output)
                metric_states = {}
                if self._world.size > 1 or self._strategy.is_invariant:  # set aside, to be merged in the batches' order
                    metric_states = _nest.map_tensors(Tensor.cpu, accumulator.take_metric_states())
                records.append(_Evaluated(batch.number, batch.indices, losses, metric_states))

        records = [record._replace(losses=record.losses.on_host()) for record in records]
        for record in self._gather_in_batch_order(feed, records):
            accumulator.means.add([record.losses])
            accumulator.merge_metrics(record.metric_states)
            if hardest:
                hardest.add(record.batch_indices, record.losses)
        accumulator.require_outputs()
        scores = accumulator.scores()
        if bootstrap:
            scores |= bootstrap.intervals(scores, self._world, feed)
        return scores

    def predict(self, feed: Feed, forward: Callable[[nn.Module, Any], Any] | None, seed: int) -> Any:
        """Return the outputs for every sample, on the CPU, in the data set's order.

        Args:
            feed: The data to predict.
            forward: A function of (model, batch). By default the model is called on the batch's input.
            seed: One of `prediction_seeds`, which `feed` was made with too.
        """
        call_model = forward or DefaultForward(self._objective.device)

        def predict_micro_batch(data: Any, num_samples: int) -> Any:
            with self._objective.autocast():
                output = call_model(self._objective.callable_model, data)
            return _nest.map_leaves(_copy_to_cpu, output)

        records = []
        micro_batch = None
        with self._evaluation_pass(feed, seed) as micro_batches:
            for batch, micro_batch in micro_batches:
                sample_indices = _sample_indices(batch, micro_batch)
                output = predict_micro_batch(micro_batch.data, micro_batch.samples)
                records.append(_Predicted(batch.number, sample_indices, micro_batch.known_samples, output))
        records = self._gather_in_batch_order(feed, records)

        # The batches are sorted first, since often no sample then has to leave its batch.
        batch_order = _dataset_order([record.sample_indices[0] for record in records if record.sample_indices])
        if batch_order:
            records = [records[position] for position in batch_order]
        sample_order = _dataset_order([index for record in records for index in record.sample_indices])

        sizes = [record.num_samples for record in records if record.num_samples is not None]
        joined = _nest.concatenate(
            [record.output for record in records],
            sizes if len(sizes) == len(records) else None,
            sample_order,
            probe=partial(probe_output, self._strategy, predict_micro_batch, micro_batch, feed),
        )
        return _nest.map_per_sample(list, joined)

    def try_first_batch(self, feed: Feed, *, training: bool) -> MetricAccumulator:
        """Return an accumulator that holds one micro-batch. It shows that the set works, and which scores it gives."""
        accumulator = self.new_accumulator(training=training)
        objective = self._objective
        forward = objective if training else objective.score
        with _seeding.preserving_rng(objective.device), self._strategy.evaluation_context(), objective.evaluating():
            objective.model.train(training)
            micro_batch = feed.first_micro_batch(self.micro_batch)
            if micro_batch is None or micro_batch.is_empty:
                return accumulator
            with objective.no_grad_restoring_buffers():
                forward_output = forward(_nest.to_device(micro_batch.data, objective.device), micro_batch.samples)
            accumulator.means.add([accumulator.add_micro_batch(micro_batch, forward_output).on_host()])
        return accumulator

    @contextmanager
    def _evaluation_pass(self, feed: Feed, seed: int) -> Iterator[Iterator[tuple[Batch, MicroBatch]]]:
        """Enter evaluation mode, and give this process's micro-batches on the device, each with its batch."""
        device = self._objective.device

        def micro_batches(batches: Iterator[Batch]) -> Iterator[tuple[Batch, MicroBatch]]:
            for batch in batches:
                for micro_batch in batch.micro_batches:
                    heartbeat("validation")
                    if micro_batch.is_empty:
                        continue
                    _seeding.reseed((seed, "score", batch.seed_number, micro_batch.offset), device)
                    yield batch, micro_batch._replace(data=_nest.to_device(micro_batch.data, device))

        with (
            _seeding.preserving_rng(device),
            self._strategy.evaluation_context(),
            self._objective.evaluating(),
            closing(feed.evaluation_batches(self.micro_batch)) as batches,
        ):
            yield micro_batches(batches)

    def _gather_in_batch_order(self, feed: Feed, local_records: list[_Record]) -> list[_Record]:
        """Return every process's records, sorted by batch. Raise `DataError` if there are none."""
        records = []
        for rank_records in self._world.gather([] if feed.repeated_main_process else local_records):
            records += rank_records
        if not records and isinstance(feed, MapStyleFeed):
            raise DataError("The loader's collate function dropped every sample, so there is nothing to go over.")
        if not records:
            raise DataError("The stream gave no batches. A generator can be read only once: pass a list or a data set.")
        return sorted(records, key=lambda record: record.batch_number)


def _sample_indices(batch: Batch, micro_batch: MicroBatch) -> list[Any]:
    """Return each sample's index in the data set. Samples whose own is not known all get one of their batch's."""
    if not len(batch.indices):
        return []
    positions = micro_batch.sample_positions()
    if not positions:
        positions = [min(micro_batch.offset, len(batch.indices) - 1)] * micro_batch.samples
    return [batch.indices[position] for position in positions]


def _dataset_order(indices: Sequence[Any]) -> list[int] | None:
    """Return the permutation that sorts the indices; or None if they are sorted already, or are keys with no order."""
    if not all(isinstance(index, (int, np.integer)) for index in indices) or indices == sorted(indices):
        return None
    return np.argsort(indices, kind="stable").tolist()


def _copy_to_cpu(leaf: object) -> object:
    """Return a copy, since a model may overwrite its last output. Half precision becomes float32."""
    if isinstance(leaf, Tensor):
        is_half = leaf.dtype in (torch.float16, torch.bfloat16)
        return leaf.to("cpu", torch.float32 if is_half else leaf.dtype, copy=True)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
