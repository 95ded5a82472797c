"""Matching an image's detections with its true boxes, by COCO's rules.

From the most confident down, each detection takes the free box of its class with the highest IoU. It takes a crowd, a
difficult object or one of another size only if no other box will do, and is then ignored.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from .tensors import AREA, CLASS, CONFIDENCE, CROWD, KIND, OBJECT

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
SIZES = {"all": (0, np.inf), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}
"""The least and the greatest area of each size, in pixels. Both belong to it."""

FALSE_ALARM = 0
HIT = 1
IGNORED = 2

_DETECTIONS_PER_CHUNK = 256  # bounds the memory of a crowded image's IoUs


class Matches(NamedTuple):
    """How one image's detections fared. The arrays are shared, and must not be changed.

    The methods take one confidence threshold, or a column of them for a row of results each.
    """

    classes: np.ndarray
    """Each detection's class."""
    confidences: np.ndarray
    """Each detection's confidence."""
    outcomes: np.ndarray
    """`HIT`, `FALSE_ALARM` or `IGNORED`, of shape (sizes, IoU thresholds, detections)."""
    true_classes: np.ndarray
    """Each true box's class."""
    is_scored: np.ndarray
    """Whether a true box is an object of the size, (sizes, true boxes)."""
    found_at: np.ndarray
    """For each true box, the confidence of the detection that took it at an IoU of 0.5, or minus infinity."""

    def hits(self, threshold: float | np.ndarray) -> np.ndarray:
        """Return which detections reach the confidence threshold and find an object, at an IoU of 0.5."""
        return (self.outcomes[0, 0] == HIT) & (self.confidences >= threshold)

    def false_alarms(self, threshold: float | np.ndarray) -> np.ndarray:
        """Return which detections reach the confidence threshold and find nothing."""
        return (self.outcomes[0, 0] == FALSE_ALARM) & (self.confidences >= threshold)

    def misses(self, threshold: float | np.ndarray) -> np.ndarray:
        """Return which true boxes are objects that no detection finds at the confidence threshold."""
        return self.is_scored[0] & (self.found_at < threshold)


class FoldTruth(NamedTuple):
    """A batch's target in a cross-validation, where each image is scored at the threshold of its own fold."""

    boxes: Sequence[Tensor]
    thresholds: Tensor


Target = Sequence[Tensor] | FoldTruth


def match_batch(output: Sequence[Tensor], target: Target) -> list[Matches]:
    """Match each image of a metric's batch."""
    boxes = target.boxes if isinstance(target, FoldTruth) else target
    return [match(detections, truth) for detections, truth in zip(output, boxes, strict=True)]


def match(detections: Tensor, truth: Tensor) -> Matches:
    """Match one image. All the metrics ask for the same images in turn, so the latest results are kept."""
    return _match_bytes(detections.detach().cpu().float().numpy().tobytes(), truth.cpu().double().numpy().tobytes())


@lru_cache(maxsize=256)
def _match_bytes(detection_bytes: bytes, truth_bytes: bytes) -> Matches:
    detections = np.frombuffer(detection_bytes, np.float32).reshape(-1, 6)
    truth = np.frombuffer(truth_bytes, np.float64).reshape(-1, 7)
    confidences = detections[:, CONFIDENCE]
    is_object = truth[:, KIND] == OBJECT
    is_scored = is_object & _is_of_size(truth[:, AREA])

    # A detection that takes no box is a false alarm among those of its own size.
    unmatched = np.where(_is_of_size(_areas(detections.astype(np.float64))), FALSE_ALARM, IGNORED).astype(np.int8)
    outcomes = unmatched[:, None].repeat(len(IOU_THRESHOLDS), 1)
    found_at = np.full(len(truth), -np.inf, np.float32)
    preference = np.repeat(1 + is_scored[:, None].astype(np.int8), len(IOU_THRESHOLDS), 1)  # 0 once a box is taken
    for detection, boxes, ious in _candidates(detections, truth):
        options = preference[:, :, boxes] * (ious >= IOU_THRESHOLDS[:, None])
        sizes, thresholds = options.any(2).nonzero()
        taken = boxes[options.argmax(2)[sizes, thresholds]]
        outcomes[sizes, thresholds, detection] = np.where(is_scored[sizes, taken], HIT, IGNORED)
        preference[sizes, thresholds, taken] = ~is_object[taken]  # crowds and difficult objects stay free
        if outcomes[0, 0, detection] == HIT:
            found_at[taken[0]] = confidences[detection]
    return Matches(
        detections[:, CLASS].astype(int), confidences, outcomes, truth[:, CLASS].astype(int), is_scored, found_at
    )


def _candidates(detections: np.ndarray, truth: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield the detections that could take a box, most confident first, with those boxes and their IoUs.

    The best box comes first. Among equals that is the last, as in pycocotools.
    """
    order = np.argsort(-detections[:, CONFIDENCE], kind="stable")
    for start in range(0, len(order), _DETECTIONS_PER_CHUNK):
        chunk = order[start : start + _DETECTIONS_PER_CHUNK]
        ious = _ious(detections[chunk].astype(np.float64), truth)
        is_candidate = (ious >= IOU_THRESHOLDS[0]) & (detections[chunk, CLASS, None] == truth[:, CLASS])
        for row in np.flatnonzero(is_candidate.any(1)):
            boxes = np.flatnonzero(is_candidate[row])
            boxes = boxes[np.argsort(ious[row, boxes], kind="stable")[::-1]]
            yield chunk[row], boxes, ious[row, boxes]


def _ious(detections: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Return the IoUs, (detections, true boxes). With a crowd it is the share of the detection that lies within it."""
    left, top, right, bottom = detections.T[:4, :, None]
    widths = np.minimum(right, truth[:, 2]) - np.maximum(left, truth[:, 0])
    heights = np.minimum(bottom, truth[:, 3]) - np.maximum(top, truth[:, 1])
    intersections = widths.clip(0) * heights.clip(0)
    areas = _areas(detections)[:, None]
    unions = np.where(truth[:, KIND] == CROWD, areas, areas + _areas(truth) - intersections)
    return np.divide(intersections, unions, out=np.zeros_like(unions), where=unions > 0)


def _areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def _is_of_size(areas: np.ndarray) -> np.ndarray:
    """Return whether each area is of each size, (sizes, areas)."""
    least, greatest = np.array(list(SIZES.values())).T[:, :, None]
    return ~((areas < least) | (areas > greatest))
