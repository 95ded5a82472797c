"""`Video`: a file's frames in the order in which they decode, upright, with their times and the file's damage."""

from __future__ import annotations

import struct
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import dropwhile
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from treadle._vision.orientation import UPRIGHT, oriented_size, turned_upright
from treadle._vision.video.containers import open_stream
from treadle.errors import DataError

if TYPE_CHECKING:
    from av import Packet, VideoFrame, VideoStream
    from av.container import InputContainer
    from av.video.reformatter import VideoReformatter

_USUAL_FPS = Fraction(25)
_MAX_MISSING_FRAMES = 2.5
"""Headers round their length, and some count the decoder's delay."""
_MAX_JITTER_SECONDS = Fraction(1, 2)
"""A timestamp that repeats or lags by less moves only its own frame. One that lags by more begins a new recording."""
_FORMATS_WITH_ONE_DURATION = ("asf", "flv", "matroska,webm")
"""FFmpeg may give each of their streams the file's duration, though the sound may outlast the pictures."""
_MAX_BYTES_BETWEEN_BLOCKS = 512
"""In a whole Matroska file, only short headers lie between the packets."""
_ORIENTATIONS = {
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
"""EXIF's number for each display matrix."""


class Frame(NamedTuple):
    """One frame of a video."""

    index: int  # type: ignore[assignment]
    """Its position among the frames that decode, from 0."""
    seconds: float
    """When it is shown, after the first frame. It always grows."""
    pixels: np.ndarray
    """Upright RGB: uint8 of shape (height, width, 3)."""


@dataclass
class Faults:
    """What a pass over a video has met."""

    num_frames: int = 0
    num_errors: int = 0
    first_error: int = 0
    """The number of the frame near which it lies."""

    def note_error(self) -> None:
        if not self.num_errors:
            self.first_error = self.num_frames
        self.num_errors += 1


class Video:
    """A local video file. Frame N is the Nth that decodes, whatever the header says.

    Args:
        path: The file. A `DataError` is raised unless its first frame decodes.
    """

    size: tuple[int, int]
    """The width and the height of the upright frames."""
    fps: float
    """The mean number of frames a second, as the header states it. Each frame has its true time."""
    pixel_aspect: Fraction
    """An upright pixel's width over its height. Frames are not stretched by it."""
    damage: list[str]
    """What is wrong with the file, in sentences. It is known once `frames` has reached the end."""

    def __init__(self, path: Path) -> None:
        self.path = path = Path(path)
        with open_stream(path) as (container, stream):
            first = next(decoded_frames(container, stream, Faults()), None)
            if first is None:
                raise DataError(f"{path} has no frame that can be decoded.")
            self._rate = stream.average_rate or stream.guessed_rate or _USUAL_FPS
            aspect = stream.sample_aspect_ratio or Fraction(1)
        self._stored_size = (first.width, first.height)
        self._orientation = _orientation_of(first)
        self.size = oriented_size(self._stored_size, self._orientation)
        self.fps = float(self._rate)
        self.pixel_aspect = Fraction(*oriented_size(aspect.as_integer_ratio(), self._orientation))
        self.damage = []

    def frames(self, start: int = 0, every: int = 1) -> Generator[Frame, None, None]:
        """Yield the frames in order. Damage is passed over, as players do, and noted in `damage`.

        Args:
            start: The first frame's number. Those before it are decoded too, since seeking may land on another.
            every: Yield only the frames whose number is a multiple of this.
        """
        from av.video.reformatter import VideoReformatter

        reformatter = VideoReformatter()
        faults = Faults()
        first_resized = None
        with open_stream(self.path) as (container, stream):
            clock = _Clock(container, stream, self._rate)
            for index, decoded in enumerate(decoded_frames(container, stream, faults)):
                seconds = clock.advance(decoded)
                if first_resized is None and (decoded.width, decoded.height) != self._stored_size:
                    first_resized = index
                if index >= start and index % every == 0:
                    yield Frame(index, seconds, self._pixels(decoded, reformatter))
            stated_seconds = _stated_seconds(container, stream)
        self.damage = []
        if faults.num_errors:
            self.damage.append(f"It is damaged near frame {faults.first_error:,}: frames may be spoilt or missing.")
        interval = max(1 / self.fps, clock.end / max(faults.num_frames, 1))  # an AVI may state its clock's rate
        if stated_seconds - clock.end > _MAX_MISSING_FRAMES * interval:
            self.damage.append(
                f"It ends after {faults.num_frames:,} frames, at {clock.end:.2f} s, though its header says "
                f"{stated_seconds:.2f} s."
            )
        if first_resized is not None:
            self.damage.append(f"Its size changes at frame {first_resized:,}. Frames are resized to the first one's.")

    def _pixels(self, decoded: VideoFrame, reformatter: VideoReformatter) -> np.ndarray:
        rgb = reformatter.reformat(decoded, *self._stored_size, format="rgb24", threads=1)
        return turned_upright(rgb.to_ndarray(), self._orientation)


def decoded_frames(
    container: InputContainer, stream: VideoStream, faults: Faults, first_pts: int | None = None
) -> Iterator[VideoFrame]:
    """Yield every frame that decodes, and note the errors in `faults`.

    It begins at the container's position, or at the next packet that has the timestamp `first_pts`.
    """
    import av

    packets = _packets(container, stream, faults)
    if first_pts is not None:
        packets = dropwhile(lambda packet: packet is not None and packet.pts != first_pts, packets)
    for packet in packets:
        try:
            frames = stream.codec_context.decode(packet)
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            faults.note_error()
            continue
        for frame in frames:
            if frame.is_corrupt:
                faults.note_error()
            faults.num_frames += 1
            yield frame


def _packets(container: InputContainer, stream: VideoStream, faults: Faults) -> Iterator[Packet | None]:
    """Yield the packets that can be read, and then None, which drains the decoder."""
    import av

    is_matroska = "matroska" in container.format.name
    try:
        for packet in _matroska_packets(container, stream, faults) if is_matroska else container.demux(stream):
            if packet.is_corrupt:
                faults.note_error()
            if packet.size:  # an empty one would drain the decoder
                yield packet
    except av.FFmpegError:
        faults.note_error()
    yield None


def _matroska_packets(container: InputContainer, stream: VideoStream, faults: Faults) -> Iterator[Packet]:
    """FFmpeg skips a damaged part of such a file without an error. It shows as bytes that belong to no packet."""
    start = None
    size = 0
    for packet in container.demux():
        if packet.pos not in (None, start):  # the packets of one block share a position
            if start is not None and packet.pos - start - size > _MAX_BYTES_BETWEEN_BLOCKS:
                faults.note_error()
            start = packet.pos
            size = 0
        size += packet.size + sum(side_data.data_size for side_data in packet.iter_sidedata())  # such as alpha
        if packet.stream.index == stream.index:
            yield packet


class _Clock:
    """Gives each frame its time. Where timestamps are missing or start anew, time goes on at the stated rate."""

    def __init__(self, container: InputContainer, stream: VideoStream, rate: Fraction) -> None:
        self._time_base = stream.time_base or 1 / rate
        self._interval = 1 / rate
        self._has_only_decoding_times = container.format.name == "avi"
        self._origin: Fraction | None = None
        self._time = -self._interval
        self.end = 0.0
        """When the latest frame stops being shown."""

    def advance(self, frame: VideoFrame) -> float:
        ticks = frame.dts if self._has_only_decoding_times else frame.pts
        if ticks is None:
            self._time += self._interval
        else:
            stamp = ticks * self._time_base
            if self._origin is None or stamp - self._origin < self._time - _MAX_JITTER_SECONDS:
                self._origin = stamp - self._time - self._interval
            time = stamp - self._origin
            self._time = time if time > self._time else self._time + self._interval / 100
        self.end = float(self._time + (frame.duration * self._time_base or self._interval))
        return float(self._time)


def _stated_seconds(container: InputContainer, stream: VideoStream) -> float:
    """Return the stream's length by the header, or 0 if that states none."""
    if container.format.name == "avi":  # FFmpeg fits the duration of one that is cut short to the file
        return float(stream.frames * (stream.time_base or 0))
    if "matroska" in container.format.name:  # its tag says when the stream ends
        with suppress(KeyError, ValueError):
            hours, minutes, seconds = map(float, stream.metadata["DURATION"].split(":"))
            return hours * 3600 + minutes * 60 + seconds - float((stream.start_time or 0) * (stream.time_base or 0))
    if container.format.name in _FORMATS_WITH_ONE_DURATION and len(container.streams) > 1:
        return 0
    return float((stream.duration or 0) * (stream.time_base or 0))


def _orientation_of(frame: VideoFrame) -> int:
    """Return the EXIF orientation that the display matrix stands for. A phone's front camera also mirrors."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return UPRIGHT
    a, b, _, c, d = struct.unpack_from("=5i", bytes(side_data))
    matrix = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)
    return _ORIENTATIONS.get(tuple(np.sign(matrix).tolist()), UPRIGHT)
