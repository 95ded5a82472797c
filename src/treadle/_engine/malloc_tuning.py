"""Keeping the memory of one step for the next.

glibc hands a step's activations back to the system as they are freed, and the next step takes a page fault for every
4 KB of them. On a CPU that was a tenth of a ResNet's time.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt(3)
_MOST_FROM_THE_HEAP, _KEPT = 2**25, 2**30


@contextmanager
def kept(*, on_cpu: bool) -> Iterator[None]:
    """Afterwards both thresholds stand where glibc itself would at most have moved them."""
    is_tuned = any(name.startswith(("MALLOC_TRIM", "MALLOC_MMAP", "GLIBC_TUNABLES")) for name in os.environ)
    if not on_cpu or is_tuned or platform.system() != "Linux" or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, _MOST_FROM_THE_HEAP)
    libc.mallopt(_TRIM_THRESHOLD, _KEPT)
    try:
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, 2 * _MOST_FROM_THE_HEAP)
        libc.malloc_trim(0)
