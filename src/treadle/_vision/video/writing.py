"""Writing H.264 in MP4, which players and browsers open, with the timing of the video that it shows."""

from __future__ import annotations

import io
from collections.abc import Iterable
from fractions import Fraction
from types import TracebackType
from typing import IO, TYPE_CHECKING, Self

import numpy as np

from treadle._vision.resizing import resized, scaled_size
from treadle._vision.video.reading import Frame, Video

if TYPE_CHECKING:
    from av import Packet
    from av.container import OutputContainer

_MIN_SIDE = 480
_MAX_SIDE = 1920
_TIME_BASE = Fraction(1, 90_000)
_BT709 = 1
_LIMITED_RANGE = 1
_ENCODER_OPTIONS = {
    "preset": "veryfast",
    "crf": "20",
    # Without B-frames, and with equal headers, pieces can be joined. The look-ahead would hold many frames.
    "x264-params": "bframes=0:stitchable=1:mbtree=0:rc-lookahead=0:sync-lookahead=0",
}


class VideoWriter:
    """Writes pictures of a video's frames to an MP4. Use it in a `with` block. Equal pictures give equal bytes.

    Args:
        file: An empty binary file that can seek.
        source: The video whose timing and shape of pixels it gets.
    """

    scale: float
    """The pixels of a `picture` for each of the frame's. Its longer side is from 480 to 1920."""

    def __init__(self, file: IO[bytes], source: Video) -> None:
        side = max(source.size)
        self.scale = min(max(side, _MIN_SIDE), _MAX_SIDE) / side
        self._size = scaled_size(source.size, self.scale)
        self._source = source
        self._container = _open_mp4(file)
        rate = Fraction(source.fps).limit_denominator(1001) or Fraction(1)
        self._stream = stream = self._container.add_stream("libx264", rate, _ENCODER_OPTIONS)
        stream.width, stream.height = (length + length % 2 for length in self._size)  # as yuv420p needs
        stream.pix_fmt = "yuv420p"
        stream.time_base = _TIME_BASE
        codec = stream.codec_context
        codec.time_base = _TIME_BASE
        codec.sample_aspect_ratio = source.pixel_aspect
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range = _LIMITED_RANGE
        codec.thread_count = 1  # the bytes depend on it
        self._latest_pts = -1

    def picture(self, frame: Frame) -> np.ndarray:
        """Return a copy of a frame to draw on, resized by `scale`.

        Args:
            frame: One of the source's.
        """
        return resized(frame.pixels, self._size).copy()

    def write(self, picture: np.ndarray, seconds: float) -> None:
        """Add a picture.

        Args:
            picture: RGB uint8. It is resized if its size is not that of `picture`.
            seconds: When it is shown, which is its frame's time.
        """
        import av

        width, height = self._size
        even = np.pad(resized(picture, self._size), ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        frame = av.VideoFrame.from_ndarray(even, "rgb24").reformat(
            format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG", threads=1
        )
        frame.pts = self._latest_pts = max(round(seconds / _TIME_BASE), self._latest_pts + 1)
        frame.time_base = _TIME_BASE
        self._mux(self._stream.encode(frame))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._container:
            if error is None:
                self._mux(self._stream.encode(None))

    def _mux(self, packets: Iterable[Packet]) -> None:
        for packet in packets:
            packet.duration = round(1 / self._source.fps / _TIME_BASE)  # only the last one's counts
            self._container.mux(packet)


def join_videos(pieces: Iterable[bytes], file: IO[bytes]) -> None:
    """Write one MP4 from several that `VideoWriter` made of consecutive frames, without encoding them again."""
    import av

    with _open_mp4(file) as joined:
        stream = None
        pts = -1
        for content in pieces:
            with av.open(io.BytesIO(content), "r", format="mp4") as piece:
                source = piece.streams.video[0]
                stream = stream or joined.add_stream_from_template(source)
                for packet in piece.demux(source):
                    if packet.pts is not None:
                        packet.pts = packet.dts = pts = max(packet.pts, pts + 1)
                        packet.stream = stream
                        joined.mux(packet)


def _open_mp4(file: IO[bytes]) -> OutputContainer:
    import av

    # A buffered write runs Python's signal handlers. PyAV would drop their exception, and go on with a broken file.
    unbuffered = file.raw if isinstance(file, io.BufferedWriter) else file
    return av.open(unbuffered, "w", format="mp4", options={"movie_timescale": str(_TIME_BASE.denominator)})
