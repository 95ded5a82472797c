"""The lock that allows one writer per run folder. The system frees the lock when its process dies, however it dies.

A lock cannot keep its folder from being moved or removed, and some file systems have no locks, or only within one
machine. So a writer also puts a random token into the folder, and looks for it before each write. The newest token
wins, and any other writer stops.
"""

import errno
import os
import secrets
import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from treadle._run import guards, inventory, names
from treadle._run.confinement import require_confined
from treadle._run.files import make_folder, reporting_write_errors, require_local, write_atomically
from treadle.errors import RunError

# A record lock belongs to the process, which could take it twice, and drops it on closing any handle to the file.
_held_locks: dict[Path, "RunLock"] = {}
_held_locks_mutex = threading.Lock()
_waiting_mutex = threading.Lock()
_WAIT_SECONDS = 0.05

held_elsewhere: set[Path] = set()
"""The local copies of runs that are live in a store."""


def require_room_for_run(folder: Path, also_writes: Collection[str] = ()) -> None:
    """Raise `RunError` if a run in this folder would write over somebody's files. This changes nothing.

    `also_writes` names the files that the caller writes there, besides those of every run.
    """
    require_local(folder, "This run's folder")
    require_confined(folder)
    if (folder / names.SWEEP).exists() and not names.is_run(folder):
        raise RunError(f"{folder} is a sweep. Name another folder for the run.")
    conflicts = [] if names.is_run(folder) else names.conflicts_with_new_run(folder)
    if also_writes:
        run_inventory = inventory.inventory_of(folder)
        conflicts += [folder / name for name in also_writes if run_inventory.is_foreign(folder / name)]
    names.refuse_to_overwrite(folder, conflicts)


class RunLock:
    """Makes a run's folder if need be, and locks it until `release`. Raises `RunError` if it is in use.

    Args:
        also_writes: see `require_room_for_run`.
        around_fit: the caller writes before or after a `fit`, which may then lock the folder too.
        for_run: false for a sweep's folder, which is no run itself.
        name: what to call the folder when it is in use.
    """

    def __init__(
        self,
        folder: Path,
        *,
        also_writes: Collection[str] = (),
        around_fit: bool = False,
        for_run: bool = True,
        name: str = "",
    ) -> None:
        self._folder = folder
        self._path = folder.resolve() / names.LOCK
        self._admits_fit = around_fit
        self._token = secrets.token_hex(16).encode()
        self._has_token = False
        self._is_writing_token = False
        self._check_mutex = threading.RLock()
        busy_error = RunError(
            f"{name or folder} is in use by a run that is still going. Wait for it, or name another folder."
        )
        with _held_locks_mutex:
            self._outer = _held_locks.get(self._path)
            if self._outer:  # this process holds the lock already
                if not self._outer._admits_fit:
                    raise busy_error
                guards.require_still_ours(folder)
                self._outer._admits_fit = False
                return
            require_confined(folder)
            if for_run:
                require_room_for_run(folder, also_writes)
            make_folder(folder)
            with reporting_write_errors(self._path):
                self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                lock_file(self._descriptor)
                has_locks = True
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    os.close(self._descriptor)
                    raise busy_error from None
                has_locks = False
            _held_locks[self._path] = self
        try:
            self._file_status = os.fstat(self._descriptor)
            # Some network file systems make up a file's id at each call.
            self._has_file_ids = not self._lock_file_was_replaced()
            self._inventory = inventory.Inventory(folder) if for_run else None
            if self._inventory:
                inventory.shared_inventories[folder] = self._inventory
            guards.checks_by_folder[folder] = self._check_ownership
            if not has_locks:  # an older writer must stop before this one reads the newest checkpoint
                self._check_ownership()
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        with _held_locks_mutex:
            if self._outer:
                self._outer._admits_fit = True
                return
            guards.checks_by_folder.pop(self._folder, None)
            inventory.shared_inventories.pop(self._folder, None)
            _held_locks.pop(self._path, None)
            os.close(self._descriptor)

    def _check_ownership(self) -> None:
        """Raise `RunError` if the folder is no longer ours. This runs before each write.

        The token is written only before the first write, so a start that is refused changes nothing.
        """
        with self._check_mutex:
            if self._is_writing_token:  # writing the token runs this check too
                return
            if self._has_file_ids and self._lock_file_was_replaced():
                raise self._lost_folder_error()
            if not self._has_token:
                self._write_token()
            elif self._read_token() != self._token:
                raise self._lost_folder_error()

    def _write_token(self) -> None:
        if not (self._folder / names.LOCK).exists():
            raise self._lost_folder_error()
        self._is_writing_token = True
        try:
            write_atomically(self._folder / names.OWNER, self._token)
            if self._inventory:
                self._inventory.create()
            self._has_token = True
        finally:
            self._is_writing_token = False

    def _read_token(self) -> bytes | None:
        path = self._folder / names.OWNER
        try:
            with path.open("rb") as file:
                return file.read(len(self._token) + 1)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise RunError(f"Cannot read {path}: {error.strerror}. What was saved before is intact.") from None

    def _lock_file_was_replaced(self) -> bool:
        """Return whether the folder's `lock` is not the file that we hold, as when a copy has replaced the folder."""
        try:
            return not os.path.samestat((self._folder / names.LOCK).stat(), self._file_status)
        except OSError:  # somebody may have deleted this one file, and the token still tells
            return False

    def _lost_folder_error(self) -> RunError:
        cause = "was moved or removed, or another process has started a run there"
        if self._folder.resolve() != self._path.parent and not self._folder.is_absolute():
            cause = f"no longer leads to {self._path.parent}, as after a change of the working directory"
        return RunError(
            f"{self._folder} {cause}. This process has stopped, and writes nothing more under that name. If the "
            "folder still exists, the run resumes from its last checkpoint when you name the place where it is now."
        )


def is_held(folder: Path) -> bool:
    """Return whether a process holds the lock, without taking it. Return True where the system cannot tell."""
    path = folder.resolve() / names.LOCK
    with _held_locks_mutex:
        if path in _held_locks or folder in held_elsewhere or sys.platform == "win32":
            return True
        try:
            with path.open("rb") as file:
                os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return error.errno != errno.ENOENT
    return False


@contextmanager
def waiting_for_lock(path: Path) -> Iterator[None]:
    """Take turns with the other threads and processes that name this file, if its file system has locks."""
    with _waiting_mutex:
        with reporting_write_errors(path):
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            while _is_locked_by_another(descriptor):
                time.sleep(_WAIT_SECONDS)
            yield
        finally:
            os.close(descriptor)


def _is_locked_by_another(descriptor: int) -> bool:
    """Take the lock if it is free."""
    try:
        lock_file(descriptor)
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN)
    return False


def lock_file(descriptor: int) -> None:
    """Lock an open file without waiting. Raise `OSError` if it is locked, or if the file system has no locks."""
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # workers would inherit an `flock`, and outlive us
