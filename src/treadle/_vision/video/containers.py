"""Telling videos by their names, and opening one so that FFmpeg reads that local file and nothing else."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from treadle._vision.read_errors import as_data_errors
from treadle.errors import DataError, SettingError

if TYPE_CHECKING:
    from av import VideoStream
    from av.container import InputContainer

MAX_FRAME_PIXELS = 8192 * 8192

_SUFFIXES_BY_DEMUXER = {
    "mov": (".mp4", ".m4v", ".mov", ".3gp"),
    "matroska": (".mkv", ".webm"),
    "avi": (".avi",),
    "asf": (".wmv", ".asf"),
    "flv": (".flv",),
    "mpeg": (".mpg", ".mpeg", ".vob"),
    "mpegvideo": (".m2v",),
    "mpegts": (".ts", ".mts", ".m2ts"),
    "mxf": (".mxf",),
    "ogg": (".ogv",),
    "h264": (".h264",),
    "hevc": (".h265", ".hevc"),
    "yuv4mpegpipe": (".y4m",),
}
_SUFFIXES = {suffix for suffixes in _SUFFIXES_BY_DEMUXER.values() for suffix in suffixes}
_OPTIONS = {
    # FFmpeg goes by content, and would follow a playlist named clip.mp4 to other files and hosts.
    "format_whitelist": ",".join(_SUFFIXES_BY_DEMUXER),
    "protocol_whitelist": "none",
    "max_pixels": str(MAX_FRAME_PIXELS),
}


def is_video(path: Path) -> bool:
    """Return whether a path is named like a video, and is no folder.

    Args:
        path: It counts even if it is missing or broken, so that this is reported.
    """
    return path.suffix.lower() in _SUFFIXES and not path.is_dir()


def require_pyav(task: str) -> None:
    """Raise a `SettingError` that says what to install for a task, such as "Reading clip.mp4"."""
    if not find_spec("av"):
        raise SettingError(f"{task} needs PyAV, which is not installed: pip install 'treadle[video]'")


@contextmanager
def open_stream(path: Path) -> Iterator[tuple[InputContainer, VideoStream]]:
    """Yield a file's container and its main video stream. Any failure is a `DataError` that names the file."""
    require_pyav(f"Reading {path}")
    import av

    with as_data_errors(path):
        if not path.is_file():
            raise DataError(f"{path} is not a file." if path.exists() else f"{path} does not exist.")
        with path.open("rb", buffering=0) as file:
            try:
                container = av.open(file, "r", options=_OPTIONS, metadata_errors="replace")
            except (av.FFmpegError, OSError):
                raise DataError(
                    f"{path} is not a video that can be read. It may be of another format, or a recording or a copy "
                    "that was cut off before its index was written."
                ) from None
            with container:
                stream = container.streams.best("video")
                if not isinstance(stream, av.VideoStream) or stream.disposition & stream.disposition.attached_pic:
                    raise DataError(f"{path} holds no video stream.")
                if stream.codec_context is None:
                    raise DataError(f"{path} has a codec that PyAV cannot decode. Convert it to H.264.")
                if stream.width * stream.height > MAX_FRAME_PIXELS:
                    raise DataError(f"{path} has frames of over {MAX_FRAME_PIXELS:,} pixels, which is the limit.")
                stream.codec_context.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
                stream.codec_context.thread_count = 1  # what damage decodes to depends on the threads
                yield container, stream
