"""Validating a run's JSON files with pydantic. An error is one line that names the file and the entry.

A schema is any type that pydantic knows, usually a `TypedDict`. Validation is strict, and returns the value itself: a
file that is read and written back keeps its unknown keys and their order.

pydantic is slow to import, so nothing that `treadle --help` loads may import this module.
"""

import json
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError

from treadle._run.reading import parse_json, read_bytes
from treadle.errors import RunError

T = TypeVar("T")

MAX_COUNT = 2**63 - 1
_MAX_INTEGER = 1e100
_MAX_KEY_CHARACTERS = 60
_MAX_VALUE_CHARACTERS = 40


def _refuse_huge_integer(value: object) -> object:
    """JSON's integers have no limit, and arithmetic with a huge one overflows a float."""
    if isinstance(value, int) and abs(value) >= _MAX_INTEGER:
        raise ValueError("should be a smaller number")
    return value


Count = Annotated[int, Field(ge=0, le=MAX_COUNT)]
FiniteNumber = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_refuse_huge_integer)]


def name_matching(pattern: re.Pattern[str]) -> AfterValidator:
    """Return a validator of file names, for use in `Annotated[str, ...]`."""

    def check(name: str) -> str:
        if not pattern.fullmatch(name):
            raise ValueError("should be a name that Treadle gives")
        return name

    return AfterValidator(check)


def read_validated(path: Path, schema: type[T]) -> T:
    """Return the content of a JSON file. Raise `RunError` if it is unreadable or does not fit the schema."""
    return validate(parse_json(read_bytes(path), path), schema, path)


def validate(value: object, schema: type[T], path: Path | str, entry: str = "") -> T:
    """Return `value`. Raise `RunError` if it does not fit the schema.

    Args:
        path: the file that the value was read from.
        entry: where in that file the value is, such as `attempts/0`, unless it is the whole content.
    """
    try:
        _adapter(schema).validate_python(value, strict=True)  # type: ignore[arg-type]
    except ValidationError as error:
        raise _damaged(path, _describe_first_problem(error, entry)) from None
    return cast(T, value)


def require_keys(value: object, keys: Iterable[str], path: Path | str, entry: str) -> None:
    """Raise `RunError` unless `value` is a dict that has all the keys. The other arguments are as for `validate`."""
    mapping = validate(value, dict, path, entry)
    for key in keys:
        if key not in mapping:
            raise _damaged(path, f"{entry}/{key} is missing")


def is_valid(value: object, schema: Any) -> bool:
    try:
        _adapter(schema).validate_python(value, strict=True)
    except ValidationError:
        return False
    return True


@cache
def _adapter(schema: Any) -> TypeAdapter[Any]:
    return TypeAdapter(schema)


def _damaged(path: Path | str, problem: str) -> RunError:
    return RunError(f"{path} is damaged, or was not written by Treadle: {problem}.")


def _describe_first_problem(error: ValidationError, entry: str) -> str:
    """Return a phrase such as `val/0/loss is "high", but should be a valid number`."""
    problem = error.errors()[0]
    keys = [" ".join(str(key).split())[:_MAX_KEY_CHARACTERS] for key in problem["loc"]]
    if entry:
        keys.insert(0, entry)
    if keys[-1:] == ["[key]"]:  # pydantic's sign that a dict's key is wrong, and not its value
        subject = f"a key of {'/'.join(keys[:-2]) or 'its content'}"
    else:
        subject = "/".join(keys) or "its content"
    if problem["type"] == "missing":
        return f"{subject} is missing"
    expectation = problem["msg"].removeprefix("Input ").removeprefix("Value error, ")
    return f"{subject} is {_describe_value(problem['input'])}, but {expectation}"


def _describe_value(value: object) -> str:
    if isinstance(value, list):
        return "a list"
    if isinstance(value, dict):
        return "a dict"
    return json.dumps(value)[:_MAX_VALUE_CHARACTERS]
