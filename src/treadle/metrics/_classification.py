"""Metrics that count predicted classes against true ones, for samples or pixels alike.

An output is class scores `(N, C, ...)`, predicted classes shaped like the target, or one score per sample for a
binary task. No update waits for a GPU, so a label that is out of range is counted, and refused by `compute`.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from treadle.errors import DataError, SettingError
from treadle.metrics._inputs import Classes, class_names, require_classes, require_tensors, unlike_shapes
from treadle.metrics._kinds import Summed


class _Counting(Summed):
    higher_is_better: bool | None = True

    def __init__(self, classes: Classes = None, *, ignore_index: int | None = -100) -> None:
        self.names, self._ignore_index = class_names(classes), ignore_index

    def _count(self, predicted: Tensor, actual: Tensor, size: int) -> Tensor:
        """Counts for one batch, from flat classes. An `actual` of `size` marks what is not to be counted."""
        hits = _histogram(actual * 2 + (predicted == actual), 2 * size + 2).view(-1, 2)[:size]
        guesses = _histogram(predicted.masked_fill(actual == size, size), size + 1)[:size]
        return torch.stack([hits[:, 1], hits.sum(1), guesses])

    def sums(self, output: Tensor, target: Tensor) -> dict[str, Tensor]:
        output, target, sums = self._paired(output, target)
        if output.ndim > target.ndim:
            size, readings = output.shape[1], {"counts": self._predict(output, target)}
            require_classes(self, size)
        elif output.is_floating_point():  # probabilities or logits? Only the whole pass can tell.
            size, readings = 2, {"counts": output > 0.5, "logit counts": output > 0}
            require_classes(self, size)
            sums["logits"] = ((output < 0) | (output > 1)).sum()
        else:
            size, readings = len(self.names or ()), {"counts": output}
            if not size:
                return sums | self._count_without_classes(output.flatten().long(), target.flatten().long())
        actual = target.flatten().long()
        ignored = self._ignored(actual)
        for name, reading in readings.items():
            predicted = reading.flatten().long()
            stray = (actual < 0) | (actual >= size)
            if output.dtype == reading.dtype and not output.is_floating_point():
                stray |= (predicted < 0) | (predicted >= size)
                predicted = predicted.clamp(0, size - 1)
            sums["stray"] = (stray & ~ignored).sum()
            sums[name] = self._count(predicted, actual.masked_fill(ignored | stray, size), size)
        return sums

    def _ignored(self, actual: Tensor) -> Tensor:
        return (
            torch.zeros_like(actual, dtype=torch.bool) if self._ignore_index is None else actual == self._ignore_index
        )

    def _predict(self, scores: Tensor, target: Tensor) -> Tensor:
        return scores.max(1).indices if scores.ndim > 2 else scores.argmax(1)  # on a CPU that is slow for maps

    def _counts(self, totals: Mapping[str, Tensor]) -> Tensor:
        counts = totals[_reading(totals)]
        if totals.get("stray", 0):
            raise DataError(
                f"{type(self).__name__} met {int(totals['stray'])} label(s) outside the classes 0 to "
                f"{counts.shape[1] - 1}. If they mark what is unlabelled, pass that value as ignore_index."
            )
        if totals.get("not one class", 0):
            raise DataError(
                f"{type(self).__name__} needs one class per sample, but rows of the target do not add up to 1. "
                "For several labels per sample use AUROC or AveragePrecision, or flatten output and target."
            )
        return counts

    def _paired(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        require_tensors(self, output, target)
        sums = {}
        if target.ndim == output.ndim > 1 and target.shape[1] == 1:
            target = target.squeeze(1)
        elif target.ndim == 2 and target.shape == output.shape and output.is_floating_point():  # one-hot or mixed
            sums["not one class"] = ((target.sum(1) - 1).abs() > 0.01).sum()
            target = target.float().argmax(1)
        if output.ndim > target.ndim >= 1 and output.shape[1] == 1:
            output = output.squeeze(1)
        if target.shape not in (output.shape, output.shape[:1] + output.shape[2:]):
            raise unlike_shapes(self, output, target, " Class scores belong in dimension 1.")
        return output, target.round() if target.is_floating_point() else target, sums

    def _count_without_classes(self, predicted: Tensor, actual: Tensor) -> dict[str, Tensor]:
        name = type(self).__name__
        raise SettingError(
            f"{name} was given predicted classes, not scores, so it needs their number: {name}(classes=...)."
        )


class Accuracy(_Counting):
    """The share of samples given their true class. Per class: the share of that class's samples."""

    def _count(self, predicted: Tensor, actual: Tensor, size: int) -> Tensor:
        return _histogram(actual * 2 + (predicted == actual), 2 * size + 2).view(-1, 2)[:size].T  # misses, hits

    def score(self, totals: Mapping[str, Tensor]) -> Tensor:
        counts = self._counts(totals).double()
        return counts[1].sum() / counts.sum()

    def class_scores(self, totals: Mapping[str, Tensor]) -> Tensor:
        counts = self._counts(totals).double()
        return counts[1] / counts.sum(0)

    def fractions(self, sums: Mapping[str, Tensor], totals: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        counts = sums[_reading(totals)].sum(2)
        return counts[:, 1:], counts.sum(1, keepdim=True)

    def _count_without_classes(self, predicted: Tensor, actual: Tensor) -> dict[str, Tensor]:
        return {"counts": self._count((predicted != actual).long(), self._ignored(actual).long(), 1)}


class TopK(Accuracy):
    """The share of samples whose true class is among the `k` highest scores. Of tied classes the lower ranks first."""

    def __init__(self, k: int = 5, *, classes: Classes = None, ignore_index: int | None = -100) -> None:
        super().__init__(classes, ignore_index=ignore_index)
        if k < 1:
            raise SettingError(f"TopK needs a k of 1 or more, not {k}.")
        self._k = k

    def _paired(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        output, target, sums = super()._paired(output, target)
        if output.ndim == target.ndim and self._k > 1:
            raise DataError(f"TopK({self._k}) needs a score for each class, not one value for each sample.")
        return output, target, sums

    def _predict(self, scores: Tensor, target: Tensor) -> Tensor:
        actual = target.long().clamp(0, scores.shape[1] - 1).unsqueeze(1)
        own = scores.gather(1, actual)
        classes = torch.arange(scores.shape[1], device=scores.device).view(-1, *[1] * (scores.ndim - 2))
        ahead = torch.where(classes < actual, ~(scores < own), ~(scores <= own)).sum(1)
        return torch.where(ahead < self._k, actual.squeeze(1), -1)


class _MeanOverClasses(_Counting):
    """Overall: the plain mean over the classes that occur, as a label or as a prediction."""

    def _fraction(self, hits: Tensor, actual: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def class_scores(self, totals: Mapping[str, Tensor]) -> Tensor:
        hits, actual, predicted = self._counts(totals).double()
        # A class that occurs but is never hit scores 0, even where its ratio is 0/0: silence must not raise the mean.
        shares = torch.div(*self._fraction(hits, actual, predicted))
        return shares.nan_to_num(0).masked_fill(actual + predicted == 0, math.nan)

    def fractions(self, sums: Mapping[str, Tensor], totals: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        hits, actual, predicted = sums[_reading(totals)].unbind(1)
        parts, wholes = self._fraction(hits, actual, predicted)
        is_undefined = self._fraction(*self._counts(totals))[1] == 0  # it scores 0, wherever it occurs
        return parts, torch.where(is_undefined, actual + predicted, wholes)

    def score(self, totals: Mapping[str, Tensor]) -> Tensor:
        return self.class_scores(totals).nanmean()


class Precision(_MeanOverClasses):
    """TP / (TP + FP), averaged over the classes that occur."""

    def _fraction(self, hits: Tensor, actual: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
        return hits, predicted


class Recall(_MeanOverClasses):
    """TP / (TP + FN), averaged over the classes that occur."""

    def _fraction(self, hits: Tensor, actual: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
        return hits, actual


class F1(_MeanOverClasses):
    """2TP / (2TP + FP + FN), averaged over the classes that occur."""

    def _fraction(self, hits: Tensor, actual: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
        return 2 * hits, actual + predicted


class IoU(_MeanOverClasses):
    """TP / (TP + FP + FN), averaged over the classes that occur."""

    def _fraction(self, hits: Tensor, actual: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor]:
        return hits, actual + predicted - hits


class ConfusionMatrix(_Counting):
    """Counts, with a row for each true class and a column for each predicted one."""

    higher_is_better = None

    def _count(self, predicted: Tensor, actual: Tensor, size: int) -> Tensor:
        return _histogram(actual * size + predicted, size * size + size).view(-1, size)[:size]

    def score(self, totals: Mapping[str, Tensor]) -> Tensor:
        return self._counts(totals)


def _reading(totals: Mapping[str, Tensor]) -> str:
    """The name of the counts that hold for the whole pass."""
    return "logit counts" if totals.get("logits", 0) else "counts"


def _histogram(values: Tensor, size: int) -> Tensor:
    if values.is_cpu:
        return torch.bincount(values, minlength=size)
    # `bincount` waits for the GPU. Sums of integers are exact in any order, so torch need not sort them first.
    strict = torch.are_deterministic_algorithms_enabled()
    lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(False)
    try:
        return values.new_zeros(size).scatter_add_(0, values, torch.ones_like(values))
    finally:
        torch.use_deterministic_algorithms(strict, warn_only=lenient)
