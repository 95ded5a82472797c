"""Small videos whose frames tell their own numbers, and killing a command that reads them."""

import importlib
import os
import signal
import struct
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from support.photos import command_in_child

_BITS = 8


def numbered(number, size=(64, 48)):
    """A frame whose top half has its number as black and white bars, above a red left and a blue right."""
    width, height = size
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[:, : width // 2] = (200, 40 + number % 128, 30)
    pixels[:, width // 2 :] = (30, 90, 200)
    bits = (number >> np.arange(width) * _BITS // width) & 1
    pixels[: height // 2] = 255 * bits[:, None]
    return pixels


def number_of(pixels):
    height, width = pixels.shape[:2]
    bars = pixels[height // 4, width // (2 * _BITS) :: width // _BITS, 1]
    return sum(int(bar > 127) << bit for bit, bar in enumerate(bars))


def write_video(
    path, frames=20, *, codec="libx264", pixel_format="yuv420p", times=None, options=None, container=None, setup=None
):
    """Write RGB frames, or that many `numbered` ones, 25 a second or at `times` in ms. `setup` gets the stream."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    frames = [numbered(number) for number in range(frames)] if isinstance(frames, int) else frames
    with av.open(str(path), "w", options=container or {}) as file:
        stream = file.add_stream(codec, 25, options or {})
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = pixel_format
        stream.codec_context.thread_count = 1
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if setup:
            setup(stream)
        matrix = "ITU709" if stream.codec_context.colorspace == 1 else "ITU601"
        levels = "JPEG" if stream.codec_context.color_range == 2 else None
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame = frame.reformat(format=pixel_format, dst_colorspace=matrix, dst_color_range=levels, threads=1)
            frame.pts = times[number] if times else number
            frame.time_base = Fraction(1, 1000 if times else 25)
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return path


def write_lossless(path, frames=20, **options):
    return write_video(path, frames, codec="libx264rgb", pixel_format="rgb24", options={"qp": "0"}, **options)


def with_display_matrix(path, a, b, c, d):
    """Set the matrix in the track's header, as a phone does. It maps a stored (x, y) to (a x + c y, b x + d y)."""
    content = bytearray(path.read_bytes())
    struct.pack_into(">5i", content, content.index(b"tkhd") + 44, *(value << 16 for value in (a, b, 0, c, d)))
    path.write_bytes(content)
    return path


def cut_short(path, share):
    content = Path(path).read_bytes()
    Path(path).write_bytes(content[: int(len(content) * share)])


def killed(module, function, call, *arguments):
    """Run the command, and kill it just before that call of a module's function."""
    module = importlib.import_module(module)
    original = getattr(module, function)
    calls = []

    def counting(*args, **options):
        calls.append(args)
        if len(calls) == call:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **options)

    setattr(module, function, counting)
    command_in_child(*arguments)


def noisy(count):
    """Numbered frames that each take about as many bytes, so that a share of the file is a share of the frames."""
    rng = np.random.default_rng(0)
    frames = [numbered(number) for number in range(count)]
    for pixels in frames:
        pixels[32:] = rng.integers(0, 256, (16, 64, 1))
    return frames
