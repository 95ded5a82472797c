"""Tensors nested in tuples, lists, mappings and dataclasses: walking them, and moving them to a device."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_WORTH_A_STREAM = 2**21  # bytes: a smaller copy takes less time than changing streams


class PerSample(list):
    """A list with one item for each sample, such as an image's boxes.

    Use it in a batch, a metric's output or target, or what `predict` gives. Treadle then counts, cuts and joins it
    item by item, whatever the items' shapes are.
    """


def children_of(node: Any) -> list[Any] | None:
    """What a container holds, or None for a leaf."""
    if isinstance(node, (tuple, list)):
        return None if isinstance(node, PackedSequence) else list(node)  # its sizes must stay on the CPU
    if isinstance(node, Mapping):
        return list(node.values())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [getattr(node, field.name) for field in dataclasses.fields(node)]
    return None


def rebuild(node: Any, children: list[Any]) -> Any:
    """A container like `node` that holds other children."""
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
    children = None if isinstance(nest, Tensor) else children_of(nest)
    return function(nest) if children is None else rebuild(nest, [map_leaves(function, c) for c in children])


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, nest)


def map_per_sample(function: Callable[[list[Any]], Any], nest: Any) -> Any:
    """Replace each `PerSample` by what `function` makes of its items."""
    children = children_of(nest)
    if children is None:
        return nest
    children = [map_per_sample(function, child) for child in children]
    return function(children) if isinstance(nest, PerSample) else rebuild(nest, children)


def leaves(nest: Any) -> list[Any]:
    children = children_of(nest)
    return [nest] if children is None else [leaf for child in children for leaf in leaves(child)]


def to_device(nest: Any, device: torch.device) -> Any:
    """Move every tensor, and every other object with a `to` method, without waiting for a GPU."""
    if device.type == "cpu" and type(nest) is list and all(type(item) is Tensor and item.is_cpu for item in nest):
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
