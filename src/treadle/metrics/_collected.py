"""`Collected`, the metric that keeps every output and target until the pass ends."""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle import _nest
from treadle.metrics._metric import Metric
from treadle.metrics._tensors import as_tensor

_PER_SAMPLE_KEY = "treadle.PerSample"
"""A checkpoint holds no classes, so a `PerSample` list is stored as a dict with this as its only key."""


class Collected(Metric):
    """A metric that needs every output and target. It holds them in memory, and in checkpoints, until the pass ends.

    Args:
        function: Called as `function(outputs, targets)` on the whole pass, with the batches joined, on the CPU.
            It returns a number, a dict of numbers or a matrix.
        higher_is_better: Whether a higher score is the better one. A `Trainer` needs to know in order to monitor it.
    """

    _uses_batch_sizes = True
    """Whether a trainer tells it each batch's size. If not, dimension 0 is taken to hold the rows."""
    _batch_size: int | None = None
    """The number of samples in the batch that the trainer is about to pass to `update`."""
    _probe: _nest.OutputProber | None = None
    """The trainer's way to get an output and a target for a batch of another size."""

    def __init__(self, function: Callable[[Any, Any], Any], *, higher_is_better: bool | None = None) -> None:
        self._function = function
        if higher_is_better is not None:  # a subclass may have declared it
            self.higher_is_better = higher_is_better
        self._batches: list[tuple[Any, ...]] = []
        """Each batch's (output, target)."""
        self._sizes: list[int | None] = []
        """Each batch's number of samples, where it is known."""

    def update(self, output: Any, target: Any) -> None:
        pair = tuple(column if isinstance(column, list) else as_tensor(column) for column in (output, target))
        self._batches.append(_nest.map_tensors(_copy_to_keep, pair))
        self._sizes.append(self._batch_size)

    def compute(self) -> Any:
        return self._function(*self.rows()) if self._batches else math.nan

    def weighting(self) -> tuple[np.ndarray, Callable[[np.ndarray], Any]] | None:
        """Return how to score weighted rows, so that the confidence interval allows for rare classes.

        Define it if the score is a mean over classes of values within 0 to 1, and can be computed for weighted rows.

        Returns:
            A pair. First, how much each row counts towards each class, (rows, classes), with a third dimension if a
            class needs several types of row, such as positives and negatives. Second, a function from weights,
            (draws, rows), to scores, (draws, classes). If the metric gives a dict, the function gives a dict of these.
        """
        return None

    def rows(self) -> tuple[Any, Any]:
        """Return all the outputs and all the targets, with the batches joined."""
        output, target = (as_tensor(_nest.map_per_sample(list, column)) for column in self._join_batches())
        return output, target

    def reset(self) -> None:
        self._batches = []
        self._sizes = []

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        has_sizes = any(self._sizes)
        if has_sizes:
            state["sizes"] = list(self._sizes)
        columns = list(zip(*self._batches, strict=True))  # the outputs, and the targets
        if not columns or not all(map(_can_concatenate, columns)):
            state["batches"] = self._storable_batches()
            return state
        # Two tensors are saved sooner than thousands, and the lengths split them into batches again.
        if has_sizes:
            state["lengths"] = [[len(tensor) for tensor in column] for column in columns]
        state["batches"] = [tuple(torch.cat([tensor.cpu() for tensor in column]) for column in columns)]
        return state

    def merge(self, state: Mapping[str, Any]) -> None:
        if "lengths" in state:
            concatenated = state["batches"][0]
            columns = [rows.split(lengths) for rows, lengths in zip(concatenated, state["lengths"], strict=True)]
            batches = list(zip(*columns, strict=True))
        else:
            batches = _restore_per_sample_lists(state["batches"])
        self._batches += batches
        self._sizes += state.get("sizes", [None] * len(batches))

    def _storable_batches(self) -> list[Any]:
        return _nest.map_per_sample(lambda items: {_PER_SAMPLE_KEY: items}, self._batches)

    def _join_batches(self) -> tuple[Any, Any]:
        """Return the joined outputs and targets, with each list that has an item per sample as a `PerSample`."""
        batches = [
            _OutputAndTarget(_copy_unless_tensor(output), _copy_unless_tensor(target))
            for output, target in _nest.map_tensors(Tensor.cpu, self._batches)
        ]
        sizes = None if None in self._sizes else [size or 0 for size in self._sizes]
        return _nest.concatenate(batches, sizes, probe=self._probe_other_size, name="the metric's (output, target)")

    def _probe_other_size(self) -> tuple["_OutputAndTarget", int] | None:
        """Return what this metric would keep of a batch of another size, and that size, if the trainer can run one."""
        probed = self._probe() if self._probe else None
        if probed is None:
            return None
        (output, target), size = probed
        scratch = copy.copy(self)
        with suppress(Exception):  # through `update`, since a subclass may keep something other than it is given
            scratch.reset()
            scratch.update(output, target)
            return _OutputAndTarget(*scratch._batches[0]), size
        return None


class _OutputAndTarget(NamedTuple):
    """Named, so that it is not taken for a list of two samples."""

    output: Any
    target: Any


def with_builtin_containers(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a `Collected` metric's state with tuples for named tuples, and dicts for dataclasses and other mappings.

    A checkpoint holds no classes. After a resume the rows are joined by field, into the class of the later batches.
    """
    if "batches" not in state:
        return dict(state)
    return {**state, "batches": [_to_builtin_container(batch) for batch in state["batches"]]}


def _to_builtin_container(node: Any) -> Any:
    if isinstance(node, Mapping):
        return {key: _to_builtin_container(child) for key, child in node.items()}
    if dataclasses.is_dataclass(node):
        return {field.name: _to_builtin_container(getattr(node, field.name)) for field in dataclasses.fields(node)}
    if isinstance(node, tuple) and _nest.children_of(node):
        return tuple(map(_to_builtin_container, node))
    return node


def _restore_per_sample_lists(node: Any) -> Any:
    """Undo `Collected._storable_batches`."""
    if type(node) is dict and node.keys() == {_PER_SAMPLE_KEY}:
        return _nest.PerSample(map(_restore_per_sample_lists, node[_PER_SAMPLE_KEY]))
    children = _nest.children_of(node)
    if children is None:
        return node
    return _nest.rebuild(node, [_restore_per_sample_lists(child) for child in children])


def _can_concatenate(column: Sequence[Any]) -> bool:
    """Return whether all are tensors that differ in dimension 0 at most."""
    if not all(isinstance(tensor, Tensor) and tensor.ndim for tensor in column):
        return False
    return len({(tensor.shape[1:], tensor.dtype) for tensor in column}) == 1


def _copy_to_keep(tensor: Tensor) -> Tensor:
    """A worker's tensor holds a file open, and a compiled model overwrites its last output, so a copy is kept."""
    tensor = tensor.detach()
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor.clone()


def _copy_unless_tensor(column: Any) -> Any:
    """The metric's function may change its arguments. Joining copies a bare tensor, but not the items of a list."""
    return column if isinstance(column, Tensor) else _nest.map_tensors(Tensor.clone, column)
