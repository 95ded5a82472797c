"""`detect` in a cross-validation: the folds' maps are averaged, and the table counts each image's objects."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from treadle.metrics import Metric
from treadle.recipes import CrossValidating, Ensemble, Forward

from .dataset import Item
from .facts import DetectFacts
from .matching import FoldTruth
from .scores import detection_metrics, tally


class DetectFolds(CrossValidating):
    """The part of `Detect` that `folds` uses."""

    facts: DetectFacts
    confidence_threshold: Callable[..., float]
    prediction_forward: Callable[..., Any]

    def ensemble(self, models: Sequence[nn.Module]) -> nn.Module:
        return Ensemble(models)

    def pooled_metrics(self, folds: Sequence[Self]) -> Mapping[str, Metric]:
        """Return the metrics. The thresholds that count come with the targets."""
        limit = max(fold.facts["max_detections"] for fold in folds)
        return detection_metrics({**self.facts, "max_detections": limit}, self.confidence_threshold())

    def pooled_target(self, target: Sequence[Tensor], fold: int) -> FoldTruth:
        """Add this fold's threshold. Another fold's may have been chosen on these very images."""
        return FoldTruth(target, torch.full((len(target),), self.confidence_threshold()))

    def table_forward(self, dataset: object) -> Forward:
        predict = self.prediction_forward(dataset)
        num_classes = len(self.facts["classes"])
        threshold = self.confidence_threshold()

        def count_outcomes(model: nn.Module, batch: Item) -> Tensor:
            return tally(predict(model, batch), list(batch.truth), num_classes, threshold).transpose(0, 1)

        return count_outcomes

    def table_columns(self, dataset: object, rows: Tensor) -> dict[str, Sequence[object]]:
        """Return the number of objects, of detections and of hits: in all, and for each class."""
        hits, false_alarms, misses = rows.unbind(1)
        counts = {"truth": hits + misses, "prediction": hits + false_alarms, "correct": hits}
        columns: dict[str, Sequence[object]] = {kind: by_class.sum(1).tolist() for kind, by_class in counts.items()}
        for kind, by_class in counts.items():
            for name, column in zip(self.facts["classes"], by_class.T.tolist(), strict=True):
                columns[f"{kind}_{name}"] = column
        return columns
