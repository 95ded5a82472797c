"""The two kinds of metric: sums, and collected rows. Both merge exactly, across batches, processes and resumes."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle import _nest


class Metric(ABC):
    """A score over every batch since `reset`. To write one, subclass `Summed` or pass a function to `Collected`."""

    higher_is_better: bool | None = None
    names: Sequence[str] | None = None
    """What to call the values of `per_class`."""

    @abstractmethod
    def update(self, output: Any, target: Any) -> None: ...

    @abstractmethod
    def compute(self) -> Any:
        """A number, NaN where it is undefined; or a dict of numbers, or a matrix."""

    def per_class(self) -> list[float]:
        """A value for each class or column, where it has such."""
        return []

    @abstractmethod
    def reset(self) -> None: ...

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def merge(self, state: Mapping[str, Any]) -> None:
        """Take in another instance's `state_dict`, as if its batches had come after ours."""

    def __call__(self, output: Any, target: Any) -> Any:
        """The score of one whole set. It replaces whatever was seen before."""
        self.reset()
        self.update(output, target)
        return self.compute()


class Summed(Metric):
    """A metric that needs only sums. Define `sums` for one batch, and `score` for their totals."""

    _totals: Mapping[str, Tensor] = {}

    @abstractmethod
    def sums(self, output: Any, target: Any) -> Mapping[str, Tensor | float]: ...

    @abstractmethod
    def score(self, totals: Mapping[str, Tensor]) -> Any: ...

    def class_scores(self, totals: Mapping[str, Tensor]) -> Tensor | None:
        """Define it to give `per_class`, as `score` gives `compute`."""
        return None

    def update(self, output: Any, target: Any) -> None:
        self.merge(self.sums(_as_tensor(output), _as_tensor(target)))

    def compute(self) -> Any:
        if not self._totals:
            return math.nan
        score = self.score(self._on_cpu())
        return score.item() if isinstance(score, Tensor) and not score.ndim else score

    def per_class(self) -> list[float]:
        scores = self.class_scores(self._on_cpu()) if self._totals else None
        return [] if scores is None else scores.tolist()

    def reset(self) -> None:
        self._totals = {}

    def state_dict(self) -> dict[str, Any]:
        return dict(self._totals)

    def merge(self, state: Mapping[str, Any]) -> None:
        totals = dict(self._totals)
        for name, value in state.items():
            value = widened(value)
            if name in totals:
                if totals[name].device != value.device:  # a restored total is on the CPU
                    totals[name] = totals[name].to(value.device)
                value = totals[name] + value
            totals[name] = value
        self._totals = totals

    def _on_cpu(self) -> dict[str, Tensor]:
        return {name: total.cpu() for name, total in self._totals.items()}


class Collected(Metric):
    """A metric that needs every row: `function(outputs, targets)` is called once, on the whole pass, on the CPU."""

    def __init__(self, function: Callable[[Any, Any], Any], *, higher_is_better: bool | None = None) -> None:
        self._function = function
        if higher_is_better is not None:  # a subclass may have declared it
            self.higher_is_better = higher_is_better
        self._batches: list[Any] = []

    def update(self, output: Any, target: Any) -> None:
        # Copies: a worker's tensor holds a file open, and a compiled model writes over its last output.
        self._batches.append(_nest.map_tensors(_kept, (_as_tensor(output), _as_tensor(target))))

    def compute(self) -> Any:
        return self._function(*self.rows()) if self._batches else math.nan

    def rows(self) -> tuple[Any, Any]:
        """All the outputs and all the targets."""
        on_cpu = _nest.map_tensors(Tensor.cpu, self._batches)
        output, target = (_nest.concatenate(column) for column in zip(*on_cpu, strict=True))
        return output, target

    def reset(self) -> None:
        self._batches = []

    def state_dict(self) -> dict[str, Any]:
        rows = self.rows() if self._batches else None
        is_joined = rows is not None and all(isinstance(column, Tensor) for column in rows)
        return {"batches": [rows] if is_joined else list(self._batches)}

    def merge(self, state: Mapping[str, Any]) -> None:
        self._batches += state["batches"]


def widened(value: Tensor | float) -> Tensor:
    """As int64 or float64: a float32 counter stops at 2**24, which is 64 masks of 512 by 512."""
    if not isinstance(value, Tensor):
        value = torch.tensor(value, dtype=torch.int64 if isinstance(value, int) else torch.float64)
    if value.dtype == torch.int64:
        return value
    if value.is_floating_point():
        return (value.detach().cpu() if value.is_mps else value.detach()).double()  # MPS has no float64
    return value.long()


def _as_tensor(value: Any) -> Any:
    is_numbers = isinstance(value, list) and value and all(isinstance(x, (int, float)) for x in _nest.leaves(value))
    if isinstance(value, Tensor):
        return value.detach() if value.requires_grad else value
    return torch.as_tensor(value) if is_numbers or hasattr(value, "__array_interface__") else value


def _kept(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.clone()
