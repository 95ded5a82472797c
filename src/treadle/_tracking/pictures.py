"""The video of the results: each subject's box, id, trail and pose, in its track's colour."""

import copy
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import IO

import cv2
import numpy as np

from treadle._tracking.table import CENTRE, Skeleton, TableFrame
from treadle._vision.drawing import distinct_colours, draw_pose
from treadle._vision.sheet import Colour
from treadle._vision.video.captions import with_caption
from treadle._vision.video.reading import Video
from treadle._vision.video.writing import VideoWriter

_TIME_LAPSE_FPS = 10
_TRAIL_FRAMES = 40
_MIN_JOINT_CONFIDENCE = 0.05
_MIN_POSE_MARGIN = 16
_COLOURS = distinct_colours(60)
_BLACK = (0, 0, 0)


def write_video(file: IO[bytes], video: Video, frames: Iterable[TableFrame | None], skeleton: Skeleton) -> None:
    recent: deque[TableFrame | None] = deque(maxlen=_TRAIL_FRAMES)
    shown = copy.copy(video)
    shown.fps = video.fps if video.fps >= 1 else _TIME_LAPSE_FPS
    speed = shown.fps / video.fps
    with VideoWriter(file, shown) as writer:
        for frame, subjects in zip(video.frames(), frames, strict=True):
            recent.append(subjects)
            picture = writer.picture(frame)
            _draw_trails(picture, filter(None, recent), writer.scale)
            if subjects:
                _draw_subjects(picture, subjects, skeleton, writer.scale)
            writer.write(with_caption(picture, frame), frame.seconds / speed)


def _draw_trails(picture: np.ndarray, frames: Iterable[TableFrame], scale: float) -> None:
    trails = defaultdict(list)
    for frame in frames:
        centres = _as_pixels((frame.boxes[:, :2] + frame.boxes[:, 2:]) / 2 * scale)
        for track, centre in zip(frame.ids.tolist(), centres, strict=True):
            trails[track].append(centre)
    for track, trail in trails.items():
        cv2.polylines(picture, [np.array(trail, np.int32)], False, _colour(track), _line_width(picture), cv2.LINE_AA)


def _draw_subjects(picture: np.ndarray, frame: TableFrame, skeleton: Skeleton, scale: float) -> None:
    subjects = list(zip(frame.ids.tolist(), _as_pixels(frame.boxes * scale), frame.poses, strict=True))
    for track, box, pose in subjects:
        cv2.rectangle(picture, box[:2], box[2:], _colour(track), _line_width(picture))
        if skeleton != CENTRE:
            points = np.where(pose[:, 2:] >= _MIN_JOINT_CONFIDENCE, (pose[:, :2] + 0.5) * scale - 0.5, np.nan)
            _draw_pose_near(picture, box, points, skeleton, _colour(track))
    for track, box, _ in subjects:
        _draw_id(picture, track, box[:2])


def _draw_pose_near(
    picture: np.ndarray, box: Sequence[int], points: np.ndarray, skeleton: Skeleton, colour: Colour
) -> None:
    """Draw on the box's surroundings alone, since `draw_pose` fits its dots to the size of what it is given."""
    margin = max(box[2] - box[0], box[3] - box[1], _MIN_POSE_MARGIN)
    left, top, right, bottom = np.maximum(np.add(box, [-margin, -margin, margin, margin]), 0)
    if (surroundings := picture[top:bottom, left:right]).size:
        draw_pose(surroundings, points - (left, top), skeleton.limbs, [colour] * len(points))


def _draw_id(picture: np.ndarray, track: int, corner: Sequence[int]) -> None:
    """Draw a tag above a box's corner, or as near to it as the picture allows."""
    line_width = _line_width(picture)
    font = (cv2.FONT_HERSHEY_SIMPLEX, 0.3 * line_width)
    width, height = (side + 4 * line_width for side in cv2.getTextSize(str(track), *font, line_width)[0])
    left = max(corner[0], 0)
    bottom = max(corner[1], height)
    cv2.rectangle(picture, (left, bottom - height), (left + width, bottom), _colour(track), cv2.FILLED)
    origin = (left + 2 * line_width, bottom - 2 * line_width)
    cv2.putText(picture, str(track), origin, *font, _BLACK, line_width, cv2.LINE_AA)


def _as_pixels(values: np.ndarray) -> list[list[int]]:
    return values.clip(-1e5, 1e5).round().astype(int).tolist()


def _colour(track: int) -> Colour:
    return _COLOURS[(track - 1) % len(_COLOURS)]


def _line_width(picture: np.ndarray) -> int:
    return max(2, round(max(picture.shape[:2]) / 600))
