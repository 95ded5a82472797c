"""The cache of decoded images: in memory as far as they fit, and then on disk. A hit and a miss give equal pixels."""

import hashlib
import os
import shutil
import threading
import time
import uuid
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

import cv2
import numpy as np
import PIL
from torch.utils.data import get_worker_info

from treadle._version import __version__

Decoder = Callable[[Path], np.ndarray]
"""A frozen dataclass, whose `repr` says all that its result depends on besides the file."""
_Key = tuple[Path, Decoder]
_Stamp = tuple[int, int, int]
"""A file's size, and the times at which its content and its status last changed."""

_MIN_FREE_DISK_BYTES = 2 * 2**30
_MAX_UNUSED_SECONDS = 14 * 24 * 3600
_MAX_PARTIAL_SECONDS = 3600
_CPU_CACHE_BYTES = 2**20
_CACHE_LINE_BYTES = 64
_CHECKSUM_BYTES = 4
_SUFFIX = ".pixels"
_RESERVE_LOCK = threading.Lock()


class ImageCache:
    """Keeps decoded images, so that each file is decoded once.

    Only the main process adds to the memory, which forked workers share. Any process may add to the disk.

    Args:
        memory_mb: The most memory to fill.
        disk_mb: The most that `folder` may hold. With 0, the disk is not used.
        folder: Where images go that do not fit in memory. By default it is in the user's cache folder.
    """

    def __init__(self, memory_mb: int, disk_mb: int = 0, folder: Path | None = None) -> None:
        self._free_bytes = memory_mb * 2**20
        self._disk = _DiskCache(folder, disk_mb) if disk_mb else None
        self._images: dict[_Key, tuple[_Stamp, np.ndarray]] = {}

    def get(self, path: Path, decode: Decoder) -> np.ndarray:
        """Return `decode(path)`, read-only.

        Args:
            path: The file. Its entry is stale once its size or its times have changed.
            decode: It is called on a miss, and is part of the entry's key.
        """
        try:
            status = path.stat()
        except (OSError, ValueError):
            return decode(path)  # which names the cause
        stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        cached_stamp, image = self._images.get((path, decode), (None, None))
        if image is not None and cached_stamp == stamp:
            return _prefetched(image)
        image = self._disk.read(path, decode, stamp) if self._disk else None
        if image is None:
            image = np.ascontiguousarray(decode(path))
            image.flags.writeable = False
            if image.nbytes <= self._free_bytes and not get_worker_info():
                self._free_bytes -= image.nbytes
                self._images[path, decode] = (stamp, image)
            elif self._disk:
                self._disk.write(path, decode, stamp, image)
        return image

    def __getstate__(self) -> dict[str, object]:
        """A worker that is spawned, not forked, would be sent a copy of the memory. It shares the disk instead."""
        for (path, decode), (stamp, image) in self._images.items():
            if self._disk and self._disk.read(path, decode, stamp) is None:
                self._disk.write(path, decode, stamp, image)
        return {**vars(self), "_images": {}}


class LastImageCache(ImageCache):
    """For one pass over any number of files. It keeps only the latest image, which the next sample may share."""

    def __init__(self) -> None:
        super().__init__(memory_mb=0)
        self._latest: tuple[_Key, np.ndarray] | None = None

    def get(self, path: Path, decode: Decoder) -> np.ndarray:
        latest = self._latest  # another thread may replace it
        if latest and latest[0] == (path, decode):
            return latest[1]
        latest = self._latest = None  # a tile is freed before the next is decoded
        image = super().get(path, decode)
        self._latest = ((path, decode), image)
        return image

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_latest": None}


class _DiskCache:
    """A file per entry: an array in NumPy's format, then a checksum of the pixels and of their source's stamp."""

    def __init__(self, folder: Path | None, megabytes: int) -> None:
        self._folder = folder or _default_folder()
        self._max_bytes = megabytes * 2**20
        self._free_bytes: int | None = None  # counted at the first write
        self._verified: dict[Path, _Stamp] = {}

    def read(self, path: Path, decode: Decoder, stamp: _Stamp) -> np.ndarray | None:
        """Return an entry's pixels. None if it is missing, stale or damaged."""
        entry = self._entry_path(path, decode)
        try:
            image = np.load(entry, mmap_mode="r", allow_pickle=False)  # a crop of a tile reads only its own rows
            if self._verified.get(entry) != stamp:
                with entry.open("rb") as file:
                    file.seek(-_CHECKSUM_BYTES, os.SEEK_END)
                    if file.read() != _checksum(image, stamp):
                        return None
                self._verified[entry] = stamp
                with suppress(OSError):
                    entry.touch()  # which marks it as used
        except Exception:  # missing, or damaged in any way
            return None
        return np.asarray(image)

    def write(self, path: Path, decode: Decoder, stamp: _Stamp, image: np.ndarray) -> None:
        """Add an entry if there is room. A disk that is full or read-only costs time, and nothing else."""
        partial = self._folder / f"{uuid.uuid4().hex}.partial{_SUFFIX}"
        with suppress(OSError):
            try:
                if self._reserve(image.nbytes):
                    with partial.open("xb") as file:
                        np.save(file, image, allow_pickle=False)
                        file.write(_checksum(image, stamp))
                    partial.replace(self._entry_path(path, decode))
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

    def _entry_path(self, path: Path, decode: Decoder) -> Path:
        key = ascii((str(path.absolute()), decode, _library_versions()))
        return self._folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}{_SUFFIX}"


@cache
def _library_versions() -> tuple[str, ...]:
    """Return the versions of all that decodes or resizes."""
    return __version__, PIL.__version__, cv2.__version__, version("imagecodecs"), version("tifffile")


def _prefetched(image: np.ndarray) -> np.ndarray:
    """Read once in order, a small image reaches the CPU's cache far sooner than by a warp's scattered reads."""
    if image.nbytes <= _CPU_CACHE_BYTES:
        image.reshape(-1).view(np.uint8)[::_CACHE_LINE_BYTES].max(initial=0)
    return image


def _checksum(image: np.ndarray, stamp: _Stamp) -> bytes:
    description = ascii((stamp, image.shape, image.dtype.str)).encode()
    return zlib.crc32(image.data, zlib.crc32(description)).to_bytes(_CHECKSUM_BYTES)


def _default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "treadle", "images")  # noqa: PTH111
