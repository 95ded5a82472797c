"""Finding the places where a job keeps values outside of its `state_dict`.

The search starts at the model, the objective, the optimizers and the callbacks. It follows modules' attributes, the
variables that the user's functions read, and the user's own objects, classes and containers. Of libraries' other
objects it takes only a `state_dict`, or the plain settings of a callable one.
"""

import argparse
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from treadle._checkpoint.weights import plain_name
from treadle._engine.changes.user_code import (
    cells_of,
    is_users,
    methods_of,
    names_mentioned,
    names_read,
    outer_variables,
)

ABSENT: Any = object()
"""The value of a variable that does not exist."""
SCALARS = (type(None), bool, int, float, str)

_OTHER_LEAVES = (bytes, PurePath, torch.dtype, torch.device)
_SEQUENCES = (list, tuple, torch.Size, set, frozenset, deque)
_MAPPINGS = (dict, OrderedDict, Counter, defaultdict)
_MOST_ITEMS = 100_000
_MOST_OBJECTS_ENTERED = 1000  # a longer list of objects is a table of data
_DEEPEST = 12
_FACTORIES = (int, float, list, dict, set)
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
    holder: object = None
    """The module, object or function whose variables these are."""
    is_of_callbacks: bool = False
    """Whether only a callback or a schedule reaches it."""


class ScopeSearch:
    """One walk over a job's objects. Each scope is named by the first path that led to it."""

    def __init__(self, skipped: Iterable[object] = ()) -> None:
        self.scopes: dict[str, Scope] = {}
        self.modules: dict[str, nn.Module] = {}
        """The outermost modules that were found outside the model."""
        self.functions: list[FunctionType] = []
        """The user's own."""
        self._seen: dict[int, object] = {id(each): each for each in skipped}
        self._weights: set[int] = set()
        self._weight_storages: set[int] = set()

    def add_model(self, model: nn.Module) -> None:
        """Its parameters and persistent buffers are left out, since its weights hold them."""
        self.skip_model(model)
        for name, module in model.named_modules():
            if "_orig_mod" not in module._modules and "_checkpoint_wrapped_module" not in module._modules:
                self._add_module(f"model.{plain_name(name)}".rstrip("."), module, 0, is_in_weights=True)

    def skip_model(self, model: nn.Module) -> None:
        for module in model.modules():
            self._seen[id(module)] = module
            buffers = [each for name, each in module._buffers.items() if name not in module._non_persistent_buffers_set]
            for tensor in (*module._parameters.values(), *buffers):
                if tensor is not None:
                    self._weights.add(id(tensor))
                    if _is_dense(tensor) and tensor.numel():
                        self._weight_storages.add(tensor.untyped_storage().data_ptr())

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

    def add_callback(self, path: str, callback: object, function: object = None) -> None:
        """The outer variables of its hooks, and the public attributes that have a `state_dict` of their own."""
        known = set(self.scopes)
        self._add_methods(type(callback), 0)
        self.add(path, function)
        for name, value in getattr(callback, "__dict__", {}).items():
            if name[0] != "_" and (has_state(value) or isinstance(value, FunctionType)):
                self.add(f"{path}.{name}", value)
        for found in self.scopes.keys() - known:
            self.scopes[found] = replace(self.scopes[found], is_of_callbacks=True)

    def add(self, path: str, value: Any, depth: int = 0) -> None:
        """Look within any object."""
        if depth > _DEEPEST or id(value) in self._seen or isinstance(value, (ModuleType, Enum, Tensor, np.ndarray)):
            return
        if isinstance(value, type):
            self._add_methods(value, depth)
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
        elif isinstance(value, (list, tuple, dict)):
            if len(value) <= _MOST_OBJECTS_ENTERED:
                items = value.items() if isinstance(value, dict) else enumerate(value)
                named = {key: item for key, item in items if type(key) in SCALARS}
                self._add_scope(path, named, partial(_assign_item, value), depth, value)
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
                if len(item) > _MOST_ITEMS or getattr(item, "default_factory", int) not in _FACTORIES:
                    return False
                if not holds_only_scalars(item):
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
        """A view of a weight is not one: writing to it would change the weight."""
        if not _is_dense(tensor) or id(tensor) in self._weights:
            return False
        return tensor.untyped_storage().data_ptr() not in self._weight_storages

    def _add_scope(
        self, path: str, values: dict[Any, Any], assign: Callable[[Any, Any], None], depth: int, holder: object = None
    ) -> None:
        self.scopes[path] = Scope(values, assign, holder=holder)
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
        self.scopes[f"{path} (buffers)"] = Scope(dict(buffers), partial(_assign_buffer, module), holder=module)
        if not is_in_weights:
            self.scopes[f"{path} (parameters)"] = Scope(parameters, partial(_assign, module._parameters))
        attributes = {name: value for name, value in vars(module).items() if name not in _OF_EVERY_MODULE}
        if not is_users(type(module)):  # such a flag notes that the library has set something up, such as its hooks
            attributes = {
                name: value for name, value in attributes.items() if name[0] != "_" or type(value) is not bool
            }
        self._add_scope(path, attributes, partial(_assign_in_module, module), depth, module)
        for number, hook in enumerate(users_hooks(module)):
            self.add(f"{path} (hook {number})", hook, depth + 1)
        self._add_methods(type(module), depth)

    def _add_function(self, path: str, function: FunctionType, depth: int) -> None:
        if not is_users(function):
            self.add(path, getattr(function, "__wrapped__", None), depth + 1)  # as under `torch.no_grad()`
            return
        self.functions.append(function)
        cells = cells_of(function)

        def assign(name: str, value: Any) -> None:
            if value is ABSENT or name not in names_read(function.__code__):  # a stranger's checkpoint may name any
                return
            if name in cells:
                cells[name].cell_contents = value
            else:
                function.__globals__[name] = value

        variables = outer_variables(function)
        self._add_scope(f"{path} (variables)", variables, assign, depth, function)
        for value in variables.values():
            if isinstance(value, ModuleType) and is_users(value):
                self._add_python_module(value, names_mentioned(function.__code__), depth)
        self.add(
            f"{path} (defaults)", [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()], depth
        )

    def _add_python_module(self, module: ModuleType, names: set[str], depth: int) -> None:
        """Those of its variables that a function names, as in `config.alpha`."""
        path = f"module {module.__name__}"
        known = self.scopes[path].values if path in self.scopes else {}
        values = {name: value for name, value in vars(module).items() if name in names or name in known}
        self._add_scope(path, values, partial(_assign_if_known, module, values), depth)

    def _add_object(self, path: str, value: Any, depth: int) -> None:
        if accessors := _state_accessors(value):
            export, load = accessors
            with suppress(Exception):  # it only looks like something with a state
                self.scopes[path] = Scope({"state": export()}, lambda _, state: load(state), holds_copies=True)
        elif is_plain_object(value):
            slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
            attributes = {name: getattr(value, name) for name in slots if name[:2] != "__" and hasattr(value, name)}
            attributes |= getattr(value, "__dict__", {})
            self._add_scope(path, attributes, partial(_assign_attribute, value), depth, value)
        elif callable(value) and not type(value).__module__.startswith("treadle."):  # such as timm's Mixup
            attributes = getattr(value, "__dict__", {})
            settings = {name: each for name, each in attributes.items() if name[0] != "_" and type(each) in SCALARS}
            self.scopes[path] = Scope(settings, partial(_assign_if_known, value, settings), holder=value)
        self._add_methods(type(value), depth)

    def _add_methods(self, kind: type, depth: int) -> None:
        """A class's own attributes, and the outer variables that its methods read."""
        if id(kind) in self._seen or not is_users(kind) or issubclass(kind, (Enum, Dataset, Sampler)):
            return
        self._seen[id(kind)] = kind
        values = {name: value for name, value in vars(kind).items() if name[:2] != "__" and self.is_data(value)}
        self.scopes[f"class {kind.__qualname__}"] = Scope(values, partial(_assign_if_known, kind, values), holder=kind)
        for method in methods_of(kind):
            if method.__name__ != "__init__":
                self.add(method.__qualname__, method, depth + 1)


def has_state(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def is_plain_object(value: Any) -> bool:
    """Whether its attributes are all that it is, as with a namespace of settings."""
    is_plain_kind = is_users(type(value)) or isinstance(value, (SimpleNamespace, argparse.Namespace))
    return is_plain_kind and not has_state(value) and not isinstance(value, (Enum, Dataset, Sampler, list, tuple, dict))


def holds_only_scalars(container: Any) -> bool:
    kinds = set(map(type, container)) | (set(map(type, container.values())) if isinstance(container, dict) else set())
    return kinds.issubset(SCALARS)


def users_hooks(module: nn.Module) -> list[Any]:
    """A library puts its own hooks back when it needs them."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values(), *module._backward_hooks.values()]
    return [hook for hook in hooks if _is_users_callable(hook)]


def _is_users_callable(value: Any) -> bool:
    value = value.func if isinstance(value, partial) else getattr(value, "__func__", value)
    return is_users(value if isinstance(value, FunctionType) else type(value))


def _is_dense(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter):
        return False
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)


def _state_accessors(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """How to get and to set the state of a random generator, or of an object such as a scheduler."""
    if isinstance(value, (torch.Generator, np.random.RandomState)):
        return value.get_state, value.set_state
    if type(value) is random.Random:
        return value.getstate, value.setstate
    if isinstance(value, np.random.Generator):
        return lambda: value.bit_generator.state, partial(setattr, value.bit_generator, "state")
    if has_state(value) and not type(value).__module__.startswith("treadle."):
        return value.state_dict, value.load_state_dict
    return None


def _assign(variables: dict[Any, Any], name: Any, value: Any) -> None:
    if value is ABSENT:
        variables.pop(name, None)
    else:
        variables[name] = value


def _assign_in_module(module: nn.Module, name: str, value: Any) -> None:
    if name not in _OF_EVERY_MODULE and (value is ABSENT or name not in module._parameters):
        _assign(vars(module), name, value)


def _assign_attribute(holder: object, name: str, value: Any) -> None:
    if value is ABSENT:
        object.__delattr__(holder, name)
    else:
        object.__setattr__(holder, name, value)


def _assign_if_known(holder: object, known: Mapping[str, Any], name: str, value: Any) -> None:
    """A stranger's checkpoint may name any attribute."""
    if name in known and value is not ABSENT:
        setattr(holder, name, value)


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
