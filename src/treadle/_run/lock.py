"""One writer per run folder. The system frees the lock when its process dies, however it dies.

A lock cannot keep its folder from being moved or removed, and some file systems have no locks, or only within one
machine. So a writer also puts a random token into the folder, and looks for it before each write. The newest token
wins, and any other writer stops.
"""

import errno
import os
import secrets
import sys
import threading
from collections.abc import Collection
from pathlib import Path

from treadle._run import guards, inventory, names
from treadle._run.confinement import require_confined
from treadle._run.files import make_folder, write_file, writing
from treadle.errors import RunError

# A record lock belongs to the process, which could take it twice, and drops it on closing any handle to the file.
_held: dict[Path, "Lock"] = {}
_held_guard = threading.Lock()


def require_room_for_run(folder: Path, also_writes: Collection[str] = ()) -> None:
    """Refuse a folder in which a run would write over somebody's files. This changes nothing.

    `also_writes` names the files that the caller writes there, besides those of every run.
    """
    require_confined(folder)
    if (folder / "sweep.json").exists() and not names.is_run(folder):
        raise RunError(f"{folder} is a sweep. Name another folder for the run.")
    in_the_way = [] if names.is_run(folder) else names.in_the_way_of_a_new_run(folder)
    if also_writes:
        in_the_way += filter(inventory.inventory_of(folder).is_foreign, (folder / name for name in also_writes))
    names.refuse_to_overwrite(folder, in_the_way)


class Lock:
    """Makes the folder if need be, and holds it until `release`.

    Args:
        also_writes: see `require_room_for_run`.
        around_fit: the caller writes before or after a `fit`, which may then lock the folder too.
        for_run: false for a sweep's folder, which is no run itself.
    """

    def __init__(
        self, folder: Path, *, also_writes: Collection[str] = (), around_fit: bool = False, for_run: bool = True
    ) -> None:
        self._folder = folder
        self._path = folder.resolve() / "lock"
        self._admits_fit = around_fit
        self._token = secrets.token_hex(16).encode()
        self._is_signed = self._is_signing = False
        self._checking = threading.RLock()
        busy = RunError(f"{folder} is in use by a run that is still going. Wait for it, or name another folder.")
        with _held_guard:
            self._outer = _held.get(self._path)
            if self._outer:
                if not self._outer._admits_fit:
                    raise busy
                guards.require_still_ours(folder)
                self._outer._admits_fit = False
                return
            require_confined(folder)
            if for_run:
                require_room_for_run(folder, also_writes)
            make_folder(folder)
            with writing(self._path):
                self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                take_lock(self._descriptor)
                has_locks = True
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    os.close(self._descriptor)
                    raise busy from None
                has_locks = False
            _held[self._path] = self
        try:
            self._file_status = os.fstat(self._descriptor)
            self._has_file_ids = not self._is_another_file()  # some network file systems make them up at each call
            self._inventory = inventory.Inventory(folder) if for_run else None
            if self._inventory:
                inventory.of_locked_folders[folder] = self._inventory
            guards.checks[folder] = self._check
            if not has_locks:  # an older writer must stop before this one reads the newest checkpoint
                self._check()
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        with _held_guard:
            if self._outer:
                self._outer._admits_fit = True
                return
            guards.checks.pop(self._folder, None)
            inventory.of_locked_folders.pop(self._folder, None)
            _held.pop(self._path, None)
            os.close(self._descriptor)

    def _check(self) -> None:
        """Runs before each write. The token goes in before the first, so a start that is refused changes nothing."""
        with self._checking:
            if self._is_signing:  # those writes come by here too
                return
            if self._has_file_ids and self._is_another_file():
                raise self._lost()
            if not self._is_signed:
                self._sign()
            elif self._read_token() != self._token:
                raise self._lost()

    def _sign(self) -> None:
        if not (self._folder / "lock").exists():
            raise self._lost()
        self._is_signing = True
        try:
            write_file(self._folder / names.OWNER, self._token)
            if self._inventory:
                self._inventory.create()
            self._is_signed = True
        finally:
            self._is_signing = False

    def _read_token(self) -> bytes | None:
        path = self._folder / names.OWNER
        try:
            with path.open("rb") as file:
                return file.read(len(self._token) + 1)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise RunError(f"Cannot read {path}: {error.strerror}. What was saved before is intact.") from None

    def _is_another_file(self) -> bool:
        """Whether the folder's `lock` is not the file that we hold, as in a copy that has taken the folder's place."""
        try:
            return not os.path.samestat((self._folder / "lock").stat(), self._file_status)
        except OSError:  # somebody may have deleted this one file, and the token still tells
            return False

    def _lost(self) -> RunError:
        cause = "was moved or removed, or another process has started a run there"
        if self._folder.resolve() != self._path.parent and not self._folder.is_absolute():
            cause = f"no longer leads to {self._path.parent}, as after a change of the working directory"
        return RunError(
            f"{self._folder} {cause}. This process has stopped, and writes nothing more under that name. If the "
            "folder still exists, the run resumes from its last checkpoint when you name the place where it is now."
        )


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


def take_lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # workers would inherit an `flock`, and outlive us
