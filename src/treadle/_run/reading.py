"""Reading a run's files within limits on size and nesting, since they may be damaged or come from a stranger.

`validation.py` checks what a JSON file holds.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from treadle.errors import RunError

MAX_FILE_BYTES = 100_000_000
MAX_LINE_BYTES = 10_000_000
MAX_DEPTH = 64
"""How deeply JSON values, and folders, may be nested."""


def read_bytes(path: Path) -> bytes:
    """Return a file's content. Raise `RunError` if it is unreadable or too large."""
    with _open_regular_file(path) as file:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise RunError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes.")
        return file.read()


def complete_lines(path: Path, start: int = 0) -> Iterator[bytes]:
    """Yield a log's lines from the byte offset `start`. A missing log has none.

    A last line without a newline is skipped: it is still being written, or was cut off by a kill.
    """
    if not path.exists():
        return
    with _open_regular_file(path) as file:
        file.seek(start)
        while (line := file.readline(MAX_LINE_BYTES + 1)).endswith(b"\n"):
            yield line
    if len(line) > MAX_LINE_BYTES:
        raise RunError(f"{path} has a line that is over the limit of {MAX_LINE_BYTES:,} bytes.")


def parse_json(content: bytes, path: Path) -> Any:
    """Return the value in `content`. Raise a `RunError` that names `path` if it is not JSON or is nested too deeply."""
    try:
        value = json.loads(content)
        if not _is_too_deep(value):
            return value
    except json.JSONDecodeError as error:
        raise RunError(f"{path} is damaged at line {error.lineno}, column {error.colno}: {error.msg}.") from None
    except ValueError:
        raise RunError(f"{path} is damaged: it is not text, or holds a number too long to read.") from None
    except RecursionError:
        pass
    raise RunError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels.")


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        next_level: list[object] = []
        for node in level:
            if isinstance(node, dict):
                next_level.extend(node.values())
            elif isinstance(node, list):
                next_level.extend(node)
        level = next_level
    return any(isinstance(node, (list, dict)) for node in level)


@contextmanager
def _open_regular_file(path: Path) -> Iterator[IO[bytes]]:
    try:
        if not path.is_file():  # opening a pipe would wait for its writer
            raise RunError(f"{path} is {'not a file' if path.exists() else 'missing'}.")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise RunError(f"Cannot read {path}: {error.strerror}.") from None
