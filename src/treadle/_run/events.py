"""TensorBoard events, written in the loop's own thread so that they can be cut back to a checkpoint like any log."""

import struct
import time
from collections.abc import Mapping

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

from treadle._run.histograms import Histogram
from treadle._run.pictures import Picture

FILE_NAME = "events.out.tfevents.treadle"


def file_header() -> bytes:
    return _framed(Event(wall_time=time.time(), file_version="brain.Event:2"))


def scalars(step: int, values: Mapping[str, float]) -> bytes:
    event = Event(wall_time=time.time(), step=step)
    for tag, value in values.items():
        event.summary.value.add(tag=tag.encode(errors="replace").decode(), simple_value=value)
    return _framed(event)


def histograms(step: int, named: Mapping[str, Histogram]) -> bytes:
    event = Event(wall_time=time.time(), step=step)
    for tag, own in named.items():
        bins = event.summary.value.add(tag=tag.encode(errors="replace").decode()).histo
        bins.min, bins.max, bins.num = own.edges[0], own.edges[-1], sum(own.counts)
        bins.bucket_limit.extend(own.edges[1:])
        bins.bucket.extend(own.counts)
    return _framed(event)


def image(step: int, picture: Picture) -> bytes:
    event = Event(wall_time=time.time(), step=step)
    image = event.summary.value.add(tag=picture.name).image
    image.width, image.height, image.colorspace = picture.width, picture.height, 3
    image.encoded_image_string = picture.jpeg
    return _framed(event)


def _framed(event: Event) -> bytes:
    data = event.SerializeToString()
    length = struct.pack("<Q", len(data))
    return length + struct.pack("<I", masked_crc32c(length)) + data + struct.pack("<I", masked_crc32c(data))
