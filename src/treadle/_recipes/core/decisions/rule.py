"""`DecisionRule`, which turns probabilities into predicted classes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from treadle._recipes.core.decisions.task import ClassTask

LABEL_SEPARATOR = "; "
_EPSILON = 1e-7


@dataclass(frozen=True)
class DecisionRule:
    """Predicts classes from probabilities. `Classifying.decision_rule` gives a run's.

    Args:
        task: what is classified.
        description: the rule, in a sentence or two.
        weights: a factor for each class's probability. The highest product wins.
        threshold: the probability from which the positive class is predicted, whatever the others have.
        label_thresholds: for several labels, the probability from which each is predicted.
        caveats: what the validation split was too small or too hard to show.
    """

    task: ClassTask
    description: str
    weights: Sequence[float] | None = None
    threshold: float | None = None
    label_thresholds: Sequence[float] | None = None
    caveats: Sequence[str] = ()

    @property
    def is_argmax(self) -> bool:
        """Whether it simply predicts the likeliest class."""
        return self.weights is None and self.threshold is None and self.label_thresholds is None

    def __call__(self, probabilities: Tensor) -> Tensor:
        """Return each sample's class as an index, or for several labels a row of booleans.

        Args:
            probabilities: (samples, classes).
        """
        if self.label_thresholds is not None:
            return probabilities >= _like(probabilities, self.label_thresholds)
        scores = _weighted(self, probabilities)
        if self.threshold is None:
            return scores.argmax(1)
        assert self.task.positive is not None
        is_positive_class = torch.arange(len(self.task.classes), device=scores.device) == self.task.positive
        best_other = scores.masked_fill(is_positive_class, -1).argmax(1)
        return best_other.masked_fill(probabilities[:, self.task.positive] >= self.threshold, self.task.positive)

    def names(self, probabilities: Tensor) -> list[str]:
        """Return each sample's predicted class by name. Several labels are joined by semicolons.

        Args:
            probabilities: (samples, classes).
        """
        return [LABEL_SEPARATOR.join(labels) for labels in self.labels(probabilities)]

    def labels(self, probabilities: Tensor) -> list[list[str]]:
        """Return the list of each sample's predicted classes.

        Args:
            probabilities: (samples, classes).
        """
        classes = self.task.classes
        predicted = self(probabilities)
        if self.task.multilabel:
            return [[classes[index] for index in row.nonzero().flatten().tolist()] for row in predicted]
        return [[classes[index]] for index in predicted.tolist()]


def decision_margins(rule: DecisionRule, probabilities: Tensor) -> Tensor:
    """Return how far each sample is from being predicted otherwise, in log odds."""
    if rule.label_thresholds is not None:
        thresholds = _like(probabilities, rule.label_thresholds)
        return (probabilities.logit(_EPSILON) - thresholds.logit(_EPSILON)).abs().amin(1)
    log_scores = _weighted(rule, probabilities).clamp(min=torch.finfo(probabilities.dtype).tiny).log()
    if rule.threshold is None:
        return _lead(log_scores)
    threshold = _like(probabilities, [rule.threshold])
    distances = probabilities[:, rule.task.positive].logit(_EPSILON) - threshold.logit(_EPSILON)
    log_scores[:, rule.task.positive] = -torch.inf
    return torch.where(distances >= 0, distances, torch.minimum(-distances, _lead(log_scores)))


def rule_metadata(rule: DecisionRule) -> dict[str, object]:
    """Return the rule as JSON values, for the metadata of an exported model."""
    positive = rule.task.positive
    entries = {
        "rule": rule.description,
        "positive": None if positive is None else rule.task.classes[positive],
        "threshold": rule.threshold,
        "thresholds": rule.label_thresholds,
        "weights": rule.weights,
        "caveats": list(rule.caveats) or None,
    }
    return {key: value for key, value in entries.items() if value is not None}


def _weighted(rule: DecisionRule, probabilities: Tensor) -> Tensor:
    return probabilities if rule.weights is None else probabilities * _like(probabilities, rule.weights)


def _like(tensor: Tensor, values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=tensor.dtype, device=tensor.device)


def _lead(scores: Tensor) -> Tensor:
    """Return how far each row's highest score is above its second."""
    first, second = scores.topk(2, dim=1).values.unbind(1)
    return first - second
