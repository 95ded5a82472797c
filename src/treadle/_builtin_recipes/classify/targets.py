"""What the model is trained to give for each image, and the loss for several labels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

import treadle

from .facts import ClassifyFacts
from .listing import LabelledImage

UNKNOWN_LABEL = -1
"""The target of an image whose class is not among the training classes."""


def targets_of(samples: Sequence[LabelledImage], facts: ClassifyFacts) -> list[int] | Tensor:
    """Return each image's class as an index; or for several labels, float32 rows of 0 and 1, (images, classes)."""
    class_indices = {name: index for index, name in enumerate(facts.get("classes", ()))}
    if not facts.get("multilabel"):
        return [class_indices.get(sample.label, UNKNOWN_LABEL) for sample in samples]
    rows = torch.zeros(len(samples), len(class_indices))
    for row, sample in zip(rows.numpy(), samples, strict=True):
        row[[class_indices[label] for label in sample.all_labels if label in class_indices]] = 1
    return rows


class SigmoidObjective:
    """Binary cross-entropy, as a mean over the labels.

    Args:
        shares: Each label's share of the training images. Targets are smoothed towards it, since smoothing towards a
            half would drown a rare label.
        smoothing: The setting `label_smoothing`.
    """

    def __init__(self, shares: Sequence[float], smoothing: float) -> None:
        self._floors = smoothing * torch.tensor(shares)
        self._smoothing = smoothing

    def __call__(self, model: nn.Module, batch: Sequence[Tensor]) -> treadle.Result:
        images, targets = batch
        logits = model(images).float()
        self._floors = self._floors.to(logits.device)
        smoothed = (1 - self._smoothing) * targets + self._floors
        losses = binary_cross_entropy_with_logits(logits, smoothed, reduction="none").mean(1)
        return treadle.Result(losses.mean(), logits, targets, per_sample=losses.detach())
