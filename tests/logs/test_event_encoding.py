"""The events that are encoded by hand have protobuf's own bytes."""

import pytest
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from treadle._logging import tensorboard


def payload(record):
    return record[12:-4]  # without the length and the two checksums


def test_the_header_is_protobufs():
    data = payload(tensorboard.file_header())
    assert data == Event(wall_time=Event.FromString(data).wall_time, file_version="brain.Event:2").SerializeToString()


@pytest.mark.parametrize("tag", ["loss", "größe/猫", "x" * 125, "long" * 100])
def test_scalars_are_protobufs(tag):
    data = payload(tensorboard.scalars_event(70_000, {tag: 0.25, "lr": 3}))
    summary = Summary(value=[Summary.Value(tag=tag, simple_value=0.25), Summary.Value(tag="lr", simple_value=3)])
    assert data == Event(wall_time=Event.FromString(data).wall_time, step=70_000, summary=summary).SerializeToString()
