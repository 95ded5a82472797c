"""Changes to the data as a checkpoint holds them: values where they can be saved, and signatures where they cannot.

`ignored` is always the set of paths that loading changes, which are no state.
"""

import copy
from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np
from torch import Tensor

from treadle import _codec
from treadle._data.changes import snapshot
from treadle._data.changes.slots import SlotPath
from treadle._data.changes.snapshot import Snapshot, differences, is_within
from treadle.errors import SettingError

_LONG_LIST = 64

SavedValue = TypedDict("SavedValue", {"value": Any, "is list": bool, "in place": bool})
"""A changed value. "is list" marks a long list that is held as an array, and "in place" one that was not replaced."""

Signatures = dict[SlotPath, str]
"""The signatures of a value and of all that is within it."""


class DataChanges(TypedDict, total=False):
    """What a run has changed, as a checkpoint holds it. Each list is sorted by path, and is left out if it is empty."""

    values: list[tuple[SlotPath, SavedValue]]
    descriptions: list[tuple[SlotPath, Signatures]]
    """The changes that cannot be saved. The user's code must make them again."""
    removed: list[SlotPath]


def changes_between(
    baseline: Snapshot, current: Snapshot, ignored: set[SlotPath], unrestored: Mapping[SlotPath, Signatures]
) -> DataChanges:
    """Return how `current` differs from `baseline`. The `unrestored` changes of an earlier checkpoint carry over."""
    values = {}
    descriptions = dict(unrestored)
    removed = []
    for path in differences(baseline, current, ignored):
        if path in unrestored:
            continue
        if path not in current:
            removed.append(path)
        elif saved := _saved_value(path, baseline, current):
            values[path] = saved
        else:
            descriptions[path] = signatures_within(path, current, ignored)
    # Sorted, since the order in which attributes were added differs after a resume.
    changes: DataChanges = {}
    if values:
        changes["values"] = sorted(values.items())
    if descriptions:
        changes["descriptions"] = sorted(descriptions.items())
    if removed:
        changes["removed"] = sorted(removed)
    return changes


def signatures_within(path: SlotPath, records: Snapshot, ignored: set[SlotPath]) -> Signatures:
    """Return the signatures of the value at `path`, and of all that is within it."""
    inner_paths = [inner for inner in records if is_within(inner, [path]) and not is_within(inner, ignored)]
    return {inner: records[inner].signature for inner in sorted(inner_paths)}


def require_signatures(unrestored: Mapping[SlotPath, Signatures], current: Snapshot, ignored: set[SlotPath]) -> None:
    """Raise unless each change that could not be saved has been made again."""
    for path, signatures in unrestored.items():
        for inner, expected in signatures.items():
            actual = current[inner].signature if inner in current else "missing"
            if actual != expected and not is_within(inner, ignored):
                raise SettingError(
                    f"The run had changed {''.join(path)} to something that a checkpoint cannot hold, so it would "
                    f"go on with other data: {''.join(inner)} was {expected}, and is {actual}. Make that change "
                    "again in a callback's on_start, where trainer.step and trainer.epoch are the checkpoint's. "
                    "Changes to numbers, text, arrays, and lists or dicts of them are restored without that."
                )


def is_saved_as(path: SlotPath, saved: SavedValue, baseline: Snapshot, current: Snapshot) -> bool:
    """Return whether saving the value at `path` now would give `saved`."""
    return path in current and _codec.digest(_saved_value(path, baseline, current)) == _codec.digest(saved)


def restore_value(path: SlotPath, saved: SavedValue, current: Snapshot) -> bool:
    """Put a saved value in its slot, and return whether that slot, or the object that it belongs to, is still there."""
    value = saved["value"].tolist() if saved["is list"] else copy.deepcopy(saved["value"])
    if path in current:
        slot = current[path].slot
        if isinstance(value, Tensor) and isinstance(slot.value, Tensor):
            value = value.to(slot.value.device)
        if not (saved["in place"] and snapshot.copy_into(slot.value, value)):
            slot.put(value)
        return True
    parent = current.get(path[:-1])
    if parent and parent.slot.has_parts and path[-1].startswith(".") and path[-1][1:].isidentifier():
        object.__setattr__(parent.slot.value, path[-1][1:], value)
        return True
    return False


def _saved_value(path: SlotPath, baseline: Snapshot, current: Snapshot) -> SavedValue | None:
    """Return the value at `path` as a checkpoint holds it, or None if it cannot be saved."""
    value = current[path].slot.value
    is_in_place = path in baseline and baseline[path].slot.value is value
    is_long_list = type(value) is list and len(value) > _LONG_LIST
    packed = np.array(value) if is_long_list and set(map(type, value)) in ({int}, {float}) else value
    try:
        _codec.encode(packed)
    except SettingError:
        return None
    return {"value": packed, "is list": packed is not value, "in place": is_in_place}
