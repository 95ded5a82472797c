"""Tuning glibc's malloc, so that training on a CPU keeps the memory of one step for the next.

glibc hands a step's activations back to the system as they are freed, and the next step takes a page fault for every
4 KB of them. On a CPU that was a tenth of a ResNet's time.

A sharded model needs the opposite. Its blocks are gathered and freed all the time, and the holes that they leave in the
heap would take more memory than sharding saves.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

# The numbers of two parameters of mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3

_MAX_HEAP_ALLOCATION_BYTES = 2**25
_MAX_FREED_BYTES_KEPT = 2**30
_MAX_HEAP_ALLOCATION_BYTES_IF_SHARDED = 2**17

_returns_freed_memory = False


def return_freed_memory() -> None:
    """From now on, have this process give each large allocation back to the system when it is freed."""
    global _returns_freed_memory
    if _has_glibc() and not _is_tuned_by_user():
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _MAX_HEAP_ALLOCATION_BYTES_IF_SHARDED)
        _returns_freed_memory = True


@contextmanager
def keeping_freed_memory(*, on_cpu: bool) -> Iterator[None]:
    """Raise malloc's thresholds. Afterwards both stand where glibc itself would at most have moved them."""
    if not on_cpu or _returns_freed_memory or _is_tuned_by_user() or not _has_glibc():
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _MAX_HEAP_ALLOCATION_BYTES)
    libc.mallopt(_M_TRIM_THRESHOLD, _MAX_FREED_BYTES_KEPT)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MAX_HEAP_ALLOCATION_BYTES)
        libc.malloc_trim(0)


def release_holes() -> None:
    """Give the free parts of the heap back to the system.

    Each micro-batch leaves a few small tensors behind, which cut up the space of its large ones. The heap would
    otherwise grow with the number of micro-batches.
    """
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _is_tuned_by_user() -> bool:
    return any(name.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "GLIBC_TUNABLES")) for name in os.environ)


@cache
def _has_glibc() -> bool:
    return platform.system() == "Linux" and platform.libc_ver()[0] == "glibc"
