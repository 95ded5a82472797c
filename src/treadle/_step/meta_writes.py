"""Finding, in the code that has built a model on the meta device, the statements that write to its tensors.

Many writes leave no trace on a meta tensor: one through `.data` is not counted, `trunc_normal_` and `orthogonal_`
return at once, and a copy forgets what was done to its original. Only the code can tell of those.
"""

import dis
import itertools
import re
from collections.abc import Collection, Iterator

from torch import nn

from treadle._step.meta_code import Code, code_run_so_far, names_in
from treadle._step.meta_constructors import INITIALISER, reset_functions

_SKIPPED_ON_META = {"trunc_normal_", "orthogonal_", "dirac_", "sparse_"}
_IN_PLACE = re.compile(r"(?!requires_grad_)[a-z]\w*[a-z]_")
_ACCESSOR = re.compile(r"(named_|get_)?(parameters?|buffers?)|state_dict")
_STATEMENT_ENDS = ("POP_TOP", "STORE_", "RETURN_", "POP_JUMP_")
_ITEM_STORES = ("STORE_SUBSCR", "STORE_SLICE")
_WAYS_TO_META_DEVICE = ("meta", "init_empty_weights")

Statement = list[dis.Instruction]


def find_write_in_code(layers: Collection[nn.Module], tensor_names: Collection[str]) -> str | None:
    """Name a statement outside of `reset_parameters` that may have written to the layers' tensors, if there is one.

    Code that cannot be found may have done so too, which is then what this says.

    Args:
        layers: The tensors' owners, and their parents.
        tensor_names: The attributes that hold the tensors, such as `weight`.
    """
    classes = list(dict.fromkeys(map(type, layers)))
    has_seen_building = False
    for code in code_run_so_far(classes, left_out=reset_functions(classes)):
        if write := _first_write(code, tensor_names):
            return write
        has_seen_building |= any(instruction.argval in _WAYS_TO_META_DEVICE for instruction in code.instructions)
    if has_seen_building:
        return None
    return "the Trainer cannot see the code that built it, such as an earlier cell of a notebook"


def _first_write(code: Code, tensor_names: Collection[str]) -> str | None:
    tensors = set(tensor_names)
    arguments = set(code.code.co_varnames[: code.code.co_argcount]) - {"self"}
    for statement in _statements(code.instructions):
        names = [name for instruction in statement for name in names_in(instruction)]
        has_tensor = any(name in tensors or _ACCESSOR.fullmatch(name) for name in names)
        if action := _write_in(statement, names, tensors, has_tensor=has_tensor, arguments=arguments):
            line = statement[-1].positions and statement[-1].positions.lineno
            return f"{code.code.co_qualname} {action} ({code.code.co_filename}, line {line})"
        if has_tensor:
            tensors.update(_variables_set_by(statement))
    return None


def _write_in(
    statement: Statement, names: list[str], tensors: set[str], *, has_tensor: bool, arguments: set[str]
) -> str | None:
    """Return how a statement writes to a tensor, in words. Of a function's `arguments`, any may be a tensor."""
    if "grad" in names or _is_import(statement):
        return None
    for name in names:
        if name in _SKIPPED_ON_META or (has_tensor and INITIALISER.fullmatch(name)):
            return f"calls {name}"
    last = statement[-1]
    stored_attribute = last.argval if last.opname == "STORE_ATTR" else None
    if "data" in names and "utils" not in names:
        takes_data_of_tensor = any(one in tensors and other == "data" for one, other in itertools.pairwise(names))
        writes = stored_attribute == "data" or last.opname in _ITEM_STORES or any(map(_IN_PLACE.fullmatch, names))
        takes_data_of_argument = any(one in arguments and other == "data" for one, other in itertools.pairwise(names))
        if takes_data_of_tensor or (writes and (has_tensor or takes_data_of_argument)):
            return "reaches a tensor through .data"
    if stored_attribute in ("weight", "bias") and "Parameter" in names and names[-2] != "self":
        return f"replaces a layer's {stored_attribute}"
    return None


def _is_import(statement: Statement) -> bool:
    return any(instruction.opname.startswith("IMPORT_") for instruction in statement)


def _statements(instructions: list[dis.Instruction]) -> Iterator[Statement]:
    """Cut the instructions wherever a value is stored, dropped or tested. `a, b = ...` stays in one piece."""
    statement: Statement = []
    for instruction in instructions:
        if statement and statement[-1].opname.startswith(_STATEMENT_ENDS) and not _sets_variable(instruction):
            yield statement
            statement = []
        statement.append(instruction)
    if statement:
        yield statement


def _sets_variable(instruction: dis.Instruction) -> bool:
    return instruction.opname.startswith(("STORE_FAST", "STORE_NAME", "STORE_DEREF", "STORE_GLOBAL"))


def _variables_set_by(statement: Statement) -> list[str]:
    return [name for instruction in statement if _sets_variable(instruction) for name in names_in(instruction)]
