"""Which attributes the code that loads samples can read, going by the names in its bytecode.

A change to any other attribute, such as a step count in a shared `args`, is of no concern to the workers.
"""

import dis
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import NamedTuple

from treadle._data.changes.slots import Slot, is_library_module

_ALWAYS_CALLED = frozenset({"set_epoch", "forward"})
_READERS_OF_ANY_NAME = frozenset({"vars", "__dict__", "__getattribute__", "asdict", "astuple", "attrgetter", "eval"})


class AttributeUsage:
    """The names that some classes, modules and functions may read and set.

    It follows calls by name, from the special methods such as `__getitem__`, through all of the user's code.
    """

    def __init__(self, definitions: frozenset[object]) -> None:
        self.definitions = definitions
        self.assigned: set[str] = set()
        """The attributes that the user's loading code sets."""
        self._names_read = set(_ALWAYS_CALLED)
        self._reads_any_name = False
        self._seen: dict[int, object] = {}
        self._uncalled: list[tuple[str, object]] = []
        """Members of classes and modules, which are followed once their name is seen to be read."""
        for definition in definitions:
            self._follow(definition)
        while called := [member for name, member in self._uncalled if name in self._names_read]:
            self._uncalled = [(name, member) for name, member in self._uncalled if name not in self._names_read]
            for member in called:
                self._follow(member)

    def may_read(self, owner: object, name: str) -> bool:
        """Return whether the code may read `owner.name`. Any attribute of a library's object may be read."""
        is_users = isinstance(owner, (Namespace, SimpleNamespace)) or not is_library_module(type(owner).__module__)
        return self._reads_any_name or name in self._names_read or not is_users

    def _follow(self, value: object) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, FunctionType):
            self._follow_function(value)
        elif isinstance(value, type):
            for cls in value.__mro__:
                self._follow_class(cls)
        elif isinstance(value, ModuleType):
            if not is_library_module(value.__name__):
                self._uncalled += vars(value).items()
        else:
            self._follow(type(value))
            for wrapped in _wrapped_by(value):
                self._follow(wrapped)

    def _follow_class(self, cls: type) -> None:
        if is_library_module(cls.__module__):
            self._names_read |= _names_in_library_class(cls)
            return
        for name, member in vars(cls).items():
            if name.startswith("__") and name not in ("__init__", "__post_init__", "__repr__", "__eq__"):
                self._follow(member)
            else:
                self._uncalled.append((name, member))

    def _follow_function(self, function: FunctionType) -> None:
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it is empty
                self._follow(cell.cell_contents)
        read, assigned, computes_a_name = _names_in(function.__code__)
        self._names_read |= read
        if is_library_module(function.__globals__.get("__name__")):
            return
        self.assigned |= assigned
        self._reads_any_name |= computes_a_name or not read.isdisjoint(_READERS_OF_ANY_NAME)
        for name in read & sys.modules.keys():  # it may import them itself
            self._follow(sys.modules[name])
        for name in read & function.__globals__.keys():
            value = function.__globals__[name]
            self._follow(value)
            if isinstance(value, type) and not is_library_module(value.__module__):  # it may make one
                self._follow(value.__init__)  # type: ignore[misc]


def definitions_in(slots: Iterable[Slot]) -> frozenset[object]:
    """Return the classes, modules and functions within the slots. A method is found by way of its class."""
    values = (slot.value for slot in slots if not slot.is_method)
    return frozenset(value if isinstance(value, (type, FunctionType, ModuleType)) else type(value) for value in values)


def _wrapped_by(member: object) -> Iterator[object]:
    """Yield the function within a property, a static method, a partial or a cache."""
    for name in ("fget", "__func__", "func", "__wrapped__"):
        with suppress(AttributeError):
            yield object.__getattribute__(member, name)


@cache
def _names_in_library_class(cls: type) -> frozenset[str]:
    """Return every name and text in a class's methods, any of which may be an attribute of a user's subclass."""
    members = [candidate for member in vars(cls).values() for candidate in (member, *_wrapped_by(member))]
    codes = [member.__code__ for member in members if isinstance(member, FunctionType)]
    names: set[str] = set()
    while codes:
        code = codes.pop()
        names.update(code.co_names, (constant for constant in code.co_consts if isinstance(constant, str)))
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return frozenset(names - {"__init__"})


class _CodeNames(NamedTuple):
    read: frozenset[str]
    """The names and texts that the code loads."""
    assigned: frozenset[str]
    """The attributes that it sets."""
    computes_a_name: bool
    """Whether it may give `getattr` a name that is not in the code."""


@cache
def _names_in(code: CodeType) -> _CodeNames:
    """Return the names in a function's code, and in the functions that are defined within it."""
    read: set[str] = set()
    assigned: set[str] = set()
    joins_text = False
    for instruction in dis.get_instructions(code):
        if instruction.opname.startswith(("LOAD_", "IMPORT_")) and "FAST" not in instruction.opname:
            values = instruction.argval if type(instruction.argval) is tuple else [instruction.argval]
            read.update(value for value in values if isinstance(value, str))
        elif instruction.opname == "STORE_ATTR":
            assigned.add(instruction.argval)
        elif instruction.opname == "BUILD_STRING":
            joins_text = True
    has_text = any(isinstance(constant, str) and constant.isidentifier() for constant in code.co_consts)
    computes_a_name = "getattr" in read and (joins_text or not has_text) and code.co_name != "__getattr__"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = _names_in(constant)
            read |= inner.read
            assigned |= inner.assigned
            computes_a_name |= inner.computes_a_name
    return _CodeNames(frozenset(read), frozenset(assigned), computes_a_name)
