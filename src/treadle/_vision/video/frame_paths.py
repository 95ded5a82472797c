"""Paths that stand for a video's frames, such as `clip.mp4/000012`, which the image readers take like files.

No real file can have such a path, since its parent is a file.
"""

import math
import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import numpy as np

from treadle._vision.poses.stored_frames import is_stored_frame, stored_frame_pixels, stored_frame_size
from treadle._vision.read_errors import as_data_errors
from treadle._vision.video.containers import is_video
from treadle._vision.video.reading import Frame, Video
from treadle._vision.video.seeking import FrameSeeker

Bounds = tuple[float, float, float, float]
"""Left, top, right and bottom, in the pixels of the upright frame."""

_NAME = re.compile(r"([0-9]{6,18})(?:_([0-9]+)_([0-9]+)_([0-9]+)_([0-9]+))?")
"""The frame's number, and the bounds if it is a crop."""
_MAX_OPEN_VIDEOS = 4


class _Readers:
    """This process's decoders, and the frames that a command has decoded itself."""

    def __init__(self) -> None:
        self.held: dict[tuple[Path, int], np.ndarray] = {}
        self._seekers: dict[Video, FrameSeeker] = {}
        self.reset()

    def reset(self) -> None:
        """A forked process would share its parent's positions in the files, and may find the lock taken."""
        self._lock = threading.Lock()
        self._seekers = {video: seeker.unopened_copy() for video, seeker in self._seekers.items()}
        self._open: list[FrameSeeker] = []

    def pixels(self, path: Path, index: int) -> np.ndarray:
        if (held := self.held.get((path, index))) is not None:
            return held
        with self._lock:
            video = _video_at(path)
            if video not in self._seekers:
                self._seekers[video] = FrameSeeker(video)
            seeker = self._seekers[video]
            self._open = [*(other for other in self._open if other is not seeker), seeker]
            if len(self._open) > _MAX_OPEN_VIDEOS:
                self._open.pop(0).close()
            return seeker.pixels(index)


_readers = _Readers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_readers.reset)


def frame_path(video: Path, index: int) -> Path:
    """Return a path for one frame, which `ImageDecoder`, `ImageCache` and `upright_size` take like an image file's.

    Frames are cheapest when they are asked for in order.

    Args:
        video: The video's file.
        index: The frame's number, from 0.
    """
    return video / f"{index:06d}"


def crop_path(frame: Path, bounds: Bounds) -> Path:
    """Return a path for the pixels of a frame that a box touches. There is at least one, even if it lies outside."""
    width, height = frame_size(frame)
    left = min(max(math.floor(bounds[0]), 0), width - 1)
    top = min(max(math.floor(bounds[1]), 0), height - 1)
    right = min(max(math.ceil(bounds[2]), left + 1), width)
    bottom = min(max(math.ceil(bounds[3]), top + 1), height)
    return frame.with_name(f"{frame.name}_{left}_{top}_{right}_{bottom}")


def is_frame(path: Path) -> bool:
    """Return whether a path is one of `frame_path` or `crop_path`, or is a frame within an HDF5 file."""
    name = _NAME.fullmatch(path.name)
    if name and (is_video(path.parent) or (path.parent, int(name[1])) in _readers.held):
        return True
    return is_stored_frame(path)


def file_of(path: Path) -> Path:
    """Return the file that holds an image: a frame's video, or else the path itself."""
    return path.parent if is_frame(path) else path


def frame_pixels(path: Path) -> np.ndarray:
    """Return a frame or a crop as upright RGB, which must not be changed."""
    if is_stored_frame(path):
        return stored_frame_pixels(path)
    index, *bounds = _numbers_in(path)
    pixels = _readers.pixels(path.parent, index)
    if not bounds:
        return pixels
    left, top, right, bottom = bounds
    return np.ascontiguousarray(pixels[top:bottom, left:right])


def frame_size(path: Path) -> tuple[int, int]:
    """Return the width and the height of a frame or a crop."""
    if is_stored_frame(path):
        return stored_frame_size(path)
    index, *bounds = _numbers_in(path)
    if not bounds:
        held = _readers.held.get((path.parent, index))
        return _video_at(path.parent).size if held is None else (held.shape[1], held.shape[0])
    left, top, right, bottom = bounds
    return right - left, bottom - top


@contextmanager
def holding(video: Path, frames: Sequence[Frame]) -> Iterator[None]:
    """Let the paths of these frames give their pixels without decoding them again."""
    before = _readers.held
    _readers.held = {(video, frame.index): frame.pixels for frame in frames}
    try:
        yield
    finally:
        _readers.held = before


def _numbers_in(path: Path) -> list[int]:
    return [int(number) for number in path.name.split("_")]


def _video_at(path: Path) -> Video:
    with as_data_errors(path):
        status = path.stat()
    return _video_with_stamp(path.absolute(), (status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=4096)
def _video_with_stamp(path: Path, stamp: tuple[int, int, int]) -> Video:
    return Video(path)
