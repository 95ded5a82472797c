"""Writing saved values into the user's variables, and setting variables back to the script's values."""

import ast
import copy
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from enum import Enum

import torch

from treadle import _nest
from treadle._engine.changes.scopes import Scope, ScopeSearch
from treadle._engine.changes.setters import ABSENT
from treadle._engine.changes.values import copy_item, detached_copy, overwrite_in_place
from treadle._engine.changes.variable_records import (
    Change,
    Changes,
    Opaque,
    Original,
    VariableKey,
    VariableSnapshot,
    changed_keys,
    replaced_objects,
    take_snapshot,
)

VariableFilter = Callable[[VariableKey, Scope, object], bool]
"""Chooses variables by their key, scope and value."""


class VariableRestorer:
    """Assigns variables, in place where the run had changed them in place.

    Args:
        search: finds the variables anew at each call.
        originals: the variables as the script set them.
        script_scopes: the paths of the scopes that have such values to go back to.
        device: where restored tensors go, if they were not on the CPU.
    """

    def __init__(
        self,
        search: Callable[[], ScopeSearch],
        originals: Mapping[VariableKey, Original],
        script_scopes: Collection[str],
        device: torch.device,
    ) -> None:
        self._search = search
        self._originals = originals
        self._script_scopes = script_scopes
        self._device = device

    def apply(self, changes: Changes, is_wanted: VariableFilter, *, undo: bool) -> None:
        """Put saved values in place. With `undo`, what they do not name goes back to the script's value."""
        if not changes and not undo:
            return
        snapshot = take_snapshot(self._search())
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
                    snapshot = take_snapshot(self._search())
            elif live is not ABSENT and not isinstance(snapshot.fingerprints[key], Opaque):  # the run deleted it
                scope.assign(name, ABSENT)

    def _put_back_objects(self, snapshot: VariableSnapshot, is_wanted: VariableFilter) -> VariableSnapshot:
        """Put back the script's objects where the run has replaced them. Return the snapshot after that."""
        for key in replaced_objects(self._originals, snapshot):
            path, name = key
            scope = snapshot.scopes[path]
            if is_wanted(key, scope, snapshot.values[key]):
                scope.assign(name, self._originals[key].value)
                snapshot = take_snapshot(self._search())
        return snapshot

    def _undo_other_changes(self, snapshot: VariableSnapshot, changes: Changes, is_wanted: VariableFilter) -> None:
        """Set the changed variables that `changes` does not name back to the script's values."""
        for key in changed_keys(self._originals, snapshot):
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
            value = _nest.to_device(value, self._device)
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
        elif isinstance(original.fingerprint, Opaque):
            is_counter = isinstance(original.value, itertools.count)
            scope.assign(name, _counter_from_repr(original.fingerprint.description) if is_counter else original.value)
        elif original.backup is not ABSENT:
            value = detached_copy(original.backup)
            if not scope.holds_copies and overwrite_in_place(original.value, value):
                value = original.value
            scope.assign(name, value)


def _counter_from_repr(text: str) -> Iterator[float]:
    """Rebuild an `itertools.count` from its `repr`, which is the only way to read one without advancing it."""
    arguments = text.removeprefix("count(").removesuffix(")")
    return itertools.count(*ast.literal_eval(f"[{arguments}]"))
