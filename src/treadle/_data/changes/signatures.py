"""Signatures: a short text for a value that changes when the value does, at a bounded cost. Checkpoints store them.

Costs are counted in bytes of an array that take as long to hash.
"""

import datetime
import enum
import itertools
import marshal
import sys
import zlib
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, GeneratorType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle._data.changes.slots import GENERATOR_TYPES, MAX_WALKED_ITEMS, SCALAR_TYPES

CONTAINER_TYPES = (list, tuple, dict, set, frozenset, deque)
MAX_TENSOR_BYTES = 2**22
"""A tensor also counts its own changes, so little is lost by sampling it."""
MAX_SAMPLED_ITEMS = 2**10

_TOTAL_COST = 2**25
_TOTAL_SAMPLED_ITEMS = 2**12
_NUMBERS_PER_ITEM = 16
_NUMBER_COST = 32
_OBJECT_COST = 2**12
_MEMBER_COST = 2**9
"""Of a set's member, or a table's cell of text."""
_MAX_DEPTH = 2
_NAMED_BY_REPR = (enum.Enum, np.generic, PurePath, range, slice, datetime.date, torch.dtype, torch.device)


Signature = tuple[str, bool]
"""The text, and whether it comes from only a sample of the value."""


class Budget(NamedTuple):
    """How much work the signature of one value may take."""

    max_cost: int
    """A value that costs more is known by an even sample."""
    num_sampled_items: int


_MIN_BUDGET = Budget(_OBJECT_COST, 16)


def budget_for(values: Iterable[object]) -> Budget:
    """Return a budget that reads the cheapest of the values whole, as many as the total allows."""
    costs = sorted(cost for cost in map(_cost, values) if cost > _MIN_BUDGET.max_cost)
    over_budget = [cost for cost, total in zip(costs, itertools.accumulate(costs), strict=True) if total > _TOTAL_COST]
    max_cost = min([_TOTAL_COST, *(cost - 1 for cost in over_budget)])
    items_per_value = _TOTAL_SAMPLED_ITEMS // max(1, sum(cost > max_cost for cost in costs))
    return Budget(max_cost, min(max(items_per_value, _MIN_BUDGET.num_sampled_items), MAX_SAMPLED_ITEMS))


def outline_signature(value: object) -> str:
    """Return the signature of a value whose parts have slots of their own: its type and its keys, or its code."""
    if isinstance(value, FunctionType):
        code = value.__code__
        constants = [constant for constant in code.co_consts if type(constant) in SCALAR_TYPES]
        return f"{value.__qualname__} {zlib.crc32(code.co_code + ascii((constants, code.co_names)).encode())}"
    name = type(value).__qualname__
    if isinstance(value, dict):
        return f"{name} {list(value)}"
    return f"{name} of {len(value)}" if isinstance(value, tuple) or type(value) is list else name


def signature_of(value: Any, budget: Budget, depth: int = 0) -> Signature | None:
    """Return a value's signature, or None for an object that cannot be looked into."""
    cls = type(value)
    if cls in (str, bytes) and len(value) > 200:
        return f"{cls.__name__} {_hash(value[:: 1 + len(value) // budget.max_cost])} of {len(value)}", False
    if cls in SCALAR_TYPES or isinstance(value, _NAMED_BY_REPR):
        return repr(value), False
    if isinstance(value, (Tensor, np.ndarray)):
        return _array_signature(value, budget)
    if isinstance(value, CONTAINER_TYPES):
        return _container_signature(value, budget, depth)
    if isinstance(value, (type, BuiltinFunctionType)):
        return value.__qualname__, False
    is_resource = cls is not GeneratorType and (hasattr(cls, "close") or hasattr(cls, "__exit__"))
    if is_resource or isinstance(value, GENERATOR_TYPES):
        return "None", False  # files and connections are opened again, and random generators are seeded
    if _is_table(value):
        stride = 1 + len(value) // budget.num_sampled_items if _cost(value) > budget.max_cost else 1
        with suppress(TypeError):  # cells that cannot be hashed
            hashes = sys.modules["pandas"].util.hash_pandas_object(value.iloc[::stride]).to_numpy()
            return f"table {value.shape} {zlib.crc32(hashes.tobytes())}", stride > 1
    return None


def _array_signature(array: Any, budget: Budget) -> Signature:
    shape = "" if getattr(array, "is_nested", False) else tuple(array.shape)
    name = f"{array.dtype} {shape}"
    count = _NUMBERS_PER_ITEM * budget.num_sampled_items
    if isinstance(array, Tensor):
        if not _is_dense(array):
            return name, True
        is_sampled = array.nbytes > min(budget.max_cost, MAX_TENSOR_BYTES)
        array = array.detach()
        if is_sampled:
            array = array.take(torch.arange(0, array.numel(), array.numel() // count | 1))
        numbers = torch.empty(array.numel(), dtype=array.dtype).copy_(array.reshape(-1)).view(torch.uint8).numpy()
    elif isinstance(array, np.memmap):  # its file keeps what is written to it
        return f"{name} {array.filename and PurePath(array.filename).name}", False
    elif array.dtype.hasobject:
        return _container_signature(array.reshape(-1), budget, 1)
    else:
        is_sampled = array.nbytes > budget.max_cost
        sample = array.flat[np.arange(0, array.size, array.size // count | 1)] if is_sampled else array
        numbers = np.ascontiguousarray(sample).reshape(-1).view(np.uint8)
    return f"{name} {zlib.crc32(numbers.data)}", is_sampled


def _container_signature(container: Any, budget: Budget, depth: int) -> Signature:
    name = f"{type(container).__name__} of {len(container)}"
    is_over_budget = _cost(container) > budget.max_cost
    if isinstance(container, (set, frozenset)):
        if is_over_budget:  # no sample of it would be the same in every process
            return f"{name} True", True
        return f"{name} {sum(zlib.crc32(ascii(item).encode()) for item in container)}", False
    if depth > _MAX_DEPTH:
        return name, True
    if all(map(_is_plain, _sample_items(container, 1))):
        items = _sample_items(container, budget.num_sampled_items if is_over_budget else len(container))
        with suppress(ValueError):  # a later item is not plain
            return f"{name} {_hash(items)}", len(items) < len(container)
    if depth:
        max_items = _MIN_BUDGET.num_sampled_items
    elif is_over_budget:
        max_items = budget.num_sampled_items
    else:
        max_items = MAX_SAMPLED_ITEMS
    item_budget = _MIN_BUDGET if is_over_budget else budget
    signatures = []
    for item in _sample_items(container, max_items):
        fields = {key: value for key, value in getattr(item, "__dict__", {}).items() if not key.startswith("_")}
        signatures.append(
            signature_of(item, item_budget, depth + 1) or _container_signature(fields, _MIN_BUDGET, depth + 1)
        )
    is_sampled = len(signatures) < len(container) or any(is_sampled for _, is_sampled in signatures)
    return f"{name} {_hash(signatures)}", is_sampled


def _sample_items(container: Any, max_items: int) -> list[Any]:
    """Return items spread over a sequence, or the two ends of a dict or a deque, whose middle is slow to reach."""
    if isinstance(container, (list, tuple, np.ndarray)):
        return list(container[:: 1 if len(container) <= max_items else 1 + len(container) // max_items])
    items = container.items() if isinstance(container, dict) else container
    if len(container) <= max_items:
        return list(items)
    return [*itertools.islice(items, max_items - max_items // 2), *itertools.islice(reversed(items), max_items // 2)]


def _cost(value: Any, depth: int = 0) -> int:
    """Return the cost of reading a whole value. That of a container is estimated from a few of its items."""
    cls = type(value)
    if cls in SCALAR_TYPES:
        return _NUMBER_COST + (len(value) if cls in (str, bytes) else 0)
    if isinstance(value, Tensor):
        return max(_OBJECT_COST, value.nbytes if _is_dense(value) else 0)
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return value.size * _MEMBER_COST
        return max(_OBJECT_COST, 0 if isinstance(value, np.memmap) else value.nbytes)
    if isinstance(value, (set, frozenset)):
        return len(value) * _MEMBER_COST
    if isinstance(value, CONTAINER_TYPES) and depth <= _MAX_DEPTH:
        if len(value) <= MAX_WALKED_ITEMS and cls in (list, tuple) and {int, float}.issuperset(map(type, value)):
            return (4 + len(value)) * _NUMBER_COST
        costs = [_cost(item, depth + 1) for item in _sample_items(value, 4 if depth else 16)]
        return 4 * _NUMBER_COST + len(value) * sum(costs) // max(1, len(costs))
    if _is_table(value):
        dtypes = value.dtypes if value.ndim == 2 else [value.dtype]
        return len(value) * sum(_NUMBER_COST if dtype.kind in "biufmM" else _MEMBER_COST for dtype in dtypes)
    return _OBJECT_COST


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested


def _is_table(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, (pandas.DataFrame, pandas.Series))


def _is_plain(item: Any, depth: int = 0) -> bool:
    """Return whether an item is a number, a text or a small record of them."""
    if type(item) in (tuple, list, dict) and len(item) <= 8 and depth < 2:
        return all(_is_plain(field, depth + 1) for field in (item.values() if type(item) is dict else item))
    return type(item) in SCALAR_TYPES and not (isinstance(item, (str, bytes)) and len(item) > 500)


def _hash(plain: Any) -> int:
    # Later versions of the format also tell which equal objects are one and the same.
    return zlib.crc32(marshal.dumps(plain, 2))
