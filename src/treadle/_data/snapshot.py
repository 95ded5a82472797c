"""A record of the values within a data set's reach at one moment, to tell later which of them have changed."""

import datetime
import enum
import itertools
import marshal
import operator
import sys
import zlib
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, GeneratorType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle._data.reach import GENERATORS, SAMPLER, SCALARS, SHARED_NUMBERS, Path, Slot, walk
from treadle._data.samplers import detached

# Values over these sizes are checked by an even sample. A tensor also counts its own changes, so its limit is lower.
_MAX_ARRAY_BYTES = 2**26
_MAX_TENSOR_BYTES = 2**22
_MAX_PLAIN_ITEMS = 2**21
_MAX_OTHER_ITEMS = 2**10
_SAMPLED_NUMBERS = 2**14
# What is compared at every step.
_MAX_QUICK_SLOTS = 2000
_MAX_QUICK_BYTES = 2**20

CONTAINERS = (list, tuple, dict, set, frozenset, deque)
_NAMED_BY_REPR = (enum.Enum, np.generic, PurePath, range, slice, datetime.date, torch.dtype, torch.device)
_MUTABLE = (list, dict, set, deque, np.ndarray, Tensor)
_MISSING = object()


@dataclass(slots=True)
class Reading:
    """What a slot held."""

    slot: Slot
    signature: str
    """The same for equal values, in any process. For a value with parts it tells only the kind and the keys."""
    is_sampled: bool = False
    version: int | None = None
    """A tensor's count of its changes in place."""
    length: int | None = None
    identities: int | None = None
    """For a sampled list, a hash of which objects it holds."""
    contents: Any = None
    """A copy with which to undo a change in place, if one was asked for and the value is not too large."""

    def differs_from(self, other: "Reading") -> bool:
        if self.signature != other.signature:
            return True
        is_untouched = (self.version, self.identities) == (other.version, other.identities)
        return self.is_sampled and not (is_untouched and self.slot.value is other.slot.value)


Snapshot = dict[Path, Reading]


def take(
    roots: Mapping[str, Any],
    skip: Collection[Path] = (),
    *,
    original: Snapshot | None = None,
    trusted: Snapshot | None = None,
    keep_contents: bool = False,
) -> Snapshot:
    """Read every slot. An array or a long list that is the very one in `trusted` is not read again."""
    snapshot = {}
    for slot in walk(roots, skip):
        value = slot.value
        reading = Reading(slot, "", version=_version(value))
        reading.length = len(value) if isinstance(value, CONTAINERS) else None
        known = trusted.get(slot.path) if trusted and not slot.has_parts else None
        is_same = known and known.slot.value is value and known.version == reading.version
        if known and is_same and not known.slot.has_parts and known.length == reading.length:
            reading.identities = known.identities
            reading.signature = known.signature
            reading.is_sampled = known.is_sampled
        elif slot.has_parts:
            reading.signature = _outline(value)
        elif described := _describe(value):
            reading.signature, reading.is_sampled = described
            if reading.is_sampled and isinstance(value, (list, dict)):
                reading.identities = hash(tuple(map(id, value.values() if isinstance(value, dict) else value)))
        else:  # nothing can be seen of it but whether it is still the first object
            first = original.get(slot.path) if original else None
            is_other = first is not None and first.slot.value is not value
            reading.signature = type(value).__qualname__ + (", another one" if is_other else "")
        if keep_contents:
            # A sampler must be put back exactly, however much it holds and shuffles.
            is_in_depth = slot.path[0] == SAMPLER and not slot.has_parts and isinstance(value, _MUTABLE)
            reading.contents = detached(value) if is_in_depth else _copy_of_contents(value)
        snapshot[slot.path] = reading
    return snapshot


def differences(before: Snapshot, after: Snapshot, skip: Collection[Path] = ()) -> list[Path]:
    """The outermost paths at which a value was changed, added, removed, or replaced by an unlike object."""
    found: dict[Path, None] = {}
    for path in after | before:
        if path in before and path in after and not after[path].differs_from(before[path]):
            continue
        if any(path[:depth] in skip for depth in range(1, len(path) + 1)):
            continue
        for depth in range(2, len(path) + 1):
            old, new = before.get(path[:depth]), after.get(path[:depth])
            is_replaced = old is None or new is None or old.slot.value is not new.slot.value or new.differs_from(old)
            if is_replaced or depth == len(path):
                found[path[:depth]] = None
                break
    return list(found)


def is_within(path: Path, outer: Iterable[Path]) -> bool:
    return any(path[: len(each)] == each for each in outer)


def revert(paths: Collection[Path], before: Snapshot, after: Snapshot) -> None:
    """Put back what `before` holds at and under the paths, as far as it has kept the contents."""
    for path in paths:
        if path not in before:
            after[path].slot.remove()
    for path, reading in before.items() if paths else ():
        if is_within(path, paths):
            if reading.contents is not None and (path not in after or after[path].differs_from(reading)):
                is_in_depth = path[0] == SAMPLER and not reading.slot.has_parts
                refill(reading.slot.value, detached(reading.contents) if is_in_depth else reading.contents)
            with suppress(AttributeError, TypeError):  # a part of a method, which cannot have changed
                reading.slot.put(reading.slot.value)


def refill(live: Any, contents: Any) -> bool:
    """Give a value other contents in place, since others may hold it too. Says whether that could be done."""
    if isinstance(live, (Tensor, np.ndarray)) and isinstance(contents, (Tensor, np.ndarray)):
        if (live.shape, live.dtype) != (contents.shape, contents.dtype):
            return False
        with torch.no_grad():
            live[...] = contents  # type: ignore[assignment]
    elif isinstance(live, (list, deque)) and isinstance(contents, (list, deque)):
        live.clear()
        live.extend(contents)
    elif isinstance(live, (dict, set)) and isinstance(contents, (dict, set)):
        live.clear()
        live.update(contents)
    else:
        return False
    return True


class QuickCheck:
    """Tells in microseconds whether a slot now holds another object, or a tensor was changed in place."""

    def __init__(self, readings: Iterable[Reading], *, with_contents: bool) -> None:
        slots = [reading.slot for reading in itertools.islice(readings, _MAX_QUICK_SLOTS)]
        items = [slot for slot in slots if slot.is_item and not isinstance(slot.holder, tuple)]
        self._holders = [slot.holder for slot in items]
        self._keys = [slot.key for slot in items]
        self._values = [slot.value for slot in items]
        self._attributes = [slot for slot in slots if not slot.is_item and not isinstance(slot.holder, SHARED_NUMBERS)]
        self._sized = [slot.value for slot in slots if isinstance(slot.value, (list, dict, set, deque))]
        objects = [slot.value for slot in slots if slot.has_parts and not isinstance(slot.value, FunctionType)]
        self._sized += [vars(value) for value in objects if type(value).__dictoffset__]
        self._tensors = [slot.value for slot in slots if _version(slot.value) is not None]
        self._counts = self._current_counts()
        self._copies = _copies_to_compare([slot.value for slot in slots if not slot.has_parts] if with_contents else [])

    def passes(self) -> bool:
        try:
            if not all(map(operator.is_, map(operator.getitem, self._holders, self._keys), self._values)):
                return False
        except LookupError:
            return False
        for slot in self._attributes:
            if getattr(slot.holder, slot.key, _MISSING) is not slot.value:
                return False
        return self._current_counts() == self._counts

    def contents_pass(self) -> bool:
        """Whether the smaller arrays and lists still hold the same. This takes longer."""
        try:
            return all((live.tobytes() if type(live) is np.ndarray else live) == kept for live, kept in self._copies)
        except (ValueError, RuntimeError):  # an item is now another array, which `==` cannot judge
            return False

    def _current_counts(self) -> list[int]:
        return [*map(len, self._sized), *map(_VERSION_OF, self._tensors)]


_VERSION_OF = operator.attrgetter("_version")


def _copies_to_compare(values: list[Any]) -> list[tuple[Any, Any]]:
    """The smallest of the arrays and lists, each with a copy."""

    def size(value: Any) -> int:
        return value.nbytes if type(value) is np.ndarray else 8 * len(value)

    copies = []
    room = _MAX_QUICK_BYTES
    for value in sorted((each for each in values if type(each) in (np.ndarray, list, dict, set)), key=size):
        if (room := room - size(value)) >= 0:
            copies.append((value, value.tobytes() if type(value) is np.ndarray else value.copy()))
    return copies


def _version(value: Any) -> int | None:
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None


def _copy_of_contents(value: Any) -> Any:
    if isinstance(value, Tensor) and value.layout == torch.strided and value.nbytes <= _MAX_TENSOR_BYTES:
        return value.detach().clone()
    if type(value) is np.ndarray and value.flags.writeable and value.nbytes <= _MAX_TENSOR_BYTES:
        return value.copy()
    if isinstance(value, list):
        return list.copy(value)  # a subclass's own `__iter__` may be a stream's
    if isinstance(value, deque):
        return list(value)
    return dict(value) if isinstance(value, dict) else set(value) if isinstance(value, set) else None


def _outline(value: Any) -> str:
    if isinstance(value, FunctionType):
        code = value.__code__
        constants = [constant for constant in code.co_consts if type(constant) in SCALARS]
        return f"{value.__qualname__} {zlib.crc32(code.co_code + ascii((constants, code.co_names)).encode())}"
    name = type(value).__qualname__
    if isinstance(value, dict):
        return f"{name} {list(value)}"
    return f"{name} of {len(value)}" if isinstance(value, tuple) or type(value) is list else name


def _describe(value: Any, depth: int = 0) -> tuple[str, bool] | None:
    """A value's signature, and whether it comes from a sample. `None` for an object that cannot be looked into."""
    kind = type(value)
    if kind in (str, bytes) and len(value) > 200:
        return f"{kind.__name__} {hash_of(value[:: 1 + len(value) // _MAX_TENSOR_BYTES])} of {len(value)}", False
    if kind in SCALARS or isinstance(value, _NAMED_BY_REPR):
        return repr(value), False
    if isinstance(value, (Tensor, np.ndarray)):
        return _describe_array(value)
    if isinstance(value, CONTAINERS):
        return _describe_items(value, depth)
    if isinstance(value, (type, BuiltinFunctionType)):
        return value.__qualname__, False
    is_resource = kind is not GeneratorType and (hasattr(kind, "close") or hasattr(kind, "__exit__"))
    if is_resource or isinstance(value, GENERATORS):
        return "None", False  # files and connections are opened again, and random generators are seeded
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(value, (pandas.DataFrame, pandas.Series)):
        stride = 1 + value.size // _MAX_PLAIN_ITEMS
        with suppress(TypeError):  # cells that cannot be hashed
            hashes = pandas.util.hash_pandas_object(value.iloc[::stride]).to_numpy()
            return f"table {value.shape} {zlib.crc32(hashes.tobytes())}", stride > 1
    return None


def _describe_array(array: Any) -> tuple[str, bool]:
    outline = f"{array.dtype} {tuple(array.shape) if not getattr(array, 'is_nested', False) else ''}"
    if isinstance(array, Tensor):
        if type(array) is not Tensor or not array.is_cpu or array.layout != torch.strided or array.is_nested:
            return outline, True
        is_sampled = array.nbytes > _MAX_TENSOR_BYTES
        array = array.detach()
        if is_sampled:
            array = array.take(torch.arange(0, array.numel(), array.numel() // _SAMPLED_NUMBERS | 1))
        numbers = torch.empty(array.numel(), dtype=array.dtype).copy_(array.reshape(-1)).view(torch.uint8).numpy()
    elif isinstance(array, np.memmap):  # its file keeps what is written to it
        return f"{outline} {array.filename and PurePath(array.filename).name}", False
    elif array.dtype.hasobject:
        return _describe_items(array.reshape(-1), 1)
    else:
        is_sampled = array.nbytes > _MAX_ARRAY_BYTES
        sample = array.flat[np.arange(0, array.size, array.size // _SAMPLED_NUMBERS | 1)] if is_sampled else array
        numbers = np.ascontiguousarray(sample).reshape(-1).view(np.uint8)
    return f"{outline} {zlib.crc32(numbers.data)}", is_sampled


def _describe_items(container: Any, depth: int) -> tuple[str, bool]:
    items = container.items() if isinstance(container, dict) else container
    outline = f"{type(container).__name__} of {len(container)}"
    if isinstance(container, (set, frozenset)):
        return f"{outline} {sum(zlib.crc32(ascii(item).encode()) for item in items)}", False
    if depth > 2:
        return outline, True
    if _is_plain(next(iter(items), None)):
        stride = 1 + len(container) // _MAX_PLAIN_ITEMS
        with suppress(ValueError):  # a later item is not plain
            return f"{outline} {hash_of(list(itertools.islice(items, 0, None, stride)))}", stride > 1
    stride = 1 + len(container) // (_MAX_OTHER_ITEMS if depth == 0 else 16)
    described = []
    for item in itertools.islice(items, 0, None, stride):
        fields = {name: value for name, value in getattr(item, "__dict__", {}).items() if not name.startswith("_")}
        described.append(_describe(item, depth + 1) or _describe_items(fields, depth + 1))
    return f"{outline} {hash_of(described)}", stride > 1 or any(is_sampled for _, is_sampled in described)


def _is_plain(item: Any, depth: int = 0) -> bool:
    """Whether it is a number, a text or a small record of them."""
    if type(item) in (tuple, list, dict) and len(item) <= 8 and depth < 2:
        return all(_is_plain(field, depth + 1) for field in (item.values() if type(item) is dict else item))
    return type(item) in SCALARS and not (isinstance(item, (str, bytes)) and len(item) > 500)


def hash_of(plain: Any) -> int:
    # Later versions of the format also tell which equal objects are one and the same.
    return zlib.crc32(marshal.dumps(plain, 2))
