"""Digests of the numbers and random generators inside the user's objects, to name the cause of a mismatch."""

import inspect
import random
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from treadle import _codec
from treadle._data.fingerprints.description import digest_of_batch

_GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_MAX_DEPTH = 5
_MAX_CONTAINER_ITEMS = 50
_MAX_ARRAY_ELEMENTS = 100_000
_BASE_MODULE_ATTRIBUTES = vars(nn.Module()).keys()


def state_digests(objects: Mapping[str, object]) -> dict[str, str]:
    """Return a digest of each number, small array and random generator within reach of these objects, by path."""
    digests: dict[str, str] = {}
    for name, value in objects.items():
        digests.update(_walk(name, value, set()))
    return digests


def _walk(path: str, value: object, visited: set[int], depth: int = 0) -> Iterator[tuple[str, str]]:
    is_small_array = isinstance(value, (Tensor, np.ndarray)) and np.prod(value.shape) < _MAX_ARRAY_ELEMENTS
    if isinstance(value, _GENERATOR_TYPES):
        state = value.get_state() if isinstance(value, (torch.Generator, np.random.RandomState)) else value
        yield f"the private random generator {path}", _codec.digest(state)
    elif isinstance(value, (int, float)) or is_small_array:
        holds_objects = str(getattr(value, "dtype", "")) == "object"
        yield path, "" if holds_objects else digest_of_batch(value)
    elif depth < _MAX_DEPTH and id(value) not in visited and not inspect.ismodule(value) and not inspect.isclass(value):
        visited.add(id(value))
        for suffix, member in _members(value):
            member_depth = depth if isinstance(member, nn.Module) else depth + 1  # a model may be nested to any depth
            yield from _walk(path + suffix, member, visited, member_depth)


def _members(value: object) -> list[tuple[str, object]]:
    """Return an object's items, or its attributes and the outer variables of its code, each with its path's suffix."""
    if isinstance(value, (list, tuple, dict)):
        if len(value) > _MAX_CONTAINER_ITEMS:
            return []
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"[{key!r}]", item) for key, item in items]
    if type(value).__module__.startswith("treadle."):
        return []
    attributes = dict(getattr(value, "__dict__", {}))
    if isinstance(value, nn.Module):
        attributes = {name: member for name, member in attributes.items() if name not in _BASE_MODULE_ATTRIBUTES}
        attributes |= dict(value.named_children())
        attributes |= dict(value.named_buffers(recurse=False))
    members = [(f".{name}", member) for name, member in attributes.items()]
    methods = [getattr(type(value), name, None) for name in ("forward", "__getitem__", "__call__")]
    for function in (value, *methods):
        if inspect.isfunction(function) and not (function.__module__ or "").startswith(("torch", "treadle")):
            closure = inspect.getclosurevars(function)
            variables = {**closure.globals, **closure.nonlocals}
            members += [(f"'s variable {name}", member) for name, member in variables.items()]
    return members
