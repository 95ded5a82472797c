"""One writer per run folder. The system frees the lock when its process dies, however it dies."""

import errno
import os
import sys
import threading
from pathlib import Path

from treadle._run.confinement import require_confined
from treadle._run.files import writing
from treadle.errors import RunError, warn

# A record lock belongs to the process, which could take it twice, and drops it on closing any handle to the file.
_held: set[Path] = set()
_held_guard = threading.Lock()


class Lock:
    def __init__(self, folder: Path) -> None:
        require_confined(folder)
        self._path = folder.resolve() / "lock"
        busy = RunError(f"{folder} is in use by a run that is still going. Wait for it, or name another folder.")
        with _held_guard, writing(self._path):
            if self._path in _held:
                raise busy
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                _take(self._descriptor)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    os.close(self._descriptor)
                    raise busy from None
                warn(f"The file system of {folder} has no locks ({error.strerror}): do not start this run twice.")
            _held.add(self._path)

    def release(self) -> None:
        with _held_guard:
            os.close(self._descriptor)
            _held.discard(self._path)


def is_held(folder: Path) -> bool:
    """Whether a process has the lock, without taking it. Where the system cannot tell, it may have."""
    path = folder.resolve() / "lock"
    with _held_guard:
        if path in _held or sys.platform == "win32":
            return True
        try:
            with path.open("rb") as file:
                os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return error.errno != errno.ENOENT
    return False


def _take(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # workers would inherit an `flock`, and outlive us
