"""Calibration and decision rules, on drawn logits whose true probabilities are known."""

import numpy as np
import pytest
import torch
from sklearn import metrics as oracle
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.calibration import CalibratedClassifierCV, calibration_curve
from sklearn.frozen import FrozenEstimator

from treadle._recipes.core.decisions import scores
from treadle._recipes.core.decisions.calibration import Calibration
from treadle._recipes.core.decisions.choosing import choose_rule
from treadle._recipes.core.decisions.rule import decision_margins
from treadle._recipes.core.decisions.task import with_positive
from treadle.errors import SettingError
from treadle.recipes import ClassTask, DecisionSettings


def drawn(shares, count, seed=0, *, distance=2.0, sharpness=3.0):
    """Return overconfident logits, the targets, and the true probabilities."""
    rng = np.random.default_rng(seed)
    targets = rng.choice(len(shares), count, p=shares)
    features = rng.normal(distance * np.eye(len(shares))[targets])
    true_logits = torch.tensor(distance * features + np.log(shares), dtype=torch.float32)
    return sharpness * true_logits, torch.tensor(targets), true_logits.softmax(1)


def task_with(shares, positive=None):
    return with_positive(ClassTask(list("abcdefghij"[: len(shares)]), shares), positive)


def fitted(logits, targets, task, **settings):
    calibration = Calibration.fit(logits, targets, task)
    return calibration, choose_rule(task, DecisionSettings(**settings), calibration)


class Logits(ClassifierMixin, BaseEstimator):
    """A classifier whose features are its logits."""

    def fit(self, logits, targets):
        self.classes_ = np.unique(targets)
        return self

    def decision_function(self, logits):
        return logits[:, 1] - logits[:, 0] if logits.shape[1] == 2 else logits

    def predict(self, logits):
        return logits.argmax(1)


@pytest.mark.parametrize(("shares", "method"), [([0.9, 0.1], "sigmoid"), ([0.25] * 4, "temperature")])
def test_calibration_agrees_with_scikit_learn(shares, method):
    logits, targets, _ = drawn(shares, 4000, distance=1.3)
    observed_shares = (targets.bincount() / len(targets)).tolist()
    calibration, _ = fitted(logits, targets, task_with(observed_shares))
    features, labels = logits.double().numpy(), targets.numpy()
    reference = CalibratedClassifierCV(FrozenEstimator(Logits().fit(features, labels)), method=method)
    expected = reference.fit(features, labels).predict_proba(features)
    assert np.abs(calibration.probabilities(logits).numpy() - expected).max() < 0.005


@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.95, 0.05], [0.6, 0.36, 0.04]])
def test_calibration_recovers_the_true_probabilities_from_biased_logits(shares):
    logits, targets, truth = drawn(shares, 5000)
    logits[:, 1] += 4
    calibration, _ = fitted(logits, targets, task_with(shares))
    assert (calibration.probabilities(logits) - truth).abs().mean() < 0.01 < (logits.softmax(1) - truth).abs().mean()


def test_the_calibration_curve_agrees_with_scikit_learn():
    _, targets, truth = drawn([0.8, 0.2], 500)
    curve = scores.calibration_curve(task_with([0.8, 0.2]), truth, targets)
    observed, predicted = calibration_curve(targets, truth[:, 1], n_bins=10)
    assert [row["observed"] for row in curve] == pytest.approx(observed)
    assert [row["probability"] for row in curve] == pytest.approx(predicted)
    assert sum(row["samples"] for row in curve) == 500


@pytest.mark.parametrize("num_classes", [2, 10])
@pytest.mark.parametrize("count", [5, 30, 300])
def test_balanced_classes_keep_every_prediction(num_classes, count):
    shares = [1 / num_classes] * num_classes
    test_logits, _, _ = drawn(shares, 500, seed=99)
    for seed in range(5):
        calibration, rule = fitted(*drawn(shares, count, seed)[:2], task_with(shares))
        assert rule.is_argmax
        assert torch.equal(rule(calibration.probabilities(test_logits)), test_logits.argmax(1))


@pytest.mark.parametrize("shares", [[0.95, 0.05], [0.05, 0.95], [0.6, 0.36, 0.04]])
def test_a_rare_class_is_found_where_it_is_never_the_likeliest(shares):
    calibration, rule = fitted(*drawn(shares, 1000, distance=0.5)[:2], task_with(shares))
    logits, targets, truth = drawn(shares, 20_000, seed=1, distance=0.5)
    probabilities = calibration.probabilities(logits)
    rare = int(np.argmin(shares))
    assert (logits.argmax(1)[targets == rare] == rare).float().mean() < 0.02
    assert (rule(probabilities)[targets == rare] == rare).float().mean() > 0.4
    best = oracle.balanced_accuracy_score(targets, (truth / torch.tensor(shares)).argmax(1))
    assert oracle.balanced_accuracy_score(targets, rule(probabilities)) > best - 0.02
    assert probabilities[:, rare].mean() == pytest.approx(shares[rare], abs=0.005)


@pytest.mark.parametrize("num_negatives", [1, 9, 99, 2000])
@pytest.mark.parametrize("share", [0.01, 0.2, 0.5])
def test_a_perfectly_separated_split_gives_modest_probabilities_and_no_false_alarm(num_negatives, share):
    """The logits are those of label smoothing, under which a plain negative has a probability of 5%."""
    targets = torch.tensor([0] * num_negatives + [1] * max(1, round(num_negatives * share / (1 - share))))
    noise = 0.1 * torch.randn(len(targets), 2, generator=torch.Generator().manual_seed(0))
    logits = torch.tensor([[3.0, 0], [0, 3.0]])[targets] + noise
    calibration, rule = fitted(logits, targets, task_with([1 - share, share]))
    probabilities = calibration.probabilities(logits)
    assert torch.equal(rule(probabilities), targets)
    assert 0 < probabilities.min() < probabilities.max() < 1


def test_a_split_with_one_class_changes_nothing_and_says_so():
    logits = torch.tensor([[3.0, 0]] * 5)
    calibration, rule = fitted(logits, torch.zeros(5), task_with([0.95, 0.05]), target_recall=0.9)
    assert torch.equal(calibration.probabilities(logits), logits.softmax(1))
    assert rule.is_argmax
    assert "target_recall=0.9 has no effect on b" in rule.caveats[1]


def test_a_class_that_training_lacks_is_not_predicted_everywhere():
    logits, targets, _ = drawn([0.5, 0.5], 40)
    logits = torch.cat([logits, logits.min(1, keepdim=True).values - 1], 1)
    targets[0] = 2
    task = task_with([0.5, 0.5, 0])
    calibration = Calibration.fit(logits, targets, task, rescale=False)
    rule = choose_rule(task, DecisionSettings(), calibration)
    assert torch.equal(rule(calibration.probabilities(logits)), logits.argmax(1))


def test_logits_that_are_not_finite_are_left_out():
    logits, targets, _ = drawn([0.8, 0.2], 50)
    task = task_with([0.8, 0.2])
    spoilt = torch.cat([logits, torch.full((1, 2), torch.nan)])
    assert Calibration.fit(spoilt, torch.cat([targets, targets[:1]]), task) == Calibration.fit(logits, targets, task)
    assert fitted(logits * torch.nan, targets, task)[1].is_argmax


def test_the_probabilities_follow_a_validation_split_with_plainly_other_shares():
    logits, targets, truth = drawn([0.95, 0.05], 3000)
    logits[:, 1] += 3 * np.log(19)  # as after training on a set that was balanced
    calibration, rule = fitted(logits, targets, task_with([0.5, 0.5]))
    assert (calibration.probabilities(logits) - truth).abs().mean() < 0.01
    assert rule.threshold == pytest.approx(targets.float().mean())


@pytest.mark.parametrize("key", ["target_recall", "target_precision"])
def test_a_threshold_meets_its_target_on_new_data_on_average(key):
    shares = [0.8, 0.2]
    logits, targets, _ = drawn(shares, 10_000, seed=999, distance=1.4)
    score = oracle.recall_score if key == "target_recall" else oracle.precision_score
    reached = []
    for seed in range(40):
        calibration, rule = fitted(*drawn(shares, 300, seed, distance=1.4)[:2], task_with(shares), **{key: 0.8})
        reached.append(score(targets, rule(calibration.probabilities(logits))))
    assert 0.79 < np.mean(reached) < 0.85


def test_the_stored_curve_is_scikit_learns():
    logits, targets, _ = drawn([0.6, 0.3, 0.1], 300)
    calibration, _ = fitted(logits.round(), targets, task_with([0.6, 0.3, 0.1]))  # with ties
    probabilities = calibration.probabilities(logits.round())[:, 2]
    false_rates, true_rates, _ = oracle.roc_curve(targets == 2, probabilities, drop_intermediate=False)
    counts = np.stack([true_rates * (targets == 2).sum().item(), false_rates * (targets != 2).sum().item()], 1).round()
    for threshold, true_positives, false_positives in calibration.curves[2].points:
        assert [true_positives, false_positives] in counts.tolist()
        assert (probabilities >= threshold).sum() == true_positives + false_positives


@pytest.mark.parametrize(("num_positives", "is_promised"), [(13, False), (14, True)])
def test_too_few_positives_promise_no_recall(num_positives, is_promised):
    targets = torch.tensor([0] * 50 + [1] * num_positives)
    _, rule = fitted(torch.eye(2)[targets], targets, task_with([0.8, 0.2]), target_recall=0.8)
    caveat = "target_recall=0.8 cannot be promised for b: the val split has 13 positive(s), and it takes 14."
    assert [text[: len(caveat)] for text in rule.caveats] == ([] if is_promised else [caveat])


def test_among_many_classes_a_threshold_needs_the_positive_one():
    shares = [0.4, 0.3, 0.3]
    logits, targets, _ = drawn(shares, 500, distance=1)
    with pytest.raises(SettingError, match="Name it with positive=NAME"):
        fitted(logits, targets, task_with(shares), target_recall=0.95)
    calibration, rule = fitted(logits, targets, task_with(shares, "B"), target_recall=0.95)
    predicted = rule(calibration.probabilities(logits))
    assert 0.95 <= oracle.recall_score(targets == 1, predicted == 1) < 0.98
    assert torch.equal(predicted[predicted != 1], 2 * logits[predicted != 1][:, ::2].argmax(1))


@pytest.mark.parametrize(
    ("classes", "shares", "expected"),
    [
        (["NORMAL", "PNEUMONIA"], [0.2, 0.8], "PNEUMONIA"),
        (["defect", "good"], [0.5, 0.5], "defect"),
        (["crack", "no_crack"], [0.5, 0.5], "crack"),
        (["0", "1"], [0.1, 0.9], "1"),
        (["cat", "dog"], [0.49, 0.51], "dog"),
        (["lynx", "sheep"], [0.1, 0.9], "lynx"),
    ],
)
def test_the_usual_positive_class(classes, shares, expected):
    assert classes[with_positive(ClassTask(classes, shares), None).positive] == expected


def test_each_of_several_labels_is_calibrated_and_a_rare_one_is_found():
    shares = [0.5, 0.04]
    columns = [drawn([1 - share, share], 4000, seed, distance=0.7) for seed, share in enumerate(shares)]
    logits = torch.stack([logits[:, 1] - logits[:, 0] for logits, _, _ in columns], 1)
    targets = torch.stack([targets for _, targets, _ in columns], 1).float()
    truth = torch.stack([truth[:, 1] for _, _, truth in columns], 1)
    calibration, rule = fitted(logits, targets, ClassTask(["a", "b"], shares, multilabel=True))
    probabilities = calibration.probabilities(logits)
    assert (probabilities - truth).abs().mean() < 0.01
    assert rule.label_thresholds[0] == 0.5
    by_rule, by_half = (oracle.f1_score(targets[:, 1], found[:, 1]) for found in (rule(probabilities), logits > 0))
    assert by_rule > by_half + 0.1


def test_margins_are_distances_from_the_threshold():
    rule = choose_rule(task_with([0.9, 0.1]), DecisionSettings(threshold=0.1), None)
    margins = decision_margins(rule, torch.tensor([[0.9, 0.1], [0.5, 0.5], [0.99, 0.01]]))
    assert margins.tolist() == pytest.approx([0, np.log(9), np.log(11)], abs=1e-5)
