"""What makes a loss, an objective or an update function the same one at a resume: its name, code and constants."""

import sys
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from torch import nn

from treadle._engine.changes.scopes import ScopeSearch
from treadle._engine.changes.user_code import digest_of_code, is_users, names_mentioned, names_that_compute, uses_in
from treadle._step.loss_weights import LossWeighting

_CLOCKS = {"time", "perf_counter", "monotonic", "sleep", "datetime"}
_SIDE_MATTERS = {
    *("rank", "world", "gpu", "gpus", "device", "pid", "port", "host", "workers", "resume", "start", "time"),
    *("log", "print", "verbose", "debug", "out", "dir", "path", "file", "run", "id"),
}
"""Words in the names of values that may differ between two starts of one run, and that leave the loss as it is."""
_PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"


def describe_function(role: str, function: Any, model: nn.Module) -> dict[str, Any]:
    """Settings by name, for the `role` "loss" or "update". Code is compared only within one version of Python."""
    if function is None:
        return {}
    if torchs_own := LossWeighting(function).describe():
        return torchs_own
    search = ScopeSearch()
    search.skip_model(model)
    search.add(role, function)
    inner = function.func if isinstance(function, partial) else function
    kind = inner if hasattr(inner, "__qualname__") else type(inner)
    described: dict[str, Any] = {}
    if not str(getattr(kind, "__module__", "")).startswith("treadle."):  # a recipe's is known by its settings
        described[role] = {"kind": kind.__qualname__}
        settings = _settings_read(search) | _arguments(function, inner)
        described |= {f"{role} setting {name}": value for name, value in settings.items()}
    if search.functions:
        described[f"{role} code ({_PYTHON})"] = digest_of_code(search.functions)
    return described


def _arguments(function: Any, inner: Any) -> dict[str, Any]:
    """The numbers that it was built with."""
    found: dict[str, Any] = {}
    if isinstance(inner, FunctionType):
        code, defaults = inner.__code__, inner.__defaults__ or ()
        found |= zip(reversed(code.co_varnames[: code.co_argcount]), reversed(defaults), strict=False)
        found |= inner.__kwdefaults__ or {}
    elif not isinstance(inner, MethodType) and not is_users(type(inner)):
        attributes = getattr(inner, "__dict__", {})
        found |= {name: value for name, value in attributes.items() if name[0] != "_" and name != "training"}
    found |= function.keywords if isinstance(function, partial) else {}
    return {name: value for name, value in found.items() if isinstance(value, (int, float))}


def _settings_read(search: ScopeSearch) -> dict[str, Any]:
    """The values within reach that the user's code names and never assigns, such as `args.alpha` or a loss module."""
    mentioned = set().union(*(names_that_compute(function.__code__) for function in search.functions))
    uses = uses_in(search.functions)
    constant = mentioned - uses.overwritten - uses.accumulated
    reads_clock = any(_CLOCKS & names_mentioned(function.__code__) for function in search.functions)
    found: dict[str, list[Any]] = {}
    for scope in search.scopes.values():
        for name, value in scope.values.items():
            if scope.holds_flags or name not in constant or _SIDE_MATTERS & set(str(name).lower().split("_")):
                continue
            if (setting := _as_setting(value, reads_clock=reads_clock)) is not None:
                found.setdefault(name, []).append(setting)
    return {name: values if values[1:] else values[0] for name, values in found.items()}


def _as_setting(value: Any, *, reads_clock: bool) -> Any:
    if isinstance(value, (int, float)):
        is_time = abs(value) > 1e9 or (reads_clock and len(repr(value)) > 10)
        return None if is_time else value
    if isinstance(value, str):
        return value if value.replace("_", "").isalpha() else None  # a choice, and no path or dated name
    if isinstance(value, nn.Module) and next(value.parameters(), None) is None:
        return LossWeighting(value).describe().get("loss", type(value).__name__)
    if isinstance(value, (FunctionType, BuiltinFunctionType)):
        return value.__qualname__
    return None
