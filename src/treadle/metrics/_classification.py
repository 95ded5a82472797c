"""Classification and segmentation metrics, which count predicted classes against true ones, for samples or pixels.

An output is class scores `(N, C, ...)`, predicted classes shaped like the target, or one score per sample for a
binary task. No update waits for a GPU, so a label that is out of range is counted, and `compute` raises the error.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from treadle.errors import DataError, SettingError
from treadle.metrics._inputs import Classes, class_names, require_num_classes, require_tensors, shape_mismatch_error
from treadle.metrics._summed import Summed

# The names of the sums. Checkpoints store them.
_COUNTS = "counts"
_COUNTS_AS_LOGITS = "logit counts"
"""For binary scores: the counts with the threshold at 0, where `_COUNTS` has it at 0.5."""
_NUM_LOGITS = "logits"
"""For binary scores: how many lie outside 0 to 1."""
_NUM_OUT_OF_RANGE = "stray"
_NUM_NOT_ONE_HOT = "not one class"
_NUM_LABELLED = "labelled"
"""For several labels: how many samples count for each."""


class _ClassCounts(Summed):
    """Reads outputs and targets as classes. A subclass says what to count, and how to score the counts."""

    higher_is_better: bool | None = True

    def __init__(self, classes: Classes = None, *, ignore_index: int | None = -100) -> None:
        self.names = class_names(classes)
        self._ignore_index = ignore_index

    def sums(self, output: Tensor, target: Tensor) -> dict[str, Tensor]:
        output, target, sums = self._align_shapes(output, target)
        actual = target.flatten().long()
        if output.ndim > target.ndim:  # class scores
            num_classes = output.shape[1]
            predictions = {_COUNTS: self._predict(output, target)}
            require_num_classes(self, num_classes)
        elif output.is_floating_point():  # binary scores. Only the whole pass can tell probabilities from logits.
            num_classes = 2
            predictions = {_COUNTS: output > 0.5, _COUNTS_AS_LOGITS: output > 0}
            require_num_classes(self, num_classes)
            sums[_NUM_LOGITS] = ((output < 0) | (output > 1)).sum()
        elif self.names:  # predicted classes
            num_classes = len(self.names)
            predictions = {_COUNTS: output}
        else:
            return sums | self._count_without_classes(output.flatten().long(), actual)

        is_ignored = self._is_ignored(actual)
        for name, prediction in predictions.items():
            predicted = prediction.flatten().long()
            is_out_of_range = (actual < 0) | (actual >= num_classes)
            if output.dtype == prediction.dtype and not output.is_floating_point():  # the model may give any integer
                is_out_of_range |= (predicted < 0) | (predicted >= num_classes)
                predicted = predicted.clamp(0, num_classes - 1)
            sums[_NUM_OUT_OF_RANGE] = (is_out_of_range & ~is_ignored).sum()
            labels = actual.masked_fill(is_ignored | is_out_of_range, num_classes)
            sums[name] = self._count(predicted, labels, num_classes)
        return sums

    def _align_shapes(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return the output, the target as classes `(N, ...)`, and any sums that count faults in the target."""
        require_tensors(self, output, target)
        sums = {}
        if target.ndim == output.ndim > 1 and target.shape[1] == 1:
            target = target.squeeze(1)
        elif target.ndim == 2 and target.shape == output.shape and output.is_floating_point():  # one-hot or mixed
            sums[_NUM_NOT_ONE_HOT] = ((target.sum(1) - 1).abs() > 0.01).sum()
            target = target.float().argmax(1)
        if output.ndim > target.ndim >= 1 and output.shape[1] == 1:
            output = output.squeeze(1)
        if target.shape not in (output.shape, output.shape[:1] + output.shape[2:]):
            raise shape_mismatch_error(self, output, target, " Class scores belong in dimension 1.")
        if target.is_floating_point():
            target = target.round()
        return output, target, sums

    def _predict(self, scores: Tensor, target: Tensor) -> Tensor:
        """Return the predicted classes, from class scores `(N, C, ...)`."""
        return scores.max(1).indices if scores.ndim > 2 else scores.argmax(1)  # on a CPU `argmax` is slow for maps

    def _is_ignored(self, actual: Tensor) -> Tensor:
        if self._ignore_index is None:
            return torch.zeros_like(actual, dtype=torch.bool)
        return actual == self._ignore_index

    def _count(self, predicted: Tensor, actual: Tensor, num_classes: int) -> Tensor:
        """Return one batch's counts, from flat classes. An `actual` of `num_classes` marks what is not to be counted.

        Here they are (3, classes): each class's true positives, its labels and its predictions.
        """
        misses_and_hits = _misses_and_hits(predicted, actual, num_classes)
        counted_predictions = predicted.masked_fill(actual == num_classes, num_classes)
        num_predicted = _histogram(counted_predictions, num_classes + 1)[:num_classes]
        return torch.stack([misses_and_hits[:, 1], misses_and_hits.sum(1), num_predicted])

    def _count_without_classes(self, predicted: Tensor, actual: Tensor) -> dict[str, Tensor]:
        """Return the sums for predicted classes when the number of classes is not known."""
        name = type(self).__name__
        raise SettingError(
            f"{name} was given predicted classes, not scores, so it needs their number: {name}(classes=...)."
        )

    def _validated_counts(self, totals: Mapping[str, Tensor]) -> Tensor:
        """Return the counts of the whole pass. Raise `DataError` if it had a target that is no class."""
        counts = totals[_counts_key(totals)]
        if totals.get(_NUM_OUT_OF_RANGE, 0):
            raise DataError(
                f"{type(self).__name__} met {int(totals[_NUM_OUT_OF_RANGE])} label(s) outside the classes 0 to "
                f"{counts.shape[1] - 1}. If they mark what is unlabelled, pass that value as ignore_index."
            )
        if totals.get(_NUM_NOT_ONE_HOT, 0):
            raise DataError(
                f"{type(self).__name__} needs one class per sample, but rows of the target do not add up to 1. "
                "For several labels per sample use AUROC, AveragePrecision, or F1 and its like with multilabel=True."
            )
        return counts


class Accuracy(_ClassCounts):
    """The fraction of samples, or pixels, whose predicted class is the true one. Per class, it is that class's recall.

    The output is class scores `(N, C, ...)`, predicted classes, or one probability or logit per sample.

    Args:
        classes: The number of classes, or their names. If given, a `Trainer` also records each class's score.
        ignore_index: The label of samples or pixels that are not counted, or None to count all.
    """

    def _count(self, predicted: Tensor, actual: Tensor, num_classes: int) -> Tensor:
        """Return (2, classes): each class's misses, and its hits."""
        return _misses_and_hits(predicted, actual, num_classes).T

    def _count_without_classes(self, predicted: Tensor, actual: Tensor) -> dict[str, Tensor]:
        # As a task of one class: a right prediction is class 0, and an ignored label is class 1, which is not counted.
        is_wrong = predicted != actual
        return {_COUNTS: self._count(is_wrong.long(), self._is_ignored(actual).long(), num_classes=1)}

    def score(self, totals: Mapping[str, Tensor]) -> Tensor:
        counts = self._validated_counts(totals).double()
        hits = counts[1]
        return hits.sum() / counts.sum()

    def class_scores(self, totals: Mapping[str, Tensor]) -> Tensor:
        counts = self._validated_counts(totals).double()
        hits = counts[1]
        return hits / counts.sum(0)

    def fractions(self, sums: Mapping[str, Tensor], totals: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        counts = sums[_counts_key(totals)].sum(2)  # (groups, 2): misses and hits, of all classes together
        return counts[:, 1:], counts.sum(1, keepdim=True)


class TopK(Accuracy):
    """Top-k accuracy: the fraction of samples whose true class is among the `k` highest scores.

    The output is class scores `(N, C, ...)`. Of tied classes the lower ranks first.

    Args:
        k: How many of the highest scores count as right.
        classes: The number of classes, or their names. If given, a `Trainer` also records each class's score.
        ignore_index: The label of samples or pixels that are not counted, or None to count all.
    """

    def __init__(self, k: int = 5, *, classes: Classes = None, ignore_index: int | None = -100) -> None:
        super().__init__(classes, ignore_index=ignore_index)
        if k < 1:
            raise SettingError(f"TopK needs a k of 1 or more, not {k}.")
        self._k = k

    def _align_shapes(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        output, target, sums = super()._align_shapes(output, target)
        if output.ndim == target.ndim and self._k > 1:
            raise DataError(f"TopK({self._k}) needs a score for each class, not one value for each sample.")
        return output, target, sums

    def _predict(self, scores: Tensor, target: Tensor) -> Tensor:
        """Return the true class where it is among the top k, and else -1."""
        num_classes = scores.shape[1]
        actual = target.long().clamp(0, num_classes - 1).unsqueeze(1)
        true_score = scores.gather(1, actual)
        classes = torch.arange(num_classes, device=scores.device).view(-1, *[1] * (scores.ndim - 2))
        # The comparisons are negated so that a NaN ranks ahead of the true class.
        is_ahead = torch.where(classes < actual, ~(scores < true_score), ~(scores <= true_score))
        return torch.where(is_ahead.sum(1) < self._k, actual.squeeze(1), -1)


class _MacroAverage(_ClassCounts):
    """The unweighted mean of a fraction over the classes that occur, as a label or as a prediction."""

    def __init__(self, classes: Classes = None, *, ignore_index: int | None = -100, multilabel: bool = False) -> None:
        super().__init__(classes, ignore_index=ignore_index)
        self._multilabel = multilabel

    def sums(self, output: Tensor, target: Tensor) -> dict[str, Tensor]:
        return self._label_sums(output, target) if self._multilabel else super().sums(output, target)

    def _label_sums(self, output: Tensor, target: Tensor) -> dict[str, Tensor]:
        """Return the sums for several labels per sample, each of which is a binary task."""
        require_tensors(self, output, target)
        if output.shape != target.shape or output.ndim != 2:
            raise shape_mismatch_error(self, output, target, " With multilabel=True both are (samples, labels).")
        require_num_classes(self, output.shape[1])
        target = target.float()
        output = output.float()
        is_counted = ~self._is_ignored(target)
        is_actual = (target > 0.5) & is_counted
        sums = {
            _NUM_OUT_OF_RANGE: (((target < 0) | (target > 1)) & is_counted).sum(),
            _NUM_LOGITS: ((output < 0) | (output > 1)).sum(),
            _NUM_LABELLED: is_counted.sum(0),
        }
        for name, threshold in ((_COUNTS, 0.5), (_COUNTS_AS_LOGITS, 0)):
            is_predicted = (output > threshold) & is_counted
            sums[name] = torch.stack([is_actual & is_predicted, is_actual, is_predicted]).sum(1)
        return sums

    def _fraction(self, hits: Tensor, num_actual: Tensor, num_predicted: Tensor) -> tuple[Tensor, Tensor]:
        """Return each class's numerator and denominator, from its TP, its TP + FN and its TP + FP."""
        raise NotImplementedError

    def score(self, totals: Mapping[str, Tensor]) -> Tensor:
        return self.class_scores(totals).nanmean()

    def class_scores(self, totals: Mapping[str, Tensor]) -> Tensor:
        hits, num_actual, num_predicted = self._validated_counts(totals).double()
        numerators, denominators = self._fraction(hits, num_actual, num_predicted)
        # A class that occurs but is never hit scores 0, even where its ratio is 0/0.
        # Otherwise never predicting a class would raise the mean.
        scores = (numerators / denominators).nan_to_num(0)
        return scores.masked_fill(num_actual + num_predicted == 0, math.nan)

    def fractions(self, sums: Mapping[str, Tensor], totals: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        hits, num_actual, num_predicted = sums[_counts_key(totals)].unbind(1)
        numerators, denominators = self._fraction(hits, num_actual, num_predicted)
        _, total_denominators = self._fraction(*self._validated_counts(totals))
        # A class whose ratio is 0/0 over the whole pass scores 0, wherever it occurs.
        return numerators, torch.where(total_denominators == 0, num_actual + num_predicted, denominators)


class Precision(_MacroAverage):
    """TP / (TP + FP), averaged over the classes that occur as a label or a prediction (the macro average).

    The output is class scores `(N, C, ...)`, predicted classes, or one probability or logit per sample.

    Args:
        classes: The number of classes, or their names. If given, a `Trainer` also records each class's score.
            It is required if the output is predicted classes.
        ignore_index: The label of samples or pixels that are not counted, or None to count all.
        multilabel: Whether a sample may have several labels. Output and target are then both `(N, C)`.
    """

    def _fraction(self, hits: Tensor, num_actual: Tensor, num_predicted: Tensor) -> tuple[Tensor, Tensor]:
        return hits, num_predicted


class Recall(_MacroAverage):
    """TP / (TP + FN), averaged over the classes that occur as a label or a prediction (the macro average).

    The output is class scores `(N, C, ...)`, predicted classes, or one probability or logit per sample.

    Args:
        classes: The number of classes, or their names. If given, a `Trainer` also records each class's score.
            It is required if the output is predicted classes.
        ignore_index: The label of samples or pixels that are not counted, or None to count all.
        multilabel: Whether a sample may have several labels. Output and target are then both `(N, C)`.
    """

    def _fraction(self, hits: Tensor, num_actual: Tensor, num_predicted: Tensor) -> tuple[Tensor, Tensor]:
        return hits, num_actual


class F1(_MacroAverage):
    """2TP / (2TP + FP + FN), or Dice, averaged over the classes that occur as a label or a prediction (macro F1).

    The output is class scores `(N, C, ...)`, predicted classes, or one probability or logit per sample.

    Args:
        classes: The number of classes, or their names. If given, a `Trainer` also records each class's score.
            It is required if the output is predicted classes.
        ignore_index: The label of samples or pixels that are not counted, or None to count all.
        multilabel: Whether a sample may have several labels. Output and target are then both `(N, C)`.
    """

    def _fraction(self, hits: Tensor, num_actual: Tensor, num_predicted: Tensor) -> tuple[Tensor, Tensor]:
        return 2 * hits, num_actual + num_predicted


class IoU(_MacroAverage):
    """TP / (TP + FP + FN), or Jaccard, averaged over the classes that occur as a label or a prediction (mIoU).

    The output is class scores `(N, C, ...)`, predicted classes, or one probability or logit per sample.

    Args:
        classes: The number of classes, or their names. If given, a `Trainer` also records each class's score.
            It is required if the output is predicted classes.
        ignore_index: The label of samples or pixels that are not counted, or None to count all.
        multilabel: Whether a sample may have several labels. Output and target are then both `(N, C)`.
    """

    def _fraction(self, hits: Tensor, num_actual: Tensor, num_predicted: Tensor) -> tuple[Tensor, Tensor]:
        return hits, num_actual + num_predicted - hits


class ConfusionMatrix(_ClassCounts):
    """Counts, with a row for each true class and a column for each predicted one.

    The output is class scores `(N, C, ...)`, predicted classes, or one probability or logit per sample.

    Args:
        classes: The number of classes, or their names. It is required if the output is predicted classes.
        ignore_index: The label of samples or pixels that are not counted, or None to count all.
    """

    higher_is_better = None

    def _count(self, predicted: Tensor, actual: Tensor, num_classes: int) -> Tensor:
        cells = actual * num_classes + predicted
        num_rows = num_classes + 1  # the last takes what is not counted
        return _histogram(cells, num_rows * num_classes).view(-1, num_classes)[:num_classes]

    def score(self, totals: Mapping[str, Tensor]) -> Tensor:
        return self._validated_counts(totals)


def _counts_key(totals: Mapping[str, Tensor]) -> str:
    """Return the name of the counts that hold for the whole pass. One binary score outside 0 to 1 makes all logits."""
    return _COUNTS_AS_LOGITS if totals.get(_NUM_LOGITS, 0) else _COUNTS


def _misses_and_hits(predicted: Tensor, actual: Tensor, num_classes: int) -> Tensor:
    """Return (classes, 2): how many of each class's labels were predicted wrongly, and how many rightly."""
    cells = actual * 2 + (predicted == actual)
    num_rows = num_classes + 1  # the last takes what is not counted
    return _histogram(cells, num_rows * 2).view(-1, 2)[:num_classes]


def _histogram(values: Tensor, num_bins: int) -> Tensor:
    """Return how often each integer from 0 to `num_bins - 1` occurs."""
    if values.is_cpu:
        return torch.bincount(values, minlength=num_bins)
    # `bincount` waits for the GPU. Sums of integers are exact in any order, so torch need not sort them first.
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(False)
    try:
        return values.new_zeros(num_bins).scatter_add_(0, values, torch.ones_like(values))
    finally:
        torch.use_deterministic_algorithms(was_deterministic, warn_only=was_warn_only)
