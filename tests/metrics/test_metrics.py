"""Metrics against scikit-learn."""

import math

import numpy as np
import pytest
import torch
import torchmetrics
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk
from support import tiny
from support.tiny import At, Crashed

from treadle import metrics
from treadle.errors import DataError, SettingError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:sklearn")


@st.composite
def classified(draw, tied=False):
    """Class scores, labels in which some classes may be missing, and a batch size."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    count = draw(st.integers(1, 60))
    classes = draw(st.integers(2, 6))
    scores = rng.integers(0, 3, (count, classes)) if tied else rng.normal(size=(count, classes))
    labels = rng.integers(0, draw(st.integers(1, classes)), count)
    return torch.tensor(scores, dtype=torch.float64), torch.tensor(labels), draw(st.sampled_from([1, 7, 100]))


def fed(metric, output, target, size):
    for pair in zip(output.split(size), target.split(size), strict=True):
        metric.update(*pair)
    return metric


def close(expected):
    return pytest.approx(expected, abs=1e-12, nan_ok=True)


@given(classified())
def test_accuracy_and_the_confusion_matrix(case):
    scores, labels, _ = case
    guesses = scores.argmax(1)
    classes = range(scores.shape[1])
    accuracy = fed(metrics.Accuracy(), *case)
    assert accuracy.compute() == metrics.Accuracy()(guesses, labels) == close(sk.accuracy_score(labels, guesses))
    assert accuracy.per_class() == close(
        sk.recall_score(labels, guesses, labels=classes, average=None, zero_division=np.nan)
    )
    assert (
        fed(metrics.ConfusionMatrix(), *case).compute().tolist()
        == sk.confusion_matrix(labels, guesses, labels=classes).tolist()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metric_class", "oracle"),
    [
        (metrics.Precision, sk.precision_score),
        (metrics.Recall, sk.recall_score),
        (metrics.F1, sk.f1_score),
        (metrics.IoU, sk.jaccard_score),
    ],
)
@given(case=classified())
def test_means_over_the_classes_that_occur(metric_class, oracle, case):
    labels = case[1]
    guesses = case[0].argmax(1)
    metric = fed(metric_class(), *case)
    assert metric.compute() == close(oracle(labels, guesses, average="macro", zero_division=0))
    defined = [score for score in metric.per_class() if not math.isnan(score)]
    assert defined == close(oracle(labels, guesses, average=None, zero_division=0))


@given(classified(), st.integers(1, 3))
def test_top_k(case, k):
    scores, labels, _ = case
    if scores.shape[1] > 2:
        expected = sk.top_k_accuracy_score(labels, scores, k=k, labels=range(scores.shape[1]))
    else:
        expected = sk.accuracy_score(labels, scores.argmax(1)) if k == 1 else 1
    assert fed(metrics.TopK(k), *case).compute() == close(expected)


@given(classified(tied=True))
def test_top_1_is_accuracy_also_with_ties(case):
    assert fed(metrics.TopK(1), *case).compute() == fed(metrics.Accuracy(), *case).compute()


RANKINGS = [(metrics.AUROC, sk.roc_auc_score), (metrics.AveragePrecision, sk.average_precision_score)]


@pytest.mark.parametrize(("metric_class", "oracle"), RANKINGS)
@given(case=classified(tied=True))
def test_binary_rankings_count_ties_as_scikit_learn_does(metric_class, oracle, case):
    scores = case[0][:, 0]
    labels = (case[1] > 0).long()
    is_defined = labels.any() and (metric_class is metrics.AveragePrecision or not labels.all())
    expected = oracle(labels, scores) if is_defined else math.nan
    assert fed(metric_class(), scores, labels, case[2]).compute() == close(expected)
    assert metric_class()(torch.stack([torch.ones_like(scores), scores + 1], 1), labels) == close(expected)


@pytest.mark.slow
@pytest.mark.parametrize(("metric_class", "oracle"), RANKINGS)
@given(case=classified())
def test_rankings_class_by_class(metric_class, oracle, case):
    scores, labels, size = case
    truths = [labels == c for c in range(scores.shape[1])]
    for output, target, ranked in [
        (scores, labels, scores.softmax(1)),
        (scores.softmax(1), labels, scores.softmax(1)),
        (scores, torch.stack(truths, 1).float(), scores),
    ]:
        expected = [oracle(truth, ranked[:, c]) if truth.any() else math.nan for c, truth in enumerate(truths)]
        metric = fed(metric_class(), output, target, size)
        assert metric.per_class() == close(expected)
        if len(truths) > 2 and not np.isnan(expected).all():
            assert metric.compute() == close(np.nanmean(expected))


@pytest.mark.parametrize(
    ("metric_class", "oracle"), [(metrics.MSE, sk.mean_squared_error), (metrics.MAE, sk.mean_absolute_error)]
)
@given(case=classified())
def test_mean_errors(metric_class, oracle, case):
    output = case[0]
    target = case[0].roll(1).sin()
    size = case[2]
    assert fed(metric_class(), output, target, size).compute() == close(oracle(target, output))
    assert fed(metric_class(output.shape[1]), output, target, size).per_class() == close(
        oracle(target, output, multioutput="raw_values")
    )
    assert metric_class()(output[:, :1], target[:, 0]) == close(oracle(target[:, 0], output[:, 0]))


@given(classified())
def test_pixels_count_like_samples_and_ignored_ones_not_at_all(case):
    scores = case[0].T[None, :, :, None].repeat(2, 1, 1, 3)
    labels = case[1][None, :, None].repeat(2, 1, 3)
    labels[1, :, 1:] = 255
    assert metrics.IoU(ignore_index=255)(scores, labels.byte()) == close(metrics.IoU()(*case[:2]))


def test_an_undefined_class_is_left_out_of_the_mean():
    metric = metrics.IoU(3)
    assert metric([0, 1, 0, 1], [0, 1, 0, 0]) == pytest.approx(0.5833, abs=1e-4)
    assert metric.per_class() == close([2 / 3, 1 / 2, math.nan])
    assert metrics.IoU(3, ignore_index=255)([0, 1, 2], [0, 1, 255]) == 1
    assert math.isnan(metrics.Accuracy().compute())


def test_one_score_per_sample_is_read_as_logits_or_probabilities_over_the_whole_pass():
    logits = torch.tensor([[0.2], [0.4], [-3.0], [2.0]])
    labels = torch.tensor([[1.0], [1.0], [0.0], [0.0]])
    for output in (logits, logits.sigmoid()):
        assert [fed(metrics.Accuracy(), output, labels, size).compute() for size in (1, 4)] == [0.75, 0.75]
    assert metrics.Accuracy()(torch.tensor([[2.0, 1.0], [2.0, 1.0]]), torch.eye(2)) == 0.5


def test_counts_go_on_past_float32s_last_integer():
    metric = metrics.ConfusionMatrix(2)
    metric.merge({"counts": torch.tensor([[2**24, 0], [0, 0]])})
    metric.update([0], [0])
    assert metric.compute()[0, 0].item() == 2**24 + 1


@pytest.mark.parametrize(
    ("metric", "output", "target", "message"),
    [
        (metrics.F1(), torch.eye(3), [0, 1, 255], "outside the classes 0 to 2.*ignore_index"),
        (metrics.F1(2), [0, 5], [0, 1], "outside the classes"),
        (metrics.AUROC(), torch.eye(3), [0, 1, 3], "outside its classes"),
        (metrics.F1(2), torch.eye(3), [0, 1, 2], "given 2 classes, but the model scores 3"),
        (metrics.F1(), [0, 1], [0, 1], "needs their number"),
        (metrics.Accuracy(), torch.eye(3), [0, 1], "cannot compare"),
        (metrics.Accuracy(), torch.eye(3), torch.ones(3, 3), "one class per sample"),
        (metrics.MSE(), torch.ones(3, 2), torch.ones(3), "cannot compare"),
        (metrics.MSE(["x", "y"]), torch.ones(3, 4), torch.ones(3, 4), r"given 2 columns.*\(3, 4\)"),
        (metrics.AUROC(2), torch.eye(3), [0, 1, 2], "given 2 classes, but the model scores 3"),
        (metrics.F1(3), [0.2, 0.9], [0, 1], "given 3 classes, but the model scores 2"),
        (metrics.TopK(2), [0, 1, 2], [0, 1, 1], "needs a score for each class"),
        *(
            (metric_class(), {"a": torch.ones(3)}, [0, 1, 1], "needs tensors")
            for metric_class in (metrics.F1, metrics.AUROC, metrics.MAE)
        ),
    ],
)
def test_what_cannot_be_scored_is_refused(metric, output, target, message):
    with pytest.raises((DataError, SettingError), match=message):
        metric(output, target)


class Margin(metrics.Summed):
    higher_is_better = True

    def sums(self, output, target):
        return {"total": output.gather(1, target[:, None]).double().sum(), "count": len(target)}

    def score(self, totals):
        return totals["total"] / totals["count"]


class Plain:
    def reset(self):
        self.hits = 0

    def update(self, output, target):
        self.hits += int((output.argmax(1) == target).sum())

    def compute(self):
        return {"hits": self.hits}


def all_metrics():
    return {
        "margin": Margin(),
        "plain": Plain(),
        "function": lambda output, target: sk.cohen_kappa_score(target, output.argmax(1)),
        "summed": torchmetrics.F1Score("multiclass", num_classes=3, average=None),
        "listed": torchmetrics.AUROC("multiclass", num_classes=3),
        "wrapped": torchmetrics.MetricCollection([torchmetrics.Accuracy("multiclass", num_classes=3)]),
        "matrix": metrics.ConfusionMatrix(),
    }


@pytest.mark.parametrize("size", [1, 7, 30])
def test_the_users_own_and_torchmetrics_score_the_whole_set(size):
    x, y = tiny.points(30).tensors
    output = tiny.linear()(x).detach()
    guesses = output.argmax(1)
    scores = tiny.trainer(metrics=all_metrics()).evaluate(tiny.loader(30, size))
    assert scores.pop("matrix") == sk.confusion_matrix(y, guesses).tolist()
    expected = {
        "loss": sk.log_loss(y, output.softmax(1)),
        "margin": output[range(30), y].mean().item(),
        "plain/hits": sk.accuracy_score(y, guesses, normalize=False),
        "function": sk.cohen_kappa_score(y, guesses),
        **{f"summed/{c}": score for c, score in enumerate(sk.f1_score(y, guesses, average=None))},
        "listed": sk.roc_auc_score(y, output.softmax(1), multi_class="ovr"),
        "wrapped/MulticlassAccuracy": sk.accuracy_score(y, guesses),
        "samples": 30,
    }
    assert scores == pytest.approx(expected, abs=1e-6)


def test_every_kind_of_running_metric_resumes_within_an_epoch():
    def fit(folder, step=None):
        run = tiny.trainer(metrics=all_metrics(), run_dir=folder, checkpoint_every=1, callbacks=[At(step)])
        return run.fit(tiny.loader(30, 6), epochs=1)

    with pytest.raises(Crashed):
        fit("run", 3)
    assert fit("run") == fit("whole")


def test_a_metric_without_a_name_gives_its_scores_their_own():
    both = metrics.Collected(lambda output, target: {"rows": len(output), "sum": target.sum()}, higher_is_better=True)
    run = tiny.trainer(metrics={"": both}, monitor="val/rows")
    assert run.fit(tiny.loader(), tiny.loader(7), epochs=1)[0]["val/rows"] == 7
    assert (run.higher_is_better("val/sum"), run.higher_is_better("val/loss")) == (True, False)


def test_a_subclass_keeps_the_direction_that_it_declares():
    assert type("Own", (metrics.Collected,), {"higher_is_better": True})(max).higher_is_better


def test_the_built_in_metrics_have_no_public_names_but_those_of_their_kind():
    for metric in (getattr(metrics, name)() for name in set(metrics.__all__) - {"Metric", "Summed", "Collected"}):
        metric_class = metrics.Summed if isinstance(metric, metrics.Summed) else metrics.Collected
        assert not [name for name in dir(metric) if name[0] != "_" and not hasattr(metric_class, name)]


@pytest.mark.parametrize("size", [1, 2, 4])
def test_torchmetrics_takes_the_whole_pass_for_logits_or_for_probabilities(size):
    logits = torch.tensor([0.2, 0.4, -3.0, 2.0])
    labels = torch.tensor([1, 1, 0, 0])
    scored = {"accuracy": torchmetrics.Accuracy("binary"), "auroc": torchmetrics.AUROC("binary", thresholds=200)}
    run = tiny.trainer(torch.nn.Identity(), None, loss=lambda output, target: output.sum(), metrics=scored)
    for output in (logits, logits.sigmoid()):
        scores = run.evaluate(list(zip(output.split(size), labels.split(size), strict=True)))
        assert scores["accuracy"] == sk.accuracy_score(labels, logits > 0)
        assert scores["auroc"] == pytest.approx(sk.roc_auc_score(labels, logits))


def test_a_function_that_changes_its_arguments_does_not_change_the_kept_rows():
    metric = metrics.Collected(lambda output, target: (output.add_(1).sum() + target[0].add_(1).sum()).item())
    metric.update(torch.zeros(2), [torch.zeros(1), torch.zeros(3)])
    assert metric.compute() == metric.compute() == 3


def test_a_ranking_reads_smoothed_labels_and_refuses_a_transposed_target():
    scores = torch.tensor([0.1, 0.7, 0.4, 0.3])
    labels = torch.tensor([0.0, 1, 0, 1])
    assert metrics.AUROC()(scores, 0.05 + 0.9 * labels) == sk.roc_auc_score(labels, scores)
    with pytest.raises(DataError, match="cannot compare"):
        metrics.AUROC()(torch.rand(2, 3), torch.ones(3, 2))
