"""Comparing, copying and overwriting in place the values of a job's variables."""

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
from treadle._engine.changes.scopes import SCALARS, holds_only_scalars
from treadle._engine.changes.setters import ABSENT
from treadle._engine.changes.user_code import digest_of_code

KeyPath = tuple[object, ...]
"""The keys that lead to an item of nested dicts."""

_MAX_HASHED_ELEMENTS = 2**16
_INTEGER_TYPE_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MAX_SETTINGS = 1000


def fingerprint_of(value: object) -> object:
    """Return a small value that is equal for equal values, in any process.

    It costs one pass over a large tensor, on the tensor's own device.
    """
    if type(value) in SCALARS:
        return repr(value)
    if isinstance(value, Tensor):
        flat = value.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
        integer_type = _INTEGER_TYPE_BY_SIZE.get(value.element_size(), torch.int64)
        bits = flat.as_strided([len(flat)], [1]).view(integer_type)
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
    """Hash evenly spaced elements, since their sum alone would miss a change of order."""
    sample = bits[:: 1 + len(bits) // _MAX_HASHED_ELEMENTS]
    array = sample.cpu().numpy() if isinstance(sample, Tensor) else sample
    return hashlib.sha1(array.tobytes()).hexdigest()


def description_of(value: object) -> str:
    """Describe a value that no checkpoint can hold. The text is the same in any process, and checkpoints store it."""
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


def tensors_in(value: object) -> list[Tensor]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, Tensor)]


def bytes_in(value: object) -> int:
    return sum(leaf.nbytes for leaf in _leaves(value) if isinstance(leaf, (Tensor, np.ndarray)))


def detached_copy(value: object) -> object:
    """Return a deep copy whose tensors are detached."""
    if type(value) in SCALARS or value is ABSENT:
        return value
    return copy.deepcopy(value, {id(tensor): tensor.detach().clone() for tensor in tensors_in(value)})


def untouched_items(before: object, now: object) -> list[KeyPath]:
    """Return the paths of the unchanged items, as in a dict of settings that also holds a counter."""
    if not (isinstance(before, dict) and isinstance(now, dict)) or len(before) > _MAX_SETTINGS:
        return []
    paths: list[KeyPath] = []
    for key in now:
        if key not in before:
            continue
        if fingerprint_of(before[key]) == fingerprint_of(now[key]):
            paths.append((key,))
        else:
            paths += [(key, *path) for path in untouched_items(before[key], now[key])]
    return paths


def copy_item(target: object, source: object, path: KeyPath) -> None:
    """Copy an item of nested dicts from `source` to `target`, if both have it."""
    if not (isinstance(target, dict) and isinstance(source, dict)):
        return
    key = path[0]
    if key not in target or key not in source:
        return
    if len(path) > 1:
        copy_item(target[key], source[key], path[1:])
    else:
        target[key] = detached_copy(source[key])


def overwrite_in_place(live: Any, value: Any) -> bool:
    """Put a value into the object `live`, since others may hold that too. Return whether that was possible."""
    if isinstance(live, Tensor) and isinstance(value, Tensor) and live.is_leaf:
        return _overwrite_tensor(live, value)
    if type(live) is not type(value):
        return False
    if isinstance(live, np.ndarray) and live.shape == value.shape and live.flags.writeable:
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


def _overwrite_tensor(live: Tensor, value: Tensor) -> bool:
    if (live.shape, live.dtype) == (value.shape, value.dtype) and 0 not in live.stride():  # 0 is an expanded dimension
        live.data.copy_(value)
    elif isinstance(live, nn.Parameter) or not live.requires_grad:
        live.data = value.to(live.device)
    else:
        return False
    return True


def _leaves(value: Any) -> Iterator[object]:
    """Yield the leaves of a nest that may have deques. A container of scalars alone is skipped, for speed."""
    if type(value) in (list, tuple, dict) and holds_only_scalars(value):
        return
    for leaf in _nest.leaves(list(value) if isinstance(value, deque) else value):
        if isinstance(leaf, deque):
            yield from _leaves(leaf)
        else:
            yield leaf
