"""The losses of knowledge distillation: how far a student's activations are from its teacher's."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import kl_div, normalize

from treadle._step.gather import gather

Comparison = Literal["values", "classes", "labels", "positions", "similarities"]
"""What two models' activations must agree in.

`values`: each number.
`classes`: the softmax over dimension 1, of an image or of each pixel (Hinton et al., 2015).
`labels`: the sigmoid of each number, where a sample may have several labels.
`positions`: the softmax over each map of (samples, maps, height, width).
`similarities`: the cosines between the samples' embeddings, which are the last output and may differ in length.
"""

_CLASS_TEMPERATURE = 2.0
_SIMILARITY_TEMPERATURE = 0.1


def are_comparable(comparison: Comparison, activations: Sequence[Tensor], targets: Sequence[Tensor]) -> bool:
    """Return whether the student's activations have shapes in which they can learn all of the teacher's."""
    if not activations or not targets:
        return False
    if comparison == "similarities":
        return activations[-1].ndim == targets[-1].ndim == 2
    return [activation.shape for activation in activations] == [target.shape for target in targets]


def distillation_loss(
    comparison: Comparison, activations: Sequence[Tensor], targets: Sequence[Tensor], variances: Sequence[float]
) -> Tensor | int:
    """Return the loss, as a mean over the samples. `variances` are those of the targets."""
    if comparison == "values":
        return _relative_squared_errors(activations, targets, variances)
    output = activations[-1].float()
    target = targets[-1].float()
    if comparison == "classes":
        return _softened_divergence(output, target)
    if comparison == "labels":
        return _softened_divergence(_against_absence(output), _against_absence(target))
    if comparison == "positions":
        return _divergence(output.flatten(2), target.flatten(2), dim=2)
    return _divergence(_neighbour_logits(gather(output)), _neighbour_logits(gather(target)), dim=1)


def _relative_squared_errors(
    activations: Sequence[Tensor], targets: Sequence[Tensor], variances: Sequence[float]
) -> Tensor | int:
    """Return the sum of the activations' mean squared errors, each divided by its target's variance."""
    errors = []
    for activation, target, variance in zip(activations, targets, variances, strict=False):
        if activation.shape == target.shape and 0 < variance < torch.inf:
            errors.append((activation.float() - target.float()).square().mean() / variance)
    return sum(errors)


def _softened_divergence(logits: Tensor, target_logits: Tensor) -> Tensor:
    """The square keeps the gradient's size the same at any temperature."""
    return _divergence(logits / _CLASS_TEMPERATURE, target_logits / _CLASS_TEMPERATURE, dim=1) * _CLASS_TEMPERATURE**2


def _against_absence(logits: Tensor) -> Tensor:
    """Return each label's logit as those of two classes, along a new dimension 1."""
    return torch.stack([logits, torch.zeros_like(logits)], 1)


def _divergence(logits: Tensor, target_logits: Tensor, dim: int) -> Tensor:
    """Return the mean Kullback-Leibler divergence of the softmaxes along `dim`."""
    terms = kl_div(logits.log_softmax(dim), target_logits.log_softmax(dim), reduction="none", log_target=True)
    return terms.sum(dim).mean()


def _neighbour_logits(embeddings: Tensor) -> Tensor:
    """Return each sample's scaled cosines with the other samples, of shape (samples, samples - 1)."""
    count = len(embeddings)
    with torch.autocast(embeddings.device.type, enabled=False):
        directions = normalize(embeddings)
        cosines = directions @ directions.T
    off_diagonal = cosines.flatten()[1:].view(count - 1, count + 1)[:, :-1]
    return off_diagonal.reshape(count, count - 1) / _SIMILARITY_TEMPERATURE
