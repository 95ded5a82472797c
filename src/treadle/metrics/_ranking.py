"""Metrics of how well scores rank the positive samples above the rest."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from treadle.errors import DataError
from treadle.metrics._inputs import Classes, class_names, require_classes, require_tensors, unlike_shapes
from treadle.metrics._kinds import Collected

_WEIGHTS_AT_ONCE = 2**22


class _Ranking(Collected):
    """Takes one score per sample, class scores `(N, C, ...)` with a class as target, or a score per label.

    Each class is ranked against the rest, and the overall value is the mean over those where it is defined. With
    two classes it is that of class 1. Class scores that are not probabilities go through a softmax first.
    """

    _is_sized = False

    def __init__(self, classes: Classes = None, *, ignore_index: int | None = -100) -> None:
        super().__init__(self._overall, higher_is_better=True)
        self.names, self._ignore_index = class_names(classes), ignore_index

    def _area(self, positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
        """The score, from how many of each lie at or above each threshold, highest first, in the last dimension."""
        raise NotImplementedError

    def per_class(self) -> list[float]:
        return self._by_class(*self.rows())[0] if self._batches else []

    def _overall(self, output: Tensor, target: Tensor) -> float:
        scores, is_binary = self._by_class(output, target)
        defined = [score for score in (scores[1:] if is_binary else scores) if not math.isnan(score)]
        return sum(defined) / len(defined) if defined else math.nan

    def _by_class(self, output: Tensor, target: Tensor) -> tuple[list[float], bool]:
        scores, is_positive, counted, is_binary = self._by_row_and_class(output, target)
        areas = [math.nan] * scores.shape[1]
        for column in _with_positives(is_positive):
            rows = counted[:, column]
            areas[column] = self._one(scores[:, column][rows], is_positive[:, column][rows])
        return areas, is_binary

    def _support(self, is_positive: Tensor, counted: Tensor) -> Tensor:
        """The kinds of rows that a class's score needs, (rows, classes, kinds)."""
        raise NotImplementedError

    def weighting(self) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]] | None:
        output, target = self.rows()
        scores, is_positive, counted, is_binary = self._by_row_and_class(output, target)
        columns = [column for column in _with_positives(is_positive) if column or not is_binary]
        if not columns:
            return None
        per_sample = len(scores) // len(output)  # such as its pixels

        def weighted(weights: np.ndarray) -> np.ndarray:
            areas = []
            for some in torch.from_numpy(weights).split(1 + _WEIGHTS_AT_ONCE // len(scores)):
                by_row = some.T.repeat_interleave(per_sample, 0).contiguous()
                areas.append([self._weighted(scores[:, n], is_positive[:, n], counted[:, n], by_row) for n in columns])
            return np.concatenate(areas, 1).T

        support = self._support(is_positive[:, columns], counted[:, columns])
        return support.unflatten(0, (len(output), per_sample)).sum(1, dtype=torch.float32).numpy(), weighted

    def _weighted(self, score: Tensor, is_positive: Tensor, counted: Tensor, weights: Tensor) -> np.ndarray:
        """One class's score for each column of `weights`. Only the positives' scores are thresholds that matter."""
        if score[counted].isnan().any():
            return np.full(weights.shape[1], math.nan)
        negated = -score.contiguous()
        thresholds = negated[is_positive].unique()
        # Even levels lie between two thresholds, and odd ones at one. A last level takes the rows that are ignored.
        levels = torch.searchsorted(thresholds, negated) + torch.searchsorted(thresholds, negated, right=True)
        count = 2 * len(thresholds) + 1
        cells = levels.masked_fill(~counted, count) * 2 + is_positive
        sums = weights.new_zeros(2 * count + 2, weights.shape[1]).index_add_(0, cells, weights)
        negatives, positives = sums.view(count + 1, 2, -1)[:count].cumsum(0).permute(1, 2, 0).numpy()
        return self._area(positives, negatives)

    def _by_row_and_class(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor, bool]:
        """The scores, which are positive and which count, each of shape (rows, classes); and whether it is binary."""
        require_tensors(self, output, target)
        output = output.double()
        shapes = [[length for length in tensor.shape if length != 1] for tensor in (output, target)]
        is_multilabel = output.shape == target.shape and output.ndim == 2 and output.shape[1] > 1
        if not is_multilabel and (shapes[0] == shapes[1] or target.shape == (output.numel(),)):
            output, target = torch.stack([-output.flatten(), output.flatten()], 1), target.flatten()
        elif not is_multilabel:
            per_class = output.select(1, 0).squeeze().shape if output.ndim > 1 else None
            if per_class != target.squeeze().shape and not (per_class and target.shape == (per_class.numel(),)):
                raise unlike_shapes(self, output, target, " Class scores belong in dimension 1.")
            output, target = output.movedim(1, -1).flatten(0, -2), target.flatten()
            if not (output.min() >= 0 and (output.sum(1) - 1).abs().max() < 0.02):
                output = output.log_softmax(1) if output.shape[1] > 2 else output - output.flip(1)
        size, counted = output.shape[1], target != (math.nan if self._ignore_index is None else self._ignore_index)
        require_classes(self, size)
        if (counted & ((target < 0) | (target >= (2 if is_multilabel else size)))).any():
            raise DataError(f"{type(self).__name__} met a label outside its classes. Pass it as ignore_index.")
        if is_multilabel:
            return output, (target > 0.5) & counted, counted, False
        target = target.round() if target.is_floating_point() else target  # smoothed labels, as in the other metrics
        counted = counted[:, None].expand_as(output)
        return output, (target[:, None] == torch.arange(size)) & counted, counted, size == 2

    def _one(self, score: Tensor, is_positive: Tensor) -> float:
        if not is_positive.any() or score.isnan().any():
            return math.nan
        ranked, order = score.sort(descending=True)
        ends = np.flatnonzero(np.append(ranked[1:] != ranked[:-1], True))  # tied scores pass a threshold together
        positives = is_positive[order].cumsum(0).numpy()[ends].astype(np.float64)
        return float(self._area(positives, ends + 1 - positives))


def _with_positives(is_positive: Tensor) -> list[int]:
    return is_positive.any(0).nonzero().flatten().tolist()


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return part / np.where(whole > 0, whole, math.nan)


class AUROC(_Ranking):
    """The area under the ROC curve. It is undefined unless there are both positive and negative samples."""

    def _support(self, is_positive: Tensor, counted: Tensor) -> Tensor:
        return torch.stack([is_positive, counted & ~is_positive], 2)

    def _area(self, positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
        heights = positives - np.diff(positives, prepend=0) / 2
        return _ratio((np.diff(negatives, prepend=0) * heights).sum(-1), positives[..., -1] * negatives[..., -1])


class AveragePrecision(_Ranking):
    """The mean of the precision at each positive sample. It is undefined without one."""

    def _support(self, is_positive: Tensor, counted: Tensor) -> Tensor:
        return is_positive[..., None]

    def _area(self, positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
        gains = np.diff(positives, prepend=0) * positives / np.maximum(positives + negatives, 1e-300)
        return _ratio(gains.sum(-1), positives[..., -1])
