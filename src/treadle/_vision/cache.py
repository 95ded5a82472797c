"""The cache of decoded images: in memory as far as they fit, and then on disk. A hit and a miss give equal pixels."""

from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path

import cv2
import numpy as np
import PIL
from torch.utils.data import get_worker_info

from treadle._version import __version__
from treadle._vision.disk_cache import DiskCache
from treadle._vision.video.containers import is_video, require_pyav
from treadle._vision.video.frame_paths import file_of

Decoder = Callable[[Path], np.ndarray]
"""A frozen dataclass, whose `repr` says all that its result depends on besides the file."""
_Key = tuple[Path, Decoder]
_Stamp = tuple[int, int, int]
"""A file's size, and the times at which its content and its status last changed."""

_CPU_CACHE_BYTES = 2**20
_CACHE_LINE_BYTES = 64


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
        self._disk = DiskCache(folder, disk_mb) if disk_mb else None
        self._images: dict[_Key, tuple[_Stamp, np.ndarray]] = {}

    def get(self, path: Path, decode: Decoder) -> np.ndarray:
        """Return `decode(path)`, read-only.

        Args:
            path: The file. Its entry is stale once its size or its times have changed.
            decode: It is called on a miss, and is part of the entry's key.
        """
        try:
            status = file_of(path).stat()
        except (OSError, ValueError):
            return decode(path)  # which names the cause
        stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        cached_stamp, image = self._images.get((path, decode), (None, None))
        if image is not None and cached_stamp == stamp:
            return _prefetched(image)
        image = self._disk.read(_disk_key(path, decode), stamp) if self._disk else None
        if image is None:
            image = np.ascontiguousarray(decode(path))
            image.flags.writeable = False
            if image.nbytes <= self._free_bytes and not get_worker_info():
                self._free_bytes -= image.nbytes
                self._images[path, decode] = (stamp, image)
            elif self._disk:
                self._disk.write(_disk_key(path, decode), image, stamp)
        return image

    def __getstate__(self) -> dict[str, object]:
        """A worker that is spawned, not forked, would be sent a copy of the memory. It shares the disk instead."""
        for (path, decode), (stamp, image) in self._images.items():
            if self._disk and self._disk.read(_disk_key(path, decode), stamp) is None:
                self._disk.write(_disk_key(path, decode), image, stamp)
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


def _disk_key(path: Path, decode: Decoder) -> str:
    versions = (*_library_versions(), _pyav_version()) if is_video(path.parent) else _library_versions()
    return ascii((str(path.absolute()), decode, versions))


@cache
def _library_versions() -> tuple[str, ...]:
    """Return the versions of all that decodes or resizes."""
    return __version__, PIL.__version__, cv2.__version__, version("imagecodecs"), version("tifffile")


@cache
def _pyav_version() -> str:
    require_pyav("Reading a video")
    return version("av")


def _prefetched(image: np.ndarray) -> np.ndarray:
    """Read once in order, a small image reaches the CPU's cache far sooner than by a warp's scattered reads."""
    if image.nbytes <= _CPU_CACHE_BYTES:
        image.reshape(-1).view(np.uint8)[::_CACHE_LINE_BYTES].max(initial=0)
    return image
