"""The two kinds of metric: sums, and collected rows. Both merge exactly, across batches, processes and resumes."""

import copy
import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle import _nest

_PER_SAMPLE = "treadle.PerSample"
"""The only key of the dict that stands for one in a checkpoint, which holds no classes."""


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

    def fractions(self, sums: Mapping[str, Tensor], totals: Mapping[str, Tensor]) -> tuple[Tensor, Tensor] | None:
        """Define it if the score is a mean of the classes' shares, so that its interval allows for rare classes.

        `sums` have a first dimension of groups. Give each group's hits and what they are out of, (groups, classes).
        """
        return None

    def update(self, output: Any, target: Any) -> None:
        self.merge(self.sums(as_tensor(output), as_tensor(target)))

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

    _is_sized = True
    """Whether a trainer tells it each batch's size. If not, dimension 0 is taken to hold the rows."""
    _batch_size: int | None = None
    """The samples of the batch that the trainer is about to give it."""
    _probe: _nest.Probe | None = None
    """The trainer's way to get an output and a target for a batch of another size."""

    def __init__(self, function: Callable[[Any, Any], Any], *, higher_is_better: bool | None = None) -> None:
        self._function = function
        if higher_is_better is not None:  # a subclass may have declared it
            self.higher_is_better = higher_is_better
        self._batches: list[Any] = []
        self._sizes: list[int | None] = []

    def update(self, output: Any, target: Any) -> None:
        pair = tuple(column if isinstance(column, list) else as_tensor(column) for column in (output, target))
        # Copies: a worker's tensor holds a file open, and a compiled model writes over its last output.
        self._batches.append(_nest.map_tensors(_kept, pair))
        self._sizes.append(self._batch_size)

    def compute(self) -> Any:
        return self._function(*self.rows()) if self._batches else math.nan

    def weighting(self) -> tuple[np.ndarray, Callable[[np.ndarray], Any]] | None:
        """Define it if the score is a mean of the classes' shares, and can be had for weighted rows.

        Give how much each row counts towards each class, (rows, classes), with a third dimension if a class needs rows
        of several kinds. And give a function from weights, (draws, rows), to scores, (draws, classes).
        For a metric that gives a dict, the function gives a dict of these.
        """
        return None

    def rows(self) -> tuple[Any, Any]:
        """All the outputs and all the targets."""
        output, target = (as_tensor(_nest.map_per_sample(list, column)) for column in self._joined())
        return output, target

    def reset(self) -> None:
        self._batches = []
        self._sizes = []

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"sizes": list(self._sizes)} if any(self._sizes) else {}
        columns = list(zip(*self._batches, strict=True))
        if not columns or not all(map(_can_be_stacked, columns)):
            return state | {"batches": self._storable_batches()}
        if state:  # two tensors are saved sooner than thousands, and these lengths cut them apart again
            state["lengths"] = [[len(tensor) for tensor in column] for column in columns]
        return state | {"batches": [tuple(torch.cat([tensor.cpu() for tensor in column]) for column in columns)]}

    def merge(self, state: Mapping[str, Any]) -> None:
        if "lengths" in state:
            columns = (rows.split(lengths) for rows, lengths in zip(state["batches"][0], state["lengths"], strict=True))
            batches = list(zip(*columns, strict=True))
        else:
            batches = _with_per_sample_lists(state["batches"])
        self._batches += batches
        self._sizes += state.get("sizes", [None] * len(batches))

    def _storable_batches(self) -> list[Any]:
        return _nest.map_per_sample(lambda items: {_PER_SAMPLE: items}, self._batches)

    def _joined(self) -> tuple[Any, Any]:
        """The rows, with each list that has an item per sample as a `PerSample`."""
        # Copies, since the function may change its arguments, and joining does not copy the items of a list.
        batches = [
            _Pair(
                *(column if isinstance(column, Tensor) else _nest.map_tensors(Tensor.clone, column) for column in pair)
            )
            for pair in _nest.map_tensors(Tensor.cpu, self._batches)
        ]
        sizes = None if None in self._sizes else [size or 0 for size in self._sizes]
        return _nest.concatenate(batches, sizes, probe=self._probed, name="the metric's (output, target)")

    def _probed(self) -> tuple[Any, int] | None:
        found = self._probe() if self._probe else None
        if found is not None:
            (output, target), size = found
            scratch = copy.copy(self)
            with suppress(Exception):  # through `update`, since a subclass may keep something else than it is given
                scratch.reset()
                scratch.update(output, target)
                return _Pair(*scratch._batches[0]), size
        return None


class _Pair(NamedTuple):
    """Named, so that it is not taken for a list of two samples."""

    output: Any
    target: Any


def without_classes(state: Mapping[str, Any]) -> dict[str, Any]:
    """A `Collected` metric's state, with tuples for named tuples, and dicts for dataclasses and other mappings.

    A checkpoint holds no classes. After a resume the rows are joined by field, into the class of the later batches.
    """

    def plain(node: Any) -> Any:
        if isinstance(node, Mapping):
            return {key: plain(child) for key, child in node.items()}
        if dataclasses.is_dataclass(node):
            return {field.name: plain(getattr(node, field.name)) for field in dataclasses.fields(node)}
        return tuple(map(plain, node)) if isinstance(node, tuple) and _nest.children_of(node) else node

    return {**state, "batches": list(map(plain, state["batches"]))} if "batches" in state else dict(state)


def _can_be_stacked(column: Sequence[Any]) -> bool:
    if not all(isinstance(tensor, Tensor) and tensor.ndim for tensor in column):
        return False
    return len({(tensor.shape[1:], tensor.dtype) for tensor in column}) == 1


def _with_per_sample_lists(node: Any) -> Any:
    if type(node) is dict and node.keys() == {_PER_SAMPLE}:
        return _nest.PerSample(map(_with_per_sample_lists, node[_PER_SAMPLE]))
    children = _nest.children_of(node)
    return node if children is None else _nest.rebuild(node, [_with_per_sample_lists(child) for child in children])


def widened(value: Tensor | float) -> Tensor:
    """As int64 or float64: a float32 counter stops at 2**24, which is 64 masks of 512 by 512."""
    if not isinstance(value, Tensor):
        value = torch.tensor(value, dtype=torch.int64 if isinstance(value, int) else torch.float64)
    if value.dtype == torch.int64:
        return value
    if value.is_floating_point():
        return (value.detach().cpu() if value.is_mps else value.detach()).double()  # MPS has no float64
    return value.long()


def as_tensor(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach() if value.requires_grad else value
    is_numbers = isinstance(value, list) and value and all(isinstance(x, (int, float)) for x in _nest.leaves(value))
    if is_numbers or hasattr(value, "__array_interface__"):
        with suppress(ValueError, TypeError):  # lists of unlike lengths stay lists
            return torch.as_tensor(value)
    return value


def _kept(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.clone()
