"""Passes that change nothing: scoring a set, and predicting one."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle import _nest, _seeding
from treadle._data.batch import Batch, MicroBatch
from treadle._data.feeds import Feed
from treadle._data.map_style import MapStyleFeed
from treadle._scoring.accumulator import MetricAccumulator
from treadle._scoring.hardest_samples import HardestSamples
from treadle._scoring.output_probe import probe_output
from treadle._scoring.prediction_seeds import PredictionSeeds
from treadle._step.strategy import Strategy
from treadle._watchdog import beat
from treadle.errors import DataError, SettingError


class Evaluator:
    """Every batch is scored whole by one process and merged in order, so the number of processes changes no bit."""

    def __init__(self, strategy: Strategy, metrics: Mapping[str, Any], seed: int, micro_batch: int | None) -> None:
        self._strategy, self._objective, self._world = strategy, strategy.objective, strategy.world
        self._metrics = metrics
        self.seed = seed
        self.micro_batch = micro_batch
        self.prediction_seeds = PredictionSeeds()

    def new_accumulator(self, feed: Feed | None = None) -> MetricAccumulator:
        """`feed` gives one more batch, of another size, if the metrics' rows can be joined in several ways."""

        def output_and_target(batch: Any, samples: int) -> tuple[Any, Any]:
            outcome = self._objective(batch, samples)
            return outcome.output, outcome.target

        probe = partial(probe_output, self._strategy, output_and_target, feed=feed)
        return MetricAccumulator(self._metrics, self._objective.device, is_sum=self._objective.is_sum, probe=probe)

    def evaluate(
        self, feed: Feed, hardest: HardestSamples | None = None, intervals: bool | Collection[str] = False
    ) -> dict[str, Any]:
        accumulator = self.new_accumulator(feed)
        records = []
        bootstrap = None
        if intervals:
            from treadle._scoring.bootstrap import Bootstrap  # SciPy would slow every start

            bootstrap = Bootstrap(accumulator.metrics, None if intervals is True else intervals)
        with self._pass(feed, self.seed) as parts:
            for batch, part in parts:
                outcome = self._objective(part.data, part.samples)
                entry, states = accumulator.take(part, outcome), {}
                if bootstrap:
                    bootstrap.take(batch, part, outcome)
                if self._world.size > 1:
                    states = _nest.map_tensors(Tensor.cpu, accumulator.metric_states())
                    accumulator.reset_metrics()
                records.append((batch.number, entry, states, batch.indices))
        for _, entry, states, indices in self._in_order(
            feed, [(number, entry.on_host(), *rest) for number, entry, *rest in records]
        ):
            accumulator.means.add([entry])
            accumulator.merge_metrics(states)
            if hardest:
                hardest.add(indices, entry)
        if accumulator.metrics and not accumulator.has_outputs:
            raise SettingError(
                "The metrics need outputs: return treadle.Result(loss, output, target) from the objective."
            )
        scores = accumulator.scores()
        return scores | (bootstrap.intervals(scores, self._world, feed) if bootstrap else {})

    def predict(self, feed: Feed, forward: Callable[[nn.Module, Any], Any] | None, seed: int) -> Any:
        """`seed` is one of `prediction_seeds`, and that of `feed` too."""

        def output_of(batch: Any, samples: int) -> Any:
            with self._objective.autocast():
                output = (forward or _call_on_input)(self._objective.callable_model, batch)
            return _nest.map_leaves(_to_host, output)

        records = []
        part = None
        with self._pass(feed, seed) as parts:
            for batch, part in parts:
                records.append(
                    (batch.number, _indices_of(batch, part), part.known_samples, output_of(part.data, part.samples))
                )
        records = self._in_order(feed, records)
        if batch_order := _data_set_order([indices[0] for _, indices, *_ in records if indices]):
            records = [records[number] for number in batch_order]  # often no sample then has to leave its batch
        _, indices, sizes, outputs = zip(*records, strict=True)
        order = _data_set_order([index for of_part in indices for index in of_part])
        probe = partial(probe_output, self._strategy, output_of, part, feed)
        joined = _nest.concatenate(outputs, None if None in sizes else sizes, order, probe=probe)
        return _nest.map_per_sample(list, joined)

    def dry_run(self, feed: Feed, *, training: bool) -> MetricAccumulator:
        """The tally of one micro-batch, from which to learn the names that the objective gives."""
        accumulator, objective = self.new_accumulator(), self._objective
        with _seeding.preserved(objective.device), self._strategy.scoring(), objective.evaluating():
            objective.model.train(training)
            part = feed.first(self.micro_batch)
            if part is None or part.is_empty:
                return accumulator
            with objective.leaving_no_trace():
                outcome = objective(_nest.to_device(part.data, objective.device), part.samples)
            accumulator.means.add([accumulator.take(part, outcome).on_host()])
        return accumulator

    @contextmanager
    def _pass(self, feed: Feed, seed: int) -> Iterator[Iterator[tuple[Batch, MicroBatch]]]:
        device = self._objective.device

        def parts(batches: Iterator[Batch]) -> Iterator[tuple[Batch, MicroBatch]]:
            for batch in batches:
                for part in batch.parts:
                    beat("validation")
                    if part.is_empty:
                        continue
                    _seeding.reseed((seed, "score", batch.number, part.offset), device)
                    yield batch, part._replace(data=_nest.to_device(part.data, device))

        with (
            _seeding.preserved(device),
            self._strategy.scoring(),
            self._objective.evaluating(),
            closing(feed.one_pass(self.micro_batch)) as batches,
        ):
            yield parts(batches)

    def _in_order(self, feed: Feed, records: list[Any]) -> list[Any]:
        """Every process's records, by the number of their batch."""
        records = [] if feed.was_a_copy else records
        joined = sorted((record for own in self._world.gather(records) for record in own), key=lambda record: record[0])
        if not joined and isinstance(feed, MapStyleFeed):
            raise DataError("The loader's collate function dropped every sample, so there is nothing to go over.")
        if not joined:
            raise DataError("The stream gave no batches. A generator can be read only once: pass a list or a data set.")
        return joined


def _call_on_input(model: nn.Module, batch: Any) -> Any:
    return model(batch[0] if isinstance(batch, (tuple, list)) else batch)


def _indices_of(batch: Batch, part: MicroBatch) -> list[Any]:
    """The data set's index of each sample. Samples whose own is not known stay together, at that of their batch."""
    places = part.places() or [min(part.offset, len(batch.indices) - 1)] * part.samples
    return [batch.indices[place] for place in places] if len(batch.indices) else []


def _data_set_order(indices: Sequence[Any]) -> list[int] | None:
    """None if they are in order already, or are keys that have none."""
    if not all(isinstance(index, (int, np.integer)) for index in indices) or indices == sorted(indices):
        return None
    return np.argsort(indices, kind="stable").tolist()


def _to_host(leaf: Any) -> Any:
    """A copy, since a model may write over its last output."""
    if isinstance(leaf, Tensor):
        is_half = leaf.dtype in (torch.float16, torch.bfloat16)
        return leaf.to("cpu", torch.float32 if is_half else leaf.dtype, copy=True)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf
