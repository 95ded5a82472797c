"""Metrics over a whole pass. Each works in a `Trainer`, and alone through `update` and `compute`.

- Classification and segmentation: `Accuracy`, `TopK`, `Precision`, `Recall`, `F1`, `IoU`, `ConfusionMatrix`.
- Diagnostic tests: `Sensitivity`, `Specificity`, `PPV`.
- Probabilities: `Brier`.
- Ranking: `AUROC`, `AveragePrecision`.
- Regression: `MSE`, `MAE`.
- To write your own: subclass `Summed`, or pass a function to `Collected`.
"""

from treadle.metrics._brier import Brier
from treadle.metrics._classification import F1, Accuracy, ConfusionMatrix, IoU, Precision, Recall, TopK
from treadle.metrics._collected import Collected
from treadle.metrics._metric import Metric
from treadle.metrics._ranking import AUROC, AveragePrecision
from treadle.metrics._rates import PPV, Sensitivity, Specificity
from treadle.metrics._regression import MAE, MSE
from treadle.metrics._summed import Summed

__all__ = [
    "AUROC",
    "F1",
    "MAE",
    "MSE",
    "PPV",
    "Accuracy",
    "AveragePrecision",
    "Brier",
    "Collected",
    "ConfusionMatrix",
    "IoU",
    "Metric",
    "Precision",
    "Recall",
    "Sensitivity",
    "Specificity",
    "Summed",
    "TopK",
]
