"""The running means of the losses and logs, and the running metrics, over one pass of training or validation."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle import _nest
from treadle._data.batch import MicroBatch
from treadle._distributed.world import World
from treadle._step.batch_losses import BatchLosses, batch_losses
from treadle._step.result import ForwardOutput
from treadle.errors import SettingError
from treadle.metrics import Collected, Metric
from treadle.metrics._adapters import new_metric_from
from treadle.metrics._collected import with_builtin_containers

Scores = dict[str, Any]
"""Numbers by name, such as `loss`, `f1` and `f1/daisy`. A matrix is a list of rows."""
MetricStates = dict[str, dict[str, Any]]
"""Each metric's `state_dict`, by its name."""
BatchSizeProbe = Callable[[MicroBatch | None], tuple[Any, int] | None]
"""Returns the (output, target) of a batch whose size is not that of the micro-batch, and that size."""


class RunningMeans:
    """Weighted means in Python floats, added up in the order of the batches whatever the number of processes."""

    def __init__(self, all_losses: Iterable[BatchLosses] = ()) -> None:
        self.samples = 0
        self.terms: dict[str, tuple[float, float]] = {}
        """Each loss term's (weighted sum, total weight)."""
        self.logs: dict[str, tuple[float, float]] = {}
        """Each log's (weighted sum, total weight)."""
        self.add(all_losses)

    def add(self, all_losses: Iterable[BatchLosses]) -> None:
        """Add micro-batches that are on the host. A value of weight 0 is left out, and so is a log that is NaN."""
        for losses in all_losses:
            self.samples += losses.samples
            for name, (value, weight) in losses.terms.items():
                _add_weighted(self.terms, name, value, weight)
            for name, (value, weight) in losses.logs.items():
                _add_weighted(self.logs, name, value, 0 if math.isnan(value) else weight)

    def values(self, reserved_names: Iterable[str] = ()) -> dict[str, float]:
        """Return the mean of `loss`, each term and each log. A reserved name gets the prefix `loss/` or `logs/`."""
        reserved = {"loss", "samples", *reserved_names}
        term_means = [total / weight for total, weight in self.terms.values() if weight]
        means = {"loss": sum(term_means) if term_means else math.nan}
        for prefix, sums in (("loss", self.terms), ("logs", self.logs)):
            for name, (total, weight) in sums.items():
                if name:  # a bare loss has none
                    key = f"{prefix}/{name}" if name in reserved else name
                    means[key] = total / weight if weight else math.nan
        return means

    def state_dict(self) -> dict[str, Any]:
        return {"samples": self.samples, "terms": self.terms, "logs": self.logs}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.samples = state["samples"]
        self.terms = state["terms"]
        self.logs = state["logs"]


def _add_weighted(sums: dict[str, tuple[float, float]], name: str, value: float, weight: float) -> None:
    total, total_weight = sums.setdefault(name, (0.0, 0.0))
    if weight:
        sums[name] = (total + value * weight, total_weight + weight)


class MetricAccumulator:
    """The running means and the metrics of one pass.

    Args:
        metrics: The user's metrics by name. They are copied, and never updated.
        device: Where the outputs will be.
        is_sum: Whether the loss is a sum over the batch, not a mean.
        probe: Lets a `Collected` metric find out along which dimension to join its batches.
    """

    def __init__(
        self,
        metrics: Mapping[str, object],
        device: torch.device,
        *,
        is_sum: bool,
        probe: BatchSizeProbe = lambda micro_batch: None,
    ) -> None:
        self.means = RunningMeans()
        self.metrics: dict[str, Metric] = {
            name: new_metric_from(name, metric, device) for name, metric in metrics.items()
        }
        self.has_outputs = False
        """Whether the metrics have been given any output since they were reset."""
        self._is_sum = is_sum
        self._probe = probe
        self._metrics_using_batch_sizes = [
            metric for metric in self.metrics.values() if isinstance(metric, Collected) and metric._uses_batch_sizes
        ]
        self._last_micro_batch: MicroBatch | None = None

    def add_micro_batch(self, micro_batch: MicroBatch, forward_output: ForwardOutput) -> BatchLosses:
        """Update the metrics, and return the losses. The caller adds those to `means` once they are on the host."""
        self.update_metrics(micro_batch, forward_output)
        return batch_losses(micro_batch, forward_output, is_sum=self._is_sum)

    def update_metrics(self, micro_batch: MicroBatch, forward_output: ForwardOutput) -> None:
        if self.metrics and forward_output.output is not None:
            self.has_outputs = True
            for collected in self._metrics_using_batch_sizes:
                collected._batch_size = micro_batch.known_samples
            self.note_micro_batch(micro_batch)
            for metric in self.metrics.values():
                metric.update(forward_output.output, forward_output.target)

    def require_outputs(self) -> None:
        """Raise if there are metrics, and the objective has given them nothing."""
        if self.metrics and not self.has_outputs:
            raise SettingError(
                "The metrics need outputs: return treadle.Result(loss, output, target) from the objective."
            )

    def metric_states(self) -> MetricStates:
        if not self.has_outputs:
            return {}
        return {name: metric.state_dict() for name, metric in self.metrics.items()}

    def storable_states(self, states: MetricStates) -> MetricStates:
        """Return any process's `metric_states` in the form that a checkpoint can hold."""
        return {
            name: with_builtin_containers(state) if self.metrics[name] in self._metrics_using_batch_sizes else state
            for name, state in states.items()
        }

    def merge_metrics(self, states: MetricStates) -> None:
        for name in self.metrics.keys() & states.keys():
            self.has_outputs = True
            self.metrics[name].merge(states[name])

    def take_metric_states(self) -> MetricStates:
        """Return a copy of `metric_states`, and reset the metrics. A metric may reset its tensors in place."""
        states = _nest.map_leaves(_copy_array, self.metric_states())
        self.reset_metrics()
        return states

    def note_micro_batch(self, micro_batch: MicroBatch) -> None:
        """Remember a micro-batch, by which a `Collected` metric may later have to find its batch dimension."""
        if self._metrics_using_batch_sizes:
            self._last_micro_batch = micro_batch

    def metric_states_by_rank(self, world: World) -> list[MetricStates]:
        """Return every process's `metric_states`. Every rank must call this."""
        states = self.metric_states()
        if world.size == 1:
            return [states]
        return world.gather(_nest.map_tensors(Tensor.cpu, states))

    def merge_over_ranks(self, world: World) -> None:
        """Give every process the metrics of all of them, merged in the ranks' order."""
        if world.size > 1:
            for states in world.gather(_nest.map_tensors(Tensor.cpu, self.take_metric_states())):
                self.merge_metrics(states)

    def reset_metrics(self) -> None:
        self.has_outputs = False
        for metric in self.metrics.values():
            metric.reset()

    def scores(self) -> Scores:
        """Return the means, the metrics' scores overall and by class, and the number of `samples`."""
        probe = cache(partial(self._probe, self._last_micro_batch))
        for collected in self._metrics_using_batch_sizes:
            collected._probe = probe
        scores: Scores = self.means.values(reserved_names=self.metrics)
        if self.means.samples and not self.means.terms:  # a `val_objective` that gives no loss
            del scores["loss"]
        if self.has_outputs:
            for name, metric in self.metrics.items():
                scores |= flatten_score(name, metric.compute())
                if metric.names:
                    scores |= flatten_score(name, dict(zip(metric.names, metric.per_class(), strict=False)))
        # One NaN object throughout, so that equal histories compare equal.
        scores = {name: math.nan if value != value else value for name, value in scores.items()}
        scores["samples"] = self.means.samples
        return scores


def _copy_array(leaf: object) -> object:
    if isinstance(leaf, Tensor):
        return leaf.clone()
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def flatten_score(name: str, value: object) -> Scores:
    """Return what the metric `name` computed as flat scores. A dict's or a vector's items are named `name/key`."""
    if isinstance(value, (Tensor, np.ndarray, np.generic)):
        value = value.tolist()
    is_matrix = isinstance(value, list) and value and isinstance(value[0], list)
    if isinstance(value, (int, float)) or is_matrix:
        return {name: value}
    if not isinstance(value, (Mapping, list, tuple)):
        raise SettingError(f"The metric {name!r} gave {value!r}. It must give a number, a vector, a matrix or a dict.")
    items = value.items() if isinstance(value, Mapping) else enumerate(value)
    scores: Scores = {}
    for key, item in items:
        scores |= flatten_score(f"{name}/{key}" if name else str(key), item)
    return scores
