"""Sensitivity, specificity, the Brier score and the multilabel metrics, against scikit-learn."""

import math

import pytest
import torch
from scipy.stats import binomtest
from sklearn import metrics as oracle
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import treadle
from treadle import metrics
from treadle.errors import DataError, SettingError


def drawn(num_classes, *, multilabel=False, count=200):
    generator = torch.Generator().manual_seed(num_classes)
    logits = 2 * torch.randn(count, num_classes, generator=generator)
    if multilabel:
        return logits, torch.bernoulli((logits - 1).sigmoid(), generator=generator)
    return logits, torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]


def in_batches(metric, outputs, targets):
    for batch in zip(outputs.split(37), targets.split(37), strict=True):
        metric.update(*batch)
    return metric.compute()


@pytest.mark.parametrize(("num_classes", "positive"), [(2, None), (2, 0), (4, None), (4, 2)])
def test_rates_agree_with_scikit_learn(num_classes, positive):
    logits, targets = drawn(num_classes)
    tn, fp, fn, tp = oracle.multilabel_confusion_matrix(targets, logits.argmax(1)).reshape(-1, 4).T
    scored = {(2, None): 1, (4, None): slice(None)}.get((num_classes, positive), positive)
    expected = {metrics.Sensitivity: tp / (tp + fn), metrics.Specificity: tn / (tn + fp), metrics.PPV: tp / (tp + fp)}
    for metric_class, rates in expected.items():
        metric = metric_class(positive=positive)
        assert in_batches(metric, logits, targets) == pytest.approx(rates[scored].mean())
        assert metric.per_class() == pytest.approx(rates)


def test_a_rate_without_samples_is_undefined_and_a_wrong_class_is_refused():
    assert math.isnan(metrics.Sensitivity()(torch.tensor([0.9, 0.1]), torch.tensor([0, 0])))
    with pytest.raises(SettingError, match="positive=2 is none of the classes 0 to 1"):
        metrics.Sensitivity(positive=2)(*drawn(2))


@pytest.mark.parametrize("form", [lambda logits: logits, torch.sigmoid, lambda logits: logits > 0])
def test_multilabel_metrics_agree_with_scikit_learn(form):
    logits, targets = drawn(5, multilabel=True)
    predicted = (logits > 0).float()
    expected = {
        metrics.F1: oracle.f1_score(targets, predicted, average=None),
        metrics.Precision: oracle.precision_score(targets, predicted, average=None),
        metrics.Recall: oracle.recall_score(targets, predicted, average=None),
        metrics.IoU: oracle.jaccard_score(targets, predicted, average=None),
        metrics.Specificity: oracle.recall_score(1 - targets, 1 - predicted, average=None),
    }
    for metric_class, scores in expected.items():
        metric = metric_class(5, multilabel=True)
        assert in_batches(metric, form(logits), targets) == pytest.approx(scores.mean())
        assert metric.per_class() == pytest.approx(scores)


def test_an_ignored_label_leaves_the_samples_other_labels_counted():
    predicted = torch.tensor([[1, 1], [1, 0], [0, 1]])
    metric = metrics.Specificity(multilabel=True)
    metric(predicted, torch.tensor([[-100, 0], [0, 0], [0, 0]]))
    assert metric.per_class() == pytest.approx([1 / 2, 1 / 3])


@pytest.mark.parametrize("num_classes", [2, 4])
def test_brier_agrees_with_scikit_learn(num_classes):
    logits, targets = drawn(num_classes)
    probabilities = logits.softmax(1)
    if num_classes == 2:
        expected = oracle.brier_score_loss(targets, probabilities[:, 1])
        assert metrics.Brier()(probabilities[:, 1], targets) == pytest.approx(expected)
    else:
        expected = sum(oracle.brier_score_loss(targets == index, probabilities[:, index]) for index in range(4))
    assert in_batches(metrics.Brier(), logits, targets) == pytest.approx(expected)
    assert in_batches(metrics.Brier(), probabilities, targets) == pytest.approx(expected)
    with pytest.raises(DataError, match="outside its classes"):
        metrics.Brier()(logits, targets + 1)


def test_the_intervals_of_sensitivity_and_specificity_are_clopper_and_pearsons():
    logits, targets = drawn(2)
    trainer = treadle.Trainer(nn.Identity(), loss=nn.CrossEntropyLoss())
    named = {"sensitivity": metrics.Sensitivity(), "specificity": metrics.Specificity()}
    scores = trainer.evaluate(DataLoader(TensorDataset(logits, targets), 64), intervals=True, metrics=named)
    for name, label in (("sensitivity", 1), ("specificity", 0)):
        is_right = logits.argmax(1)[targets == label] == label
        expected = binomtest(int(is_right.sum()), len(is_right)).proportion_ci()
        assert (scores[f"{name}_low"], scores[f"{name}_high"]) == pytest.approx(expected, abs=0.01)
