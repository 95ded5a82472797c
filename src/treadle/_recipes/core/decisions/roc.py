"""A class's ROC curve on the validation split, and the points on it that give a wanted recall or precision."""

import math
from dataclasses import dataclass
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import Field

Share = Annotated[float, Field(ge=0, le=1)]
_TINY = 1e-38
_MAX_COUNT = 2**53


class OperatingPoint(NamedTuple):
    """A threshold, and the validation samples whose probability is at least that."""

    threshold: Share
    true_positives: Annotated[int, Field(ge=1, le=_MAX_COUNT)]
    false_positives: Annotated[int, Field(ge=0, le=_MAX_COUNT)]

    @property
    def cautious_precision(self) -> float:
        """The precision with one more false positive, which offsets choosing the point that looks best."""
        return self.true_positives / (self.true_positives + self.false_positives + 1)


@dataclass(frozen=True)
class RocCurve:
    """The corners of the curve, from the highest threshold down. Any other point finds fewer at the same cost."""

    points: list[OperatingPoint]

    @classmethod
    def of(cls, probabilities: np.ndarray, is_positive: np.ndarray) -> Self:
        """Return the curve of float32 probabilities. Each threshold lies halfway between two of them, in log odds."""
        negated_levels, level_of_sample = np.unique(-probabilities, return_inverse=True)
        levels = -negated_levels.astype(np.float64)
        positives = np.bincount(level_of_sample[is_positive], minlength=len(levels))
        negatives = np.bincount(level_of_sample[~is_positive], minlength=len(levels))
        is_corner = (positives > 0) & (np.append(negatives[1:], 1) > 0)

        upper = levels[is_corner]
        lower = np.append(levels[1:], 0)[is_corner]
        for_positive = np.sqrt(upper * np.maximum(lower, _TINY))
        for_negative = np.sqrt(np.maximum(1 - upper, np.finfo(np.float32).epsneg) * (1 - lower))
        halfway = (for_positive / (for_positive + for_negative)).astype(np.float32)
        thresholds = np.where((lower < halfway) & (halfway <= upper), halfway, upper)
        columns = (thresholds, positives.cumsum()[is_corner], negatives.cumsum()[is_corner])
        return cls([OperatingPoint(*point) for point in zip(*(column.tolist() for column in columns), strict=True)])

    @property
    def num_positives(self) -> int:
        return self.points[-1].true_positives if self.points else 0

    def for_recall(self, recall: float) -> OperatingPoint:
        """Return the first point with that recall on new data, on average; or else the one that finds all positives.

        A new positive lies above the k-th highest of n with a probability of k / (n + 1), as in conformal prediction.
        """
        needed = math.ceil(recall * (self.num_positives + 1) - 1e-9)
        return next((point for point in self.points if point.true_positives >= needed), self.points[-1])

    def for_precision(self, precision: float) -> OperatingPoint:
        """Return the point that finds the most at that precision, or else the most precise one."""
        precise = [point for point in self.points if point.cautious_precision >= precision]
        return precise[-1] if precise else max(self.points, key=lambda point: point.cautious_precision)

    def threshold_for_f1(self) -> float:
        """Return half the best F1, which is the threshold that maximises it if the probabilities are calibrated.

        That varies much less than the threshold of the best point. It is lowered to that one, if need be.
        """

        def f1(point: OperatingPoint) -> float:
            return 2 * point.true_positives / (point.true_positives + point.false_positives + self.num_positives)

        best = max(self.points, key=f1)
        return min(f1(best) / 2, best.threshold)
