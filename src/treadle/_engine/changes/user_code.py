"""Looking into the user's functions: which are theirs, which outer variables they read, and a digest of their code."""

import dis
import hashlib
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import pairwise
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

_LIBRARY_FOLDERS = ("site-packages", "dist-packages")
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME")
_REPORTING_CALLS = ("print", "info", "warning", "sleep", "exit", "_exit", "kill", "raise_signal")
_RECORDING_METHODS = ("append", "extend")


def is_users(thing: type | FunctionType | ModuleType) -> bool:
    """Whether a class, a function or a module is the user's own, and not Python's, Treadle's or a library's."""
    if isinstance(thing, ModuleType):
        return _is_users_module(thing.__name__)
    name = thing.__globals__.get("__name__") if isinstance(thing, FunctionType) else thing.__module__
    return _is_users_module(str(name))


@cache
def _is_users_module(name: str) -> bool:
    if name.partition(".")[0] in ("treadle", "torch", *sys.builtin_module_names):
        return False
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    is_installed = file.startswith(sysconfig.get_path("stdlib")) or any(part in file for part in _LIBRARY_FOLDERS)
    return name == "__main__" or not is_installed


def methods_of(kind: type) -> Iterator[FunctionType]:
    """The functions that the user wrote in a class and its parents."""
    for parent in kind.__mro__:
        if is_users(parent):
            for member in vars(parent).values():
                function = getattr(member, "__func__", None) or getattr(member, "fget", member)
                if isinstance(function, FunctionType):
                    yield function


def outer_variables(function: FunctionType) -> dict[str, Any]:
    """The global and enclosing variables that a function reads, with their values."""
    cells = cells_of(function)
    values = {}
    for name in names_read(function.__code__):
        with suppress(ValueError, KeyError):  # it has no value yet, or it is a builtin
            values[name] = cells[name].cell_contents if name in cells else function.__globals__[name]
    return values


def cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


@lru_cache(4096)
def names_read(code: CodeType) -> tuple[str, ...]:
    """The global and enclosing variables whose values can affect what `code` does.

    A variable that it only writes to, as in `seen.append(x)` or `calls[0] += 1`, is the user's log and is left out.
    """
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    targets = {_start_of(each) for each in instructions if each.opname.startswith("STORE_")} - {None}
    names = [
        each.argval
        for each, following in pairwise(instructions)
        if each.opname in _LOADS
        if _start_of(each) not in targets
        if following.opname not in ("LOAD_ATTR", "LOAD_METHOD") or following.argval not in _RECORDING_METHODS
    ]
    names += [name for inner in code.co_consts if isinstance(inner, CodeType) for name in names_read(inner)]
    return tuple(dict.fromkeys(names))


def names_mentioned(code: CodeType) -> set[str]:
    """Every name and text in `code`, and so every attribute or key that it can read."""
    names = {*code.co_names, *code.co_freevars, *(each for each in code.co_consts if isinstance(each, str))}
    return names.union(*(names_mentioned(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def names_that_compute(code: CodeType) -> set[str]:
    """`names_mentioned`, without those that only decide whether to print, to raise or to exit."""
    instructions = list(dis.get_instructions(code))
    names: set[str] = set()
    in_statement: set[str] = set()
    for each in instructions:
        if isinstance(each.argval, CodeType):
            names |= names_that_compute(each.argval)
        elif each.opname.startswith("LOAD_") and isinstance(each.argval, str):
            in_statement.add(each.argval)
        elif each.opname.startswith(("STORE_", "POP_", "RETURN_")):
            is_branch = "JUMP" in each.opname
            branch = [inner for inner in instructions if is_branch and each.offset < inner.offset < each.argval]
            if not _only_reports(branch):
                names |= in_statement
            in_statement = set()
    return names | in_statement


def _only_reports(branch: list[dis.Instruction]) -> bool:
    reports = any(each.opname == "RAISE_VARARGS" or each.argval in _REPORTING_CALLS for each in branch)
    return reports and not any(each.opname.startswith(("STORE_", "RETURN_")) for each in branch)


class Uses(NamedTuple):
    """Names of attributes and outer variables."""

    tested: set[str]
    """In the condition of a branch."""
    overwritten: set[str]
    """Given a value that does not depend on the last, as in `self.size = len(x)`."""
    accumulated: set[str]
    """As in `self.calls += 1`."""


def uses_in(functions: Iterable[FunctionType]) -> Uses:
    uses = Uses(set(), set(), set())
    for function in functions:
        if function.__name__ == "__init__":
            continue
        in_statement: set[str] = set()
        for each in dis.get_instructions(function):
            if each.opname in (*_LOADS, "LOAD_ATTR") or (each.opname == "LOAD_CONST" and type(each.argval) is str):
                in_statement.add(each.argval)
            elif each.opname in ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL"):
                (uses.accumulated if each.argval in in_statement else uses.overwritten).add(each.argval)
            elif "JUMP" in each.opname and "IF" in each.opname:
                uses.tested.update(in_statement)
            if each.opname.startswith(("STORE_", "POP_")):
                in_statement = set()
    return uses


def _start_of(instruction: dis.Instruction) -> tuple[int | None, int] | None:
    """Where in the source an expression starts. An assignment's target starts where the variable within it does."""
    place = instruction.positions
    return None if place is None or place.col_offset is None else (place.lineno, place.col_offset)


def digest_of_code(functions: list[FunctionType]) -> str:
    """It ignores comments, docstrings, layout and the file's place. It holds within one minor version of Python."""
    return _digest(tuple(function.__code__ for function in functions))


@lru_cache(4096)
def _digest(codes: tuple[CodeType, ...]) -> str:
    text = repr([_operations(code) for code in codes])
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _operations(code: CodeType) -> list[object]:
    operations: list[object] = []
    for each in dis.get_instructions(code):
        if each.opname in ("NOP", "EXTENDED_ARG"):
            continue
        if isinstance(each.argval, CodeType):
            operations.append(_operations(each.argval))
        elif isinstance(each.argval, frozenset):  # its order differs between processes
            operations.append(sorted(map(repr, each.argval)))
        else:
            operations.append((each.opname, None if each.opcode in dis.hasjrel else repr(each.argval)))
    return operations
