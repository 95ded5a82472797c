"""Ways round the costs that every test would pay, and that no test is about."""

import ctypes
import os
import sys
import time
from pathlib import Path

_MADV_COLLAPSE = 25
_HUGE_PAGE_BYTES = 2**21
_SECONDS_BETWEEN_COLLAPSES = 3


def skip_disk_flushes():
    """Have `os.fsync` only check its descriptor. A flush guards against a power cut; a kill loses no written byte."""
    os.fsync = os.fstat


def use_huge_pages():
    """Move this process's heap into huge pages, which more than halves the time of a fork and of the child's exit.

    A kernel older than Linux 6.1 refuses, which does no harm.
    """
    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        if line.endswith((b" 0 ", b"[heap]")) and b" rw-p " in line:  # writable, and of no file
            start, stop = (int(address, 16) for address in line.split()[0].split(b"-"))
            if stop - start >= _HUGE_PAGE_BYTES:
                madvise(start, stop - start, _MADV_COLLAPSE)


def keep_huge_pages():
    """Call `use_huge_pages` before this process forks, every few seconds: a write after a fork splits a huge page."""
    pid = os.getpid()
    due_at = 0.0

    def collapse_if_due():
        nonlocal due_at
        if os.getpid() == pid and time.monotonic() >= due_at:
            use_huge_pages()
            due_at = time.monotonic() + _SECONDS_BETWEEN_COLLAPSES

    if sys.platform == "linux":
        os.register_at_fork(before=collapse_if_due)
