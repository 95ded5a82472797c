"""What makes a loss, an objective or an update function the same one at a resume: its name, code and constants."""

import sys
from collections.abc import Callable
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, Literal, NamedTuple

from torch import nn

from treadle._engine.changes.scopes import ScopeSearch
from treadle._engine.changes.user_code import (
    digest_of_code,
    is_user_code,
    name_uses_in,
    names_mentioned,
    names_that_compute,
)
from treadle._engine.resume.config_entries import readable_values
from treadle._step.loss_weights import LossWeighting

Role = Literal["loss", "update", "val_objective"]
"""What the function is used as. An objective counts as a loss."""

_CLOCK_NAMES = {"time", "perf_counter", "monotonic", "sleep", "datetime"}
_INCIDENTAL_WORDS = {
    *("rank", "world", "gpu", "gpus", "device", "pid", "port", "host", "workers", "resume", "start", "time"),
    *("log", "print", "verbose", "debug", "out", "dir", "path", "file", "run", "id"),
}
"""Words in the names of values that may differ between two starts of one run, and that leave the loss as it is."""
_PYTHON_VERSION = f"Python {sys.version_info.major}.{sys.version_info.minor}"


class FunctionSignature(NamedTuple):
    entries: dict[str, Any]
    """Its entries in the run's signature."""
    setting_keys: frozenset[str] = frozenset()
    """The keys of those entries that are values which it reads, and not its name or its code."""


def setting_key(role: Role, name: str) -> str:
    """Return the key, in the run's signature, of a value that the function reads."""
    return f"{role} setting {name}"


def describe_function(role: Role, function: Callable[..., Any] | None, model: nn.Module) -> FunctionSignature:
    """Return what a resume compares of `function`. Code is compared only within one version of Python."""
    if function is None:
        return FunctionSignature({})
    if role == "loss" and (torch_loss_options := LossWeighting(function).describe()):
        return FunctionSignature(torch_loss_options)
    search = ScopeSearch()
    search.skip_model(model)
    search.add(role, function)
    inner = function.func if isinstance(function, partial) else function
    definition = inner if hasattr(inner, "__qualname__") else type(inner)
    entries: dict[str, Any] = {}
    settings = {}
    is_treadles_own = str(getattr(definition, "__module__", "")).startswith("treadle.")
    if not is_treadles_own:  # Treadle's own functions are known by the settings that they were made from
        entries[role] = {"kind": definition.__qualname__}
        values = _constants_read(search) | _numeric_arguments(function, inner)
        settings = {setting_key(role, name): value for name, value in values.items()}
        entries |= settings
    if search.functions:
        entries[f"{role} code ({_PYTHON_VERSION})"] = digest_of_code(search.functions)
    return FunctionSignature(entries, frozenset(settings))


def _numeric_arguments(function: object, inner: object) -> dict[str, int | float]:
    """Return the numbers that it was built with: defaults, a library object's attributes, a `partial`'s keywords."""
    arguments: dict[str, object] = {}
    if isinstance(inner, FunctionType):
        positional_names = inner.__code__.co_varnames[: inner.__code__.co_argcount]
        defaults = inner.__defaults__ or ()
        arguments.update(zip(reversed(positional_names), reversed(defaults), strict=False))
        arguments.update(inner.__kwdefaults__ or {})
    elif not isinstance(inner, MethodType) and not is_user_code(type(inner)):
        for name, value in getattr(inner, "__dict__", {}).items():
            if not name.startswith("_") and name != "training":
                arguments[name] = value
    if isinstance(function, partial):
        arguments.update(function.keywords)
    return {name: value for name, value in arguments.items() if isinstance(value, (int, float))}


def _constants_read(search: ScopeSearch) -> dict[str, object]:
    """Return the values that the user's code names and never assigns, such as `args.alpha` or a loss module.

    A name that occurs in several scopes has a list of values.
    """
    mentioned: set[str] = set()
    for function in search.functions:
        mentioned |= names_that_compute(function.__code__)
    uses = name_uses_in(search.functions)
    constant_names = mentioned - uses.overwritten - uses.accumulated
    reads_clock = any(_CLOCK_NAMES & names_mentioned(function.__code__) for function in search.functions)
    values_by_name: dict[str, list[object]] = {}
    for name, value in readable_values(search, constant_names):
        if name not in constant_names or _is_incidental(name):
            continue
        setting = _as_setting(value, reads_clock=reads_clock)
        if setting is not None:
            values_by_name.setdefault(name, []).append(setting)
    return {name: values if len(values) > 1 else values[0] for name, values in values_by_name.items()}


def _is_incidental(name: object) -> bool:
    return not _INCIDENTAL_WORDS.isdisjoint(str(name).lower().split("_"))


def _as_setting(value: object, *, reads_clock: bool) -> object:
    """Return the form in which `value` is compared, or None if it is no setting."""
    if isinstance(value, (int, float)):
        is_timestamp = abs(value) > 1e9 or (reads_clock and len(repr(value)) > 10)
        return None if is_timestamp else value
    if isinstance(value, str):
        is_choice = value.replace("_", "").isalpha()  # and so no path or dated name
        return value if is_choice else None
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, nn.Module) and next(value.parameters(), None) is None:
        return LossWeighting(value).describe().get("loss", type(value).__name__)
    if isinstance(value, (FunctionType, BuiltinFunctionType)):
        return value.__qualname__
    return None
