"""The metrics of `detect`: COCO's AP, and the hits, false alarms and counts at a confidence threshold.

An output is a `PerSample` of detections, and a target a `PerSample` of true boxes.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from treadle.metrics import Metric, Summed

from .average_precision import AveragePrecision
from .facts import DetectFacts
from .matching import FoldTruth, Target, match_batch


def detection_metrics(facts: DetectFacts, threshold: float | None) -> dict[str, Metric]:
    """Return the metrics. Without a confidence threshold, they are only those of AP."""
    classes = facts["classes"]
    limit = facts["max_detections"]
    by_name: dict[str, Metric] = {
        "ap": AveragePrecision(classes, limit, by_class=True),
        "ap50": AveragePrecision(classes, limit, iou=0.5, by_class=True),
        "ap75": AveragePrecision(classes, limit, iou=0.75),
    }
    for size in ("small", "medium", "large"):
        by_name[f"ap_{size}"] = AveragePrecision(classes, limit, size=size)
    if threshold is not None:
        by_name["precision"] = _ShareOfHits(classes, threshold, weight_of_misses=0)
        by_name["recall"] = _ShareOfHits(classes, threshold, weight_of_misses=1)
        by_name["f1"] = _ShareOfHits(classes, threshold, weight_of_misses=0.5)
        by_name["false_alarms"] = _FalseAlarms(classes, threshold)
        by_name["count_error"] = _CountError(classes, threshold)
    return by_name


def describe_metrics(facts: DetectFacts, threshold: float | None) -> str:
    """Return what a reader must know of the scores of `detection_metrics`."""
    text = (
        f"ap is COCO's, over IoUs from 0.5 to 0.95. It counts up to {facts['max_detections']:,} detections of each "
        "class in an image, or as many as the image has objects."
    )
    if threshold is not None:
        text += " The scores at the threshold take an IoU of 0.5, and false_alarms and count_error are per image."
    return text


def tally(output: Sequence[Tensor], target: Target, num_classes: int, threshold: float) -> Tensor:
    """Return the hits, the false alarms and the misses at an IoU of 0.5, of shape (3, images, classes)."""
    counts = np.zeros((3, len(output), num_classes), np.int64)
    thresholds = target.thresholds.tolist() if isinstance(target, FoldTruth) else [threshold] * len(output)
    for image, (matches, least) in enumerate(zip(match_batch(output, target), thresholds, strict=True)):
        np.add.at(counts[0, image], matches.classes[matches.hits(least)], 1)
        np.add.at(counts[1, image], matches.classes[matches.false_alarms(least)], 1)
        np.add.at(counts[2, image], matches.true_classes[matches.misses(least)], 1)
    return torch.from_numpy(counts)


class _AtThreshold(Summed):
    """A ratio of two sums, for all objects together and for each class."""

    names: Sequence[str]

    def __init__(self, names: Sequence[str], threshold: float) -> None:
        self.names = names
        self._threshold = threshold

    def _tally(self, output: Sequence[Tensor], target: Target) -> Tensor:
        """Return `tally` with one more class at the end, which is all of them together."""
        counts = tally(output, target, len(self.names), self._threshold).double()
        return torch.cat([counts, counts.sum(2, keepdim=True)], 2)

    def score(self, totals: Mapping[str, Tensor]) -> Tensor:
        return (totals["numerator"] / totals["denominator"])[-1]

    def class_scores(self, totals: Mapping[str, Tensor]) -> Tensor:
        return (totals["numerator"] / totals["denominator"])[:-1]


class _ShareOfHits(_AtThreshold):
    """Precision, F1 or recall: the misses weigh 0, 0.5 or 1, and the false alarms the rest."""

    higher_is_better = True

    def __init__(self, names: Sequence[str], threshold: float, *, weight_of_misses: float) -> None:
        super().__init__(names, threshold)
        self._weight_of_misses = weight_of_misses

    def sums(self, output: Sequence[Tensor], target: Target) -> dict[str, Tensor]:
        hits, false_alarms, misses = self._tally(output, target).sum(1)
        errors = self._weight_of_misses * misses + (1 - self._weight_of_misses) * false_alarms
        return {"numerator": hits, "denominator": hits + errors}

    def fractions(self, sums: Mapping[str, Tensor], totals: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        return sums["numerator"][:, -1:], sums["denominator"][:, -1:]


class _FalseAlarms(_AtThreshold):
    """The false alarms per image, images without objects included."""

    higher_is_better = False

    def sums(self, output: Sequence[Tensor], target: Target) -> dict[str, Tensor | float]:
        _, false_alarms, _ = self._tally(output, target)
        return {"numerator": false_alarms.sum(0), "denominator": len(output)}


class _CountError(_AtThreshold):
    """The mean absolute error of an image's number of objects."""

    higher_is_better = False

    def sums(self, output: Sequence[Tensor], target: Target) -> dict[str, Tensor | float]:
        _, false_alarms, misses = self._tally(output, target)
        return {"numerator": (false_alarms - misses).abs().sum(0), "denominator": len(output)}
