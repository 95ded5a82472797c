"""The loss and the predictions of the ensemble: cross-entropy for classes, and the mean squared error for numbers."""

import math

import torch
from torch import Tensor, nn

import treadle

from .dataset import Series
from .facts import TimeseriesFacts


class Objective:
    """In training each member has a loss of its own. In evaluation the loss is that of their mean prediction."""

    def __init__(self, facts: TimeseriesFacts) -> None:
        # (2, labels): the mean and the standard deviation of each label of a regression
        self._target_scales = None if facts["classes"] else torch.tensor(facts["target_scales"])

    def __call__(self, model: nn.Module, batch: Series) -> treadle.Result:
        outputs = model(batch.ages, batch.values, batch.static)  # (N, members, outputs)
        predictions = self._ensemble_mean(outputs.detach())
        if self._target_scales is None:
            return _cross_entropy(outputs, predictions, batch.target, is_training=model.training)

        mean, std = self._target_scales
        standard_targets = (batch.target - mean) / std
        is_labelled = ~batch.target.isnan()
        if not model.training:
            outputs = outputs.mean(1, keepdim=True)
        errors = (outputs - standard_targets.nan_to_num()[:, None]).square().mean(1) * is_labelled
        num_labels = is_labelled.sum()
        per_sample = errors.detach().sum(1) / is_labelled.sum(1).clamp(min=1)
        loss = errors.sum() / num_labels.clamp(min=1)
        return treadle.Result(loss, predictions, batch.target, num_labels, per_sample=per_sample)

    def predict(self, model: nn.Module, batch: Series) -> Tensor:
        """Return the classes' probabilities, or the values in the labels' units."""
        return self._ensemble_mean(model(batch.ages, batch.values, batch.static))

    def _ensemble_mean(self, outputs: Tensor) -> Tensor:
        if self._target_scales is None:
            return outputs.softmax(2).mean(1)
        self._target_scales = self._target_scales.to(outputs.device)
        return outputs.mean(1) * self._target_scales[1] + self._target_scales[0]


def _cross_entropy(logits: Tensor, predictions: Tensor, targets: Tensor, *, is_training: bool) -> treadle.Result:
    num_members = logits.shape[1]
    log_probs = logits.log_softmax(2).gather(2, targets[:, None, None].expand(-1, num_members, 1))  # of the true class
    loss = -log_probs.mean() if is_training else (math.log(num_members) - log_probs.logsumexp(1)).mean()
    return treadle.Result(loss, predictions, targets, per_sample=-log_probs.detach().mean((1, 2)))
