"""Metrics of how well scores rank the positive samples above the rest."""

import math

import numpy as np
import torch
from torch import Tensor

from treadle.errors import DataError
from treadle.metrics._inputs import Classes, class_names, require_classes, require_tensors, unlike_shapes
from treadle.metrics._kinds import Collected


class _Ranking(Collected):
    """Takes one score per sample, class scores `(N, C, ...)` with a class as target, or a score per label.

    Each class is ranked against the rest, and the overall value is the mean over those where it is defined. With
    two classes it is that of class 1. Class scores that are not probabilities go through a softmax first.
    """

    def __init__(self, classes: Classes = None, *, ignore_index: int | None = -100) -> None:
        super().__init__(self._overall, higher_is_better=True)
        self.names, self._ignore_index = class_names(classes), ignore_index

    def _area(self, positives: np.ndarray, negatives: np.ndarray) -> float:
        """The score, from how many of each lie at or above each distinct threshold, highest first."""
        raise NotImplementedError

    def per_class(self) -> list[float]:
        return self._by_class(*self.rows())[0] if self._batches else []

    def _overall(self, output: Tensor, target: Tensor) -> float:
        scores, is_binary = self._by_class(output, target)
        defined = [score for score in (scores[1:] if is_binary else scores) if not math.isnan(score)]
        return sum(defined) / len(defined) if defined else math.nan

    def _by_class(self, output: Tensor, target: Tensor) -> tuple[list[float], bool]:
        require_tensors(self, output, target)
        output = output.double()
        is_multilabel = output.shape == target.shape and output.ndim == 2 and output.shape[1] > 1
        if not is_multilabel and output.numel() == target.numel():
            output, target = torch.stack([-output.flatten(), output.flatten()], 1), target.flatten()
        elif not is_multilabel:
            if output.ndim < 2 or output.numel() != target.numel() * output.shape[1]:
                raise unlike_shapes(self, output, target)
            output, target = output.movedim(1, -1).flatten(0, -2), target.flatten()
            if not (output.min() >= 0 and (output.sum(1) - 1).abs().max() < 0.02):
                output = output.log_softmax(1) if output.shape[1] > 2 else output - output.flip(1)
        size, counted = output.shape[1], target != (math.nan if self._ignore_index is None else self._ignore_index)
        require_classes(self, size)
        if (counted & ((target < 0) | (target >= (2 if is_multilabel else size)))).any():
            raise DataError(f"{type(self).__name__} met a label outside its classes. Pass it as ignore_index.")
        if is_multilabel:
            return [
                self._one(output[:, c][counted[:, c]], target[:, c][counted[:, c]] > 0.5) for c in range(size)
            ], False
        output, target = output[counted], target[counted]
        return [self._one(output[:, c], target == c) for c in range(size)], size == 2

    def _one(self, score: Tensor, is_positive: Tensor) -> float:
        if not is_positive.any() or score.isnan().any():
            return math.nan
        ranked, order = score.sort(descending=True)
        ends = np.flatnonzero(np.append(ranked[1:] != ranked[:-1], True))  # tied scores pass a threshold together
        positives = is_positive[order].cumsum(0).numpy()[ends].astype(np.float64)
        return self._area(positives, ends + 1 - positives)


class AUROC(_Ranking):
    """The area under the ROC curve. It is undefined unless there are both positive and negative samples."""

    def _area(self, positives: np.ndarray, negatives: np.ndarray) -> float:
        if not negatives[-1]:
            return math.nan
        heights = positives - np.diff(positives, prepend=0) / 2
        return float((np.diff(negatives, prepend=0) * heights).sum() / (positives[-1] * negatives[-1]))


class AveragePrecision(_Ranking):
    """The mean of the precision at each positive sample. It is undefined without one."""

    def _area(self, positives: np.ndarray, negatives: np.ndarray) -> float:
        return float((np.diff(positives, prepend=0) * positives / (positives + negatives)).sum() / positives[-1])
