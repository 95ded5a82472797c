"""Running the user's code in a throw-away copy of this process, so that whatever it changes in memory is forgotten.

A plain fork shares open files, pipes and shared memory with its parent. This copy lets go of those first, which takes
Linux's `/proc`.
"""

import ctypes
import faulthandler
import gc
import mmap
import os
import signal
import stat
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import NoReturn, TypeVar

import torch

from treadle._data.workers.pool import STOP_SIGNALS

T = TypeVar("T")

_SECONDS_TO_DIE = 1.0  # a wait for a dead disk may outlast SIGKILL
_MAX_COPIED_BYTES = 2**28
_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000


def last_value_from_fork(produce: Callable[[], Iterable[T]], *, default: T, seconds: float) -> T:
    """Run `produce` in a fork, and return the last value that it yields before it ends, fails or has taken `seconds`.

    Return `default` if it yields none, or if this system cannot make such a fork.
    """
    if sys.platform != "linux" or not hasattr(signal, "pthread_sigmask"):
        return default
    last = default
    child_pid = 0
    with suppress(OSError, EOFError):  # it has ended, or there is no memory for a fork
        reader, writer = Pipe(duplex=False)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # or a handler might raise in the copy
        try:
            try:
                child_pid = _start_child(produce, writer)
            finally:
                writer.close()
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            deadline = time.monotonic() + seconds
            while reader.poll(max(deadline - time.monotonic(), 0)):
                last = reader.recv()
        finally:
            reader.close()
            if child_pid:
                _kill_child(child_pid)
    return last


def _start_child(produce: Callable[[], Iterable[object]], writer: Connection) -> int:
    """Return the child's process id.

    `multiprocessing` would refuse in a daemonic process, and flush the parent's buffers a second time.
    """
    parent_pid = os.getpid()
    with warnings.catch_warnings(action="ignore"):  # of a fork among threads
        return os.fork() or _run_child(produce, writer, parent_pid)


def _kill_child(child_pid: int) -> None:
    for kill in (os.killpg, os.kill):  # it may have started programs, or may have no group yet
        with suppress(OSError):
            kill(child_pid, signal.SIGKILL)
    deadline = time.monotonic() + _SECONDS_TO_DIE
    with suppress(ChildProcessError):  # the program ignores SIGCHLD, or reaps every child itself
        while not os.waitpid(child_pid, os.WNOHANG)[0] and time.monotonic() < deadline:
            time.sleep(0.001)


def _run_child(produce: Callable[[], Iterable[object]], writer: Connection, parent_pid: int) -> NoReturn:
    """In the child: let go of all that is shared with the parent, send the values, and exit."""
    try:
        gc.freeze()  # the parent's garbage may have finalizers, such as one that deletes a temporary folder
        faulthandler.disable()
        os.setsid()
        libc = ctypes.CDLL(None)
        libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() == parent_pid:
            files = _open_files()
            _unshare_memory(libc, files)
            _unshare_files({fd: status for fd, status in files.items() if fd != writer.fileno()})
            libc.prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0))  # a crash leaves no core file
            torch.set_num_threads(1)  # the parent's pool of threads is not in the copy
            for value in produce():
                writer.send(value)
    finally:
        os._exit(0)


def _open_files() -> dict[int, os.stat_result]:
    """Return the status of each open file descriptor."""
    files = {}
    for path in Path("/proc/self/fd").iterdir():
        with suppress(OSError):  # the listing's own descriptor
            files[int(path.name)] = os.fstat(int(path.name))
    return files


def _unshare_files(files: dict[int, os.stat_result]) -> None:
    """Open regular files again to be read, each with a position of its own. Pipes, sockets and outputs lead nowhere."""
    import fcntl  # Windows lacks it

    devnull = os.open(os.devnull, os.O_RDWR)
    for fd, status in files.items():
        is_output = fd in (1, 2) or fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE == os.O_WRONLY
        if stat.S_ISREG(status.st_mode) and not is_output:
            reopened = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
            os.lseek(reopened, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(reopened, fd)
            os.close(reopened)
        elif fd <= 2 or not (stat.S_ISDIR(status.st_mode) or stat.S_ISCHR(status.st_mode)):
            os.dup2(devnull, fd)


def _unshare_memory(libc: ctypes.CDLL, files: dict[int, os.stat_result]) -> None:
    """Put a private mapping with the same content in the place of each shared one that can be written."""
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    fd_by_file = {(status.st_ino, str(Path(f"/proc/self/fd/{fd}").readlink())): fd for fd, status in files.items()}
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        if " rw-s " not in line:
            continue
        addresses, _, offset, _, inode, *rest = line.split(maxsplit=5)
        name = "".join(rest)
        if name.startswith(("/dev/", "anon_inode:")) and not name.startswith(("/dev/shm/", "/dev/zero")):  # a device
            continue
        start, stop = (int(address, 16) for address in addresses.split("-"))
        size = stop - start
        if (fd := fd_by_file.get((int(inode), name))) is not None:
            _map_privately(libc, start, size, 0, fd, int(offset, 16))
        elif size <= _MAX_COPIED_BYTES:
            content = ctypes.string_at(start, size)
            _map_privately(libc, start, size, mmap.MAP_ANONYMOUS, -1, 0)
            ctypes.memmove(start, content, size)
        else:
            raise OSError(f"{name} is too large to copy")


def _map_privately(libc: ctypes.CDLL, start: int, size: int, flags: int, fd: int, offset: int) -> None:
    flags |= mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE
    if libc.mmap(start, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset) != start:
        raise OSError("shared memory cannot be made private")
