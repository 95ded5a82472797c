"""Atomic file writes, so that a kill or a full disk never leaves half a file; appending to logs; and strict JSON."""

import json
import math
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

from treadle._run.guards import require_still_ours
from treadle._run.reading import parse_json, read_bytes
from treadle._urls import as_url, url_of
from treadle.errors import RunError, SettingError

PARTIAL = ".partial"
"""Ends the name of whatever is still being written."""
_RENAME_RETRY_SECONDS = (0.01, 0.05, 0.2, 0.5, 1, 2)

FileWriter = Callable[[IO[bytes]], str]
"""Writes a file's content, and returns its SHA-256."""


@contextmanager
def reporting_write_errors(path: Path) -> Iterator[None]:
    """Turn a failure of the disk into an error that names the path."""
    try:
        yield
    except OSError as error:
        require_still_ours(path)  # a folder that has gone is the better explanation
        place = f"the local copy of {path} (TREADLE_WORK_DIR says where that is)" if url_of(path) else path
        raise RunError(f"Cannot write {place}: {error.strerror or error}. What was saved before is intact.") from error


@contextmanager
def atomic_write(path: Path, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """Open a temporary file that atomically replaces `path` when the block ends without an error.

    If `durable`, the file is also synced to the disk, so that it survives a power cut.
    """
    partial = path.with_name(f".{path.name}{PARTIAL}")
    require_still_ours(path)
    with reporting_write_errors(path):
        try:
            partial.unlink(missing_ok=True)
            with partial.open("xb") as file:
                yield file
                if durable:
                    sync_file(file)
            rename(partial, path)
            if durable:
                sync_folder(path.parent)
        except BaseException:
            with suppress(OSError, RunError):
                require_still_ours(partial)
                partial.unlink()
            raise


def write_atomically(path: Path, content: bytes, *, durable: bool = False) -> None:
    """Write a file atomically, and make any folders that it needs."""
    make_folder(path.parent)
    with atomic_write(path, durable=durable) as file:
        file.write(content)


def require_local(location: str | os.PathLike[str] | None, what: str = "This") -> None:
    """Raise `SettingError` for a URL where only a local path will do. It would become a folder named `s3:`."""
    if url := location and as_url(location):
        raise SettingError(f"{what} must be a local path, not a {url.partition(':')[0]}:// URL.")


def make_folder(path: Path) -> None:
    """Make a folder and its parents, unless it exists."""
    if not path.is_dir():
        require_local(path)
        require_still_ours(path)
        with reporting_write_errors(path):
            path.mkdir(parents=True, exist_ok=True)


def rename(source: Path, target: Path) -> None:
    """Rename `source`, replacing `target`."""
    require_still_ours(target)
    # Windows refuses while another program, such as a virus scanner or `treadle runs`, has either of them open.
    if sys.platform == "win32":
        for seconds in _RENAME_RETRY_SECONDS:
            with suppress(PermissionError):
                source.replace(target)
                return
            time.sleep(seconds)
    source.replace(target)


def size_and_time(path: Path) -> tuple[int, int]:
    """Return what tells that a file has not been written since."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def sync_file(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    """Make a rename survive a power cut, where the system and the file system can."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def open_to_append(path: Path, size: int | None = None) -> IO[bytes]:
    """Open a log, cut back to `size` bytes. One that is shorter than that has lost its end, and starts afresh."""
    require_still_ours(path)
    with reporting_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and path.stat().st_nlink > 1:  # as after `cp -al`: its other name must keep its content
            with atomic_write(path) as copy, path.open("rb") as shared:
                shutil.copyfileobj(shared, copy)
        file = path.open("ab")
        if size is not None:
            file.truncate(size if file.tell() >= size else 0)
            file.seek(0, os.SEEK_END)
        return file


def read_optional_json(path: Path) -> dict[str, Any]:
    """Return the dict in an optional JSON file, or an empty one if the file is missing or damaged."""
    try:
        content = parse_json(read_bytes(path), path)
    except RunError:
        return {}
    return content if isinstance(content, dict) else {}


def to_json(value: object, *, indent: int | None = None) -> str:
    """Return strict JSON: a number that is not finite becomes null, and an unknown object its text.

    Args:
        value: What to encode.
        indent: The spaces for each level. By default all is on one line.
    """
    try:
        return _encoder(indent).encode(value)
    except ValueError:
        return json.dumps(_with_null_for_non_finite(value), indent=indent, default=str)


@cache
def _encoder(indent: int | None) -> json.JSONEncoder:
    return json.JSONEncoder(indent=indent, allow_nan=False, default=str)


def _with_null_for_non_finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _with_null_for_non_finite(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_with_null_for_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
