"""Loading a few samples of a user's data set and leaving it as it was: no counter moved, no file left open.

It covers what the data set holds, what the user's objects within it hold, their classes' attributes, and the global
variables that their methods name. The insides of other libraries' objects are left alone.
"""

import copy
import functools
import io
import operator
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

_DEEPEST = 8
_MOST_ITEMS_ENTERED = 100  # a longer list holds samples, not machinery
_LARGEST_ARRAY_COPIED = 2**20  # elements: enough for the flags of a cache
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_ABSENT = object()


class Undo:
    """Notes the state of a data set when it is made, and puts that back at `restore`."""

    def __init__(self, dataset: Any) -> None:
        self.is_complete = True
        """False if the data set holds an iterator, which cannot be wound back."""
        self._restorers: list[Callable[[], Any]] = []
        self._seeders: list[Callable[[int], Any]] = []
        self._seen: dict[int, Any] = {}
        self._note(dataset, 0)

    def restore(self) -> None:
        for restorer in self._restorers:
            with suppress(Exception):  # such as of a file that has been closed
                restorer()

    def seed_generators(self, seed: int) -> None:
        """Seed the random generators that the data set holds. `restore` puts their states back."""
        for seeder in self._seeders:
            seeder(seed)

    def _note(self, value: Any, depth: int) -> None:
        if depth > _DEEPEST or id(value) in self._seen or isinstance(value, (str, int, float, ModuleType, type)):
            return
        self._seen[id(value)] = value
        for inner in self._note_one(value):
            self._note(inner, depth + 1)

    def _note_one(self, value: Any) -> list[Any]:
        """Gives what it holds."""
        if isinstance(value, (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)):
            self._note_generator(value)
        elif isinstance(value, (np.ndarray, torch.Tensor)):
            self._note_array(value)
        elif isinstance(value, io.IOBase):
            with suppress(OSError, ValueError):
                if value.readable():
                    self._restorers.append(functools.partial(value.seek, value.tell()))
        elif isinstance(value, (dict, list, set, deque, tuple)):
            return self._note_container(value)
        elif isinstance(value, MethodType):
            return [value.__self__]
        elif isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        elif isinstance(value, FunctionType):
            return self._note_function(value)
        elif hasattr(type(value), "cache_clear"):  # `lru_cache`, which may be keeping a file open
            if not value.cache_info().currsize:
                self._restorers.append(value.cache_clear)
        elif isinstance(value, Iterator):
            self.is_complete = False
        elif isinstance(value, (Dataset, SimpleNamespace)) or _is_users(type(value)) or _is_transform(value):
            return self._note_object(value)
        return []

    def _note_generator(self, generator: Any) -> None:
        if isinstance(generator, torch.Generator):
            self._restorers.append(functools.partial(generator.set_state, generator.get_state()))
            self._seeders.append(generator.manual_seed)
        elif isinstance(generator, np.random.Generator):
            bits = generator.bit_generator
            self._restorers.append(functools.partial(setattr, bits, "state", bits.state))
            self._seeders.append(lambda seed: setattr(bits, "state", type(bits)(seed).state))
        elif isinstance(generator, np.random.RandomState):
            self._restorers.append(functools.partial(generator.set_state, generator.get_state(legacy=False)))
            self._seeders.append(generator.seed)
        elif not isinstance(generator, random.SystemRandom):
            self._restorers.append(functools.partial(generator.setstate, generator.getstate()))
            self._seeders.append(generator.seed)

    def _note_array(self, value: Any) -> None:
        with suppress(Exception):  # a tensor on a GPU, or of a type that NumPy lacks
            array = value.detach().numpy() if isinstance(value, torch.Tensor) else value
            if array.size <= _LARGEST_ARRAY_COPIED and array.flags.writeable and not isinstance(array, np.memmap):
                self._restorers.append(functools.partial(_restore_array, array, array.copy()))

    def _note_container(self, container: Any) -> list[Any]:
        if not isinstance(container, tuple):
            before = dict(container) if isinstance(container, dict) else list(container)
            self._restorers.append(functools.partial(_restore_container, container, before))
        if len(container) > _MOST_ITEMS_ENTERED:
            return []
        return list(container.values() if isinstance(container, dict) else container)

    def _note_object(self, value: Any) -> list[Any]:
        attributes = getattr(value, "__dict__", {})
        self._restorers.append(functools.partial(_restore_container, attributes, copy.copy(attributes)))
        held = list(attributes.values())
        for kind in filter(_is_users, type(value).__mro__):
            for name, attribute in vars(kind).items():
                if name in ("__getitem__", "__getitems__", "__call__") or not name.startswith("__"):
                    self._restorers.append(functools.partial(_restore_class_attribute, kind, name, attribute))
                    held.append(attribute.fget if isinstance(attribute, property) else attribute)
        return held

    def _note_function(self, function: FunctionType) -> list[Any]:
        if function.__code__.co_filename.startswith(_LIBRARY_FOLDERS) or function.__module__.startswith("treadle."):
            return []
        variables = function.__globals__
        named = {name: variables[name] for name in function.__code__.co_names if name in variables}
        self._restorers.append(functools.partial(variables.update, named))
        held = list(named.values())
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                held.append(cell.cell_contents)
                self._restorers.append(functools.partial(setattr, cell, "cell_contents", held[-1]))
        return held


def _is_users(kind: type) -> bool:
    """Whether a class is from the user's own program, and not from an installed package."""
    package = kind.__module__.partition(".")[0]
    if package == "treadle" or package in sys.stdlib_module_names:
        return False
    return not str(getattr(sys.modules.get(kind.__module__), "__file__", "")).startswith(_LIBRARY_FOLDERS)


def _is_transform(value: Any) -> bool:
    """A library's transform may hold a generator of its own."""
    return callable(value) and type(value).__module__.partition(".")[0] not in sys.stdlib_module_names


def _restore_array(array: np.ndarray, before: np.ndarray) -> None:
    if array.tobytes() != before.tobytes():
        array[...] = before


def _restore_container(container: Any, before: Any) -> None:
    now, then = (container.values(), before.values()) if isinstance(container, dict) else (container, before)
    if len(container) == len(before) and all(map(operator.is_, now, then)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in before.items():
            container[key] = value
    elif isinstance(container, set):
        container.update(before)
    else:
        container.extend(before)


def _restore_class_attribute(kind: type, name: str, before: Any) -> None:
    if vars(kind).get(name, _ABSENT) is not before:
        setattr(kind, name, before)
