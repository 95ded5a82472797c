"""The Brier score: the mean squared error of probabilities."""

from collections.abc import Mapping

import torch
from torch import Tensor

from treadle.errors import DataError
from treadle.metrics._inputs import require_tensors, shape_mismatch_error
from treadle.metrics._summed import Summed


class Brier(Summed):
    """The mean squared error of probabilities. It is lowest if they are calibrated and tell the classes apart.

    The output is one score per sample for a binary task, class scores `(N, C)` with classes as the target, or a score
    per label `(N, C)` for a multilabel task. Scores are taken for logits, unless all of the pass are probabilities.
    As in scikit-learn, the errors of three or more exclusive classes are summed, so that score lies within 0 to 2.
    """

    higher_is_better = False

    def sums(self, output: Tensor, target: Tensor) -> dict[str, Tensor | float]:
        require_tensors(self, output, target)
        output = output.float()
        is_logit = (output < 0) | (output > 1)
        if output.squeeze().shape == target.squeeze().shape:
            actual = target.reshape(output.shape).float()
            from_logits = output.sigmoid()
            is_stray = (actual < 0) | (actual > 1)
            count = output.numel()
        elif output.ndim == 2 and target.shape == output.shape[:1]:
            num_classes = output.shape[1]
            actual = (target[:, None] == torch.arange(num_classes, device=target.device)).float()
            from_logits = output.softmax(1)
            is_logit = is_logit.any(1) | ((output.sum(1) - 1).abs() > 0.02)
            is_stray = actual.sum(1) == 0
            count = len(output) * (2 if num_classes == 2 else 1)  # two classes have the same error, which counts once
        else:
            raise shape_mismatch_error(self, output, target, " Class scores belong in dimension 1.")
        return {
            "error": (output - actual).square().sum(),
            "logit error": (from_logits - actual).square().sum(),
            "logits": is_logit.sum(),
            "stray": is_stray.sum(),
            "count": count,
        }

    def score(self, totals: Mapping[str, Tensor]) -> Tensor:
        if totals["stray"]:
            raise DataError(f"Brier met {int(totals['stray'])} label(s) outside its classes.")
        return totals["logit error" if totals["logits"] else "error"] / totals["count"]
