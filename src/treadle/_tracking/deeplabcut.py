"""Writing tracks as the CSV of a multi-animal DeepLabCut project: a row for each frame, and columns for each track."""

from collections.abc import Iterable, Sequence
from itertools import product
from typing import IO

import numpy as np

from treadle._run.text import csv_lines
from treadle._tracking.table import TableFrame, track_name

MAX_TRACKS = 200
"""Each track has cells in every frame, so the file of a long video of passers-by would be huge, and nearly empty."""

_LEVELS = ("scorer", "individuals", "bodyparts", "coords")


def write(file: IO[bytes], frames: Iterable[TableFrame | None], num_tracks: int, joints: Sequence[str]) -> None:
    """Write all frames of a video. Its readers take a row's position for its time, so empty frames have rows too."""
    tracks = range(1, max(num_tracks, 1) + 1)  # pandas cannot read a table without columns
    columns = product(["treadle"], map(track_name, tracks), joints, ("x", "y", "likelihood"))
    file.write(csv_lines(zip(_LEVELS, *columns, strict=True)))
    for number, frame in enumerate(frames):
        poses = np.full((len(tracks), len(joints), 3), np.nan)
        if frame:
            poses[frame.ids - 1] = frame.poses
        file.write(csv_lines([[number, *poses.ravel().tolist()]]))
