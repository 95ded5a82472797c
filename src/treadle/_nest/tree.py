"""Tensors nested in tuples, lists, mappings and dataclasses: walking them, and moving them to a device."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_MIN_BYTES_FOR_SIDE_STREAM = 2**21  # a smaller copy takes less time than changing streams


class PerSample(list):
    """A list with one item for each sample, such as an image's boxes.

    Use it in a batch, a metric's output or target, or what `predict` gives. Treadle then counts, slices and
    concatenates it item by item, whatever the items' shapes are.

    Args:
        iterable: the items, in the order of the batch's samples. It is given by position, as for `list`.
    """


def children_of(node: object) -> list[Any] | None:
    """Return what a container holds, or None for a leaf."""
    if isinstance(node, (tuple, list)):
        return None if isinstance(node, PackedSequence) else list(node)  # its sizes must stay on the CPU
    if isinstance(node, Mapping):
        return list(node.values())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [getattr(node, field.name) for field in dataclasses.fields(node)]
    return None


def rebuild(node: Any, children: list[Any]) -> Any:
    """Return a container like `node` that holds other children."""
    if isinstance(node, (tuple, list)):
        is_named_tuple = hasattr(node, "_fields")
        return type(node)(*children) if is_named_tuple else type(node)(children)
    if isinstance(node, Mapping):
        mapping = copy.copy(node) if isinstance(node, MutableMapping) else {}
        for key, child in zip(node, children, strict=True):
            mapping[key] = child
        return mapping
    instance = copy.copy(node)
    for field, child in zip(dataclasses.fields(node), children, strict=True):
        object.__setattr__(instance, field.name, child)  # the dataclass may be frozen
    return instance


def map_leaves(function: Callable[[Any], object], nest: object) -> Any:
    """Return a nest of the same structure, with `function` applied to each leaf."""
    children = None if isinstance(nest, Tensor) else children_of(nest)
    if children is None:
        return function(nest)
    return rebuild(nest, [map_leaves(function, child) for child in children])


def map_tensors(function: Callable[[Tensor], object], nest: object) -> Any:
    """Return a nest of the same structure, with `function` applied to each tensor."""
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, nest)


def map_per_sample(function: Callable[[list[Any]], object], nest: object) -> Any:
    """Replace each `PerSample` by what `function` makes of its items."""
    children = children_of(nest)
    if children is None:
        return nest
    children = [map_per_sample(function, child) for child in children]
    return function(children) if isinstance(nest, PerSample) else rebuild(nest, children)


def leaves(nest: object) -> list[Any]:
    """Return all that is no container, in order, as a flat list."""
    children = children_of(nest)
    return [nest] if children is None else [leaf for child in children for leaf in leaves(child)]


def to_device(nest: object, device: torch.device) -> Any:
    """Move every tensor, and every other object with a `to` method, without waiting for a GPU."""
    if device.type == "cpu" and type(nest) is list and all(type(item) is Tensor and item.is_cpu for item in nest):
        return nest.copy()
    non_blocking = device.type == "cuda"  # on other devices the source may be freed before it is read

    def move(leaf: object) -> object:
        if isinstance(leaf, Tensor):
            is_large = non_blocking and leaf.layout == torch.strided and leaf.nbytes > _MIN_BYTES_FOR_SIDE_STREAM
            if is_large and leaf.is_pinned():
                return _copy_on_side_stream(leaf, device)
            return leaf.to(device, non_blocking=non_blocking)
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return map_leaves(move, nest)


def _copy_on_side_stream(tensor: Tensor, device: torch.device) -> Tensor:
    """The host runs ahead of the GPU, so a copy on another stream overlaps the step that is still being computed."""
    compute_stream = torch.cuda.current_stream(device)
    side_stream = _side_stream(device)
    with torch.cuda.stream(side_stream):
        moved = tensor.to(device, non_blocking=True)
    compute_stream.wait_stream(side_stream)
    moved.record_stream(compute_stream)  # or its memory could go to the next copy while this step still reads it
    return moved


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
