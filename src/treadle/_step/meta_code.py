"""Finding the user's code that may have run while a model was built on the meta device, by following its names."""

import dis
import inspect
import sys
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import NamedTuple

_OWN_PACKAGES = ("treadle", "torch")
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_MAX_REGISTRY_SIZE = 1000


class Code(NamedTuple):
    """A function or a script. Of one that is still running, it is the part that has run."""

    code: CodeType
    instructions: list[dis.Instruction]
    variables: Mapping[str, object]

    @property
    def names(self) -> list[str]:
        """The variables and attributes that it uses."""
        return list(dict.fromkeys(name for instruction in self.instructions for name in names_in(instruction)))


def names_in(instruction: dis.Instruction) -> tuple[str, ...]:
    """Return the variables or the attribute of an instruction. From Python 3.13 on, one may have two variables."""
    if instruction.opcode not in (*dis.hasname, *dis.haslocal, *dis.hasfree):
        return ()
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def code_run_so_far(classes: Collection[type], left_out: Collection[object]) -> Iterator[Code]:
    """Yield the constructors of a model's layers, the callers of this function, and all that those may call.

    Args:
        classes: The layers' classes. An installed package is searched only if it has one of them, or makes the Trainer.
        left_out: Functions that are not to be searched.
    """
    frames = [frame for frame in _callers() if _package_of(frame.f_globals) not in _OWN_PACKAGES]
    packages = {cls.__module__.partition(".")[0] for cls in classes}
    packages.update(_package_of(frame.f_globals) for frame in frames[:1])
    constructors = [inspect.unwrap(cls.__init__) for cls in _with_bases(classes)]  # type: ignore[misc]

    waiting = [_of_frame(frame) for frame in frames if _is_users(frame.f_code, frame.f_globals, packages)]
    seen = set(left_out)

    def add(functions: Iterable[object]) -> None:
        for function in functions:
            if isinstance(function, FunctionType) and function not in seen:
                seen.add(function)
                if _is_users(function.__code__, function.__globals__, packages):
                    waiting.append(_of_function(function))

    add(constructors)
    while waiting:
        code = waiting.pop()
        yield code
        waiting += _nested_in(code)
        names = code.names
        values = [code.variables[name] for name in names if name in code.variables]
        values += [sys.modules.get(step.argval) for step in code.instructions if step.opname == "IMPORT_NAME"]
        add(_functions_in([*values, *classes], names, visited=set()))


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame:
        yield frame
        frame = frame.f_back


def _package_of(module_variables: Mapping[str, object]) -> str:
    return str(module_variables.get("__name__")).partition(".")[0]


def _is_users(code: CodeType, module_variables: Mapping[str, object], packages: Collection[str]) -> bool:
    package = _package_of(module_variables)
    if package in _OWN_PACKAGES or package in sys.stdlib_module_names:
        return False
    return package in packages or _LIBRARY_FOLDERS.isdisjoint(PurePath(code.co_filename).parts)


def _with_bases(classes: Iterable[type]) -> list[type]:
    return list(dict.fromkeys(base for cls in classes for base in cls.__mro__))


def _of_frame(frame: FrameType) -> Code:
    done = [instruction for instruction in dis.get_instructions(frame.f_code) if instruction.offset <= frame.f_lasti]
    return Code(frame.f_code, done, ChainMap(dict(frame.f_locals), frame.f_globals))


def _of_function(function: FunctionType) -> Code:
    code = function.__code__
    enclosed = {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            enclosed[name] = cell.cell_contents
    return Code(code, list(dis.get_instructions(code)), ChainMap(enclosed, function.__globals__))


def _nested_in(outer: Code) -> list[Code]:
    """Return its lambdas, comprehensions and inner functions. Those that are variables by now are found by name."""
    nested = [instruction.argval for instruction in outer.instructions if isinstance(instruction.argval, CodeType)]
    unnamed = [code for code in nested if code.co_name not in outer.variables]
    return [Code(code, list(dis.get_instructions(code)), outer.variables) for code in unnamed]


def _functions_in(values: Iterable[object], names: Collection[str], visited: set[int]) -> Iterator[object]:
    """Yield the functions among the values, and among their attributes with one of the names."""
    for value in values:
        if id(value) not in visited:
            visited.add(id(value))
            if type(value) is FunctionType:
                yield value
            yield from _functions_in(_parts_of(value, names), names, visited)


def _parts_of(value: object, names: Collection[str]) -> list[object]:
    """Attributes are looked up statically, since `getattr` may run any code."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return list(filter(callable, value[:_MAX_REGISTRY_SIZE]))
    if isinstance(value, partial):
        return [value.func]
    if inspect.ismethod(value) or isinstance(value, (staticmethod, classmethod)):
        return [value.__func__]
    if isinstance(value, ModuleType):
        is_looked_up = "getattr" in names  # as in `getattr(models, name)`
        found = vars(value).items()
        return [part for name, part in found if name in names or (is_looked_up and type(part) is FunctionType)]
    if isinstance(value, type):
        return [vars(cls)[name] for cls in value.__mro__ for name in (*names, "__init__") if name in vars(cls)]
    if isinstance(value, FunctionType):
        return [*(value.__defaults__ or ()), vars(value).get("__wrapped__")]
    return [inspect.getattr_static(value, name, None) for name in (*names, "__wrapped__", "__call__")]
