"""Ranking metrics: the area under the ROC curve (AUROC), and average precision."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle.errors import DataError
from treadle.metrics._collected import Collected
from treadle.metrics._inputs import Classes, class_names, require_num_classes, require_tensors, shape_mismatch_error

_MAX_WEIGHTS_PER_CHUNK = 2**22


class _OneVsRest(NamedTuple):
    """A pass as one binary task for each class. The tensors are (rows, classes), and a row is a sample or a pixel."""

    scores: Tensor
    is_positive: Tensor
    is_counted: Tensor
    """False where the label is `ignore_index`."""
    is_binary: bool
    """Whether there are just two exclusive classes, so that the overall score is that of class 1."""

    def classes_with_positives(self) -> list[int]:
        return self.is_positive.any(0).nonzero().flatten().tolist()


class _Ranking(Collected):
    """Ranks each class against the rest. A subclass computes the area under its curve."""

    _uses_batch_sizes = False

    def __init__(self, classes: Classes = None, *, ignore_index: int | None = -100) -> None:
        super().__init__(self._mean_area, higher_is_better=True)
        self.names = class_names(classes)
        self._ignore_index = ignore_index

    def _area(self, true_positives: np.ndarray, false_positives: np.ndarray) -> np.ndarray:
        """Return the score, from the counts at each threshold. Those run along the last dimension, highest first."""
        raise NotImplementedError

    def _support(self, is_positive: Tensor, is_counted: Tensor) -> Tensor:
        """Return (rows, classes, types): whether a row is of each type that a class's score needs."""
        raise NotImplementedError

    def per_class(self) -> list[float]:
        return self._class_areas(self._one_vs_rest(*self.rows())) if self._batches else []

    def weighting(self) -> tuple[np.ndarray, Callable[[np.ndarray], np.ndarray]] | None:
        output, target = self.rows()
        tasks = self._one_vs_rest(output, target)
        classes = tasks.classes_with_positives()
        if tasks.is_binary:
            classes = [index for index in classes if index == 1]
        if not classes:
            return None
        num_samples = len(output)
        num_rows = len(tasks.scores)
        rows_per_sample = num_rows // num_samples  # such as its pixels

        def weighted_areas(sample_weights: np.ndarray) -> np.ndarray:
            areas = []
            for chunk in torch.from_numpy(sample_weights).split(1 + _MAX_WEIGHTS_PER_CHUNK // num_rows):
                row_weights = chunk.T.repeat_interleave(rows_per_sample, 0).contiguous()  # (rows, draws)
                areas.append([self._weighted_area(tasks, index, row_weights) for index in classes])
            return np.concatenate(areas, 1).T

        row_support = self._support(tasks.is_positive[:, classes], tasks.is_counted[:, classes])
        sample_support = row_support.unflatten(0, (num_samples, rows_per_sample)).sum(1, dtype=torch.float32)
        return sample_support.numpy(), weighted_areas

    def _mean_area(self, output: Tensor, target: Tensor) -> float:
        tasks = self._one_vs_rest(output, target)
        areas = self._class_areas(tasks)
        if tasks.is_binary:
            areas = areas[1:]
        defined = [area for area in areas if not math.isnan(area)]
        return sum(defined) / len(defined) if defined else math.nan

    def _class_areas(self, tasks: _OneVsRest) -> list[float]:
        areas = [math.nan] * tasks.scores.shape[1]
        for index in tasks.classes_with_positives():
            is_counted = tasks.is_counted[:, index]
            areas[index] = self._binary_area(
                tasks.scores[:, index][is_counted], tasks.is_positive[:, index][is_counted]
            )
        return areas

    def _binary_area(self, scores: Tensor, is_positive: Tensor) -> float:
        if not is_positive.any() or scores.isnan().any():
            return math.nan
        ranked, order = scores.sort(descending=True)
        # Tied scores pass a threshold together.
        last_of_each_tie = np.flatnonzero(np.append(ranked[1:] != ranked[:-1], True))
        true_positives = is_positive[order].cumsum(0).numpy()[last_of_each_tie].astype(np.float64)
        false_positives = last_of_each_tie + 1 - true_positives
        return float(self._area(true_positives, false_positives))

    def _weighted_area(self, tasks: _OneVsRest, class_index: int, row_weights: Tensor) -> np.ndarray:
        """Return one class's score for each draw of `row_weights`, which is (rows, draws)."""
        scores = tasks.scores[:, class_index]
        is_positive = tasks.is_positive[:, class_index]
        is_counted = tasks.is_counted[:, class_index]
        num_draws = row_weights.shape[1]
        if scores[is_counted].isnan().any():
            return np.full(num_draws, math.nan)

        negated = -scores.contiguous()  # so that the highest score sorts first
        thresholds = negated[is_positive].unique()  # only the positives' scores matter
        # Even levels lie between two thresholds, and odd ones at one. A last level takes the rows that are ignored.
        levels = torch.searchsorted(thresholds, negated) + torch.searchsorted(thresholds, negated, right=True)
        num_levels = 2 * len(thresholds) + 1
        cells = levels.masked_fill(~is_counted, num_levels) * 2 + is_positive
        sums = row_weights.new_zeros(2 * (num_levels + 1), num_draws).index_add_(0, cells, row_weights)
        cumulative = sums.view(num_levels + 1, 2, -1)[:num_levels].cumsum(0)  # (levels, 2, draws)
        false_positives, true_positives = cumulative.permute(1, 2, 0).numpy()
        return self._area(true_positives, false_positives)

    def _one_vs_rest(self, output: Tensor, target: Tensor) -> _OneVsRest:
        require_tensors(self, output, target)
        scores = output.double()
        is_multilabel = scores.shape == target.shape and scores.ndim == 2 and scores.shape[1] > 1
        if not is_multilabel:
            scores = self._class_scores_by_row(scores, target)
            target = target.flatten()
        num_classes = scores.shape[1]
        is_counted = target != (math.nan if self._ignore_index is None else self._ignore_index)

        require_num_classes(self, num_classes)
        num_labels = 2 if is_multilabel else num_classes
        if (is_counted & ((target < 0) | (target >= num_labels))).any():
            raise DataError(f"{type(self).__name__} met a label outside its classes. Pass it as ignore_index.")
        if is_multilabel:
            return _OneVsRest(scores, (target > 0.5) & is_counted, is_counted, is_binary=False)

        if target.is_floating_point():  # smoothed labels, as in the other metrics
            target = target.round()
        is_counted = is_counted[:, None].expand_as(scores)
        is_positive = (target[:, None] == torch.arange(num_classes)) & is_counted
        return _OneVsRest(scores, is_positive, is_counted, is_binary=num_classes == 2)

    def _class_scores_by_row(self, output: Tensor, target: Tensor) -> Tensor:
        """Return scores (rows, classes) that can be compared across rows, from binary scores or class scores."""
        has_one_score_per_label = output.squeeze().shape == target.squeeze().shape or target.shape == (output.numel(),)
        if has_one_score_per_label:
            return torch.stack([-output.flatten(), output.flatten()], 1)

        label_shape = output.select(1, 0).squeeze().shape if output.ndim > 1 else None
        is_target_flattened = label_shape and target.shape == (label_shape.numel(),)
        if label_shape != target.squeeze().shape and not is_target_flattened:
            raise shape_mismatch_error(self, output, target, " Class scores belong in dimension 1.")
        scores = output.movedim(1, -1).flatten(0, -2)
        are_probabilities = scores.min() >= 0 and (scores.sum(1) - 1).abs().max() < 0.02
        if are_probabilities:
            return scores
        # Each ranks the rows as a softmax does.
        return scores.log_softmax(1) if scores.shape[1] > 2 else scores - scores.flip(1)


class AUROC(_Ranking):
    """The area under the ROC curve. It is undefined unless there are both positive and negative samples.

    The output is one score per sample for a binary task, class scores `(N, C, ...)` with classes as the target, or
    a score per label `(N, C)` for a multilabel task. Class scores that are not probabilities go through a softmax.
    Each class is ranked against the rest, and the score is the mean over those where it is defined. With two classes
    it is that of class 1.

    Args:
        classes: The number of classes, or their names. If given, a `Trainer` also records each class's score.
        ignore_index: The label of samples or pixels that are not counted, or None to count all.
    """

    def _support(self, is_positive: Tensor, is_counted: Tensor) -> Tensor:
        return torch.stack([is_positive, is_counted & ~is_positive], 2)

    def _area(self, true_positives: np.ndarray, false_positives: np.ndarray) -> np.ndarray:
        heights = true_positives - np.diff(true_positives, prepend=0) / 2  # the trapezoidal rule
        widths = np.diff(false_positives, prepend=0)
        return _divide_or_nan((widths * heights).sum(-1), true_positives[..., -1] * false_positives[..., -1])


class AveragePrecision(_Ranking):
    """The mean of the precision at each positive sample. It is undefined without a positive sample.

    The output is one score per sample for a binary task, class scores `(N, C, ...)` with classes as the target, or
    a score per label `(N, C)` for a multilabel task. Class scores that are not probabilities go through a softmax.
    Each class is ranked against the rest, and the score is the mean over those where it is defined. With two classes
    it is that of class 1.

    Args:
        classes: The number of classes, or their names. If given, a `Trainer` also records each class's score.
        ignore_index: The label of samples or pixels that are not counted, or None to count all.
    """

    def _support(self, is_positive: Tensor, is_counted: Tensor) -> Tensor:
        return is_positive[..., None]

    def _area(self, true_positives: np.ndarray, false_positives: np.ndarray) -> np.ndarray:
        new_positives = np.diff(true_positives, prepend=0)
        weighted_precisions = new_positives * true_positives / np.maximum(true_positives + false_positives, 1e-300)
        return _divide_or_nan(weighted_precisions.sum(-1), true_positives[..., -1])


def _divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator > 0, denominator, math.nan)
