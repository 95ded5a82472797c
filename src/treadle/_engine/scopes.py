"""Finding the places where a job keeps values outside of its `state_dict`.

The search starts at the model, the objective and the optimizers. It follows modules' attributes, the variables that the
user's functions read, and the user's own objects and containers. It does not enter libraries' other objects.
"""

import argparse
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from treadle._checkpoint.weights import plain_name
from treadle._engine.user_code import cells_of, is_users, methods_of, names_read, outer_variables

ABSENT: Any = object()
"""The value of a variable that does not exist."""
SCALARS = (type(None), bool, int, float, str)

_OTHER_LEAVES = (bytes, PurePath, torch.dtype, torch.device)
_SEQUENCES = (list, tuple, torch.Size, set, frozenset, deque)
_MAPPINGS = (dict, OrderedDict, Counter, defaultdict)
_MOST_ITEMS, _DEEPEST = 100_000, 12
_OF_EVERY_MODULE = {*vars(nn.Module()), "_compiled_call_impl"}
_OF_EVERY_OPTIMIZER = {"state", "param_groups", "defaults", "step"}
_TORCHS_NOTES = ("_optimizer_", "_opt_called", "_warned_", "_zero_grad_", "_step_supports_")


@dataclass(frozen=True)
class Scope:
    """Variables that live together, such as one module's attributes or the variables that one function reads."""

    values: dict[Any, Any]
    assign: Callable[[Any, Any], None]
    """Sets a variable by its name, or with `ABSENT` removes it."""
    holds_flags: bool = False
    """Whether these steer training and no result: `training`, `requires_grad`, or an optimizer's own attributes."""
    holds_copies: bool = False
    """Whether the values were exported from an object, so that changing them in place would do nothing."""


class Search:
    """One walk over a job's objects. Each scope is named by the first path that led to it."""

    def __init__(self, skipped: Iterable[object] = ()) -> None:
        self.scopes: dict[str, Scope] = {}
        self.modules: dict[str, nn.Module] = {}
        """The outermost modules that were found outside the model."""
        self.functions: list[FunctionType] = []
        """The user's own."""
        self._seen: dict[int, object] = {id(each): each for each in skipped}
        self._weights: set[int] = set()

    def add_model(self, model: nn.Module) -> None:
        """Its parameters and persistent buffers are left out, since its weights hold them."""
        self.skip_model(model)
        for name, module in model.named_modules():
            if "_orig_mod" not in module._modules and "_checkpoint_wrapped_module" not in module._modules:
                self._add_module(f"model.{plain_name(name)}".rstrip("."), module, 0, is_in_weights=True)

    def skip_model(self, model: nn.Module) -> None:
        for module in model.modules():
            self._seen[id(module)] = module
            self._weights.update(id(parameter) for parameter in module._parameters.values() if parameter is not None)
            for name, buffer in module._buffers.items():
                if buffer is not None and name not in module._non_persistent_buffers_set:
                    self._weights.add(id(buffer))

    def add_optimizer(self, path: str, optimizer: object) -> None:
        """The attributes that its `state_dict` leaves out. Torch's own optimizers have none that matter."""
        attributes = getattr(optimizer, "__dict__", {})
        values = {
            name: value
            for name, value in attributes.items()
            if name not in _OF_EVERY_OPTIMIZER and not name.startswith(_TORCHS_NOTES) and self.is_data(value)
        }
        if not type(optimizer).__module__.startswith("torch."):
            self.scopes[path] = Scope(values, partial(_assign, attributes), holds_flags=True)

    def add(self, path: str, value: Any, depth: int = 0) -> None:
        """Look within any object."""
        if depth > _DEEPEST or id(value) in self._seen or isinstance(value, (ModuleType, type, Tensor, np.ndarray)):
            return
        self._seen[id(value)] = value
        if isinstance(value, nn.Module):
            self.modules[path] = value
            for name, module in value.named_modules():
                if module is value or id(module) not in self._seen:
                    self._seen[id(module)] = module
                    self._add_module(f"{path}.{name}".rstrip("."), module, depth, is_in_weights=False)
        elif isinstance(value, FunctionType):
            self._add_function(path, value, depth)
        elif isinstance(value, MethodType):
            self.add(path, value.__self__, depth)
        elif isinstance(value, partial):
            self.add(path, value.func, depth)
            self._add_scope(f"{path}.keywords", dict(value.keywords), partial(_assign, value.keywords), depth)
            self.add(f"{path}.args", value.args, depth)
        elif isinstance(value, (list, tuple, dict)) and len(value) <= _MOST_ITEMS:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            named = {key: item for key, item in items if type(key) in SCALARS}
            self._add_scope(path, named, partial(_assign_item, value), depth)
        elif not isinstance(value, (Dataset, DataLoader, Sampler)):  # those belong to the loading
            self._add_object(path, value, depth)

    def is_data(self, value: Any) -> bool:
        """Whether a checkpoint can hold this as one value: numbers, text, tensors, and plain containers of them."""
        if type(value) in SCALARS:
            return True
        if isinstance(value, Tensor):
            return self._is_plain_tensor(value)
        pending = [value]
        for _ in range(_MOST_ITEMS):
            if not pending:
                return True
            item = pending.pop()
            if type(item) in _SEQUENCES or type(item) in _MAPPINGS:
                if len(item) > _MOST_ITEMS or getattr(item, "default_factory", int) not in (
                    int,
                    float,
                    list,
                    dict,
                    set,
                ):
                    return False
                pending += [*item, *item.values()] if isinstance(item, dict) else item
            elif isinstance(item, Tensor):  # one that an optimizer may hold must be restored by itself, in place
                if (
                    not self._is_plain_tensor(item)
                    or isinstance(item, nn.Parameter)
                    or (item.is_leaf and item.requires_grad)
                ):
                    return False
            elif type(item) is np.ndarray or isinstance(item, np.generic):
                if item.dtype.kind not in "biufc" or isinstance(item.base, np.memmap):
                    return False
            elif type(item) not in SCALARS and not isinstance(item, _OTHER_LEAVES):
                return False
        return False

    def _is_plain_tensor(self, tensor: Tensor) -> bool:
        is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)
        return type(tensor) in (Tensor, nn.Parameter) and is_dense and id(tensor) not in self._weights

    def _add_scope(self, path: str, values: dict[Any, Any], assign: Callable[[Any, Any], None], depth: int) -> None:
        self.scopes[path] = Scope(values, assign)
        for name, value in values.items():
            if not self.is_data(value):
                self.add(f"{path}.{name}", value, depth + 1)

    def _add_module(self, path: str, module: nn.Module, depth: int, *, is_in_weights: bool) -> None:
        parameters = {name: each for name, each in module._parameters.items() if each is not None}
        flags = {"training": module.training} | {name: each.requires_grad for name, each in parameters.items()}
        self.scopes[f"{path} (flags)"] = Scope(flags, partial(_assign_flag, module), holds_flags=True)
        buffers = module._buffers
        if is_in_weights:
            buffers = {name: buffers[name] for name in buffers if name in module._non_persistent_buffers_set}
        self.scopes[f"{path} (buffers)"] = Scope(dict(buffers), partial(_assign_buffer, module))
        if not is_in_weights:
            self.scopes[f"{path} (parameters)"] = Scope(parameters, partial(_assign, module._parameters))
        attributes = {name: value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE}
        self._add_scope(path, attributes, partial(_assign_in_module, module), depth)
        self._add_methods(type(module), depth)

    def _add_function(self, path: str, function: FunctionType, depth: int) -> None:
        if not is_users(function):
            self.add(path, getattr(function, "__wrapped__", None), depth + 1)  # as under `torch.no_grad()`
            return
        self.functions.append(function)
        cells = cells_of(function)

        def assign(name: str, value: Any) -> None:
            if name not in names_read(function.__code__):  # a stranger's checkpoint may name any
                return
            if name not in cells:
                _assign(function.__globals__, name, value)
            elif value is not ABSENT:
                cells[name].cell_contents = value

        self._add_scope(f"{path} (variables)", outer_variables(function), assign, depth)
        self.add(
            f"{path} (defaults)", [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()], depth
        )

    def _add_object(self, path: str, value: Any, depth: int) -> None:
        if accessors := _state_accessors(value):
            export, load = accessors
            with suppress(Exception):  # it only looks like something with a state
                self.scopes[path] = Scope({"state": export()}, lambda _, state: load(state), holds_copies=True)
        elif is_users(type(value)) or isinstance(value, (SimpleNamespace, argparse.Namespace)):
            slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
            attributes = {name: getattr(value, name) for name in slots if name[:2] != "__" and hasattr(value, name)}
            self._add_scope(path, attributes | getattr(value, "__dict__", {}), partial(_assign_attribute, value), depth)
        self._add_methods(type(value), depth)

    def _add_methods(self, kind: type, depth: int) -> None:
        """A method may read a global variable that the run changes."""
        if id(kind) not in self._seen:
            self._seen[id(kind)] = kind
            for method in methods_of(kind):
                if method.__name__ != "__init__":
                    self.add(method.__qualname__, method, depth + 1)


def _state_accessors(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """How to get and to set the state of a random generator, or of an object such as a scheduler."""
    if isinstance(value, (torch.Generator, np.random.RandomState)):
        return value.get_state, value.set_state
    if type(value) is random.Random:
        return value.getstate, value.setstate
    if isinstance(value, np.random.Generator):
        return lambda: value.bit_generator.state, partial(setattr, value.bit_generator, "state")
    has_state = hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")
    if has_state and not type(value).__module__.startswith("treadle."):
        return value.state_dict, value.load_state_dict
    return None


def _assign(variables: dict[Any, Any], name: Any, value: Any) -> None:
    if value is ABSENT:
        variables.pop(name, None)
    else:
        variables[name] = value


def _assign_in_module(module: nn.Module, name: str, value: Any) -> None:
    if name not in _OF_EVERY_MODULE:
        _assign(vars(module), name, value)


def _assign_attribute(holder: object, name: str, value: Any) -> None:
    if value is ABSENT:
        object.__delattr__(holder, name)
    else:
        object.__setattr__(holder, name, value)


def _assign_item(container: Any, key: Any, value: Any) -> None:
    if isinstance(container, Mapping):
        _assign(container, key, value)  # type: ignore[arg-type]
    elif isinstance(container, list) and value is not ABSENT and key < len(container):
        container[key] = value


def _assign_flag(module: nn.Module, name: str, value: Any) -> None:
    if value is ABSENT:
        return
    if name == "training":
        module.training = value
    elif (parameter := module._parameters.get(name)) is not None:
        parameter.requires_grad = value


def _assign_buffer(module: nn.Module, name: str, value: Any) -> None:
    if value is not ABSENT and name not in module._buffers:
        vars(module).pop(name, None)
        module.register_buffer(name, value, persistent=False)
    else:
        _assign(module._buffers, name, value)
