"""What makes a loss, an objective or an update function the same one at a resume: its name, code and constants."""

import sys
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from treadle._engine.losses import LossRule
from treadle._engine.scopes import Search
from treadle._engine.user_code import digest_of_code, outer_variables

_CLOCKS = {"time", "perf_counter", "monotonic", "sleep", "datetime"}
_PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"


def describe_function(role: str, function: Any, model: nn.Module) -> dict[str, Any]:
    """Settings by name, for the `role` "loss" or "update". Code is compared only within one version of Python."""
    if function is None:
        return {}
    if torchs_own := LossRule(function).describe():
        return torchs_own
    search = Search()
    search.skip_model(model)
    search.add(role, function)
    inner = function.func if isinstance(function, partial) else function
    kind = inner if hasattr(inner, "__qualname__") else type(inner)
    described: dict[str, Any] = {}
    if not str(getattr(kind, "__module__", "")).startswith("treadle."):  # a recipe's is known by its settings
        described[role] = {"kind": kind.__qualname__}
        described |= {f"{role} setting {name}": value for name, value in _constants(function, inner).items()}
    if search.functions:
        described[f"{role} code ({_PYTHON})"] = digest_of_code(search.functions)
    return described


def _constants(function: Any, inner: Any) -> dict[str, Any]:
    """The numbers that it was built with. Of outer variables only floats count: whole numbers often say when to log."""
    found: dict[str, Any] = {}
    if isinstance(inner, FunctionType):
        code, defaults = inner.__code__, inner.__defaults__ or ()
        if _CLOCKS.isdisjoint(code.co_names):
            found |= {name: value for name, value in outer_variables(inner).items() if isinstance(value, float)}
        found |= zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False)
        found |= inner.__kwdefaults__ or {}
    elif not isinstance(inner, MethodType):
        attributes = getattr(inner, "__dict__", {})
        found |= {name: value for name, value in attributes.items() if name[0] != "_" and name != "training"}
    found |= function.keywords if isinstance(function, partial) else {}
    return {name: value for name, value in found.items() if isinstance(value, (int, float))}
