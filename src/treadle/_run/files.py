"""Writing files so that a kill or a full disk never leaves half of one."""

import json
import math
import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

from treadle._run.guards import require_still_ours
from treadle._run.reading import read_shaped
from treadle.errors import RunError

PARTIAL = ".partial"
"""Ends the name of whatever is still being written."""
_WAITS = (0.01, 0.05, 0.2, 0.5, 1, 2)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure of the disk into an error that names the path."""
    try:
        yield
    except OSError as error:
        require_still_ours(path)  # a folder that has gone is the better explanation
        raise RunError(f"Cannot write {path}: {error.strerror or error}. What was saved before is intact.") from error


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    require_still_ours(path)
    with writing(path):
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


def write_file(path: Path, content: bytes, *, durable: bool = False) -> None:
    """In one piece, and with any folders that it needs."""
    make_folder(path.parent)
    with replacing(path, durable=durable) as file:
        file.write(content)


def make_folder(path: Path) -> None:
    if not path.is_dir():
        require_still_ours(path)
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)


def rename(source: Path, target: Path) -> None:
    """Windows refuses while another program, such as a virus scanner or `treadle runs`, has either of them open."""
    require_still_ours(target)
    for seconds in _WAITS if sys.platform == "win32" else ():
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(seconds)
    source.replace(target)


def sync_file(file: IO[Any]) -> None:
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
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and path.stat().st_nlink > 1:  # as after `cp -al`: its other name must keep its content
            with replacing(path) as own, path.open("rb") as shared:
                shutil.copyfileobj(shared, own)
        file = path.open("ab")
        if size is not None:
            file.truncate(size if file.tell() >= size else 0)
            file.seek(0, os.SEEK_END)
        return file


def read_json(path: Path) -> dict[str, Any]:
    """One of the files that a run can do without. If it is missing or damaged, it is empty."""
    try:
        return read_shaped(path, dict)
    except RunError:
        return {}


def to_json(value: Any, *, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null, and an unknown object its text."""
    try:
        return _encoder(indent).encode(value)
    except ValueError:
        return json.dumps(_finite(value), indent=indent, default=str)


@cache
def _encoder(indent: int | None) -> json.JSONEncoder:
    return json.JSONEncoder(indent=indent, allow_nan=False, default=str)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
