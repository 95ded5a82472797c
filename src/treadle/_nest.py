"""Tensors nested in tuples, lists, mappings and dataclasses: the shape of batches and outputs."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_ARRAYS = (Tensor, np.ndarray)
_WORTH_A_STREAM = 2**21  # bytes: a smaller copy takes less time than changing streams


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
    if device.type == "cpu" and type(nest) is list and all(type(own) is Tensor and own.is_cpu for own in nest):
        return nest.copy()
    non_blocking = device.type == "cuda"  # on other devices the source may be freed before it is read

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            is_large = non_blocking and leaf.layout == torch.strided and leaf.nbytes > _WORTH_A_STREAM
            return (
                _sent_aside(leaf, device)
                if is_large and leaf.is_pinned()
                else leaf.to(device, non_blocking=non_blocking)
            )
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return map_leaves(move, nest)


def _sent_aside(tensor: Tensor, device: torch.device) -> Tensor:
    """The host runs ahead of the GPU, so a copy on another stream overlaps the step that is still being computed."""
    working, copying = torch.cuda.current_stream(device), _copying_stream(device)
    with torch.cuda.stream(copying):
        moved = tensor.to(device, non_blocking=True)
    working.wait_stream(copying)
    moved.record_stream(working)  # or its memory could go to the next copy while this step still reads it
    return moved


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def num_samples(batch: Any) -> int:
    """The size of a ready-made batch: a length that all its fields share, or else that of its first tensor."""
    lengths = list(dict.fromkeys(_lengths(batch)))
    return next((length for length in lengths if _fills(batch, length)), lengths[0] if lengths else 1)


def _fills(batch: Any, size: int) -> bool:
    """A batch that is a pair has two fields, not two samples, unless nothing in it has rows."""
    return all(has_rows(field, size) for field in _children(batch) or [batch])


def has_rows(node: Any, size: int) -> bool:
    """Whether every field has `size` rows, as a tensor or as a list with an item per sample."""
    if isinstance(node, _ARRAYS):
        return not node.ndim or len(node) == size
    return _is_column(node, size) or all(has_rows(child, size) for child in _children(node) or ())


def take(batch: Any, rows: slice, size: int) -> Any:
    """Some rows of a ready-made batch of `size` samples."""
    if (isinstance(batch, _ARRAYS) and batch.ndim) or _is_column(batch, size):
        return batch[rows]
    children = _children(batch)
    return batch if children is None else _rebuild(batch, [take(child, rows, size) for child in children])


def concatenate(nests: Sequence[Any], sizes: Sequence[int] | None = None, order: list[int] | None = None) -> Any:
    """Join batches of one structure and of these `sizes`, and put the rows in `order`.

    Tensors of unlike shapes become a list of rows.
    """
    first = nests[0]
    joined: Any
    if isinstance(first, Tensor) and all(tensor.shape[1:] == first.shape[1:] for tensor in nests):
        joined = torch.cat([torch.atleast_1d(tensor) for tensor in nests])
    elif isinstance(first, np.ndarray) and first.ndim:
        joined = np.concatenate(nests)
    elif isinstance(first, Tensor) or _are_columns(nests, sizes):
        joined = [row for column in nests for row in column]
    elif _children(first) is None:
        return None if first is None else list(nests)
    else:
        fields = zip(*(_children(nest) or [] for nest in nests), strict=True)
        return _rebuild(first, [concatenate(field, sizes, order) for field in fields])
    if order is None or len(joined) != len(order):
        return joined
    return [joined[index] for index in order] if isinstance(joined, list) else joined[order]


def _lengths(batch: Any) -> Iterator[int]:
    """Candidates for a batch's size: its tensors' lengths, and then those of its inner lists."""
    yield from (len(leaf) for leaf in leaves(batch) if isinstance(leaf, _ARRAYS) and leaf.ndim)
    yield from (len(child) for child in _children(batch) or () if type(child) in (list, tuple) and child)
    if type(batch) is list and batch and _is_column(batch, len(batch)):
        yield len(batch)


def _is_column(node: Any, size: int) -> bool:
    """Whether this list has an item per sample, such as a name or a dict of boxes, and not batched fields."""
    if type(node) not in (list, tuple) or len(node) != size:
        return False
    return not all(_is_field(item, size) for item in node)


def _is_field(node: Any, size: int) -> bool:
    if isinstance(node, _ARRAYS):
        return bool(node.ndim) and len(node) == size
    children = _children(node)
    return children is not None and (_is_column(node, size) or all(_is_field(child, size) for child in children))


def _are_columns(nests: Sequence[Any], sizes: Sequence[int] | None) -> bool:
    if type(nests[0]) not in (list, tuple):
        return False
    if len(set(map(len, nests))) > 1:
        return True
    if sizes is None:
        return all(isinstance(item, (str, int, float, Mapping)) for item in nests[0])
    pairs = list(zip(nests, sizes, strict=True))
    return all(len(nest) == size for nest, size in pairs) and any(_is_column(nest, size) for nest, size in pairs)
