"""Saving and restoring the attributes of a callback that has no `state_dict` of its own."""

import copy
import inspect
from typing import Any, TypedDict

import numpy as np
from torch import Tensor

from treadle import _codec, _nest
from treadle._configs import omega
from treadle._engine.changes.scopes import has_state

_Array = Tensor | np.ndarray

SavedAttributes = TypedDict("SavedAttributes", {"values": dict[str, Any], "in place": list[str]})
"""The attributes that the run has changed, and the names of those whose arrays it has changed in place."""


class CallbackState:
    """A callback's public attributes. One that the run never changes is a setting, and keeps its live value."""

    def __init__(self, name: str, callback: object) -> None:
        self._name = name
        self._callback = callback
        self._initial_digests = self._digests()
        self._initial_values = copy.deepcopy(self._attributes())
        self._initial_arrays = {key: _arrays_in(value) for key, value in self._attributes().items()}
        self._changed_keys: set[str] = set()

    def state_dict(self) -> SavedAttributes:
        for key, digest in self._digests().items():
            if digest != self._initial_digests.get(key):
                self._changed_keys.add(key)
        values = {key: value for key, value in self._attributes().items() if key in self._changed_keys}
        in_place = [key for key, value in values.items() if self._holds_initial_arrays(key, value)]
        return {"values": values, "in place": in_place}

    def load_state_dict(self, saved: SavedAttributes) -> None:
        # An earlier `fit` may have gone past this checkpoint. What it has changed since goes back to its first value.
        current = self.state_dict()
        values = {}
        for key in current["values"]:
            if key in self._initial_values:
                values[key] = copy.deepcopy(self._initial_values[key])
        values |= saved["values"]
        for key, value in values.items():
            if key.startswith("_"):  # never saved, and it may say where a tracker sends to
                continue
            source = saved if key in saved["values"] else current
            if key in source["in place"]:
                value = _copy_into(self._initial_arrays.get(key, []), value)
            self._set_attribute(key, value)
        self._changed_keys = set(saved["values"])

    def _set_attribute(self, key: str, value: Any) -> None:
        """A list or a dict is filled in place, since the user may hold it too."""
        live: Any = getattr(self._callback, key, None)
        if type(live) is list and type(value) is list:
            live[:] = value
        elif type(live) is dict and type(value) is dict:
            live.clear()
            live.update(value)
        elif isinstance(live, Tensor) and isinstance(value, Tensor):
            setattr(self._callback, key, value.to(live.device))
        else:
            setattr(self._callback, key, value)

    def _holds_initial_arrays(self, key: str, value: object) -> bool:
        """Return whether it still holds the arrays that it began with. Others, such as the model, may share those."""
        initial_ids = [id(array) for array in self._initial_arrays.get(key, [])]
        return bool(initial_ids) and initial_ids == [id(array) for array in _arrays_in(value)]

    def _attributes(self) -> dict[str, Any]:
        """Return the attributes that are saved here."""
        attributes = {}
        for key, value in getattr(self._callback, "__dict__", {}).items():
            if key.startswith("_") or inspect.isroutine(value):
                continue
            if has_state(value) or omega.is_omegaconf(value):  # a module or a config is saved with the run's variables
                continue
            attributes[key] = value
        return attributes

    def _digests(self) -> dict[str, str]:
        return {key: _codec.digest(value, f"{self._name}.{key}") for key, value in self._attributes().items()}


def _arrays_in(value: object) -> list[_Array]:
    return [leaf for leaf in _nest.leaves(value) if isinstance(leaf, _Array)]


def _copy_into(live_arrays: list[_Array], value: object) -> object:
    """Return `value` with its numbers moved into `live_arrays`, or as it is if their shapes no longer fit."""
    saved_arrays: list[Any] = _arrays_in(value)
    if [array.shape for array in live_arrays] != [array.shape for array in saved_arrays]:
        return value
    for live, saved in zip(live_arrays, saved_arrays, strict=True):
        if isinstance(live, Tensor):
            live.data[...] = saved
        else:
            live[...] = saved
    remaining = iter(live_arrays)
    return _nest.map_leaves(lambda leaf: next(remaining) if isinstance(leaf, _Array) else leaf, value)
