"""Setting or deleting a variable wherever it lives: in a dict, a list, an object, a module or a closure.

Each function is a scope's `assign`, once its first arguments are bound. The names come from a checkpoint, which may be
a stranger's, so several of them ignore a name that the scope should not have.
"""

from collections.abc import Mapping
from types import FunctionType
from typing import Any

from torch import nn

from treadle._configs import omega
from treadle._engine.changes.user_code import cells_of, names_read

ABSENT = object()
"""The value of a variable that does not exist. Assigning it deletes the variable."""
BASE_MODULE_ATTRIBUTES = {*vars(nn.Module()), "_compiled_call_impl"}
"""The attributes that every `nn.Module` has, and that are torch's to manage."""


def set_entry(variables: dict[Any, Any], name: object, value: object) -> None:
    if value is ABSENT:
        variables.pop(name, None)
    else:
        variables[name] = value


def set_item(container: list[Any] | tuple[Any, ...] | dict[Any, Any], key: Any, value: object) -> None:
    """Set an item of a dict or a list. A list keeps its length, and a tuple is left as it is."""
    if isinstance(container, dict):
        set_entry(container, key, value)
    elif isinstance(container, list) and value is not ABSENT and key < len(container):
        container[key] = value


def set_config_entry(config: object, key: object, value: object) -> None:
    omega.set_stored_entry(config, key, value, delete=value is ABSENT)


def set_attribute(owner: object, name: str, value: object) -> None:
    """Bypass the class's own `__setattr__`, since it may be a frozen dataclass."""
    if value is ABSENT:
        object.__delattr__(owner, name)
    else:
        object.__setattr__(owner, name, value)


def set_known_attribute(owner: object, known: Mapping[str, object], name: str, value: object) -> None:
    """Set only an attribute that is among the `known` ones, and delete none."""
    if name in known and value is not ABSENT:
        setattr(owner, name, value)


def set_outer_variable(function: FunctionType, name: str, value: object) -> None:
    """Set a global or enclosing variable, if the function reads it."""
    if value is ABSENT or name not in names_read(function.__code__):
        return
    cells = cells_of(function)
    if name in cells:
        cells[name].cell_contents = value
    else:
        function.__globals__[name] = value


def set_module_attribute(module: nn.Module, name: str, value: object) -> None:
    """Set a plain attribute, unless it is one of torch's or would hide a parameter."""
    if name not in BASE_MODULE_ATTRIBUTES and (value is ABSENT or name not in module._parameters):
        set_entry(vars(module), name, value)


def set_module_flag(module: nn.Module, name: str, value: Any) -> None:
    """Set the module's `training`, or the `requires_grad` of the parameter called `name`."""
    if value is ABSENT:
        return
    if name == "training":
        module.training = value
    elif (param := module._parameters.get(name)) is not None:
        param.requires_grad = value


def set_module_buffer(module: nn.Module, name: str, value: Any) -> None:
    """Set a buffer. One that the module lacks is registered as non-persistent."""
    if value is not ABSENT and name not in module._buffers:
        vars(module).pop(name, None)
        module.register_buffer(name, value, persistent=False)
    else:
        set_entry(module._buffers, name, value)
