"""Reading the bytecode of the user's functions: which outer variables they use, and a digest of their code."""

import dis
import hashlib
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache
from itertools import pairwise
from types import CellType, CodeType, FunctionType, ModuleType
from typing import NamedTuple

_LIBRARY_FOLDERS = ("site-packages", "dist-packages")
_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME")
_REPORTING_CALLS = ("print", "info", "warning", "sleep", "exit", "_exit", "kill", "raise_signal")
_APPENDING_METHODS = ("append", "extend")


def is_user_code(definition: type | FunctionType | ModuleType) -> bool:
    """Return whether a class, a function or a module is the user's own: not Python's, Treadle's or a library's."""
    if isinstance(definition, ModuleType):
        return _is_user_module(definition.__name__)
    if isinstance(definition, FunctionType):
        return _is_user_module(str(definition.__globals__.get("__name__")))
    return _is_user_module(str(definition.__module__))


@cache
def _is_user_module(name: str) -> bool:
    if name.partition(".")[0] in ("treadle", "torch", *sys.builtin_module_names):
        return False
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    is_installed = file.startswith(sysconfig.get_path("stdlib")) or any(part in file for part in _LIBRARY_FOLDERS)
    return name == "__main__" or not is_installed


def methods_of(cls: type) -> Iterator[FunctionType]:
    """Yield the functions that the user wrote in a class and its parents."""
    for parent in cls.__mro__:
        if is_user_code(parent):
            for member in vars(parent).values():
                function = getattr(member, "__func__", None) or getattr(member, "fget", member)  # unwraps decorators
                if isinstance(function, FunctionType):
                    yield function


def outer_variables(function: FunctionType) -> dict[str, object]:
    """Return the global and enclosing variables that a function reads, with their values."""
    cells = cells_of(function)
    values = {}
    for name in names_read(function.__code__):
        with suppress(ValueError, KeyError):  # it has no value yet, or it is a builtin
            values[name] = cells[name].cell_contents if name in cells else function.__globals__[name]
    return values


def cells_of(function: FunctionType) -> dict[str, CellType]:
    """Return the cells of a function's closure, by the names of their variables."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


@lru_cache(4096)
def names_read(code: CodeType) -> tuple[str, ...]:
    """Return the global and enclosing variables whose values can affect what `code` does.

    A variable that it only writes to, as in `seen.append(x)` or `calls[0] += 1`, is the user's log and is left out.
    """
    instructions = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    # An assignment's target starts where the variable within it does.
    target_starts = {_source_start(op) for op in instructions if op.opname.startswith("STORE_")} - {None}
    names = []
    for op, next_op in pairwise(instructions):
        if op.opname not in _VARIABLE_LOADS or _source_start(op) in target_starts:
            continue
        is_appended_to = next_op.opname in ("LOAD_ATTR", "LOAD_METHOD") and next_op.argval in _APPENDING_METHODS
        if not is_appended_to:
            names.append(op.argval)
    for nested in _nested_code(code):
        names += names_read(nested)
    return tuple(dict.fromkeys(names))


def names_mentioned(code: CodeType) -> set[str]:
    """Return every name and text in `code`, and so every attribute or key that it can read."""
    texts = [constant for constant in code.co_consts if isinstance(constant, str)]
    names = {*code.co_names, *code.co_freevars, *texts}
    for nested in _nested_code(code):
        names |= names_mentioned(nested)
    return names


def names_that_compute(code: CodeType) -> set[str]:
    """Return `names_mentioned`, without those that only decide whether to print, to raise or to exit."""
    instructions = list(dis.get_instructions(code))
    names: set[str] = set()
    in_statement: set[str] = set()
    for op in instructions:
        if isinstance(op.argval, CodeType):
            names |= names_that_compute(op.argval)
        elif op.opname.startswith("LOAD_") and isinstance(op.argval, str):
            in_statement.add(op.argval)
        elif op.opname.startswith(("STORE_", "POP_", "RETURN_")):  # the end of a statement, or of a condition
            if not ("JUMP" in op.opname and _skips_only_reporting(op, instructions)):
                names |= in_statement
            in_statement = set()
    return names | in_statement


def _skips_only_reporting(jump: dis.Instruction, instructions: list[dis.Instruction]) -> bool:
    """Return whether the branch that `jump` skips prints, raises or exits, and neither assigns nor returns."""
    branch = [op for op in instructions if jump.offset < op.offset < jump.argval]
    reports = any(op.opname == "RAISE_VARARGS" or op.argval in _REPORTING_CALLS for op in branch)
    return reports and not any(op.opname.startswith(("STORE_", "RETURN_")) for op in branch)


class NameUses(NamedTuple):
    """The names of attributes and outer variables, by how some functions use them."""

    tested: set[str]
    """Read in the condition of a branch."""
    overwritten: set[str]
    """Given a value that does not depend on the last, as in `self.size = len(x)`."""
    accumulated: set[str]
    """Given a value that depends on the last, as in `self.calls += 1`."""


def name_uses_in(functions: Iterable[FunctionType]) -> NameUses:
    """Return how these functions use attributes and outer variables. Any `__init__` is left out."""
    uses = NameUses(set(), set(), set())
    for function in functions:
        if function.__name__ != "__init__":
            for names, names_in_function in zip(uses, _name_uses_in_code(function.__code__), strict=True):
                names.update(names_in_function)
    return uses


@lru_cache(4096)  # every checkpoint asks again
def _name_uses_in_code(code: CodeType) -> NameUses:
    uses = NameUses(set(), set(), set())
    in_statement: set[str] = set()
    for op in dis.get_instructions(code):
        loads_text = op.opname == "LOAD_CONST" and type(op.argval) is str
        if op.opname in (*_VARIABLE_LOADS, "LOAD_ATTR") or loads_text:
            in_statement.add(op.argval)
        elif op.opname in ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL"):
            if op.argval in in_statement:
                uses.accumulated.add(op.argval)
            else:
                uses.overwritten.add(op.argval)
        elif "JUMP" in op.opname and "IF" in op.opname:
            uses.tested.update(in_statement)
        if op.opname.startswith(("STORE_", "POP_")):
            in_statement = set()
    return uses


def _nested_code(code: CodeType) -> list[CodeType]:
    """Return the code of the functions and comprehensions that are defined within `code`."""
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _source_start(instruction: dis.Instruction) -> tuple[int | None, int] | None:
    """Return the line and the column where an instruction's expression starts."""
    positions = instruction.positions
    if positions is None or positions.col_offset is None:
        return None
    return positions.lineno, positions.col_offset


def digest_of_code(functions: list[FunctionType]) -> str:
    """Return a digest of the functions' bytecode.

    It ignores comments, docstrings, layout and the file's path. It holds within one minor version of Python.
    """
    return _digest(tuple(function.__code__ for function in functions))


@lru_cache(4096)
def _digest(codes: tuple[CodeType, ...]) -> str:
    text = repr([_operations(code) for code in codes])
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _operations(code: CodeType) -> list[object]:
    """Return the instructions with their arguments, but without the targets of jumps."""
    operations: list[object] = []
    for op in dis.get_instructions(code):
        if op.opname in ("NOP", "EXTENDED_ARG"):
            continue
        if isinstance(op.argval, CodeType):
            operations.append(_operations(op.argval))
        elif isinstance(op.argval, frozenset):  # its order differs between processes
            operations.append(sorted(map(repr, op.argval)))
        else:
            operations.append((op.opname, None if op.opcode in dis.hasjrel else repr(op.argval)))
    return operations
