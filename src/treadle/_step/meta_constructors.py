"""Telling from its code whether a module's constructor initialises weights, which on the meta device has no effect.

A tensor's version counter misses much of that: a write through `.data` is not counted, `nn.init.trunc_normal_` returns
at once on the meta device, and there a Hugging Face model skips its whole initialisation.
"""

import inspect
import re
from collections.abc import Callable, Iterable

from torch import nn

_RESET_METHODS = ("reset_parameters", "_reset_parameters")
INITIALISER = re.compile(r"(\w*normal|\w*uniform|zeros?|ones|constant|fill|copy|mul|div|eye|dirac|orthogonal|sparse)_")
"""The names of the functions and methods that set a tensor's values in place."""
_INITIALISING_NAME = re.compile(
    rf"{INITIALISER.pattern}|apply|post_init|\w*init\w*_(weights?|params|parameters)|_?weights?_init"
)


def reset_method(module: nn.Module) -> Callable[[], object] | None:
    """Return the module's `reset_parameters`, which attention layers call `_reset_parameters`."""
    return next((getattr(module, name) for name in _RESET_METHODS if hasattr(module, name)), None)


def reset_functions(classes: Iterable[type]) -> list[object]:
    """Return the classes' `reset_parameters`, and the methods that those call. The Trainer runs them again."""
    functions: list[object] = []
    for cls in classes:
        resets = [vars(base)[name] for base in cls.__mro__ for name in _RESET_METHODS if name in vars(base)]
        called = [getattr(cls, name, None) for reset in resets for name in _names_used_by(reset)]
        functions += map(inspect.unwrap, filter(inspect.isfunction, resets + called))
    return functions


def is_reset_by_constructor(module: nn.Module) -> bool:
    names = [name for cls in type(module).__mro__ for name in _names_used_by(vars(cls).get("__init__"))]
    return any(name in _RESET_METHODS for name in names)


def initialising_call(module: nn.Module) -> str | None:
    """Return a call, such as `GPT.__init__ calls apply`, that the constructor makes and `reset_parameters` does not."""
    repeated = _names_used_by(reset_method(module))
    for cls in type(module).__mro__:
        if cls.__module__.startswith("torch."):
            continue
        for name in _names_used_by(vars(cls).get("__init__")):
            if _INITIALISING_NAME.fullmatch(name) and name not in repeated:
                return f"{cls.__name__}.__init__ calls {name}"
    return None


def _names_used_by(function: Callable[..., object] | None) -> tuple[str, ...]:
    """Return the globals and attributes that a function's code names."""
    code = getattr(inspect.unwrap(function), "__code__", None) if function else None
    return code.co_names if code else ()
