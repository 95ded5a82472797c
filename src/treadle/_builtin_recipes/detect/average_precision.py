"""COCO's average precision (AP) for boxes. It equals pycocotools', and can weight the images for the bootstrap."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

import treadle
from treadle.metrics import Collected

from .matching import FALSE_ALARM, HIT, IOU_THRESHOLDS, SIZES, Target, match_batch

_RECALLS = np.linspace(0, 1, 101)
_MAX_NUMBERS_PER_CHUNK = 2**16
_MAX_OBJECTS_DRAWN = 2**21
_MIN_DRAWS = 400


class AveragePrecision(Collected):
    """The mean AP of the classes that have objects. It keeps what became of each detection, and not its box.

    Args:
        classes: The classes' names.
        max_detections: The most detections of one class that count in an image. An image with more true boxes than
            that has their number as its limit.
        iou: The one IoU threshold. By default AP is the mean over 0.5, 0.55 and so on to 0.95.
        size: One of `SIZES`.
        by_class: Whether each class's AP is recorded too.
    """

    def __init__(
        self,
        classes: Sequence[str],
        max_detections: int,
        *,
        iou: float | None = None,
        size: str = "all",
        by_class: bool = False,
    ) -> None:
        super().__init__(_mean_over_classes, higher_is_better=True)
        self.names = classes if by_class else None
        self._num_classes = len(classes)
        self._max_detections = max_detections
        self._thresholds = np.flatnonzero(np.isclose(IOU_THRESHOLDS, iou or IOU_THRESHOLDS))
        self._size = list(SIZES).index(size)

    def update(self, output: Sequence[Tensor], target: Target) -> None:
        """Keep a row for each detection, with its class, confidence and outcomes; and the objects of each class."""
        rows = treadle.PerSample()
        num_objects = np.zeros((len(output), self._num_classes), int)
        for image, matches in enumerate(match_batch(output, target)):
            limit = max(self._max_detections, len(matches.true_classes))
            order = np.lexsort((-matches.confidences, matches.classes))
            classes = matches.classes[order]
            rank_in_class = np.arange(len(order)) - np.searchsorted(classes, classes)
            columns = [matches.classes, matches.confidences, *matches.outcomes[self._size, self._thresholds]]
            rows.append(torch.from_numpy(np.array(columns, np.float32).T[order[rank_in_class < limit]]))
            np.add.at(num_objects[image], matches.true_classes[matches.is_scored[self._size]], 1)
        super().update(rows, torch.from_numpy(num_objects))

    def per_class(self) -> list[float]:
        return _class_scores(*self.rows()).tolist() if self.state_dict()["batches"] else []

    def weighting(self) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]]:
        rows, num_objects = self.rows()

        def score_draws(weights: np.ndarray) -> np.ndarray:
            """The time grows with the objects. If there are many, the first draws stand for the others too."""
            num_draws = max(_MAX_OBJECTS_DRAWN // int(num_objects.sum()), _MIN_DRAWS)
            whole_numbers = np.ceil(weights[:num_draws] * 2**20)  # their sums are exact, so a full recall is exactly 1
            return _weighted_class_scores(rows, num_objects, whole_numbers)[np.arange(len(weights)) % num_draws]

        return num_objects.numpy(), score_draws


def _mean_over_classes(rows: Sequence[Tensor], num_objects: Tensor) -> float:
    scores = _class_scores(rows, num_objects)
    return float(np.nanmean(scores)) if num_objects.any() else math.nan


def _class_scores(rows: Sequence[Tensor], num_objects: Tensor) -> np.ndarray:
    return _weighted_class_scores(rows, num_objects, np.ones((1, len(rows))))[0]


def _weighted_class_scores(rows: Sequence[Tensor], num_objects: Tensor, weights: np.ndarray) -> np.ndarray:
    """From the images' weights, (draws, images), to AP, (draws, classes). It is NaN for a class without objects."""
    table = torch.cat(list(rows)).numpy()
    images = np.repeat(np.arange(len(rows)), [len(image_rows) for image_rows in rows])
    order = np.lexsort((-table[:, 1], table[:, 0]))  # equal confidences stay in their images' order
    class_starts = np.searchsorted(table[order, 0], np.arange(num_objects.shape[1] + 1))
    totals = weights @ num_objects.numpy()
    scores = np.full(totals.shape, math.nan)
    for index in np.flatnonzero(totals[0]):
        ranked = order[class_starts[index] : class_starts[index + 1]]
        curves = [_area_under_curve(row, images[ranked], weights, totals[:, index]) for row in table[ranked, 2:].T]
        scores[:, index] = np.mean(curves, 0)
    return scores


def _area_under_curve(outcomes: np.ndarray, images: np.ndarray, weights: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Return each draw's mean precision at 101 recalls. Only the hits are visited, since precision peaks at those.

    Args:
        outcomes: Those of one class's detections at one IoU threshold, with the most confident first.
        images: Each detection's image.
        weights: The images' weights, (draws, images).
        totals: Each draw's weighted number of objects.
    """
    is_hit = outcomes == HIT
    num_hits = np.count_nonzero(is_hit)
    next_hit = np.cumsum(is_hit)
    is_false = (outcomes == FALSE_ALARM) & (next_hit < num_hits)
    false_alarms_before_hit = sparse.csr_array(
        (np.ones(np.count_nonzero(is_false)), (next_hit[is_false], images[is_false])), (num_hits, weights.shape[1])
    )
    areas = []
    chunk_size = 1 + _MAX_NUMBERS_PER_CHUNK // (1 + num_hits)
    for start in range(0, len(weights), chunk_size):
        chunk = slice(start, start + chunk_size)
        hits = weights[chunk].take(images[is_hit], 1).cumsum(1)  # (draws, hits)
        false_alarms = (false_alarms_before_hit @ weights[chunk].T).T.cumsum(1)
        precisions = hits / (hits + false_alarms)
        interpolated = np.maximum.accumulate(precisions[:, ::-1], 1)[:, ::-1]  # the best at this recall or a higher
        recalls_reached = np.searchsorted(_RECALLS, hits / totals[chunk, None], side="right")
        areas.append((interpolated * np.diff(recalls_reached, prepend=0)).sum(1) / len(_RECALLS))
    return np.concatenate(areas)
