"""Scoring a table of tracks against a user's file of true ones: MOT text, or a SLEAP project with poses."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from treadle._recipes.poses.projects import read_poses
from treadle._tracking import mot
from treadle._tracking.scores import Subjects, Tally, TrueFrame, tally
from treadle._tracking.table import CENTRE, Skeleton, TableFrame
from treadle._vision.poses.boxes import animal_boxes
from treadle._vision.poses.labels import PoseFrame
from treadle.errors import DataError, warn

_MAX_DOUBTFUL_SHARE = 0.01
"""So few boxes, as of a track that outlasts its subject, change MOTA by at most a point. They count as false."""


class Truth:
    """The true tracks of one video.

    Args:
        path: A MOT file, or a `.slp` file.
        video: The video's file, by whose name its frames are found in a project of several videos.
        skeleton: That of the tracks which are to be scored.
        box_size: As for `animal_boxes`.
    """

    def __init__(self, path: Path, video: Path, skeleton: Skeleton, box_size: float | None) -> None:
        self.path = path
        self._has_poses = path.suffix.lower() == ".slp"
        self.frames = _read_sleap(path, video, skeleton, box_size) if self._has_poses else mot.read_truth(path)
        if not any(len(frame.subjects.ids) for frame in self.frames.values()):
            raise DataError(f"{path} has no subject to score in {video.name}.")

    def tally(self, frames: Iterable[TableFrame], unlabelled: Literal["skip", "empty"] | None = None) -> Tally:
        """Compare the tracks with the truth. `unlabelled` says how to take the frames that it lacks.

        SLEAP lists its frames, so the others are skipped. A MOT file has no line for an empty frame, nor for one that
        nobody labelled. So without `unlabelled`, a `DataError` is raised if that matters.
        """
        skips = unlabelled == "skip" if unlabelled else self._has_poses
        tracked = {
            frame.number: Subjects(frame.ids, frame.boxes, frame.poses[..., :2])
            for frame in frames
            if frame.number in self.frames or not skips
        }
        num_doubtful = sum(len(subjects.ids) for number, subjects in tracked.items() if number not in self.frames)
        num_true = sum(len(frame.subjects.ids) for frame in self.frames.values())
        if unlabelled is None and num_doubtful > _MAX_DOUBTFUL_SHARE * num_true:
            raise DataError(
                f"{self.path} has {len(self.frames):,} frame(s), from {min(self.frames) + 1:,} to "
                f"{max(self.frames) + 1:,}, and {num_doubtful:,} tracked box(es) lie in other frames. If those were "
                "not labelled, add --unlabelled skip. If they are empty, add --unlabelled empty. The tracks are "
                "written."
            )
        return tally(self.frames, tracked)


def _read_sleap(path: Path, video: Path, skeleton: Skeleton, box_size: float | None) -> dict[int, TrueFrame]:
    """Predictions count too: proofreading corrects their tracks, and leaves them predictions."""
    poses = read_poses(path, predictions=True)
    frames = _frames_of(video, poses.frames, path)
    joints = CENTRE.joints if skeleton == CENTRE and len(poses.joints) == 1 else poses.joints
    if skeleton != CENTRE and not set(joints) & set(skeleton.joints):
        warn(f"{path} has none of the keypoints run's joints, so the poses are not scored.")
    unknown = np.full(2, np.nan)
    all_boxes = iter(animal_boxes([animal.points for frame in frames for animal in frame.animals], box_size))
    ids: dict[str | None, int] = {}
    truth = {}
    for frame in frames:
        tracks = [animal.track for animal in frame.animals]
        if len(set(tracks)) < len(tracks):
            raise DataError(f"{path}: the animals in frame {frame.number} do not each have a track of their own.")
        by_joint = [dict(zip(joints, animal.points, strict=True)) for animal in frame.animals]
        points = [[known.get(joint, unknown) for joint in skeleton.joints] for known in by_joint]
        subjects = Subjects(
            np.array([ids.setdefault(track, len(ids)) for track in tracks], int),
            np.reshape([next(all_boxes) for _ in tracks], (-1, 4)),
            np.reshape(points, (-1, len(skeleton.joints), 2)),
        )
        truth[frame.number or 0] = TrueFrame(subjects)
    return truth


def _frames_of(video: Path, frames: Sequence[PoseFrame], path: Path) -> list[PoseFrame]:
    names = {frame.video or "" for frame in frames}
    if len(names) > 1:
        names = {name for name in names if Path(name).stem == video.stem}
        if len(names) != 1:
            raise DataError(f"{path} has several videos, and {len(names) or 'none'} of them called {video.stem}.")
    return [frame for frame in frames if (frame.video or "") in names]
