"""Others' metrics, made to merge and resume like ours."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from treadle import _nest
from treadle.errors import SettingError
from treadle.metrics._kinds import Collected, Metric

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
        adapted = _Torchmetric(own.to(device)) if _Torchmetric.suits(own) else _Replayed(own)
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


class _Replayed(Collected):
    """Any object with `reset`, `update` and `compute`. Its state is unknown to us, so its batches are kept instead."""

    def __init__(self, metric: Any) -> None:
        super().__init__(metric.update, higher_is_better=getattr(metric, "higher_is_better", None))
        self.metric: Any = metric.cpu() if isinstance(metric, torch.nn.Module) else metric

    def compute(self) -> Any:
        self.metric.reset()
        is_joinable = all(isinstance(part, Tensor) for batch in self._batches for part in batch)
        if is_joinable and len({(output.shape[1:], target.shape[1:]) for output, target in self._batches}) == 1:
            self.metric.update(*self.rows())  # as one batch, since some guess from each whether it holds logits
        else:
            for output, target in _nest.map_tensors(Tensor.cpu, self._batches):
                self.metric.update(output, target)
        return self.metric.compute()

    def state_dict(self) -> dict[str, Any]:
        return {"batches": list(self._batches)}
