"""MOTChallenge's text files. A line is `frame, id, left, top, width, height, confidence, ...`, and frames count from 1.

In true tracks the seventh column is 0 for a box that is not scored. In the layout of 2015, which has ten columns, a
place in the world follows. Since 2016 there are nine, and the class and the visibility follow.
"""

import math
from collections import defaultdict
from pathlib import Path

import numpy as np

from treadle._formats.coordinates import Coordinates
from treadle._formats.tables import Row, column_key, read_rows
from treadle._tracking.scores import Subjects, TrueFrame
from treadle._tracking.tracker import Detections, Tracked
from treadle.errors import DataError

MAX_FRAME = 10_000_000
MAX_BOXES_IN_FRAME = 2_000
_MAX_VALUE = 1e9
_COLUMNS = ("frame", "id", "left", "top", "width", "height", "confidence", "class")
_FRAME, _ID, _LEFT, _TOP, _WIDTH, _HEIGHT, _CONFIDENCE, _CLASS = range(len(_COLUMNS))
_NUM_COLUMNS_WITH_CLASS = (8, 9)
_NO_VALUE = -1
_DISTRACTOR_CLASSES = (2, 7, 8, 12)
"""A person on a vehicle, a static person, a distractor and a reflection."""


def read_detections(path: Path) -> dict[int, Detections]:
    """Return the detections by frame, counted from 0. If none has a confidence, all have 1."""
    frames = _read_frames(path)
    has_confidences = any((table[:, _CONFIDENCE] != _NO_VALUE).any() for table in frames.values())
    detections = {}
    for index, table in frames.items():
        confidences = table[:, _CONFIDENCE] if has_confidences else np.ones(len(table))
        detections[index] = Detections(_boxes(table), table[:, _CLASS].astype(int), confidences)
    return detections


def read_truth(path: Path) -> dict[int, TrueFrame]:
    """Return the true tracks by frame, counted from 0."""
    truth = {}
    for index, table in _read_frames(path).items():
        is_scored = table[:, _CONFIDENCE] != 0
        ids = table[is_scored, _ID].astype(int)
        if (ids < 0).any():
            raise DataError(f"{path}: a box in frame {index + 1} has the id {ids.min()}. Are these detections?")
        if len(set(ids)) < len(ids):
            raise DataError(f"{path}: two boxes in frame {index + 1} have the same id.")
        unscored = table[~is_scored]
        is_distractor = np.isin(unscored[:, _CLASS], _DISTRACTOR_CLASSES)
        truth[index] = TrueFrame(Subjects(ids, _boxes(table[is_scored])), _boxes(unscored), is_distractor)
    return truth


def lines(frame: int, tracked: Tracked) -> bytes:
    """Return a frame's lines in the layout of results, which has no class."""
    text = ""
    for track, box, confidence in zip(tracked.ids, tracked.boxes.round(2), tracked.detections.confidences, strict=True):
        left, top, right, bottom = box.tolist()
        bounds = f"{left:.2f},{top:.2f},{right - left:.2f},{bottom - top:.2f}"
        text += f"{frame + 1},{track},{bounds},{confidence:.4f},-1,-1,-1\n"
    return text.encode()


def _boxes(table: np.ndarray) -> np.ndarray:
    corners = table[:, [_LEFT, _TOP]]
    return np.concatenate([corners, corners + table[:, [_WIDTH, _HEIGHT]]], 1)


def _read_frames(path: Path) -> dict[int, np.ndarray]:
    """Return a table with `_COLUMNS` for each frame that has boxes."""
    rows = [row if len(row.cells) > 1 else Row(row.line, row.cells[0].split()) for row in read_rows(path)]
    if rows and column_key(rows[0].cell(_FRAME)).startswith("frame"):
        _require_mot_header(path, rows.pop(0))
    if not rows:
        raise DataError(f"{path} lists no boxes.")
    numbers = Coordinates(path, rows)
    frames: dict[int, list[list[float]]] = defaultdict(list)
    for row in rows:
        values = _read_row(numbers, row)
        in_frame = frames[int(values[_FRAME]) - 1]
        in_frame.append(values)
        if len(in_frame) > MAX_BOXES_IN_FRAME:
            raise DataError(f"{path}, line {row.line}: its frame has over {MAX_BOXES_IN_FRAME:,} boxes, the limit.")
    return {index: np.array(values) for index, values in frames.items()}


def _require_mot_header(path: Path, header: Row) -> None:
    """MOT files have no header. A table that has one may hold corners, which must not be taken for sizes."""
    if not column_key(header.cell(_WIDTH)).endswith(("w", "width")):
        raise DataError(f"{path} is no MOT file, whose columns are {', '.join(_COLUMNS[:_CLASS])}.")


def _read_row(numbers: Coordinates, row: Row) -> list[float]:
    place = f"{numbers.path}, line {row.line}"
    num_cells = max(column for column, cell in enumerate(row.cells, 1) if cell)
    num_read = len(_COLUMNS) if num_cells in _NUM_COLUMNS_WITH_CLASS else _CLASS
    values = [math.nan] * len(_COLUMNS)
    values[:num_read] = (numbers.at(row, column, name) for column, name in enumerate(_COLUMNS[:num_read]))
    for column, value in enumerate(values):
        if math.isnan(value) and column >= _CONFIDENCE:
            values[column] = _NO_VALUE
        elif math.isnan(value):
            raise DataError(f"{place} has no {_COLUMNS[column]}. A MOT file has {', '.join(_COLUMNS[:_CLASS])}.")
        elif abs(value) > _MAX_VALUE:
            raise DataError(f"{place}: the {_COLUMNS[column]} {value:g} is beyond the limit of {_MAX_VALUE:g}.")
        elif column in (_FRAME, _ID, _CLASS) and not value.is_integer():
            raise DataError(f"{place}: the {_COLUMNS[column]} {value:g} is no whole number.")
    if not 1 <= values[_FRAME] <= MAX_FRAME:
        raise DataError(f"{place} has the frame {values[_FRAME]:.0f}. In a MOT file they are 1 to {MAX_FRAME:,}.")
    if min(values[_WIDTH], values[_HEIGHT]) < 0:
        raise DataError(f"{place} has a negative width or height.")
    return values
