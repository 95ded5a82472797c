"""Metrics over a whole pass. Each works in a `Trainer`, and alone through `update` and `compute`."""

from treadle.metrics._classification import F1, Accuracy, ConfusionMatrix, IoU, Precision, Recall, TopK
from treadle.metrics._kinds import Collected, Metric, Summed
from treadle.metrics._ranking import AUROC, AveragePrecision
from treadle.metrics._regression import MAE, MSE

__all__ = [
    "AUROC",
    "F1",
    "MAE",
    "MSE",
    "Accuracy",
    "AveragePrecision",
    "Collected",
    "ConfusionMatrix",
    "IoU",
    "Metric",
    "Precision",
    "Recall",
    "Summed",
    "TopK",
]
