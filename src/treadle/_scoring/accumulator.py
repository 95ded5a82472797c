"""The running losses, logs and metrics of one pass, and their scores by name."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle._data.batch import MicroBatch
from treadle._step.objective import ForwardOutput
from treadle.errors import SettingError
from treadle.metrics import Collected, Metric
from treadle.metrics._foreign import fresh
from treadle.metrics._kinds import without_classes


class BatchLosses(NamedTuple):
    """One micro-batch's loss terms and logs, each with its weight."""

    samples: int
    terms: dict[str, tuple[Any, Any]]
    logs: dict[str, tuple[Any, Any]]
    places: Sequence[int]
    """Those of its samples in the whole batch, if they are known."""
    per_sample: Any

    def on_host(self) -> "BatchLosses":
        """The same in plain numbers, with a vector's elements named one by one. This waits for the device."""
        terms = {name: (value.item(), plain(weight)) for name, (value, weight) in self.terms.items()}
        logs = {
            f"{name}/{index}" if value.ndim else name: (number, plain(weight))
            for name, (value, weight) in self.logs.items()
            for index, number in enumerate(value.flatten().tolist())
        }
        each = None if self.per_sample is None else self.per_sample.tolist()
        return BatchLosses(self.samples, terms, logs, self.places, each)


class RunningMeans:
    """Weighted means in Python floats, added up in the order of the batches whatever the number of processes."""

    def __init__(self, entries: Iterable[BatchLosses] = ()) -> None:
        self.samples = 0
        self.terms: dict[str, tuple[float, float]] = {}
        self.logs: dict[str, tuple[float, float]] = {}
        self.add(entries)

    def add(self, entries: Iterable[BatchLosses]) -> None:
        for entry in entries:
            self.samples += entry.samples
            for sums, values in ((self.terms, entry.terms), (self.logs, entry.logs)):
                for name, (value, weight) in values.items():
                    total, count = sums.get(name, (0.0, 0.0))
                    is_undefined = not weight or (sums is self.logs and math.isnan(value))
                    sums[name] = (total, count) if is_undefined else (total + value * weight, count + weight)

    def values(self, taken: Iterable[str] = ()) -> dict[str, float]:
        """`loss`, each term and each log. One whose name is `taken` goes under `loss/` or `logs/`."""
        taken = {"loss", "samples", *taken}
        defined = [total / count for total, count in self.terms.values() if count]
        values = {"loss": sum(defined) if defined else math.nan}
        for group, sums in (("loss", self.terms), ("logs", self.logs)):
            for name, (total, count) in sums.items():
                if name:
                    values[f"{group}/{name}" if name in taken else name] = total / count if count else math.nan
        return values


PairProbe = Callable[[MicroBatch | None], tuple[Any, int] | None]
"""Gives the output and target of a batch whose size is not that of the given one, and that size."""


class MetricAccumulator:
    def __init__(
        self, metrics: Mapping[str, Any], device: torch.device, *, is_sum: bool, probe: PairProbe = lambda part: None
    ) -> None:
        self.means = RunningMeans()
        self.metrics: dict[str, Metric] = {name: fresh(name, metric, device) for name, metric in metrics.items()}
        self.has_outputs = False
        self._is_sum = is_sum
        self._probe = probe
        self._sized = [metric for metric in self.metrics.values() if isinstance(metric, Collected) and metric._is_sized]
        self._last_part: MicroBatch | None = None

    def take(self, part: MicroBatch, outcome: ForwardOutput) -> BatchLosses:
        """Update the metrics, and give the entry that is to be added to the means once it is on the host."""
        if self.metrics and outcome.output is not None:
            self.has_outputs = True
            for collected in self._sized:
                collected._batch_size = part.known_samples
                self._last_part = part
            for metric in self.metrics.values():
                metric.update(outcome.output, outcome.target)
        weights = outcome.weights
        terms = {name: (term.detach(), weights[name]) for name, term in outcome.terms.items()}
        if self._is_sum:  # recorded per sample, so that it does not depend on the batch size
            terms = {name: (term / part.samples, weight) for name, (term, weight) in terms.items()}
        logs = {name: (value, weights[name]) for name, value in outcome.logs.items()}
        return BatchLosses(part.samples, terms, logs, part.places(), outcome.per_sample)

    def metric_states(self) -> dict[str, Any]:
        return {name: metric.state_dict() for name, metric in self.metrics.items()} if self.has_outputs else {}

    def storable(self, states: Mapping[str, Any]) -> dict[str, Any]:
        """Any process's `metric_states`, in the form that a checkpoint can hold."""
        return {
            name: without_classes(state) if self.metrics[name] in self._sized else state
            for name, state in states.items()
        }

    def merge_metrics(self, states: Mapping[str, Any]) -> None:
        for name in self.metrics.keys() & states.keys():
            self.has_outputs = True
            self.metrics[name].merge(states[name])

    def reset_metrics(self) -> None:
        self.has_outputs = False
        for metric in self.metrics.values():
            metric.reset()

    def scores(self) -> dict[str, Any]:
        """Numbers by name, such as `loss`, `f1` and `f1/daisy`; a matrix is a list of rows."""
        probe = cache(partial(self._probe, self._last_part))
        for collected in self._sized:
            collected._probe = probe
        scores: dict[str, Any] = self.means.values(self.metrics)
        for name, metric in self.metrics.items() if self.has_outputs else ():
            scores |= flat(name, metric.compute())
            if metric.names:
                scores |= flat(name, dict(zip(metric.names, metric.per_class(), strict=False)))
        # One NaN object throughout, so that equal histories compare equal.
        return {k: math.nan if v != v else v for k, v in scores.items()} | {"samples": self.means.samples}


def plain(number: Any) -> Any:
    return number.item() if isinstance(number, Tensor) else number


def flat(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, (Tensor, np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, (int, float)) or (isinstance(value, list) and value and isinstance(value[0], list)):
        return {name: value}
    if not isinstance(value, (Mapping, list, tuple)):
        raise SettingError(f"The metric {name!r} gave {value!r}. It must give a number, a vector, a matrix or a dict.")
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    return {
        key: number
        for part, item in items
        for key, number in flat(f"{name}/{part}" if name else str(part), item).items()
    }
