"""Others' metrics, made to merge and resume like ours."""

import copy
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from treadle import _nest
from treadle.errors import SettingError
from treadle.metrics._kinds import Collected, Metric, as_tensor

_JOINS: dict[str, Any] = {"dim_zero_sum": torch.add, "dim_zero_max": torch.maximum, "dim_zero_min": torch.minimum}


def fresh(name: str, metric: Any, device: torch.device) -> Metric:
    """An empty copy of a metric of any kind. The user's own object is never updated."""
    if isinstance(metric, type):
        raise SettingError(f"metrics[{name!r}] is the class {metric.__name__}. Pass an instance: {metric.__name__}().")
    if isinstance(metric, Metric):
        adapted = copy.deepcopy(metric)
    elif all(hasattr(metric, method) for method in ("reset", "update", "compute")):
        own = copy.deepcopy(metric)
        for part in getattr(own, "modules", tuple)():
            if hasattr(part, "sync_on_compute"):  # torchmetrics would merge the ranks a second time
                part.sync_on_compute = part._to_sync = False
        if not _Torchmetric.suits(own):
            adapted = _Replayed(own)
        elif to_probabilities := _normalisation_of(own):
            adapted = LogitsOrProbabilities(own.to(device), to_probabilities)
        else:
            adapted = _Torchmetric(own.to(device))
    elif callable(metric):
        adapted = Collected(metric)
    else:
        raise SettingError(
            f"metrics[{name!r}] is a {type(metric).__name__}. Pass one of treadle.metrics, a torchmetrics object, "
            "an object with reset, update and compute, or a function of all outputs and targets."
        )
    adapted.reset()
    return adapted


class _Torchmetric(Metric):
    """A torchmetrics object whose declared states add up, so that no rows need keeping."""

    def __init__(self, metric: Any) -> None:
        self.metric, self.higher_is_better = metric, metric.higher_is_better

    @staticmethod
    def suits(metric: Any) -> bool:
        joins = [getattr(join, "__name__", None) for join in getattr(metric, "_reductions", {}).values()]
        is_simple = bool(joins) and not metric.full_state_update and not any(metric.children())
        return is_simple and all(join in _JOINS for join in joins)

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
        for name, theirs in _nest.to_device(state, self.metric.device).items():
            join = _JOINS[self.metric._reductions[name].__name__]
            setattr(self.metric, name, join(getattr(self.metric, name), theirs))
        self.metric._computed = None  # it keeps its last result until the next `update`


def _normalisation_of(metric: Any) -> Callable[[Tensor], Tensor] | None:
    """What one of torchmetrics' classification metrics applies to a batch that it takes for logits."""
    names = [
        kind.__name__ for kind in type(metric).__mro__ if kind.__module__.startswith("torchmetrics.classification")
    ]
    if any(name.startswith(("Binary", "Multilabel")) for name in names):
        return torch.sigmoid
    ranks_scores = any(name.startswith(("MulticlassPrecisionRecallCurve", "MulticlassHinge")) for name in names)
    return partial(torch.softmax, dim=1) if ranks_scores else None


class LogitsOrProbabilities(Metric):
    """Torchmetrics takes a batch for probabilities if it happens to lie within 0 to 1. Here the whole pass decides."""

    def __init__(self, metric: Any, to_probabilities: Callable[[Tensor], Tensor]) -> None:
        self.higher_is_better = metric.higher_is_better
        self._as_given = _Torchmetric(metric)
        self._as_logits = _Torchmetric(copy.deepcopy(metric))
        self._to_probabilities = to_probabilities
        self._saw_logits = torch.tensor(False, device=metric.device)

    def update(self, output: Any, target: Any) -> None:
        self._as_given.update(output, target)
        if isinstance(output, Tensor) and output.is_floating_point():
            self._saw_logits = self._saw_logits | ((output < 0) | (output > 1)).any()
            output = self._to_probabilities(output)
        self._as_logits.update(output, target)

    def compute(self) -> Any:
        return (self._as_logits if self._saw_logits else self._as_given).compute()

    def reset(self) -> None:
        self._as_given.reset()
        self._as_logits.reset()
        self._saw_logits = torch.zeros_like(self._saw_logits)

    def state_dict(self) -> dict[str, Any]:
        return self._as_given.state_dict() | {"as logits": self._as_logits.state_dict(), "saw logits": self._saw_logits}

    def merge(self, state: Mapping[str, Any]) -> None:
        as_given = {name: state[name] for name in self._as_given.metric.metric_state}
        self._as_given.merge(as_given)
        self._as_logits.merge(state["as logits"])
        self._saw_logits = self._saw_logits | bool(state["saw logits"])


class _Replayed(Collected):
    """Any object with `reset`, `update` and `compute`. Its state is unknown to us, so its batches are kept instead."""

    _is_sized = False

    def __init__(self, metric: Any) -> None:
        super().__init__(metric.update, higher_is_better=getattr(metric, "higher_is_better", None))
        self.metric: Any = metric.cpu() if isinstance(metric, torch.nn.Module) else metric

    def compute(self) -> Any:
        self.metric.reset()
        if self._is_joinable():
            self.metric.update(*self.rows())  # as one batch, since some guess from each whether it holds logits
        else:
            for batch in self._batches:  # copies, since it may change them
                on_cpu = _nest.map_tensors(lambda tensor: tensor.to("cpu", copy=True), batch)
                self.metric.update(*(as_tensor(column) for column in on_cpu))
        return self.metric.compute()

    def state_dict(self) -> dict[str, Any]:
        return {"batches": self._storable_batches()}

    def _is_joinable(self) -> bool:
        """Whether each output has a row for each row of its target, and the rows are alike in all batches."""
        if not all(isinstance(column, Tensor) and column.ndim for batch in self._batches for column in batch):
            return False
        row_shapes = {(output.shape[1:], target.shape[1:]) for output, target in self._batches}
        return len(row_shapes) == 1 and all(len(output) == len(target) for output, target in self._batches)
