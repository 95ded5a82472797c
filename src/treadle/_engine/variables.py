"""What a run changes outside of the weights, as state: flags, attributes, non-persistent buffers, outer variables.

Each variable is compared with the value that the script gave it. Only those that differ are saved, so a setting that
the run never touches keeps its live value at a resume.
"""

import copy
import hashlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from treadle import _nest
from treadle._engine.scopes import ABSENT, SCALARS, Scope, Search

Key = tuple[str, Any]
"""A scope's path, and a variable's name in it."""
Changes = dict[Key, dict[str, Any]]
"""For each variable that differs: its `value`, unless it was deleted, and how to put that back."""

_ROOM_FOR_COPIES = 64 * 2**20  # bytes: a frozen teacher must not be held twice
_HASHED_WHOLE = 2**16
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Object(NamedTuple):
    """Stands for a value that no checkpoint can hold, such as a function."""

    description: str


@dataclass(frozen=True)
class _Original:
    value: Any
    fingerprint: Any
    content: Any
    """A copy, or `ABSENT` if it was too large."""


class Variables:
    def __init__(self, search: Callable[[], Search], device: torch.device) -> None:
        self._search = search
        self.device = device
        self._originals: dict[Key, _Original] = {}
        self._left: dict[Key, Any] | None = None
        """The fingerprints when the last `fit` returned."""
        self._is_fitting = False
        self._edited: set[Key] = set()
        """What the script has set since the last `fit`."""
        self._set_at_start: set[Key] = set()
        """What `on_start` has set. It may set it again at a resume, so it is saved even when it is as it began."""

    def start(self) -> None:
        """Take the script's values: all at the first call, and later those that it has edited since `leave`."""
        _, values, fingerprints = self._look()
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
            elif (size := _bytes_in(value)) <= room:
                content, room = _copy_of(value), room - size
            self._originals[key] = _Original(value, fingerprints[key], content)
        self._left, self._is_fitting = fingerprints, True

    def leave(self) -> None:
        self._left, self._is_fitting = self._look()[2], False

    def note_first_start(self) -> None:
        """After the callbacks' `on_start` at step 0."""
        self._set_at_start = set(self.changes())

    def changes(self, *, with_flags: bool = True) -> Changes:
        """The values are the live ones, not copies."""
        scopes, values, fingerprints = self._look()
        keys = sorted({*_differing(self._original_fingerprints(), fingerprints), *self._set_at_start}, key=repr)
        # Beside an object that was made on first use may stand a flag which says so. A resume must make it again.
        with_new_objects = {
            key[0] for key in keys if isinstance(fingerprints.get(key), _Object) and self._was_empty(key)
        }
        changes: Changes = {}
        for key in keys:
            scope, value, original = scopes.get(key[0]), values.get(key, ABSENT), self._originals.get(key)
            if scope is None or isinstance(fingerprints.get(key), _Object):
                continue
            if (scope.holds_flags and not with_flags) or (type(value) is bool and key[0] in with_new_objects):
                continue
            change = changes[key] = {} if value is ABSENT else {"value": value}
            if type(value) not in SCALARS and value is not ABSENT:
                change["in place"] = original is not None and value is original.value and not scope.holds_copies
                change["on device"] = any(not each.is_cpu for each in _tensors_in(value))
            if key in self._set_at_start:
                change["set at start"] = True
        return changes

    def swapped_objects(self) -> list[str]:
        """The variables in which the run has put another function or kind of object. No checkpoint can hold those."""
        _, _, fingerprints = self._look()
        return sorted(
            f"{path}.{name} became {fingerprint.description}"
            for (path, name), fingerprint in fingerprints.items()
            if isinstance(fingerprint, _Object) and not self._was_empty((path, name))
            if fingerprint != self._originals[path, name].fingerprint
        )

    def resume(self, changes: Changes, *, edits_are_newer: bool, undo: bool) -> None:
        """Go back to a checkpoint. With `edits_are_newer`, what the script has set since the last `fit` stays."""
        self._set_at_start = {key for key, change in changes.items() if change.get("set at start")}
        self._apply(changes, lambda key, *_: not (edits_are_newer and key in self._edited), undo=undo)

    def load(self, changes: Changes, *, only_tensors: bool) -> None:
        """Take the values that were kept with some weights. No flag changes, and none counts as an edit."""
        if not changes and self._left is None:
            return
        before = self._look()[2]
        edited = set() if self._is_fitting or self._left is None else set(_differing(self._left, before))

        def is_wanted(key: Key, scope: Scope, value: Any) -> bool:
            is_right_kind = not scope.holds_flags and (not only_tensors or isinstance(value, Tensor))
            return is_right_kind and (key in changes or key not in edited)

        self._apply(changes, is_wanted, undo=self._left is not None)
        if self._left is not None:
            after = self._look()[2]
            self._left |= {key: after.get(key) for key in _differing(before, after)}

    def _apply(self, changes: Changes, is_wanted: Callable[[Key, Scope, Any], bool], *, undo: bool) -> None:
        """Put saved values in place. With `undo`, what they do not name goes back to the script's value."""
        if not changes and not undo:
            return
        scopes, values, fingerprints = self._look()
        for key in _differing(self._original_fingerprints(), fingerprints) if undo else ():
            scope = scopes.get(key[0])
            if scope and key not in changes and is_wanted(key, scope, values.get(key)):
                self._undo(key, scope)
        for key, change in changes.items():
            scope, value = scopes.get(key[0]), change.get("value", ABSENT)
            if scope and is_wanted(key, scope, value) and (value is not ABSENT or key in values):
                value = _nest.to_device(value, self.device) if change.get("on device") else value
                live = self._originals[key].value if key in self._originals else values.get(key)
                _put(scope, key[1], live if change.get("in place") else None, _copy_of(value))

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Around a trial that must leave no trace."""
        trial = Variables(self._search, self.device)
        trial.start()
        try:
            yield
        finally:
            trial._apply({}, lambda *_: True, undo=True)

    def _undo(self, key: Key, scope: Scope) -> None:
        original = self._originals.get(key)
        if original is None:
            scope.assign(key[1], ABSENT)
        elif isinstance(original.fingerprint, _Object):
            scope.assign(key[1], original.value)
        elif original.content is not ABSENT:
            _put(scope, key[1], None if scope.holds_copies else original.value, _copy_of(original.content))

    def _was_empty(self, key: Key) -> bool:
        value = self._originals[key].content if key in self._originals else None
        return value is None or (type(value) in (list, dict, tuple) and not value)

    def _original_fingerprints(self) -> dict[Key, Any]:
        return {key: original.fingerprint for key, original in self._originals.items()}

    def _look(self) -> tuple[dict[str, Scope], dict[Key, Any], dict[Key, Any]]:
        """The scopes, and each variable's value and fingerprint."""
        search = self._search()
        values = {(path, name): value for path, scope in search.scopes.items() for name, value in scope.values.items()}
        fingerprints = {
            key: fingerprint_of(value) if search.is_data(value) else _described(value) for key, value in values.items()
        }
        return search.scopes, values, fingerprints


def fingerprint_of(value: Any) -> Any:
    """Equal for equal values, in any process. It costs one pass over a large tensor, on its own device."""
    if type(value) in SCALARS:
        return repr(value)
    if isinstance(value, Tensor):
        flat = value.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
        bits = flat.as_strided([len(flat)], [1]).view(_INTEGERS.get(value.element_size(), torch.int64))
        return str(value.dtype), tuple(value.shape), int(bits.sum(dtype=bits.dtype)), _hash_of_sample(bits)
    if isinstance(value, np.ndarray):
        words = np.ascontiguousarray(value).reshape(-1).view(f"u{min(value.itemsize, 8)}")
        return str(value.dtype), value.shape, int(words.sum()), _hash_of_sample(words)
    if isinstance(value, Mapping):
        return "dict", tuple((repr(key), fingerprint_of(item)) for key, item in value.items())
    if isinstance(value, (set, frozenset)):
        return "set", tuple(sorted(map(repr, value)))
    if isinstance(value, (list, tuple, deque)):
        return type(value).__name__, tuple(map(fingerprint_of, value))
    return repr(value)


def _hash_of_sample(bits: Tensor | np.ndarray) -> str:
    """A sum would miss a change of order."""
    sample = bits[:: 1 + len(bits) // _HASHED_WHOLE]
    return hashlib.sha1((sample.cpu().numpy() if isinstance(sample, Tensor) else sample).tobytes()).hexdigest()


def _described(value: Any) -> _Object:
    is_function = isinstance(value, (FunctionType, MethodType, type(len)))
    return _Object(f"the function {value.__qualname__}" if is_function else f"a {type(value).__name__}")


def _differing(before: Mapping[Key, Any], after: Mapping[Key, Any]) -> list[Key]:
    return [key for key in {**before, **after} if before.get(key) != after.get(key)]


def _leaves(value: Any) -> Collection[Any]:
    return _nest.leaves(list(value) if isinstance(value, deque) else value)


def _tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, Tensor)]


def _bytes_in(value: Any) -> int:
    return sum(leaf.nbytes for leaf in _leaves(value) if isinstance(leaf, (Tensor, np.ndarray)))


def _copy_of(value: Any) -> Any:
    if type(value) in SCALARS or value is ABSENT:
        return value
    return copy.deepcopy(value, {id(tensor): tensor.detach().clone() for tensor in _tensors_in(value)})


def _put(scope: Scope, name: Any, live: Any, value: Any) -> None:
    """Give a variable a value: within the object `live` where that is possible, since others may hold it too."""
    scope.assign(name, live if _filled(live, value) else value)


def _filled(live: Any, value: Any) -> bool:
    if isinstance(live, Tensor) and isinstance(value, Tensor) and live.is_leaf:
        if (live.shape, live.dtype) == (value.shape, value.dtype) and 0 not in live.stride():
            live.data.copy_(value)
        elif isinstance(live, nn.Parameter) or not live.requires_grad:
            live.data = value.to(live.device)
        else:
            return False
    elif type(live) is not type(value):
        return False
    elif isinstance(live, np.ndarray) and live.shape == value.shape and live.flags.writeable:
        live[...] = value
    elif isinstance(live, (dict, set)):
        live.clear()
        live.update(value)
    elif isinstance(live, (list, deque)):
        live.clear()
        live.extend(value)
    else:
        return False
    return True
