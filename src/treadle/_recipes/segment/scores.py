"""Scores from one confusion matrix over the whole set, which has a row for each true class."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from treadle.metrics import Metric, Summed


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

    def __init__(self, ratio: Callable[[Tensor, Tensor], Tensor], names: Sequence[str], without: Sequence[str]) -> None:
        self._ratio, self.names, self._counted = ratio, names, torch.tensor([name not in without for name in names])

    def class_scores(self, totals: Mapping[str, Tensor]) -> Tensor:
        counts = totals["counts"].double()
        return self._ratio(counts.diagonal(), counts.sum(0) + counts.sum(1))

    def score(self, totals: Mapping[str, Tensor]) -> Tensor:
        return self.class_scores(totals)[self._counted].nanmean()


def segment_metrics(classes: Sequence[str], without: Sequence[str]) -> dict[str, Metric]:
    return {
        "miou": _MeanOverClasses(lambda hits, both: hits / (both - hits), classes, without),
        "f1": _MeanOverClasses(lambda hits, both: 2 * hits / both, classes, without),
        "accuracy": _Accuracy(),
        "confusion": _Confusion(),
    }
