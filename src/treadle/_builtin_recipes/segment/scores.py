"""Mean IoU, mean F1 and pixel accuracy, from one confusion matrix of the whole set with a row for each true class."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from treadle.metrics import Metric, Summed

_Fraction = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From the classes' intersections, and their labelled plus predicted pixels, to numerators and denominators."""


def segment_metrics(classes: Sequence[str], mean_without: Sequence[str]) -> dict[str, Metric]:
    """Return the metrics, which take confusion matrices as outputs. The means leave out the classes `mean_without`."""
    return {
        "miou": _MeanOverClasses(_iou, classes, mean_without),
        "f1": _MeanOverClasses(_f1, classes, mean_without),
        "accuracy": _Accuracy(),
        "confusion": _Confusion(),
    }


def _iou(intersection: Tensor, labelled_plus_predicted: Tensor) -> tuple[Tensor, Tensor]:
    return intersection, labelled_plus_predicted - intersection


def _f1(intersection: Tensor, labelled_plus_predicted: Tensor) -> tuple[Tensor, Tensor]:
    return 2 * intersection, labelled_plus_predicted


class _Confusion(Summed):
    """The sum of the batches' confusion matrices."""

    def sums(self, output: Tensor, target: object) -> dict[str, Tensor]:
        return {"counts": output}

    def score(self, totals: Mapping[str, Tensor]) -> Tensor:
        return totals["counts"]


class _Accuracy(_Confusion):
    """The share of the labelled pixels that are predicted correctly."""

    higher_is_better = True

    def score(self, totals: Mapping[str, Tensor]) -> Tensor:
        return totals["counts"].trace().double() / totals["counts"].sum()


class _MeanOverClasses(_Confusion):
    """The mean of a score for each class. A class that is neither labelled nor predicted is 0/0, and left out."""

    higher_is_better = True

    def __init__(self, fraction: _Fraction, names: Sequence[str], mean_without: Sequence[str]) -> None:
        self.names = names
        self._fraction = fraction
        self._is_in_mean = torch.tensor([name not in mean_without for name in names])

    def class_scores(self, totals: Mapping[str, Tensor]) -> Tensor:
        numerators, denominators = self._fractions_of(totals["counts"].double())
        return numerators / denominators

    def fractions(self, sums: Mapping[str, Tensor], totals: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return numerators and denominators of shape (groups, classes in the mean), for the confidence interval."""
        numerators, denominators = self._fractions_of(sums["counts"])
        return numerators[:, self._is_in_mean], denominators[:, self._is_in_mean]

    def score(self, totals: Mapping[str, Tensor]) -> Tensor:
        return self.class_scores(totals)[self._is_in_mean].nanmean()

    def _fractions_of(self, confusion: Tensor) -> tuple[Tensor, Tensor]:
        return self._fraction(confusion.diagonal(dim1=-2, dim2=-1), confusion.sum(-2) + confusion.sum(-1))
