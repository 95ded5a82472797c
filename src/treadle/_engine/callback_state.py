"""Saving a callback's state without its having to list it."""

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from treadle import _codec, _nest
from treadle._engine.changes.scopes import has_state


class CallbackState:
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
            if key.startswith("_"):  # never saved, and it may say where a tracker sends to
                continue
            if key in (state if key in state["values"] else now)["in place"]:
                value = _copied_into(self._arrays.get(key, []), value)
            live: Any = getattr(self._callback, key, None)
            if type(live) is type(value) is list:  # in place, since the user may hold it too
                live[:] = value
            elif type(live) is type(value) is dict:
                live.clear()
                live.update(value)
            else:
                setattr(self._callback, key, value.to(live.device) if _are_tensors(live, value) else value)
        self._changed = set(state["values"])

    def _is_in_place(self, key: str, value: Any) -> bool:
        """Whether it still holds the tensors that it began with. Others, such as the model, may share those."""
        first = self._arrays.get(key, [])
        return bool(first) and list(map(id, first)) == list(map(id, _arrays_in(value)))

    def _public(self) -> dict[str, Any]:
        attributes = getattr(self._callback, "__dict__", {})
        return {
            key: value
            for key, value in attributes.items()
            if key[0] != "_" and not inspect.isroutine(value)
            if not has_state(value)  # such as a module, which is saved with the run's variables
        }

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
