"""Tensors nested in tuples, lists, mappings and dataclasses: the shape of batches and outputs."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence


def _children(node: Any) -> list[Any] | None:
    if isinstance(node, (tuple, list)):
        return None if isinstance(node, PackedSequence) else list(node)  # its sizes must stay on the CPU
    if isinstance(node, Mapping):
        return list(node.values())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [getattr(node, field.name) for field in dataclasses.fields(node)]
    return None


def _rebuild(node: Any, children: list[Any]) -> Any:
    if isinstance(node, (tuple, list)):
        return type(node)(*children) if hasattr(node, "_fields") else type(node)(children)
    if isinstance(node, Mapping):
        mapping = copy.copy(node) if isinstance(node, MutableMapping) else {}
        for key, child in zip(node, children, strict=True):
            mapping[key] = child
        return mapping
    record = copy.copy(node)
    for field, child in zip(dataclasses.fields(node), children, strict=True):
        object.__setattr__(record, field.name, child)
    return record


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    children = None if isinstance(nest, Tensor) else _children(nest)
    return function(nest) if children is None else _rebuild(nest, [map_leaves(function, c) for c in children])


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, nest)


def leaves(nest: Any) -> list[Any]:
    children = _children(nest)
    return [nest] if children is None else [leaf for child in children for leaf in leaves(child)]


def to_device(nest: Any, device: torch.device) -> Any:
    """Move every tensor, and every other object with a `to` method, without waiting for a GPU."""
    non_blocking = device.type == "cuda"  # on other devices the source may be freed before it is read

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=non_blocking)
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return map_leaves(move, nest)


def num_samples(batch: Any) -> int:
    """The length of the first tensor or array in a ready-made batch; failing that, the batch's own."""
    for leaf in leaves(batch):
        if isinstance(leaf, (Tensor, np.ndarray)) and leaf.ndim:
            return len(leaf)
    return len(batch) if isinstance(batch, list) else 1


def take(batch: Any, rows: slice, size: int) -> Any:
    """Some rows of a ready-made batch of `size` samples."""
    if isinstance(batch, (Tensor, np.ndarray)):
        return batch[rows] if batch.ndim and len(batch) == size else batch
    if _is_column(batch) and len(batch) == size:
        return batch[rows]
    children = _children(batch)
    return batch if children is None else _rebuild(batch, [take(child, rows, size) for child in children])


def concatenate(nests: Sequence[Any], order: list[int] | None = None) -> Any:
    """Join batches of one structure, and put the rows in `order`. Tensors of unlike shapes become a list of rows."""
    first = nests[0]
    joined: Any
    if isinstance(first, Tensor) and all(tensor.shape[1:] == first.shape[1:] for tensor in nests):
        joined = torch.cat([torch.atleast_1d(tensor) for tensor in nests])
    elif isinstance(first, np.ndarray) and first.ndim:
        joined = np.concatenate(nests)
    elif isinstance(first, Tensor) or _is_column(first):
        joined = [row for column in nests for row in column]
    elif _children(first) is None:
        return None if first is None else list(nests)
    else:
        columns = zip(*(_children(nest) or [] for nest in nests), strict=True)
        return _rebuild(first, [concatenate(column, order) for column in columns])
    if order is None or len(joined) != len(order):
        return joined
    return [joined[index] for index in order] if isinstance(joined, list) else joined[order]


def _is_column(node: Any) -> bool:
    """Whether this is a plain value per sample, such as file names, and not a record of batched fields."""
    return type(node) in (list, tuple) and all(isinstance(item, (str, int, float)) for item in node)
