"""Arrays on disk, within a limit of space. Decoded images and frozen features go there when memory is full."""

import hashlib
import os
import shutil
import threading
import time
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
from torch.utils.data import get_worker_info

from treadle._run.user_cache import cache_folder

_Stamp = tuple[int, ...]
"""Numbers that change when an entry's source does."""

_MIN_FREE_DISK_BYTES = 2 * 2**30
_MAX_UNUSED_SECONDS = 14 * 24 * 3600
_MAX_PARTIAL_SECONDS = 3600
_CHECKSUM_BYTES = 4
_SUFFIX = ".pixels"
_RESERVE_LOCK = threading.Lock()


class DiskCache:
    """A file per entry: an array in NumPy's format, then a checksum of its values and of their source's stamp."""

    def __init__(self, folder: Path | None, megabytes: int) -> None:
        self._folder = folder or cache_folder("images")
        self._max_bytes = megabytes * 2**20
        self._free_bytes: int | None = None  # counted at the first write
        self._verified: dict[Path, _Stamp] = {}

    def read(self, key: str, stamp: _Stamp = ()) -> np.ndarray | None:
        """Return an entry's array. None if it is missing, stale or damaged."""
        entry = self._entry_path(key)
        try:
            array = np.load(entry, mmap_mode="r", allow_pickle=False)  # a crop of a tile reads only its own rows
            if self._verified.get(entry) != stamp:
                with entry.open("rb") as file:
                    file.seek(-_CHECKSUM_BYTES, os.SEEK_END)
                    if file.read() != _checksum(array, stamp):
                        return None
                self._verified[entry] = stamp
                with suppress(OSError):
                    entry.touch()  # which marks it as used
        except Exception:  # missing, or damaged in any way
            return None
        return np.asarray(array)

    def write(self, key: str, array: np.ndarray, stamp: _Stamp = ()) -> None:
        """Add an entry if there is room. A disk that is full or read-only costs time, and nothing else."""
        partial = self._folder / f"{uuid.uuid4().hex}.partial{_SUFFIX}"
        with suppress(OSError):
            try:
                if self._reserve(array.nbytes):
                    with partial.open("xb") as file:
                        np.save(file, array, allow_pickle=False)
                        file.write(_checksum(array, stamp))
                    partial.replace(self._entry_path(key))
            finally:
                partial.unlink(missing_ok=True)

    def _reserve(self, num_bytes: int) -> bool:
        """Take room for an entry, and return whether there was any."""
        with _RESERVE_LOCK:
            if self._free_bytes is None:
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._free_bytes = self._max_bytes - self._delete_unused()
            worker = get_worker_info()
            cost = num_bytes * (worker.num_workers if worker else 1)  # the others are spending the same room
            if cost > self._free_bytes or shutil.disk_usage(self._folder).free < num_bytes + _MIN_FREE_DISK_BYTES:
                return False
            self._free_bytes -= cost
            return True

    def _delete_unused(self) -> int:
        """Delete entries that have long gone unused, and return the bytes of the rest."""
        used_bytes = 0
        for entry in self._folder.glob(f"*{_SUFFIX}"):
            max_age = _MAX_PARTIAL_SECONDS if ".partial" in entry.name else _MAX_UNUSED_SECONDS
            with suppress(OSError):
                status = entry.stat()
                if time.time() - status.st_mtime > max_age:
                    entry.unlink()
                else:
                    used_bytes += status.st_size
        return used_bytes

    def _entry_path(self, key: str) -> Path:
        return self._folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}{_SUFFIX}"


def _checksum(array: np.ndarray, stamp: _Stamp) -> bytes:
    description = ascii((stamp, array.shape, array.dtype.str)).encode()
    return zlib.crc32(array.data, zlib.crc32(description)).to_bytes(_CHECKSUM_BYTES)
