"""`Calibration`: all that is learned from the validation split about one model's probabilities."""

from dataclasses import dataclass, replace
from typing import Annotated, Self

import numpy as np
import torch
from pydantic import Field, TypeAdapter, ValidationError
from torch import Tensor

from treadle._recipes.core.decisions.roc import RocCurve, Share
from treadle._recipes.core.decisions.task import ClassTask, class_shares

_Factor = Annotated[float, Field(ge=-1e9, le=1e9)]


def to_probabilities(logits: Tensor, *, multilabel: bool) -> Tensor:
    """Return the sigmoid of each logit for several labels, and else their softmax."""
    return logits.sigmoid() if multilabel else logits.softmax(1)


@dataclass(frozen=True)
class Calibration:
    """Maps logits to calibrated probabilities, and knows what each threshold on those did on the validation split.

    Each list has an entry for each class.
    """

    multilabel: bool
    num_samples: int
    """The number of validation samples."""
    scales: list[_Factor]
    """The inverse of the temperature. Exclusive classes share one."""
    biases: list[_Factor]
    shares: list[Share]
    """How common the classes are in the data that the probabilities hold for."""
    curves: list[RocCurve]

    @classmethod
    def fit(cls, logits: Tensor, targets: Tensor, task: ClassTask, *, rescale: bool = True) -> Self:
        """Return the calibration of these validation logits, (samples, classes).

        Args:
            targets: each sample's class, or for several labels its row of 0 and 1.
            rescale: false leaves the probabilities as they are, and only learns what thresholds need.
        """
        is_usable = logits.max(1).values.isfinite()
        logits = logits[is_usable].float()
        labels = targets[is_usable].long().numpy()
        values = logits.double().numpy()
        shares = class_shares(task)
        num_classes = len(shares)

        if task.multilabel:
            is_positive = labels.astype(bool)
            columns = [_fit_label(values[:, i], labels[:, i], shares[i], rescale) for i in range(num_classes)]
            scales, biases, shares = map(list, zip(*columns, strict=True))
        else:
            is_positive = labels[:, None] == np.arange(num_classes)
            scale, biases, shares = _fit_classes(values, labels, shares, rescale)
            scales = [scale] * num_classes

        calibration = cls(task.multilabel, len(labels), scales, biases, shares, curves=[])
        probabilities = calibration.probabilities(logits).numpy()
        curves = [RocCurve.of(probabilities[:, index], is_positive[:, index]) for index in range(num_classes)]
        return replace(calibration, curves=curves)

    @classmethod
    def parse(cls, stored: object, task: ClassTask) -> Self | None:
        """Return the calibration in a JSON value, or `None` if that is damaged or of another task."""
        try:
            calibration = TypeAdapter(cls).validate_python(stored)
        except ValidationError:
            return None
        columns = (calibration.scales, calibration.biases, calibration.shares, calibration.curves)
        fits_classes = {len(column) for column in columns} == {len(task.classes)}
        return calibration if fits_classes and calibration.multilabel == task.multilabel else None

    def probabilities(self, logits: Tensor) -> Tensor:
        """Return the calibrated probabilities, in float32."""
        scales = torch.tensor(self.scales, device=logits.device)
        biases = torch.tensor(self.biases, device=logits.device)
        return to_probabilities(logits.float() * scales + biases, multilabel=self.multilabel)


def _fit_classes(
    logits: np.ndarray, labels: np.ndarray, training_shares: list[float], rescale: bool
) -> tuple[float, list[float], list[float]]:
    """Return the scale, the biases and the shares of exclusive classes."""
    from treadle._recipes.core.decisions import scaling  # SciPy's optimizers would slow the start of `predict`

    counts = np.bincount(labels, minlength=len(training_shares))
    shares = scaling.expected_shares(counts, np.array(training_shares))
    if not rescale:
        return 1.0, [0.0] * len(shares), shares.tolist()
    scale, biases = scaling.fit_scaling(logits, labels, shares)
    return scale, biases.tolist(), shares.tolist()


def _fit_label(logits: np.ndarray, labels: np.ndarray, share: float, rescale: bool) -> tuple[float, float, float]:
    """Return the scale, the bias and the share of one of several labels, as a task of two classes."""
    two_logits = np.stack([np.zeros_like(logits), logits], 1)
    scale, biases, shares = _fit_classes(two_logits, labels, [1 - share, share], rescale)
    return scale, biases[1] - biases[0], shares[1]
