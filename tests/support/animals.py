"""Small SLEAP projects, written by sleap-io: two bright animals that cross a fixed arena."""

from pathlib import Path

import av
import numpy as np
import pytest

NODES = ["head", "tail", "port", "starboard"]
WIDTH, HEIGHT = 96, 64


def sleap_io():
    return pytest.importorskip("sleap_io")


def pose(number, animal):
    shape = np.array([[8, 0], [-8, 0], [0, -4], [0, 4]], float)
    return shape + np.array([20.25 + number, 16.5 + 30 * animal])


def picture(number, clip=0):
    pixels = np.random.default_rng(0).integers(0, 90, (HEIGHT // 8, WIDTH // 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    pixels[0, clip] = 255
    for animal in range(2):
        x, y = pose(number, animal).mean(0).astype(int)
        pixels[y - 1 : y + 2, x - 2 : x + 3] = (255, 120, 0)
    return pixels


def write_clip(path, count, clip=0):
    """Write a lossless video."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("png", 10, width=WIDTH, height=HEIGHT, pix_fmt="rgb24")
        for number in range(count):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture(number, clip), "rgb24")))
        container.mux(stream.encode())


def video_entry(name):
    """Return a video that sleap-io does not open."""
    metadata = {"filename": name, "shape": [99, HEIGHT, WIDTH, 3]}
    return sleap_io().Video(name, backend_metadata=metadata, open_backend=False)


def project(videos, count=4):
    """Return labels with two tracked animals in the first frames of each video, which is a name or sleap-io's."""
    sio = sleap_io()
    skeleton = sio.Skeleton(NODES.copy(), edges=[("head", "tail")], symmetries=[("port", "starboard")])
    tracks = [sio.Track("one"), sio.Track("two")]
    frames = []
    for video in videos:
        video = video_entry(video) if isinstance(video, str) else video
        for number in range(count):
            animals = [sio.Instance.from_numpy(pose(number, n), skeleton, track=tracks[n]) for n in range(2)]
            frames.append(sio.LabeledFrame(video, number, animals))
    return sio.Labels(frames)


def add_prediction(labels, frame, points, track=None):
    prediction = sleap_io().PredictedInstance.from_numpy(points, labels.skeleton, score=0.9, track=track)
    frame.instances.append(prediction)
    return prediction


def add_frame(labels, number, **options):
    frame = sleap_io().LabeledFrame(labels.videos[0], number, **options)
    labels.append(frame)
    return frame


def save_project(labels, path="data/labels.slp", **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    sleap_io().save_slp(labels, str(path), verbose=False, **options)
    return Path(path)
