"""A record of the values within a data set's reach at one moment, to tell later which of them have changed."""

import itertools
import operator
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from treadle._data.changes.reach import MAX_ITEMS, SAMPLER, SCALARS, SHARED_NUMBERS, Path, Slot, walk
from treadle._data.changes.signatures import (
    CONTAINERS,
    MAX_SAMPLED_ITEMS,
    MAX_TENSOR_BYTES,
    Budget,
    budget_for,
    describe,
    outline,
)
from treadle._data.sampling.samplers import detached

_MAX_LISTED_ITEMS = 2**17
"""The longest sampled list or dict of which it is still noted which objects it holds."""
_MAX_QUICK_BYTES = 2**20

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
    budget: Budget | None = None
    """For a root: that of all its slots. It stays as at first, or the signatures of unchanged values would differ."""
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
    for name, group in itertools.groupby(walk(roots, skip), key=lambda slot: slot.path[0]):
        slots = list(group)
        budget = _budget_of(name, original) if original else budget_for(s.value for s in slots if not s.has_parts)
        for slot in slots:
            known = trusted.get(slot.path) if trusted else None
            reading = snapshot[slot.path] = _read(slot, budget, original, known)
            if keep_contents:
                # A sampler must be put back exactly, however much it holds and shuffles.
                is_in_depth = name == SAMPLER and not slot.has_parts and isinstance(slot.value, _MUTABLE)
                reading.contents = detached(slot.value) if is_in_depth else _copy_of_contents(reading)
        snapshot[(name,)].budget = budget
    return snapshot


def _budget_of(root: str, snapshot: Snapshot) -> Budget:
    budget = snapshot[(root,)].budget
    assert budget is not None
    return budget


def _read(slot: Slot, budget: Budget, original: Snapshot | None, known: Reading | None) -> Reading:
    value = slot.value
    if type(value) in SCALARS and known and known.slot.value is value:
        return Reading(slot, known.signature)
    if slot.has_parts:
        return Reading(slot, outline(value))
    version = _version(value)
    length = len(value) if isinstance(value, CONTAINERS) else None
    is_same = known and known.slot.value is value and (known.version, known.length) == (version, length)
    if known and is_same and not known.slot.has_parts and not _is_short_list(value):
        return Reading(slot, known.signature, known.is_sampled, version, length, known.identities)
    described = describe(value, budget)
    if described is None:  # nothing can be seen of it but whether it is still the first object
        first = original.get(slot.path) if original else None
        is_other = first is not None and first.slot.value is not value
        described = type(value).__qualname__ + (", another one" if is_other else ""), False
    reading = Reading(slot, *described, version, length)
    most_listed = _MAX_LISTED_ITEMS * budget.sampled_items // MAX_SAMPLED_ITEMS
    if reading.is_sampled and isinstance(value, (list, dict)) and len(value) <= most_listed:
        reading.identities = hash(tuple(map(id, value.values() if isinstance(value, dict) else value)))
    return reading


def differences(before: Snapshot, after: Snapshot, skip: Collection[Path] = ()) -> list[Path]:
    """The outermost paths at which a value was changed, added, removed, or replaced by an unlike object."""
    found: dict[Path, None] = {}
    for path in after | before:
        if path in before and path in after and not after[path].differs_from(before[path]):
            continue
        if is_within(path, skip):
            continue
        for depth in range(2, len(path) + 1):
            old, new = before.get(path[:depth]), after.get(path[:depth])
            is_replaced = old is None or new is None or old.slot.value is not new.slot.value or new.differs_from(old)
            if is_replaced or depth == len(path):
                found[path[:depth]] = None
                break
    return list(found)


def is_within(path: Path, outer: Collection[Path]) -> bool:
    return bool(outer) and any(path[:depth] in outer for depth in range(1, len(path) + 1))


def revert(paths: Collection[Path], before: Snapshot, after: Snapshot) -> None:
    """Put back what `before` holds at and under the paths, as far as it has kept the contents."""
    paths = set(paths)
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
    """Tells in microseconds whether a slot now holds another object, or a tensor or short list was changed in place."""

    def __init__(self, readings: Iterable[Reading], *, with_contents: bool) -> None:
        slots = [reading.slot for reading in readings]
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
        self._lists = [slot.value for slot in slots if not slot.has_parts and _is_short_list(slot.value)]
        self._list_copies = [value.copy() for value in self._lists]
        self._copies = _copies_to_compare([slot.value for slot in slots if not slot.has_parts] if with_contents else [])

    def passes(self) -> bool:
        try:
            if not all(map(operator.is_, map(operator.getitem, self._holders, self._keys), self._values)):
                return False
            if self._lists != self._list_copies:
                return False
        except (LookupError, ValueError, RuntimeError):  # `==` cannot judge an item that is now an array
            return False
        for slot in self._attributes:
            if getattr(slot.holder, slot.key, _MISSING) is not slot.value:
                return False
        return self._current_counts() == self._counts

    def changed_contents(self) -> set[int]:
        """The ids of the smaller arrays and lists that were changed in place. This takes longer."""
        return {id(live) for live, kept in self._copies if not _holds(live, kept)}

    def _current_counts(self) -> list[int]:
        return [*map(len, self._sized), *map(_VERSION_OF, self._tensors)]


class WholeCheck:
    """Tells that nothing in a snapshot has changed, without the walk, which is slow where there are many objects."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._quick = QuickCheck(snapshot.values(), with_contents=False)
        self._rest = [reading for reading in snapshot.values() if not _is_checked_quickly(reading.slot)]

    def passes(self, original: Snapshot) -> bool:
        if not self._quick.passes():
            return False
        for reading in self._rest:
            slot = replace(reading.slot, value=reading.slot.get())
            if _read(slot, _budget_of(slot.path[0], self._snapshot), original, None).differs_from(reading):
                return False
        return True


_VERSION_OF = operator.attrgetter("_version")


def _is_checked_quickly(slot: Slot) -> bool:
    is_simple = slot.has_parts or type(slot.value) in SCALARS or _is_short_list(slot.value)
    return is_simple and not isinstance(slot.holder, SHARED_NUMBERS)


def _is_short_list(value: Any) -> bool:
    return type(value) is list and len(value) <= MAX_ITEMS


def _holds(live: Any, kept: Any) -> bool:
    try:
        return bool((live.tobytes() if type(live) is np.ndarray else live) == kept)
    except (ValueError, RuntimeError):  # an item is now another array, which `==` cannot judge
        return False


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


def _copy_of_contents(reading: Reading) -> Any:
    value = reading.slot.value
    if isinstance(value, Tensor) and value.layout == torch.strided and value.nbytes <= MAX_TENSOR_BYTES:
        return value.detach().clone()
    if type(value) is np.ndarray and value.flags.writeable and value.nbytes <= MAX_TENSOR_BYTES:
        return value.copy()
    if reading.is_sampled and (reading.length or 0) > _MAX_LISTED_ITEMS:
        return None
    if isinstance(value, list):
        return list.copy(value)  # a subclass's own `__iter__` may be a stream's
    if isinstance(value, deque):
        return list(value)
    return dict(value) if isinstance(value, dict) else set(value) if isinstance(value, set) else None
