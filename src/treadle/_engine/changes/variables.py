"""What a run changes outside of the weights, as state: flags, attributes, non-persistent buffers, outer variables.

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
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treadle import _nest
from treadle._engine.changes.scopes import ABSENT, SCALARS, Scope, ScopeSearch, is_plain_object
from treadle._engine.changes.user_code import uses_in
from treadle._engine.changes.values import (
    bytes_in,
    copy_of,
    description_of,
    fingerprint_of,
    refill,
    take_items,
    tensors_in,
    untouched_items,
)

Key = tuple[str, Any]
"""A scope's path, and a variable's name in it."""
Changes = dict[Key, dict[str, Any]]
"""For each variable that differs: its `value`, unless it was deleted, and how to put that back."""
Filter = Callable[[Key, Scope, Any], bool]

_ROOM_FOR_COPIES = 64 * 2**20  # bytes: a frozen teacher must not be held twice


class _Object(NamedTuple):
    """Stands for a value that no checkpoint can hold, such as a function."""

    description: str


@dataclass(frozen=True)
class _Original:
    value: Any
    fingerprint: Any
    content: Any
    """A copy, or `ABSENT` if it was too large."""


class _Look(NamedTuple):
    scopes: dict[str, Scope]
    values: dict[Key, Any]
    fingerprints: dict[Key, Any]


class Variables:
    def __init__(self, search: Callable[[], ScopeSearch], device: torch.device) -> None:
        self._search = search
        self.device = device
        self._originals: dict[Key, _Original] = {}
        self._left: dict[Key, Any] | None = None
        """The fingerprints when the last `fit` returned."""
        self._scripted_scopes: set[str] = set()
        """Any other scope is within an object that the run has brought in, which has nothing to go back to."""
        self._left_scopes: set[str] = set()
        self._is_fitting = False
        self._edited: set[Key] = set()
        """What the script has set since the last `fit`."""
        self._set_at_start: set[Key] = set()
        """What `on_start` has set. It may set it again at a resume, so it is saved even when it is as it began."""

    def start(self) -> None:
        """Take the script's values: all at the first call, and later those that it has edited since `leave`."""
        scopes, values, fingerprints = self._look()
        self._scripted_scopes = set(scopes) - (self._left_scopes - self._scripted_scopes)
        if self._left is None:
            keys = set(fingerprints)
        else:
            keys = self._edited = set(_differing(self._left, fingerprints))
        room = _ROOM_FOR_COPIES
        for key in keys - fingerprints.keys():
            self._originals.pop(key, None)
        for key in (key for key in fingerprints if key in keys):
            value, content = values[key], ABSENT
            if type(value) in SCALARS or isinstance(fingerprints[key], _Object):
                content = value
            elif (size := bytes_in(value)) <= room:
                content = copy_of(value)
                room -= size
            self._originals[key] = _Original(value, fingerprints[key], content)
        self._left = fingerprints
        self._is_fitting = True

    def leave(self) -> None:
        scopes, _, self._left = self._look()
        self._left_scopes = set(scopes)
        self._is_fitting = False

    def note_first_start(self) -> None:
        """After the callbacks' `on_start` at step 0."""
        self._set_at_start = set(self.changes())

    def changes(self, only: Filter | None = None) -> Changes:
        """The values are the live ones, not copies."""
        scopes, values, fingerprints = look = self._look()
        keys = {*_differing(self._original_fingerprints(), fingerprints), *self._set_at_start, *self._replaced(look)}
        guards = self._guards_of_new_objects(look, keys)
        changes: Changes = {}
        for key in sorted(keys - guards, key=repr):
            scope, value = scopes.get(key[0]), values.get(key, ABSENT)
            if scope is None or (only and not only(key, scope, value)):
                continue
            is_object = isinstance(fingerprints.get(key), _Object)
            change = self._change_of_object(key, value) if is_object else self._change_of_data(key, scope, value)
            if change is not None:
                changes[key] = change | ({"set at start": True} if key in self._set_at_start else {})
        return changes

    def swapped_objects(self) -> list[str]:
        """Where the run has put another function or kind of object, or a new network. No checkpoint can hold those."""
        _, values, fingerprints = self._look()
        swapped = []
        for key, fingerprint in fingerprints.items():
            value = values[key]
            if not isinstance(fingerprint, _Object) or isinstance(value, Tensor):
                continue
            if self._was_empty(key):  # most are made on first use, and hold nothing that training has learned
                is_lost = isinstance(value, nn.Module) or is_plain_object(value) or "tensors" in fingerprint.description
            else:
                is_lost = fingerprint != self._originals[key].fingerprint and not self._change_of_object(key, value)
            if is_lost:
                swapped.append(f"{key[0]}.{key[1]} became {fingerprint.description}")
        return sorted(swapped)

    def resume(self, changes: Changes, *, edits_are_newer: bool, undo: bool) -> None:
        """Go back to a checkpoint. With `edits_are_newer`, what the script has set since the last `fit` stays."""
        self._set_at_start = {key for key, change in changes.items() if change.get("set at start")}
        self._apply(changes, lambda key, *_: not (edits_are_newer and key in self._edited), undo=undo)

    def load(self, changes: Changes, *, only_tensors: bool) -> None:
        """Take the values that were kept with some weights. A number that the script has set since the fit stays."""
        if not changes and self._left is None:
            return
        _, values, before = self._look()
        edited = set() if self._is_fitting or self._left is None else set(_differing(self._left, before))

        def is_wanted(key: Key, scope: Scope, value: Any) -> bool:
            if not belongs_to_weights(key, scope, value) or (only_tensors and not isinstance(value, Tensor)):
                return False
            if key in changes:
                return key not in edited or type(values.get(key)) not in SCALARS
            return key not in edited and not getattr(value, "requires_grad", False)

        self._apply(changes, is_wanted, undo=self._left is not None)
        if self._left is not None:  # what was loaded is no edit
            after = self._look().fingerprints
            self._left |= {key: after.get(key) for key in _differing(before, after)}

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Around a trial that must leave no trace."""
        trial = Variables(self._search, self.device)
        trial.start()
        try:
            yield
        finally:
            trial._apply({}, lambda *_: True, undo=True)

    def _change_of_data(self, key: Key, scope: Scope, value: Any) -> dict[str, Any]:
        if value is ABSENT:
            return {}
        if type(value) in SCALARS:
            return {"value": value}
        original = self._originals.get(key)
        is_in_place = value is original.value if original else isinstance(value, nn.Parameter)
        return {
            "value": value,
            "in place": is_in_place and not scope.holds_copies,
            "on device": any(not each.is_cpu for each in tensors_in(value)),
            "untouched": untouched_items(original.content, value) if original and not scope.holds_copies else [],
        }

    def _change_of_object(self, key: Key, value: Any) -> dict[str, Any] | None:
        """The few kinds of object that can be made again from the script's own."""
        if key not in self._originals or type(value) is not type(self._originals[key].value):
            return None
        if isinstance(value, Enum):
            return {"member": value.name}
        if isinstance(value, itertools.count):
            return {"count": repr(value)}
        return {"is another": True} if is_plain_object(value) and value is not self._originals[key].value else None

    def _replaced(self, look: _Look) -> list[Key]:
        """The variables that hold another object of the same kind, such as another set of options."""
        return [
            key
            for key, original in self._originals.items()
            if isinstance(original.fingerprint, _Object) and look.values.get(key, original.value) is not original.value
            if is_plain_object(look.values[key])
        ]

    def _guards_of_new_objects(self, look: _Look, keys: Collection[Key]) -> set[Key]:
        """Beside an object that was made on first use stands a flag or a size that says so, which is not saved."""
        paths = {key[0] for key in keys if isinstance(look.fingerprints.get(key), _Object) and self._was_empty(key)}
        guards = set()
        for path in paths:
            holder = look.scopes[path].holder
            members = [member for kind in type(holder).__mro__ for member in vars(kind).values()]
            uses = uses_in(each for each in [holder, *members] if isinstance(each, FunctionType))
            names = (uses.tested & uses.overwritten) - uses.accumulated
            for name, value in look.scopes[path].values.items():
                is_flag_in_dict = isinstance(holder, dict) and type(value) is bool
                if is_flag_in_dict or (name in names and not tensors_in(value)):
                    guards.add((path, name))
        return guards

    def _apply(self, changes: Changes, is_wanted: Filter, *, undo: bool) -> None:
        """Put saved values in place. With `undo`, what they do not name goes back to the script's value."""
        if not changes and not undo:
            return
        look = self._look()
        if undo:
            for key in self._replaced(look):  # first, since the variables within them are another object's
                if is_wanted(key, look.scopes[key[0]], look.values[key]):
                    look.scopes[key[0]].assign(key[1], self._originals[key].value)
                    look = self._look()
            for key in _differing(self._original_fingerprints(), look.fingerprints):
                scope = look.scopes.get(key[0]) if key[0] in self._scripted_scopes else None
                if scope and key not in changes and is_wanted(key, scope, look.values.get(key)):
                    self._undo(key, scope)
        for key, change in sorted(changes.items(), key=lambda item: len(item[0][0])):  # outer objects first
            scope, live = look.scopes.get(key[0]), look.values.get(key, ABSENT)
            if scope is None or not is_wanted(key, scope, change.get("value", ABSENT)):
                continue
            if "value" in change:
                self._restore_data(key, scope, live, change)
            elif "member" in change and isinstance(live, Enum):
                scope.assign(key[1], type(live)[change["member"]])
            elif "count" in change:
                scope.assign(key[1], _counter(change["count"]))
            elif "is another" in change:
                if key in self._originals and live is self._originals[key].value:
                    scope.assign(key[1], copy.copy(live))
                    look = self._look()
            elif live is not ABSENT and not isinstance(look.fingerprints[key], _Object):
                scope.assign(key[1], ABSENT)

    def _restore_data(self, key: Key, scope: Scope, live: Any, change: Mapping[str, Any]) -> None:
        original = self._originals.get(key)
        value = copy_of(_nest.to_device(change["value"], self.device) if change.get("on device") else change["value"])
        for path in change.get("untouched", ()):
            take_items(value, original and original.content, path)
        live = original.value if original else live
        scope.assign(key[1], live if change.get("in place") and refill(live, value) else value)

    def _undo(self, key: Key, scope: Scope) -> None:
        original = self._originals.get(key)
        if original is None:
            scope.assign(key[1], ABSENT)
        elif isinstance(original.value, itertools.count):
            scope.assign(key[1], _counter(original.fingerprint.description))
        elif isinstance(original.fingerprint, _Object):
            scope.assign(key[1], original.value)
        elif original.content is not ABSENT:
            value = copy_of(original.content)
            scope.assign(key[1], original.value if not scope.holds_copies and refill(original.value, value) else value)

    def _was_empty(self, key: Key) -> bool:
        value = self._originals[key].content if key in self._originals else None
        return value is None or (type(value) in (list, dict, tuple, int) and not value)

    def _original_fingerprints(self) -> dict[Key, Any]:
        return {key: original.fingerprint for key, original in self._originals.items()}

    def _look(self) -> _Look:
        search = self._search()
        values = {(path, name): value for path, scope in search.scopes.items() for name, value in scope.values.items()}
        fingerprints = {
            key: fingerprint_of(value) if search.is_data(value) else _Object(description_of(value))
            for key, value in values.items()
        }
        return _Look(search.scopes, values, fingerprints)


def belongs_to_weights(key: Key, scope: Scope, value: Any) -> bool:
    """Kept weights hold tensors and modules' attributes. The script's logs, options and callbacks are not theirs."""
    if scope.holds_flags or scope.is_of_callbacks:
        return False
    is_objectives_own = key[0] == "objective" and callable(scope.holder) and type(value) in SCALARS
    return isinstance(scope.holder, nn.Module) or isinstance(value, Tensor) or is_objectives_own


def _counter(text: str) -> Iterator[Any]:
    """From the `repr` of an `itertools.count`, which is the only way to read one without advancing it."""
    return itertools.count(*ast.literal_eval(f"[{text.removeprefix('count(').removesuffix(')')}]"))


def _differing(before: Mapping[Key, Any], after: Mapping[Key, Any]) -> list[Key]:
    return [key for key in {**before, **after} if before.get(key) != after.get(key)]
