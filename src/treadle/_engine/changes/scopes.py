"""Finding the variables in which a training job keeps values outside of its `state_dict`.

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
from treadle._configs import omega
from treadle._engine.changes import setters
from treadle._engine.changes.user_code import is_user_code, methods_of, names_mentioned, outer_variables

SCALARS = (type(None), bool, int, float, str)

Setter = Callable[[Any, Any], object]
"""Takes a variable's name and its new value. With `ABSENT` it deletes the variable."""

_OTHER_LEAF_TYPES = (bytes, PurePath, torch.dtype, torch.device)
_SEQUENCE_TYPES = (list, tuple, torch.Size, set, frozenset, deque)
_MAPPING_TYPES = (dict, OrderedDict, Counter, defaultdict)
_DEFAULTDICT_FACTORIES = (int, float, list, dict, set)
_MAX_DATA_ITEMS = 100_000
_MAX_ITEMS_TO_SEARCH = 1000  # a longer list of objects is a table of data
_MAX_DEPTH = 12
_BASE_OPTIMIZER_ATTRIBUTES = {"state", "param_groups", "defaults", "step"}
_TORCH_BOOKKEEPING_PREFIXES = ("_optimizer_", "_opt_called", "_warned_", "_zero_grad_", "_step_supports_")


@dataclass(frozen=True)
class Scope:
    """Variables that live together, such as one module's attributes or the variables that one function reads."""

    values: Mapping[Any, object]
    """The variables, by name. The items of a list or a dict go by their index or key."""
    assign: Setter
    holds_flags: bool = False
    """Whether these steer training and no result: `training`, `requires_grad`, or an optimizer's own attributes."""
    holds_copies: bool = False
    """Whether the values were exported from an object, so that changing them in place would do nothing."""
    owner: object = None
    """The module, object or function whose variables these are."""
    belongs_to_callback: bool = False
    """Whether only a callback or a schedule reaches it."""


class ScopeSearch:
    """One walk over a job's objects, which does not enter the `skipped` ones.

    Each scope is named by the first path that led to it. Checkpoints store those names.
    """

    def __init__(self, skipped: Iterable[object] = ()) -> None:
        self.scopes: dict[str, Scope] = {}
        self.modules: dict[str, nn.Module] = {}
        """The outermost modules that were found outside the model."""
        self.functions: list[FunctionType] = []
        """The user's own functions that were found."""
        self._visited: dict[int, object] = {id(value): value for value in skipped}  # held, so that no id is reused
        self._weight_ids: set[int] = set()
        self._weight_storages: set[int] = set()

    def add_model(self, model: nn.Module) -> None:
        """Add the model's modules, without the parameters and persistent buffers, which its weights hold."""
        self.skip_model(model)
        for name, module in model.named_modules():
            is_wrapper = "_orig_mod" in module._modules or "_checkpoint_wrapped_module" in module._modules
            if not is_wrapper:
                self._add_module(f"model.{plain_name(name)}".rstrip("."), module, 0, is_in_weights=True)

    def skip_model(self, model: nn.Module) -> None:
        """Keep the search out of the model's modules and weights, whatever else refers to them."""
        for module in model.modules():
            self._visited[id(module)] = module
            non_persistent = module._non_persistent_buffers_set
            buffers = [buffer for name, buffer in module._buffers.items() if name not in non_persistent]
            for tensor in (*module._parameters.values(), *buffers):
                if tensor is None:
                    continue
                self._weight_ids.add(id(tensor))
                if _is_dense(tensor) and tensor.numel():
                    self._weight_storages.add(tensor.untyped_storage().data_ptr())

    def add_optimizer(self, path: str, optimizer: object) -> None:
        """Add the attributes that its `state_dict` leaves out. Torch's own optimizers have none that matter."""
        if type(optimizer).__module__.startswith("torch."):
            return
        attributes = getattr(optimizer, "__dict__", {})
        values = {}
        for name, value in attributes.items():
            is_from_torch = name in _BASE_OPTIMIZER_ATTRIBUTES or name.startswith(_TORCH_BOOKKEEPING_PREFIXES)
            if not is_from_torch and self.is_data(value):
                values[name] = value
        self.scopes[path] = Scope(values, partial(setters.set_entry, attributes), holds_flags=True)

    def add_callback(self, path: str, callback: object, function: object = None) -> None:
        """Add the outer variables of its hooks, and its public attributes that are functions or have a `state_dict`.

        `function` is the user's function that a schedule wraps.
        """
        earlier_paths = set(self.scopes)
        self._add_class(type(callback), 0)
        self.add(path, function)
        for name, value in getattr(callback, "__dict__", {}).items():
            if not name.startswith("_") and (
                has_state(value) or isinstance(value, FunctionType) or omega.is_omegaconf(value)
            ):
                self.add(f"{path}.{name}", value)
        for new_path in self.scopes.keys() - earlier_paths:
            self.scopes[new_path] = replace(self.scopes[new_path], belongs_to_callback=True)

    def add(self, path: str, value: Any, depth: int = 0) -> None:
        """Add the scopes within any object."""
        if depth > _MAX_DEPTH or id(value) in self._visited:
            return
        if isinstance(value, (ModuleType, Enum, Tensor, np.ndarray)):
            return
        if isinstance(value, type):
            self._add_class(value, depth)
            return
        self._visited[id(value)] = value
        if isinstance(value, nn.Module):
            self._add_outside_module(path, value, depth)
        elif isinstance(value, FunctionType):
            self._add_function(path, value, depth)
        elif isinstance(value, MethodType):
            self.add(path, value.__self__, depth)
        elif isinstance(value, partial):
            self.add(path, value.func, depth)
            self._add_scope(f"{path}.keywords", dict(value.keywords), partial(setters.set_entry, value.keywords), depth)
            self.add(f"{path}.args", value.args, depth)
        elif isinstance(value, (list, tuple, dict)):
            self._add_container(path, value, depth)
        elif omega.is_omegaconf(value):
            self._add_scope(path, omega.stored_entries(value), partial(setters.set_config_entry, value), depth, value)
        elif not isinstance(value, (Dataset, DataLoader, Sampler)):  # the data loading tracks those
            self._add_object(path, value, depth)

    def is_data(self, value: Any) -> bool:
        """Return whether a checkpoint can hold this as one value: numbers, text, tensors, and containers of them."""
        if type(value) in SCALARS:
            return True
        if isinstance(value, Tensor):
            return self._is_plain_tensor(value)
        pending = [value]
        for _ in range(_MAX_DATA_ITEMS):
            if not pending:
                return True
            item = pending.pop()
            if type(item) in _SEQUENCE_TYPES or type(item) in _MAPPING_TYPES:
                if len(item) > _MAX_DATA_ITEMS or getattr(item, "default_factory", int) not in _DEFAULTDICT_FACTORIES:
                    return False
                if not holds_only_scalars(item):
                    pending.extend(item)
                    if isinstance(item, dict):
                        pending.extend(item.values())
            elif not self._is_data_leaf(item):
                return False
        return False

    def _is_data_leaf(self, item: object) -> bool:
        """Return whether this can be saved as a part of the container that holds it."""
        if isinstance(item, Tensor):  # one that an optimizer may hold must be restored by itself, in place
            is_trainable = isinstance(item, nn.Parameter) or (item.is_leaf and item.requires_grad)
            return self._is_plain_tensor(item) and not is_trainable
        if type(item) is np.ndarray or isinstance(item, np.generic):
            return item.dtype.kind in "biufc" and not isinstance(item.base, np.memmap)
        return type(item) in SCALARS or isinstance(item, _OTHER_LEAF_TYPES)

    def _is_plain_tensor(self, tensor: Tensor) -> bool:
        """Return whether it is dense, and neither a weight nor a view of one: writing to that would change it."""
        if not _is_dense(tensor) or id(tensor) in self._weight_ids:
            return False
        return tensor.untyped_storage().data_ptr() not in self._weight_storages

    def _add_scope(
        self, path: str, values: dict[Any, object], assign: Setter, depth: int, owner: object = None
    ) -> None:
        """Add a scope, and search on within those of its values that are not plain data."""
        self.scopes[path] = Scope(values, assign, owner=owner)
        for name, value in values.items():
            if not self.is_data(value):
                self.add(f"{path}.{name}", value, depth + 1)

    def _add_container(self, path: str, container: list[Any] | tuple[Any, ...] | dict[Any, Any], depth: int) -> None:
        if len(container) > _MAX_ITEMS_TO_SEARCH:
            return
        items = container.items() if isinstance(container, dict) else enumerate(container)
        values = {key: item for key, item in items if type(key) in SCALARS}
        self._add_scope(path, values, partial(setters.set_item, container), depth, container)

    def _add_outside_module(self, path: str, root: nn.Module, depth: int) -> None:
        """Add a module that is no part of the model, such as a loss or a teacher, with its submodules."""
        self.modules[path] = root
        for name, module in root.named_modules():
            if module is root or id(module) not in self._visited:
                self._visited[id(module)] = module
                self._add_module(f"{path}.{name}".rstrip("."), module, depth, is_in_weights=False)

    def _add_module(self, path: str, module: nn.Module, depth: int, *, is_in_weights: bool) -> None:
        """Add one module's flags, buffers, parameters, attributes, hooks and class, but not its submodules."""
        params = {name: param for name, param in module._parameters.items() if param is not None}
        flags = {"training": module.training} | {name: param.requires_grad for name, param in params.items()}
        self.scopes[f"{path} (flags)"] = Scope(flags, partial(setters.set_module_flag, module), holds_flags=True)

        buffers = dict(module._buffers)
        if is_in_weights:
            buffers = {name: buffer for name, buffer in buffers.items() if name in module._non_persistent_buffers_set}
        self.scopes[f"{path} (buffers)"] = Scope(buffers, partial(setters.set_module_buffer, module), owner=module)
        if not is_in_weights:
            self.scopes[f"{path} (parameters)"] = Scope(params, partial(setters.set_entry, module._parameters))

        attributes = {name: value for name, value in vars(module).items() if name not in setters.BASE_MODULE_ATTRIBUTES}
        if not is_user_code(
            type(module)
        ):  # a library's private flag notes that it has set something up, such as its hooks
            attributes = {
                name: value for name, value in attributes.items() if not (name.startswith("_") and type(value) is bool)
            }
        self._add_scope(path, attributes, partial(setters.set_module_attribute, module), depth, module)

        for index, hook in enumerate(user_hooks(module)):
            self.add(f"{path} (hook {index})", hook, depth + 1)
        self._add_class(type(module), depth)

    def _add_function(self, path: str, function: FunctionType, depth: int) -> None:
        """Add the outer variables that one of the user's functions reads, and its default arguments."""
        if not is_user_code(function):
            self.add(path, getattr(function, "__wrapped__", None), depth + 1)  # as under `torch.no_grad()`
            return
        self.functions.append(function)
        variables = outer_variables(function)
        assign = partial(setters.set_outer_variable, function)
        self._add_scope(f"{path} (variables)", variables, assign, depth, function)
        for value in variables.values():
            if isinstance(value, ModuleType) and is_user_code(value):
                self._add_python_module(value, names_mentioned(function.__code__), depth)
        positional_defaults = function.__defaults__ or ()
        keyword_defaults = function.__kwdefaults__ or {}
        self.add(f"{path} (defaults)", [*positional_defaults, *keyword_defaults.values()], depth)

    def _add_python_module(self, module: ModuleType, names: set[str], depth: int) -> None:
        """Add those of its variables that a function names, as in `config.alpha`."""
        path = f"module {module.__name__}"
        earlier_values = self.scopes[path].values if path in self.scopes else {}
        values = {name: value for name, value in vars(module).items() if name in names or name in earlier_values}
        self._add_scope(path, values, partial(setters.set_known_attribute, module, values), depth)

    def _add_object(self, path: str, instance: object, depth: int) -> None:
        """Add an object's state, or else its attributes, or else the public settings of a library's callable."""
        if accessors := _state_accessors(instance):
            get_state, set_state = accessors
            with suppress(Exception):  # it only looks like something with a state
                self.scopes[path] = Scope({"state": get_state()}, lambda _, state: set_state(state), holds_copies=True)
        elif is_plain_object(instance):
            self._add_scope(path, _attributes_of(instance), partial(setters.set_attribute, instance), depth, instance)
        elif callable(instance) and not type(instance).__module__.startswith("treadle."):  # such as timm's Mixup
            settings = {
                name: value
                for name, value in getattr(instance, "__dict__", {}).items()
                if not name.startswith("_") and type(value) in SCALARS
            }
            assign = partial(setters.set_known_attribute, instance, settings)
            self.scopes[path] = Scope(settings, assign, owner=instance)
        self._add_class(type(instance), depth)

    def _add_class(self, cls: type, depth: int) -> None:
        """Add the attributes of one of the user's classes, and the outer variables that its methods read."""
        if id(cls) in self._visited or not is_user_code(cls) or issubclass(cls, (Enum, Dataset, Sampler)):
            return
        self._visited[id(cls)] = cls
        values = {name: value for name, value in vars(cls).items() if not name.startswith("__") and self.is_data(value)}
        assign = partial(setters.set_known_attribute, cls, values)
        self.scopes[f"class {cls.__qualname__}"] = Scope(values, assign, owner=cls)
        for method in methods_of(cls):
            if method.__name__ != "__init__":
                self.add(method.__qualname__, method, depth + 1)


def has_state(value: object) -> bool:
    """Return whether its class has `state_dict` and `load_state_dict`."""
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def is_plain_object(value: object) -> bool:
    """Return whether its attributes are all that it is, as with a namespace of settings."""
    has_plain_class = is_user_code(type(value)) or isinstance(value, (SimpleNamespace, argparse.Namespace))
    if not has_plain_class or has_state(value):
        return False
    return not isinstance(value, (Enum, Dataset, Sampler, list, tuple, dict))


def holds_only_scalars(container: Iterable[object]) -> bool:
    """Return whether all items, or all keys and values, are scalars."""
    types = set(map(type, container))
    if isinstance(container, dict):
        types.update(map(type, container.values()))
    return types.issubset(SCALARS)


def user_hooks(module: nn.Module) -> list[Callable[..., object]]:
    """Return the module's hooks that the user wrote. A library puts its own back when it needs them."""
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values(), *module._backward_hooks.values()]
    return [hook for hook in hooks if _is_user_callable(hook)]


def _is_user_callable(hook: object) -> bool:
    function = hook.func if isinstance(hook, partial) else getattr(hook, "__func__", hook)
    return is_user_code(function if isinstance(function, FunctionType) else type(function))


def _attributes_of(instance: object) -> dict[str, object]:
    """Return the attributes in its `__slots__` and in its `__dict__`."""
    attributes = {}
    for cls in type(instance).__mro__:
        for name in vars(cls).get("__slots__", ()):
            if not name.startswith("__") and hasattr(instance, name):
                attributes[name] = getattr(instance, name)
    attributes.update(getattr(instance, "__dict__", {}))
    return attributes


def _is_dense(tensor: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter):
        return False
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)


def _state_accessors(value: Any) -> tuple[Callable[[], object], Callable[[Any], object]] | None:
    """Return the getter and the setter of the state of a random generator, or of an object such as a scheduler."""
    if isinstance(value, (torch.Generator, np.random.RandomState)):
        return value.get_state, value.set_state
    if type(value) is random.Random:
        return value.getstate, value.setstate
    if isinstance(value, np.random.Generator):
        return lambda: value.bit_generator.state, partial(setattr, value.bit_generator, "state")
    if has_state(value) and not type(value).__module__.startswith("treadle."):
        return value.state_dict, value.load_state_dict
    return None
