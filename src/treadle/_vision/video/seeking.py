"""`FrameSeeker`: a video's frames by their numbers, in any order, as training on labelled frames asks for them."""

from __future__ import annotations

import math
import zlib
from bisect import bisect_right
from collections import deque
from collections.abc import Generator
from contextlib import suppress
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from treadle._vision.video.containers import open_stream
from treadle._vision.video.reading import Faults, Video, decoded_frames
from treadle.errors import DataError, warn

if TYPE_CHECKING:
    from av import VideoFrame

_MIN_FRAMES_BETWEEN_KEYS = 16
_MAX_RECENT_FRAMES = 32
_MAX_RECENT_PIXELS = 32 * 1920 * 1080
_SECONDS_BEFORE_KEY = 1
"""An MPEG stream has no index, so a seek to a key frame's own time lands after it."""


class _KeyFrame(NamedTuple):
    number: int
    pts: int
    checksum: int


class FrameSeeker:
    """Decodes forwards, and notes the key frames that it passes.

    It seeks only to those, and believes a seek only if it finds that frame's timestamp and pixels again.
    Otherwise it decodes from the start. It keeps the latest frames, since threads ask a little out of order.
    """

    def __init__(self, video: Video) -> None:
        from av.video.reformatter import VideoReformatter

        self._video = video
        self._reformatter = VideoReformatter()
        self._keys: list[_KeyFrame] = []
        self._may_seek = True
        self._has_warned = False
        self._frames: Generator[tuple[int, VideoFrame], None, None] | None = None
        num_recent = min(_MAX_RECENT_PIXELS // math.prod(video.size) + 1, _MAX_RECENT_FRAMES)
        self._recent: deque[VideoFrame] = deque(maxlen=num_recent)
        self._next_number = 0

    def pixels(self, number: int) -> np.ndarray:
        """Return a frame. Raise a `DataError` if the video ends before it."""
        if not 0 < self._next_number - number <= len(self._recent):
            try:
                self._decode_up_to(number)
            except BaseException:
                self.close()
                raise
        return self._video._pixels(self._recent[number - self._next_number], self._reformatter)

    def close(self) -> None:
        """Free the file, the decoder and the latest frames. The key frames stay known."""
        if self._frames:
            self._frames.close()
        self._frames = None
        self._recent.clear()

    def unopened_copy(self) -> FrameSeeker:
        """Return one that knows the same key frames, and shares no file with this one."""
        copy = FrameSeeker(self._video)
        copy._keys = list(self._keys)
        copy._may_seek = self._may_seek
        copy._has_warned = self._has_warned
        return copy

    def _decode_up_to(self, number: int) -> None:
        keys_before = bisect_right(self._keys, number, key=attrgetter("number")) if self._may_seek else 0
        key = self._keys[keys_before - 1] if keys_before else None
        if self._frames is None or number < self._next_number or (key and key.number > self._next_number):
            self.close()
            self._frames = self._decode_from(key)
        for current, decoded in self._frames:
            if current != self._next_number:
                self._recent.clear()
            self._recent.append(decoded)
            self._next_number = current + 1
            if current == number:
                return
        raise DataError(f"{self._video.path} ends before frame {number:,}. Is it the video that was labelled?")

    def _decode_from(self, key: _KeyFrame | None) -> Generator[tuple[int, VideoFrame], None, None]:
        import av

        if key:
            self._may_seek = False
            with open_stream(self._video.path) as (container, stream), suppress(av.FFmpegError):
                margin = round(_SECONDS_BEFORE_KEY / (stream.time_base or 1))
                container.seek(max(key.pts - margin, stream.start_time or 0), stream=stream)
                faults = Faults()
                frames = decoded_frames(container, stream, faults, key.pts)
                first = next((frame for frame in frames if frame.pts is None or frame.pts >= key.pts), None)
                if first is not None and (first.pts, self._checksum(first)) == (key.pts, key.checksum):
                    self._may_seek = True
                    yield key.number, first
                    for number, frame in enumerate(frames, key.number + 1):
                        if faults.num_errors:  # what damage decodes to depends on the frames before it
                            break
                        self._note(number, frame)
                        yield number, frame
                    else:
                        return
        with open_stream(self._video.path) as (container, stream):
            faults = Faults()
            for number, frame in enumerate(decoded_frames(container, stream, faults)):
                if faults.num_errors and not self._has_warned:
                    self._has_warned = True
                    warn(
                        f"{self._video.path} is damaged near frame {faults.first_error:,}. If frames are missing "
                        "there, later labels may belong to other frames: look at them with `treadle check`."
                    )
                self._note(number, frame)
                yield number, frame

    def _note(self, number: int, frame: VideoFrame) -> None:
        if not frame.key_frame or frame.pts is None:
            return
        latest = self._keys[-1] if self._keys else _KeyFrame(0, frame.pts - 1, 0)
        if number >= latest.number + _MIN_FRAMES_BETWEEN_KEYS:
            self._may_seek &= frame.pts > latest.pts  # in joined recordings, a timestamp names several frames
            self._keys.append(_KeyFrame(number, frame.pts, self._checksum(frame)))

    def _checksum(self, frame: VideoFrame) -> int:
        return zlib.crc32(self._video._pixels(frame, self._reformatter).data)
