"""Reading a run's files, which may be damaged or a stranger's: within limits, and held to the shape that is expected.

A shape is a type, where `float` is any finite number; `None`; a range of whole numbers; a pattern for text; `[shape]`
for a list; a tuple of alternatives; or a dict of shapes, where `key?` may be absent and `*` stands for every key.
"""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from treadle.errors import RunError

MOST_BYTES, LONGEST_LINE, DEEPEST = 100_000_000, 10_000_000, 64
COUNT, NUMBER_OR_NONE = range(2**63), (float, None)

_WORDS: dict[Any, str] = {float: "a number", str: "text", list: "a list", None: "null"}


def read_whole(path: Path) -> bytes:
    with _opened(path) as file:
        if path.stat().st_size > MOST_BYTES:
            raise RunError(f"{path} is over the limit of {MOST_BYTES:,} bytes.")
        return file.read()


def whole_lines(path: Path, start: int = 0) -> Iterator[bytes]:
    """Those of a log, if there is one. A last line without its end is still being written, or was cut by a kill."""
    if not path.exists():
        return
    with _opened(path) as file:
        file.seek(start)
        while (line := file.readline(LONGEST_LINE + 1)).endswith(b"\n"):
            yield line
    if len(line) > LONGEST_LINE:
        raise RunError(f"{path} has a line that is over the limit of {LONGEST_LINE:,} bytes.")


def parse_json(content: bytes, path: Path) -> Any:
    try:
        value = json.loads(content)
        level = [value]
        for _ in range(DEEPEST):
            level = [item for own in level if isinstance(own, (list, dict)) for item in _items(own)]
        if not any(isinstance(own, (list, dict)) for own in level):
            return value
    except json.JSONDecodeError as error:
        raise RunError(f"{path} is damaged at line {error.lineno}, column {error.colno}: {error.msg}.") from None
    except ValueError:
        raise RunError(f"{path} is damaged: it is not text, or holds a number too long to read.") from None
    except RecursionError:
        pass
    raise RunError(f"{path} is nested deeper than the limit of {DEEPEST} levels.")


def read_shaped(path: Path, shape: Any) -> Any:
    return shaped(parse_json(read_whole(path), path), shape, path)


def shaped(value: Any, shape: Any, path: object, place: str = "") -> Any:
    if fault := misfit(value, shape, place):
        raise RunError(f"{path} is damaged, or was not written by Treadle: {fault}.")
    return value


def misfit(value: Any, shape: Any, place: str = "") -> str | None:
    """The first place at which `value` lacks its shape, and how."""
    if isinstance(shape, tuple):
        faults = [misfit(value, own, place) for own in shape]
        return faults[0] if all(faults) else None
    if isinstance(shape, list) and isinstance(value, list):
        parts = ((item, shape[0], index) for index, item in enumerate(value))
        return _first_misfit(parts, place)
    if isinstance(shape, dict) and isinstance(value, dict):
        for key in shape:
            if key not in value and key[-1] not in "?*":
                return f"{place}/{key} is missing".removeprefix("/")
        known = {key.removesuffix("?"): own for key, own in shape.items()}
        return _first_misfit(((item, known.get(k, known.get("*", object)), k) for k, item in value.items()), place)
    if _is(value, shape):
        return None
    found = _wanted(type(value)) if isinstance(value, (list, dict)) else json.dumps(value)[:40]
    return f"{place.removeprefix('/') or 'its content'} is {found}, not {_wanted(shape)}"


def _first_misfit(parts: Iterator[tuple[Any, Any, Any]], place: str) -> str | None:
    return next(filter(None, (misfit(item, shape, f"{place}/{str(key)[:60]}") for item, shape, key in parts)), None)


def _is(value: Any, shape: Any) -> bool:
    if shape is float:  # a whole number may be too long to become a float
        return math.isfinite(value) if isinstance(value, float) else isinstance(value, int) and abs(value) < 1e100
    if isinstance(shape, range):
        return type(value) is int and value in shape
    if isinstance(shape, re.Pattern):
        return isinstance(value, str) and bool(shape.fullmatch(value))
    return isinstance(value, shape) if isinstance(shape, type) else shape is None and value is None


def _wanted(shape: Any) -> str:
    if isinstance(shape, range):
        return f"a whole number from {shape[0]}{f' to {shape[-1]:,}' * (shape != COUNT)}"
    if isinstance(shape, re.Pattern):
        return "a name that Treadle gives"
    return _WORDS.get(type(shape) if isinstance(shape, (list, dict)) else shape, "a dict")


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        if not path.is_file():  # opening a pipe would wait for its writer
            raise RunError(f"{path} is {'not a file' if path.exists() else 'missing'}.")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise RunError(f"Cannot read {path}: {error.strerror}.") from None
