"""Which attributes the code that loads samples can read, judged by the names that it mentions.

A change to any other attribute, such as a step count in a shared `args`, is of no concern to the workers.
"""

import dis
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from treadle._data.changes.reach import Slot, is_library

_ALWAYS_CALLED = frozenset({"set_epoch", "forward"})
_READERS_OF_ANY_NAME = frozenset({"vars", "__dict__", "__getattribute__", "asdict", "astuple", "attrgetter", "eval"})


class Mentions:
    """Follows the calls by name, from the special methods such as `__getitem__`, through all of the user's code."""

    def __init__(self, sources: frozenset[Any]) -> None:
        self.sources = sources
        self.assigned: set[str] = set()
        """The attributes that the user's loading code sets."""
        self._read = set(_ALWAYS_CALLED)
        self._reads_any_name = False
        self._seen: dict[int, Any] = {}
        self._uncalled: list[tuple[str, Any]] = []
        for source in sources:
            self._follow(source)
        while called := [member for name, member in self._uncalled if name in self._read]:
            self._uncalled = [(name, member) for name, member in self._uncalled if name not in self._read]
            for member in called:
                self._follow(member)

    def may_read(self, owner: Any, name: str) -> bool:
        is_users = isinstance(owner, (Namespace, SimpleNamespace)) or not is_library(type(owner).__module__)
        return self._reads_any_name or name in self._read or not is_users

    def _follow(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, FunctionType):
            self._follow_function(value)
        elif isinstance(value, type):
            for kind in value.__mro__:
                self._follow_class(kind)
        elif isinstance(value, ModuleType):
            self._uncalled += () if is_library(value.__name__) else list(vars(value).items())
        else:
            self._follow(type(value))
            for wrapped in _wrapped_by(value):
                self._follow(wrapped)

    def _follow_class(self, kind: type) -> None:
        if is_library(kind.__module__):
            self._read |= _names_in_library_class(kind)
            return
        for name, member in vars(kind).items():
            if name.startswith("__") and name not in ("__init__", "__post_init__", "__repr__", "__eq__"):
                self._follow(member)
            else:
                self._uncalled.append((name, member))

    def _follow_function(self, function: FunctionType) -> None:
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                self._follow(cell.cell_contents)
        read, assigned, computes_a_name = _names_in(function.__code__)
        self._read |= read
        if is_library(function.__globals__.get("__name__")):
            return
        self.assigned |= assigned
        self._reads_any_name |= computes_a_name or not read.isdisjoint(_READERS_OF_ANY_NAME)
        for name in read & sys.modules.keys():  # it may import them itself
            self._follow(sys.modules[name])
        for value in (function.__globals__[name] for name in read & function.__globals__.keys()):
            self._follow(value)
            if isinstance(value, type) and not is_library(value.__module__):  # it may make one
                self._follow(value.__init__)  # type: ignore[misc]


def sources_in(slots: Iterable[Slot]) -> frozenset[Any]:
    """The classes, modules and functions within the slots. A method is found by way of its class."""
    values = (slot.value for slot in slots if not slot.is_method)
    return frozenset(value if isinstance(value, (type, FunctionType, ModuleType)) else type(value) for value in values)


def _wrapped_by(member: Any) -> Iterator[Any]:
    """The function within a property, a static method, a partial or a cache."""
    for name in ("fget", "__func__", "func", "__wrapped__"):
        with suppress(AttributeError):
            yield object.__getattribute__(member, name)


@cache
def _names_in_library_class(kind: type) -> frozenset[str]:
    members = [each for member in vars(kind).values() for each in (member, *_wrapped_by(member))]
    codes = [member.__code__ for member in members if isinstance(member, FunctionType)]
    names: set[str] = set()
    while codes:
        code = codes.pop()
        names.update(code.co_names, (constant for constant in code.co_consts if isinstance(constant, str)))
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return frozenset(names - {"__init__"})


@cache
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str], bool]:
    """The names and texts that it reads, the attributes that it sets, and whether it may make up a name to get."""
    steps = list(dis.get_instructions(code))
    loaded = [
        step.argval for step in steps if step.opname.startswith(("LOAD_", "IMPORT_")) and "FAST" not in step.opname
    ]
    read = {name for each in loaded for name in (each if type(each) is tuple else [each]) if isinstance(name, str)}
    assigned = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    has_text = any(isinstance(constant, str) and constant.isidentifier() for constant in code.co_consts)
    joins_text = any(step.opname == "BUILD_STRING" for step in steps)
    computes_a_name = "getattr" in read and (joins_text or not has_text) and code.co_name != "__getattr__"
    for inner in (constant for constant in code.co_consts if isinstance(constant, CodeType)):
        inner_read, inner_assigned, inner_computes = _names_in(inner)
        read |= inner_read
        assigned |= inner_assigned
        computes_a_name |= inner_computes
    return frozenset(read), frozenset(assigned), computes_a_name
