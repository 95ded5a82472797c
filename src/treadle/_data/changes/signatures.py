"""A short text for a value that changes when the value does, at a bounded cost.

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

from treadle._data.changes.reach import GENERATORS, MAX_ITEMS, SCALARS

CONTAINERS = (list, tuple, dict, set, frozenset, deque)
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


class Budget(NamedTuple):
    most_cost: int
    """A value that costs more is known by an even sample."""
    sampled_items: int


_LEAST_BUDGET = Budget(_OBJECT_COST, 16)


def budget_for(values: Iterable[Any]) -> Budget:
    """One that reads the cheapest of the values whole, as many as the total allows."""
    costs = sorted(cost for cost in map(_cost, values) if cost > _LEAST_BUDGET.most_cost)
    too_dear = [cost for cost, total in zip(costs, itertools.accumulate(costs), strict=True) if total > _TOTAL_COST]
    most_cost = min([_TOTAL_COST, *(cost - 1 for cost in too_dear)])
    share = _TOTAL_SAMPLED_ITEMS // max(1, sum(cost > most_cost for cost in costs))
    return Budget(most_cost, min(max(share, _LEAST_BUDGET.sampled_items), MAX_SAMPLED_ITEMS))


def outline(value: Any) -> str:
    if isinstance(value, FunctionType):
        code = value.__code__
        constants = [constant for constant in code.co_consts if type(constant) in SCALARS]
        return f"{value.__qualname__} {zlib.crc32(code.co_code + ascii((constants, code.co_names)).encode())}"
    name = type(value).__qualname__
    if isinstance(value, dict):
        return f"{name} {list(value)}"
    return f"{name} of {len(value)}" if isinstance(value, tuple) or type(value) is list else name


def describe(value: Any, budget: Budget, depth: int = 0) -> tuple[str, bool] | None:
    """A value's signature, and whether it comes from a sample. `None` for an object that cannot be looked into."""
    kind = type(value)
    if kind in (str, bytes) and len(value) > 200:
        return f"{kind.__name__} {_hash(value[:: 1 + len(value) // budget.most_cost])} of {len(value)}", False
    if kind in SCALARS or isinstance(value, _NAMED_BY_REPR):
        return repr(value), False
    if isinstance(value, (Tensor, np.ndarray)):
        return _describe_array(value, budget)
    if isinstance(value, CONTAINERS):
        return _describe_items(value, budget, depth)
    if isinstance(value, (type, BuiltinFunctionType)):
        return value.__qualname__, False
    is_resource = kind is not GeneratorType and (hasattr(kind, "close") or hasattr(kind, "__exit__"))
    if is_resource or isinstance(value, GENERATORS):
        return "None", False  # files and connections are opened again, and random generators are seeded
    if _is_table(value):
        stride = 1 + len(value) // budget.sampled_items if _cost(value) > budget.most_cost else 1
        with suppress(TypeError):  # cells that cannot be hashed
            hashes = sys.modules["pandas"].util.hash_pandas_object(value.iloc[::stride]).to_numpy()
            return f"table {value.shape} {zlib.crc32(hashes.tobytes())}", stride > 1
    return None


def _describe_array(array: Any, budget: Budget) -> tuple[str, bool]:
    name = f"{array.dtype} {tuple(array.shape) if not getattr(array, 'is_nested', False) else ''}"
    count = _NUMBERS_PER_ITEM * budget.sampled_items
    if isinstance(array, Tensor):
        if not _is_dense(array):
            return name, True
        is_sampled = array.nbytes > min(budget.most_cost, MAX_TENSOR_BYTES)
        array = array.detach()
        if is_sampled:
            array = array.take(torch.arange(0, array.numel(), array.numel() // count | 1))
        numbers = torch.empty(array.numel(), dtype=array.dtype).copy_(array.reshape(-1)).view(torch.uint8).numpy()
    elif isinstance(array, np.memmap):  # its file keeps what is written to it
        return f"{name} {array.filename and PurePath(array.filename).name}", False
    elif array.dtype.hasobject:
        return _describe_items(array.reshape(-1), budget, 1)
    else:
        is_sampled = array.nbytes > budget.most_cost
        sample = array.flat[np.arange(0, array.size, array.size // count | 1)] if is_sampled else array
        numbers = np.ascontiguousarray(sample).reshape(-1).view(np.uint8)
    return f"{name} {zlib.crc32(numbers.data)}", is_sampled


def _describe_items(container: Any, budget: Budget, depth: int) -> tuple[str, bool]:
    name = f"{type(container).__name__} of {len(container)}"
    is_too_dear = _cost(container) > budget.most_cost
    if isinstance(container, (set, frozenset)):  # no sample of it would be the same in every process
        return f"{name} {is_too_dear or sum(zlib.crc32(ascii(item).encode()) for item in container)}", is_too_dear
    if depth > _MAX_DEPTH:
        return name, True
    if all(map(_is_plain, _some_items(container, 1))):
        items = _some_items(container, budget.sampled_items if is_too_dear else len(container))
        with suppress(ValueError):  # a later item is not plain
            return f"{name} {_hash(items)}", len(items) < len(container)
    most = _LEAST_BUDGET.sampled_items if depth else budget.sampled_items if is_too_dear else MAX_SAMPLED_ITEMS
    inner = _LEAST_BUDGET if is_too_dear else budget
    described = []
    for item in _some_items(container, most):
        fields = {key: value for key, value in getattr(item, "__dict__", {}).items() if not key.startswith("_")}
        described.append(describe(item, inner, depth + 1) or _describe_items(fields, _LEAST_BUDGET, depth + 1))
    is_sampled = len(described) < len(container) or any(is_sampled for _, is_sampled in described)
    return f"{name} {_hash(described)}", is_sampled


def _some_items(container: Any, most: int) -> list[Any]:
    """Spread over a sequence. Of a dict or a deque they are the first and the last, as the rest is slow to reach."""
    if isinstance(container, (list, tuple, np.ndarray)):
        return list(container[:: 1 if len(container) <= most else 1 + len(container) // most])
    items = container.items() if isinstance(container, dict) else container
    if len(container) <= most:
        return list(items)
    return [*itertools.islice(items, most - most // 2), *itertools.islice(reversed(items), most // 2)]


def _cost(value: Any, depth: int = 0) -> int:
    """Of reading the whole of it. A container is judged by a few of its items."""
    kind = type(value)
    if kind in SCALARS:
        return _NUMBER_COST + (len(value) if kind in (str, bytes) else 0)
    if isinstance(value, Tensor):
        return max(_OBJECT_COST, value.nbytes if _is_dense(value) else 0)
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return value.size * _MEMBER_COST
        return max(_OBJECT_COST, 0 if isinstance(value, np.memmap) else value.nbytes)
    if isinstance(value, (set, frozenset)):
        return len(value) * _MEMBER_COST
    if isinstance(value, CONTAINERS) and depth <= _MAX_DEPTH:
        if len(value) <= MAX_ITEMS and kind in (list, tuple) and {int, float}.issuperset(map(type, value)):
            return (4 + len(value)) * _NUMBER_COST
        costs = [_cost(item, depth + 1) for item in _some_items(value, 4 if depth else 16)]
        return 4 * _NUMBER_COST + len(value) * sum(costs) // max(1, len(costs))
    if _is_table(value):
        kinds = [dtype.kind for dtype in (value.dtypes if value.ndim == 2 else [value.dtype])]
        return len(value) * sum(_NUMBER_COST if each in "biufmM" else _MEMBER_COST for each in kinds)
    return _OBJECT_COST


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested


def _is_table(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, (pandas.DataFrame, pandas.Series))


def _is_plain(item: Any, depth: int = 0) -> bool:
    """Whether it is a number, a text or a small record of them."""
    if type(item) in (tuple, list, dict) and len(item) <= 8 and depth < 2:
        return all(_is_plain(field, depth + 1) for field in (item.values() if type(item) is dict else item))
    return type(item) in SCALARS and not (isinstance(item, (str, bytes)) and len(item) > 500)


def _hash(plain: Any) -> int:
    # Later versions of the format also tell which equal objects are one and the same.
    return zlib.crc32(marshal.dumps(plain, 2))
