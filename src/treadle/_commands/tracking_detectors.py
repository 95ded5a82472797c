"""Where `treadle track` gets its detections: from a `detect` run, or from a MOT file."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, PositiveFloat, ValidationError

from treadle._commands.video_model import VideoModel, stretches
from treadle._formats.tables import text_encoding
from treadle._tracking import mot
from treadle._tracking.tracker import Detections, TrackerSettings
from treadle._vision.video.reading import Frame, Video
from treadle.errors import DataError, SettingError

Stretch = tuple[Sequence[Frame], list[Detections]]
"""Some frames in a row, and the detections in each."""

_FRAMES_IN_STRETCH = 256
_NO_DETECTIONS = Detections(np.zeros((0, 4)), np.zeros(0, int), np.zeros(0))


class RunDetector:
    """Finds the subjects with a `detect` run."""

    def __init__(self, model: VideoModel) -> None:
        self._model = model
        self.classes: Mapping[int, str] = dict(enumerate(model.job.facts["classes"]))
        self.threshold: float = model.recipe.confidence_threshold()  # type: ignore[attr-defined]
        self.box_size: float | None = getattr(model.job.settings, "box_size", None)
        self.skip_bad: bool = model.recipe.settings.skip_bad

    def stretches(self, video: Video | None, start: int) -> Iterator[Stretch]:
        assert video is not None
        for frames in stretches(video, self._model.job.settings.batch_size, start):
            tables = [prediction.double().numpy() for prediction in self._model.predict(video, frames)]
            yield frames, [Detections(table[:, :4], table[:, 4].astype(int), table[:, 5]) for table in tables]


class _FileSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    confidence: float = TrackerSettings.threshold
    box_size: PositiveFloat | None = None
    encoding: str | None = None
    skip_bad: bool = False
    device: str = "auto"
    """It is for the runs that go with the file."""


class FileDetector:
    """Takes the subjects from a MOT file. The video is needed only for its pixels and its times."""

    def __init__(self, path: Path, overrides: Mapping[str, Any]) -> None:
        try:
            settings = _FileSettings(**overrides)
        except ValidationError as error:
            problem = error.errors()[0]
            known = ", ".join(_FileSettings.model_fields)
            raise SettingError(f"{problem['loc'][0]}: {problem['msg']}. A file of detections takes {known}.") from None
        self.path = path
        with text_encoding(settings.encoding):
            self._detections = mot.read_detections(path)
        labels = {label for found in self._detections.values() for label in found.labels.tolist()}
        self.classes: Mapping[int, str] = {label: str(label) if label >= 0 else "" for label in sorted(labels)}
        self.threshold = settings.confidence
        self.box_size = settings.box_size
        self.skip_bad = settings.skip_bad
        highest = max(found.confidences.max() for found in self._detections.values())
        if highest < self.threshold:
            raise DataError(
                f"No detection in {path} reaches confidence={self.threshold:g}, so none would start a track. "
                f"The highest is {highest:g}. Give a lower confidence=."
            )

    def stretches(self, video: Video | None, start: int) -> Iterator[Stretch]:
        num_frames = max(self._detections) + 1
        for frames in stretches(video, _FRAMES_IN_STRETCH, start) if video else _without_pixels(start, num_frames):
            start += len(frames)
            yield frames, [self._detections.get(frame.index, _NO_DETECTIONS) for frame in frames]
        if video and start < num_frames:
            raise DataError(f"{self.path} goes up to frame {num_frames:,}, and {video.path} has {start:,} frames.")


def _without_pixels(start: int, stop: int) -> Iterator[list[Frame]]:
    for first in range(start, stop, _FRAMES_IN_STRETCH):
        yield [Frame(index, math.nan, np.zeros(0)) for index in range(first, min(first + _FRAMES_IN_STRETCH, stop))]
