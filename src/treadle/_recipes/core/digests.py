"""Short hashes of values and of files' sizes and times, by which a run notices that its data has changed."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def digest(value: object) -> str:
    """Return 16 hex digits of a hash of the value's `repr`.

    Args:
        value: Made of strings, numbers, tuples and lists, whose `repr` is the same in every process.
    """
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def stamps_digest(files: Iterable[Path]) -> str:
    """Return a digest that changes when any of the files is written, replaced or removed."""
    stamps = []
    for file in files:
        with suppress(OSError, ValueError):  # a name with a null byte raises the latter
            status = file.stat()
            stamps.append((status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return digest(stamps)
