"""Saving and restoring what a run changes outside of the weights: flags, attributes, non-persistent buffers, globals.

Each variable is compared with the value that the script gave it. Only those that differ are saved, so a setting that
the run never touches keeps its live value at a resume.
"""

import ast
import copy
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from types import FunctionType
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor, nn

from treadle import _nest
from treadle._engine.changes.scopes import SCALARS, Scope, ScopeSearch, is_plain_object
from treadle._engine.changes.setters import ABSENT
from treadle._engine.changes.user_code import name_uses_in
from treadle._engine.changes.values import (
    KeyPath,
    bytes_in,
    copy_item,
    description_of,
    detached_copy,
    fingerprint_of,
    overwrite_in_place,
    tensors_in,
    untouched_items,
)

VariableKey = tuple[str, Any]
"""A scope's path, and a variable's name in it."""

Change = TypedDict(
    "Change",
    {
        # A variable that holds data:
        "value": Any,
        "in place": bool,  # the run changed the script's object, and did not assign another
        "on device": bool,  # its tensors were not on the CPU
        "untouched": list[KeyPath],  # the items of a dict that the run left alone, which keep the script's values
        # A variable that holds an object:
        "member": str,  # the name of an `Enum`'s member
        "count": str,  # the `repr` of an `itertools.count`
        "is another": bool,  # a plain object was replaced by another of its class
        # Any variable:
        "set at start": bool,  # a callback's `on_start` set it
        "as scripted": bool,  # it has changed on rank 0, but not on this rank
    },
    total=False,
)
"""How a checkpoint stores one changed variable. One with neither data nor an object was deleted."""

Changes = dict[VariableKey, Change]
VariableFilter = Callable[[VariableKey, Scope, Any], bool]
"""Chooses variables by their key, scope and value."""

_MAX_COPIED_BYTES = 64 * 2**20  # a frozen teacher must not be held twice


class _Opaque(NamedTuple):
    """The fingerprint of a value that no checkpoint can hold, such as a function."""

    description: str


@dataclass(frozen=True)
class _Original:
    """A variable as the script set it."""

    value: Any
    """The script's own object, which the run may have changed in place since."""
    fingerprint: Any
    backup: Any
    """A copy of the value, or `ABSENT` if it was too large."""


class _Snapshot(NamedTuple):
    """All variables at one moment. The values are the live ones."""

    scopes: dict[str, Scope]
    values: dict[VariableKey, Any]
    fingerprints: dict[VariableKey, object]


class VariableTracker:
    """Tracks the user's variables through one or more calls of `fit`.

    Args:
        search: finds the variables anew at each call.
        device: where restored tensors go, if they were not on the CPU.
    """

    def __init__(self, search: Callable[[], ScopeSearch], device: torch.device) -> None:
        self._search = search
        self.device = device
        self._is_fitting = False
        self._originals: dict[VariableKey, _Original] = {}
        self._script_scopes: set[str] = set()
        """Any other scope is within an object that the run has brought in, which has nothing to go back to."""
        self._fingerprints_after_fit: dict[VariableKey, object] | None = None
        """Those when the last `fit` returned, or when the running one started. None before the first."""
        self._scopes_after_fit: set[str] = set()
        self._edited_by_script: set[VariableKey] = set()
        """What the script has set since the last `fit`."""
        self._set_by_on_start: set[VariableKey] = set()
        """`on_start` may set these again at a resume, so they are saved even when they are as they began."""

    def start_fit(self) -> None:
        """Note the script's values: all at the first call, and later those that it has edited since `end_fit`."""
        scopes, values, fingerprints = self._snapshot()
        scopes_from_run = self._scopes_after_fit - self._script_scopes
        self._script_scopes = set(scopes) - scopes_from_run
        if self._fingerprints_after_fit is None:
            keys = set(fingerprints)
        else:
            self._edited_by_script = set(_differing_keys(self._fingerprints_after_fit, fingerprints))
            keys = self._edited_by_script
        for deleted_key in keys - fingerprints.keys():
            self._originals.pop(deleted_key, None)
        bytes_available = _MAX_COPIED_BYTES
        for key, fingerprint in fingerprints.items():
            if key not in keys:
                continue
            value = values[key]
            if type(value) in SCALARS or isinstance(fingerprint, _Opaque):
                backup = value
            elif (num_bytes := bytes_in(value)) <= bytes_available:
                backup = detached_copy(value)
                bytes_available -= num_bytes
            else:
                backup = ABSENT
            self._originals[key] = _Original(value, fingerprint, backup)
        self._fingerprints_after_fit = fingerprints
        self._is_fitting = True

    def end_fit(self) -> None:
        """Note the variables as they are, to recognize what the script edits before the next `fit`."""
        snapshot = self._snapshot()
        self._fingerprints_after_fit = snapshot.fingerprints
        self._scopes_after_fit = set(snapshot.scopes)
        self._is_fitting = False

    def note_first_start(self) -> None:
        """Note what the callbacks' `on_start` has just set, at step 0."""
        self._set_by_on_start = set(self.changes())

    def changes(self, only: VariableFilter | None = None) -> Changes:
        """Return the variables that the run has changed. The values are the live ones, not copies."""
        snapshot = self._snapshot()
        keys = {*self._changed_keys(snapshot), *self._set_by_on_start, *self._replaced_objects(snapshot)}
        keys -= self._lazy_init_flags(snapshot, keys)
        changes: Changes = {}
        for key in sorted(keys, key=repr):
            path, _ = key
            scope = snapshot.scopes.get(path)
            value = snapshot.values.get(key, ABSENT)
            if scope is None or (only and not only(key, scope, value)):
                continue
            if isinstance(snapshot.fingerprints.get(key), _Opaque):
                change = self._change_of_object(key, value)
            else:
                change = self._change_of_data(key, scope, value)
            if change is None:
                continue
            if key in self._set_by_on_start:
                change["set at start"] = True
            changes[key] = change
        return changes

    def swapped_objects(self) -> list[str]:
        """Describe the changes that no checkpoint can hold: another function or class of object, or a new network."""
        snapshot = self._snapshot()
        swapped = []
        for key, fingerprint in snapshot.fingerprints.items():
            value = snapshot.values[key]
            if not isinstance(fingerprint, _Opaque) or isinstance(value, Tensor):
                continue
            if self._was_empty(key):  # most are made on first use, and hold nothing that training has learned
                is_lost = isinstance(value, nn.Module) or is_plain_object(value) or "tensors" in fingerprint.description
            else:
                is_lost = fingerprint != self._originals[key].fingerprint and not self._change_of_object(key, value)
            if is_lost:
                path, name = key
                swapped.append(f"{path}.{name} became {fingerprint.description}")
        return sorted(swapped)

    def resume(self, changes: Changes, *, edits_are_newer: bool, undo: bool) -> None:
        """Restore a checkpoint's variables.

        Args:
            changes: the checkpoint's.
            edits_are_newer: leave alone what the script has set since the last `fit`.
            undo: set the variables that the checkpoint does not name back to the script's values.
        """
        self._set_by_on_start = {key for key, change in changes.items() if change.get("set at start")}
        protected = self._edited_by_script if edits_are_newer else set()
        self._apply(changes, lambda key, *_: key not in protected, undo=undo)

    def load(self, changes: Changes, *, only_tensors: bool) -> None:
        """Restore the variables that were kept with some weights. A scalar that the script has set since stays."""
        has_fitted = self._fingerprints_after_fit is not None
        if not changes and not has_fitted:
            return
        before = self._snapshot()
        edited_by_script: set[VariableKey] = set()
        if self._fingerprints_after_fit is not None and not self._is_fitting:
            edited_by_script = set(_differing_keys(self._fingerprints_after_fit, before.fingerprints))

        def should_load(key: VariableKey, scope: Scope, value: Any) -> bool:
            if not belongs_to_weights(key, scope, value) or (only_tensors and not isinstance(value, Tensor)):
                return False
            if key in changes:
                return key not in edited_by_script or type(before.values.get(key)) not in SCALARS
            return key not in edited_by_script and not getattr(value, "requires_grad", False)

        self._apply(changes, should_load, undo=has_fitted)
        if self._fingerprints_after_fit is not None:  # what was loaded is no edit by the script
            after = self._snapshot()
            for key in _differing_keys(before.fingerprints, after.fingerprints):
                self._fingerprints_after_fit[key] = after.fingerprints.get(key)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Undo all changes of the variables when the context ends, as a trial run needs."""
        trial = VariableTracker(self._search, self.device)
        trial.start_fit()
        try:
            yield
        finally:
            trial._apply({}, lambda *_: True, undo=True)

    def _snapshot(self) -> _Snapshot:
        search = self._search()
        values = {(path, name): value for path, scope in search.scopes.items() for name, value in scope.values.items()}
        fingerprints = {
            key: fingerprint_of(value) if search.is_data(value) else _Opaque(description_of(value))
            for key, value in values.items()
        }
        return _Snapshot(search.scopes, values, fingerprints)

    def _changed_keys(self, snapshot: _Snapshot) -> list[VariableKey]:
        """Return the variables whose fingerprint is not the script's, including new and deleted ones."""
        original_fingerprints = {key: original.fingerprint for key, original in self._originals.items()}
        return _differing_keys(original_fingerprints, snapshot.fingerprints)

    def _replaced_objects(self, snapshot: _Snapshot) -> list[VariableKey]:
        """Return the variables that hold another plain object than the script's, such as another set of options."""
        replaced = []
        for key, original in self._originals.items():
            value = snapshot.values.get(key, original.value)
            if isinstance(original.fingerprint, _Opaque) and value is not original.value and is_plain_object(value):
                replaced.append(key)
        return replaced

    def _lazy_init_flags(self, snapshot: _Snapshot, changed_keys: Collection[VariableKey]) -> set[VariableKey]:
        """Return the flags and sizes that say that an object was made on first use.

        The object is not saved, so they must not be either, or a resumed run would never make it.
        """
        lazy_keys = [
            key for key in changed_keys if isinstance(snapshot.fingerprints.get(key), _Opaque) and self._was_empty(key)
        ]
        flags = set()
        for path in {path for path, _ in lazy_keys}:
            scope = snapshot.scopes[path]
            flags |= {(path, name) for name in _flag_names(scope)}
        return flags

    def _was_empty(self, key: VariableKey) -> bool:
        """Return whether the script left the variable unset, None, 0 or an empty container."""
        value = self._originals[key].backup if key in self._originals else None
        return value is None or (type(value) in (list, dict, tuple, int) and not value)

    def _change_of_data(self, key: VariableKey, scope: Scope, value: object) -> Change:
        if value is ABSENT:
            return {}
        if type(value) in SCALARS:
            return {"value": value}
        original = self._originals.get(key)
        is_same_object = value is original.value if original else isinstance(value, nn.Parameter)
        return {
            "value": value,
            "in place": is_same_object and not scope.holds_copies,
            "on device": any(not tensor.is_cpu for tensor in tensors_in(value)),
            "untouched": untouched_items(original.backup, value) if original and not scope.holds_copies else [],
        }

    def _change_of_object(self, key: VariableKey, value: object) -> Change | None:
        """Return None, except for the few kinds of object that can be made again from the script's own."""
        original = self._originals.get(key)
        if original is None or type(value) is not type(original.value):
            return None
        if isinstance(value, Enum):
            return {"member": value.name}
        if isinstance(value, itertools.count):
            return {"count": repr(value)}
        if is_plain_object(value) and value is not original.value:
            return {"is another": True}
        return None

    def _apply(self, changes: Changes, is_wanted: VariableFilter, *, undo: bool) -> None:
        """Put saved values in place. With `undo`, what they do not name goes back to the script's value."""
        if not changes and not undo:
            return
        snapshot = self._snapshot()
        if undo:
            # The objects first, since the variables within a replaced one are another object's.
            snapshot = self._put_back_objects(snapshot, is_wanted)
            self._undo_other_changes(snapshot, changes, is_wanted)
        outer_objects_first = sorted(changes, key=lambda key: len(key[0]))
        for key in outer_objects_first:
            path, name = key
            change = changes[key]
            scope = snapshot.scopes.get(path)
            live = snapshot.values.get(key, ABSENT)
            if scope is None or not is_wanted(key, scope, change.get("value", ABSENT)):
                continue
            if "value" in change:
                self._restore_data(key, scope, live, change)
            elif "member" in change and isinstance(live, Enum):
                scope.assign(name, type(live)[change["member"]])
            elif "count" in change:
                scope.assign(name, _counter_from_repr(change["count"]))
            elif "is another" in change:
                if key in self._originals and live is self._originals[key].value:
                    scope.assign(name, copy.copy(live))
                    snapshot = self._snapshot()
            elif live is not ABSENT and not isinstance(snapshot.fingerprints[key], _Opaque):  # the run deleted it
                scope.assign(name, ABSENT)

    def _put_back_objects(self, snapshot: _Snapshot, is_wanted: VariableFilter) -> _Snapshot:
        """Put back the script's objects where the run has replaced them. Return the snapshot after that."""
        for key in self._replaced_objects(snapshot):
            path, name = key
            scope = snapshot.scopes[path]
            if is_wanted(key, scope, snapshot.values[key]):
                scope.assign(name, self._originals[key].value)
                snapshot = self._snapshot()
        return snapshot

    def _undo_other_changes(self, snapshot: _Snapshot, changes: Changes, is_wanted: VariableFilter) -> None:
        """Set the changed variables that `changes` does not name back to the script's values."""
        for key in self._changed_keys(snapshot):
            path, _ = key
            if key in changes or path not in self._script_scopes:
                continue
            scope = snapshot.scopes.get(path)
            if scope and is_wanted(key, scope, snapshot.values.get(key)):
                self._restore_original(key, scope)

    def _restore_data(self, key: VariableKey, scope: Scope, live: object, change: Change) -> None:
        _, name = key
        value = change["value"]
        if change.get("on device"):
            value = _nest.to_device(value, self.device)
        value = detached_copy(value)
        if original := self._originals.get(key):
            for item_path in change.get("untouched", ()):
                copy_item(value, original.backup, item_path)
            live = original.value
        if change.get("in place") and overwrite_in_place(live, value):
            value = live
        scope.assign(name, value)

    def _restore_original(self, key: VariableKey, scope: Scope) -> None:
        _, name = key
        original = self._originals.get(key)
        if original is None:
            scope.assign(name, ABSENT)
        elif isinstance(original.value, itertools.count):
            scope.assign(name, _counter_from_repr(original.fingerprint.description))
        elif isinstance(original.fingerprint, _Opaque):
            scope.assign(name, original.value)
        elif original.backup is not ABSENT:
            value = detached_copy(original.backup)
            if not scope.holds_copies and overwrite_in_place(original.value, value):
                value = original.value
            scope.assign(name, value)


def belongs_to_weights(key: VariableKey, scope: Scope, value: object) -> bool:
    """Return whether a variable is kept with the weights: a tensor, a module's attribute or a scalar of the objective.

    The script's logs, options and callbacks are not.
    """
    if scope.holds_flags or scope.belongs_to_callback:
        return False
    path, _ = key
    is_objective_scalar = path == "objective" and callable(scope.owner) and type(value) in SCALARS
    return isinstance(scope.owner, nn.Module) or isinstance(value, Tensor) or is_objective_scalar


def _flag_names(scope: Scope) -> list[object]:
    """Return the variables that the owner's code tests and overwrites, as in `if not self.is_ready`.

    A dict has no code, so its booleans count.
    """
    class_members = [member for cls in type(scope.owner).__mro__ for member in vars(cls).values()]
    uses = name_uses_in(member for member in [scope.owner, *class_members] if isinstance(member, FunctionType))
    candidates = (uses.tested & uses.overwritten) - uses.accumulated
    names = []
    for name, value in scope.values.items():
        is_flag_in_dict = isinstance(scope.owner, dict) and type(value) is bool
        if is_flag_in_dict or (name in candidates and not tensors_in(value)):
            names.append(name)
    return names


def _counter_from_repr(text: str) -> Iterator[Any]:
    """Rebuild an `itertools.count` from its `repr`, which is the only way to read one without advancing it."""
    arguments = text.removeprefix("count(").removesuffix(")")
    return itertools.count(*ast.literal_eval(f"[{arguments}]"))


def _differing_keys(before: Mapping[VariableKey, object], after: Mapping[VariableKey, object]) -> list[VariableKey]:
    return [key for key in {**before, **after} if before.get(key) != after.get(key)]
