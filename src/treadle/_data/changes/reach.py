"""Finding everything that a data set, a sampler or a collate function holds or refers to.

The walk follows attributes, small containers, closures, and the class attributes and globals that the user's own code
reads. Each place is named by a path, such as `dataset.transform.transforms[0].p`, which is the same in every process.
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

Path = tuple[str, ...]

SAMPLER = "sampler"
"""The name of the root that decides the order. Any other root takes part in loading."""

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
SHARED_NUMBERS = (Synchronized, ctypes._SimpleCData)
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})

_MAX_DEPTH = 16
_MAX_SLOTS = 50_000
MAX_ITEMS = 64
_LEAVES = (Tensor, np.ndarray, np.generic, type, ModuleType, enum.Enum, torch.optim.Optimizer, *GENERATORS)
_CLOSED_PACKAGES = (sys.stdlib_module_names - {"argparse", "types", "__main__"}) | {
    *("pandas", "pyarrow", "polars", "h5py", "zarr", "PIL", "fsspec", "botocore", "requests"),
    *("tqdm", "rich", "matplotlib", "wandb", "mlflow", "tensorboardX"),
}
"""The insides of these packages' objects are their own business."""
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training", "_modules", "_buffers"}


@dataclass(slots=True)
class Slot:
    """A place that holds a value: an item of a container or of a `__dict__`, or else an attribute."""

    path: Path
    holder: Any
    key: Any
    value: Any
    is_item: bool = True
    is_held: bool = True
    """Whether it is reached by attributes and items alone, and not through code."""
    has_parts: bool = False
    is_method: bool = False

    @property
    def is_attribute(self) -> bool:
        return self.path[-1].startswith(".") and isinstance(self.key, str)

    @property
    def name(self) -> str:
        return "".join(self.path)

    def get(self) -> Any:
        return self.holder[self.key] if self.is_item else getattr(self.holder, self.key)

    def put(self, value: Any) -> None:
        if not self.is_item:
            (setattr if isinstance(self.holder, type) else object.__setattr__)(self.holder, self.key, value)
        elif not isinstance(self.holder, tuple):
            self.holder[self.key] = value

    def remove(self) -> None:
        if isinstance(self.holder, dict):
            self.holder.pop(self.key, None)
        elif not self.is_item:
            with suppress(AttributeError):
                delattr(self.holder, self.key)


def walk(roots: Mapping[str, Any], skip: Collection[Path] = ()) -> Iterator[Slot]:
    """Every slot, root by root and the nearest first. An object or a class that is reached twice is opened once."""
    opened: dict[int, Any] = {}
    for name, root in roots.items():
        waiting = deque([Slot((name,), roots, name, root)])
        count = 0
        while waiting:
            slot = waiting.popleft()
            if slot.path in skip:
                continue
            count += 1
            slot.has_parts = _has_parts(slot.value) and (count == 1 or not _is_row_of_scalars(slot.value))
            if slot.has_parts and id(slot.value) not in opened and len(slot.path) < _MAX_DEPTH and count < _MAX_SLOTS:
                opened[id(slot.value)] = slot.value
                waiting.extend(_parts(slot, opened))
            yield slot


def is_model(value: Any) -> bool:
    """Unlike a transform that is a module, a model has parameters. Its state is not the data's."""
    return isinstance(value, nn.Module) and next(value.parameters(), None) is not None


def is_dataset(value: Any) -> bool:
    kind = type(value)
    return isinstance(value, Dataset) or (hasattr(kind, "__getitem__") and not issubclass(kind, (dict, list, tuple)))


def _is_row_of_scalars(value: Any) -> bool:
    return type(value) in (list, tuple) and SCALARS.issuperset(map(type, value))


def _has_parts(value: Any) -> bool:
    kind = type(value)
    if kind in SCALARS or isinstance(value, _LEAVES):
        return False
    if isinstance(value, (list, tuple, dict)) and (is_library(kind.__module__) or isinstance(value, dict)):
        if isinstance(value, dict) and len(value) <= MAX_ITEMS:
            return all(type(key) in SCALARS for key in value)
        first = next(iter(value.values() if isinstance(value, dict) else value), None)
        return len(value) <= MAX_ITEMS or (is_dataset(first) and _has_parts(first))
    if isinstance(value, (tuple, FunctionType, MethodType, partial, *SHARED_NUMBERS)):
        return True
    if isinstance(value, BuiltinMethodType):
        return isinstance(value.__self__, GENERATORS)
    package = str(kind.__module__).partition(".")[0]
    if package == "treadle":  # its data sets and samplers, but not a Trainer or an image cache
        return hasattr(kind, "__getitem__") or hasattr(kind, "__iter__")
    if (package in _CLOSED_PACKAGES and is_library(kind.__module__)) or is_model(value):
        return False
    return bool(kind.__dictoffset__) or hasattr(kind, "__slots__")


def _parts(slot: Slot, opened: dict[int, Any]) -> Iterator[Slot]:
    value = slot.value

    def item(label: str, holder: Any, key: Any, *, is_held: bool = True) -> Slot:
        return Slot((*slot.path, label), holder, key, holder[key], is_held=is_held and slot.is_held)

    def attribute(label: str, holder: Any, key: str, *, is_held: bool = False) -> Iterator[Slot]:
        with suppress(AttributeError, ValueError):  # not set yet
            yield Slot((*slot.path, label), holder, key, getattr(holder, key), False, is_held and slot.is_held)

    if isinstance(value, dict):
        yield from (item(f"[{key!r}]", value, key) for key in list(value))
    elif isinstance(value, tuple) or type(value) is list:
        yield from (item(f"[{index}]", value, index) for index in range(len(value)))
    elif isinstance(value, SHARED_NUMBERS):
        yield from attribute(".value", value, "value")
    elif isinstance(value, partial):
        for name in ("func", "args", "keywords"):
            yield from attribute(f".{name}", value, name)
    elif isinstance(value, (MethodType, BuiltinMethodType)):
        for name in ("__self__", "__func__"):
            yield from attribute(f".{name}", value, name)
    elif isinstance(value, FunctionType):
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield from attribute(f" -> {name}", cell, "cell_contents")
        if not is_library(value.__module__):
            read = [name for name in _globals_read_by(value.__code__) if name in value.__globals__]
            yield from (item(f" -> {name}", value.__globals__, name, is_held=False) for name in read)
            for name in ("__defaults__", "__kwdefaults__"):
                yield from attribute(f".{name}", value, name) if getattr(value, name) else ()
    else:
        attributes = vars(value) if type(value).__dictoffset__ else {}
        internals = _MODULE_INTERNALS if isinstance(value, nn.Module) else ()
        yield from (item(f".{name}", attributes, name) for name in list(attributes) if name not in internals)
        for kind in type(value).__mro__:
            is_new = id(kind) not in opened
            if is_library(kind.__module__) or not (is_new or "__slots__" in vars(kind)):
                continue
            opened[id(kind)] = kind
            for name, member in list(vars(kind).items()):
                label = f".{kind.__name__}.{name}"
                function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
                if isinstance(member, MemberDescriptorType):
                    yield from attribute(f".{name}", value, name, is_held=True)
                elif not is_new:
                    continue
                elif isinstance(function, FunctionType):
                    if name not in ("__init__", "__repr__", "__eq__", "__annotate_func__"):
                        yield Slot((*slot.path, label), (function,), 0, function, is_held=False, is_method=True)
                elif not name.startswith(("__", "_abc_")) and not hasattr(type(member), "__get__"):
                    yield from attribute(label, kind, name, is_held=True)


@cache
def _globals_read_by(code: CodeType) -> tuple[str, ...]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    nested = [name for inner in code.co_consts if isinstance(inner, CodeType) for name in _globals_read_by(inner)]
    return tuple(dict.fromkeys(names + nested))


@cache
def is_library(module_name: str | None) -> bool:
    """Whether a module is part of Python, of Treadle or of an installed package."""
    package = str(module_name).partition(".")[0]
    file = getattr(sys.modules.get(str(module_name)), "__file__", None)
    if package == "__main__" or file is None:
        return package != "__main__" and package in sys.stdlib_module_names
    is_installed = "site-packages" in file or "dist-packages" in file
    return package in ("treadle", "torch") or is_installed or file.startswith(sysconfig.get_path("stdlib"))
