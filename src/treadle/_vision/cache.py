"""Decoded images, in memory as far as they fit and then on disk. A hit and a miss give the same pixels."""

import hashlib
import itertools
import os
import shutil
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import cv2
import numpy as np
import PIL
import torch
from torch.utils.data import get_worker_info

from treadle._version import __version__
from treadle.errors import DataError

T = TypeVar("T")
Decoder = Callable[[Path], np.ndarray]
"""A frozen dataclass, whose `repr` says all that its result depends on besides the file."""

_KEPT_FREE = 2 * 2**30
_UNUSED_FOR = 14 * 24 * 3600
_IN_THE_CPUS_CACHE = 2**20
_SUFFIX = ".pixels"
_QUEUED = 1024


class ImageCache:
    """Only the main process adds to the memory, which forked workers share. Any process may add to the disk."""

    def __init__(self, memory_mb: int, disk_mb: int = 0, folder: Path | None = None) -> None:
        self._room, self._disk = memory_mb * 2**20, _Disk(folder, disk_mb) if disk_mb else None
        self._images: dict[tuple[Path, Decoder], tuple[Any, np.ndarray]] = {}

    def get(self, path: Path, decode: Decoder) -> np.ndarray:
        """Read-only pixels. An entry is stale once its file's size or times have changed."""
        try:
            status = path.stat()
        except (OSError, ValueError):
            return decode(path)  # which names the cause
        stamp = status.st_size, status.st_mtime_ns, status.st_ctime_ns
        kept = self._images.get((path, decode))
        if kept and kept[0] == stamp:
            return _fetched(kept[1])
        image = self._disk.read(path, decode, stamp) if self._disk else None
        if image is None:
            image = np.ascontiguousarray(decode(path))
            image.flags.writeable = False
            if image.nbytes <= self._room and not get_worker_info():
                self._room -= image.nbytes
                self._images[path, decode] = stamp, image
            elif self._disk:
                self._disk.write(path, decode, stamp, image)
        return image

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is spawned, not forked, would be sent a copy of the memory. It shares the disk instead."""
        for (path, decode), (stamp, image) in self._images.items():
            if self._disk and self._disk.read(path, decode, stamp) is None:
                self._disk.write(path, decode, stamp, image)
        return {**vars(self), "_images": {}}


class LastImageCache(ImageCache):
    """For one pass over any number of files. It keeps only the latest image, which the next sample may share."""

    def __init__(self) -> None:
        super().__init__(0)
        self._latest: tuple[Any, np.ndarray] | None = None

    def get(self, path: Path, decode: Decoder) -> np.ndarray:
        latest = self._latest  # another thread may replace it
        if latest and latest[0] == (path, decode):
            return latest[1]
        latest = self._latest = None  # a tile is freed before the next is decoded
        image = super().get(path, decode)
        self._latest = (path, decode), image
        return image

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_latest": None}


class _Disk:
    """A file per entry: an array in NumPy's format, then a checksum of the pixels and of their source's stamp."""

    def __init__(self, folder: Path | None, megabytes: int) -> None:
        self._folder, self._limit = folder or _default_folder(), megabytes * 2**20
        self._room: float | None = None
        self._checked: dict[Path, Any] = {}

    def read(self, path: Path, decode: Decoder, stamp: Any) -> np.ndarray | None:
        entry = self._entry(path, decode)
        try:
            image = np.load(entry, mmap_mode="r", allow_pickle=False)  # a crop of a tile reads only its own rows
            if self._checked.get(entry) != stamp:
                with entry.open("rb") as file:
                    file.seek(-4, os.SEEK_END)
                    if file.read() != _checksum(image, stamp):
                        return None
                self._checked[entry] = stamp
                with suppress(OSError):
                    entry.touch()
        except Exception:  # missing, or damaged in any way
            return None
        return np.asarray(image)

    def write(self, path: Path, decode: Decoder, stamp: Any, image: np.ndarray) -> None:
        """A disk that is full or read-only costs time, and nothing else."""
        partial = self._folder / f"{uuid.uuid4().hex}.partial{_SUFFIX}"
        with suppress(OSError):
            try:
                if self._reserve(image.nbytes):
                    with partial.open("xb") as file:
                        np.save(file, image, allow_pickle=False)
                        file.write(_checksum(image, stamp))
                    partial.replace(self._entry(path, decode))
            finally:
                partial.unlink(missing_ok=True)

    def _reserve(self, size: int) -> bool:
        with _RESERVING:
            if self._room is None:
                self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._room = self._limit - self._sweep()
            worker = get_worker_info()
            cost = size * (worker.num_workers if worker else 1)  # the others are spending the same room
            if cost > self._room or shutil.disk_usage(self._folder).free < size + _KEPT_FREE:
                return False
            self._room -= cost
            return True

    def _sweep(self) -> int:
        """Delete entries that have long gone unused, and give the size of the rest."""
        used = 0
        for entry in self._folder.glob(f"*{_SUFFIX}"):
            with suppress(OSError):
                status = entry.stat()
                if time.time() - status.st_mtime > (3600 if ".partial" in entry.name else _UNUSED_FOR):
                    entry.unlink()
                else:
                    used += status.st_size
        return used

    def _entry(self, path: Path, decode: Decoder) -> Path:
        source = ascii((str(path.absolute()), decode, _versions()))
        return self._folder / f"{hashlib.sha256(source.encode()).hexdigest()[:32]}{_SUFFIX}"


_RESERVING = threading.Lock()


def try_each(function: Callable[[T], Any], items: Iterable[T]) -> list[Any]:
    """`function` of each item, on every core. In place of a result stands the `DataError` that it raised."""

    def attempt(item: T) -> Any:
        try:
            return function(item)
        except DataError as error:
            return DataError(str(error))  # without the traceback, whose frames hold pixels

    pool = ThreadPoolExecutor(min(torch.get_num_threads(), 8))  # each may be holding a whole tile
    try:
        results: list[Any] = []
        remaining = iter(items)
        while some := list(itertools.islice(remaining, _QUEUED)):  # a queued call takes 2 kB
            results += pool.map(attempt, some)
        return results
    finally:
        pool.shutdown(cancel_futures=True)


@cache
def _versions() -> tuple[str, ...]:
    """Those of all that decodes or resizes."""
    return __version__, PIL.__version__, cv2.__version__, version("imagecodecs"), version("tifffile")


def _fetched(image: np.ndarray) -> np.ndarray:
    """Read once in order, a small image reaches the CPU's cache far sooner than by a warp's scattered reads."""
    if image.nbytes <= _IN_THE_CPUS_CACHE:
        image.reshape(-1).view(np.uint8)[::64].max(initial=0)
    return image


def _checksum(image: np.ndarray, stamp: Any) -> bytes:
    return zlib.crc32(image.data, zlib.crc32(ascii((stamp, image.shape, image.dtype.str)).encode())).to_bytes(4)


def _default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "treadle", "images")  # noqa: PTH111
