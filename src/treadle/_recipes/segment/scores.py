"""Scores from one confusion matrix over the whole set, which has a row for each true class."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.metrics import Metric, Summed

_Fraction = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From a class's hits, and its labelled plus its predicted pixels, to a score's numerator and denominator."""


class _Confusion(Summed):
    def sums(self, output: Tensor, target: Any) -> dict[str, Tensor]:
        return {"counts": output}

    def score(self, totals: Mapping[str, Tensor]) -> Tensor:
        return totals["counts"]


class _Accuracy(_Confusion):
    higher_is_better = True

    def score(self, totals: Mapping[str, Tensor]) -> Tensor:
        return totals["counts"].trace().double() / totals["counts"].sum()


class _MeanOverClasses(_Confusion):
    """A class that is neither labelled nor predicted anywhere is 0/0, and left out."""

    higher_is_better = True

    def __init__(self, fraction: _Fraction, names: Sequence[str], without: Sequence[str]) -> None:
        self.names = names
        self._fraction = fraction
        self._counted = torch.tensor([name not in without for name in names])

    def class_scores(self, totals: Mapping[str, Tensor]) -> Tensor:
        parts, wholes = self._fractions_of(totals["counts"].double())
        return parts / wholes

    def fractions(self, sums: Mapping[str, Tensor], totals: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Each group's numerators and denominators, of shape (groups, counted classes), for the interval."""
        parts, wholes = self._fractions_of(sums["counts"])
        return parts[:, self._counted], wholes[:, self._counted]

    def score(self, totals: Mapping[str, Tensor]) -> Tensor:
        return self.class_scores(totals)[self._counted].nanmean()

    def _fractions_of(self, counts: Tensor) -> tuple[Tensor, Tensor]:
        return self._fraction(counts.diagonal(dim1=-2, dim2=-1), counts.sum(-2) + counts.sum(-1))


def segment_metrics(classes: Sequence[str], without: Sequence[str]) -> dict[str, Metric]:
    return {
        "miou": _MeanOverClasses(lambda hits, both: (hits, both - hits), classes, without),
        "f1": _MeanOverClasses(lambda hits, both: (2 * hits, both), classes, without),
        "accuracy": _Accuracy(),
        "confusion": _Confusion(),
    }
