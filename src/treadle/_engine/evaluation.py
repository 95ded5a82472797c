"""Passes that change nothing: scoring a set, and predicting one."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle import _nest, _seeding
from treadle._data.batch import Batch, MicroBatch
from treadle._data.reading import Feed
from treadle._engine.bootstrap import Bootstrap
from treadle._engine.hardest import Hardest
from treadle._engine.parallel import Parallel
from treadle._engine.tally import Tally
from treadle._engine.watchdog import beat
from treadle.errors import DataError, SettingError


class Evaluator:
    """Every batch is scored whole by one process and merged in order, so the number of processes changes no bit."""

    def __init__(self, parallel: Parallel, metrics: Mapping[str, Any], seed: int, micro_batch: int | None) -> None:
        self._parallel, self._objective, self._world = parallel, parallel.objective, parallel.world
        self._metrics, self.seed, self.micro_batch = metrics, seed, micro_batch

    def new_tally(self) -> Tally:
        return Tally(self._metrics, self._objective.device, is_sum=self._objective.is_sum)

    def evaluate(
        self, feed: Feed, hardest: Hardest | None = None, intervals: bool | Collection[str] = False
    ) -> dict[str, Any]:
        tally, records = self.new_tally(), []
        bootstrap = Bootstrap(tally.metrics, None if intervals is True else intervals) if intervals else None
        with self._pass(feed) as parts:
            for batch, part in parts:
                outcome = self._objective(part.data, part.samples)
                entry, states = tally.take(part, outcome), {}
                if bootstrap:
                    bootstrap.take(batch, part, outcome)
                if self._world.size > 1:
                    states = _nest.map_tensors(Tensor.cpu, tally.metric_states())
                    tally.reset_metrics()
                records.append((batch.number, entry, states, batch.indices))
        for _, entry, states, indices in self._in_order(
            feed, [(number, entry.on_host(), *rest) for number, entry, *rest in records]
        ):
            tally.means.add([entry])
            tally.merge_metrics(states)
            if hardest:
                hardest.add(indices, entry)
        if tally.metrics and not tally.has_outputs:
            raise SettingError(
                "The metrics need outputs: return treadle.Result(loss, output, target) from the objective."
            )
        scores = tally.scores()
        return scores | (bootstrap.intervals(self._world, is_a_copy=feed.was_a_copy) if bootstrap else {})

    def predict(self, feed: Feed, forward: Callable[[nn.Module, Any], Any] | None) -> Any:
        records = []
        with self._pass(feed) as parts:
            for batch, part in parts:
                with self._objective.autocast():
                    output = (forward or _call_on_input)(self._objective.callable_model, part.data)
                indices = batch.indices[part.offset : part.offset + part.samples]
                records.append((batch.number, indices, part.samples, _nest.map_tensors(_to_host, output)))
        _, by_part, sizes, outputs = zip(*self._in_order(feed, records), strict=True)
        indices = [index for own in by_part for index in own]
        is_mixed = all(isinstance(index, (int, np.integer)) for index in indices) and indices != sorted(indices)
        order = np.argsort(indices, kind="stable").tolist() if is_mixed else None
        return _nest.concatenate(outputs, sizes, order)

    def try_out(self, feed: Feed, *, training: bool) -> Tally:
        """The tally of one micro-batch, from which to learn the names that the objective gives."""
        tally, objective = self.new_tally(), self._objective
        with _seeding.preserved(objective.device), self._parallel.scoring(), objective.evaluating():
            objective.model.train(training)
            part = feed.first(self.micro_batch)
            if part is None:
                return tally
            with objective.leaving_no_trace():
                outcome = objective(_nest.to_device(part.data, objective.device), part.samples)
            tally.means.add([tally.take(part, outcome).on_host()])
        return tally

    @contextmanager
    def _pass(self, feed: Feed) -> Iterator[Iterator[tuple[Batch, MicroBatch]]]:
        device = self._objective.device

        def parts(batches: Iterator[Batch]) -> Iterator[tuple[Batch, MicroBatch]]:
            for batch in batches:
                for part in batch.parts:
                    beat("validation")
                    _seeding.reseed((self.seed, "score", batch.number, part.offset), device)
                    yield batch, part._replace(data=_nest.to_device(part.data, device))

        with (
            _seeding.preserved(device),
            self._parallel.scoring(),
            self._objective.evaluating(),
            closing(feed.one_pass(self.micro_batch)) as batches,
        ):
            yield parts(batches)

    def _in_order(self, feed: Feed, records: list[Any]) -> list[Any]:
        """Every process's records, by the number of their batch."""
        records = [] if feed.was_a_copy else records
        joined = sorted((record for own in self._world.gather(records) for record in own), key=lambda record: record[0])
        if not joined:
            raise DataError("The stream gave no batches. A generator can be read only once: pass a list or a data set.")
        return joined


def _call_on_input(model: nn.Module, batch: Any) -> Any:
    return model(batch[0] if isinstance(batch, (tuple, list)) else batch)


def _to_host(tensor: Tensor) -> Tensor:
    is_half = tensor.dtype in (torch.float16, torch.bfloat16)
    return tensor.to("cpu", torch.float32 if is_half else tensor.dtype, copy=True)
