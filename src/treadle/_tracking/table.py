"""The tidy table of tracks, with a row for each subject in each frame. The other formats are made from it."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from treadle._recipes.core.writer import staged_rows
from treadle._run.text import csv_lines
from treadle._tracking.tracker import Tracked

_COLUMNS = ("frame", "seconds", "track", "class", "confidence", "xmin", "ymin", "xmax", "ymax")
_TRACK = _COLUMNS.index("track")
_CONFIDENCE = _COLUMNS.index("confidence")


class Skeleton(NamedTuple):
    joints: Sequence[str]
    limbs: Sequence[Sequence[int]]


CENTRE = Skeleton(("centre",), ())
"""The skeleton of subjects without a pose, whose one point is the centre of the box."""


class TableFrame(NamedTuple):
    """The rows of one frame."""

    number: int
    ids: np.ndarray
    boxes: np.ndarray
    confidences: np.ndarray
    poses: np.ndarray
    """Of shape (subjects, joints, 3): x, y and the likelihood. The first pixel's centre is at 0, 0."""


def header(joints: Sequence[str]) -> bytes:
    return csv_lines([[*_COLUMNS, *(f"{joint}_{value}" for joint in joints for value in ("x", "y", "likelihood"))]])


def lines(frame: int, seconds: float, tracked: Tracked, classes: Mapping[int, str], poses: np.ndarray) -> bytes:
    """Return a frame's rows. `poses` has the shape (subjects, joints, 3), with no joints if there are none."""
    rows = []
    for index, track in enumerate(tracked.ids.tolist()):
        name = classes[tracked.detections.labels[index]]
        box = tracked.boxes[index].round(2).tolist()
        confidence = round(float(tracked.detections.confidences[index]), 4)
        pose = np.hstack([poses[index, :, :2].round(2), poses[index, :, 2:].clip(0, 1).round(4)])
        rows.append([frame, round(seconds, 6), track, name, confidence, *box, *pose.ravel().tolist()])
    return csv_lines(rows)


def read_frames(path: Path) -> Iterator[TableFrame]:
    """Yield the frames that have rows, from a table that `header` and `lines` made."""
    for number, group in groupby(staged_rows(path), itemgetter(0)):
        rows = list(group)
        ids = np.array([int(row[_TRACK]) for row in rows])
        values = np.array([[float(cell or "nan") for cell in row[_CONFIDENCE:]] for row in rows])
        confidences, boxes, poses = np.split(values, [1, 5], axis=1)
        if not poses.size:
            poses = np.hstack([((boxes[:, :2] + boxes[:, 2:]) / 2 - 0.5).round(3), confidences])
        yield TableFrame(int(number), ids, boxes, confidences[:, 0], poses.reshape(len(rows), -1, 3))


def with_empty_frames(frames: Iterator[TableFrame], num_frames: int) -> Iterator[TableFrame | None]:
    """Yield each of a video's frames in turn, or None if it has no rows."""
    upcoming = next(frames, None)
    for number in range(num_frames):
        if upcoming and upcoming.number == number:
            yield upcoming
            upcoming = next(frames, None)
        else:
            yield None


def track_name(track: int) -> str:
    return f"track_{track}"
