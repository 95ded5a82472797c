"""One-line messages for failures of the machine: out of memory, a killed worker, a full disk."""

import errno
import re

_NO_MEMORY = (
    "can't allocate memory",  # torch on a CPU
    "not enough memory",  # the same on Windows
    "out of memory",  # CUDA and MPS
    "std::bad_alloc",
    "Insufficient memory",  # OpenCV
    "Cannot allocate memory",
)
_NO_SHARED_MEMORY = re.compile(r"DataLoader worker .* Bus error|unable to .*</torch_|allocate shared memory")
_WORKER_KILLED = re.compile(r"DataLoader worker .* (is killed by signal: Killed|exited unexpectedly)")
_WORKER_CRASHED = re.compile(r"killed by signal: (?!Killed)|with exit code")
_DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


def describe_machine_failure(error: Exception) -> str | None:
    """Return the cause and the remedy, or None for any other error, which keeps its traceback."""
    with_cause = f"{error} {error.__cause__}"  # torch may name a worker's signal only in the cause
    if _NO_SHARED_MEMORY.search(with_cause):
        return "The workers ran out of shared memory. Enlarge /dev/shm (in Docker, --shm-size), or give workers=0."
    if _WORKER_KILLED.search(with_cause) and not _WORKER_CRASHED.search(with_cause):
        return "A worker was killed, most likely for lack of memory. Give a lower workers, batch_size or cache_mb."
    if isinstance(error, MemoryError) or any(words in str(error) for words in _NO_MEMORY):
        detail = str(error).strip().rpartition("\n")[2].rpartition("DefaultCPUAllocator: ")[2][:200]
        cause = f"Out of memory ({detail})" if detail else "Out of memory"
        remedy = "Give a lower micro_batch, cache_mb or workers, or start anew with a smaller model or image_size."
        return f"{cause}. {remedy}"
    if isinstance(error, OSError) and error.errno:
        prefix = f"Cannot use {error.filename}: " if error.filename else ""
        remedy = " Make room, and give the command again." if error.errno in _DISK_FULL else ""
        return f"{prefix}{error.strerror}.{remedy}"
    return None
