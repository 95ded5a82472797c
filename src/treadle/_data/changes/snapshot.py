"""Snapshots of the values that a dataset refers to: taking them, comparing them, and reverting to them."""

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

from treadle._data.changes.signatures import (
    CONTAINER_TYPES,
    MAX_SAMPLED_ITEMS,
    MAX_TENSOR_BYTES,
    Budget,
    budget_for,
    outline_signature,
    signature_of,
)
from treadle._data.changes.slots import (
    MAX_WALKED_ITEMS,
    SAMPLER_ROOT,
    SCALAR_TYPES,
    SHARED_NUMBER_TYPES,
    Slot,
    SlotPath,
    walk_slots,
)
from treadle._data.sampling.samplers import copy_mutable

_MAX_LISTED_ITEMS = 2**17
"""The longest sampled list or dict of which it is still noted which objects it holds."""
_MAX_QUICK_BYTES = 2**20

_MUTABLE_TYPES = (list, dict, set, deque, np.ndarray, Tensor)
_MISSING = object()
_VERSION_OF = operator.attrgetter("_version")


@dataclass(slots=True)
class SlotRecord:
    """What a slot held when a snapshot was taken."""

    slot: Slot
    signature: str
    """The same for equal values, in any process. For a value with parts it tells only the type and the keys."""
    is_sampled: bool = False
    """Whether the value was too large to read whole, so that the signature covers only a sample of it."""
    version: int | None = None
    """A tensor's count of its changes in place."""
    length: int | None = None
    identities: int | None = None
    """For a sampled list, a hash of which objects it holds."""
    budget: Budget | None = None
    """For a root: that of all its slots. It stays as at first, or the signatures of unchanged values would differ."""
    contents: object = None
    """A copy with which to undo a change in place, if one was asked for and the value is not too large."""

    def differs_from(self, other: "SlotRecord") -> bool:
        if self.signature != other.signature:
            return True
        return self.is_sampled and not self.has_same_objects(other)

    def has_same_objects(self, other: "SlotRecord") -> bool:
        """Return whether it is the very same value, with the same items and no counted change in place."""
        is_untouched = self.version == other.version and self.identities == other.identities
        return is_untouched and self.slot.value is other.slot.value


Snapshot = dict[SlotPath, SlotRecord]


def take(
    roots: Mapping[str, object],
    skip: Collection[SlotPath] = (),
    *,
    baseline: Snapshot | None = None,
    trusted: Snapshot | None = None,
    keep_contents: bool = False,
) -> Snapshot:
    """Return a record of every slot.

    Args:
        roots: The objects to start from, by name.
        skip: Paths to leave out, with all that is within them.
        baseline: The snapshot whose budgets are used, and against which opaque objects are told apart.
        trusted: A snapshot whose arrays and long lists are not read again, if they are still the same objects.
        keep_contents: Whether to keep copies, with which `revert` can undo changes in place.
    """
    snapshot = {}
    for root, group in itertools.groupby(walk_slots(roots, skip), key=lambda slot: slot.path[0]):
        slots = list(group)
        if baseline:
            budget = _budget_of(root, baseline)
        else:
            budget = budget_for(slot.value for slot in slots if not slot.has_parts)
        for slot in slots:
            trusted_record = trusted.get(slot.path) if trusted else None
            record = snapshot[slot.path] = _record_slot(slot, budget, baseline, trusted_record)
            if keep_contents:
                # A sampler must be put back exactly, however much it holds and shuffles.
                is_in_depth = root == SAMPLER_ROOT and not slot.has_parts and isinstance(slot.value, _MUTABLE_TYPES)
                record.contents = copy_mutable(slot.value) if is_in_depth else _copy_of_contents(record)
        snapshot[(root,)].budget = budget
    return snapshot


def _budget_of(root: str, snapshot: Snapshot) -> Budget:
    budget = snapshot[(root,)].budget
    assert budget is not None
    return budget


def _record_slot(slot: Slot, budget: Budget, baseline: Snapshot | None, trusted: SlotRecord | None) -> SlotRecord:
    value = slot.value
    if type(value) in SCALAR_TYPES and trusted and trusted.slot.value is value:
        return SlotRecord(slot, trusted.signature)
    if slot.has_parts:
        return SlotRecord(slot, outline_signature(value))
    version = _version(value)
    length = len(value) if isinstance(value, CONTAINER_TYPES) else None
    is_same = trusted and trusted.slot.value is value and trusted.version == version and trusted.length == length
    if trusted and is_same and not trusted.slot.has_parts and not _is_short_list(value):
        return SlotRecord(slot, trusted.signature, trusted.is_sampled, version, length, trusted.identities)

    signature = signature_of(value, budget)
    if signature is None:  # nothing can be seen of it but whether it is still the first object
        first = baseline.get(slot.path) if baseline else None
        is_other = first is not None and first.slot.value is not value
        signature = type(value).__qualname__ + (", another one" if is_other else ""), False
    record = SlotRecord(slot, *signature, version, length)
    max_listed = _MAX_LISTED_ITEMS * budget.num_sampled_items // MAX_SAMPLED_ITEMS
    if record.is_sampled and isinstance(value, (list, dict)) and len(value) <= max_listed:
        record.identities = hash(tuple(map(id, value.values() if isinstance(value, dict) else value)))
    return record


def differences(before: Snapshot, after: Snapshot, skip: Collection[SlotPath] = ()) -> list[SlotPath]:
    """Return the outermost paths at which a value was changed, added, removed, or replaced by an unlike object."""
    changed: dict[SlotPath, None] = {}
    for path in after | before:
        if path in before and path in after and not after[path].differs_from(before[path]):
            continue
        if is_within(path, skip):
            continue
        for depth in range(2, len(path) + 1):
            old = before.get(path[:depth])
            new = after.get(path[:depth])
            is_replaced = old is None or new is None or old.slot.value is not new.slot.value or new.differs_from(old)
            if is_replaced or depth == len(path):
                changed[path[:depth]] = None
                break
    return list(changed)


def is_within(path: SlotPath, outer: Collection[SlotPath]) -> bool:
    """Return whether `path` is one of the `outer` paths, or leads through one."""
    return bool(outer) and any(path[:depth] in outer for depth in range(1, len(path) + 1))


def revert(paths: Collection[SlotPath], before: Snapshot, after: Snapshot) -> None:
    """Put back what `before` holds at and under the paths, as far as it has kept the contents."""
    paths = set(paths)
    if not paths:
        return
    for path in paths:
        if path not in before:
            after[path].slot.remove()
    for path, record in before.items():
        if not is_within(path, paths):
            continue
        if record.contents is not None and (path not in after or after[path].differs_from(record)):
            is_in_depth = path[0] == SAMPLER_ROOT and not record.slot.has_parts
            copy_into(record.slot.value, copy_mutable(record.contents) if is_in_depth else record.contents)
        with suppress(AttributeError, TypeError):  # a part of a method, which cannot have changed
            record.slot.put(record.slot.value)


def copy_into(target: Any, contents: Any) -> bool:
    """Give a value other contents in place, since others may hold it too. Return whether that could be done."""
    if isinstance(target, (Tensor, np.ndarray)) and isinstance(contents, (Tensor, np.ndarray)):
        if (target.shape, target.dtype) != (contents.shape, contents.dtype):
            return False
        with torch.no_grad():
            target[...] = contents  # type: ignore[assignment]
    elif isinstance(target, (list, deque)) and isinstance(contents, (list, deque)):
        target.clear()
        target.extend(contents)
    elif isinstance(target, (dict, set)) and isinstance(contents, (dict, set)):
        target.clear()
        target.update(contents)
    else:
        return False
    return True


class QuickCheck:
    """Tells in microseconds whether a slot now holds another object, or a tensor or short list was changed in place."""

    def __init__(self, records: Iterable[SlotRecord], *, with_contents: bool) -> None:
        slots = [record.slot for record in records]
        items = [slot for slot in slots if slot.is_item and not isinstance(slot.holder, tuple)]
        self._holders = [slot.holder for slot in items]
        self._keys = [slot.key for slot in items]
        self._values = [slot.value for slot in items]
        self._attributes = [
            slot for slot in slots if not slot.is_item and not isinstance(slot.holder, SHARED_NUMBER_TYPES)
        ]
        self._sized = [slot.value for slot in slots if isinstance(slot.value, (list, dict, set, deque))]
        objects = [slot.value for slot in slots if slot.has_parts and not isinstance(slot.value, FunctionType)]
        self._sized += [vars(value) for value in objects if type(value).__dictoffset__]
        self._tensors = [slot.value for slot in slots if _version(slot.value) is not None]
        self._counts = self._current_counts()
        self._lists = [slot.value for slot in slots if not slot.has_parts and _is_short_list(slot.value)]
        self._list_copies = [value.copy() for value in self._lists]
        self._copies = _copies_to_compare([slot.value for slot in slots if not slot.has_parts] if with_contents else [])

    def passes(self) -> bool:
        """Return whether nothing was seen to have changed."""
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
        """Return the ids of the smaller arrays and lists that were changed in place. It is slower than `passes`."""
        return {id(value) for value, copied in self._copies if not _still_equals(value, copied)}

    def _current_counts(self) -> list[int]:
        """Return the containers' lengths and the tensors' versions."""
        return [*map(len, self._sized), *map(_VERSION_OF, self._tensors)]


class FullCheck:
    """Tells that nothing in a snapshot has changed, without the walk, which is slow where there are many objects."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._quick = QuickCheck(snapshot.values(), with_contents=False)
        self._rest = [record for record in snapshot.values() if not _is_checked_quickly(record.slot)]

    def passes(self, baseline: Snapshot) -> bool:
        if not self._quick.passes():
            return False
        for record in self._rest:
            slot = replace(record.slot, value=record.slot.get())
            if _record_slot(slot, _budget_of(slot.path[0], self._snapshot), baseline, None).differs_from(record):
                return False
        return True


def _is_checked_quickly(slot: Slot) -> bool:
    is_simple = slot.has_parts or type(slot.value) in SCALAR_TYPES or _is_short_list(slot.value)
    return is_simple and not isinstance(slot.holder, SHARED_NUMBER_TYPES)


def _is_short_list(value: object) -> bool:
    return type(value) is list and len(value) <= MAX_WALKED_ITEMS


def _still_equals(value: object, copied: object) -> bool:
    try:
        return bool((value.tobytes() if type(value) is np.ndarray else value) == copied)
    except (ValueError, RuntimeError):  # an item is now another array, which `==` cannot judge
        return False


def _copies_to_compare(values: list[Any]) -> list[tuple[Any, Any]]:
    """Return the smallest of the arrays and containers, each with a copy."""

    def num_bytes(value: Any) -> int:
        return value.nbytes if type(value) is np.ndarray else 8 * len(value)

    candidates = [value for value in values if type(value) in (np.ndarray, list, dict, set)]
    copies = []
    total_bytes = 0
    for value in sorted(candidates, key=num_bytes):
        total_bytes += num_bytes(value)
        if total_bytes > _MAX_QUICK_BYTES:
            break
        copies.append((value, value.tobytes() if type(value) is np.ndarray else value.copy()))
    return copies


def _version(value: object) -> int | None:
    """Return a tensor's count of its changes in place, or None for a value that has none."""
    return value._version if isinstance(value, Tensor) and not value.is_inference() else None


def _copy_of_contents(record: SlotRecord) -> object:
    """Return a shallow copy of an array or a container, or None if it is anything else or is too large."""
    value = record.slot.value
    if isinstance(value, Tensor) and value.layout == torch.strided and value.nbytes <= MAX_TENSOR_BYTES:
        return value.detach().clone()
    if type(value) is np.ndarray and value.flags.writeable and value.nbytes <= MAX_TENSOR_BYTES:
        return value.copy()
    if record.is_sampled and (record.length or 0) > _MAX_LISTED_ITEMS:
        return None
    if isinstance(value, list):
        return list.copy(value)  # a subclass's own `__iter__` may be a stream's
    if isinstance(value, deque):
        return list(value)
    if isinstance(value, dict):
        return dict(value)
    return set(value) if isinstance(value, set) else None
