"""Comparing, copying and refilling the values of a job's variables."""

import copy
import hashlib
import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from treadle import _nest
from treadle._engine.changes.scopes import ABSENT, SCALARS, holds_only_scalars
from treadle._engine.changes.user_code import digest_of_code

KeyPath = tuple[Any, ...]
"""The keys that lead to an item of nested dicts."""

_HASHED_WHOLE = 2**16
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_SETTINGS = 1000


def fingerprint_of(value: Any) -> Any:
    """Equal for equal values, in any process. It costs one pass over a large tensor, on its own device."""
    if type(value) in SCALARS:
        return repr(value)
    if isinstance(value, Tensor):
        flat = value.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
        bits = flat.as_strided([len(flat)], [1]).view(_INTEGERS.get(value.element_size(), torch.int64))
        return str(value.dtype), tuple(value.shape), int(bits.sum(dtype=bits.dtype)), _hash_of_sample(bits)
    if isinstance(value, np.ndarray):
        words = np.ascontiguousarray(value).reshape(-1).view(f"u{min(value.itemsize, 8)}")
        return str(value.dtype), value.shape, int(words.sum()), _hash_of_sample(words)
    if isinstance(value, (list, tuple, dict)) and holds_only_scalars(value):
        return hashlib.sha1(ascii(value).encode()).hexdigest()
    if isinstance(value, Mapping):
        return "dict", tuple((repr(key), fingerprint_of(item)) for key, item in value.items())
    if isinstance(value, (set, frozenset)):
        return "set", tuple(sorted(map(repr, value)))
    if isinstance(value, (list, tuple, deque)):
        return type(value).__name__, tuple(map(fingerprint_of, value))
    return repr(value)


def _hash_of_sample(bits: Tensor | np.ndarray) -> str:
    """A sum would miss a change of order."""
    sample = bits[:: 1 + len(bits) // _HASHED_WHOLE]
    return hashlib.sha1((sample.cpu().numpy() if isinstance(sample, Tensor) else sample).tobytes()).hexdigest()


def description_of(value: Any) -> str:
    """For a value that no checkpoint can hold. It is the same in any process."""
    if isinstance(value, partial):
        return f"a partial of {description_of(value.func)}"
    if isinstance(value, FunctionType) and value.__name__ == "<lambda>":
        return f"the function {value.__qualname__} {digest_of_code([value])}"
    if isinstance(value, (FunctionType, MethodType, BuiltinFunctionType)):
        return f"the function {value.__qualname__}"
    if isinstance(value, (Enum, itertools.count)):
        return repr(value)
    if isinstance(value, (list, deque)) and value and tensors_in(value[0]):
        return f"a {type(value).__name__} of {len(value)} items with tensors"
    return f"a {type(value).__name__}"


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, Tensor)]


def bytes_in(value: Any) -> int:
    return sum(leaf.nbytes for leaf in _leaves(value) if isinstance(leaf, (Tensor, np.ndarray)))


def copy_of(value: Any) -> Any:
    if type(value) in SCALARS or value is ABSENT:
        return value
    return copy.deepcopy(value, {id(tensor): tensor.detach().clone() for tensor in tensors_in(value)})


def untouched_items(before: Any, now: Any) -> list[KeyPath]:
    """In a dict of settings that also holds a counter, say, the items that are still as they were."""
    if not (isinstance(before, dict) and isinstance(now, dict)) or len(before) > _MOST_SETTINGS:
        return []
    paths: list[KeyPath] = []
    for key in (key for key in now if key in before):
        if fingerprint_of(before[key]) == fingerprint_of(now[key]):
            paths.append((key,))
        else:
            paths += [(key, *path) for path in untouched_items(before[key], now[key])]
    return paths


def take_items(target: Any, source: Any, path: KeyPath) -> None:
    """Copy an item of nested dicts, if both have it."""
    if isinstance(target, dict) and isinstance(source, dict) and path[0] in target and path[0] in source:
        if path[1:]:
            take_items(target[path[0]], source[path[0]], path[1:])
        else:
            target[path[0]] = copy_of(source[path[0]])


def _leaves(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple, dict) and holds_only_scalars(value):
        return
    for leaf in _nest.leaves(list(value) if isinstance(value, deque) else value):
        yield from _leaves(leaf) if isinstance(leaf, deque) else [leaf]


def refill(live: Any, value: Any) -> bool:
    """Put a value into the object `live`, since others may hold that too. Says whether that was possible."""
    if isinstance(live, Tensor) and isinstance(value, Tensor) and live.is_leaf:
        if (live.shape, live.dtype) == (value.shape, value.dtype) and 0 not in live.stride():
            live.data.copy_(value)
        elif isinstance(live, nn.Parameter) or not live.requires_grad:
            live.data = value.to(live.device)
        else:
            return False
    elif type(live) is not type(value):
        return False
    elif isinstance(live, np.ndarray) and live.shape == value.shape and live.flags.writeable:
        live[...] = value
    elif isinstance(live, (dict, set)):
        live.clear()
        live.update(value)
    elif isinstance(live, (list, deque)):
        live.clear()
        live.extend(value)
    else:
        return False
    return True
