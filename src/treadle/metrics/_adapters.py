"""Adapters for torchmetrics objects, plain functions and other libraries' metrics, so that they merge and resume."""

import copy
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from treadle import _nest
from treadle.errors import SettingError
from treadle.metrics._collected import Collected
from treadle.metrics._metric import Metric
from treadle.metrics._tensors import as_tensor

_MERGE_FUNCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "dim_zero_sum": torch.add,
    "dim_zero_max": torch.maximum,
    "dim_zero_min": torch.minimum,
}
"""How to merge two values of a torchmetrics state, by the name of the reduction that the state declares."""


def new_metric_from(name: str, metric: object, device: torch.device) -> Metric:
    """Return an empty `Metric` that scores as the user's `metrics[name]` does. The user's object is never updated."""
    if isinstance(metric, type):
        raise SettingError(f"metrics[{name!r}] is the class {metric.__name__}. Pass an instance: {metric.__name__}().")
    if isinstance(metric, Metric):
        adapted = copy.deepcopy(metric)
    elif all(hasattr(metric, method) for method in ("reset", "update", "compute")):
        adapted = _adapt(copy.deepcopy(metric), device)
    elif callable(metric):
        adapted = Collected(metric)
    else:
        raise SettingError(
            f"metrics[{name!r}] is a {type(metric).__name__}. Pass one of treadle.metrics, a torchmetrics object, "
            "an object with reset, update and compute, or a function of all outputs and targets."
        )
    adapted.reset()
    return adapted


def _adapt(metric: Any, device: torch.device) -> Metric:
    """Wrap an object that has `reset`, `update` and `compute`."""
    if hasattr(metric, "modules"):
        for module in metric.modules():
            if hasattr(module, "sync_on_compute"):  # torchmetrics would merge the ranks a second time
                module.sync_on_compute = False
                module._to_sync = False
    if not _has_mergeable_states(metric):
        return _ReplayAdapter(metric)
    if to_probabilities := _logits_to_probabilities(metric):
        return LogitsOrProbabilitiesAdapter(metric.to(device), to_probabilities)
    return _TorchmetricsAdapter(metric.to(device))


def _has_mergeable_states(metric: Any) -> bool:
    """Return whether it is a torchmetrics object whose states are all sums, maxima or minima."""
    reductions = getattr(metric, "_reductions", {}).values()
    if not reductions or metric.full_state_update or any(metric.children()):
        return False
    return all(getattr(reduction, "__name__", None) in _MERGE_FUNCTIONS for reduction in reductions)


def _logits_to_probabilities(metric: object) -> Callable[[Tensor], Tensor] | None:
    """Return what one of torchmetrics' classification metrics applies to a batch that it takes for logits."""
    names = [cls.__name__ for cls in type(metric).__mro__ if cls.__module__.startswith("torchmetrics.classification")]
    if any(name.startswith(("Binary", "Multilabel")) for name in names):
        return torch.sigmoid
    if any(name.startswith(("MulticlassPrecisionRecallCurve", "MulticlassHinge")) for name in names):
        return partial(torch.softmax, dim=1)
    return None


class _TorchmetricsAdapter(Metric):
    """A torchmetrics object whose declared states can be merged, so that no outputs need keeping."""

    def __init__(self, metric: Any) -> None:
        self.metric = metric
        self.higher_is_better = metric.higher_is_better

    def update(self, output: Any, target: Any) -> None:
        self.metric.update(output, target)

    def compute(self) -> Any:
        with warnings.catch_warnings():  # it cannot know of the updates that `merge` brought
            warnings.filterwarnings("ignore", ".*was called before the ``update``")
            return self.metric.compute()

    def reset(self) -> None:
        self.metric.reset()

    def state_dict(self) -> dict[str, Any]:
        return {name: _nest.map_tensors(Tensor.clone, state) for name, state in self.metric.metric_state.items()}

    def merge(self, state: Mapping[str, Any]) -> None:
        for name, other_value in _nest.to_device(state, self.metric.device).items():
            merge_values = _MERGE_FUNCTIONS[self.metric._reductions[name].__name__]
            setattr(self.metric, name, merge_values(getattr(self.metric, name), other_value))
        self.metric._computed = None  # it keeps its last result until the next `update`


class LogitsOrProbabilitiesAdapter(Metric):
    """Keeps a torchmetrics object's state both ways, so that the whole pass decides whether the outputs are logits.

    Torchmetrics itself takes a batch for probabilities if it happens to lie within 0 to 1.
    """

    def __init__(self, metric: Any, to_probabilities: Callable[[Tensor], Tensor]) -> None:
        self.higher_is_better = metric.higher_is_better
        self._as_probabilities = _TorchmetricsAdapter(metric)
        self._as_logits = _TorchmetricsAdapter(copy.deepcopy(metric))
        self._to_probabilities = to_probabilities
        self._saw_logits = torch.tensor(False, device=metric.device)

    def update(self, output: Any, target: Any) -> None:
        self._as_probabilities.update(output, target)
        if isinstance(output, Tensor) and output.is_floating_point():
            self._saw_logits = self._saw_logits | ((output < 0) | (output > 1)).any()
            output = self._to_probabilities(output)
        self._as_logits.update(output, target)

    def compute(self) -> Any:
        return self._as_logits.compute() if self._saw_logits else self._as_probabilities.compute()

    def reset(self) -> None:
        self._as_probabilities.reset()
        self._as_logits.reset()
        self._saw_logits = torch.zeros_like(self._saw_logits)

    def state_dict(self) -> dict[str, Any]:
        state = self._as_probabilities.state_dict()
        state["as logits"] = self._as_logits.state_dict()
        state["saw logits"] = self._saw_logits
        return state

    def merge(self, state: Mapping[str, Any]) -> None:
        as_probabilities = {name: state[name] for name in self._as_probabilities.metric.metric_state}
        self._as_probabilities.merge(as_probabilities)
        self._as_logits.merge(state["as logits"])
        self._saw_logits = self._saw_logits | bool(state["saw logits"])


class _ReplayAdapter(Collected):
    """Any object with `reset`, `update` and `compute`. Its state is unknown, so its batches are kept and replayed."""

    _uses_batch_sizes = False

    def __init__(self, metric: Any) -> None:
        super().__init__(metric.update, higher_is_better=getattr(metric, "higher_is_better", None))
        self.metric: Any = metric.cpu() if isinstance(metric, torch.nn.Module) else metric

    def compute(self) -> Any:
        self.metric.reset()
        if self._can_join_batches():
            self.metric.update(*self.rows())  # as one batch, since some guess from each whether it holds logits
        else:
            for batch in self._batches:
                # Copies, since the metric may change them.
                output, target = _nest.map_tensors(lambda tensor: tensor.to("cpu", copy=True), batch)
                self.metric.update(as_tensor(output), as_tensor(target))
        return self.metric.compute()

    def state_dict(self) -> dict[str, Any]:
        return {"batches": self._storable_batches()}

    def _can_join_batches(self) -> bool:
        """Return whether each output has a row for each row of its target, and the rows are alike in all batches."""
        if not all(isinstance(column, Tensor) and column.ndim for batch in self._batches for column in batch):
            return False
        row_shapes = {(output.shape[1:], target.shape[1:]) for output, target in self._batches}
        return len(row_shapes) == 1 and all(len(output) == len(target) for output, target in self._batches)
