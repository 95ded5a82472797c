"""The callbacks and schedules of a run: calling them, and saving their state without their having to list it."""

import copy
import inspect
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from treadle import _codec, _nest
from treadle.callbacks import Callback
from treadle.errors import SettingError
from treadle.schedules._schedule import Schedule

_HOOKS = ("on_start", "on_batch", "on_gradients", "on_step", "on_eval", "on_end", "on_exit")


class Hooks:
    def __init__(self, schedules: Sequence[Schedule], callbacks: Iterable[Any]) -> None:
        self.named: dict[str, Any] = {}
        counts: Counter[str] = Counter()
        for callback in [*schedules, *callbacks]:
            kind = "schedule" if any(callback is each for each in schedules) else _checked(callback)
            counts[kind] += 1
            self.named[kind if counts[kind] == 1 else f"{kind} {counts[kind]}"] = callback
        self._methods = {hook: [getattr(c, hook) for c in self.named.values() if _has(c, hook)] for hook in _HOOKS}
        self._keepers = {
            name: c if hasattr(c, "state_dict") else _Attributes(name, c) for name, c in self.named.items()
        }

    def call(self, hook: str, *arguments: Any) -> None:
        for method in self._methods[hook]:
            method(*arguments)

    def listens(self, hook: str) -> bool:
        return bool(self._methods[hook])

    def row_values(self, trainer: Any) -> dict[str, Any]:
        givers = [callback for callback in self.named.values() if _has(callback, "row_values")]
        return {name: value for callback in givers for name, value in callback.row_values(trainer).items()}

    def watched(self) -> list[str]:
        return [name for callback in self.named.values() if _has(callback, "watches") for name in callback.watches()]

    def describe(self) -> dict[str, Any]:
        """The settings of the schedules, and of the callbacks that declare any."""
        settings = {name: dict(c.settings()) for name, c in self.named.items() if _has(c, "settings")}
        schedules = [settings.pop(name) for name in list(settings) if name.startswith("schedule")]
        return {"schedule": schedules, "callbacks": settings}

    def state_dict(self) -> dict[str, Any]:
        """By name and class, so that a callback that was added or removed does not shift the others' state."""
        return {self._key(name): keeper.state_dict() for name, keeper in self._keepers.items()}

    def load_state_dict(self, states: Mapping[str, Any], *, skip: type | tuple[()] = ()) -> None:
        for name, keeper in self._keepers.items():
            if self._key(name) in states and not isinstance(self.named[name], skip):
                keeper.load_state_dict(states[self._key(name)])

    def _key(self, name: str) -> str:
        return f"{name} ({type(self.named[name]).__name__.lstrip('_')})" if name.startswith("schedule") else name


class _Attributes:
    """A callback's public attributes. One that the run never changes is a setting, and keeps its live value."""

    def __init__(self, name: str, callback: Any) -> None:
        self._name, self._callback = name, callback
        self._digests = self._current_digests()
        self._initial = copy.deepcopy(self._public())
        self._arrays = {key: _arrays_in(value) for key, value in self._public().items()}
        self._changed: set[str] = set()

    def state_dict(self) -> dict[str, Any]:
        self._changed |= {key for key, digest in self._current_digests().items() if digest != self._digests.get(key)}
        values = {key: value for key, value in self._public().items() if key in self._changed}
        return {"values": values, "in place": [key for key, value in values.items() if self._is_in_place(key, value)]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        now = self.state_dict()  # an earlier `fit` may have gone past this checkpoint
        undone = {key: copy.deepcopy(self._initial[key]) for key in now["values"] if key in self._initial}
        for key, value in (undone | state["values"]).items():
            if key in (state if key in state["values"] else now)["in place"]:
                value = _copied_into(self._arrays.get(key, []), value)
            live: Any = getattr(self._callback, key, None)
            if type(live) is type(value) is list:  # in place, since the user may hold it too
                live[:] = value
            elif type(live) is type(value) is dict:
                live.clear()
                live.update(value)
            elif not key.startswith("_"):
                setattr(self._callback, key, value.to(live.device) if _are_tensors(live, value) else value)
        self._changed = set(state["values"])

    def _is_in_place(self, key: str, value: Any) -> bool:
        """Whether it still holds the tensors that it began with. Others, such as the model, may share those."""
        first = self._arrays.get(key, [])
        return bool(first) and list(map(id, first)) == list(map(id, _arrays_in(value)))

    def _public(self) -> dict[str, Any]:
        attributes = getattr(self._callback, "__dict__", {})
        return {key: value for key, value in attributes.items() if key[0] != "_" and not inspect.isroutine(value)}

    def _current_digests(self) -> dict[str, str]:
        return {key: _codec.digest(value, f"{self._name}.{key}") for key, value in self._public().items()}


def _arrays_in(value: Any) -> list[Any]:
    return [leaf for leaf in _nest.leaves(value) if isinstance(leaf, (Tensor, np.ndarray))]


def _are_tensors(*values: Any) -> bool:
    return all(isinstance(value, Tensor) for value in values)


def _copied_into(arrays: list[Any], value: Any) -> Any:
    """`value`, with its numbers moved into the live `arrays`, if they still fit."""
    saved = _arrays_in(value)
    if [array.shape for array in arrays] != [array.shape for array in saved]:
        return value
    for live, numbers in zip(arrays, saved, strict=True):
        (live.data if isinstance(live, Tensor) else live)[...] = numbers
    remaining = iter(arrays)
    return _nest.map_leaves(lambda leaf: next(remaining) if isinstance(leaf, (Tensor, np.ndarray)) else leaf, value)


def _has(callback: Any, name: str) -> bool:
    method = getattr(callback, name, None)
    return callable(method) and getattr(method, "__func__", None) is not getattr(Callback, name)


def _checked(callback: Any) -> str:
    """The callback's name, once it is clear that its hooks will be called."""
    if isinstance(callback, type) or not any(hasattr(callback, hook) for hook in (*_HOOKS, "row_values")):
        raise SettingError(f"{callback!r} is no callback. Pass an instance of a treadle.callbacks.Callback subclass.")
    name = type(callback).__name__
    if isinstance(callback, Schedule):
        raise SettingError("A schedule goes in schedule=, not in callbacks=.")
    for method in dir(type(callback)):
        if method.startswith("on_") and method not in _HOOKS:
            raise SettingError(f"{name}.{method} would never be called. The hooks are {', '.join(_HOOKS)}.")
    if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
        raise SettingError(f"{name} needs both state_dict and load_state_dict, or neither.")
    return name
