"""The confidence threshold of `detect`: choosing it on the validation split, and saying where it came from."""

import math
import statistics
from collections.abc import Sequence
from typing import Self

import numpy as np
from pydantic import BaseModel, Field, JsonValue, ValidationError
from torch import Tensor

from treadle.recipes import Tuning
from treadle.vision import SampleDataset

from .facts import DetectFacts
from .matching import match
from .scene import Scene
from .settings import DetectSettings
from .tensors import true_boxes

DEFAULT_CONFIDENCE = 0.3
"""The threshold where none can be chosen."""

_CANDIDATES = np.arange(1, 100) / 100
_MAX_THRESHOLD = 0.5
"""The best threshold for true probabilities is half of the best F1 (Lipton et al., 2014). A higher one would fit the
val split's labelling errors, and lose objects in other scenes."""
_TOLERANCE = 0.3
"""Over the root of the number of objects, it is the share by which chance may well move an F1."""


def best_threshold(detections: Sequence[Tensor], truth: Sequence[Tensor]) -> float | None:
    """Return the median of the thresholds whose F1 is as good as the best, or `None` if none finds an object.

    On a small set the very best lies just below one hit's confidence, and would lose the next object like it.
    """
    counts = np.zeros((3, len(_CANDIDATES)), int)
    thresholds = _CANDIDATES[:, None].astype(np.float32)
    for matches in map(match, detections, truth):
        counts += [outcome(thresholds).sum(1) for outcome in (matches.hits, matches.false_alarms, matches.misses)]
    hits, false_alarms, misses = counts
    if not hits.any():
        return None
    f1 = 2 * hits / (2 * hits + false_alarms + misses)
    num_objects = hits[0] + misses[0]
    as_good = _CANDIDATES[f1 >= f1.max() * (1 - _TOLERANCE / math.sqrt(num_objects))]
    return min(statistics.median_low(as_good.tolist()), _MAX_THRESHOLD)


class _Choice(BaseModel):
    """What a run stores."""

    confidence: float | None = Field(gt=0, le=1)
    """It is `None` if no object of the val split was found."""
    folds: list[float | None] = []
    """For an ensemble, the thresholds of its folds."""

    @classmethod
    def parse(cls, tuned: JsonValue) -> Self | None:
        try:
            return cls.model_validate(tuned)
        except ValidationError:
            return None


class ThresholdTuning(Tuning):
    """The part of `Detect` that knows its confidence threshold."""

    facts: DetectFacts
    settings: DetectSettings

    def tune(self, val: SampleDataset[Scene], predictions: Sequence[Tensor]) -> JsonValue:
        truth = [true_boxes(scene.boxes, self.facts["classes"]) for scene in val.samples]
        return {"confidence": best_threshold(predictions, truth)}

    def tuned_for_ensemble(self, choices: Sequence[JsonValue]) -> JsonValue:
        """The ensemble's confidences lie among the folds', and so does its threshold."""
        thresholds = [choice.confidence if choice else None for choice in map(_Choice.parse, choices)]
        chosen = list(filter(None, thresholds))
        mean = round(statistics.fmean(chosen), 2) if chosen else None
        return _Choice(confidence=mean, folds=thresholds).model_dump()

    def confidence_threshold(self) -> float:
        """Return the least confidence of a detection: the setting, or else the tuned one, or else the default."""
        choice = _Choice.parse(self.tuned)
        return self.settings.confidence or (choice and choice.confidence) or DEFAULT_CONFIDENCE

    def threshold_to_score(self) -> float | None:
        """Return the threshold for the metrics, or `None` while it is still to be chosen, as during training."""
        return self.confidence_threshold() if self.settings.confidence or _Choice.parse(self.tuned) else None

    def describe_threshold(self) -> str:
        """Return the threshold and its origin, in a sentence or two."""
        choice = _Choice.parse(self.tuned)
        threshold = f"The confidence threshold is {self.confidence_threshold():g}"
        if self.settings.confidence:
            return f"{threshold}, by the setting confidence."
        if choice is None:
            return f"{threshold}, the default: one is chosen for the best weights when training ends."
        if choice.confidence is None:
            return f"{threshold}, the default: the val split has no objects, or the model finds none of them."
        if choice.folds:
            listed = ", ".join(str(own or f"the default of {DEFAULT_CONFIDENCE}") for own in choice.folds)
            return (
                f"Each fold has its own confidence threshold, chosen for F1 on its val split: {listed}. "
                f"The ensemble's is {choice.confidence:g}, the mean of those that were chosen."
            )
        return f"{threshold}, chosen for F1 on the val split. The setting confidence overrides it."
