"""Saving and restoring what a run changes outside of the weights: flags, attributes, non-persistent buffers, globals.

Each variable is compared with the value that the script gave it. Only those that differ are saved, so a setting that
the run never touches keeps its live value at a resume.
"""

import itertools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from enum import Enum
from types import FunctionType

import torch
from torch import Tensor, nn

from treadle._engine.changes.scopes import SCALARS, Scope, ScopeSearch, is_plain_object
from treadle._engine.changes.setters import ABSENT
from treadle._engine.changes.user_code import name_uses_in
from treadle._engine.changes.values import (
    bytes_in,
    detached_copy,
    tensors_in,
    untouched_items,
)
from treadle._engine.changes.variable_records import (
    Change,
    Changes,
    Opaque,
    Original,
    VariableKey,
    VariableSnapshot,
    changed_keys,
    differing_keys,
    replaced_objects,
    take_snapshot,
)
from treadle._engine.changes.variable_restorer import VariableFilter, VariableRestorer

_MAX_COPIED_BYTES = 64 * 2**20  # a frozen teacher must not be held twice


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
        self._originals: dict[VariableKey, Original] = {}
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
            self._edited_by_script = set(differing_keys(self._fingerprints_after_fit, fingerprints))
            keys = self._edited_by_script
        for deleted_key in keys - fingerprints.keys():
            self._originals.pop(deleted_key, None)
        bytes_available = _MAX_COPIED_BYTES
        for key, fingerprint in fingerprints.items():
            if key not in keys:
                continue
            value = values[key]
            if type(value) in SCALARS or isinstance(fingerprint, Opaque):
                backup = value
            elif (num_bytes := bytes_in(value)) <= bytes_available:
                backup = detached_copy(value)
                bytes_available -= num_bytes
            else:
                backup = ABSENT
            self._originals[key] = Original(value, fingerprint, backup)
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
        keys = {
            *changed_keys(self._originals, snapshot),
            *self._set_by_on_start,
            *replaced_objects(self._originals, snapshot),
        }
        keys -= self._lazy_init_flags(snapshot, keys)
        changes: Changes = {}
        for key in sorted(keys, key=repr):
            path, _ = key
            scope = snapshot.scopes.get(path)
            value = snapshot.values.get(key, ABSENT)
            if scope is None or (only and not only(key, scope, value)):
                continue
            if isinstance(snapshot.fingerprints.get(key), Opaque):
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
            if not isinstance(fingerprint, Opaque) or isinstance(value, Tensor):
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
            edited_by_script = set(differing_keys(self._fingerprints_after_fit, before.fingerprints))

        def should_load(key: VariableKey, scope: Scope, value: object) -> bool:
            if not belongs_to_weights(key, scope, value) or (only_tensors and not isinstance(value, Tensor)):
                return False
            if key in changes:
                return key not in edited_by_script or type(before.values.get(key)) not in SCALARS
            return key not in edited_by_script and not getattr(value, "requires_grad", False)

        self._apply(changes, should_load, undo=has_fitted)
        if self._fingerprints_after_fit is not None:  # what was loaded is no edit by the script
            after = self._snapshot()
            for key in differing_keys(before.fingerprints, after.fingerprints):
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

    def _snapshot(self) -> VariableSnapshot:
        return take_snapshot(self._search())

    def _lazy_init_flags(self, snapshot: VariableSnapshot, keys: Collection[VariableKey]) -> set[VariableKey]:
        """Return the flags and sizes that say that an object was made on first use.

        The object is not saved, so they must not be either, or a resumed run would never make it.
        """
        lazy_keys = [key for key in keys if isinstance(snapshot.fingerprints.get(key), Opaque) and self._was_empty(key)]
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
        restorer = VariableRestorer(self._search, self._originals, self._script_scopes, self.device)
        restorer.apply(changes, is_wanted, undo=undo)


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
