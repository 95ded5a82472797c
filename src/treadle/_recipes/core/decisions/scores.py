"""Scoring a classifier's probabilities, and the classes that its decision rule predicts from them."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import treadle
from treadle import metrics
from treadle._recipes.core.decisions.rule import DecisionRule
from treadle._recipes.core.decisions.task import ClassTask

_MAX_CLASSES_IN_CONFUSION_MATRIX = 100
_NUM_BINS = 10
_BATCH_SIZE = 256
_COUNTING_METRICS = (
    metrics.Accuracy,
    metrics.Precision,
    metrics.Recall,
    metrics.F1,
    metrics.IoU,
    metrics.ConfusionMatrix,
    metrics.Sensitivity,
    metrics.Specificity,
    metrics.PPV,
)
"""They score predicted classes. `TopK`, which is an `Accuracy`, needs more than those."""


class _Pass(NamedTuple):
    """Metrics with what they are to be given."""

    metrics: dict[str, metrics.Metric]
    outputs: Tensor
    targets: Tensor


def decision_headline(task: ClassTask) -> list[str]:
    """Return the scores that are shown after the recipe's own."""
    if task.positive is not None:
        return ["sensitivity", "specificity", "ppv", "brier"]
    if task.multilabel or task.has_rare_classes():
        return ["sensitivity", "specificity", "brier"]
    return ["brier"]


def rescored_metrics(task: ClassTask, own_metrics: Mapping[str, object]) -> dict[str, metrics.Metric]:
    """Return all metrics that `decision_scores` computes. `own_metrics` are those of the recipe's `scoring`."""
    return _decision_metrics(task, own_metrics) | _probability_metrics(task)


def decision_scores(
    rule: DecisionRule,
    own_metrics: Mapping[str, object],
    probabilities: Tensor,
    targets: Tensor,
    *,
    groups: Sequence[Hashable | None] | None = None,
    predicted: Tensor | None = None,
    intervals: Collection[str] = (),
) -> dict[str, Any]:
    """Return the scores of calibrated probabilities, (samples, classes). Every process must call it.

    Args:
        own_metrics: the recipe's metrics. Those that count predicted classes are computed under the rule.
        groups: each sample's group, which intervals resample whole.
        predicted: the predicted classes, if they are not the rule's.
        intervals: the scores that get a confidence interval.
    """
    scores: dict[str, Any] = {}
    group_counts = []
    for named_metrics, outputs, labels in _passes(rule, own_metrics, probabilities, targets, predicted):
        trainer = treadle.Trainer(nn.Identity(), objective=_without_loss, metrics=named_metrics, device="cpu")
        loader = DataLoader(_Rows(outputs, labels, groups), _BATCH_SIZE)
        names = [name for name in intervals if name.partition("/")[0] in named_metrics]
        scores |= trainer.evaluate(loader, intervals=names)
        if "interval_groups" in scores:
            group_counts.append(scores.pop("interval_groups"))
    del scores["loss"]
    if group_counts:
        scores["interval_groups"] = max(group_counts)
    if rule.threshold is not None:
        scores["threshold"] = rule.threshold
    if rule.label_thresholds is not None:
        scores["threshold"] = float(np.mean(rule.label_thresholds))
        scores |= {
            f"threshold/{name}": value for name, value in zip(rule.task.classes, rule.label_thresholds, strict=True)
        }
    scores["calibration_curve"] = calibration_curve(rule.task, probabilities, targets)
    return scores


def plain_scores(
    rule: DecisionRule, own_metrics: Mapping[str, object], probabilities: Tensor, targets: Tensor
) -> dict[str, float]:
    """Return the overall scores alone, as for a baseline. It involves no other process."""
    scores = {}
    for named_metrics, outputs, labels in _passes(rule, own_metrics, probabilities, targets, None):
        for name, metric in named_metrics.items():
            if not isinstance(metric, metrics.ConfusionMatrix):
                scores[name] = metric(outputs, labels)
    return scores


def brier_score(task: ClassTask, probabilities: Tensor, targets: Tensor) -> float:
    return metrics.Brier()(*_as_scored(task, probabilities, targets))


def calibration_curve(task: ClassTask, probabilities: Tensor, targets: Tensor) -> list[dict[str, float]]:
    """Return the mean probability, and how often it came true, in each tenth of 0 to 1 that has samples.

    The probability is the positive class's; or else the likeliest class's; or for several labels, every label's.
    """
    if task.multilabel:
        predicted, came_true = probabilities.flatten(), targets.flatten() > 0.5
    elif task.positive is not None:
        predicted, came_true = probabilities[:, task.positive], targets == task.positive
    else:
        predicted, came_true = probabilities.amax(1), probabilities.argmax(1) == targets
    values = predicted.double().numpy()
    bins = np.searchsorted(np.linspace(0, 1, _NUM_BINS + 1)[1:-1], values)
    counts = np.bincount(bins)
    sums = np.bincount(bins, values)
    hits = np.bincount(bins, came_true.double().numpy())
    return [
        {"probability": total / count, "observed": num_hits / count, "samples": count}
        for count, total, num_hits in zip(counts.tolist(), sums.tolist(), hits.tolist(), strict=True)
        if count
    ]


def _passes(
    rule: DecisionRule,
    own_metrics: Mapping[str, object],
    probabilities: Tensor,
    targets: Tensor,
    predicted: Tensor | None,
) -> Iterator[_Pass]:
    task = rule.task
    if predicted is None:
        predicted = rule(probabilities)
    if not task.multilabel:  # as class scores, since a metric need not know the number of classes
        predicted = torch.zeros(probabilities.shape).scatter_(1, predicted[:, None], 1.0)
    yield _Pass(_decision_metrics(task, own_metrics), predicted, targets)
    yield _Pass(_probability_metrics(task), *_as_scored(task, probabilities, targets))


def _is_binary(task: ClassTask) -> bool:
    return len(task.classes) == 2 and not task.multilabel


def _as_scored(task: ClassTask, probabilities: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the outputs and targets of the probabilities' metrics. Of two classes, they score the positive one."""
    if _is_binary(task) and task.positive is not None:
        return probabilities[:, task.positive], targets.eq(task.positive).long()
    return probabilities, targets


def _probability_metrics(task: ClassTask) -> dict[str, metrics.Metric]:
    names = None if _is_binary(task) else task.classes
    return {"auroc": metrics.AUROC(names), "auprc": metrics.AveragePrecision(names), "brier": metrics.Brier()}


def _decision_metrics(task: ClassTask, own_metrics: Mapping[str, Any]) -> dict[str, metrics.Metric]:
    named = {name: metric for name, metric in own_metrics.items() if type(metric) in _COUNTING_METRICS}
    if task.positive is None:
        named.setdefault("sensitivity", metrics.Sensitivity(task.classes, multilabel=task.multilabel))
        named.setdefault("specificity", metrics.Specificity(task.classes, multilabel=task.multilabel))
    else:
        named["sensitivity"] = metrics.Sensitivity(positive=task.positive)
        named["specificity"] = metrics.Specificity(positive=task.positive)
        named["ppv"] = metrics.PPV(positive=task.positive)
    if not task.multilabel and len(task.classes) <= _MAX_CLASSES_IN_CONFUSION_MATRIX:
        named.setdefault("confusion", metrics.ConfusionMatrix(task.classes))
    return named


def _without_loss(model: nn.Module, batch: Sequence[Tensor]) -> treadle.Result:
    outputs, targets = batch
    return treadle.Result(torch.zeros(()), outputs, targets)


class _Rows(TensorDataset):
    """Outputs and targets, with their samples' groups."""

    def __init__(self, outputs: Tensor, targets: Tensor, groups: Sequence[Hashable | None] | None) -> None:
        super().__init__(outputs, targets)
        self._groups = groups

    def sample_group(self, index: int) -> Hashable | None:
        return None if self._groups is None else self._groups[index]
