"""The rates of a diagnostic test: sensitivity, specificity and the positive predictive value."""

from collections.abc import Mapping

from torch import Tensor

from treadle.errors import SettingError
from treadle.metrics._classification import _NUM_LABELLED, _counts_key, _MacroAverage
from treadle.metrics._inputs import Classes


class _Rate(_MacroAverage):
    """A rate of one class against the rest, or its mean over the classes for which it is defined."""

    def __init__(
        self,
        classes: Classes = None,
        *,
        positive: int | None = None,
        ignore_index: int | None = -100,
        multilabel: bool = False,
    ) -> None:
        super().__init__(classes, ignore_index=ignore_index, multilabel=multilabel)
        self._positive = positive

    def _rate(self, hits: Tensor, num_actual: Tensor, num_predicted: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
        """Return each class's numerator and denominator, from its TP, its TP + FN, its TP + FP and all samples."""
        raise NotImplementedError

    def score(self, totals: Mapping[str, Tensor]) -> Tensor:
        scores = self.class_scores(totals)
        return scores[self._scored_classes(len(scores))].nanmean()

    def class_scores(self, totals: Mapping[str, Tensor]) -> Tensor:
        numerators, denominators = self._rates(self._validated_counts(totals), totals)
        return numerators.double() / denominators

    def fractions(self, sums: Mapping[str, Tensor], totals: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        numerators, denominators = self._rates(sums[_counts_key(totals)], sums)
        scored = self._scored_classes(numerators.shape[1])
        return numerators[:, scored], denominators[:, scored]

    def _rates(self, counts: Tensor, sums: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        hits, num_actual, num_predicted = counts.unbind(-2)
        total = sums[_NUM_LABELLED] if self._multilabel else num_actual.sum(-1, keepdim=True)
        return self._rate(hits, num_actual, num_predicted, total)

    def _scored_classes(self, num_classes: int) -> slice:
        if self._positive is None:
            return slice(1, 2) if num_classes == 2 and not self._multilabel else slice(None)
        if not 0 <= self._positive < num_classes:
            raise SettingError(f"positive={self._positive} is none of the classes 0 to {num_classes - 1}.")
        return slice(self._positive, self._positive + 1)


class Sensitivity(_Rate):
    """TP / (TP + FN): the share of the positives that is found. It is the positive class's recall.

    With two classes it is that of class 1. With more it is the mean over those for which it is defined, each against
    the rest. The output is class scores `(N, C, ...)`, predicted classes, or one probability or logit per sample.

    Args:
        classes: The number of classes, or their names. If given, a `Trainer` also records each class's score.
            It is required if the output is predicted classes.
        positive: The index of the one class to score against the rest.
        ignore_index: The label of samples or pixels that are not counted, or None to count all.
        multilabel: Whether a sample may have several labels. Output and target are then both `(N, C)`.
    """

    def _rate(self, hits: Tensor, num_actual: Tensor, num_predicted: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
        return hits, num_actual


class Specificity(_Rate):
    """TN / (TN + FP): the share of the negatives that raises no false alarm.

    With two classes it is that of class 1. With more it is the mean over those for which it is defined, each against
    the rest. The output is class scores `(N, C, ...)`, predicted classes, or one probability or logit per sample.

    Args:
        classes: The number of classes, or their names. If given, a `Trainer` also records each class's score.
            It is required if the output is predicted classes.
        positive: The index of the one class to score against the rest.
        ignore_index: The label of samples or pixels that are not counted, or None to count all.
        multilabel: Whether a sample may have several labels. Output and target are then both `(N, C)`.
    """

    def _rate(self, hits: Tensor, num_actual: Tensor, num_predicted: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
        num_negatives = total - num_actual
        return num_negatives - (num_predicted - hits), num_negatives


class PPV(_Rate):
    """TP / (TP + FP): the positive predictive value, which is the positive class's precision.

    With two classes it is that of class 1. With more it is the mean over those for which it is defined, each against
    the rest. The output is class scores `(N, C, ...)`, predicted classes, or one probability or logit per sample.

    Args:
        classes: The number of classes, or their names. If given, a `Trainer` also records each class's score.
            It is required if the output is predicted classes.
        positive: The index of the one class to score against the rest.
        ignore_index: The label of samples or pixels that are not counted, or None to count all.
        multilabel: Whether a sample may have several labels. Output and target are then both `(N, C)`.
    """

    def _rate(self, hits: Tensor, num_actual: Tensor, num_predicted: Tensor, total: Tensor) -> tuple[Tensor, Tensor]:
        return hits, num_predicted
