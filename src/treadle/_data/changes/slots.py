"""Finding everything that a dataset, a sampler or a collate function holds or refers to.

The walk follows attributes, small containers, closures, and the class attributes and globals that the user's own code
reads. Each slot is named by a path, such as `dataset.transform.transforms[0].p`, which is the same in every process.
"""

import ctypes
import dis
import enum
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing.sharedctypes import Synchronized
from types import BuiltinMethodType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

SlotPath = tuple[str, ...]
"""A root's name, and then a label for each step, such as `("dataset", ".transforms", "[0]")`. Checkpoints store it."""

SAMPLER_ROOT = "sampler"
"""The name of the root that decides the order. Any other root takes part in loading."""

GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
SHARED_NUMBER_TYPES = (Synchronized, ctypes._SimpleCData)
SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})

_MAX_DEPTH = 16
_MAX_SLOTS = 50_000
MAX_WALKED_ITEMS = 64
_LEAF_TYPES = (Tensor, np.ndarray, np.generic, type, ModuleType, enum.Enum, torch.optim.Optimizer, *GENERATOR_TYPES)
_OPAQUE_PACKAGES = (sys.stdlib_module_names - {"argparse", "types", "__main__"}) | {
    *("pandas", "pyarrow", "polars", "h5py", "zarr", "PIL", "fsspec", "botocore", "requests"),
    *("tqdm", "rich", "matplotlib", "wandb", "mlflow", "tensorboardX"),
}
"""The walk does not look inside these packages' objects."""
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training", "_modules", "_buffers"}


@dataclass(slots=True)
class Slot:
    """A place that holds a value: an item of a container or of a `__dict__`, or else an attribute."""

    path: SlotPath
    holder: Any
    key: Any
    value: Any
    is_item: bool = True
    """Whether the value is `holder[key]`, and not `getattr(holder, key)`."""
    is_held: bool = True
    """Whether it is reached by attributes and items alone, and not through code."""
    has_parts: bool = False
    """Whether the value is known by the slots within it, and not as a whole."""
    is_method: bool = False

    @property
    def is_attribute(self) -> bool:
        """Whether the user's code reaches it as `owner.key`."""
        return self.path[-1].startswith(".") and isinstance(self.key, str)

    @property
    def name(self) -> str:
        return "".join(self.path)

    def get(self) -> Any:
        """Return what the slot holds now. `value` is what it held during the walk."""
        return self.holder[self.key] if self.is_item else getattr(self.holder, self.key)

    def put(self, value: object) -> None:
        """Set the slot, bypassing an object's `__setattr__`. A tuple's item is left as it is."""
        if self.is_item:
            if not isinstance(self.holder, tuple):
                self.holder[self.key] = value
        elif isinstance(self.holder, type):
            setattr(self.holder, self.key, value)
        else:
            object.__setattr__(self.holder, self.key, value)

    def remove(self) -> None:
        if isinstance(self.holder, dict):
            self.holder.pop(self.key, None)
        elif not self.is_item:
            with suppress(AttributeError):
                delattr(self.holder, self.key)


def walk_slots(roots: Mapping[str, object], skip: Collection[SlotPath] = ()) -> Iterator[Slot]:
    """Yield every slot, root by root and breadth first. An object or a class that is reached twice is opened once."""
    opened: dict[int, object] = {}
    for name, root in roots.items():
        pending = deque([Slot((name,), roots, name, root)])
        count = 0
        while pending:
            slot = pending.popleft()
            if slot.path in skip:
                continue
            count += 1
            slot.has_parts = _has_parts(slot.value) and (count == 1 or not is_row_of_scalars(slot.value))
            if slot.has_parts and id(slot.value) not in opened and len(slot.path) < _MAX_DEPTH and count < _MAX_SLOTS:
                opened[id(slot.value)] = slot.value
                pending.extend(_parts(slot, opened))
            yield slot


def is_model(value: object) -> bool:
    """Return whether a value is a module with parameters, unlike a transform. Its state is not the data's."""
    return isinstance(value, nn.Module) and next(value.parameters(), None) is not None


def is_dataset(value: object) -> bool:
    """Return whether a value is a `Dataset`, or can be indexed and is no plain container."""
    cls = type(value)
    return isinstance(value, Dataset) or (hasattr(cls, "__getitem__") and not issubclass(cls, (dict, list, tuple)))


def is_row_of_scalars(value: Any) -> bool:
    return type(value) in (list, tuple) and SCALAR_TYPES.issuperset(map(type, value))


def _has_parts(value: object) -> bool:
    """Return whether the walk should look inside a value."""
    cls = type(value)
    if cls in SCALAR_TYPES or isinstance(value, _LEAF_TYPES):
        return False
    if isinstance(value, (list, tuple, dict)) and (is_library_module(cls.__module__) or isinstance(value, dict)):
        if isinstance(value, dict) and len(value) <= MAX_WALKED_ITEMS:
            return all(type(key) in SCALAR_TYPES for key in value)
        first = next(iter(value.values() if isinstance(value, dict) else value), None)
        return len(value) <= MAX_WALKED_ITEMS or (is_dataset(first) and _has_parts(first))
    if isinstance(value, (tuple, FunctionType, MethodType, partial, *SHARED_NUMBER_TYPES)):
        return True
    if isinstance(value, BuiltinMethodType):
        return isinstance(value.__self__, GENERATOR_TYPES)
    package = str(cls.__module__).partition(".")[0]
    if package == "treadle":  # its datasets and samplers, but not a Trainer or an image cache
        return hasattr(cls, "__getitem__") or hasattr(cls, "__iter__")
    if (package in _OPAQUE_PACKAGES and is_library_module(cls.__module__)) or is_model(value):
        return False
    return bool(cls.__dictoffset__) or hasattr(cls, "__slots__")


def _parts(slot: Slot, opened: dict[int, object]) -> Iterator[Slot]:
    """Yield the slots that are directly within a slot's value."""
    value = slot.value
    if isinstance(value, dict):
        for key in list(value):
            yield _item_slot(slot, f"[{key!r}]", value, key)
    elif isinstance(value, tuple) or type(value) is list:
        for index in range(len(value)):
            yield _item_slot(slot, f"[{index}]", value, index)
    elif isinstance(value, SHARED_NUMBER_TYPES):
        yield from _attribute_slot(slot, ".value", value, "value")
    elif isinstance(value, partial):
        for name in ("func", "args", "keywords"):
            yield from _attribute_slot(slot, f".{name}", value, name)
    elif isinstance(value, (MethodType, BuiltinMethodType)):
        for name in ("__self__", "__func__"):
            yield from _attribute_slot(slot, f".{name}", value, name)
    elif isinstance(value, FunctionType):
        yield from _function_parts(slot, value)
    else:
        yield from _object_parts(slot, opened)


def _function_parts(slot: Slot, function: FunctionType) -> Iterator[Slot]:
    """Yield a function's closure. For one of the user's, also yield the globals that it reads, and its defaults."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        yield from _attribute_slot(slot, f" -> {name}", cell, "cell_contents")
    if is_library_module(function.__module__):
        return
    for name in _globals_read_by(function.__code__):
        if name in function.__globals__:
            yield _item_slot(slot, f" -> {name}", function.__globals__, name, is_held=False)
    for name in ("__defaults__", "__kwdefaults__"):
        if getattr(function, name):
            yield from _attribute_slot(slot, f".{name}", function, name)


def _object_parts(slot: Slot, opened: dict[int, object]) -> Iterator[Slot]:
    """Yield an object's attributes, and the methods and class attributes of the user's classes that are not opened."""
    value = slot.value
    attributes = vars(value) if type(value).__dictoffset__ else {}
    internals = _MODULE_INTERNALS if isinstance(value, nn.Module) else ()
    for name in list(attributes):
        if name not in internals:
            yield _item_slot(slot, f".{name}", attributes, name)
    for cls in type(value).__mro__:
        is_new_class = id(cls) not in opened
        if is_library_module(cls.__module__) or not (is_new_class or "__slots__" in vars(cls)):
            continue
        opened[id(cls)] = cls
        for name, member in list(vars(cls).items()):
            label = f".{cls.__name__}.{name}"
            function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            if isinstance(member, MemberDescriptorType):  # one of `__slots__`, which each object has for itself
                yield from _attribute_slot(slot, f".{name}", value, name, is_held=True)
            elif not is_new_class:
                continue
            elif isinstance(function, FunctionType):
                if name not in ("__init__", "__repr__", "__eq__", "__annotate_func__"):
                    yield Slot((*slot.path, label), (function,), 0, function, is_held=False, is_method=True)
            elif not name.startswith(("__", "_abc_")) and not hasattr(type(member), "__get__"):
                yield from _attribute_slot(slot, label, cls, name, is_held=True)


def _item_slot(parent: Slot, label: str, holder: Any, key: object, *, is_held: bool = True) -> Slot:
    return Slot((*parent.path, label), holder, key, holder[key], is_held=is_held and parent.is_held)


def _attribute_slot(parent: Slot, label: str, holder: object, name: str, *, is_held: bool = False) -> Iterator[Slot]:
    """Yield the slot of an attribute, unless it is not set yet."""
    with suppress(AttributeError, ValueError):
        value = getattr(holder, name)
        yield Slot((*parent.path, label), holder, name, value, is_item=False, is_held=is_held and parent.is_held)


@cache
def _globals_read_by(code: CodeType) -> tuple[str, ...]:
    names = [instruction.argval for instruction in dis.get_instructions(code) if instruction.opname == "LOAD_GLOBAL"]
    nested = [name for inner in code.co_consts if isinstance(inner, CodeType) for name in _globals_read_by(inner)]
    return tuple(dict.fromkeys(names + nested))


@cache
def is_library_module(module_name: str | None) -> bool:
    """Return whether a module is part of Python, of Treadle or of an installed package, and so is not the user's."""
    package = str(module_name).partition(".")[0]
    file = getattr(sys.modules.get(str(module_name)), "__file__", None)
    if package == "__main__" or file is None:
        return package != "__main__" and package in sys.stdlib_module_names
    is_installed = "site-packages" in file or "dist-packages" in file
    return package in ("treadle", "torch") or is_installed or file.startswith(sysconfig.get_path("stdlib"))
