"""TensorBoard events, written in the loop's own thread so that they can be cut back to a checkpoint like any log.

Each function returns the bytes to append to an events file. The header and the scalars are encoded by hand: protobuf's
objects took a tenth of a tiny model's step, and importing them as long as a hundred steps.
"""

import struct
import time
from collections.abc import Mapping
from functools import lru_cache

import google_crc32c

from treadle._logging.histograms import Histogram
from treadle._logging.pictures import Picture

_FLOAT = struct.Struct("<f")
_DOUBLE = struct.Struct("<d")
_MAX_FLOAT32 = 3.4e38
_RGB_COLORSPACE = 3
# An `Event` in protobuf's wire format. Its fields: wall_time (0x09), step (0x10), and summary (0x2a) after its length.
_SCALARS_EVENT = b"\x09%b\x10%b\x2a%b%b"
# Its fields: wall_time (0x09), and file_version (0x1a) after its length.
_HEADER_EVENT = b"\x09%b\x1a\x0dbrain.Event:2"


def file_header() -> bytes:
    return _record(_HEADER_EVENT % _DOUBLE.pack(time.time()))


def scalars_event(step: int, values: Mapping[str, float], prefix: str = "") -> bytes:
    try:
        summary = b"".join([_scalar_prefix(prefix + tag) + _FLOAT.pack(value) for tag, value in values.items()])
    except OverflowError:
        clamped = {tag: min(max(value, -_MAX_FLOAT32), _MAX_FLOAT32) for tag, value in values.items()}
        return scalars_event(step, clamped, prefix)
    return _record(_SCALARS_EVENT % (_DOUBLE.pack(time.time()), _varint(step), _varint(len(summary)), summary))


def histograms_event(step: int, histograms: Mapping[str, Histogram]) -> bytes:
    from tensorboardX.proto.event_pb2 import Event

    event = Event(wall_time=time.time(), step=step)
    for tag, histogram in histograms.items():
        message = event.summary.value.add(tag=_valid_utf8(tag)).histo
        message.min = histogram.edges[0]
        message.max = histogram.edges[-1]
        message.num = sum(histogram.counts)
        message.bucket_limit.extend(histogram.edges[1:])
        message.bucket.extend(histogram.counts)
    return _record(event.SerializeToString())


def image_event(step: int, picture: Picture) -> bytes:
    from tensorboardX.proto.event_pb2 import Event

    event = Event(wall_time=time.time(), step=step)
    message = event.summary.value.add(tag=picture.name).image
    message.width = picture.width
    message.height = picture.height
    message.colorspace = _RGB_COLORSPACE
    message.encoded_image_string = picture.jpeg
    return _record(event.SerializeToString())


@lru_cache(4096)
def _scalar_prefix(tag: str) -> bytes:
    """Return an encoded summary with one value, without the four bytes of the number at its end."""
    name = _valid_utf8(tag).encode()
    value = b"\x0a%b%b\x15" % (_varint(len(name)), name)  # its fields: tag (0x0a), and simple_value (0x15)
    return b"\x0a%b%b" % (_varint(len(value) + _FLOAT.size), value)


def _valid_utf8(text: str) -> str:
    return text.encode(errors="replace").decode()


@lru_cache(128)  # the lengths repeat, and so do a step's high bits
def _varint(number: int) -> bytes:
    """Encode an integer as protobuf does: seven bits a byte, with the high bit set in all but the last."""
    if number < 128:
        return bytes([number])
    return bytes([number & 127 | 128]) + _varint(number >> 7)


def _record(data: bytes) -> bytes:
    """Wrap an event in TensorFlow's record format."""
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _checksum(data: bytes) -> bytes:
    """Return TensorFlow's masked CRC-32C."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
