"""TensorBoard events, written in the loop's own thread so that they can be cut back to a checkpoint like any log."""

import struct
import time
from collections.abc import Mapping
from functools import lru_cache

import google_crc32c
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from treadle._logging.histograms import Histogram
from treadle._logging.pictures import Picture

FILE_NAME = "events.out.tfevents.treadle"

_FLOAT, _DOUBLE = struct.Struct("<f"), struct.Struct("<d")


def file_header() -> bytes:
    return _framed(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())


def scalars(step: int, values: Mapping[str, float], prefix: str = "") -> bytes:
    """Encoded by hand, since it is written at every step: protobuf's objects took a tenth of a tiny model's."""
    try:
        summary = b"".join([_start_of_value(prefix + tag) + _FLOAT.pack(value) for tag, value in values.items()])
    except OverflowError:  # beyond a float32
        return scalars(step, {tag: min(max(value, -3.4e38), 3.4e38) for tag, value in values.items()}, prefix)
    return _framed(b"\x09%b\x10%b\x2a%b%b" % (_DOUBLE.pack(time.time()), _varint(step), _varint(len(summary)), summary))


def histograms(step: int, named: Mapping[str, Histogram]) -> bytes:
    event = Event(wall_time=time.time(), step=step)
    for tag, own in named.items():
        bins = event.summary.value.add(tag=tag.encode(errors="replace").decode()).histo
        bins.min, bins.max, bins.num = own.edges[0], own.edges[-1], sum(own.counts)
        bins.bucket_limit.extend(own.edges[1:])
        bins.bucket.extend(own.counts)
    return _framed(event.SerializeToString())


def image(step: int, picture: Picture) -> bytes:
    event = Event(wall_time=time.time(), step=step)
    image = event.summary.value.add(tag=picture.name).image
    image.width, image.height, image.colorspace = picture.width, picture.height, 3
    image.encoded_image_string = picture.jpeg
    return _framed(event.SerializeToString())


@lru_cache(4096)
def _start_of_value(tag: str) -> bytes:
    """All of a summary with one value, but for the four bytes of the number."""
    return Summary(
        value=[Summary.Value(tag=tag.encode(errors="replace").decode(), simple_value=1)]
    ).SerializeToString()[:-4]


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _framed(data: bytes) -> bytes:
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


def _checksum(data: bytes) -> bytes:
    """TensorFlow's masked CRC-32C."""
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
