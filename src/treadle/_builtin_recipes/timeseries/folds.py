"""`timeseries` in a cross-validation. Each fold encodes the variables in its own way, so predictions are averaged."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from treadle.recipes import CrossValidating, Forward

from .dataset import SubjectDataset
from .facts import TimeseriesFacts


class TimeseriesFolds(CrossValidating):
    """The part of `Timeseries` that `folds` uses. Its table is that of a regression: classes have their own."""

    facts: TimeseriesFacts
    prediction_forward: Callable[..., Any]

    def table_forward(self, dataset: SubjectDataset) -> Forward:
        return self.prediction_forward(dataset)

    def table_columns(self, dataset: SubjectDataset, rows: Tensor) -> dict[str, Sequence[object]]:
        labels = self.facts["label"]
        suffixes = [f"_{label}" for label in labels] if len(labels) > 1 else [""]
        headings = [f"{kind}{suffix}" for kind in ("truth", "prediction") for suffix in suffixes]
        return dict(zip(headings, [*dataset.targets.T.tolist(), *rows.T.tolist()], strict=True))
